"""Reads a zip's directory. Local headers are read only when a record is opened."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ckptscope.base import limits
from ckptscope.base.errors import Unreadable, damaged, over_limit
from ckptscope.storage.sources import ByteSource, Window
from ckptscope.storage.sources.compressed import Inflated, check_ratio

LOCAL = struct.Struct("<4sHHHIIIIHH")
CENTRAL = struct.Struct("<4sHHHHIIIIHHHHHII")
END = struct.Struct("<4sHHHHIIH")
END64 = struct.Struct("<4sQHHIIQQQQ")
LOCATOR64 = struct.Struct("<4sIQI")
NEEDS_ZIP64 = 0xFFFFFFFF
_CODECS = {8: "deflate", 12: "bzip2", 14: "lzma"}
_CENTRAL_FIELDS = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL_FIELDS, _LOCAL_SIZE = struct.Struct("<4s22xHH"), LOCAL.size
_SMALL, _NEARBY = 4 << 10, 16 << 10
_ASCII_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


def folded(name: str) -> str:
    """A record's name as torch compares it: ASCII letters match in either case."""
    return name.lower() if name.isascii() else name.translate(_ASCII_LOWER)


def is_litter(name: str) -> bool:
    """Folder entries, and what file managers add when they zip."""
    return name.endswith(("/", ".DS_Store", "Thumbs.db")) or name.startswith("__MACOSX/")


class Record:
    """`crc` is 0 where none was computed."""

    __slots__ = ("crc", "header", "method", "packed", "size")

    def __init__(self, header: int, size: int, packed: int, method: int, crc: int) -> None:
        self.header, self.size, self.packed, self.method, self.crc = header, size, packed, method, crc


class Stamp(NamedTuple):
    """A file's date and mode, as a zip holds them. torch writes none."""

    made_by: int = 0
    modified: int = 0
    attributes: int = 0


class Archive:
    """Named records. `complete` is False for a zip that was read without its directory."""

    def __init__(self, source: ByteSource, records: dict[str, Record], complete: bool = True) -> None:
        self.source, self.records, self.complete = source, records, complete
        # The zip's comment, and then whatever follows the zip in its file.
        self.comment = self.trailing = b""
        # The number of trailing bytes, where they are so many that no reader finds the directory.
        self.buried_under = 0
        # The bytes around the last small record that was opened, and their offset.
        self._nearby = b"", 0

    @functools.cached_property
    def _fold(self) -> Callable[[str], str]:
        """`folded`, in its fastest form that is right for these records."""
        return str.lower if "".join(self.records).isascii() else folded

    @functools.cached_property
    def _respelled(self) -> dict[str, str]:
        """The names that folding changes, by their folded form. torch writes none but the root folder's."""
        fold, every_name = self._fold, "".join(self.records)
        if fold(every_name) == every_name:
            return {}
        return {lower: name for name in self.records if (lower := fold(name)) != name}

    def locate(self, name: str) -> str | None:
        """The record that torch finds when it asks for `name`. Every look-up by a format goes through here."""
        if name in self.records:
            return name
        lower = folded(name)
        return lower if lower in self.records else self._respelled.get(lower)

    @property
    def has_ambiguous_names(self) -> bool:
        """Whether two records differ only in case, so that torch may find either."""
        return bool(self._respelled) and len(set(map(self._fold, self.records))) != len(self.records)

    @functools.cached_property
    def root(self) -> str:
        """The deepest folder, with its slash, that holds every record but litter."""
        names: Iterable[str] = self.records
        key = self._fold if self._respelled else None
        ends = [end(names, key=key, default="") for end in (min, max)]
        if any(map(is_litter, ends)):
            names = list(itertools.filterfalse(is_litter, names))
            ends = [end(names, key=key, default="") for end in (min, max)]
        root = ""
        for first, last in zip(*(name.split("/")[:-1] for name in ends), strict=False):
            if folded(first) != folded(last):
                break
            root += f"{first}/"
        return root

    @functools.cached_property
    def methods(self) -> set[int]:
        return {record.method for record in self.records.values()}

    @functools.cached_property
    def _reads_ahead(self) -> bool:
        """Elsewhere than in a local file, that could cost a download or a second decompression."""
        return self.source.descriptor() is not None

    def _around(self, name: str, record: Record) -> tuple[bytes, int, int]:
        """Bytes that hold the record's header, their offset, and the offset of its data."""
        block, offset = self._nearby
        if not offset <= record.header <= offset + len(block) - _LOCAL_SIZE:
            offset = record.header
            if record.packed <= _SMALL and self._reads_ahead and offset + _NEARBY <= self.source.size:
                block = self.source.read(offset, _NEARBY)
                self._nearby = block, offset
            else:
                block = self.source.read(offset, _LOCAL_SIZE)
        signature, name_size, extra_size = _LOCAL_FIELDS.unpack_from(block, record.header - offset)
        if signature != b"PK\3\4":
            raise damaged(f"record {name!r} is not where the zip's directory says")
        return block, offset, record.header + _LOCAL_SIZE + name_size + extra_size

    def read_if_small(self, name: str) -> bytes | None:
        """The bytes of a small stored record in a local file, at one read for many neighbours. None for any other."""
        record = self.records[name]
        if record.method or record.packed > _SMALL or not self._reads_ahead:
            return None
        block, offset, start = self._around(name, record)
        data = block[start - offset : start - offset + record.packed]
        return data if len(data) == record.packed else self.source.read(start, record.packed)

    def open_packed(self, name: str) -> ByteSource:
        record = self.records[name]
        return Window(self.source, self._around(name, record)[2], record.packed)

    def open(self, name: str) -> ByteSource:
        record = self.records[name]
        if not record.method:
            return self.open_packed(name)
        if record.method not in _CODECS:
            raise Unreadable(f"The zip uses compression method {record.method}; unzip it and open the result.")
        return Inflated(self.open_packed(name), _CODECS[record.method], record.size)

    def open_whole(self, name: str, limit: int = limits.METADATA_BYTES) -> ByteSource:
        """A record that is going to be held in memory."""
        record = self.records[name]
        if record.size > limit:
            raise over_limit(f"record {name!r} has {record.size:,} bytes, more than {limit:,}")
        check_ratio(record.size, record.packed, limits.INFLATE_FLOOR_IN_MEMORY)
        return self.open(name)

    def summed(self, name: str) -> tuple[int, Callable[[], ByteSource]]:
        """A record's CRC, and a way to its bytes."""
        return self.records[name].crc, functools.partial(self.open, name)

    def read(self, name: str) -> bytes:
        source = self.open_whole(name)
        return source.read(0, source.size)


def decode_name(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def widen(extra: bytes, *fields: int) -> list[int]:
    """Replaces each saturated 32-bit field by its value in the zip64 extra field."""
    position = 0
    while position + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, position)
        if kind == 1:
            wide = list(struct.unpack_from(f"<{size // 8}Q", extra, position + 4))
            return [wide.pop(0) if field == NEEDS_ZIP64 and wide else field for field in fields]
        position += 4 + size
    return list(fields)


class _Directory(NamedTuple):
    """Where a zip's directory lies, and the bytes after its end record."""

    records: int
    size: int
    offset: int
    comment: bytes
    trailing: bytes


def _find_directory(source: ByteSource) -> _Directory | None:
    start = max(0, source.size - END.size - 0xFFFF - LOCATOR64.size)
    tail = source.peek(start, source.size)
    at = tail.rfind(b"PK\5\6", 0, len(tail) - END.size + 4)
    if at < 0:
        return None
    count, size, offset, comment_size = END.unpack_from(tail, at)[4:]
    end = start + at
    if at >= LOCATOR64.size and tail.startswith(b"PK\6\7", at - LOCATOR64.size):
        end -= LOCATOR64.size + END64.size
        signature, *_, count, size, offset = END64.unpack(source.read(end, END64.size))
        if signature != b"PK\6\6":
            raise damaged("its zip64 end record is missing")
        # torch follows the locator, and must not be led to another directory than ours.
        if offset + size == end != LOCATOR64.unpack_from(tail, at - LOCATOR64.size)[2]:
            raise damaged("its zip64 locator points away from the end record")
    if offset + size > end:
        raise damaged("its zip directory points outside the file")
    if offset + size < end:
        return None  # The end record is another zip's: one inside this one, or one after it.
    rest = tail[at + END.size :]
    return _Directory(count, size, offset, comment=rest[:comment_size], trailing=rest[comment_size:])


def read_directory(source: ByteSource) -> Archive | None:
    """None if the directory is missing."""
    found = _find_directory(source)
    if found is None:
        return None
    count, size, offset = found.records, found.size, found.offset
    if count > limits.RECORDS or size > limits.GIB:
        raise over_limit(f"more than {limits.RECORDS:,} zip records")
    data = source.read(offset, size)
    records: dict[str, Record] = {}
    position = seen = 0
    unpack = _CENTRAL_FIELDS.unpack_from
    while position < size:
        signature, flags, method, crc, packed, whole, name_size, extra, comment, header = unpack(data, position)
        if signature != b"PK\1\2":
            raise damaged("its zip directory is garbled")
        start = position + 46
        position = start + name_size
        name = data[start:position].decode("utf-8", "surrogateescape")
        if extra:
            whole, packed, header = widen(data[position : position + extra], whole, packed, header)
        position += extra + comment
        if flags & 1:
            raise Unreadable("The zip is encrypted; unzip it with its password and open the result.")
        if header + packed > offset or (not method and packed != whole):
            raise damaged(f"record {name!r} points outside the file")
        records[name] = Record(header, whole, packed, method, crc)
        seen += 1
    if len(records) != seen:
        raise duplicate_names()
    if (seen - count) % 0x10000:  # Some zippers let the 16-bit count overflow.
        raise damaged(f"its zip directory lists {seen:,} records, but counts {count:,}")
    archive = Archive(source, records)
    archive.comment, archive.trailing = found.comment, found.trailing
    return archive


def read_stamps(archive: Archive) -> dict[str, Stamp]:
    """Apart from `read_directory`, since only bundles have any."""
    directory = _find_directory(archive.source)
    if directory is None:
        return {}
    data, position, stamps = archive.source.read(directory.offset, directory.size), 0, {}
    for name in archive.records:
        _, made_by, _, _, _, modified, *_, name_size, extra, comment, _, _, mode, _ = CENTRAL.unpack_from(
            data, position
        )
        stamps[name] = Stamp(made_by, modified, mode)
        position += CENTRAL.size + name_size + extra + comment
    return stamps


def duplicate_names() -> Unreadable:
    return Unreadable(
        "The zip has two records with one name, and readers disagree on which counts; get a fresh copy.", "corrupt"
    )
