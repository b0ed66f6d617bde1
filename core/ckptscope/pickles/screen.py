"""A dry run that finds a pickle's end and stops what would overwhelm the C unpickler.

That unpickler trusts memo indices and lengths, and hashes keys of any depth. The dry run keeps only
a weight for each stack item: the number of parts that hashing it would visit.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import NamedTuple

from ckptscope.base import limits
from ckptscope.base.errors import damaged, over_limit
from ckptscope.pickles import patterns
from ckptscope.pickles.opcodes import ARGUMENTS, named

_PUSH, _PUT, _GET, _OTHER = range(4)
_ACTIONS = {
    opcode: action
    for action, names in [
        (_PUSH, "NONE NEWTRUE NEWFALSE EMPTY_TUPLE EMPTY_LIST EMPTY_DICT EMPTY_SET BININT1 BININT2 BININT BINFLOAT"),
        (_PUSH, "SHORT_BINSTRING SHORT_BINBYTES SHORT_BINUNICODE LONG1 BINSTRING BINBYTES BINUNICODE LONG4"),
        (_PUSH, "BINUNICODE8 BINBYTES8 BYTEARRAY8 FLOAT INT LONG STRING UNICODE PERSID GLOBAL"),
        (_PUT, "BINPUT LONG_BINPUT PUT MEMOIZE"),
        (_GET, "BINGET LONG_BINGET GET"),
    ]
    for opcode in named(names)
}
_OPCODES = {opcode: (_ACTIONS.get(opcode, _OTHER), *argument) for opcode, argument in ARGUMENTS.items()}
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
ARCHIVE_STARTS = (b"PK\3\4", pickle.PROTO, pickle.PROTO.decode("latin-1").encode())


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


def screen(data: bytes, cuts: Mapping[int, int] | None = None) -> Screening:
    """For a skeleton, `cuts` has the opcode of each string that was set apart, by its position."""
    try:
        return _screen(data, cuts or {})
    except (IndexError, ValueError):
        raise damaged("its pickle is garbled") from None


def _screen(data: bytes, cuts: Mapping[int, int]) -> Screening:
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
        if opcode in _OPCODES:
            action, fixed, prefix = _OPCODES[opcode]
        elif position in cuts:
            opcode, action, fixed, prefix = cuts[position], _PUSH, 0, 0
        else:
            raise damaged(f"its pickle has an unknown instruction at byte {position:,}")
        if refused is None and opcode not in _WEIGHTS_ONLY:
            refused = opcode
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
            if position - start > SHORTEST_ARCHIVE and data.startswith(ARCHIVE_STARTS, start + prefix):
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
