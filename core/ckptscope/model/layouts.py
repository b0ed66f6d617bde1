"""How a tensor's elements lie in a file: strided, chunked, composite or encoded.

A layout is a passing view of one tensor, which `Tensor.layout` makes when it is asked for. To add one, subclass
`Encoded` (or `Layout`), write `read`, and make its tensors with `Tensor.encoded`.

Nothing here imports NumPy. `regions` needs no arrays at all, and `read` is lent what it needs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Protocol

from ckptscope.base.errors import CkptscopeError, cut_short, damaged
from ckptscope.model.dtypes import VALUES_PER_BYTE, bytes_of

if TYPE_CHECKING:
    from numpy import ndarray as Array

    from ckptscope.model.tensors import Chunk, Storage, Tensor

# A slice of a tensor: for each axis, an ascending range of its indices.
Box = Sequence[range]
Family = Literal["strided", "chunked", "composite", "encoded"]

_CHUNKS_KEPT = 64


def whole_box(shape: Sequence[int]) -> Box:
    return [range(size) for size in shape]


def boxes_of_run(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The offsets and sizes of the few boxes that hold, in order, the elements from `start` to before `stop`."""
    if not shape:
        yield (), ()
        return
    inner = shape[1:]
    row_length = math.prod(inner)
    while start < stop:
        row, column = divmod(start, row_length)
        if not column and (rows := (stop - start) // row_length):
            yield (row, *(0 for _ in inner)), (rows, *inner)
            start += rows * row_length
            continue
        end = min(row_length, column + stop - start)
        for offsets, sizes in boxes_of_run(inner, column, end):
            yield (row, *offsets), (1, *sizes)
        start += end - column


class NoValues(CkptscopeError):
    """A tensor's values cannot be given as one array."""

    code = "no-values"


class CannotDecode(NoValues):
    """A quantized weight's scheme has no decoder, or its file does not say all that decoding needs."""

    code = "not-decodable"


class Region(NamedTuple):
    """A strided tensor, and the place that it fills in the slice that was asked for."""

    tensor: Tensor
    place: tuple[slice, ...]


class Arrays(Protocol):
    """What a layout is lent in order to read. Each array is new, and has the box's shape."""

    def empty(self, dtype: str, box: Box) -> Array: ...

    def indices(self, axis: range) -> Array:
        """As int64."""

    def table(self, numbers: Sequence[float]) -> Array:
        """As float32."""

    def stored(self, tensor: Tensor, box: Box) -> Array:
        """The elements in a tensor's own storage, with byte order and `conj` and `neg` bits resolved."""

    def unpacked(self, tensor: Tensor, box: Box) -> Array:
        """The same, for a dtype of which several values share a byte."""

    def scattered(self, tensor: Tensor, box: Box) -> Array:
        """A sparse tensor's elements, zeros included."""


class Layout:
    """Answers for one tensor what it takes in the file, what is missing, and how to read a slice."""

    family: ClassVar[Family]
    # Of a quantized weight: a name such as NF4, its settings in words, and why it cannot be decoded, if so.
    scheme = details = obstacle = ""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property
    def dtype(self) -> str:
        """That of the values which `read` gives."""
        return self.tensor.dtype

    @property
    def nbytes(self) -> int:
        """The size of the tensor's elements as they are stored."""
        return sum(part.nbytes for _, part in self.tensor.parts)

    @property
    def storages(self) -> list[Storage]:
        return [storage for _, part in self.tensor.parts for storage in part.storages]

    @property
    def missing(self) -> bool:
        """Whether the file lacks some of the tensor's bytes."""
        return any(part.missing for _, part in self.tensor.parts)

    def regions(self, box: Box | None = None) -> Iterator[Region]:
        """Strided tensors that together fill `box`, or the whole tensor, without any decoding."""
        raise NoValues(f"This {self.tensor.kind} tensor is not stored element by element; load it with torch.")

    def read(self, box: Box, arrays: Arrays) -> Array:
        """The values in `box`, as a new array."""
        raise NotImplementedError


class Strided(Layout):
    """Elements at regular steps in one storage. A tensor on `meta` has the steps but no storage."""

    family = "strided"

    @property
    def nbytes(self) -> int:
        return bytes_of(self.tensor.dtype, self.tensor.numel)

    @property
    def storages(self) -> list[Storage]:
        return [self.tensor.storage] if self.tensor.storage else []

    @property
    def missing(self) -> bool:
        tensor = self.tensor
        return bool(tensor.storage and tensor.numel and tensor.byte_range[1] > tensor.storage.present)

    def _check_has_data(self) -> None:
        if self.tensor.numel and not self.tensor.storage:
            raise NoValues(f"This {self.tensor.kind} tensor has no data of its own; it was saved without any.")

    def regions(self, box: Box | None = None) -> Iterator[Region]:
        self._check_has_data()
        view = self.tensor if box is None else self.tensor.sliced(box)
        if view.numel:
            yield Region(view, tuple(slice(0, size) for size in view.shape))

    def read(self, box: Box, arrays: Arrays) -> Array:
        self._check_has_data()
        return arrays.stored(self.tensor, box)


def _meeting(box: Box, chunk: Chunk) -> tuple[Box, tuple[slice, ...]]:
    """Where a box and a chunk meet: first in the chunk's own indices, then as a place in the box."""
    inner, place = [], []
    for axis, start, size in zip(box, chunk.offsets, chunk.sizes, strict=True):
        low = len(range(axis.start, min(start, axis.stop), axis.step))
        high = len(range(axis.start, min(start + size, axis.stop), axis.step))
        shared = axis[low:high]
        inner.append(range(shared.start - start, shared.stop - start, axis.step))
        place.append(slice(low, high))
    return inner, tuple(place)


class Chunked(Layout):
    """Boxes of the tensor, each a strided tensor in a file of its own, which is opened only when it is read."""

    family = "chunked"

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        # Consecutive slices mostly lie in the same chunks.
        self._recent: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return bytes_of(self.tensor.dtype, self.tensor.numel)

    @property
    def missing(self) -> bool:
        return any(chunk.load is None for chunk in self.tensor.chunks)

    def regions(self, box: Box | None = None) -> Iterator[Region]:
        used = {}
        for number, chunk in enumerate(self.tensor.chunks):
            inner, place = _meeting(whole_box(self.tensor.shape) if box is None else box, chunk)
            if not all(inner):
                continue
            if chunk.load is None:
                raise cut_short("a part of a distributed tensor is missing")
            used[number] = self._recent.get(number) or chunk.load()
            yield Region(used[number].sliced(inner), place)
        self._recent = dict(itertools.islice(used.items(), _CHUNKS_KEPT))

    def read(self, box: Box, arrays: Arrays) -> Array:
        values = arrays.empty(self.dtype, box)
        for view, place in self.regions(box):
            values[place] = arrays.stored(view, whole_box(view.shape))
        return values


class Composite(Layout):
    """Made of other tensors, which no one array can stand for: a nested tensor, or a subclass that wraps some."""

    family = "composite"

    @property
    def nbytes(self) -> int:
        # A wrapper's inner tensors are its attributes, not its parts.
        return super().nbytes if self.tensor.parts else bytes_of(self.tensor.dtype, self.tensor.numel)

    def read(self, box: Box, arrays: Arrays) -> Array:
        if self.tensor.kind == "wrapper":
            raise NoValues("This wrapper tensor has no data of its own; select one of the tensors inside it.")
        raise NoValues(f"The rows of a {self.tensor.kind} tensor may differ in shape; load it with torch.")


class Sparse(Composite):
    """Indices and values. Every other element is zero."""

    def read(self, box: Box, arrays: Arrays) -> Array:
        return arrays.scattered(self.tensor, box)


class Encoded(Layout):
    """Values that are computed from what is stored, which is the tensor's `parts`."""

    family = "encoded"


class Quantized(Encoded):
    """torch's own quantization: strided integers, with a scale and a zero point for the tensor or each channel."""

    @property
    def dtype(self) -> str:
        return "float32"

    @property
    def nbytes(self) -> int:
        return Strided(self.tensor).nbytes

    @property
    def storages(self) -> list[Storage]:
        return Strided(self.tensor).storages + super().storages

    @property
    def missing(self) -> bool:
        return Strided(self.tensor).missing or super().missing

    def read(self, box: Box, arrays: Arrays) -> Array:
        tensor = self.tensor
        codes = arrays.unpacked(tensor, box) if tensor.dtype in VALUES_PER_BYTE else arrays.stored(tensor, box)
        # The order and width of each step are torch's, so that the results agree to the last bit.
        values = codes.astype("float32")
        match tensor.recipe[1][4] if tensor.recipe else None:
            case (_, float() | int() as scale, int() as zero_point) if abs(zero_point) <= 1 << 31:
                values[...] = codes.astype("int64") - zero_point
                values *= scale
            case (_, _, _, int() as axis) if self._has_channels(axis):
                spread = [1] * len(box)
                spread[axis] = len(box[axis])
                scales, zero_points = (arrays.stored(part, [box[axis]]).reshape(spread) for _, part in tensor.parts)
                values -= zero_points.astype("float32")
                values[...] = values * scales
            case _:
                raise damaged("a quantized tensor's scales do not fit it")
        return values

    def _has_channels(self, axis: int) -> bool:
        shape = self.tensor.shape
        return 0 <= axis < len(shape) and [part.shape for _, part in self.tensor.parts] == [(shape[axis],)] * 2
