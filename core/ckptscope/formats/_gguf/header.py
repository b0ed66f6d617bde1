"""Parses a GGUF header. No length covers it, so it is read as far as it goes, in ever larger steps."""

from __future__ import annotations

import struct
from typing import NamedTuple

from ckptscope.base import limits
from ckptscope.base.errors import Unreadable, cut_short, damaged, over_limit
from ckptscope.base.jobs import Job
from ckptscope.storage.sources import ByteSource

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_VERSIONS = (2, 3)
_FIRST_READ = 1 << 16
_DEEPEST_ARRAY = 8
_DEFAULT_ALIGNMENT = 32
# The least that a setting and a tensor's entry take.
_SETTING_BYTES, _ENTRY_BYTES = 13, 24


class Entry(NamedTuple):
    """`shape` is in torch's order. `offset` counts from the start of the data."""

    name: str
    shape: tuple[int, ...]
    type: int
    offset: int


class Header(NamedTuple):
    settings: dict[str, object]
    entries: list[Entry]
    data_start: int
    alignment: int
    is_big_endian: bool


class _Cursor:
    def __init__(self, source: ByteSource, job: Job) -> None:
        self._source, self._job = source, job
        self._data = bytearray()
        self.position, self.order = 0, "<"

    def require(self, count: int) -> None:
        """Raises unless the header can go on for `count` more bytes."""
        end = self.position + count
        if end > self._source.size:
            raise cut_short("it ends inside its header, or a length in the header is damaged")
        if end > limits.METADATA_BYTES:
            raise over_limit(f"its header is larger than {limits.METADATA_BYTES // limits.MIB} MiB")

    def _have(self, count: int) -> None:
        if (lacking := self.position + count - len(self._data)) > 0:
            self.require(count)
            self._job.check()
            self._data += self._source.peek(len(self._data), max(lacking, len(self._data), _FIRST_READ))

    def numbers(self, code: str, count: int) -> tuple[int, ...]:
        self._have(size := count * struct.calcsize(f"<{code}"))
        self.position += size
        return struct.unpack_from(f"{self.order}{count}{code}", self._data, self.position - size)

    def number(self, code: str) -> int:
        return self.numbers(code, 1)[0]

    def strings(self, count: int) -> list[str]:
        # A vocabulary has hundreds of thousands, so the usual case makes no calls of our own.
        self.require(8 * count)
        length_at, data, found = struct.Struct(f"{self.order}Q").unpack_from, self._data, []
        for _ in range(count):
            start = self.position + 8
            if start > len(data):
                self._have(8)
            end = start + length_at(data, start - 8)[0]
            if end > len(data):
                self._have(end - self.position)
            found.append(data[start:end].decode("utf-8", "backslashreplace"))
            self.position = end
        return found

    def values(self, kind: int, count: int, depth: int = 0) -> list[object]:
        if kind == _STRING:
            return [*self.strings(count)]
        if kind in _NUMBERS:
            found: list[object] = [*self.numbers(_NUMBERS[kind], count)]
            return [_as_written(number) for number in found] if _NUMBERS[kind] == "f" and count == 1 else found
        if kind != _ARRAY:
            raise damaged(f"a setting in its header has the type {kind}, which GGUF does not have")
        if depth >= _DEEPEST_ARRAY:
            raise over_limit(f"its arrays nest more than {_DEEPEST_ARRAY} levels deep")
        self.require(12 * count)
        return [self.values(self.number("I"), self.number("Q"), depth + 1) for _ in range(count)]


def _as_written(number: object) -> object:
    """1e-05 rather than 9.999999747378752e-06: the shortest text that gives the same float32."""
    packed = struct.pack("f", number)
    for digits in range(1, 10):
        short = float(f"{number:.{digits}g}")
        if abs(short) < 3.4e38 and struct.pack("f", short) == packed:
            return short
    return number


def _entry(cursor: _Cursor) -> Entry:
    (name,), rank = cursor.strings(1), cursor.number("I")
    if rank > limits.DIMENSIONS:
        raise damaged("a tensor has an impossible shape")
    return Entry(name, cursor.numbers("Q", rank)[::-1], cursor.number("I"), cursor.number("Q"))


def read_header(source: ByteSource, job: Job) -> Header:
    cursor = _Cursor(source, job)
    _, version = cursor.numbers("I", 2)
    if version and not version & 0xFFFF:
        cursor.order, version = ">", int.from_bytes(version.to_bytes(4, "little"), "big")
    if version not in _VERSIONS:
        raise Unreadable(
            f"This file says that it is version {version} of GGUF, and ckptscope reads versions 2 and 3; "
            "download it again, or convert it with llama.cpp."
        )
    tensor_count, setting_count = cursor.numbers("Q", 2)
    cursor.require(tensor_count * _ENTRY_BYTES + setting_count * _SETTING_BYTES)
    settings = {}
    for _ in range(setting_count):
        (key,) = cursor.strings(1)
        if key in settings:
            raise damaged(f"its header has the setting {key[:80]!r} twice")
        (settings[key],) = cursor.values(cursor.number("I"), 1)
    entries = [_entry(cursor) for _ in range(tensor_count)]
    alignment = settings.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise damaged("its general.alignment is not a power of two")
    return Header(settings, entries, cursor.position + -cursor.position % alignment, alignment, cursor.order == ">")
