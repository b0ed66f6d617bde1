"""The calls that only some systems have. Each has a fallback, or says that it did nothing."""

from __future__ import annotations

import contextlib
import errno
import functools
import mmap
import os
import signal
import sys
from typing import Any, BinaryIO

LINUX = sys.platform == "linux"
MACOS = sys.platform == "darwin"
WINDOWS = sys.platform == "win32"
POSIX = os.name == "posix"
BINARY = getattr(os, "O_BINARY", 0)
DIRECT_BLOCK = 4096
# For Popen's `creationflags`: CREATE_NO_WINDOW. It also keeps a console's Ctrl+C from reaching the child.
NO_CONSOLE = 0x08000000 if WINDOWS else 0
# After this word PowerShell passes the rest of a line on as cmd.exe would. cmd.exe passes the word too, and
# `ckptscope` ignores it.
STOP_PARSING = "--%"
_HUGE_PAGE = 2 << 20
_UNSUPPORTED = {errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EBADF}

if POSIX:
    import resource  # Now, since importing it later would itself take a descriptor.


@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def descriptor_limit() -> int:
    """How many files this process may have open."""
    if not POSIX:
        return 512
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def open_for_reading(path: str) -> int:
    """A descriptor that keeps nobody from writing, renaming or deleting the file."""
    if sys.platform == "win32":
        from ckptscope.base import windows

        return windows.open_shared(path)
    # Without O_NONBLOCK, opening a pipe waits for a writer.
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def is_in_use(path: str) -> bool:
    """Whether Windows has this file or folder open for some process. Elsewhere that stops nothing."""
    if sys.platform == "win32":
        from ckptscope.base import windows

        return windows.is_in_use(path)
    return False


def read_into(fd: int, offset: int, buffer: memoryview) -> int:
    """One positioned read, safe from any thread."""
    if sys.platform == "win32":
        from ckptscope.base import windows

        return windows.read_into(fd, offset, buffer)
    return os.preadv(fd, [buffer], offset)


def kernel_copy(source: int, offset: int, count: int, target: int) -> int:
    """Appends bytes to `target` without passing them through us. Returns 0 where that cannot be done."""
    if not LINUX or not hasattr(os, "copy_file_range"):
        return 0
    try:
        return os.copy_file_range(source, target, count, offset)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return 0
        raise


def start_writeback(fd: int, offset: int, count: int) -> None:
    """Lets the disk work while we copy, so that the final sync has little left to do."""
    if LINUX:
        from ctypes import c_int64

        sync_file_range_write = 2
        _libc().sync_file_range(fd, c_int64(offset), c_int64(count), sync_file_range_write)


def sync_file(fd: int) -> None:
    os.fsync(fd)
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)


def sync_folder(folder: str) -> None:
    if POSIX:
        with contextlib.suppress(OSError):
            fd = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)


def open_unnamed(folder: str) -> int | None:
    """A file in `folder` that vanishes, even on `kill -9`, unless `link_unnamed` names it."""
    if LINUX and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def link_unnamed(fd: int, path: str) -> None:
    # Giving a directory descriptor makes Python call linkat, which alone follows the /proc link.
    os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=fd, follow_symlinks=True)


def exchange_folders(first: str, second: str) -> bool:
    """Swaps two folders in one step. False where the system cannot."""
    at_cwd, exchange = -100, 2
    rename = getattr(_libc(), "renameat2", None) if LINUX else None
    return rename is not None and rename(at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), exchange) == 0


def evict(path: str) -> bool:
    """Drops one file from the page cache. False where the system cannot."""
    if not LINUX:
        return False
    with open(path, "rb") as file:
        with contextlib.suppress(OSError):
            os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return not os.path.getsize(path) or is_cached(path, share=0.1) is False


def is_cached(path: str, share: float = 0.5) -> bool | None:
    """Whether more than `share` of a file is in the page cache. None where the system cannot tell."""
    if not LINUX:
        return None
    from ckptscope.base import page_cache

    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return True
        found = page_cache.residency(file.fileno(), size)
    if found is None:
        return None
    if found.cached <= found.examined * share:
        return False
    is_too_fine_for_a_sample = not found.is_exact and (1 - share) * found.examined < 1
    return None if is_too_fine_for_a_sample else True


def map_unreserved(path: str) -> mmap.mmap:
    """A copy-on-write mapping of a whole file, for which Linux sets no memory aside, so it may exceed the RAM."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | no_reserve)


def open_direct(fd: int) -> int | None:
    """The same file opened for reads that bypass the page cache, where that is possible."""
    if LINUX:
        with contextlib.suppress(OSError):
            return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
    return None


def allocate_pages(size: int, huge: bool) -> memoryview:
    """Private, page-aligned memory. Only whole huge pages are asked for, so none is wasted."""
    if not LINUX or not huge:
        private = {"flags": mmap.MAP_PRIVATE} if POSIX else {}
        return memoryview(mmap.mmap(-1, size, **private))
    import ctypes

    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(region)) % _HUGE_PAGE
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_NOHUGEPAGE)
        if size >= _HUGE_PAGE:
            region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memoryview(region)[start : start + size]


def prefault(buffer: memoryview) -> None:
    """Gives a buffer its pages in one call, which is much cheaper than a fault for each. Older kernels decline."""
    if LINUX:
        import ctypes

        address, populate_write = ctypes.addressof(ctypes.c_char.from_buffer(buffer)), 23
        lead = address % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(address - lead), ctypes.c_size_t(lead + len(buffer)), populate_write)


def release_free_memory() -> None:
    """Hands the heap's freed pages back to the system, where the C library can: glibc's, but not musl's."""
    if LINUX and (trim := getattr(_libc(), "malloc_trim", None)):
        trim(0)


def reuse_freed_blocks(size: int) -> None:
    """glibc maps a large block anew, a fault for each page, until it has once seen a larger one freed."""
    if LINUX:
        import ctypes

        allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc()))
        _libc().free(ctypes.c_void_p(allocate(size)))


def die_with_parent() -> None:
    if LINUX:
        set_parent_death_signal = 1
        _libc().prctl(set_parent_death_signal, int(signal.SIGKILL))


def lead_tree() -> None:
    """Lets `kill_tree` end whatever this process starts. On POSIX, its session already does."""
    if sys.platform == "win32":
        from ckptscope.base import windows

        windows.end_descendants_with_this_process()


def take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Standard input and output, for messages alone. Other code then reads nothing, and prints to standard error.

    On Windows, loading a library such as NumPy's asks about standard input, and hangs while a thread waits on it.
    """
    streams = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    return streams


def flush_c_streams() -> None:
    """Writes out what C code has printed, which `os._exit` would lose."""
    if POSIX:
        _libc().fflush(None)


def kill_tree(pid: int) -> None:
    """Ends a child that has a session of its own and has called `lead_tree`, with whatever it started."""
    with contextlib.suppress(OSError):
        if POSIX:
            os.killpg(pid, signal.SIGKILL)
        else:
            os.kill(pid, signal.SIGTERM)


def cache_folder() -> str:
    """Ours, in the user's cache. It may not exist yet."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ckptscope")


def own_command() -> list[str]:
    """How to start ckptscope again. -P keeps the current folder, with a user's `random.py`, off the import path."""
    return [sys.executable] if getattr(sys, "frozen", False) else [sys.executable, "-P", "-m", "ckptscope"]


def child_environment() -> dict[str, str]:
    """The environment for a program that is not ours: a bundle's libraries must not leak into it."""
    environment = dict(os.environ)
    if getattr(sys, "frozen", False):
        environment.pop("LD_LIBRARY_PATH", None)
        if original := environment.pop("LD_LIBRARY_PATH_ORIG", None):
            environment["LD_LIBRARY_PATH"] = original
    return environment


def container_memory_left(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int | None:
    """Bytes left under the tightest cgroup limit, not counting cache that can be dropped."""
    if not LINUX:
        return None

    def read(*path: str) -> str:
        with open(os.path.join(*path)) as file:
            return file.read()

    left: list[int] = []
    with contextlib.suppress(OSError):
        for line in read(membership).splitlines():
            _, controller, group = line.split(":", 2)
            if controller not in ("", "memory"):
                continue
            limit, anonymous = ("memory.limit_in_bytes", "total_rss") if controller else ("memory.max", "anon")
            parts = [part for part in group.split("/") if part]
            for depth in range(len(parts) + 1):
                folder = os.path.join(root, controller, *parts[:depth])
                with contextlib.suppress(OSError, ValueError, KeyError):
                    stats = dict(row.split() for row in read(folder, "memory.stat").splitlines())
                    left.append(max(0, int(read(folder, limit)) - int(stats[anonymous])))
    return min(left, default=None)
