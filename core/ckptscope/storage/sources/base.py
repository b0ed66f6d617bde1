"""The one type through which every reader gets bytes."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from ckptscope.base.errors import cut_short

CHUNK = 8 << 20


class ByteSource:
    """Random access to `size` bytes, from any thread."""

    size: int
    remote = False

    def _read(self, offset: int, count: int) -> bytes:
        raise NotImplementedError

    def _check(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise cut_short(f"{count:,} bytes are expected at offset {offset:,}, of {self.size:,}")

    def read(self, offset: int, count: int) -> bytes:
        self._check(offset, count)
        return self._read(offset, count) if count else b""

    def peek(self, offset: int, count: int) -> bytes:
        """As many of `count` bytes as there are."""
        return self.read(offset, min(count, self.size - offset)) if offset < self.size else b""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for start in range(0, len(buffer), CHUNK):
            count = min(CHUNK, len(buffer) - start)
            buffer[start : start + count] = self.read(offset + start, count)

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, CHUNK):
            yield self.read(start, min(CHUNK, self.size - start))

    def descriptor(self) -> tuple[int, int] | None:
        """The local file descriptor and offset at which these bytes lie, if they do. Use it only while `held`."""
        return None

    def held(self) -> contextlib.AbstractContextManager[object]:
        """A block in which the descriptor stays open, whatever other threads do."""
        return contextlib.nullcontext()

    def keep_open(self) -> None:
        """Never gives up the descriptor for other files' sake, so that reading outlives a rename over the file."""

    def check_unchanged(self) -> None:
        """Raises if the bytes may differ from when the source was opened."""

    def check_in_place(self) -> None:
        """Raises too if opening the same location again would give other bytes, or none."""
        self.check_unchanged()

    def close(self) -> None:
        """Releases what the source holds."""


class MemorySource(ByteSource):
    def __init__(self, data: bytes | bytearray) -> None:
        self._data, self.size = data, len(data)

    def _read(self, offset: int, count: int) -> bytes:
        return bytes(self._data[offset : offset + count])


class Window(ByteSource):
    """A range of another source."""

    def __init__(self, whole: ByteSource, start: int, size: int) -> None:
        whole._check(start, size)
        self._whole, self._start, self.size, self.remote = whole, start, size, whole.remote

    def _read(self, offset: int, count: int) -> bytes:
        return self._whole.read(self._start + offset, count)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._check(offset, len(buffer))
        self._whole.read_into(self._start + offset, buffer)

    def descriptor(self) -> tuple[int, int] | None:
        found = self._whole.descriptor()
        return found and (found[0], found[1] + self._start)

    def held(self) -> contextlib.AbstractContextManager[object]:
        return self._whole.held()


class SourceFile(io.RawIOBase):
    """A source as a file object, for libraries that want one."""

    def __init__(self, source: ByteSource) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        # The inherited one allocates `size` bytes first, and a file may claim any size.
        data = self._source.peek(self._position, self._source.size if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self._source.peek(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
