"""The script's models, found by their type: where their weights are, and which checkpoints those came from."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch.nn import Module

from ckptscope.worker.tracing.ledger import Block, Ledger, Load

_WRAPPERS = ("torch._dynamo.", "torch.nn.parallel.", "torch.distributed.fsdp.")


def _entries(module: Module, table: str) -> Iterable[object]:
    """Read directly, since `parameters()` and the like may be the user's own code."""
    entries = vars(module).get(table)
    return () if entries is None else [value for _, value in entries.items()]


def modules_in(root: Module) -> list[Module]:
    found, seen = [root], {id(root)}
    for module in found:
        for child in _entries(module, "_modules"):
            if isinstance(child, Module) and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def registered(
    modules: Iterable[Module], tables: Iterable[str] = ("_parameters", "_buffers")
) -> Iterator[torch.Tensor]:
    for module in modules:
        for table in tables:
            yield from (value for value in _entries(module, table) if isinstance(value, torch.Tensor))


def name_of(model: Module) -> str:
    """The name of its class, or of the class that `torch.compile` or a data-parallel wrapper has wrapped."""
    children = vars(model).get("_modules")
    if type(model).__module__.startswith(_WRAPPERS) and isinstance(children, dict) and len(children) == 1:
        [inner] = children.values()
        return name_of(inner)
    return type(model).__name__


def bytes_by_device(blocks: Iterable[Block]) -> Counter[str]:
    sizes = Counter[str]()
    for block in blocks:
        sizes[block.device] += block.size
    return +sizes


@dataclass(eq=False)
class Model:
    """A model as it was last seen. `ever` has each block that it has had.

    `sources` are the checkpoints' blocks that were copied into it, and `adopted` those that it took as they were.
    `loads` gives the statement that first filled it from each. `replaced` is what it already held on each device
    when it adopted others there.
    """

    name: str
    born: int
    died: int | None = None
    is_part_of_another: bool = False
    was_filled: bool = False
    was_loaded_whole: bool = False
    blocks: set[Block] = field(default_factory=set)
    ever: set[Block] = field(default_factory=set)
    last_gpus: tuple[str, ...] = ()
    sources: set[Block] = field(default_factory=set)
    adopted: set[Block] = field(default_factory=set)
    loads: dict[Load, int] = field(default_factory=dict)
    replaced: Counter[str] = field(default_factory=Counter)

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)


@dataclass(eq=False)
class _Known:
    module: weakref.ref[Module]
    born: int
    model: Model | None = None


class Models:
    """Knows of every live module, and keeps a `Model` for each that was moved, filled, run or left standing."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[int, _Known] = {}
        self.all: list[Model] = []
        self.latest_birth = -1

    def note(self, module: Module) -> _Known:
        key = id(module)
        if key not in self._known:

            def freed(_: object) -> None:
                if model := self._known.pop(key).model:
                    model.died = self._ledger.moment()

            self.latest_birth = self._ledger.moment()
            self._known[key] = _Known(weakref.ref(module, freed), self.latest_birth)
        return self._known[key]

    def was_filled(self, module: Module) -> bool:
        known = self._known.get(id(module))
        return bool(known and known.model and known.model.was_filled)

    def forget_donors(self) -> None:
        """A model that was loaded whole, and is outlived by its tensors, was only a way to a state dict."""
        for model in [each for each in self.all if each.was_loaded_whole and each.died is not None]:
            if any(block.death is None for block in model.blocks):
                self.all.remove(model)
                for block in model.blocks:
                    block.was_in_a_model = False

    def roots(self, born_since: int) -> list[Module]:
        """Of the live modules that were built since that moment, those that are part of no other."""
        recent = (known for known in list(self._known.values()) if known.born >= born_since)
        live = [module for known in recent if (module := known.module()) is not None]
        children = {id(child) for module in live for child in _entries(module, "_modules")}
        return [module for module in live if id(module) not in children]

    def look_at(self, root: Module, statement: int) -> Model:
        """Brings its `Model` up to date, and those of its parts."""
        known, modules = self.note(root), modules_in(root)
        if known.model is None:
            known.model = Model(name_of(root), known.born)
            self.all.append(known.model)
        self._update(known.model, modules, statement)
        for module in modules[1:]:
            if (part := self._known.get(id(module))) and part.model:
                part.model.is_part_of_another = True
                self._update(part.model, modules_in(module), statement)
        return known.model

    def _update(self, model: Model, modules: list[Module], statement: int) -> None:
        model.blocks = {block for tensor in registered(modules) for block in self._ledger.blocks(tensor)}
        model.ever |= model.blocks
        gpus = {block.device for block in model.blocks if block.is_on_device and block.size}
        model.last_gpus = tuple(sorted(gpus)) or model.last_gpus
        for block in model.blocks:
            block.was_in_a_model = True
        for block in model.blocks:
            if block.load:
                model.adopted.add(block)
                model.loads.setdefault(block.load, statement)
            if block.origin:
                model.sources.update(block.origin.with_origins())
            for source, copier in list(block.sources.items()):
                if load := self._ledger.load_of(source):
                    model.sources.update(source.with_origins())
                    model.loads.setdefault(load, copier)
