"""Follows each thread through the user's own lines. Library code has no line events, and so runs at speed."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from time import perf_counter_ns
from types import FrameType
from typing import TYPE_CHECKING, Protocol

from ckptscope.worker.channel import Channel
from ckptscope.worker.trace_messages import Statement
from ckptscope.worker.tracing.meter import Account, Meter
from ckptscope.worker.tracing.own_code import OwnFiles, Statements

if TYPE_CHECKING:
    from _typeshed import TraceFunction

# Hears what a function returned, which is None if it raised.
OnReturn = Callable[[object], None]
_IMPORT = "_find_and_load"
_RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Observer(Protocol):
    """Whatever watches torch, once the script has imported it. `names` are the functions that it asks about."""

    names: frozenset[str]

    def enter_thread(self) -> None: ...
    def leave_thread(self) -> None: ...
    def called(self, frame: FrameType) -> OnReturn | None: ...
    def own_function_ends(self, frame: FrameType, began: int, result: object, *, is_outermost: bool) -> None: ...


class _Thread(threading.local):
    """The accounts of a thread's open frames and imports, innermost last."""

    def __init__(self) -> None:
        self.accounts: list[Account] = []
        self.beginnings: list[int] = []
        self.is_importing = False
        self.was_importing: list[bool] = []
        self.is_observed = False


class Follower:
    """`moment` counts the lines begun and the functions left, so that what happens within one can be told."""

    def __init__(self, script: str, meter: Meter, channel: Channel, on_import: Callable[[], None]) -> None:
        self._meter, self._channel, self._on_import = meter, channel, on_import
        self._own_files = OwnFiles(script)
        self._is_own: dict[str, bool] = {}
        self._by_line: dict[str, dict[int, Account]] = {}
        self._sources: dict[str, Statements] = {}
        self._imports: dict[int, Account] = {}
        self._count = 0
        self._thread = _Thread()
        self._main = self._thread.accounts
        self._names = {_IMPORT}
        self._observer: Observer | None = None
        self._on_call = self._call_tracer()
        self._on_own_event: TraceFunction = self._own_event
        self.moment = 0
        self.is_on = False

    def _follow_new_threads(self) -> None:
        run_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

        def run_followed(thread: threading.Thread) -> None:
            if self.is_on:
                self._observe_thread()
                sys.settrace(self._on_call)
            try:
                run_thread(thread)
            finally:
                self._release_thread()

        # `threading.settrace` says nothing of a thread's end, before which torch's mode must be left.
        threading.Thread._bootstrap_inner = run_followed  # type: ignore[attr-defined]

    def _rest_during_imports(self) -> None:
        """Even with no line events, tracing would slow the import of a library by a third."""
        machinery = vars(importlib)["_bootstrap"]
        load = machinery._load_unlocked

        def load_untraced(spec: ModuleSpec) -> object:
            if sys.gettrace() is not self._on_call or self._own_files.has(spec.origin or "", spec.name):
                return load(spec)
            sys.settrace(None)
            try:
                return load(spec)
            finally:
                sys.settrace(sys.gettrace() or self._on_call)

        # As one of importlib's own frames, it stays out of tracebacks and of the places that warnings name.
        load_untraced.__code__ = load_untraced.__code__.replace(co_filename=load.__code__.co_filename)
        machinery._load_unlocked = load_untraced

    def start(self) -> None:
        self._follow_new_threads()
        self._rest_during_imports()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.stop)
        self.is_on = True
        self._observe_thread()
        sys.settrace(self._on_call)

    def stop(self) -> None:
        self.is_on = False
        sys.settrace(None)

    @property
    def was_displaced(self) -> bool:
        """Whether something else, such as a debugger, has taken over this thread's tracing."""
        return sys.gettrace() is not self._on_call

    def add(self, observer: Observer) -> None:
        self._observer = observer
        self._names.update(observer.names)
        if self.is_on:
            self._observe_thread()

    def _observe_thread(self) -> None:
        if self._observer and not self._thread.is_observed:
            self._thread.is_observed = True
            self._observer.enter_thread()

    def _release_thread(self) -> None:
        sys.settrace(None)
        if self._observer and self._thread.is_observed:
            self._observer.leave_thread()

    def is_own(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        if file not in self._is_own:
            self._is_own[file] = self._own_files.has(file, str(frame.f_globals.get("__name__")))
        return self._is_own[file]

    def account_at(self, file: str, line: int, function: str) -> Account:
        """The account of the statement that has this line. The parent is told of a new one."""
        start = perf_counter_ns()
        with self._meter.lock:
            by_line = self._by_line.setdefault(file, {})
            if file not in self._sources:
                self._sources[file] = Statements(file)
            source = self._sources[file].at(line)
            if source.line not in by_line:
                self._count += 1
                by_line[source.line] = Account(self._count, is_import=source.is_import)
                name = "" if function.startswith("<") else function
                self._channel.send(Statement(self._count, file, source.line, source.code, name))
            by_line[line] = by_line[source.line]
            self._meter.discount(start)
            return by_line[line]

    def claim(self) -> int:
        """Opens the account of this thread's own statement, if it has one, and gives the open one's number.

        A library's threads work for the statement that is waiting for them.
        """
        accounts = self._thread.accounts
        if accounts and accounts[-1] is not self._meter.account:
            self._meter.switch(accounts[-1])
        return self._meter.account.statement

    def _call_tracer(self) -> TraceFunction:
        is_own, names = self._is_own, self._names

        def on_call(frame: FrameType, _event: str, _argument: object) -> TraceFunction | None:
            """Runs for each call of any Python function, so it first rules out nearly all of them."""
            code = frame.f_code
            if is_own.get(code.co_filename) is False and code.co_name not in names:
                return None
            return self._called(frame)

        return on_call

    def _called(self, frame: FrameType) -> TraceFunction | None:
        if not self.is_on:
            return None
        name = frame.f_code.co_name
        if self.is_own(frame):
            return self._enter_own(frame)
        if name == _IMPORT:
            on_return = self._enter_import(frame)
        elif self._observer and name in self._names and not self._thread.is_importing:
            on_return = self._observer.called(frame)
        else:
            return None
        if on_return is None:
            return None
        frame.f_trace_lines = False

        def until_return(_frame: FrameType, event: str, result: object) -> None:
            if event == "return" and self.is_on:
                on_return(result)

        return until_return

    def _enter_own(self, frame: FrameType) -> TraceFunction:
        thread, code = self._thread, frame.f_code
        thread.was_importing.append(thread.is_importing)
        if thread.is_importing:
            thread.is_importing = False
            self._on_import()
        self._observe_thread()
        if self._observer and code.co_name == "forward":
            self._observer.called(frame)
        thread.accounts.append(thread.accounts[-1] if thread.accounts else self._meter.account)
        thread.beginnings.append(self.moment)
        if code.co_flags & _RESUMES:
            # It may go on in the middle of a line, for which there is no event.
            self._own_event(frame, "line", None)
        return self._on_own_event

    def _own_event(self, frame: FrameType, event: str, argument: object) -> None:
        if not self.is_on:
            return
        if event == "line":
            self.moment += 1
            try:
                account = self._by_line[frame.f_code.co_filename][frame.f_lineno]
            except KeyError:
                account = self.account_at(frame.f_code.co_filename, frame.f_lineno or 1, frame.f_code.co_name)
            self._thread.accounts[-1] = account
            if account is not self._meter.account:
                self._meter.switch(account)
        elif event == "return":
            thread = self._thread
            began = thread.beginnings.pop()
            if self._observer:
                self._observer.own_function_ends(frame, began, argument, is_outermost=len(thread.beginnings) == 1)
            self.moment += 1
            self._leave()

    def _leave(self) -> None:
        thread = self._thread
        thread.accounts.pop()
        # A thread that has left the user's code hands the clock back to the main one.
        account = (thread.accounts[-1:] or self._main[-1:] or [self._meter.outside])[0]
        thread.is_importing = thread.was_importing.pop()
        if account is not self._meter.account:
            self._meter.switch(account)

    def _enter_import(self, frame: FrameType) -> OnReturn | None:
        """An import is kept apart wherever it happens, since libraries import much on first use."""
        thread = self._thread
        if thread.is_importing or frame.f_locals.get("name") in sys.modules:
            return None
        statement = self.claim()
        account = self._meter.account
        if not account.is_import:
            account = Account(statement, is_import=True)
        thread.accounts.append(self._imports.setdefault(statement, account))
        thread.was_importing.append(False)
        thread.is_importing = True
        self._meter.switch(thread.accounts[-1])
        return self._leave_import

    def _leave_import(self, _module: object) -> None:
        self._on_import()
        self._leave()
