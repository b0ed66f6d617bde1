"""Makes sense of pickled NumPy scalars and arrays without NumPy."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ckptscope.base import limits
from ckptscope.base.errors import damaged
from ckptscope.model.dtypes import ITEM_BYTES
from ckptscope.model.records import Instance
from ckptscope.model.tensors import Offsets, Storage, Tensor, contiguous_stride
from ckptscope.storage.sources import MemorySource

# NumPy's code: torch's dtype, and the `struct` format.
_NUMERIC = {
    "b1": ("bool", "?"),
    "i1": ("int8", "b"),
    "i2": ("int16", "h"),
    "i4": ("int32", "i"),
    "i8": ("int64", "q"),
    "u1": ("uint8", "B"),
    "u2": ("uint16", "H"),
    "u4": ("uint32", "I"),
    "u8": ("uint64", "Q"),
    "f2": ("float16", "e"),
    "f4": ("float32", "f"),
    "f8": ("float64", "d"),
    "c8": ("complex64", "ff"),
    "c16": ("complex128", "dd"),
}


class NumpyValue(NamedTuple):
    """`data` is raw bytes, or a list for arrays of objects.

    Protocol 5 keeps a permuted array as it lies in memory: it is then `data`, of `shape`, transposed by `axes`.
    """

    code: str
    order: str
    shape: tuple[int, ...]
    fortran: bool
    data: bytes | bytearray | list[object]
    is_scalar: bool
    axes: tuple[int, ...] = ()

    @property
    def dtype(self) -> str | None:
        return _NUMERIC[self.code][0] if self.code in _NUMERIC else None

    def items(self) -> list[object] | None:
        """Python values in storage order. A date counts its unit. None for dtypes that have none, such as records."""
        if isinstance(self.data, list):
            return self.data
        if self.code in _NUMERIC:
            rows = struct.iter_unpack(self.order + _NUMERIC[self.code][1], self.data)
            return [complex(*row) if len(row) == 2 else row[0] for row in rows]
        if self.code in ("M8", "m8") and not len(self.data) % 8:
            return [count for (count,) in struct.iter_unpack(f"{self.order}q", self.data)]
        count = math.prod(self.shape)
        if self.code[:1] not in ("U", "S") or count > max(len(self.data), 1):
            return None
        width = len(self.data) // max(count, 1)
        cells = [self.data[i * width : (i + 1) * width] for i in range(count)]
        if self.code[0] == "S":
            return [bytes(cell).rstrip(b"\0") for cell in cells]
        return [
            cell.decode("utf-32-be" if self.order == ">" else "utf-32-le", "replace").rstrip("\0") for cell in cells
        ]


def _raw(data: object) -> object:
    if isinstance(data, str):
        return data.encode("utf-8", "surrogateescape")
    if isinstance(data, Instance) and data.path in ("builtins.bytes", "builtins.bytearray"):
        return data.args[0] if data.args and isinstance(data.args[0], bytes) else b""
    return data


def _sequence(value: object) -> Sequence[object]:
    if not isinstance(value, (tuple, list)):
        raise TypeError("a sequence is expected")
    return value


def _integers(value: object) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)):
        raise TypeError("a sequence of integers is expected")
    return tuple(array("q", value))


def parse(value: object) -> NumpyValue | None:
    """None for anything but a well-formed NumPy scalar or array."""
    if not isinstance(value, Instance) or not value.path.startswith("numpy."):
        return None
    function = value.path.rpartition(".")[2]
    sizes: object = ()
    fortran: object = False
    axes: tuple[int, ...] = ()
    try:
        if function == "scalar":
            dtype, data = value.args
        elif function == "_reconstruct":
            sizes, dtype, fortran, data = _sequence(value.state)[-4:]
        elif function == "_frombuffer":
            data, dtype, sizes, memory_order, *permutation = value.args
            fortran = memory_order == "F"
            if permutation and permutation[0]:
                axes = _integers(permutation[0])
        else:
            return None
        if not isinstance(dtype, Instance):
            return None
        code, shape = dtype.args[0], _integers(sizes)
        order = ">" if _sequence(dtype.state)[1] == ">" else "<"
        data = _raw(data)
    except (TypeError, ValueError, AttributeError, LookupError, OverflowError):
        return None
    if not isinstance(code, str) or not isinstance(data, (bytes, bytearray, list)):
        return None
    if len(shape) > limits.DIMENSIONS or min(shape, default=0) < 0:
        return None
    if axes and sorted(axes) != list(range(len(shape))):
        return None
    found = NumpyValue(code, order, shape, bool(fortran), data, function == "scalar", axes)
    if found.dtype and (isinstance(data, list) or len(data) != math.prod(shape) * ITEM_BYTES[found.dtype]):
        return None
    return found


def _in_memory(data: bytes | bytearray, dtype: str, shape: tuple[int, ...], fortran: bool, big_endian: bool) -> Tensor:
    storage = Storage("0", dtype, len(data), "cpu")
    Offsets(MemorySource(data), big_endian).place(storage, 0)
    return Tensor(dtype, shape, contiguous_stride(shape[::-1])[::-1] if fortran else None, 0, storage)


def as_tensor(value: object) -> Tensor | None:
    found = parse(value)
    if not found or not found.dtype or isinstance(found.data, list):
        return None
    tensor = _in_memory(found.data, found.dtype, found.shape, found.fortran, found.order == ">")
    if found.axes:
        shape, stride = ([sizes[axis] for axis in found.axes] for sizes in (found.shape, tensor.geometry.stride))
        return Tensor(found.dtype, shape, stride, 0, tensor.storage)
    return tensor


def tensor_from_lists(rows: object, dtype: str) -> Tensor:
    """The earliest torch pickled a tensor's values as nested lists."""
    shape, level = [], [rows]
    while level and isinstance(level[0], list):
        shape.append(len(level[0]))
        if len(shape) > limits.DIMENSIONS or math.prod(shape) > limits.PICKLE_OPERATIONS:
            raise damaged("a tensor has an impossible shape")
        if any(len(_sequence(row)) != shape[-1] for row in level):
            raise damaged("a tensor's rows differ in length")
        level = [item for row in level for item in _sequence(row)]
    code = next(code for name, code in _NUMERIC.values() if name == dtype)
    return _in_memory(struct.pack(f"<{len(level)}{code}", *level), dtype, tuple(shape), False, False)
