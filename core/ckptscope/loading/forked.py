"""Starts workers by forking a parent that has imported torch, which saves seconds on each.

It is done only inside `forking()`, and only on Linux. Wherever it fails, the caller starts a fresh process.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import ckptscope
from ckptscope.base import system
from ckptscope.base.jobs import Job
from ckptscope.loading.interpreters import environment_for
from ckptscope.model.pretrained import OFFLINE

ENTRY = os.path.join(os.path.dirname(ckptscope.__file__), "worker", "start.py")
_WAIT_MILLISECONDS = 50
_ALWAYS = ("torch", *(f"ckptscope.worker.{name}" for name in ("serving", "device_list", "measured_run", "model_check")))


class Needs(NamedTuple):
    """What a worker would import besides torch. A model's initialisers import torch's `compiler` on meta."""

    compiler: bool = False
    transformers: bool = False

    def modules(self) -> list[str]:
        names = list(_ALWAYS)
        if self.compiler:
            names.append("torch._dynamo")
        if self.transformers:
            names += ["transformers.modeling_utils", "transformers.models.auto.modeling_auto"]
        return names


class _Setting(NamedTuple):
    """What a parent was started in. A worker inherits it, so it must still be what a fresh one would get."""

    python: str
    environment: dict[str, str]
    folder: str


class _Parent:
    """A process that forks workers. Once retired, it ends with the last of them."""

    def __init__(self, setting: _Setting) -> None:
        self.setting = setting
        self.declined: set[Needs] = set()
        self._lock = threading.Lock()
        self._holders = 1
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._orders)
            self._process = subprocess.Popen(
                [setting.python, ENTRY, "--fork-for", str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=setting.environment,
                start_new_session=True,
            )
            on_failure.pop_all()

    def order(self, needs: Needs, descriptors: Sequence[int]) -> None:
        socket.send_fds(self._orders, [" ".join(needs.modules()).encode()], descriptors)

    def was_killed(self) -> bool:
        """One that gave up by itself would only do so again."""
        return (self._process.poll() or 0) < 0

    def hold(self) -> None:
        with self._lock:
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
        self._orders.close()
        # It may be in the middle of an import.
        self._process.kill()
        self._process.wait()


class _Parents:
    """At most two, since transformers must be imported offline, which a user's own model need not be."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._scopes = 0
        self._by_offline: dict[bool, _Parent] = {}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with self._lock:
            self._scopes += 1
        try:
            yield
        finally:
            with self._lock:
                self._scopes -= 1
                if not self._scopes:
                    self.retire_all()

    def retire_all(self) -> None:
        with self._lock:
            while self._by_offline:
                self._by_offline.popitem()[1].release()

    def held(self, python: str, needs: Needs) -> _Parent | None:
        """The parent for such a worker, which the caller must release."""
        environment = environment_for(python)
        if needs.transformers:
            environment.update(OFFLINE)
        setting = _Setting(python, environment, os.getcwd())
        with self._lock:
            if not self._scopes:
                return None
            parent = self._by_offline.get(needs.transformers)
            if parent and (parent.setting != setting or parent.was_killed()):
                self._by_offline.pop(needs.transformers).release()
                parent = None
            parent = self._by_offline[needs.transformers] = parent or _Parent(setting)
            if needs in parent.declined:
                return None
            parent.hold()
            return parent


_parents = _Parents()


def forking() -> contextlib.AbstractContextManager[None]:
    """Inside this, on any thread, workers are forked. No process is left when the last such block ends."""
    return _parents.scope()


def forget_imports() -> None:
    """The next worker imports torch anew."""
    _parents.retire_all()


class ForkedProcess:
    """A worker that is not our own child, with as much of `Popen` as a `Worker` uses."""

    def __init__(self, parent: _Parent, needs: Needs, log: IO[bytes]) -> None:
        self.pid = 0
        self.returncode: int | None = None
        self._closer = contextlib.ExitStack()
        self._closer.callback(parent.release)
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_failure:
            on_failure.push(self._closer)
            their_input, self.stdin = _pipe(theirs, on_failure)
            self.stdout, their_output = _pipe(on_failure, theirs)
            self._report, their_report = _pipe(self._closer, theirs, buffering=0)
            parent.order(needs, [end.fileno() for end in (their_input, their_output, log, their_report)])
            on_failure.pop_all()

    def _has_report(self, milliseconds: int) -> bool:
        poller = select.poll()
        poller.register(self._report, select.POLLIN)
        return bool(poller.poll(milliseconds))

    def wait_for_start(self, job: Job) -> bytes:
        """The first word of the parent's report. Unless that gives a `pid`, nothing is left open."""
        try:
            while not self._has_report(_WAIT_MILLISECONDS):
                job.check()
            word, _, number = self._report.readline().strip().partition(b" ")
            if word == b"pid":
                self.pid = int(number)
            return word
        finally:
            if not self.pid:
                with self._closer, self.stdin, self.stdout:
                    pass

    def poll(self) -> int | None:
        return self.wait() if self.returncode is not None or self._has_report(0) else None

    def wait(self) -> int:
        if self.returncode is None:
            with self._closer:
                said = self._report.readline().split()
            # A parent that is killed takes its workers with it.
            self.returncode = int(said[1]) if said else -signal.SIGKILL
        return self.returncode


def _pipe(
    reader_closer: contextlib.ExitStack, writer_closer: contextlib.ExitStack, buffering: int = -1
) -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    reader = reader_closer.enter_context(os.fdopen(reading, "rb", buffering))
    return reader, writer_closer.enter_context(os.fdopen(writing, "wb"))


def fork_worker(python: str, needs: Needs, log: IO[bytes], job: Job) -> ForkedProcess | None:
    """None where a fresh process must be started, which will name the trouble if there is one."""
    if not system.LINUX or os.environ.get("CKPTSCOPE_FORK") == "0":
        return None
    with contextlib.suppress(OSError):
        for _attempt in range(2):
            if (parent := _parents.held(python, needs)) is None:
                break
            process = ForkedProcess(parent, needs, log)
            word = process.wait_for_start(job)
            if process.pid:
                return process
            if word != b"stale":
                parent.declined.add(needs)
                break
            forget_imports()
    return None
