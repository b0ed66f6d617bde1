"""Reads a pickle with its long strings set apart, so that data inside it is held in memory only once.

In the skeleton each becomes NEXT_BUFFER, by which an unpickler takes the next of a list of objects as it is.
"""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterator
from typing import NamedTuple

from ckptscope.base import limits
from ckptscope.pickles.opcodes import ARGUMENTS, LINE, named
from ckptscope.pickles.screen import ARCHIVE_STARTS
from ckptscope.storage.sources import ByteSource

_SHORTEST_CUT = 4 << 10
_READ_AHEAD = 64 << 10
_LONGEST_HEAD = 9
_TEXTS = named("BINUNICODE BINUNICODE8")
_CUTTABLE = _TEXTS + named("BINBYTES BINBYTES8 BYTEARRAY8")
_STOP, _FRAME, _BYTEARRAY = named("STOP FRAME BYTEARRAY8")

Piece = bytes | bytearray | memoryview


def _of_fixed_size(size: int) -> bytes:
    opcodes = bytes(opcode for opcode, shape in ARGUMENTS.items() if shape == (size, 0))
    return b"[%s].{%d}" % (re.escape(opcodes.translate(None, bytes([_STOP, _FRAME]))), size)


_FIXED_RUN = re.compile(b"(?:%s){1,1000}" % b"|".join(map(_of_fixed_size, (0, 4, 1, 2, 8))), re.DOTALL)


class Cut(NamedTuple):
    """A string whose NEXT_BUFFER lies at `position`. `head` is its opcode and length, as the file has them."""

    position: int
    head: bytes
    value: str | bytes | bytearray

    @property
    def size(self) -> int:
        return int.from_bytes(self.head[1:], "little")

    def archive(self) -> bytes | None:
        """Its bytes, if they start as an archive does. Protocol 2 has bytes as latin-1 text."""
        if isinstance(self.value, str):
            is_archive = self.value[:4].encode("utf-8", "surrogatepass").startswith(ARCHIVE_STARTS)
            return self.value.encode("latin-1", "ignore") if is_archive else None
        return bytes(self.value) if self.value.startswith(ARCHIVE_STARTS) else None

    def stored(self) -> bytes | bytearray:
        """The bytes that follow `head` in the file."""
        data = self.value.encode("utf-8", "surrogatepass") if isinstance(self.value, str) else self.value
        if len(data) != self.size:
            raise ValueError("the pickle resizes one of its own byte arrays")
        return data


class Skeleton(NamedTuple):
    """`frames` are the FRAME instructions, by position. In `data` their lengths are 0, since the cuts spoil them."""

    data: bytes
    cuts: tuple[Cut, ...] = ()
    frames: tuple[tuple[int, bytes], ...] = ()

    @property
    def size(self) -> int:
        """Of the pickle in its file."""
        return len(self.data) + sum(len(cut.head) - 1 + cut.size for cut in self.cuts)

    def values(self) -> Iterator[object]:
        return (cut.value for cut in self.cuts)

    def pieces(self) -> Iterator[Piece]:
        """The pickle as its file has it."""
        data, position = memoryview(self.data), 0
        parts: dict[int, bytes | Cut] = dict(self.frames) | {cut.position: cut for cut in self.cuts}
        for start, part in sorted(parts.items()):
            yield data[position:start]
            if isinstance(part, Cut):
                yield part.head
                yield part.stored()
                position = start + 1
            else:
                yield part
                position = start + len(part)
        yield data[position:]


class _Cutter:
    """`data` holds the skeleton so far, and then bytes that were read ahead."""

    def __init__(self, source: ByteSource, offset: int) -> None:
        self._source, self._unread = source, offset
        self._end = min(source.size, offset + limits.PICKLE_BYTES)
        self._data = bytearray()
        self._cuts: list[Cut] = []
        self._frames: list[tuple[int, bytes]] = []

    def _read_more(self) -> None:
        count = min(_READ_AHEAD, self._end - self._unread)
        if not count:
            raise EOFError
        self._data += self._source.read(self._unread, count)
        self._unread += count

    def _read_value(self, opcode: int, offset: int, size: int) -> str | bytes | bytearray:
        if opcode == _BYTEARRAY:
            self._source.read_into(offset, memoryview(array := bytearray(size)))
            return array
        data = self._source.read(offset, size)
        return data.decode("utf-8", "surrogatepass") if opcode in _TEXTS else data

    def _pass_string(self, position: int, prefix: int) -> int:
        data, start = self._data, position + 1 + prefix
        size = int.from_bytes(data[position + 1 : start], "little")
        offset = self._unread - len(data) + start
        if offset + size > self._end:
            raise EOFError
        if size < _SHORTEST_CUT or data[position] not in _CUTTABLE:
            return start + size
        self._cuts.append(Cut(position, bytes(data[position:start]), self._read_value(data[position], offset, size)))
        data[position : start + size] = pickle.NEXT_BUFFER
        self._unread = max(self._unread, offset + size)
        return position + 1

    def _pass_line(self, position: int) -> int:
        while (found := self._data.find(b"\n", position)) < 0:
            position = len(self._data)
            self._read_more()
        return found + 1

    def cut(self) -> Skeleton:
        data, position = self._data, 0
        for _ in range(limits.PICKLE_OPERATIONS):
            while len(data) <= position or (len(data) < position + _LONGEST_HEAD and self._unread < self._end):
                self._read_more()
            if run := _FIXED_RUN.match(data, position):
                position = run.end()
                continue
            opcode = data[position]
            fixed, prefix = ARGUMENTS[opcode]
            if opcode == _STOP:
                del data[position + 1 :]
                return Skeleton(bytes(data), tuple(self._cuts), tuple(self._frames))
            if prefix:
                position = self._pass_string(position, prefix)
            elif fixed <= LINE:
                for _ in range(-fixed):
                    position = self._pass_line(position + 1) - 1
                position += 1
            elif opcode == _FRAME and len(frame := bytes(data[position : position + _LONGEST_HEAD])) == _LONGEST_HEAD:
                if int.from_bytes(frame[1:], "little") > limits.PICKLE_BYTES:
                    break
                self._frames.append((position, frame))
                data[position + 1 : position + len(frame)] = bytes(len(frame) - 1)
                position += len(frame)
            else:
                break
        raise EOFError


def read_skeleton(source: ByteSource, offset: int) -> Skeleton | None:
    """None for a pickle that is cut short, garbled or too long, which a plain reading can explain."""
    try:
        return _Cutter(source, offset).cut()
    except (EOFError, KeyError, UnicodeDecodeError):
        return None
