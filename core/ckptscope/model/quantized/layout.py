"""The layout of a quantized weight, and the reads that every scheme's arithmetic is made of."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ckptscope.model.layouts import Arrays, Box, CannotDecode, Encoded, boxes_of_run
from ckptscope.model.tensors import Tensor, contiguous_stride

if TYPE_CHECKING:
    from numpy import ndarray as Array

    # For each axis, a range of its indices or an array of them.
    Picks = Sequence[range | Array]

# How many values are worked on at once. Their intermediate arrays take some tens of bytes for each.
_AT_ONCE = 1 << 19
# A run this short is decoded whole, however little of it is wanted.
_SHORT_RUN = 1 << 15


class Parts:
    """Reads the stored tensors of one weight, each known by its role."""

    def __init__(self, tensor: Tensor, arrays: Arrays) -> None:
        self.tensors, self.arrays = dict(tensor.parts), arrays

    def picked(self, role: str, picks: Picks) -> Array:
        """The stored elements at every combination of `picks`."""
        box = [each if isinstance(each, range) else range(int(each.min()), int(each.max()) + 1) for each in picks]
        tensor = self.tensors[role]
        # A part may lie in several ranks' files.
        found = tensor.layout.read(box, self.arrays)
        for axis, each in enumerate(picks):
            if not isinstance(each, range):
                found = found.take(each - box[axis].start, axis)
        return found

    def indices(self, pick: range | Array) -> Array:
        return self.arrays.indices(pick) if isinstance(pick, range) else pick


class Recipe(Protocol):
    """The arithmetic of one scheme."""

    def values(self, parts: Parts, box: Box) -> Array:
        """As float32. The box is small, and not empty."""


class Transposed(NamedTuple):
    """A weight that is stored with its last two axes exchanged."""

    stored: Recipe

    def values(self, parts: Parts, box: Box) -> Array:
        return self.stored.values(parts, [*box[:-2], box[-1], box[-2]]).swapaxes(-1, -2)


class Scheme(NamedTuple):
    """`name` fits where a dtype would stand. With no `recipe`, `obstacle` says why there are no values."""

    name: str
    details: str
    recipe: Recipe | None = None
    obstacle: str = ""

    def refused(self, obstacle: str) -> Scheme:
        return self._replace(recipe=None, obstacle=obstacle)


def _halves(box: Box, out: Array) -> Iterator[tuple[Box, Array]]:
    """Cuts the outermost axis that can be cut."""
    axis = next(axis for axis, indices in enumerate(box) if len(indices) > 1)
    middle = len(box[axis]) // 2
    for half in (slice(middle), slice(middle, None)):
        yield [*box[:axis], box[axis][half], *box[axis + 1 :]], out[(slice(None),) * axis + (half,)]


class Decoded(Encoded):
    """A weight's values, worked out a piece at a time from the tensors that store it."""

    def __init__(self, tensor: Tensor, scheme: Scheme) -> None:
        super().__init__(tensor)
        self.scheme, self.details, self.obstacle = scheme.name, scheme.details, scheme.obstacle
        self._recipe = scheme.recipe

    def read(self, box: Box, arrays: Arrays) -> Array:
        if self._recipe is None:
            raise CannotDecode(f"This {self.scheme} weight cannot be decoded, since {self.obstacle}.")
        out = arrays.empty(self.dtype, box)
        if out.size:
            self._fill(out, box, self._recipe, Parts(self.tensor, arrays))
        return out

    def _fill(self, out: Array, box: Box, recipe: Recipe, parts: Parts) -> None:
        if out.size <= _AT_ONCE:
            out[...] = recipe.values(parts, box).astype(out.dtype, copy=False)
            return
        for half, place in _halves(box, out):
            self._fill(place, half, recipe, parts)


def decoded(scheme: Scheme, dtype: str, shape: Sequence[int], parts: Mapping[str, Tensor]) -> Tensor:
    """The tensor that `parts` stand for."""
    return Tensor.encoded(functools.partial(Decoded, scheme=scheme), dtype, shape, parts)


def from_runs(
    shape: Sequence[int], box: Box, run: Callable[[range], Array], arrays: Arrays, dtype: str = "float32"
) -> Array:
    """A box of a weight that is encoded in row-major order, where `run` decodes consecutive elements."""
    stride = contiguous_stride(shape)

    def fill(out: Array, box: Box) -> None:
        first, last = (sum(axis[end] * step for axis, step in zip(box, stride, strict=True)) for end in (0, -1))
        span = range(first, last + 1)
        if len(span) == out.size:
            out[...] = run(span).reshape(out.shape)
        elif len(span) <= max(_SHORT_RUN, 2 * out.size):
            places = arrays.indices(range(1)).reshape(())
            for axis, step in zip(box, stride, strict=True):
                places = places[..., None] + (arrays.indices(axis) - axis[0]) * step
            out[...] = run(span).take(places)
        else:
            for half, place in _halves(box, out):
                fill(place, half)

    values = arrays.empty(dtype, box)
    fill(values, box)
    return values


def blocks_in(size: int, block: int) -> int:
    """How many blocks cover `size`. The last may be short."""
    return -(-size // block)


class _Viewed(Encoded):
    """Another shape of a tensor that does not lie in one run, such as one that several ranks saved; or its bytes."""

    def read(self, box: Box, arrays: Arrays) -> Array:
        return from_runs(self.tensor.shape, box, functools.partial(self._run, arrays), arrays, self.dtype)

    def _run(self, arrays: Arrays, span: range) -> Array:
        ((_, source),) = self.tensor.parts
        each, layout = self.tensor.numel // source.numel, source.layout
        elements = range(span.start // each, span[-1] // each + 1)
        run, done = arrays.empty(source.dtype, [elements]), 0
        for offsets, sizes in boxes_of_run(source.shape, elements.start, elements.stop):
            part = layout.read([range(at, at + size) for at, size in zip(offsets, sizes, strict=True)], arrays)
            run[done : done + part.size] = part.reshape(-1)
            done += part.size
        return (run if self.dtype == source.dtype else run.view("uint8"))[span.start % each :][: len(span)]


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in another shape; or the tensor as it is, if they are not as many."""
    if math.prod(shape) != tensor.numel or tuple(shape) == tensor.shape:
        return tensor
    if tensor.storage and tensor.geometry.contiguous:
        return Tensor(tensor.dtype, shape, None, tensor.offset, tensor.storage)
    return Tensor.encoded(_Viewed, tensor.dtype, shape, {"viewed": tensor})


def bytes_in(tensor: Tensor) -> Tensor:
    """The bytes of its elements, in row-major order."""
    if tensor.storage and tensor.geometry.contiguous:
        return tensor.as_bytes()
    return Tensor.encoded(_Viewed, "uint8", (tensor.nbytes,), {"viewed": tensor})
