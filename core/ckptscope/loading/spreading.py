"""Shares a model's blocks out among GPUs, in order and evenly, and leaves on the host what they cannot hold."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ckptscope.loading.allocator import allocator_for
from ckptscope.loading.blocks import Block, Cutter
from ckptscope.loading.results import DeviceShare
from ckptscope.worker.messages import ModelTensor

# Halvings in the search for the least share of each GPU that will do.
_ROUNDS = 24
# Looking for gaps takes time by the square of the blocks, and with more than this, little is left between them.
_MOST_FOR_GAPS = 500


class Spread(NamedTuple):
    """Each device's blocks, and what they take. The host is listed only if it has any."""

    blocks: dict[str, list[Block]]
    shares: dict[str, DeviceShare]

    @property
    def device_map(self) -> dict[str, str]:
        used = {device: blocks for device, blocks in self.blocks.items() if blocks}
        if len(used) == 1:
            return {"": next(iter(used))}
        return {key: device for device, blocks in used.items() for block in blocks for key in block.keys}

    @property
    def spills(self) -> bool:
        return "cpu" in self.shares


class _Packer:
    """`rooms` are the GPUs' sizes, which are either all known or all None."""

    def __init__(self, sizes: Sequence[int], rooms: Mapping[str, int | None]) -> None:
        self._sizes, self._rooms = sizes, rooms
        self._reserved: dict[tuple[str, tuple[Block, ...]], int] = {}

    def weight(self, blocks: Iterable[Block]) -> int:
        return sum(self._sizes[at] for block in blocks for at in block.tensors)

    def reserved(self, gpu: str, blocks: Sequence[Block]) -> int:
        """What the allocator takes for them, when asked in the order in which a load asks."""
        if (key := (gpu, tuple(blocks))) not in self._reserved:
            allocator = allocator_for(gpu, self._rooms[gpu])
            for at in sorted(at for block in blocks for at in block.tensors):
                allocator.allocate(self._sizes[at])
            self._reserved[key] = allocator.reserved
        return self._reserved[key]

    def _fits(self, gpu: str, blocks: Sequence[Block]) -> bool:
        room = self._rooms[gpu]
        return room is None or (self.weight(blocks) <= room and self.reserved(gpu, blocks) <= room)

    def _how_many(self, gpu: str, blocks: list[Block], most_bytes: float) -> int:
        """Of the first blocks, the most that stay within `most_bytes` and fit."""
        count = bisect.bisect_right(list(itertools.accumulate(self.weight([block]) for block in blocks)), most_bytes)
        if self._fits(gpu, blocks[:count]):
            return count
        # The search ends on a count that it has seen to fit, even where one block more would take less.
        return bisect.bisect_left(range(1, count), True, key=lambda fewer: not self._fits(gpu, blocks[:fewer]))

    def _in_turn(self, blocks: list[Block], share: float) -> dict[str, list[Block]]:
        """Fills each GPU up to this `share` of its size. Those of unknown size count as able to hold it all."""
        found, whole = {}, self.weight(blocks)
        for gpu, room in self._rooms.items():
            count = self._how_many(gpu, blocks, share * (whole if room is None else room))
            found[gpu], blocks = blocks[:count], blocks[count:]
        return {**found, "cpu": blocks}

    def _evenly(self, blocks: list[Block], best: dict[str, list[Block]]) -> dict[str, list[Block]]:
        """Leaves each GPU as much room for activations as it can."""
        too_little, enough = 0.0, 1.0
        for _ in range(_ROUNDS):
            share = (too_little + enough) / 2
            if (tried := self._in_turn(blocks, share))["cpu"]:
                too_little = share
            else:
                best, enough = tried, share
        return best

    def _into_gaps(self, start: Mapping[str, list[Block]], rest: list[Block]) -> dict[str, list[Block]] | None:
        """Adds each of `rest` wherever there is room, the largest first. None unless they all find some."""
        found = {gpu: list(start.get(gpu, ())) for gpu in self._rooms}
        for block in sorted(rest, key=lambda block: -self.weight([block])):
            gpu = next((gpu for gpu in found if self._fits(gpu, [*found[gpu], block])), None)
            if gpu is None:
                return None
            found[gpu].append(block)
        return found

    def pack(self, blocks: list[Block]) -> dict[str, list[Block]]:
        holdable = [block for block in blocks if any(self._fits(gpu, [block]) for gpu in self._rooms)]
        found = self._in_turn(holdable, 1.0)
        if not found["cpu"]:
            found = self._evenly(holdable, found)
        elif len(holdable) <= _MOST_FOR_GAPS and self.weight(holdable) <= sum(filter(None, self._rooms.values())):
            # An extra hop between GPUs costs less than a block on the host.
            found = self._into_gaps(found, found["cpu"]) or self._into_gaps({}, holdable) or found
        device_of = {block: gpu for gpu in self._rooms for block in found[gpu]}
        return {
            device: [block for block in blocks if device_of.get(block, "cpu") == device]
            for device in (*self._rooms, "cpu")
        }


class Spreader:
    """Plans one model, for any GPUs and dtype. `tensors` are in the order in which a load gives them memory."""

    def __init__(self, tensors: Sequence[ModelTensor], cutter: Cutter) -> None:
        self._tensors, self._cutter = tensors, cutter

    def spread(self, gpus: Sequence[str], sizes: Mapping[str, int], dtype: str = "") -> Spread:
        """Unless each GPU has one of `sizes`, they are taken to be alike, and large enough."""
        is_known = all(gpu in sizes for gpu in gpus)
        rooms = {gpu: sizes[gpu] if is_known else None for gpu in gpus}
        nbytes = [tensor.bytes_as(dtype) for tensor in self._tensors]
        packer = _Packer(nbytes, rooms)
        largest = max(sizes[gpu] for gpu in gpus) if is_known else None
        blocks = packer.pack(self._cutter.blocks(nbytes, largest))
        if not blocks["cpu"]:
            del blocks["cpu"]
        shares = {
            device: DeviceShare(
                weights_bytes=packer.weight(held),
                reserved_bytes=packer.weight(held) if device == "cpu" else packer.reserved(device, held),
                size_bytes=rooms.get(device),
                blocks=len(held),
            )
            for device, held in blocks.items()
        }
        return Spread(blocks, shares)


def by_shortest_keys(devices: Mapping[str, str]) -> dict[str, str]:
    """A device map that says the same as a device for each of these dotted names."""
    under: dict[str, set[str]] = {}
    chains = {name: list(itertools.accumulate(name.split("."), "{}.{}".format)) for name in devices}
    for name, chain in chains.items():
        for key in chain:
            under.setdefault(key, set()).add(devices[name])
    return {next((key for key in chain if len(under[key]) == 1), name): devices[name] for name, chain in chains.items()}
