"""Every dtype that torch can save, by torch's name for it."""

from __future__ import annotations

import re

from ckptscope.base.errors import CkptscopeError, UsageError

ITEM_BYTES = {
    name: size
    for size, names in {
        1: "int8 uint8 bool qint8 quint8 quint4x2 quint2x4 float8_e4m3fn float8_e4m3fnuz float8_e5m2 "
        "float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 bits8 bits1x8 bits2x4 bits4x2",
        2: "float16 bfloat16 int16 uint16 bits16",
        4: "float32 int32 uint32 qint32 complex32",
        8: "float64 int64 uint64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}

# Their shapes count values, several of which share a byte.
VALUES_PER_BYTE = {"quint4x2": 2, "quint2x4": 4}

# Those in which libraries keep a quantized weight's codes, or the description of them.
CODE_DTYPES = frozenset(
    ("uint8", "int8", "int16", "int32", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
)

# The prefix of `torch.FloatStorage` and `torch.FloatTensor`.
BY_CLASS_PREFIX = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
}
CLASS_PREFIX = {dtype: prefix for prefix, dtype in BY_CLASS_PREFIX.items()}

BY_SAFETENSORS_NAME = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    "C64": "complex64",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U64": "uint64",
    "U32": "uint32",
    "U16": "uint16",
    "U8": "uint8",
    "BOOL": "bool",
}
SAFETENSORS_NAME = {dtype: name for name, dtype in BY_SAFETENSORS_NAME.items()}

CAST_TARGETS = ("float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "float8_e5m2")
_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    "bf16": "bfloat16",
}


class UnknownDtype(str):
    """The name of a dtype that is not listed above, such as a newer torch's. Its bytes can be copied, but not read.

    `library` is the one whose name it is. Every `elements` of it take `nbytes`, as far as the file shows.
    """

    library: str
    nbytes: int
    elements: int

    @classmethod
    def named(cls, name: str, library: str, nbytes: int, elements: int = 1) -> UnknownDtype:
        dtype = cls(name)
        dtype.library, dtype.nbytes, dtype.elements = library, nbytes, elements
        return dtype


class DtypeNotKnown(CkptscopeError):
    """Something needs the values of a tensor whose dtype is an `UnknownDtype`."""

    code = "unknown-dtype"

    def __init__(self, dtype: UnknownDtype, tensor_name: str = "") -> None:
        super().__init__(
            f"ckptscope does not know the dtype {dtype}, so it cannot read or convert "
            f"{tensor_name or 'this tensor'}; use a {dtype.library} that has the dtype."
        )


def unknown_torch_dtype(name: str, room: int = 0) -> UnknownDtype:
    """A pickle records no width, but torch's names give it in bits. `room` is the most that the storage allows."""
    number = re.search(r"\d{1,4}", name)
    bits = int(number[0]) if number else 0
    width = -(-bits // 8)
    is_plausible = width.bit_count() == 1 and (not room or width <= room)
    return UnknownDtype.named(name, "torch", width if is_plausible else room or 1)


def require_known(dtype: str, tensor_name: str = "") -> None:
    if isinstance(dtype, UnknownDtype):
        raise DtypeNotKnown(dtype, tensor_name)


def bytes_of(dtype: str, elements: int) -> int:
    if dtype in VALUES_PER_BYTE:
        return -(-elements // VALUES_PER_BYTE[dtype])
    if isinstance(dtype, UnknownDtype):
        return -(-elements * dtype.nbytes // dtype.elements)
    return elements * ITEM_BYTES[dtype]


def parse_cast_target(dtype: object) -> str:
    """Takes a name as people write it, or a `torch.dtype`."""
    typed = str(dtype).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(typed, typed)
    if name not in CAST_TARGETS:
        raise UsageError(f"Cannot cast to {typed!r}; choose one of {', '.join(CAST_TARGETS)}.")
    return name


def is_floating(dtype: str) -> bool:
    """True where one element is one real floating-point number."""
    return dtype.startswith(("float", "bfloat")) and not dtype.endswith("_x2")
