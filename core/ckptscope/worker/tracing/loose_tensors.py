"""Finds the tensors that the user's code hangs on a module where `state_dict()` and `.to()` miss them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch.nn import Module

from ckptscope.worker.trace_messages import Holding, LooseTensor
from ckptscope.worker.tracing.ledger import storages_of
from ckptscope.worker.tracing.models import modules_in, registered
from ckptscope.worker.tracing.operations import bytes_of

_CONTAINERS = (list, tuple, dict)


def _held(value: object, depth: int = 2) -> Iterator[tuple[Holding, torch.Tensor]]:
    """The tensors in a list or dict, each with what kind of container should have held it."""
    if isinstance(value, Module):
        yield from (("modules", tensor) for tensor in registered(modules_in(value)))
    elif isinstance(value, torch.Tensor):
        yield "parameters" if value.requires_grad else "tensors", value
    elif isinstance(value, _CONTAINERS) and depth:
        items = list(dict.values(value)) if isinstance(value, dict) else value
        # A vocabulary is long, and its first item tells as much as the rest.
        if len(items) < 1000 or not isinstance(items[0], (str, int, float)):
            for item in items:
                yield from _held(item, depth - 1)


def _holdings(value: object) -> list[tuple[Holding, torch.Tensor]]:
    if not isinstance(value, torch.Tensor):
        return list(_held(value))
    if not value.requires_grad:
        return [("constant", value)]
    return [("trainable" if value.is_leaf else "moved", value)]


def _identities(tensor: torch.Tensor) -> list[int]:
    """A view of a registered tensor is saved with it, so tensors count as the same by their storage."""
    base = tensor._base
    return [id(tensor), *([] if base is None else [id(base)]), *map(id, storages_of(tensor))]


@dataclass(eq=False)
class _Suspect:
    """A module's attributes that may hold tensors, each with its statement and whether a constructor set it."""

    module: weakref.ref[Module]
    attributes: dict[str, tuple[int, bool]] = field(default_factory=dict)


class LooseTensors:
    """Only what is there before the model first runs counts: later, a module keeps caches and activations."""

    def __init__(self) -> None:
        self._suspects: dict[int, _Suspect] = {}
        self._found: dict[_Suspect, list[LooseTensor]] = {}

    def note(self, module: Module, name: str, value: object, statement: int, *, in_constructor: bool) -> None:
        if not isinstance(value, (torch.Tensor, *_CONTAINERS)) or isinstance(value, torch.nn.Parameter):
            return
        suspect = self._suspects.get(id(module))
        if suspect is None or suspect.module() is not module:
            suspect = self._suspects[id(module)] = _Suspect(weakref.ref(module))
        suspect.attributes.setdefault(name, (statement, in_constructor))

    def examine(self, root: Module) -> None:
        """Replaces what was found in `root`'s modules before, since their parent may have registered it."""
        if not self._suspects:
            return
        modules = modules_in(root)
        saved: set[int] | None = None
        for module in modules:
            suspect = self._suspects.get(id(module))
            if suspect is None or suspect.module() is not module:
                continue
            found = self._found[suspect] = []
            for name, (statement, in_constructor) in suspect.attributes.items():
                value = vars(module).get(name)
                held = [pair for pair in _holdings(value) if in_constructor or pair[1].requires_grad]
                if held and saved is None:
                    saved = {identity for tensor in registered(modules) for identity in _identities(tensor)}
                if loose := [pair for pair in held if (saved or set()).isdisjoint(_identities(pair[1]))]:
                    size = sum(bytes_of(tensor) for _, tensor in loose if not torch.nn.parameter.is_lazy(tensor))
                    owner, holding = type(module).__name__, loose[0][0]
                    found.append(LooseTensor(statement, owner, name, holding, size, isinstance(value, dict)))

    def settle(self) -> None:
        """What was found stands, whatever the modules hold from now on."""
        self._suspects.clear()

    def found(self) -> tuple[LooseTensor, ...]:
        """One for each statement, however many layers it ran for."""
        merged: dict[int, LooseTensor] = {}
        for loose in (each for found in self._found.values() for each in found):
            earlier = merged.get(loose.statement)
            merged[loose.statement] = replace(earlier, size=earlier.size + loose.size) if earlier else loose
        return tuple(merged.values())
