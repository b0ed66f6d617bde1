"""Files and folders that appear whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import pathlib
import re
import shutil
import stat
from collections.abc import Iterator

from ckptscope.base import system
from ckptscope.base.errors import CkptscopeError, DestinationExists, UsageError, reason
from ckptscope.base.jobs import Job
from ckptscope.base.text import format_bytes, listed
from ckptscope.saving import renames
from ckptscope.storage import sources
from ckptscope.storage.sinks import FileSink
from ckptscope.storage.sources import ByteSource, FileSource
from ckptscope.storage.sources.descriptors import burst_of_reads

_NOT_IN_A_WINDOWS_NAME = re.compile(r'[<>:"|?*]')


def local_destination(destination: str | os.PathLike[str], is_folder: bool = False) -> str:
    path = sources.normalise(destination)
    if not is_folder and os.fspath(destination).endswith(("/", os.sep)):
        raise UsageError(f"{os.fspath(destination)} names a folder; give the name of the new file.")
    if sources.is_url(path) or not os.fspath(destination) or "\0" in path:
        raise UsageError("The destination must be a local path; save the file there, then upload it.")
    if system.WINDOWS and (found := _NOT_IN_A_WINDOWS_NAME.search(os.path.basename(path))):
        # After a colon, as in model-cuda:0.pth, the rest would name a hidden stream of another file.
        raise UsageError(f"A name on Windows cannot have {found[0]} in it; choose another name for the copy.")
    return path


def _exists(path: str) -> DestinationExists:
    return DestinationExists(f"{path} already exists; choose another name, or pass --force to replace it.")


def _beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".ckptscope-{os.urandom(6).hex()}.tmp")


@contextlib.contextmanager
def _write_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        step = "free some space or choose another disk" if full else "choose a folder that you can write to"
        raise CkptscopeError(f"Cannot write {path} ({reason(error)}), so nothing was changed; {step}.") from None


@contextlib.contextmanager
def _blaming_holders(temporary: str, path: str) -> Iterator[None]:
    """Windows says "access is denied" alike for a lack of rights and for a file that is open."""
    try:
        yield
    except PermissionError:
        if held := renames.first_in_use(path):
            step = "close it there, or leave it in any terminal" if os.path.isdir(held) else "close it there"
            message = f"Another program has {held} open, so nothing was changed; {step}, or choose another name."
            raise CkptscopeError(message, "in-use") from None
        if renames.first_in_use(temporary):
            message = "Another program, such as a virus scanner, kept the new copy open, so nothing was changed; "
            raise CkptscopeError(message + "try again.", "in-use") from None
        raise


def _check_room(path: str, needed: int) -> None:
    if not stat.S_ISDIR(os.stat(os.path.dirname(path)).st_mode):
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    free = shutil.disk_usage(os.path.dirname(path)).free
    if needed > free:
        raise CkptscopeError(
            f"Saving needs {format_bytes(needed)}, but {os.path.dirname(path)} has {format_bytes(free)} free; "
            "free some space or choose another disk."
        )


class PendingFile:
    def __init__(self, fd: int, path: str, job: Job) -> None:
        self._fd, self._path = fd, path
        self.sink = FileSink(fd, job)
        self._opened = contextlib.ExitStack()

    def synced(self) -> FileSource:
        """Puts what was written on the disk, and opens it for checking."""
        self.sink.flush()
        system.sync_file(self._fd)
        return self._opened.enter_context(contextlib.closing(FileSource(self._path, os.dup(self._fd))))

    def close(self) -> None:
        """Closes what `synced` opened, which on Windows would stop the rename."""
        self._opened.close()


def _inherit(temporary: str | int, old: os.stat_result) -> None:
    with contextlib.suppress(OSError, AttributeError):
        os.chown(temporary, old.st_uid, old.st_gid)
    with contextlib.suppress(OSError, TypeError):
        os.chmod(temporary, stat.S_IMODE(old.st_mode))


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _written_meanwhile(path: str) -> CkptscopeError:
    return CkptscopeError(f"Something else wrote {path} meanwhile, so it was kept; choose another name.")


def _replaced_file(path: str, shown: str, force: bool) -> os.stat_result | None:
    """The file that saving would replace, if any. Raises if it may not be."""
    old = os.stat(path) if os.path.exists(path) else None
    if old and not stat.S_ISREG(old.st_mode):
        raise CkptscopeError(f"{shown} is a folder or a device; give the name of a file.")
    if old and not force:
        raise _exists(shown)
    if old and system.WINDOWS and not old.st_mode & stat.S_IWRITE:
        raise CkptscopeError(f"{shown} is marked read-only; clear that in its Properties, or choose another name.")
    return old


def _name_file(temporary: str, path: str, shown: str, old: os.stat_result | None, force: bool) -> None:
    def check() -> None:
        # `force` gave leave to replace the file that was there at the start, and no other.
        if old and os.path.exists(path) and _version(os.stat(path)) != _version(old):
            raise _written_meanwhile(shown)

    try:
        with _blaming_holders(temporary, path):
            if old and os.path.exists(path):
                renames.replace_file(temporary, path, check)
            else:
                renames.name_new_file(temporary, path)
    except FileExistsError:
        raise (_written_meanwhile(shown) if force else _exists(shown)) from None


@contextlib.contextmanager
def atomic_file(path: str, size: int, force: bool, job: Job) -> Iterator[PendingFile]:
    """The file takes its name when the block ends without an error. Call `synced` before that."""
    shown, path = path, os.path.realpath(path)
    with _write_errors(shown):
        old = _replaced_file(path, shown, force)
        _check_room(path, size)
        temporary, unnamed = _beside(path), system.open_unnamed(os.path.dirname(path))
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | system.BINARY
        fd = os.open(temporary, flags, 0o666) if unnamed is None else unnamed
        try:
            try:
                if old:
                    _inherit(fd, old)
                with contextlib.closing(PendingFile(fd, shown, job)) as pending, burst_of_reads():
                    yield pending
                job.check()
                if unnamed is not None:
                    system.link_unnamed(fd, temporary)
            finally:
                os.close(fd)
            _name_file(temporary, path, shown, old, force)
            system.sync_folder(os.path.dirname(path))
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def copy_file(source: ByteSource, path: str, job: Job) -> int:
    """Writes a new file in the folder that `atomic_folder` gave, and returns its size."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with atomic_file(path, source.size, False, job) as pending:
        pending.sink.copy(source)
        source.check_unchanged()
        return pending.synced().size


def _inherit_all(temporary: str, old: str) -> None:
    """Whatever takes the place of a file or folder takes its owner and mode too."""
    for place, _, files in os.walk(temporary, topdown=False):
        for path in (*(os.path.join(place, name) for name in files), place):
            former = os.path.join(old, os.path.relpath(path, temporary))
            if os.path.exists(former) and not os.path.islink(former) and not os.path.islink(path):
                _inherit(path, os.stat(former))


def _versions_in(folder: str) -> dict[str, tuple[int, int, int]]:
    paths = (os.path.join(place, name) for place, _, names in os.walk(folder) for name in names)
    return {path: _version(os.lstat(path)) for path in paths}


def _check_replaceable(path: str, shown: str, names: list[str], force: bool) -> None:
    if not os.path.isdir(path):
        raise CkptscopeError(f"{shown} is a file, and this copy is a folder; give a new folder's name.")
    held = [os.path.relpath(os.path.join(p, n), path) for p, folders, files in os.walk(path) for n in files + folders]
    kept = {str(part) for name in map(pathlib.PurePath, names) for part in (name, *name.parents)}
    if lost := sorted(set(held) - kept):
        raise CkptscopeError(f"Replacing {shown} would lose {listed(lost)}; give a new folder's name.")
    if held and not force:
        raise _exists(shown)


@contextlib.contextmanager
def _staying_in(folder: str) -> Iterator[None]:
    """A process that works in a replaced folder would be left in the deleted one."""
    here = ""
    with contextlib.suppress(OSError):
        here = os.getcwd()
    yield
    if here and sources.lies_in(here, folder):
        with contextlib.suppress(OSError):
            os.chdir(here)


@contextlib.contextmanager
def atomic_folder(path: str, names: list[str], size: int, force: bool) -> Iterator[str]:
    """Yields a folder to fill with `names`. An old folder is replaced only if it has no other files."""
    shown, path = path, os.path.realpath(path)

    with _write_errors(shown):
        if os.path.exists(path):
            _check_replaceable(path, shown, names, force)
        _check_room(path, size)
        temporary, old = _beside(path), _versions_in(path)

        def check() -> None:
            _check_replaceable(path, shown, names, force)
            if not _versions_in(path).items() <= old.items():
                raise _written_meanwhile(shown)

        os.mkdir(temporary)
        try:
            yield temporary
            with _blaming_holders(temporary, path):
                if os.path.exists(path):
                    _inherit_all(temporary, path)
                    with _staying_in(path):
                        renames.replace_folder(temporary, path, check)
                else:
                    renames.rename(temporary, path)
            system.sync_folder(os.path.dirname(path))
        finally:
            renames.remove_folder(temporary)


def rehearse(path: str, size: int, force: bool, names: list[str] | None = None) -> None:
    """Raises what `atomic_file` would before it writes, or with `names`, what `atomic_folder` would."""
    shown, path = path, os.path.realpath(path)
    with _write_errors(shown):
        if names is None:
            _replaced_file(path, shown, force)
        elif os.path.exists(path):
            _check_replaceable(path, shown, names, force)
        _check_room(path, size)
        if not os.access(os.path.dirname(path), os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
