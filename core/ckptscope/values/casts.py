"""Casts blocks of floats to the same bits as torch does, in a time that does not depend on their values."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ckptscope.model.dtypes import ITEM_BYTES
from ckptscope.model.tensors import Tensor
from ckptscope.values.reading import Array, as_numbers, cached_pieces, number_type, raw_type

_OVERFLOWS, _UNDERFLOWS = 1, 2
# As float32 stores them.
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_TOO_LARGE_FOR_A_HALF, _LARGEST_BFLOAT = 0x477FF000, 0x7F7F0000
_SMALLEST_HALF_EXPONENT, _LARGEST_HALF_EXPONENT = 127 - 14, 127 + 15
_MANTISSA_BITS, _DROPPED_BITS = 23, 13
_HALF_INFINITY, _HALF_SIGN = 0x7C00, 0x8000


class Cast(NamedTuple):
    """Raw elements of the new dtype, and whether any finite number became infinite, or any other became zero."""

    elements: Array
    overflowed: bool
    underflowed: bool


@np.errstate(all="ignore")
def _cast_each(numbers: Array, dtype: str) -> tuple[Array, Array, Array]:
    """The plain way: the new elements, and masks of those that overflow and underflow."""
    # torch narrows through float32, which rounds a few values differently from one step.
    narrowed = numbers.astype(np.float32, copy=False) if ITEM_BYTES[dtype] < 4 else numbers
    block = narrowed.astype(number_type(dtype))
    widened = block if dtype.startswith("complex") or ITEM_BYTES[dtype] >= 4 else block.astype(np.float32)
    overflows = np.isfinite(numbers) & ~np.isfinite(widened)
    if dtype == "float8_e4m3fn":  # It has no Inf, so torch saturates.
        block = narrowed.clip(-448, 448).astype(block.dtype)
    return block.view(raw_type(dtype)), overflows, (widened == 0) & (numbers != 0)


@functools.cache
def _table(source: str, dtype: str) -> tuple[Array, Array | None]:
    """For a source of 8 or 16 bits: what each element becomes, and what it loses, if any loses anything."""
    every = np.arange(256 ** ITEM_BYTES[source], dtype=raw_type(source))
    with np.errstate(all="ignore"):
        elements, overflows, underflows = _cast_each(as_numbers(every, Tensor(source, every.shape)), dtype)
    losses = np.select([overflows, underflows], [_OVERFLOWS, _UNDERFLOWS]).astype(np.uint8)
    return elements, losses if losses.any() else None


def _by_table(raw: Array, source: str, dtype: str) -> Cast:
    elements, losses = _table(source, dtype)
    places = raw.astype(np.intp)
    lost = 0 if losses is None else int(np.bitwise_or.reduce(losses.take(places, mode="wrap")))
    return Cast(elements.take(places, mode="wrap"), bool(lost & _OVERFLOWS), bool(lost & _UNDERFLOWS))


@functools.cache
def _rounders() -> Array:
    """For each sign and exponent of a float32, a number whose sum with it has the half as its last 16 bits.

    Its last place is the half's, so the processor does the rounding. Its mantissa holds the half's sign and exponent.
    """
    signs, exponents = np.divmod(np.arange(512, dtype=np.uint32), 256)
    exponents = exponents.clip(_SMALLEST_HALF_EXPONENT, _LARGEST_HALF_EXPONENT)
    rest_of_half = signs << 15 | (exponents - _SMALLEST_HALF_EXPONENT) << 10
    bits: Array = signs << 31 | (exponents + _DROPPED_BITS) << _MANTISSA_BITS | rest_of_half
    return bits.view(np.float32)


def _to_half(bits: Array) -> Cast:
    """From the bits of float32. NumPy's own cast raises a processor flag for each loss, which is very slow."""
    sums = _rounders().take((bits >> _MANTISSA_BITS).astype(np.intp), mode="wrap")
    sums += bits.view(np.float32)
    halves, magnitudes = sums.view(np.uint32).astype(np.uint16), bits & _MAGNITUDE
    overflowed = False
    if magnitudes.max() >= _TOO_LARGE_FOR_A_HALF:
        too_large = magnitudes >= _TOO_LARGE_FOR_A_HALF
        overflowed = bool((too_large & (magnitudes < _INFINITY)).any())
        infinities = (bits >> 16).astype(np.uint16) & _HALF_SIGN | _HALF_INFINITY
        halves = np.where(too_large, infinities, halves)
        nans = magnitudes > _INFINITY
        halves[nans] = bits[nans].view(np.float32).astype(np.float16).view(np.uint16)
    return Cast(halves, overflowed, bool(np.count_nonzero(halves << 1) < np.count_nonzero(magnitudes)))


def _to_bfloat(numbers: Array) -> Cast | None:
    """None unless it is plain that nothing overflows, which spares most blocks a search."""
    magnitudes = numbers.view(np.uint32) & _MAGNITUDE
    if magnitudes.max() > _LARGEST_BFLOAT:
        return None
    elements = numbers.astype(number_type("bfloat16")).view(np.uint16)
    return Cast(elements, False, bool(np.count_nonzero(elements << 1) < np.count_nonzero(magnitudes)))


def _cast_piece(raw: Array, tensor: Tensor, dtype: str) -> Cast:
    if not tensor.flags and ITEM_BYTES[tensor.dtype] <= 2:
        return _by_table(raw, tensor.dtype, dtype)
    numbers = as_numbers(raw, tensor)
    if numbers.dtype == np.float32 and dtype == "bfloat16" and (usual := _to_bfloat(numbers)):
        return usual
    if dtype != "float16":
        elements, overflows, underflows = _cast_each(numbers, dtype)
        return Cast(elements, bool(overflows.any()), bool(underflows.any()))
    if numbers.dtype == np.float32:
        return _to_half(numbers.view(np.uint32))
    narrowed, overflows, underflows = _cast_each(numbers, "float32")
    half = _to_half(narrowed)
    return Cast(half.elements, half.overflowed or bool(overflows.any()), half.underflowed or bool(underflows.any()))


def cast(raw: Array, tensor: Tensor, dtype: str) -> Cast:
    """A block of `tensor`'s raw elements, with its `conj` and `neg` bits applied, as a flat block of `dtype`."""
    flat = raw.reshape(-1)
    elements = np.empty(flat.size, raw_type(dtype))
    overflowed = underflowed = False
    with np.errstate(all="ignore"):
        for place in cached_pieces(flat.size):
            piece = _cast_piece(flat[place], tensor, dtype)
            elements[place] = piece.elements
            overflowed |= piece.overflowed
            underflowed |= piece.underflowed
    return Cast(elements, overflowed, underflowed)
