"""How far apart the elements of two tensors of one shape are."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ckptscope.base.jobs import Job
from ckptscope.base.threads import map_in_order
from ckptscope.model.tensors import Tensor
from ckptscope.values import sparse
from ckptscope.values.overlap import TooRepetitive, fold, is_affordable, numbers_in_use, weighed
from ckptscope.values.reading import BLOCK_ELEMENTS, Array, Reader, as_numbers, cached_pieces, viewable


def scaled_norm(sizes: Array, weights: Array | None) -> float:
    """Scaled first, since the square of a float64 may overflow or vanish."""
    largest = float(sizes.max(initial=0))
    if largest in (0, math.inf):
        return largest
    squares = np.square(sizes / largest)
    return largest * math.sqrt((squares if weights is None else squares * weights).sum())


def _length(numbers: Array) -> float:
    # Not `dot`, whose library starts threads that cost more than they save.
    return math.sqrt(np.einsum("i,i", numbers, numbers))


def _wide(numbers: Array) -> Array:
    return numbers.astype(np.complex128 if np.iscomplexobj(numbers) else np.float64)


def distances(a: Array, b: Array) -> Array:
    """|b - a| for each element, as float64."""
    if a.dtype == b.dtype and a.dtype.kind in "iu":  # float64 cannot tell large neighbours apart.
        sizes = (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).astype(np.float64)
    else:
        sizes = np.abs(_wide(a) - _wide(b))
    sizes[np.isnan(sizes)] = np.inf  # Between complex infinities.
    return np.asarray(sizes)


def _signs_differ(a: Array, b: Array) -> Array:
    differ: Array = np.signbit(a.real) != np.signbit(b.real)
    return differ | (np.signbit(a.imag) != np.signbit(b.imag)) if np.iscomplexobj(a) else differ


@dataclass
class Gaps:
    """A running account. `largest` is None until two numbers differ; NaNs in the same places are equal."""

    largest: float | None = None
    distance: float = 0.0
    length: float = 0.0
    to_nan: int = 0
    from_nan: int = 0
    to_inf: int = 0
    from_inf: int = 0
    zeros_differ_in_sign: bool = False

    @property
    def differs(self) -> bool:
        return self.largest is not None or bool(self.to_nan or self.from_nan) or self.zeros_differ_in_sign

    @property
    def relative(self) -> float | None:
        if self.largest is None:
            return None
        return self.distance / self.length if self.length else math.inf

    @np.errstate(all="ignore")
    def add(self, a: Array, b: Array, weights: Array | None = None, *, signed_zeros: bool = False) -> None:
        """Accounts for two flat blocks of numbers."""
        if weights is not None or a.dtype != np.float32 or b.dtype != np.float32:
            self._add_any(a, b, weights, signed_zeros=signed_zeros)
            return
        for piece in cached_pieces(a.size):
            if not self._add_finite(a[piece], b[piece], signed_zeros=signed_zeros):
                self._add_any(a[piece], b[piece], None, signed_zeros=signed_zeros)

    def merge(self, other: Gaps) -> None:
        if other.largest is not None:
            self.largest = max(self.largest or 0.0, other.largest)
        self.distance = math.hypot(self.distance, other.distance)
        self.length = math.hypot(self.length, other.length)
        self.to_nan += other.to_nan
        self.from_nan += other.from_nan
        self.to_inf += other.to_inf
        self.from_inf += other.from_inf
        self.zeros_differ_in_sign |= other.zeros_differ_in_sign

    def _add_finite(self, a: Array, b: Array, *, signed_zeros: bool) -> bool:
        """The short way for float32, whose squares fit in float64. Adds nothing unless every number is finite."""
        wide = a.astype(np.float64)
        length = _length(wide)
        wide -= b.astype(np.float64)
        distance = _length(wide)
        if not math.isfinite(length + distance):
            return False
        self.length = math.hypot(self.length, length)
        if distance:
            self.distance = math.hypot(self.distance, distance)
            self.largest = max(self.largest or 0.0, float(wide.max()), -float(wide.min()))
        elif signed_zeros:
            self.zeros_differ_in_sign |= bool(_signs_differ(a, b).any())
        return True

    def _add_any(self, a: Array, b: Array, weights: Array | None, *, signed_zeros: bool) -> None:
        def norm(sizes: Array, chosen: Array) -> float:
            return scaled_norm(sizes, None if weights is None else weights[chosen])

        unequal = a != b
        if signed_zeros and a.dtype == b.dtype and a.dtype.kind in "fc":
            self.zeros_differ_in_sign |= bool((_signs_differ(a, b) & ~unequal).any())
        if unequal.any():
            was_nan, is_nan = np.isnan(a), np.isnan(b)
            self.to_nan += weighed(is_nan & ~was_nan, weights)
            self.from_nan += weighed(was_nan & ~is_nan, weights)
            was_inf, is_inf = np.isinf(a), np.isinf(b)
            self.to_inf += weighed(is_inf & ~was_inf, weights)
            self.from_inf += weighed(was_inf & ~is_inf, weights)
            unequal &= ~(was_nan | is_nan)
            if unequal.any():
                apart = distances(a[unequal], b[unequal])
                self.largest = max(self.largest or 0.0, float(apart.max()))
                self.distance = math.hypot(self.distance, norm(apart, unequal))
        finite = np.isfinite(a)
        self.length = math.hypot(self.length, norm(np.abs(_wide(a[finite])), finite))


def _plain_gaps(first: Tensor, second: Tensor, job: Job) -> Gaps:
    folded, gaps = fold(first, second), Gaps()
    readers = [Reader(tensor) for tensor in folded.tensors]

    def measured(block: tuple[list[Array], Array | None]) -> tuple[Gaps, int]:
        raws, all_weights = block
        pairs = zip(raws, folded.tensors, strict=True)
        (a, weights), (b, _) = (numbers_in_use(as_numbers(raw, tensor), all_weights) for raw, tensor in pairs)
        found = Gaps()
        found.add(a, b, weights, signed_zeros=first.dtype == second.dtype)
        return found, a.size

    # Read on this thread, since a compressed record can only be read in order.
    blocks = (([each.read(box) for each in readers], weights) for box, weights in folded.blocks(BLOCK_ELEMENTS // 2))
    for found, size in map_in_order(measured, blocks):
        gaps.merge(found)
        job.advance(size)
    gaps.to_nan *= folded.repeats
    gaps.from_nan *= folded.repeats
    gaps.to_inf *= folded.repeats
    gaps.from_inf *= folded.repeats
    gaps.distance *= math.sqrt(folded.repeats)
    gaps.length *= math.sqrt(folded.repeats)
    return gaps


def same_parts(first: Tensor, second: Tensor, job: Job) -> bool:
    """Whether two tensors are built from equal tensors, such as indices or scales."""
    if [(n, part.shape, part.dtype) for n, part in first.parts] != [(n, p.shape, p.dtype) for n, p in second.parts]:
        return False
    pairs = zip(first.parts, second.parts, strict=True)
    return not any(a.pieces and b.pieces and _plain_gaps(a, b, job).differs for (_, a), (_, b) in pairs)


def _sparse_gaps(first: Tensor, second: Tensor, job: Job) -> Gaps:
    gaps = Gaps()
    if first.kind != second.kind or not same_parts(first, second, job):
        a, b = sparse.elements(first), sparse.elements(second)
        positions = np.union1d(a.positions, b.positions)
        gaps.add(a.at(positions), b.at(positions))
    return gaps


def _mixed_gaps(first: Tensor, second: Tensor, job: Job) -> Gaps:
    thin, dense = (first, second) if sparse.is_sparse(first) else (second, first)
    if not is_affordable(dense):
        raise TooRepetitive(dense)
    elements, gaps, start = sparse.elements(thin), Gaps(), 0
    for raw in Reader(dense).blocks():
        numbers = as_numbers(raw, dense).reshape(-1)
        filled = elements.at(np.arange(start, start + numbers.size))
        gaps.add(*((filled, numbers) if thin is first else (numbers, filled)))
        start += numbers.size
        job.advance(numbers.size)
    return gaps


def measure(first: Tensor, second: Tensor, job: Job) -> Gaps | None:
    """None where the two pack their values so differently that no element has a partner."""
    a, b = (tensor if sparse.is_sparse(tensor) else viewable(tensor)[0] for tensor in (first, second))
    if a.shape != b.shape or (a.dtype != b.dtype and "float4_e2m1fn_x2" in (a.dtype, b.dtype)):
        return None
    if sparse.is_sparse(a) and sparse.is_sparse(b):
        return _sparse_gaps(a, b, job)
    if sparse.is_sparse(a) or sparse.is_sparse(b):
        return _mixed_gaps(a, b, job)
    return _plain_gaps(a, b, job)
