"""Tensors and storages as a file describes them. No values are held."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, get_args

from ckptscope.base import limits
from ckptscope.base.errors import CkptscopeError, cut_short, damaged
from ckptscope.model.dtypes import ITEM_BYTES, UnknownDtype, bytes_of
from ckptscope.model.layouts import Box, Chunked, Composite, Layout, Quantized, Sparse, Strided
from ckptscope.storage.sources import ByteSource, Window


class Holder(Protocol):
    """Knows where the bytes of its storages lie."""

    big_endian: bool

    def open(self, storage: Storage) -> ByteSource: ...

    def crc(self, storage: Storage) -> int:
        """0 where none was recorded."""


class Offsets:
    """Storages that lie at known offsets of one source."""

    def __init__(self, source: ByteSource, big_endian: bool = False) -> None:
        self.source, self.big_endian = source, big_endian
        self._starts: dict[str, int] = {}

    def place(self, storage: Storage, start: int) -> None:
        self._starts[storage.key] = start
        storage.holder = self
        storage.present = max(0, min(storage.nbytes, self.source.size - start))

    def open(self, storage: Storage) -> ByteSource:
        return Window(self.source, self._starts[storage.key], storage.present)

    def crc(self, storage: Storage) -> int:
        return 0


class Storage:
    """One run of bytes. `present` is how many of them the file really has."""

    holder: Holder | None = None
    # Why this storage has to be on the CPU: always, or for as long as its pickle builds it the same way.
    host_only = ""
    host_only_as_pickled = ""

    def __init__(self, key: str, dtype: str, nbytes: int, device: str | None) -> None:
        self.key, self.dtype, self.nbytes, self.device = key, dtype, nbytes, device
        self.present = 0

    def __setstate__(self, state: object) -> None:
        raise damaged("its pickle sets attributes on a storage")

    @property
    def crc(self) -> int:
        return self.holder.crc(self) if self.holder else 0

    @property
    def big_endian(self) -> bool:
        return bool(self.holder and self.holder.big_endian)

    def open(self) -> ByteSource:
        if self.holder is None:
            raise cut_short(f"storage {self.key!r} is missing")
        return self.holder.open(self)

    def is_local(self) -> bool:
        """Whether threads may read it in any order, which a compressed or remote record does not allow."""
        try:
            return self.open().descriptor() is not None
        except CkptscopeError:
            return False

    def as_tensor(self) -> Tensor:
        tensor = Tensor(self.dtype, (self.nbytes // ITEM_BYTES[self.dtype],), (1,), 0, self)
        tensor.kind = "storage"
        return tensor


class Geometry(NamedTuple):
    """`span` counts the elements from a tensor's first to its last, gaps included."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    numel: int
    span: int
    contiguous: bool


def contiguous_stride(shape: Sequence[int]) -> tuple[int, ...]:
    stride, step = [], 1
    for size in reversed(shape):
        stride.append(step)
        step *= max(size, 1)
    return tuple(reversed(stride))


@functools.lru_cache(4096)
def _geometry(given_shape: tuple[int, ...], given_stride: tuple[int, ...] | None) -> Geometry:
    shape = tuple(array("q", given_shape))
    if len(shape) > limits.DIMENSIONS or math.prod(filter(None, shape)) >= 1 << 63:
        raise damaged("a tensor has an impossible shape")
    dense = contiguous_stride(shape)
    stride = dense if given_stride is None else tuple(array("q", given_stride))
    if len(shape) != len(stride) or min(shape + stride, default=0) < 0:
        raise damaged("a tensor has an impossible shape or stride")
    numel = math.prod(shape)
    span = numel and 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    contiguous = all(size == 1 or a == b for size, a, b in zip(shape, stride, dense, strict=True))
    return Geometry(shape, stride, numel, span, contiguous or not numel)


class Chunk(NamedTuple):
    """One rank's part of a distributed tensor. `load` is None if its file is missing."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    load: Callable[[], Tensor] | None
    # Set where the chunk is a view of a storage that is already open, and that other chunks may share.
    storage: Storage | None = None

    @property
    def piece(self) -> Piece:
        return self.storage or self


# What has a CRC of its own.
Piece = Storage | Chunk

SparseKind = Literal["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"]
Kind = Literal["dense", "storage", "meta", "chunked", "quantized", "encoded", "nested", "jagged", "wrapper", SparseKind]

_LAYOUTS: dict[Kind, type[Layout]] = {
    "chunked": Chunked,
    "quantized": Quantized,
    "nested": Composite,
    "jagged": Composite,
    "wrapper": Composite,
    **dict.fromkeys(get_args(SparseKind), Sparse),
}


class Tensor:
    """What a file says of one tensor. `kind` is what torch would make of it; `layout` is how to get at its values.

    Rare attributes default at class level, which keeps a million plain tensors cheap.
    """

    kind: Kind = "dense"
    requires_grad = False
    is_parameter = False
    # Only where the file says so.
    is_buffer = False
    # torch's lazy `conj` and `neg` bits.
    flags: dict[str, object] | None = None
    # Python attributes, and the class, of a tensor subclass.
    state: object = None
    subclass: object = None
    # For kinds other than dense: the rebuild function's name and arguments, and the tensors among them.
    recipe: tuple[str, tuple[object, ...]] | None = None
    parts: tuple[tuple[str, Tensor], ...] = ()
    chunks: tuple[Chunk, ...] = ()
    # Makes the layout of a tensor that torch has no kind for.
    encoding: Callable[[Tensor], Layout] | None = None
    # The device, where an argument states it rather than a storage's tag.
    stated_device: str | None = None
    shard = ""

    def __init__(
        self,
        dtype: str,
        shape: Sequence[int],
        stride: Sequence[int] | None = None,
        offset: int = 0,
        storage: Storage | None = None,
    ) -> None:
        # Summing rejects anything but numbers, before a nest of tuples could be hashed.
        sum(shape, sum(stride or ()))
        self.geometry = geometry = _geometry(tuple(shape), None if stride is None else tuple(stride))
        self.dtype, self.offset, self.storage = dtype, offset, storage
        width = dtype.nbytes if type(dtype) is UnknownDtype else ITEM_BYTES.get(dtype)
        if not isinstance(offset, int) or not 0 <= offset < 1 << 63 or width is None:
            raise damaged("a tensor has an impossible offset or dtype")
        reaches_past = storage and geometry.span and 0 < storage.nbytes < (offset + geometry.span) * width
        if storage and reaches_past and self.byte_range[1] > storage.nbytes:
            raise damaged("a tensor reaches past the end of its storage")

    @classmethod
    def encoded(
        cls, encoding: Callable[[Tensor], Layout], dtype: str, shape: Sequence[int], parts: Mapping[str, Tensor]
    ) -> Tensor:
        """A tensor whose values, of `dtype` and `shape`, the layout `encoding` computes from `parts`."""
        tensor = cls(dtype, shape)
        tensor.kind, tensor.encoding, tensor.parts = "encoded", encoding, tuple(parts.items())
        return tensor

    def __setstate__(self, state: object) -> None:
        """Before torch 0.4, an empty tensor was pickled and then filled."""
        if isinstance(state, tuple) and len(state) == 4 and isinstance(state[0], Storage):
            storage, offset, shape, stride = state
            vars(self).update(vars(Tensor(storage.dtype, shape, stride, offset, storage)))
        elif isinstance(state, tuple) and len(state) == 5 and isinstance(state[0], Tensor):
            vars(self).update(vars(state[0]), requires_grad=state[3] is True)
        elif isinstance(state, dict):
            self.state = state

    def as_bytes(self) -> Tensor:
        """The bytes between the first and last element of a strided tensor."""
        start, end = self.byte_range
        return Tensor("uint8", (end - start,), None, start, self.storage)

    def copy(self) -> Tensor:
        twin = object.__new__(Tensor)
        vars(twin).update(vars(self))
        return twin

    def sliced(self, box: Box) -> Tensor:
        """A view of part of a strided tensor."""
        axes = list(zip(box, self.geometry.stride, strict=True))
        stride = tuple(axis.step * step if len(axis) > 1 else step for axis, step in axes)
        view = self.copy()
        view.geometry = _geometry(tuple(len(axis) for axis in box), stride)
        view.offset += sum(axis.start * step for axis, step in axes)
        return view

    @property
    def layout(self) -> Layout:
        """Made anew each time; keep it for a series of reads."""
        if self.encoding:
            return self.encoding(self)
        if self.chunks:
            return Chunked(self)
        return _LAYOUTS.get(self.kind, Strided)(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.geometry.shape

    @property
    def numel(self) -> int:
        return self.geometry.numel

    @property
    def nbytes(self) -> int:
        # Here and below, the common case is answered without making a layout.
        return bytes_of(self.dtype, self.geometry.numel) if self.storage else self.layout.nbytes

    @property
    def byte_range(self) -> tuple[int, int]:
        """The part of its storage between the tensor's first and last element."""
        return bytes_of(self.dtype, self.offset), bytes_of(self.dtype, self.offset + self.geometry.span)

    @property
    def device(self) -> str | None:
        if self.stated_device:
            return self.stated_device
        if self.storage:
            return self.storage.device
        return self.parts[0][1].device if self.parts else None

    @property
    def storages(self) -> list[Storage]:
        return [self.storage] if self.storage and not self.parts else self.layout.storages

    @property
    def pieces(self) -> list[Piece]:
        if self.encoding:
            return [piece for _, part in self.parts for piece in part.pieces]
        return [*self.storages, *(chunk.piece for chunk in self.chunks)]

    @property
    def missing(self) -> bool:
        """Whether the file lacks some of this tensor's bytes."""
        storage = self.storage
        if storage and not self.parts and 0 < storage.nbytes <= storage.present:
            return False
        return self.layout.missing

    @property
    def identity(self) -> Hashable:
        """Equal for tied tensors: the same elements of the same storage."""
        if self.storage and self.geometry.numel:
            return self.storage, self.offset, self.geometry, self.dtype
        return id(self)
