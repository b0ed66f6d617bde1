"""Reads any box of a tensor's elements, in memory that does not depend on the tensor's size."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ckptscope.base.errors import CkptscopeError, damaged
from ckptscope.model.dtypes import ITEM_BYTES, VALUES_PER_BYTE, require_known
from ckptscope.model.layouts import Box as Box
from ckptscope.model.layouts import NoValues
from ckptscope.model.tensors import Storage, Tensor
from ckptscope.storage.sources import ByteSource

Array: TypeAlias = np.ndarray
BLOCK_ELEMENTS = 1 << 21
_CACHED_ELEMENTS = 1 << 15
_LARGEST_READ, _SMALL_READ = 16 << 20, 128 << 10
# NumPy has no type for an element of these, so `as_numbers` unpacks them.
WIDENED = ("complex32", "float4_e2m1fn_x2")
_SOURCES_KEPT = 64
_STORED_AS = {"qint8": "int8", "quint8": "uint8", "qint32": "int32", "bits16": "uint16"}
_FLOAT4 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


def raw_type(dtype: str) -> np.dtype:
    """A type of the right width, in which copying changes no bit."""
    require_known(dtype)
    return np.dtype("<c16" if ITEM_BYTES[dtype] == 16 else f"<u{ITEM_BYTES[dtype]}")


def number_type(dtype: str) -> np.dtype:
    require_known(dtype)
    if dtype == "bfloat16" or dtype.startswith("float8"):
        import ml_dtypes  # Late, since it can take a second.

        small: np.dtype = np.dtype(getattr(ml_dtypes, dtype))
        return small
    return np.dtype(_STORED_AS.get(dtype, "uint8" if dtype.startswith(("bits", "quint")) else dtype))


def element_type(dtype: str) -> np.dtype:
    """NumPy's type for a dtype, or bare bits where one element holds numbers that NumPy has no type for."""
    return raw_type(dtype) if dtype in WIDENED else number_type(dtype)


def _resolve_flags(elements: Array, tensor: Tensor) -> None:
    """Applies torch's lazy `conj` and `neg` bits, in place."""
    flags = tensor.flags or {}
    numbers = elements.reshape(-1)
    if tensor.dtype.startswith("complex"):
        numbers = numbers.view(f"f{elements.itemsize // 2}")
        if flags.get("conj"):
            np.negative(numbers[1::2], out=numbers[1::2])
    if flags.get("neg"):
        if tensor.dtype in ("bool", "float4_e2m1fn_x2"):
            raise damaged(f"a {tensor.dtype} tensor is marked as negated")
        np.negative(numbers, out=numbers)


@functools.cache
def _widened(dtype: str) -> Array:
    """Every value of a narrow float, by its bits. Looking one up is faster than NumPy's conversion."""
    with np.errstate(invalid="ignore"):
        return np.arange(256 ** ITEM_BYTES[dtype], dtype=raw_type(dtype)).view(number_type(dtype)).astype(np.float32)


def as_numbers(raw: Array, tensor: Tensor) -> Array:
    """Raw elements as a type that NumPy can compute with. float4 gains a last axis of two."""
    if tensor.dtype == "float4_e2m1fn_x2":
        return np.stack([_FLOAT4[raw & 15], _FLOAT4[raw >> 4]], axis=-1)
    if tensor.dtype == "complex32":
        halves = raw.reshape(-1).view(np.float16).astype(np.float32)
        numbers = halves.view(np.complex64).reshape(raw.shape)
    elif tensor.dtype == "bfloat16":
        # It is the upper half of a float32.
        bits = raw.astype(np.uint32)
        bits <<= 16
        numbers = bits.view(np.float32)
    else:
        numbers = raw.view(number_type(tensor.dtype))
        if tensor.dtype.startswith(("float8", "float16")) and raw.size >= _CACHED_ELEMENTS:
            numbers = _widened(tensor.dtype).take(raw, mode="wrap")
        elif tensor.dtype.startswith(("float8", "float16")):
            numbers = numbers.astype(np.float32)
    flags = tensor.flags or {}
    numbers = numbers.conj() if flags.get("conj") else numbers
    return -numbers if flags.get("neg") else numbers


def as_real(numbers: Array) -> Array:
    """As float64; complex numbers as their magnitudes."""
    return (np.abs(numbers) if np.iscomplexobj(numbers) else numbers).astype(np.float64)


def viewable(tensor: Tensor) -> tuple[Tensor, str]:
    """The plain tensor that holds another's values, and a word on how the two differ."""
    if tensor.missing:
        raise CkptscopeError("The file lacks this tensor's data; get a fresh copy.")
    require_known(tensor.dtype)
    if tensor.dtype in VALUES_PER_BYTE:
        return tensor.as_bytes(), "Shown as its packed bytes."
    if tensor.storage or tensor.layout.family in ("chunked", "encoded"):
        return tensor, "Shown as its stored integers, before scaling." if tensor.kind == "quantized" else ""
    parts = dict(tensor.parts)
    if values := parts.get("values") or parts.get("buffer"):
        return values, f"Shown as the values that this {tensor.kind} tensor stores."
    step = "select one of the tensors inside it" if tensor.kind == "wrapper" else "it was saved without any"
    raise NoValues(f"This {tensor.kind} tensor has no data of its own; {step}.")


def boxes(shape: Sequence[int], elements: int = BLOCK_ELEMENTS) -> Iterator[Box]:
    """Boxes of at most `elements` that cover `shape` in row-major order."""
    if not math.prod(shape):
        return
    axis = next(a for a in range(len(shape) + 1) if math.prod(shape[a:]) <= elements)
    whole = [range(size) for size in shape[axis:]]
    if not axis:
        yield whole
        return
    rows, length = elements // math.prod(shape[axis:]), shape[axis - 1]
    outer = shape[: axis - 1]
    for flat in range(math.prod(outer)):
        position = [range(int(i), int(i) + 1) for i in np.unravel_index(flat, outer)] if outer else []
        for start in range(0, length, rows):
            yield [*position, range(start, min(start + rows, length)), *whole]


def cached_pieces(size: int) -> Iterator[slice]:
    """Cuts a flat block into pieces that stay in the processor's cache through a series of steps."""
    return (slice(start, start + _CACHED_ELEMENTS) for start in range(0, size, _CACHED_ELEMENTS))


def _gather(source: ByteSource, first: int, stride: Sequence[int], out: Array) -> None:
    """Fills `out` from element `first` on, halving along the widest stride until a read is worth making."""
    width = out.itemsize
    span = width * (1 + sum((size - 1) * step for size, step in zip(out.shape, stride, strict=True)))
    axes = zip(out.shape, stride, out.strides, strict=True)
    if out.flags.c_contiguous and all(size == 1 or step * width == own for size, step, own in axes):
        source.read_into(first * width, out.reshape(-1).view(np.uint8).data)
        return
    if span <= _SMALL_READ or (span <= _LARGEST_READ and (span <= 8 * out.nbytes or source.remote)):
        buffer = np.empty(span, np.uint8)
        source.read_into(first * width, buffer.data)
        out[...] = np.ndarray(out.shape, out.dtype, buffer, strides=[step * width for step in stride])
        return
    axis = max(range(out.ndim), key=lambda a: stride[a] if out.shape[a] > 1 else -1)
    half = out.shape[axis] // 2
    front, back = np.split(out, [half], axis)
    _gather(source, first, stride, front)
    _gather(source, first + half * stride[axis], stride, back)


class StoredArrays:
    """Reads strided tensors into NumPy arrays, on behalf of a layout."""

    def __init__(self) -> None:
        self._open = functools.lru_cache(_SOURCES_KEPT)(Storage.open)

    def empty(self, dtype: str, box: Box) -> Array:
        return np.empty([len(axis) for axis in box], element_type(dtype))

    def indices(self, axis: range) -> Array:
        return np.arange(axis.start, axis.stop, axis.step, dtype=np.int64)

    def table(self, numbers: Sequence[float]) -> Array:
        return np.array(numbers, np.float32)

    def raw(self, tensor: Tensor, box: Box) -> Array:
        """Little-endian elements, with no `conj` or `neg` bit applied."""
        out = np.empty([len(axis) for axis in box], raw_type(tensor.dtype))
        if not out.size:
            return out
        if not tensor.storage:
            raise NoValues(f"This {tensor.kind} tensor has no data of its own; it was saved without any.")
        pairs = list(zip(box, tensor.geometry.stride, strict=True))
        first = tensor.offset + sum(axis.start * step for axis, step in pairs)
        stride = [axis.step * step if len(axis) > 1 else 0 for axis, step in pairs]
        _gather(self._open(tensor.storage), first, stride, out)
        if tensor.storage.big_endian:
            word = out.itemsize // 2 if tensor.dtype.startswith("complex") else out.itemsize
            out.reshape(-1).view(f"u{word}").byteswap(inplace=True)
        return out

    def stored(self, tensor: Tensor, box: Box) -> Array:
        elements = self.raw(tensor, box).view(element_type(tensor.dtype))
        if tensor.flags:
            _resolve_flags(elements, tensor)
        return elements

    def unpacked(self, tensor: Tensor, box: Box) -> Array:
        if tensor.offset or not tensor.geometry.contiguous:
            raise NoValues(f"torch gives no meaning to a view of a {tensor.dtype} tensor; read the whole one.")
        positions = flat_positions(tensor.shape, box)
        if not positions.size:
            return positions
        per_byte = VALUES_PER_BYTE[tensor.dtype]
        bits = 8 // per_byte
        first, last = int(positions.min()) // per_byte, int(positions.max()) // per_byte
        packed = self.raw(Tensor("uint8", (last + 1,), storage=tensor.storage), [range(first, last + 1)])
        return np.asarray((packed[positions // per_byte - first] >> (positions % per_byte * bits)) % (1 << bits))

    def scattered(self, tensor: Tensor, box: Box) -> Array:
        raise NoValues(f"This {tensor.kind} tensor is not stored element by element; load it with torch.")


def flat_positions(shape: Sequence[int], box: Box) -> Array:
    """The row-major position of each element of a box."""
    positions = np.zeros((), np.int64)
    for size, axis in zip(shape, box, strict=True):
        positions = positions[..., None] * size + np.fromiter(axis, np.int64, len(axis))
    return positions


class Reader:
    """Reads one tensor as raw little-endian elements of its own dtype: a quantized one as its integers."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._layout, self._arrays = tensor.layout, StoredArrays()

    def blocks(self) -> Iterator[Array]:
        return (self.read(box) for box in boxes(self.tensor.shape))

    def read(self, box: Box) -> Array:
        if self.tensor.storage or not all(box):
            return self._arrays.raw(self.tensor, box)
        with np.errstate(all="ignore"):  # A scale may be NaN or infinite.
            return self._layout.read(box, self._arrays).view(raw_type(self.tensor.dtype))
