"""Keeps the number of open files bounded, however many shards a checkpoint has.

The file that has gone longest unread gives up its descriptor, and is opened again when it is next read.

Windows lets nobody rename a new file over one that is open, however it was opened, and that is how trainers
save. So there a file is open only while it is being read.
"""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import IO, NamedTuple

from ckptscope.base import system
from ckptscope.base.errors import CkptscopeError, changed, closed, exhausted, gone, raise_if_exhausted, reason

_MOST_OPEN = 128

# Re-entrant, since the collector may close a file at any moment.
_lock = threading.RLock()
# Open files that nobody is reading and that can be opened again, oldest first.
_idle: collections.OrderedDict[Handle, None] = collections.OrderedDict()
_closer: ContextVar[contextlib.ExitStack | None] = ContextVar("closer", default=None)
_in_a_burst: ContextVar[bool] = ContextVar("in_a_burst", default=False)
# While this is held, no read begins.
_pause = threading.Lock()


class Version(NamedTuple):
    """Which file this is, and which state of it."""

    device: int
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> Version:
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


@contextlib.contextmanager
def closed_with(closer: contextlib.ExitStack) -> Iterator[None]:
    """Every file that this thread opens in the block is closed, at the latest, when `closer` is."""
    token = _closer.set(closer)
    try:
        yield
    finally:
        _closer.reset(token)


def _keep_idle(most: int) -> None:
    with _lock:
        while len(_idle) > most:
            _idle.popitem(last=False)[0].give_up_descriptor()


@contextlib.contextmanager
def burst_of_reads() -> Iterator[None]:
    """For a block with many small reads: on Windows too, files stay open between them, until it ends."""
    token = _in_a_burst.set(True)
    try:
        yield
    finally:
        _in_a_burst.reset(token)
        if _closes_between_reads():
            _keep_idle(0)


def let_go() -> None:
    """Call before slow work in a burst, so that no file is in a trainer's way meanwhile."""
    if system.WINDOWS:
        _keep_idle(0)


def _closes_between_reads() -> bool:
    return system.WINDOWS and not _in_a_burst.get()


@contextlib.contextmanager
def all_closed() -> Iterator[None]:
    """Holds other threads' reads back, so that their files can be replaced once the reads under way have ended."""
    with _pause:
        _keep_idle(0)
        yield


def open_descriptor(path: str) -> int:
    """Opens a file for reading, at the cost of idle ones. Most of the process's limit is left to others."""
    _keep_idle(min(_MOST_OPEN, system.descriptor_limit() // 8))
    try:
        return system.open_for_reading(path)
    except OSError as error:
        if not exhausted(error):
            raise
    _keep_idle(0)
    return system.open_for_reading(path)


def read_start(path: str, most: int) -> bytes:
    """Up to `most` bytes of a file. Unlike `open`, this lets a trainer on Windows delete or rename it meanwhile."""
    with open(path, "rb", opener=lambda name, _flags: open_descriptor(name)) as file:
        return file.read(min(most, os.fstat(file.fileno()).st_size))


def temporary_file() -> IO[bytes]:
    """An unnamed file, which the caller closes."""
    import tempfile

    # By itself, `tempfile` reports a lack of descriptors as a lack of usable folders.
    os.close(open_descriptor(os.devnull))
    return tempfile.TemporaryFile()


@contextlib.contextmanager
def _still_there(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise gone(path) from None
    except OSError as error:
        raise_if_exhausted(error)
        raise CkptscopeError(f"Cannot read {path} any more ({reason(error)}); open it again.") from None


class Handle:
    """Owns `fd`. A `with` block gives a descriptor that no other thread can close until the block ends."""

    def __init__(self, path: str, fd: int, *, may_reopen: bool) -> None:
        self.path, self.version = path, Version.of(os.fstat(fd))
        self._fd: int | None = fd
        self._may_reopen, self._closed, self._readers = may_reopen, False, 0
        with _lock:
            self._rest()
        if closer := _closer.get():
            closer.callback(self.close)

    def __enter__(self) -> int:
        if _pause.locked():
            with _pause:
                pass
        with _lock:
            self._check_not_closed()
            _idle.pop(self, None)
            self._readers += 1
            if self._fd is not None:
                return self._fd
        try:
            return self._reopen()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._readers -= 1
            self._rest()

    def _rest(self) -> None:
        if self._readers or self._fd is None:
            return
        if self._closed or (self._may_reopen and (_closes_between_reads() or _pause.locked())):
            self.give_up_descriptor()
        elif self._may_reopen:
            _idle[self] = None

    def _reopen(self) -> int:
        # Outside the lock, since a network file system may take its time.
        with _still_there(self.path):
            fd = open_descriptor(self.path)
        if Version.of(os.fstat(fd)) != self.version:
            os.close(fd)
            raise changed(self.path)
        with _lock:
            if self._fd is None:
                self._fd = fd
            else:
                os.close(fd)  # Another reader was quicker.
            return self._fd

    def _check_not_closed(self) -> None:
        if self._closed:
            raise closed(self.path)

    def give_up_descriptor(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def keep_open(self) -> None:
        """Does nothing on Windows, where it would stop the very rename that it is meant to outlive."""
        if not system.WINDOWS:
            with self:
                self._may_reopen = False

    def check_unchanged(self) -> None:
        """Raises unless the same bytes can still be read: through the descriptor, or else by name."""
        self._check_not_closed()
        if self._fd is None:
            self.check_in_place()
            return
        with self as fd:
            status = os.fstat(fd)
        if (status.st_size, status.st_mtime_ns) != (self.version.size, self.version.modified):
            raise changed(self.path)

    def check_in_place(self) -> None:
        with _still_there(self.path):
            if Version.of(os.stat(self.path)) != self.version:
                raise changed(self.path)

    def close(self) -> None:
        with _lock:
            self._closed = True
            _idle.pop(self, None)
            self._rest()
