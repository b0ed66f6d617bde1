"""Where written bytes go: memory, or a file that the kernel can copy into."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ckptscope.base import system
from ckptscope.base.jobs import Job
from ckptscope.storage.sources import ByteSource
from ckptscope.storage.sources.base import CHUNK
from ckptscope.storage.sources.descriptors import let_go

_BUFFERED = 1 << 20
_WORTH_A_SYSTEM_CALL = 64 << 10


class Sink:
    """Collects bytes in `buffer`."""

    def __init__(self) -> None:
        self.position = 0
        self.buffer = bytearray()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.buffer += data
        self.position += len(data)

    def write_all(self, pieces: Iterable[bytes | bytearray | memoryview]) -> None:
        for piece in pieces:
            self.write(piece)

    def copy(self, source: ByteSource) -> None:
        for chunk in source.chunks():
            self.write(chunk)


class FileSink(Sink):
    """Appends to a file descriptor, reporting progress. Call `flush` at the end."""

    def __init__(self, fd: int, job: Job) -> None:
        super().__init__()
        self._fd, self._job = fd, job
        self._written = self._handed_to_disk = 0

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if len(data) >= _BUFFERED:
            self.flush()
            self._write_through(data)
            self.position += len(data)
        else:
            self.buffer += data
            self.position += len(data)
            if len(self.buffer) >= _BUFFERED:
                self.flush()

    def flush(self) -> None:
        data, self.buffer = self.buffer, bytearray()
        self._write_through(data)

    def _write_through(self, data: bytes | bytearray | memoryview) -> None:
        let_go()
        rest = memoryview(data)
        while rest:
            count = os.write(self._fd, rest)
            rest = rest[count:]
            self._wrote(count)

    def _wrote(self, count: int) -> None:
        self._written += count
        # Whole chunks only: writing to a page that is on its way to the disk would wait for it.
        waiting = self._written - self._written % CHUNK - self._handed_to_disk
        if waiting:
            system.start_writeback(self._fd, self._handed_to_disk, waiting)
            self._handed_to_disk += waiting
        self._job.advance(count)

    def _copy_in_kernel(self, source: ByteSource) -> int:
        """Returns how many bytes could be copied so."""
        done = 0
        with source.held():
            local = source.descriptor()
            if local:
                self.flush()
            while local and done < source.size:
                count = system.kernel_copy(local[0], local[1] + done, min(CHUNK, source.size - done), self._fd)
                if not count:
                    break
                done += count
                self.position += count
                self._wrote(count)
        return done

    def copy(self, source: ByteSource) -> None:
        done = self._copy_in_kernel(source) if system.LINUX and source.size >= _WORTH_A_SYSTEM_CALL else 0
        for start in range(done, source.size, CHUNK):
            self.write(source.read(start, min(CHUNK, source.size - start)))
