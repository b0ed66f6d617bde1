"""Tells a model's real forward pass from the other calls that modules get while a script is still setting up."""

from __future__ import annotations

import inspect
from types import CodeType, FrameType

import torch
from torch.nn import Module

from ckptscope.worker.tracing.models import modules_in, registered


class Constructors:
    """Knows modules' `__init__` by their code. Reading a frame's locals instead would keep its tensors alive."""

    def __init__(self) -> None:
        self._classes: set[type] = set()
        self._codes: dict[int, CodeType] = {}

    def note(self, kind: type) -> None:
        if kind in self._classes:
            return
        self._classes.add(kind)
        for base in kind.__mro__:
            if code := getattr(inspect.unwrap(vars(base).get("__init__", object)), "__code__", None):
                self._codes[id(code)] = code

    def is_running(self, frame: FrameType | None) -> bool:
        """Whether one of them, or one of torch's parametrizations, is at or above `frame`."""
        while frame:
            if id(frame.f_code) in self._codes:
                return True
            if str(frame.f_globals.get("__name__")).startswith("torch.nn.utils.param"):
                return True
            frame = frame.f_back
        return False


def is_being_shaped(module: Module) -> bool:
    """Whether the call only gives lazy layers their sizes, or works out shapes on meta."""
    parameters = list(registered(modules_in(module), ["_parameters"]))
    if any(map(torch.nn.parameter.is_lazy, parameters)):
        return True
    # accelerate keeps an offloaded model on meta between its layers' calls.
    return bool(parameters) and all(parameter.is_meta for parameter in parameters) and "_hf_hook" not in vars(module)


def has_parameters(module: Module) -> bool:
    """A transform or a loss is a module too, but has none."""
    return any(True for _ in registered(modules_in(module), ["_parameters"]))
