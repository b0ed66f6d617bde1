"""Writes a zip in torch's layout.

torch may compute a storage's offset instead of looking it up, and then reads wrong values
without an error if padding, descriptors or zip64 fields differ from its own by a byte.
"""

from __future__ import annotations

import contextlib
import functools
import struct
import zlib
from collections.abc import Iterator, Mapping

from ckptscope.base.errors import CkptscopeError
from ckptscope.storage.sinks import Sink
from ckptscope.storage.sources import ByteSource, MemorySource
from ckptscope.storage.zips.reader import CENTRAL, END, END64, LOCAL, LOCATOR64, NEEDS_ZIP64, Record, Stamp

ALIGNMENT = 64
_UTF8, _HAS_DESCRIPTOR = 0x800, 0x8
_NO_STAMP = Stamp()
_DESCRIPTOR, _DESCRIPTOR64 = struct.Struct("<4sIII"), struct.Struct("<4sIQQ")


@functools.lru_cache(ALIGNMENT)
def _padding(size: int) -> bytes:
    return b"FB" + struct.pack("<H", size) + b"Z" * size


def _flags(record: Record) -> int:
    return _UTF8 | (_HAS_DESCRIPTOR if record.packed else 0)


def _is_large(record: Record) -> bool:
    return max(record.size, record.packed) >= NEEDS_ZIP64


def _zip64_extra(record: Record) -> bytes:
    fields = [record.size, record.packed] if _is_large(record) else []
    if record.header >= NEEDS_ZIP64:
        fields.append(record.header)
    return struct.pack(f"<HH{len(fields)}Q", 1, 8 * len(fields), *fields) if fields else b""


class _SummingSink(Sink):
    def __init__(self, target: Sink) -> None:
        super().__init__()
        self._target, self.crc = target, 0

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.crc = zlib.crc32(data, self.crc)
        self.position += len(data)
        self._target.write(data)


class ZipWriter:
    def __init__(self, sink: Sink, alignment: int = ALIGNMENT, stamps: Mapping[str, Stamp] | None = None) -> None:
        self._sink, self._alignment, self._stamps = sink, alignment, stamps or {}
        self._directory = bytearray()
        self._count = 0

    def add(self, name: str, data: bytes) -> None:
        with self.record(name, len(data)) as sink:
            sink.write(data)

    @contextlib.contextmanager
    def record(self, name: str, size: int) -> Iterator[Sink]:
        """A sink for a record's bytes. `size` must be exact for a storage, and may be a guess otherwise."""
        record = Record(self._sink.position, size, size, 0, 0)
        self._begin(name, record)
        sink = _SummingSink(self._sink)
        yield sink
        self._end(name, Record(record.header, sink.position, sink.position, 0, sink.crc))

    def add_copy(self, name: str, source: ByteSource, crc: int, packed_as: Record | None = None) -> None:
        """Keeps a known CRC, so the bytes need not pass through us. `packed_as` keeps them compressed."""
        size, method = (packed_as.size, packed_as.method) if packed_as else (source.size, 0)
        record = Record(self._sink.position, size, source.size, method, crc)
        self._begin(name, record)
        if source.remote and crc and not method:
            self._copy_download(name, source, crc)
        else:
            self._sink.copy(source)
        self._end(name, record)

    def add_small_copy(self, name: str, data: bytes, crc: int) -> None:
        """Writes what `add_copy` would, several times as fast, for a file of a million such records."""
        header, size = self._sink.position, len(data)
        if header >= NEEDS_ZIP64 or not size or self._stamps:
            self.add_copy(name, MemorySource(data), crc)
            return
        encoded, flags = name.encode("utf-8", "surrogateescape"), _UTF8 | _HAS_DESCRIPTOR
        extra = _padding(-(header + LOCAL.size + len(encoded) + 4) % self._alignment)
        local = LOCAL.pack(b"PK\3\4", 0, flags, 0, 0, 0, 0, 0, len(encoded), len(extra))
        self._sink.write(b"".join((local, encoded, extra, data, _DESCRIPTOR.pack(b"PK\7\x08", crc, size, size))))
        central = CENTRAL.pack(b"PK\1\2", 0, 0, flags, 0, 0, crc, size, size, len(encoded), 0, 0, 0, 0, 0, header)
        self._directory += central + encoded
        self._count += 1

    def _copy_download(self, name: str, source: ByteSource, crc: int) -> None:
        summing = _SummingSink(self._sink)
        summing.copy(source)
        if summing.crc != crc:
            raise CkptscopeError(
                f"The downloaded bytes of {name} do not match their CRC, so nothing was saved. The file changed "
                "on the server, or is damaged there; try again, or keep the rest with `export --salvage`."
            )

    def _begin(self, name: str, record: Record) -> None:
        encoded, extra = name.encode("utf-8", "surrogateescape"), _zip64_extra(record)
        padding = -(record.header + LOCAL.size + len(encoded) + len(extra) + 4) % self._alignment
        extra += _padding(padding)
        version, modified = 20 if record.method else 0, self._stamps.get(name, _NO_STAMP).modified
        header = LOCAL.pack(
            b"PK\3\4", version, _flags(record), record.method, modified, 0, 0, 0, len(encoded), len(extra)
        )
        self._sink.write(header + encoded + extra)

    def _end(self, name: str, record: Record) -> None:
        encoded, extra = name.encode("utf-8", "surrogateescape"), _zip64_extra(record)
        if record.packed:
            layout = _DESCRIPTOR64 if extra else _DESCRIPTOR
            self._sink.write(layout.pack(b"PK\7\x08", record.crc, record.packed, record.size))
        sizes = (NEEDS_ZIP64, NEEDS_ZIP64) if _is_large(record) else (record.packed, record.size)
        made_by, modified, attributes = self._stamps.get(name, _NO_STAMP)
        self._directory += CENTRAL.pack(
            *(b"PK\1\2", made_by, 20 if record.method else 0, _flags(record), record.method, modified, record.crc),
            *(*sizes, len(encoded), len(extra), 0, 0, 0, attributes, min(record.header, NEEDS_ZIP64)),
        )
        self._directory += encoded + extra
        self._count += 1

    def finish(self, comment: bytes = b"") -> None:
        offset, size, count = self._sink.position, len(self._directory), self._count
        self._sink.write(memoryview(self._directory))
        self._sink.write(END64.pack(b"PK\6\6", END64.size - 12, 0x31E, 45, 0, 0, count, count, size, offset))
        self._sink.write(LOCATOR64.pack(b"PK\6\7", 0, offset + size, 1))
        count = min(count, 0xFFFF)
        size, offset = min(size, NEEDS_ZIP64), min(offset, NEEDS_ZIP64)
        self._sink.write(END.pack(b"PK\5\6", 0, 0, count, count, size, offset, len(comment)) + comment)
