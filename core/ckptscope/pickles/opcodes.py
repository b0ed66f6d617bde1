"""Pickle's instructions by name, for tables that list many."""

from __future__ import annotations

import pickle


def named(names: str) -> bytes:
    """The opcodes with these names, which are `pickle`'s own and are separated by spaces."""
    return b"".join(getattr(pickle, name) for name in names.split())


LINE, TWO_LINES = -1, -2
# What follows each opcode that a checkpoint may have: a fixed number of bytes or lines, and the bytes of a length.
ARGUMENTS: dict[int, tuple[int, int]] = {
    opcode: shape
    for names, shape in [
        ("NONE NEWTRUE NEWFALSE EMPTY_TUPLE EMPTY_LIST EMPTY_DICT EMPTY_SET", (0, 0)),
        ("MEMOIZE MARK STOP POP POP_MARK DUP", (0, 0)),
        ("BINPERSID REDUCE BUILD OBJ NEWOBJ NEWOBJ_EX STACK_GLOBAL", (0, 0)),
        ("DICT LIST TUPLE TUPLE1 TUPLE2 TUPLE3 FROZENSET", (0, 0)),
        ("APPEND APPENDS SETITEM SETITEMS ADDITEMS", (0, 0)),
        ("BININT1 BINPUT BINGET PROTO", (1, 0)),
        ("BININT2", (2, 0)),
        ("BININT LONG_BINPUT LONG_BINGET", (4, 0)),
        ("BINFLOAT FRAME", (8, 0)),
        ("SHORT_BINSTRING SHORT_BINBYTES SHORT_BINUNICODE LONG1", (0, 1)),
        ("BINSTRING BINBYTES BINUNICODE LONG4", (0, 4)),
        ("BINUNICODE8 BINBYTES8 BYTEARRAY8", (0, 8)),
        ("FLOAT INT LONG STRING UNICODE PERSID PUT GET", (LINE, 0)),
        ("GLOBAL INST", (TWO_LINES, 0)),
    ]
    for opcode in named(names)
}
