"""A dry run that finds a pickle's end and stops what would overwhelm the C unpickler.

That unpickler trusts memo indices and lengths, and hashes keys of any depth. The dry run keeps only
a weight for each stack item: the number of parts that hashing it would visit.
"""

from __future__ import annotations

import pickle
from typing import NamedTuple

from ckptscope.base import limits
from ckptscope.base.errors import damaged, over_limit
from ckptscope.pickles import patterns
from ckptscope.pickles.opcodes import named

_LINE, _TWO_LINES = -1, -2
_PUSH, _PUT, _GET, _OTHER = range(4)

# Opcode: (action, fixed argument bytes, bytes of a length prefix).
_OPCODES: dict[int, tuple[int, int, int]] = {
    opcode: shape
    for names, shape in [
        ("NONE NEWTRUE NEWFALSE EMPTY_TUPLE EMPTY_LIST EMPTY_DICT EMPTY_SET", (_PUSH, 0, 0)),
        ("BININT1", (_PUSH, 1, 0)),
        ("BININT2", (_PUSH, 2, 0)),
        ("BININT", (_PUSH, 4, 0)),
        ("BINFLOAT", (_PUSH, 8, 0)),
        ("SHORT_BINSTRING SHORT_BINBYTES SHORT_BINUNICODE LONG1", (_PUSH, 0, 1)),
        ("BINSTRING BINBYTES BINUNICODE LONG4", (_PUSH, 0, 4)),
        ("BINUNICODE8 BINBYTES8 BYTEARRAY8", (_PUSH, 0, 8)),
        ("FLOAT INT LONG STRING UNICODE PERSID", (_PUSH, _LINE, 0)),
        ("GLOBAL", (_PUSH, _TWO_LINES, 0)),
        ("BINPUT", (_PUT, 1, 0)),
        ("LONG_BINPUT", (_PUT, 4, 0)),
        ("PUT", (_PUT, _LINE, 0)),
        ("MEMOIZE", (_PUT, 0, 0)),
        ("BINGET", (_GET, 1, 0)),
        ("LONG_BINGET", (_GET, 4, 0)),
        ("GET", (_GET, _LINE, 0)),
        ("MARK STOP POP POP_MARK DUP", (_OTHER, 0, 0)),
        ("BINPERSID REDUCE BUILD OBJ NEWOBJ NEWOBJ_EX STACK_GLOBAL", (_OTHER, 0, 0)),
        ("DICT LIST TUPLE TUPLE1 TUPLE2 TUPLE3 FROZENSET", (_OTHER, 0, 0)),
        ("APPEND APPENDS SETITEM SETITEMS ADDITEMS", (_OTHER, 0, 0)),
        ("PROTO", (_OTHER, 1, 0)),
        ("FRAME", (_OTHER, 8, 0)),
        ("INST", (_OTHER, _TWO_LINES, 0)),
    ]
    for opcode in named(names)
}
_WEIGHTS_ONLY = frozenset(
    named(
        "GLOBAL NEWOBJ REDUCE BUILD APPEND APPENDS SETITEM SETITEMS MARK TUPLE TUPLE1 TUPLE2 TUPLE3 "
        "NONE NEWTRUE NEWFALSE EMPTY_TUPLE EMPTY_LIST EMPTY_DICT EMPTY_SET BININT BININT1 BININT2 BINFLOAT "
        "BINUNICODE SHORT_BINSTRING BINPERSID BINGET LONG_BINGET BINPUT LONG_BINPUT LONG1 PROTO STOP"
    )
)
_MARK, _POP, _DUP, _SETITEM = named("MARK POP DUP SETITEM")
_STOP, _PROTO, _FRAME, _BINUNICODE = named("STOP PROTO FRAME BINUNICODE")
_BINARY_GETS = named("BINGET LONG_BINGET")
_DROP_ONE = named("APPEND BUILD POP")
_CALL_OPERANDS = {
    opcode: operands
    for names, operands in [("BINPERSID", 1), ("REDUCE NEWOBJ STACK_GLOBAL", 2), ("NEWOBJ_EX", 3)]
    for opcode in named(names)
}
_TUPLE_SIZES = dict(zip(named("TUPLE1 TUPLE2 TUPLE3"), (1, 2, 3), strict=True))
# These take all that lies above the last mark. Some hash it, and some leave a new value.
_TO_MARK = named("POP_MARK DICT APPENDS INST LIST OBJ TUPLE SETITEMS ADDITEMS FROZENSET")
_HASH_KEYS, _HASH_ITEMS = named("DICT SETITEMS"), named("ADDITEMS FROZENSET")
_LEAVE_HEAVY, _LEAVE_LIGHT = named("TUPLE FROZENSET"), named("DICT INST LIST OBJ")
WORTH_COMPILING_PATTERNS = 200_000
SHORTEST_ARCHIVE = 100
_ARCHIVE_STARTS = (b"PK\3\4", pickle.PROTO, pickle.PROTO.decode("latin-1").encode())


class Screening(NamedTuple):
    """`end` is None if the data stops first. `refused` is the first opcode that `weights_only` lacks.

    `blobs` are the ranges of long strings that start like an archive, each with its opcode.
    """

    end: int | None
    protocol: int
    refused: int | None
    blobs: list[tuple[int, int, int]]


def _check_keys(weights: list[int]) -> None:
    if max(weights, default=0) > limits.KEY_PARTS:
        raise over_limit(f"a dictionary key has more than {limits.KEY_PARTS:,} parts")


def _apply(opcode: int, stack: list[int], marks: list[int]) -> None:
    """The effect on the stack of any opcode that is not a plain push, put or get."""
    if opcode == _MARK:
        marks.append(len(stack))
    elif operands := _CALL_OPERANDS.get(opcode):
        stack[-operands:] = [1]
    elif size := _TUPLE_SIZES.get(opcode):
        stack[-size:] = [min(1 + sum(stack[-size:]), limits.KEY_PARTS + 1)]
    elif opcode in _TO_MARK:
        start = marks.pop()
        items = stack[start:]
        del stack[start:]
        if opcode in _HASH_KEYS:
            _check_keys(items[::2])
        elif opcode in _HASH_ITEMS:
            _check_keys(items)
        if opcode in _LEAVE_HEAVY:
            stack.append(min(1 + sum(items), limits.KEY_PARTS + 1))
        elif opcode in _LEAVE_LIGHT:
            stack.append(1)
    elif opcode == _SETITEM:
        _check_keys(stack[-2:-1])
        del stack[-2:]
    elif opcode == _POP and marks and marks[-1] == len(stack):
        marks.pop()
    elif opcode in _DROP_ONE:
        stack.pop()
    elif opcode == _DUP:
        stack.append(stack[-1])


def screen(data: bytes) -> Screening:
    try:
        return _screen(data)
    except (IndexError, ValueError):
        raise damaged("its pickle is garbled") from None


def _screen(data: bytes) -> Screening:
    size, position, protocol, refused = len(data), 0, 0, None
    stack: list[int] = []
    marks: list[int] = []
    blobs: list[tuple[int, int, int]] = []
    heavy: dict[int, int] = {}
    memoized = skip_runs_until = 0
    numbered = counted = False
    pages = min(255, (1 << (size >> 16).bit_length()) - 1)
    is_large = size > WORTH_COMPILING_PATTERNS
    if is_large:
        run, lone = patterns.tensor_run(pages).match, patterns.lone_tensor(pages).match
    for step in range(limits.PICKLE_OPERATIONS):
        if position >= size:
            return Screening(None, protocol, refused, blobs)
        opcode = data[position]
        if is_large and not counted:
            if opcode == _BINUNICODE and position >= skip_runs_until:
                if found := run(data, position):
                    stack += [1] * (2 * patterns.TENSORS_IN_A_RUN)
                    position, numbered = found.end(), True
                    continue
                skip_runs_until = position + 32
            elif opcode in _BINARY_GETS and (found := lone(data, position)):
                stack.append(1)
                position, numbered = found.end(), True
                continue
        if opcode not in _OPCODES:
            raise damaged(f"its pickle has an unknown instruction at byte {position:,}")
        if refused is None and opcode not in _WEIGHTS_ONLY:
            refused = opcode
        action, fixed, prefix = _OPCODES[opcode]
        start = position = position + 1
        if prefix:
            position += prefix + int.from_bytes(data[start : start + prefix], "little")
        elif fixed >= 0:
            position += fixed
        else:
            for _ in range(-fixed):
                position = data.find(b"\n", position) + 1 or size + 1
        if position > size:
            return Screening(None, protocol, refused, blobs)
        if action == _PUSH:
            stack.append(1)
            if position - start > SHORTEST_ARCHIVE and data.startswith(_ARCHIVE_STARTS, start + prefix):
                blobs.append((start + prefix, position, opcode))
        elif action != _OTHER:
            argument = data[start:position]
            slot = int(argument) if fixed < 0 else int.from_bytes(argument, "little")
            if action == _GET:
                stack.append(heavy.get(slot, 1))
                continue
            if fixed:
                numbered = True
            else:
                slot, memoized, counted = memoized, memoized + 1, True
            # Picklers number slots from 0 or 1, in one style. MEMOIZE after a numbered put is unpredictable.
            if not 0 <= slot <= position + 256 or (numbered and counted):
                raise over_limit("its pickle's memo index is larger than the pickle")
            if stack[-1] > 1:
                heavy[slot] = stack[-1]
        elif opcode == _STOP:
            return Screening(position, protocol, refused, blobs)
        elif opcode == _PROTO:
            protocol = data[start]
        else:
            if opcode == _FRAME and int.from_bytes(data[start:position], "little") > limits.PICKLE_BYTES:
                raise damaged("its pickle has an impossible frame")
            _apply(opcode, stack, marks)
        if not step & 0xFFF and len(stack) + len(marks) > limits.PICKLE_STACK:
            raise over_limit(f"its pickle stacks up more than {limits.PICKLE_STACK:,} items")
    raise over_limit(f"its pickle has more than {limits.PICKLE_OPERATIONS:,} instructions")
