"""Files on this machine, opened for reading only."""

from __future__ import annotations

import contextlib
import os
import stat

from ckptscope.base import system
from ckptscope.base.errors import CkptscopeError, Unreadable, changed, raise_if_exhausted, reason
from ckptscope.storage.sources.base import ByteSource
from ckptscope.storage.sources.descriptors import Handle, Version, open_descriptor
from ckptscope.storage.sources.places import lies_in


def _open(path: str) -> int:
    try:
        return open_descriptor(path)
    except (FileNotFoundError, ValueError):
        raise Unreadable(f"There is no file at {path}; check the path.") from None
    except OSError as error:
        raise_if_exhausted(error)
        raise Unreadable(f"Cannot open {path} ({reason(error)}); check the path and its rights.") from None


class FileSource(ByteSource):
    """Takes ownership of `fd` when given one; `path` then only names it in messages."""

    def __init__(self, path: str, fd: int | None = None) -> None:
        self.path, self._opened_by_name = path, fd is None
        fd = _open(path) if fd is None else fd
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise Unreadable(f"{path} is not a regular file; save the checkpoint to a file and open that.")
        self._handle = Handle(path, fd, may_reopen=self._opened_by_name)
        self.version: Version = self._handle.version
        self.size = self.version.size

    def _read(self, offset: int, count: int) -> bytes:
        with self._handle as fd, contextlib.suppress(OSError):
            if system.POSIX and len(data := os.pread(fd, count, offset)) == count:
                return data
        # Whatever went wrong, this finishes the read or says why it cannot.
        buffer = bytearray(count)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._check(offset, len(buffer))
        while len(buffer):
            try:
                with self._handle as fd:
                    count = system.read_into(fd, offset, buffer)
            except OSError as error:
                raise_if_exhausted(error)
                raise CkptscopeError(f"Cannot read {self.path} ({reason(error)}); open it again.") from None
            if not count:
                raise changed(self.path)
            offset, buffer = offset + count, buffer[count:]

    def descriptor(self) -> tuple[int, int]:
        with self._handle as fd:
            return fd, 0

    def held(self) -> Handle:
        return self._handle

    def keep_open(self) -> None:
        self._handle.keep_open()

    def check_unchanged(self) -> None:
        self._handle.check_unchanged()

    def check_in_place(self) -> None:
        self.check_unchanged()
        if self._opened_by_name:
            self._handle.check_in_place()

    def check_not_superseded(self, destination: str) -> None:
        """A trainer that saves by renaming leaves our file whole, but a copy of it must not replace the newer one."""
        if self._opened_by_name and lies_in(self.path, destination) and os.path.exists(self.path):
            self._handle.check_in_place()

    def close(self) -> None:
        self._handle.close()

    def __del__(self) -> None:
        if hasattr(self, "_handle"):
            self.close()
