"""Runs a script as `python SCRIPT.py` would, and reports how it ended."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import importlib.machinery
import io
import linecache
import os
import sys
import threading
import traceback
import types
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from ckptscope.base import system
from ckptscope.base.errors import exhausted
from ckptscope.worker.channel import Channel
from ckptscope.worker.failures import failure_of
from ckptscope.worker.trace_messages import ScriptEnded, TorchImported, TraceScript
from ckptscope.worker.tracing.follower import Follower
from ckptscope.worker.tracing.meter import Meter
from ckptscope.worker.tracing.slate import Slate

if TYPE_CHECKING:
    from ckptscope.worker.tracing.torch_watch import TorchWatch

_DISPLACED = "Tracing was switched off on the way, as by a debugger, so later costs are all on one line."


def _become_main(request: TraceScript, file: str) -> dict[str, object]:
    """Gives the process the script's arguments, import path and `__main__`. Returns the script's globals."""
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, **request.variables)
    folder = os.getcwd()
    if request.text is None or os.path.isabs(file):
        loader = importlib.machinery.SourceFileLoader("__main__", file)
        vars(main).update(__file__=file, __cached__=None, __loader__=loader)
        folder = os.path.dirname(os.path.realpath(file))
    if request.text is not None:
        linecache.cache[file] = (len(request.text), None, request.text.splitlines(keepends=True), file)
    sys.modules["__main__"] = main
    sys.argv[:] = [request.file, *request.arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
    return vars(main)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            if stream:
                stream.flush()
    system.flush_c_streams()


def _exit_code(stop: SystemExit) -> int:
    if stop.code is None or isinstance(stop.code, int):
        return int(stop.code or 0)
    print(stop.code, file=sys.stderr)
    return 1


def _is_out_of_memory(error: BaseException) -> bool:
    shortage = exhausted(error)
    on_device = getattr(sys.modules.get("torch"), "OutOfMemoryError", ())
    return isinstance(error, on_device) or (shortage is not None and shortage.code == "out-of-memory")


class _ScriptRun:
    def __init__(self, request: TraceScript, channel: Channel) -> None:
        self._request, self._channel = request, channel
        self._file = os.path.abspath(request.file) if request.text is None else request.file
        self._pid = os.getpid()
        self._meter = Meter(channel, Slate(request.slate))
        self._follower = Follower(self._file, self._meter, channel, self._look_for_torch)
        self._watch: TorchWatch | None = None
        self._has_seen_torch = False
        self._gaps: list[str] = []

    def _look_for_torch(self) -> None:
        """The script imports torch itself, so whatever it first puts in the environment has its effect."""
        torch = sys.modules.get("torch")
        if self._has_seen_torch or torch is None or getattr(torch.__spec__, "_initializing", False):
            return
        self._has_seen_torch = True
        try:
            from ckptscope.worker.tracing.torch_watch import TorchWatch

            on_forward = None if self._request.to_end else self._stop_at_forward
            self._watch = TorchWatch(self._follower, self._meter, self._channel, on_forward)
        except Exception as error:
            self._gaps.append(f"This torch cannot be watched ({error}), so there are only times and host memory.")
            return
        self._follower.add(self._watch)
        self._channel.send(TorchImported(str(torch.__version__)))

    def _finish(self, ended: ScriptEnded) -> None:
        with self._meter.lock:
            if self._follower.was_displaced:
                self._gaps.append(_DISPLACED)
            self._follower.stop()
            self._meter.finish()
            if self._watch:
                is_out_of_memory = ended.failure is not None and ended.failure.code == "out-of-memory"
                self._gaps += self._watch.finish(is_cut_short=bool(ended.exit_code), is_out_of_memory=is_out_of_memory)
            _flush_output()
            self._channel.send(replace(ended, gaps=tuple(self._gaps)))

    def _stop_at_forward(self) -> NoReturn:
        """Exits on the spot. An exception would run the script's handlers, which may save over a checkpoint."""
        self._finish(ScriptEnded(at_forward=True, statement=self._follower.claim() or None))
        os._exit(0)

    def _statement_of(self, error: BaseException) -> int | None:
        """The innermost statement of the user's that `error` came through."""
        places = [
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if self._follower.is_own(frame)
        ]
        if not places and isinstance(error, SyntaxError):
            places = [(self._file, error.lineno or 1, "")]
        return self._follower.account_at(*places[-1]).statement if places else None

    def _ending_by(self, error: BaseException) -> ScriptEnded:
        statement = self._statement_of(error)
        if isinstance(error, SystemExit):
            return ScriptEnded(statement=statement, exit_code=_exit_code(error))
        # The script's traceback starts in the script.
        while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
            error.__traceback__ = error.__traceback__.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        failure = failure_of(error)
        if _is_out_of_memory(error):
            failure = failure._replace(code="out-of-memory")
        return ScriptEnded(statement=statement, exit_code=1, failure=failure)

    def _compiled(self) -> types.CodeType:
        if self._request.text is not None:
            return compile(self._request.text, self._file, "exec", dont_inherit=True)
        with open(self._file, "rb") as file:
            return compile(file.read(), self._file, "exec", dont_inherit=True)

    def _begin(self, names: dict[str, object]) -> None:
        device = self._request.variables.get("device", "cpu")
        if self._request.variables:
            names["torch"] = importlib.import_module("torch")
            self._look_for_torch()
        start = functools.partial(self._watch.start_device, device) if self._watch and device != "cpu" else None
        self._meter.begin(start)

    def run(self) -> int:
        names = _become_main(self._request, self._file)
        self._begin(names)
        self._follower.start()
        try:
            exec(self._compiled(), names)
        except BaseException as error:
            # Judged in here, while the traceback still holds what the script's functions held.
            return self._end(error)
        return self._end(None)

    def _end(self, error: BaseException | None) -> int:
        if os.getpid() != self._pid:
            # A fork of the script, which must not speak for it.
            if isinstance(error, SystemExit):
                return _exit_code(error)
            if error is None:
                return 0
            traceback.print_exception(error)
            return 1
        ended = ScriptEnded(exit_code=0) if error is None else self._ending_by(error)
        if not ended.exit_code:
            # Python waits for the script's threads, and so their lines are traced too.
            threading._shutdown()  # type: ignore[attr-defined]
        self._finish(ended)
        return ended.exit_code or 0


def run_script(request: TraceScript, channel: Channel) -> int:
    """Returns the script's exit code. Python must then exit as usual, to close its files and run its `atexit`."""
    return _ScriptRun(request, channel).run()
