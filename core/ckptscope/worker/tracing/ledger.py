"""Where each storage of a checkpoint came from, where it was copied, and when it was freed. It keeps none alive."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ckptscope.model.devices import canonical, is_accelerator


class Death(NamedTuple):
    """`tick` orders all events, and `moment` is shared by all that one line or one return frees."""

    tick: int
    moment: int


@dataclass(eq=False)
class Load:
    """One reading of a checkpoint. One that we did not see begin is known by the blocks that it put on a device.

    `kept` is what it held needlessly at the first forward pass after it, once there has been one.
    """

    statement: int
    blocks: list[Block] = field(default_factory=list)
    has_failed: bool = False
    kept: list[Block] | None = None


@dataclass(eq=False)
class Block:
    """One storage. `landed` is the statement that put it on an accelerator from the host.

    `origin` is the block that it was made from, and `sources` were copied into it, each by a statement.
    """

    device: str
    size: int
    born: int
    death: Death | None = None
    landed: int | None = None
    load: Load | None = None
    origin: Block | None = None
    sources: dict[Block, int] = field(default_factory=dict)
    was_in_a_model: bool = False
    is_optimizer_state: bool = False
    is_in_an_optimizer: bool = False
    bytes_sent_back: int = 0
    sent_back_by: int | None = None

    @property
    def is_on_device(self) -> bool:
        return is_accelerator(self.device)

    def with_origins(self) -> Iterator[Block]:
        block: Block | None = self
        while block:
            yield block
            block = block.origin


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """Those of its inner tensors for a wrapper, and none for a tensor that has no memory to show."""
    if type(tensor) is not torch.Tensor and hasattr(type(tensor), "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        return [storage for each in inner if isinstance(each, torch.Tensor) for storage in storages_of(each)]
    try:
        return [] if tensor.is_meta else [tensor.untyped_storage()]
    except (RuntimeError, ValueError):
        return []


class Ledger:
    """Weak references are to storages, since one to a tensor would make `torch.utils.swap_tensors` fail."""

    def __init__(self, moment: Callable[[], int], on_free: Callable[[Block], None]) -> None:
        self.moment, self._on_free = moment, on_free
        self._ticks = itertools.count(1)
        self._live: dict[int, tuple[Block, weakref.ref[torch.UntypedStorage]]] = {}
        self._unseen_loads: dict[int, Load] = {}
        self.loads: list[Load] = []
        # What was on a device before the latest forward pass may have been worked on since.
        self.latest_forward = 0

    def tick(self) -> int:
        return next(self._ticks)

    def _block(self, storage: torch.UntypedStorage) -> Block:
        key = id(storage)
        if known := self._live.get(key):
            return known[0]
        block = Block(canonical(str(storage.device)), storage.nbytes(), born=self.tick())

        def freed(_: object) -> None:
            del self._live[key]
            block.death = Death(self.tick(), self.moment())
            self._on_free(block)

        self._live[key] = block, weakref.ref(storage, freed)
        return block

    def blocks(self, tensor: torch.Tensor) -> list[Block]:
        return [self._block(storage) for storage in storages_of(tensor)]

    def _known(self, tensor: torch.Tensor) -> Block | None:
        found = (self._live.get(id(storage)) for storage in storages_of(tensor))
        return next((known[0] for known in found if known), None)

    def begin_load(self, statement: int) -> Load:
        self.loads.append(Load(statement))
        return self.loads[-1]

    def enter(self, block: Block, load: Load) -> None:
        if block.load is None:
            block.load = load
            load.blocks.append(block)
        if block.landed is None and block.is_on_device:
            block.landed = load.statement

    def enter_if_unseen(self, block: Block) -> None:
        """Takes a block for a checkpoint's, though no known loader made it, if it came to a device from the host."""
        if block.load is not None or block.landed is None:
            return
        if block.landed not in self._unseen_loads:
            self._unseen_loads[block.landed] = self.begin_load(block.landed)
        for each in block.with_origins():
            self.enter(each, self._unseen_loads[block.landed])

    def load_of(self, source: Block) -> Load | None:
        """The load that a block which filled a model is from. Another model's weights are from none."""
        if not source.was_in_a_model:
            self.enter_if_unseen(source)
        return source.load

    def note_arrival(self, tensor: torch.Tensor, statement: int, load: Load | None) -> None:
        """A tensor that was made from an array or a buffer, as safetensors may make them."""
        for block in () if tensor.is_cpu else self.blocks(tensor):
            block.landed = block.landed or statement
            if load:
                self.enter(block, load)

    def note_copy(
        self, source: torch.Tensor, result: torch.Tensor, statement: int, *, in_place: bool, load: Load | None
    ) -> None:
        """`load` is the one that is under way on this thread."""
        copied = self._known(source)
        has_landed = source.is_cpu and not result.is_cpu
        if not has_landed and (copied is None or (copied.load is None and copied.landed is None)):
            return
        for block in self.blocks(result):
            if block is copied:
                continue
            if has_landed and block.landed is None:
                block.landed = statement
            if load:
                self.enter(block, load)
            elif copied and in_place:
                # Or a buffer that each batch is copied into would collect them all.
                if copied.load or len(block.sources) < 1000:
                    block.sources.setdefault(copied, statement)
            elif copied and not copied.was_in_a_model:
                block.origin, block.landed = copied, block.landed or copied.landed
                block.is_optimizer_state = copied.is_optimizer_state
                block.is_in_an_optimizer = copied.is_in_an_optimizer
                if copied.load:
                    self.enter(block, copied.load)

    def note_return(self, source: torch.Tensor, size: int, statement: int, *, model_is_moving: bool) -> None:
        """A copy to the host. Looking at a model's weights there, or saving them, is not a return."""
        block = self._known(source)
        if block is None or block.born < self.latest_forward or block.is_in_an_optimizer:
            return
        if model_is_moving or not block.was_in_a_model:
            block.bytes_sent_back = min(block.size, block.bytes_sent_back + size)
            block.sent_back_by = block.sent_back_by or statement
