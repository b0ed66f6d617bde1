"""Files on this machine, opened for reading only."""

from __future__ import annotations

import contextlib
import os
import stat

from ckptscope import system
from ckptscope.errors import CkptscopeError, Unreadable, changed, reason
from ckptscope.sources.base import ByteSource


def lies_in(path: str, place: str) -> bool:
    """Whether `place` is that file, or a folder above it."""
    return (os.path.realpath(path) + os.sep).startswith(os.path.realpath(place) + os.sep)


class FileSource(ByteSource):
    """Takes ownership of `fd` when given one; `path` then only names it in messages."""

    _fd = -1

    def __init__(self, path: str, fd: int | None = None) -> None:
        self.path, self._opened_by_name = path, fd is None
        try:
            # Without O_NONBLOCK, opening a pipe waits for a writer.
            flags = os.O_RDONLY | system.BINARY | getattr(os, "O_NONBLOCK", 0)
            self._fd = os.open(path, flags) if fd is None else fd
        except (FileNotFoundError, ValueError):
            raise Unreadable(f"There is no file at {path}; check the path.") from None
        except OSError as error:
            raise Unreadable(f"Cannot open {path} ({reason(error)}); check the path and its rights.") from None
        status = os.fstat(self._fd)
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable(f"{path} is not a regular file; save the checkpoint to a file and open that.")
        self.size, self._modified = status.st_size, status.st_mtime_ns

    def _read(self, offset: int, count: int) -> bytes:
        with contextlib.suppress(OSError):
            if system.POSIX and len(data := os.pread(self._fd, count, offset)) == count:
                return data
        # Whatever went wrong, this finishes the read or says why it cannot.
        buffer = bytearray(count)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._check(offset, len(buffer))
        while len(buffer):
            try:
                count = system.read_into(self._fd, offset, buffer)
            except OSError as error:
                raise CkptscopeError(f"Cannot read {self.path} ({reason(error)}); open it again.") from None
            if not count:
                raise changed(self.path)
            offset, buffer = offset + count, buffer[count:]

    def descriptor(self) -> tuple[int, int]:
        return self._fd, 0

    def check_unchanged(self) -> None:
        if self._fd < 0:
            raise CkptscopeError(f"{self.path} has been closed; open it again.")
        status = os.fstat(self._fd)
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise changed(self.path)

    def check_not_superseded(self, destination: str) -> None:
        """A trainer that saves by renaming leaves our file whole, but a copy of it must not replace the newer one."""
        with contextlib.suppress(OSError):
            is_at_stake = self._opened_by_name and lies_in(self.path, destination)
            if is_at_stake and not os.path.samestat(os.stat(self.path), os.fstat(self._fd)):
                raise changed(self.path)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def __del__(self) -> None:
        self.close()
