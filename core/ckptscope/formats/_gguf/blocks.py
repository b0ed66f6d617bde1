"""GGML's tensor types, and the arithmetic of those that ckptscope decodes.

A decoder takes a row of bytes for each block, and returns a row of float32 for each. Its steps are in ggml's order, so
that the results agree to the last bit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ckptscope.model.layouts import Arrays, Box
from ckptscope.model.quantized.layout import Parts, from_runs

if TYPE_CHECKING:
    from numpy import ndarray as Array

PLAIN_TYPES = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64"}
PLAIN_TYPES[30] = "bfloat16"
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the 4-bit floats, with no negative zero, for scales that are halved.
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALVED_E8M0 = tuple(2.0 ** (code - 128) for code in range(256))


class Blocks:
    """The bytes of consecutive blocks, whose fields are read by their offset in a block."""

    def __init__(self, rows: Array, arrays: Arrays) -> None:
        self._rows, self.arrays = rows, arrays

    def half(self, start: int) -> Array:
        return self._rows[:, start : start + 2].copy().view("<f2").astype("float32")

    def signed(self, start: int, count: int) -> Array:
        return self._rows[:, start : start + count].view("int8").astype("float32")

    def fields(self, start: int, count: int, bits: int = 8, run: int = 0) -> Array:
        """The numbers in `count` bytes. Each `run` of bytes gives its lowest `bits` first, then its next, and so on."""
        runs = self._rows[:, start : start + count].reshape(len(self._rows), -1, 1, run or count)
        shifts = self.arrays.indices(range(0, 8, bits)).astype("uint8")[:, None]
        found: Array = ((runs >> shifts) & (2**bits - 1)).reshape(len(self._rows), -1)
        return found


def _less(codes: Array, middle: int) -> Array:
    centred: Array = codes.astype("float32") - middle
    return centred


def _scaled(codes: Array, scales: Array, minima: Array | None = None) -> Array:
    """Each scale, and each minimum that is taken off, is for an equal part of its block."""
    values: Array = codes.astype("float32", copy=False).reshape(*scales.shape, -1) * scales[..., None]
    if minima is not None:
        values -= minima[..., None]
    return values


def _five_bits(blocks: Blocks, start: int) -> Array:
    codes: Array = blocks.fields(start + 4, 16, 4) | blocks.fields(start, 4, 1, run=1) << 4
    return codes


def _six_bit_scales(blocks: Blocks) -> tuple[Array, Array]:
    """The eight scales and minima of Q4_K and Q5_K. The last four of each borrow the top bits of the first four."""
    found = []
    for number in (0, 1):
        first, shared = blocks.fields(4 + 4 * number, 4), blocks.fields(12, 4) >> 4 * number
        codes = blocks.arrays.empty("float32", [range(len(first)), range(8)])
        codes[:, :4], codes[:, 4:] = first & 63, shared & 15 | first >> 6 << 4
        found.append(blocks.half(2 * number) * codes)
    return found[0], found[1]


def _q2_k(blocks: Blocks) -> Array:
    both = blocks.fields(0, 16)
    return _scaled(blocks.fields(16, 64, 2, run=32), blocks.half(80) * (both & 15), blocks.half(82) * (both >> 4))


def _q3_k(blocks: Blocks) -> Array:
    codes = blocks.fields(32, 64, 2, run=32) | blocks.fields(0, 32, 1) << 2
    scales = blocks.fields(96, 8, 4) | blocks.fields(104, 4, 2) << 4
    return _scaled(_less(codes, 4), blocks.half(108) * _less(scales, 32))


def _q5_k(blocks: Blocks) -> Array:
    return _scaled(blocks.fields(48, 128, 4, run=32) | blocks.fields(16, 32, 1) << 4, *_six_bit_scales(blocks))


def _q6_k(blocks: Blocks) -> Array:
    codes = blocks.fields(0, 128, 4, run=64) | blocks.fields(128, 64, 2, run=32) << 4
    return _scaled(_less(codes, 32), blocks.half(208) * blocks.signed(192, 16))


def _iq4_xs(blocks: Blocks) -> Array:
    scales = blocks.fields(4, 4, 4, run=1) | blocks.fields(2, 2, 2, run=1) << 4
    codes = blocks.arrays.table(_NON_LINEAR).take(blocks.fields(8, 128, 4, run=16))
    return _scaled(codes, blocks.half(0) * _less(scales, 32))


def _mxfp4(blocks: Blocks) -> Array:
    table = blocks.arrays.table
    return _scaled(table(_DOUBLED_E2M1).take(blocks.fields(1, 16, 4)), table(_HALVED_E8M0).take(blocks.fields(0, 1)))


class BlockType(NamedTuple):
    name: str
    elements: int
    nbytes: int
    decode: Callable[[Blocks], Array] | None = None


BLOCK_TYPES = {
    2: BlockType("Q4_0", 32, 18, lambda b: b.half(0) * _less(b.fields(2, 16, 4), 8)),
    3: BlockType("Q4_1", 32, 20, lambda b: b.half(0) * b.fields(4, 16, 4) + b.half(2)),
    6: BlockType("Q5_0", 32, 22, lambda b: b.half(0) * _less(_five_bits(b, 2), 16)),
    7: BlockType("Q5_1", 32, 24, lambda b: b.half(0) * _five_bits(b, 4) + b.half(2)),
    8: BlockType("Q8_0", 32, 34, lambda b: b.half(0) * b.signed(2, 32)),
    9: BlockType("Q8_1", 32, 40),
    10: BlockType("Q2_K", 256, 84, _q2_k),
    11: BlockType("Q3_K", 256, 110, _q3_k),
    12: BlockType("Q4_K", 256, 144, lambda b: _scaled(b.fields(16, 128, 4, run=32), *_six_bit_scales(b))),
    13: BlockType("Q5_K", 256, 176, _q5_k),
    14: BlockType("Q6_K", 256, 210, _q6_k),
    15: BlockType("Q8_K", 256, 292),
    16: BlockType("IQ2_XXS", 256, 66),
    17: BlockType("IQ2_XS", 256, 74),
    18: BlockType("IQ3_XXS", 256, 98),
    19: BlockType("IQ1_S", 256, 50),
    20: BlockType("IQ4_NL", 32, 18, lambda b: b.half(0) * b.arrays.table(_NON_LINEAR).take(b.fields(2, 16, 4))),
    21: BlockType("IQ3_S", 256, 110),
    22: BlockType("IQ2_S", 256, 82),
    23: BlockType("IQ4_XS", 256, 136, _iq4_xs),
    29: BlockType("IQ1_M", 256, 56),
    34: BlockType("TQ1_0", 256, 54),
    35: BlockType("TQ2_0", 256, 66, lambda b: b.half(64) * _less(b.fields(0, 64, 2, run=32), 1)),
    39: BlockType("MXFP4", 32, 17, _mxfp4),
    40: BlockType("NVFP4", 64, 36),
    41: BlockType("Q1_0", 128, 18),
}


class BlockRecipe(NamedTuple):
    """Decodes a tensor of `shape` from its one part, the bytes of its blocks."""

    shape: tuple[int, ...]
    type: BlockType

    def values(self, parts: Parts, box: Box) -> Array:
        return from_runs(self.shape, box, functools.partial(self._run, parts), parts.arrays)

    def _run(self, parts: Parts, span: range) -> Array:
        _, elements, nbytes, decode = self.type
        assert decode
        first, last = span.start // elements, span[-1] // elements
        rows = parts.picked("blocks", [range(first * nbytes, (last + 1) * nbytes)]).reshape(-1, nbytes)
        return decode(Blocks(rows, parts.arrays)).reshape(-1)[span.start % elements :][: len(span)]
