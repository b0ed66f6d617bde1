"""A parent that imports torch once, and forks a worker for each order. It loads no file and starts no device.

An order comes on standard input, a socket: the names of modules to import, and four descriptors. Three are the
worker's standard streams. The fourth gets the line `pid N` and later `exit N`, or else `stale` or nothing.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
import warnings

from ckptscope.base import system

_ORDER_BYTES = 4096
# What a GPU's driver holds open once it has started. A child cannot use such a driver.
_GPU_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg", "/dev/accel")


def _installed() -> dict[str, int]:
    """Changes when a package is installed or removed."""
    folders = (entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages")))
    return {folder: os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)}


def _import(names: list[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in names:
            importlib.import_module(name)
    sys.stdout.flush()
    # Or each worker's first collection would copy every page that holds an object.
    gc.freeze()


def _is_safe_to_fork() -> bool:
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(_GPU_FILES):
                return False
    return threading.active_count() == 1


def _can_start_devices() -> bool:
    """torch knows whether an import asked a driver for its devices before the fork."""
    torch = sys.modules["torch"]
    return not (torch.cuda._is_in_bad_fork() or torch.xpu._is_in_bad_fork())


def _tell(report: int, line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(report, f"{line}\n".encode())


class _Children:
    """Reports how each worker ended, since only its parent can know."""

    def __init__(self) -> None:
        self.reports: dict[int, int] = {}
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, self.reap)
        # The client's thread may have blocked it, and that is inherited.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def reap_until_readable(self, orders: socket.socket) -> None:
        """A plain read would sleep through a signal that came just before it, while the client waits for the exit."""
        while self._woken in select.select([orders.fileno(), self._woken], [], [])[0]:
            os.read(self._woken, _ORDER_BYTES)
            self.reap()

    def disown(self) -> None:
        """For a child, which has none of these children."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        for descriptor in (self._woken, self._waker, *self.reports.values()):
            os.close(descriptor)

    def reap(self, *_: object) -> None:
        for pid in list(self.reports):
            # A second signal may have run this inside itself, and got there first.
            with contextlib.suppress(ChildProcessError):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    report = self.reports.pop(pid)
                    _tell(report, f"exit {os.waitstatus_to_exitcode(status)}")
                    os.close(report)


def _become_worker(streams: list[int], report: int, siblings: _Children) -> None:
    """Leaves this child as a fresh process would be after the same imports."""
    siblings.disown()
    system.die_with_parent()
    os.setsid()
    if not _can_start_devices():
        os._exit(1)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    _tell(report, f"pid {os.getpid()}")
    for descriptor in (*streams, report):
        os.close(descriptor)
    importlib.invalidate_caches()
    # Or every worker would draw the same initial weights. `torch.seed` would start the devices.
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def fork_workers(client: int) -> None:
    """Returns only in a worker. The parent exits when `client` hangs up, and its workers die with it."""
    # A wrapper in between may be a container, whose process numbers mean something else to the client.
    if os.getppid() != client:
        os._exit(1)
    orders, children, installed = socket.socket(fileno=os.dup(0)), _Children(), _installed()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        children.reap_until_readable(orders)
        order, descriptors, *_ = socket.recv_fds(orders, _ORDER_BYTES, 4)
        if not order:
            os._exit(0)
        *streams, report = descriptors
        if _installed() != installed:
            _tell(report, "stale")
        else:
            with contextlib.suppress(Exception):
                _import(order.decode().split())
                if _is_safe_to_fork():
                    pid = os.fork()
                    if not pid:
                        break
                    children.reports[pid] = descriptors.pop()
                    children.reap()
        for descriptor in descriptors:
            os.close(descriptor)
    orders.close()
    _become_worker(streams, report, children)
