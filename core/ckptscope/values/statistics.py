"""A tensor's statistics and histogram."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from ckptscope.base.jobs import Job
from ckptscope.model.dtypes import ITEM_BYTES
from ckptscope.model.tensors import Tensor
from ckptscope.values.overlap import Folded, fold, numbers_in_use, weighed
from ckptscope.values.reading import Array, Reader, as_numbers, as_real, cached_pieces, raw_type, viewable
from ckptscope.values.results import Statistics

_BINS = 64
# NumPy widens what it tallies to 64 bits, which should still fit in the cache.
_TALLIES_IN_A_BLOCK = 4
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000}


_Block = tuple[Array, Array | None]


def _raw_blocks(folded: Folded, job: Job) -> Iterator[_Block]:
    reader = Reader(folded.tensors[0])
    for box, weights in folded.blocks():
        raw = reader.read(box)
        yield raw, weights
        job.advance(raw.nbytes)


def _number_blocks(folded: Folded, job: Job) -> Iterator[_Block]:
    for raw, all_weights in _raw_blocks(folded, job):
        numbers, weights = numbers_in_use(as_numbers(raw, folded.tensors[0]), all_weights)
        for piece in cached_pieces(numbers.size):
            yield numbers[piece], None if weights is None else weights[piece]


def _is_plainly_finite(raw: Array, dtype: str) -> bool:
    """From the bits alone, which is many times as fast as widening them. False means only that it is not plain."""
    if dtype not in _INFINITY_BITS:
        return False
    infinity, sign = _INFINITY_BITS[dtype], 1 << (8 * raw.itemsize - 1)
    # As signed integers the positive floats are the largest, and as unsigned ones the negative.
    return bool(raw.view(f"<i{raw.itemsize}").max() < infinity and raw.max() < infinity | sign)


def _tallied(folded: Folded, job: Job) -> _Block | None:
    """For a large tensor of 8 or 16 bits, each of its few distinct numbers and how often it occurs."""
    (tensor,) = folded.tensors
    width = ITEM_BYTES.get(tensor.dtype, 0)
    if width not in (1, 2) or tensor.numel < 256**width or folded.weights is not None:
        return None
    counts = np.zeros(256**width, np.int64)
    for raw, _ in _raw_blocks(folded, job):
        for part in np.array_split(raw.reshape(-1), _TALLIES_IN_A_BLOCK):
            counts += np.bincount(part, minlength=counts.size)
    present = np.flatnonzero(counts)
    job.advance(tensor.nbytes)  # There is no second pass.
    return numbers_in_use(as_numbers(present.astype(raw_type(tensor.dtype)), tensor), counts[present])


def count_non_finite(tensor: Tensor, job: Job) -> tuple[int, int]:
    """How many NaNs, and how many infinities."""
    folded = fold(viewable(tensor)[0])
    nans = infinities = 0
    (tensor,) = folded.tensors
    for raw, all_weights in _raw_blocks(folded, job):
        if _is_plainly_finite(raw, tensor.dtype):
            continue
        numbers, weights = numbers_in_use(as_numbers(raw, tensor), all_weights)
        if not np.isfinite(numbers).all():
            nans += weighed(np.isnan(numbers), weights)
            infinities += weighed(np.isinf(numbers), weights)
    return nans * folded.repeats, infinities * folded.repeats


def _finite(values: Array, weights: Array | None) -> tuple[Array, Array | None]:
    finite = np.isfinite(values)
    if finite.all():
        return values, weights
    return values[finite], None if weights is None else weights[finite]


def _count(values: Array, weights: Array | None) -> int:
    return values.size if weights is None else int(weights.sum())


def _histogram(blocks: Iterable[_Block], low: float, high: float) -> Array:
    histogram, half_width = np.zeros(_BINS, np.int64), (high / 2 - low / 2) or 1.0
    for numbers, all_weights in blocks:
        values, weights = _finite(as_real(numbers), all_weights)
        values *= 0.5
        values -= low / 2
        values /= half_width
        values *= _BINS
        bins = values.astype(np.intp).clip(0, _BINS - 1)
        if weights is None:
            histogram += np.bincount(bins, minlength=_BINS)
        else:
            np.add.at(histogram, bins, weights)
    return histogram


def statistics(tensor: Tensor, job: Job) -> Statistics:
    """Those of the numbers that a tensor stores. The note says where these are not its values."""
    tensor, note = viewable(tensor)
    return folded_statistics(fold(tensor), note, job)


@np.errstate(all="ignore")
def folded_statistics(folded: Folded, note: str, job: Job) -> Statistics:
    if folded.tensors[0].dtype.startswith("complex"):
        note = f"{note} The figures are of magnitudes.".strip()
    job.begin("Reading the tensor", 2 * folded.tensors[0].nbytes)
    count = finite_count = zeros = nans = 0
    low, high, mean, squares = math.inf, -math.inf, 0.0, 0.0
    tally = _tallied(folded, job)
    for numbers, all_weights in [tally] if tally else _number_blocks(folded, job):
        all_values = as_real(numbers)
        count += _count(all_values, all_weights)
        values, weights = _finite(all_values, all_weights)
        if values.size < all_values.size:
            nans += weighed(np.isnan(all_values), all_weights)
        if values.size:
            size = _count(values, weights)
            zeros += weighed(values == 0, weights)
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            # Merging each block's own mean and spread keeps precision where a sum of squares would not.
            block_mean = float(np.average(values, weights=weights))
            values -= block_mean
            spread = float(np.average(np.square(values, out=values), weights=weights)) * size
            share, shift = size / (finite_count + size), block_mean - mean
            squares += spread + shift * shift * finite_count * share
            mean, finite_count = mean + shift * share, finite_count + size
    infinities = count - finite_count - nans
    count, zeros, nans, infinities = (number * folded.repeats for number in (count, zeros, nans, infinities))
    if not finite_count:
        return Statistics(None, None, None, None, count, zeros, nans, infinities, (), note)
    bins = _histogram([tally] if tally else _number_blocks(folded, job), low, high)
    deviation, histogram = math.sqrt(squares / finite_count), tuple(each * folded.repeats for each in bins.tolist())
    return Statistics(low, high, mean, deviation, count, zeros, nans, infinities, histogram, note)
