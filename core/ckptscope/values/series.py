"""Measures one tensor in several checkpoints, reading each once.

The same block is taken from each checkpoint in turn, so the distance between two is exact, and only blocks are held.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ckptscope.base.errors import Cancelled, CkptscopeError, OutOfResource
from ckptscope.base.threads import map_in_order
from ckptscope.model.tensors import Tensor
from ckptscope.values.gaps import distances, scaled_norm
from ckptscope.values.overlap import TooRepetitive, fold, numbers_in_use, weighed
from ckptscope.values.reading import Array, Box, Reader, as_numbers, as_real, viewable

# Two blocks and their difference stay in the processor's cache.
_BLOCK_ELEMENTS = 1 << 17
# Below this, the squares of float32 numbers may have vanished.
_LEAST_SAFE_SQUARES = 1e-25


@dataclass
class Tally:
    """Of the finite elements. `distance` is None where there is no earlier tensor to hold this one against."""

    norm: float = 0.0
    distance: float | None = None
    nans: int = 0
    infinities: int = 0
    has_finite: bool = False
    has_positive_inf: bool = False

    def add(self, part: Tally) -> None:
        self.norm = math.hypot(self.norm, part.norm)
        if self.distance is not None:
            self.distance = None if part.distance is None else math.hypot(self.distance, part.distance)
        self.nans += part.nans
        self.infinities += part.infinities
        self.has_finite |= part.has_finite
        self.has_positive_inf |= part.has_positive_inf

    @property
    def is_mask(self) -> bool:
        return bool(self.infinities) and self.has_finite and not (self.norm or self.nans or self.has_positive_inf)


def _quick_norm(numbers: Array) -> float | None:
    """None unless every number is finite and of an ordinary size. So one pass also does the search for NaN."""
    if numbers.dtype.kind != "f":
        return None
    squares = float(np.dot(numbers, numbers))
    if _LEAST_SAFE_SQUARES < squares < math.inf:
        return math.sqrt(squares)
    return None if squares or numbers.any() else 0.0


def _tally_of(numbers: Array, weights: Array | None) -> Tally:
    norm = _quick_norm(numbers) if weights is None else None
    if norm is not None:
        return Tally(norm, has_finite=True)
    finite, is_nan = np.isfinite(numbers), np.isnan(numbers)
    return Tally(
        norm=scaled_norm(np.abs(as_real(numbers[finite])), None if weights is None else weights[finite]),
        nans=weighed(is_nan, weights),
        infinities=weighed(~finite & ~is_nan, weights),
        has_finite=bool(finite.any()),
        has_positive_inf=bool((numbers.real == math.inf).any()),
    )


def _distance(before: Array, after: Array, weights: Array | None) -> float:
    quick = _quick_norm(after - before) if weights is None else None
    if quick is not None:
        return quick
    finite = np.isfinite(before) & np.isfinite(after)
    return scaled_norm(distances(before[finite], after[finite]), None if weights is None else weights[finite])


@np.errstate(all="ignore")
def _measure_alike(
    tensors: Sequence[Tensor], earlier: Sequence[int | None], advance: Callable[[int], None]
) -> list[Tally | None]:
    folded = fold(*tensors)
    readers = dict(enumerate(map(Reader, folded.tensors)))
    tallies = [Tally(distance=None if before is None else 0.0) for before in earlier]
    last_use = {before: at for at, before in enumerate(earlier)}

    @np.errstate(all="ignore")
    def measure_block(block: tuple[Box, Array | None]) -> tuple[dict[int, Tally], int]:
        """A tally for each tensor that could be read there, and the bytes read."""
        box, all_weights = block
        held: dict[int | None, Array] = {}
        parts, nbytes = dict[int, Tally](), 0
        for at, reader in readers.copy().items():
            try:
                raw = reader.read(box)
            except OutOfResource:
                raise
            except CkptscopeError:
                continue
            numbers, weights = numbers_in_use(as_numbers(raw, reader.tensor), all_weights)
            parts[at], before = _tally_of(numbers, weights), earlier[at]
            if before in held:
                parts[at].distance = _distance(held[before], numbers, weights)
                if last_use[before] == at:
                    del held[before]
            if at in last_use:
                held[at] = numbers
            nbytes += raw.nbytes
        return parts, nbytes

    blocks = folded.blocks(_BLOCK_ELEMENTS)
    is_shared = tensors[0].numel > _BLOCK_ELEMENTS and all(t.storage and t.storage.is_local() for t in folded.tensors)
    for parts, nbytes in map_in_order(measure_block, blocks) if is_shared else map(measure_block, blocks):
        for at in list(readers):
            if at in parts:
                tallies[at].add(parts[at])
            else:
                del readers[at]
        advance(nbytes)
    for tally in tallies:
        tally.nans *= folded.repeats
        tally.infinities *= folded.repeats
        tally.norm *= math.sqrt(folded.repeats)
        tally.distance = tally.distance and tally.distance * math.sqrt(folded.repeats)
    return [tally if at in readers else None for at, tally in enumerate(tallies)]


def measure_series(
    tensors: Sequence[Tensor], earlier: Sequence[int | None], advance: Callable[[int], None]
) -> list[Tally | None]:
    """`earlier` has, for each tensor, the position of one before it to measure from. None is one that is unreadable."""
    alike: dict[object, dict[int, Tensor]] = {}
    for at, tensor in enumerate(tensors):
        try:
            values = viewable(tensor)[0]
        except (Cancelled, OutOfResource):
            raise
        except CkptscopeError:
            continue
        # What two sparse tensors store may lie at different places, and float4 has two values in an element.
        form = (values.shape, values.dtype == "float4_e2m1fn_x2") if values is tensor else at
        alike.setdefault(form, {})[at] = values
    found: list[Tally | None] = [None] * len(tensors)
    for group in alike.values():
        place: dict[int | None, int] = {at: position for position, at in enumerate(group)}
        try:
            tallies = _measure_alike(list(group.values()), [place.get(earlier[at]) for at in group], advance)
        except TooRepetitive:
            continue
        for at, tally in zip(group, tallies, strict=True):
            found[at] = tally
    return found
