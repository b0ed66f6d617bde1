"""Replays a strategy's allocations and frees on the sizes of a file's tensors, without reading any."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptscope.loading.allocator import Block, CudaAllocator, Usage, allocator_for
from ckptscope.loading.pretrained_load import Arrival
from ckptscope.loading.sizes import Part, Sizes
from ckptscope.loading.steps import Effect
from ckptscope.model.devices import is_accelerator, is_several
from ckptscope.model.staging import SLOT_BYTES, ring_slots
from ckptscope.model.tensors import Storage

# The threads on which from_pretrained copies.
_PRETRAINED_THREADS = 4


class _Held(NamedTuple):
    """Memory that goes back together: a `block` on a device, or `size` bytes of the host's, private or `mapped`."""

    place: str
    size: int
    mapped: bool = False
    block: Block | None = None


@dataclass
class StepCost:
    """The bytes that one step moves, and the most that it holds at once."""

    read: int = 0
    to_device: int = 0
    to_host: int = 0
    peak_private: int = 0
    peak_mapped: int = 0
    peak_allocated: int = 0
    peak_reserved: int = 0
    device_peaks: dict[str, Usage] = field(default_factory=dict)


def _raise_peaks(peaks: dict[str, Usage], now: Mapping[str, Usage]) -> None:
    for device, usage in now.items():
        before = peaks.get(device, usage)
        peaks[device] = Usage(max(before.allocated, usage.allocated), max(before.reserved, usage.reserved))


def _one_name(places: Iterable[str]) -> str | None:
    distinct = set(places)
    return "mixed" if len(distinct) > 1 else next(iter(distinct), None)


class Simulation:
    """The memory of one run. Each device has an allocator of its own, with the room that `free_on` gives it."""

    def __init__(self, sizes: Sizes, free_on: Callable[[str], int | None]) -> None:
        self._sizes, self._free_on = sizes, free_on
        self._allocators: dict[str, CudaAllocator] = {}
        self._model: list[_Held] = []
        self._state: list[_Held] = []
        # The device of each loaded storage that is on one.
        self._sent_to: dict[Storage, str] = {}
        self._part = sizes.parts[0]
        self._cost = StepCost()
        self._mapped = 0
        # After `assign=True` the model has the file's dtypes.
        self._has_assigned = False
        self.model_on: str | None = None
        self.state_on: str | None = None
        self.private = 0
        # Mapped bytes that have been read, and so are resident.
        self.touched = 0
        self.device_peaks: dict[str, Usage] = {}
        # The bytes that have crossed to each device, and back from it.
        self.sent, self.fetched = Counter[str](), Counter[str]()

    @property
    def usage(self) -> dict[str, Usage]:
        """What each device holds now."""
        return {device: Usage(each.allocated, each.reserved) for device, each in self._allocators.items()}

    @property
    def allocated(self) -> int:
        return sum(allocator.allocated for allocator in self._allocators.values())

    @property
    def reserved(self) -> int:
        return sum(allocator.reserved for allocator in self._allocators.values())

    def step(self, effects: Sequence[Effect]) -> StepCost:
        """A step that loads is played once for each shard."""
        self._cost = StepCost()
        loads = any(effect.action == "load" for effect in effects)
        for part in self._sizes.parts if loads else [self._part]:
            self._part = part
            for effect in effects:
                self._apply(effect)
                self._note_peaks()
        return self._cost

    def read_weights(self) -> StepCost:
        """The last step of every run, which makes mapped weights resident."""
        self._cost = StepCost()
        self._touch_mapped()
        return self._cost

    def _hold(self, place: str, sizes: list[int], *, mapped: bool = False) -> list[_Held]:
        """On a device, an entry for each size. The host's bytes need only be counted."""
        if not is_accelerator(place):
            total = sum(sizes)
            if mapped:
                self._mapped += total
            else:
                self.private += total
            return [_Held(place, total, mapped)] if sizes else []
        if place not in self._allocators:
            self._allocators[place] = allocator_for(place, self._free_on(place))
        allocator = self._allocators[place]
        if place == "mps" and (pool := self._free_on(place)) is not None:
            allocator.room = pool - self.private
        return [_Held(place, size, False, allocator.allocate(size)) for size in sizes]

    def _release(self, unwanted: Iterable[_Held]) -> None:
        for held in unwanted:
            if held.place in self._allocators:
                self._allocators[held.place].free(held.block)
            elif held.mapped:
                self._mapped -= held.size
            else:
                self.private -= held.size
        self.touched = min(self.touched, self._mapped)

    def _note_peaks(self, *, staging: int = 0, mapped: int = 0) -> None:
        peaks = {device: allocator.take_peak() for device, allocator in self._allocators.items()}
        cost = self._cost
        _raise_peaks(self.device_peaks, peaks)
        _raise_peaks(cost.device_peaks, peaks)
        cost.peak_private = max(cost.peak_private, self.private + staging)
        cost.peak_mapped = max(cost.peak_mapped, self.touched + mapped)
        cost.peak_allocated = max(cost.peak_allocated, sum(peak.allocated for peak in peaks.values()))
        cost.peak_reserved = max(cost.peak_reserved, sum(peak.reserved for peak in peaks.values()))

    def _place_model(self, place: str, sizes: list[int]) -> None:
        """The old tensors go one by one as the new ones come, so the two never count together."""
        self._release(self._model)
        self._model = [] if place == "meta" else self._hold(place, sizes)
        self.model_on = place

    def _place_as_planned(self) -> None:
        self._release(self._model)
        self._model = [held for place, sizes in self._sizes.placed.items() for held in self._hold(place, sizes)]
        self.model_on = _one_name(self._sizes.placed)

    def _send(self, place: str, size: int) -> None:
        if is_accelerator(place):
            self._cost.to_device += size
            self.sent[place] += size

    def _drop_state(self) -> None:
        self._release(self._state)
        self._state, self._sent_to = [], {}

    def _touch_mapped(self) -> None:
        self._cost.read += self._mapped - self.touched
        self.touched = self._mapped

    def _load(self, effect: Effect, part: Part) -> None:
        self._drop_state()
        picked, sent, copies = self._sizes.picked, [], self._sizes.staging_copies
        unpicked: list[_Held] = []
        by_place = part.by_saved_device if effect.place == "saved" else {effect.place: part.storages}
        for place, storages in by_place.items():
            for is_picked, alike in itertools.groupby(storages, picked.__contains__):
                held = self._hold(place, [storage.nbytes for storage in alike], mapped=effect.mapped)
                (self._state if is_picked else unpicked).extend(held)
            if is_accelerator(place):
                sent += [storage.nbytes for storage in storages]
                self._sent_to.update(dict.fromkeys(storages, place))
                self._send(place, sum(storage.nbytes for storage in storages) * copies)
        if effect.mapped:
            self._cost.read += sum(sent)
            self._note_peaks(mapped=sum(sent))
        else:
            self._cost.read += sum(storage.nbytes for storage in part.storages)
            self._note_peaks(staging=max(sent, default=0) * copies)
        # Picking the weights out lets go of the rest of the file.
        self._release(unpicked)
        self.state_on = _one_name(held.place for held in self._state)

    def _copy(self, part: Part) -> None:
        self._touch_mapped()
        into_device = is_accelerator(self.model_on)
        for weight in part.weights:
            device = self._sent_to.get(weight.storage) if weight.storage else None
            if into_device and not device:
                self._send(*self._sizes.in_model(weight))
            elif device and not into_device:
                self._cost.to_host += weight.size
                self.fetched[device] += weight.size
                if not weight.is_contiguous:
                    # torch lays it out on the device first.
                    self._release(self._hold(device, [weight.size]))

    def _assign(self) -> None:
        if self.model_on not in ("meta", None) and self._part is self._sizes.parts[0]:
            self._place_model("meta", [])
        self._model += self._state
        self._has_assigned = True
        self._state, self.model_on = [], self.state_on

    def _move(self, place: str) -> None:
        if place == self.model_on:
            return
        if is_several(place):
            self._place_as_planned()
            for device, sizes in self._sizes.placed.items():
                self._send(device, sum(sizes))
            return
        moved = self._sizes.moved_as_saved if self._has_assigned else self._sizes.moved
        self._send(place, sum(moved))
        self._place_model(place, moved)

    def _stream(self) -> None:
        """A weight of another dtype is cast on the host, by itself. Any other goes through the ring, or straight in."""
        cast = through_ring = 0
        for weight in self._sizes.distinct:
            place, size = self._sizes.in_model(weight)
            self._cost.read += weight.size
            self._send(place, size)
            if size != weight.size:
                cast = max(cast, weight.size + size if is_accelerator(place) else weight.size)
            elif is_accelerator(place):
                through_ring += size
        self.state_on = self.model_on
        self._note_peaks(staging=cast + min(through_ring, SLOT_BYTES * ring_slots(through_ring)))

    def _arrive_on_host(self, arrivals: list[Arrival]) -> int:
        """Returns the most that fusing a tensor holds besides."""
        adopts = self._sizes.pretrained.adopts_pages
        for arrival in arrivals:
            self._model += self._hold("cpu", [arrival.size], mapped=adopts and not (arrival.fused or arrival.made))
        return max((arrival.size for arrival in arrivals if arrival.fused), default=0)

    def _arrive_on_device(self, place: str, arrivals: list[Arrival]) -> int:
        """from_pretrained first reserves one block for them all. Returns the most that casts hold on the host."""
        loaded = [arrival.size for arrival in arrivals if not arrival.made]
        self._release(self._hold(place, [sum(loaded)]))
        self._send(place, sum(loaded))
        held = self._hold(place, [arrival.size for arrival in arrivals])
        for at, arrival in enumerate(arrivals):
            if arrival.fused:
                # Its parts may all have arrived by then. They are stacked, and let go once that is done.
                held.append(self._hold(place, [arrival.size])[0])
                self._release([held[at]])
                held[at] = held.pop()
        self._model += held
        return sum(sorted(loaded)[-_PRETRAINED_THREADS:]) if self._sizes.pretrained.casts else 0

    def _from_pretrained(self, effect: Effect) -> None:
        staging = 0
        for place, arrivals in self._sizes.arrivals.items():
            extra = self._arrive_on_device(place, arrivals) if is_accelerator(place) else self._arrive_on_host(arrivals)
            staging = max(staging, extra)
        self.model_on = _one_name(self._sizes.arrivals)
        # Every shard stays open to the end. The pages that the model adopts are read only when they are used.
        copied = max(0, sum(weight.size for weight in self._sizes.distinct) - self._mapped)
        self._cost.read += copied
        if effect.mapped:
            self._note_peaks(staging=staging, mapped=copied)
        else:
            is_adopted = self.model_on == "cpu" and not self._sizes.pretrained.casts
            self._note_peaks(staging=staging if is_adopted else staging + copied)

    def _build(self, place: str) -> None:
        if is_several(place):
            self._place_as_planned()
        else:
            self._place_model("meta" if place == "empty" else place, self._sizes.built)

    def _apply(self, effect: Effect) -> None:
        if effect.action == "build":
            self._build(effect.place)
        elif effect.action == "cast":
            self._place_model(self.model_on or "meta", self._sizes.cast)
        elif effect.action == "place":
            self._place_as_planned()
        elif effect.action == "load":
            self._load(effect, self._part)
        elif effect.action == "copy":
            self._copy(self._part)
        elif effect.action == "assign":
            self._assign()
        elif effect.action == "drop":
            self._drop_state()
            self.state_on = None
        elif effect.action == "move":
            self._move(effect.place)
        elif effect.action == "stream":
            self._stream()
        elif effect.action == "pretrained":
            self._from_pretrained(effect)
