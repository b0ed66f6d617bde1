"""The arithmetic that most schemes share: a code less its block's zero point, times its block's scale."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckptscope.base.errors import damaged
from ckptscope.base.text import format_shape
from ckptscope.model.layouts import Box
from ckptscope.model.quantized.layout import Parts, blocks_in
from ckptscope.model.tensors import Tensor

if TYPE_CHECKING:
    from numpy import ndarray as Array

    from ckptscope.model.quantized.layout import Picks

# The 4-bit float of MXFP4 and NVFP4, whose top bit is the sign.
E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
# A scale that is only an exponent.
E8M0 = (*(2.0 ** (code - 127) for code in range(255)), math.nan)
WIDE_FLOATS = ("float16", "bfloat16", "float32")
UNFIT = "its scales do not fit its shape"


class Codes(NamedTuple):
    """The numbers in one stored tensor.

    With `bits`, several lie in each element along `axis`, from the low bits up; `order` has the place of each within
    its element, where that is not the natural one. With a `table`, they stand for its entries.
    """

    role: str
    bits: int = 0
    axis: int = -1
    order: tuple[int, ...] = ()
    table: tuple[float, ...] = ()

    def at(self, parts: Parts, picks: Picks) -> Array:
        found = self._unpacked(parts, picks) if self.bits else parts.picked(self.role, picks)
        return parts.arrays.table(self.table).take(found) if self.table else found.astype("float32")

    def _unpacked(self, parts: Parts, picks: Picks) -> Array:
        axis = self.axis % len(picks)
        places = parts.indices(picks[axis])
        if self.order:
            within = places % len(self.order)
            places = places - within + parts.arrays.table(self.order).astype("int64").take(within)

        def words(numbers: Array) -> Array:
            found = parts.picked(self.role, [*picks[:axis], numbers, *picks[axis + 1 :]])
            return found.view(f"u{found.itemsize}")

        width = 8 if parts.tensors[self.role].dtype == "uint8" else 32
        starts = places * self.bits
        found = words(starts // width)
        if width % self.bits:
            # A number may end in the next word.
            ends = words((starts + self.bits - 1) // width)
            found = found.astype("uint64") | ends.astype("uint64") << 32
        shifts = (starts % width).astype(found.dtype).reshape([-1] + [1] * (len(picks) - axis - 1))
        unpacked: Array = (found >> shifts) & (2**self.bits - 1)
        return unpacked


class Affine(NamedTuple):
    """`blocks` has, for each axis, how many indices share a scale.

    Along `grouped_axis`, the part "groups" names each index's scale instead. The part "global scale", if there
    is one, divides every scale. `factor` multiplies the result.
    """

    codes: Codes
    blocks: tuple[int, ...]
    scales: Codes = Codes("scales")
    zeros: Codes | None = None
    grouped_axis: int | None = None
    factor: float = 1.0

    def values(self, parts: Parts, box: Box) -> Array:
        picks = [self._scale_of_each(parts, axis, indices) for axis, indices in enumerate(box)]
        values, scales = self.codes.at(parts, box), self.scales.at(parts, picks)
        if "global scale" in parts.tensors:
            scales = scales / Codes("global scale").at(parts, [range(1)])
        if self.zeros:
            values -= self.zeros.at(parts, picks)
        values *= scales
        if self.factor != 1:
            values *= self.factor
        return values

    def _scale_of_each(self, parts: Parts, axis: int, indices: range) -> range | Array:
        count = parts.tensors[self.scales.role].shape[axis]
        if axis == self.grouped_axis:
            groups = parts.picked("groups", [indices])
            if groups.min() < 0 or groups.max() >= count:
                raise damaged("a quantized weight's index names a group that has no scale")
            return groups
        if count == 1:
            return range(1)
        return indices if self.blocks[axis] == 1 else parts.indices(indices) // self.blocks[axis]


def scale_codes(scales: Tensor) -> Codes:
    """Bytes are exponents."""
    return Codes("scales", table=E8M0) if scales.dtype == "uint8" else Codes("scales")


def _block_along(size: int, count: int, stated: Collection[int]) -> int | None:
    if count in (1, size):
        return size // max(count, 1)
    fitting = {block for block in stated if block > 0 and blocks_in(size, block) == count}
    if not stated and count:
        # Blocks divide an axis evenly, or else their size is a power of two.
        usual = (size // count, *(2**power for power in range(size.bit_length())))
        fitting = {block for block in usual if block and blocks_in(size, block) == count}
    return fitting.pop() if len(fitting) == 1 else None


def blocks_of(shape: Sequence[int], grid: Sequence[int], stated: Sequence[Sequence[int]] = ()) -> tuple[int, ...]:
    """The block that cuts `shape` into `grid`; empty unless exactly one does.

    `stated` are those that a config names, for the last axes.
    """
    if len(shape) != len(grid):
        return ()
    found = []
    for axis in range(-len(shape), 0):
        sizes = {block[axis] for block in stated if len(block) >= -axis}
        if (size := _block_along(shape[axis], grid[axis], sizes)) is None:
            return ()
        found.append(size)
    return tuple(found)


def granularity(shape: Sequence[int], blocks: Sequence[int]) -> str:
    """What shares a scale, in words."""
    if tuple(blocks) == tuple(shape):
        return "one scale"
    if set(blocks[:-1]) <= {1}:
        return "a scale for each channel" if blocks[-1] == shape[-1] else f"groups of {blocks[-1]}"
    return f"blocks of {format_shape(blocks)}"
