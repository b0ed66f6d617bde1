"""Carries a file's bytes to one or several devices, through a ring of pinned buffers.

Threads fill the buffers, and each is copied as soon as it is full, so a slow read holds up no other. A buffer is
reused once its copies are done. Only the caller's thread speaks to a device: the current device of any other is
the first, which would be started.
"""

from __future__ import annotations

import collections
from concurrent import futures
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ckptscope.base import system
from ckptscope.model.staging import SLOT_BYTES, ring_slots
from ckptscope.storage.sources import ByteSource
from ckptscope.torch_io.accelerators import Accelerator, Mark
from ckptscope.torch_io.reads import OWN_PAGES_FROM, Read, host_bytes, read_all, whole_blocks

# Copies from aligned memory are the fastest.
_PACKED_ALIGNMENT = 64


class _Piece(NamedTuple):
    """The bytes of `source` from `offset` on, for `target`. `direct` is where they lie in a cold file."""

    source: ByteSource
    offset: int
    target: torch.Tensor
    direct: int | None

    @property
    def lead(self) -> int:
        """How many bytes of its first block come before it."""
        return 0 if self.direct is None else self.direct % system.DIRECT_BLOCK

    @property
    def room(self) -> int:
        return len(self.target) if self.direct is None else whole_blocks(self.lead + len(self.target))


@dataclass(eq=False)
class _Lane:
    """What is waiting to be read for one device."""

    accelerator: Accelerator
    pieces: collections.deque[_Piece] = field(default_factory=collections.deque)
    waiting_bytes: int = 0


@dataclass(eq=False)
class _Slot:
    """A buffer. `copies` says where in it each target's bytes start, and `mark` follows the last copies from it."""

    buffer: torch.Tensor
    lane: _Lane
    copies: list[tuple[int, torch.Tensor]] = field(default_factory=list)
    mark: Mark | None = None
    # A compressed record can only be read in order.
    is_ordered: bool = False


class Ring:
    """Reading starts as targets are added, while the next are being allocated. Always `close` it."""

    def __init__(self, pool: futures.Executor, *, cold: bool) -> None:
        self._pool, self._cold = pool, cold
        self._lanes: dict[torch.device, _Lane] = {}
        self._slots: list[_Slot] = []
        self._free: collections.deque[_Slot] = collections.deque()
        self._reading: dict[futures.Future[None], _Slot] = {}
        self._added_bytes = 0

    def add(self, source: ByteSource, target: torch.Tensor) -> None:
        """`target` is a flat tensor of bytes on a device."""
        if target.device not in self._lanes:
            self._lanes[target.device] = _Lane(Accelerator(str(target.device)))
        lane = self._lanes[target.device]
        local = source.descriptor() if self._cold and source.size >= OWN_PAGES_FROM else None
        lead = local[1] % system.DIRECT_BLOCK if local else 0
        for block in range(-lead, source.size, SLOT_BYTES):
            start = max(0, block)
            direct = local[1] + start if local else None
            lane.pieces.append(_Piece(source, start, target[start : block + SLOT_BYTES], direct))
        lane.waiting_bytes += source.size
        self._added_bytes += source.size
        if lane.waiting_bytes >= SLOT_BYTES:
            self._copy([reading for reading in self._reading if reading.done()])
            self._start_reads(least_bytes=SLOT_BYTES)

    def finish(self) -> None:
        """Returns once every copy is queued."""
        self._start_reads(least_bytes=1)
        while self._reading:
            self._copy(list(futures.wait(self._reading, return_when=futures.FIRST_COMPLETED).done))
            self._start_reads(least_bytes=1)

    def close(self) -> None:
        """Waits for the devices. A mark or a pinned buffer that died outside its device's scope would start another."""
        for reading in self._reading:
            reading.cancel()
        futures.wait(self._reading)
        self._reading.clear()
        for lane in self._lanes.values():
            with lane.accelerator.current():
                lane.accelerator.synchronize()
                for slot in self._slots:
                    if slot.lane is lane:
                        slot.mark, slot.buffer = None, torch.empty(0, device="cpu")
        self._lanes.clear()

    def _start_reads(self, *, least_bytes: int) -> None:
        """Deals the free buffers out to the devices in turn."""
        while self._free or len(self._slots) < ring_slots(self._added_bytes):
            is_busy = any(slot.is_ordered for slot in self._reading.values())
            lanes = (item for item in self._lanes.items() if item[1].waiting_bytes >= least_bytes)
            device, lane = next(lanes, (None, None))
            if is_busy or device is None or lane is None:
                return
            self._lanes[device] = self._lanes.pop(device)
            slot = self._slot_for(lane)
            self._reading[self._pool.submit(read_all, self._pack(slot), into_new_pages=False)] = slot

    def _slot_for(self, lane: _Lane) -> _Slot:
        if len(self._slots) < ring_slots(self._added_bytes):
            with lane.accelerator.current():
                self._slots.append(_Slot(lane.accelerator.staging_buffer(SLOT_BYTES), lane))
            return self._slots[-1]
        slot = self._free.popleft()
        with slot.lane.accelerator.current():
            if slot.mark:
                slot.mark.synchronize()
            slot.mark = None
        slot.lane = lane
        return slot

    def _pack(self, slot: _Slot) -> list[Read]:
        """Gives a buffer as many of its lane's pieces as fit, so that small tensors share one wait."""
        lane, memory, used = slot.lane, host_bytes(slot.buffer), 0
        reads: list[Read] = []
        slot.copies = []
        while lane.pieces:
            piece = lane.pieces[0]
            start = used + -used % _PACKED_ALIGNMENT if piece.direct is None else whole_blocks(used)
            used = start + piece.room
            if used > SLOT_BYTES:
                break
            direct = None if piece.direct is None else piece.direct - piece.lead
            reads.append(Read(piece.source, piece.offset - piece.lead, memory[start:used], direct))
            slot.copies.append((start + piece.lead, piece.target))
            lane.pieces.popleft()
            lane.waiting_bytes -= len(piece.target)
        slot.is_ordered = any(read.source.descriptor() is None for read in reads)
        return reads

    def _copy(self, done: list[futures.Future[None]]) -> None:
        for reading in done:
            slot = self._reading.pop(reading)
            reading.result()
            accelerator = slot.lane.accelerator
            with accelerator.current():
                for start, target in slot.copies:
                    target.copy_(slot.buffer[start : start + len(target)], non_blocking=accelerator.can_pin)
                slot.mark = accelerator.mark()
            self._free.append(slot)
