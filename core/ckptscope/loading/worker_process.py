"""Starts a worker, talks to it, and makes sure that it ends."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import subprocess
import threading
from collections.abc import Sequence
from typing import IO, NamedTuple, overload

from ckptscope.base import codec, system
from ckptscope.base.errors import CkptscopeError, Failure, out_of, raise_if_exhausted, reason
from ckptscope.base.jobs import Job
from ckptscope.base.parsing import json_object
from ckptscope.loading.forked import ENTRY, Needs, fork_worker
from ckptscope.loading.interpreters import environment_for, interpreter
from ckptscope.model.contents.saved_state import SavedState
from ckptscope.model.model_spec import ModelSpec
from ckptscope.storage.sources.descriptors import temporary_file
from ckptscope.worker import messages
from ckptscope.worker.messages import BuiltModel, DeviceList, InspectModel, ListDevices, Reply, Request

# How long to wait for a message before looking whether the job was cancelled.
WAIT_SECONDS = 0.05
# Windows has no signals. A process that crashes exits with the status of its exception.
_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000006: "a mapped file that could not be read",
    0xC0000017: "out of memory",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC000012D: "out of memory and page file",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
}


class Ended:
    """Stands for a message once the worker has gone."""


class Ending(NamedTuple):
    """How a worker went without an answer: whether a signal killed it, and what to tell the user.

    `cause` is what killed it, to go inside another sentence.
    """

    sentence: str
    killed: bool
    status: int = 0
    cause: str = ""


def _reply_in(line: bytes) -> Reply | None:
    """None for a line that is not a whole message."""
    if not line.startswith(messages.LINE_START) or not line.endswith(b"\n"):
        return None
    data = json_object(line)
    if data is None or "fields" not in data:
        return None
    try:
        return codec.untagged(messages.REPLIES, data)
    except (TypeError, ValueError) as error:
        # Passing over it could leave the worker waiting for an answer.
        return Failure.of(error)


def _needs_of(request: Request) -> Needs | None:
    """None for a user's script, whose imports are part of what it costs."""
    if isinstance(request, ListDevices):
        return Needs()
    if isinstance(request, InspectModel):
        return Needs(compiler=True, transformers=bool(request.spec.pretrained))
    if isinstance(request, messages.Measure):
        return Needs(compiler=bool(request.model or request.pretrained), transformers=bool(request.pretrained))
    return None


def _start_fresh(python: str, log: IO[bytes]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            [python, ENTRY],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment_for(python),
            start_new_session=system.POSIX,
            creationflags=system.NO_CONSOLE,
        )
    except BlockingIOError:
        raise out_of("out-of-threads") from None
    except OSError as error:
        raise_if_exhausted(error)
        raise CkptscopeError(f"Cannot start {python} ({reason(error)}); choose another interpreter.") from None


class Worker:
    """A process at work on one request.

    Use it in a `with` block, on one thread: on Linux a fresh one dies with the thread that started it.
    What it prints goes to `log`, if one is given, which is closed with it.
    """

    def __init__(
        self, python: str | None, request: Request, log: IO[bytes] | None = None, job: Job | None = None
    ) -> None:
        self.python = interpreter(python)
        self._log = log or temporary_file()
        try:
            needs = _needs_of(request)
            forked = fork_worker(self.python, needs, self._log, job or Job()) if needs else None
            self._process = forked or _start_fresh(self.python, self._log)
        except BaseException:
            self._log.close()
            raise
        self._inbox: queue.SimpleQueue[Reply | Ended] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        try:
            self._listener.start()
        except RuntimeError:
            assert self._process.stdout
            self._process.stdout.close()
            self._end()
            raise
        self.send(request)

    def _listen(self) -> None:
        assert self._process.stdout
        try:
            with self._process.stdout as lines:
                for line in lines:
                    if reply := _reply_in(line):
                        self._inbox.put(reply)
        except MemoryError:
            self._inbox.put(Failure.of(out_of("out-of-memory")))
        finally:
            self._inbox.put(Ended())

    def send(self, message: Request) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(messages.to_line(message))
            self._process.stdin.flush()

    def receive(self, timeout: float) -> Reply | Ended | None:
        """The next message, or None if none came in time."""
        try:
            return self._inbox.get(timeout=timeout)
        except queue.Empty:
            if self._process.returncode is None and self._process.poll() is not None:
                # A process that the worker started may be holding its pipe open.
                system.kill_tree(self._process.pid)
            return None

    def ending(self) -> Ending:
        """Waits for the worker's exit, and explains it."""
        status = self._process.wait()
        if status == -getattr(signal, "SIGKILL", 9):
            sentence = "The worker was killed, most likely for using too much host memory; try a leaner strategy."
            return Ending(sentence, killed=True, status=status, cause="SIGKILL, most often for lack of host memory")
        if status < 0:
            sentence = f"The worker was ended by a signal ({signal.strsignal(-status)}); try another strategy or torch."
            return Ending(sentence, killed=True, status=status, cause=f"a signal ({signal.strsignal(-status)})")
        if crash := _WINDOWS_CRASHES.get(status):
            sentence = f"The worker crashed ({crash}); try a leaner strategy, or another torch."
            return Ending(sentence, killed=True, status=status, cause=crash)
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        sentence = f"{self.python} stopped with status {status} ({said or 'no message'}); check that interpreter."
        return Ending(sentence, killed=False, status=status)

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        self._listener.join(2)

    def _end(self) -> None:
        if self._process.returncode is None:
            system.kill_tree(self._process.pid)
        self._process.wait()
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        self._log.close()


@overload
def ask_worker(python: str | None, request: ListDevices, job: Job) -> DeviceList: ...
@overload
def ask_worker(python: str | None, request: InspectModel, job: Job) -> BuiltModel: ...
def ask_worker(python: str | None, request: ListDevices | InspectModel, job: Job) -> Reply:
    """Runs a request that has one answer. The worker's error is raised here, with its code."""
    with Worker(python, request, job=job) as worker:
        while (message := worker.receive(WAIT_SECONDS)) is None:
            job.check()
        if isinstance(message, Failure):
            raise message.error()
        if isinstance(message, Ended):
            raise CkptscopeError(worker.ending().sentence)
        return message


def inspect_model(spec: ModelSpec, states: Sequence[SavedState], python: str | None, job: Job) -> BuiltModel:
    """What a worker saw when it built the user's model on meta, and loaded the best fitting of `states` into it."""
    job.begin("Building the model")
    return ask_worker(python, InspectModel(spec, tuple(states)), job)
