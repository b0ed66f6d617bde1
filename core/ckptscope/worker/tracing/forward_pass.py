"""Tells a model's real forward pass from the other calls that modules get while a script is still setting up."""

from __future__ import annotations

from types import FrameType

import torch
from torch.nn import Module

from ckptscope.worker.tracing.models import modules_in, registered


def constructor_is_running(frame: FrameType | None) -> bool:
    """Whether a module's `__init__`, or one of torch's parametrizations, is at or above `frame`."""
    while frame:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), Module):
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
