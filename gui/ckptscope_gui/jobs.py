"""Runs service calls off the GUI thread, and brings their events and results back to it."""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from PySide6.QtCore import QObject, Qt, QTimer, Signal

from ckptscope.errors import Cancelled, CkptscopeError, unexpected
from ckptscope.jobs import Job, Progress

R = TypeVar("R")


@dataclass
class _Running:
    job: Job
    progress: Progress | None


class Jobs(QObject):
    """Call from the GUI thread. Each job has a slot; a new job there cancels the old one and drops its result."""

    failed = Signal(object)
    progressed = Signal(object)
    _arrived = Signal(object)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._slots: dict[str, _Running] = {}
        self._threads: list[threading.Thread] = []
        self._arrived.connect(self._deliver, Qt.ConnectionType.QueuedConnection)
        # Collecting on a job's thread would destroy Qt objects there. The timer also lets Python see signals.
        gc.disable()
        self._collector = QTimer(self, interval=500)
        self._collector.timeout.connect(_collect_garbage)
        self._collector.start()

    def start(
        self,
        slot: str,
        work: Callable[[Job], R],
        on_result: Callable[[R], object],
        *,
        label: str = "",
        on_error: Callable[[CkptscopeError], object] | None = None,
        on_event: Callable[[Any], object] | None = None,
    ) -> None:
        """A job with a `label` shows in the status bar. `on_error` also hears of cancelling."""
        self.abandon(slot)

        def post(handler: Callable[[Any], object], value: object, last: bool = False) -> None:
            self._arrived.emit((slot, running, functools.partial(handler, value), last))

        def hear(event: object) -> None:
            if isinstance(event, Progress) and running.progress and not running.job.token.cancelled:
                running.progress = event
            elif on_event and not isinstance(event, Progress):
                on_event(event)

        def run() -> None:
            try:
                post(on_result, work(running.job), last=True)
            except Exception as error:
                post(on_error or self.report, _as_ours(error), last=True)

        running = self._slots[slot] = _Running(Job(functools.partial(post, hear)), Progress(label) if label else None)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), threading.Thread(target=run, daemon=True)]
        self._threads[-1].start()
        self._announce()

    def report(self, error: CkptscopeError) -> None:
        if not isinstance(error, Cancelled):
            self.failed.emit(error)

    def _deliver(self, delivery: tuple[str, _Running, Callable[[], object], bool]) -> None:
        slot, running, handle, last = delivery
        if self._slots.get(slot) is running:
            if last:
                del self._slots[slot]
                self._announce()  # Now too, since the handler may run a modal dialog.
            try:
                handle()
            finally:
                self._announce()

    def _announce(self) -> None:
        self.progressed.emit(next((r.progress for r in reversed(self._slots.values()) if r.progress), None))

    def is_running(self, slot: str | None = None) -> bool:
        return slot in self._slots if slot else bool(self._slots)

    def cancel_shown(self) -> None:
        """Stops the job that the status bar shows. Its partial result still arrives."""
        shown = (r for r in reversed(self._slots.values()) if r.progress and not r.job.token.cancelled)
        if running := next(shown, None):
            running.job.token.cancel()
            running.progress = Progress("Cancelling")
            self._announce()

    def abandon(self, slot: str) -> None:
        if running := self._slots.pop(slot, None):
            running.job.token.cancel()
            self._announce()

    def abandon_all(self, but: tuple[str, ...] = ()) -> None:
        for slot in self._slots.keys() - but:
            self.abandon(slot)

    def wait(self) -> None:
        self._collector.stop()
        for thread in self._threads:
            thread.join(5)


def _collect_garbage() -> None:
    young, middle, old = gc.get_count()
    if young > 2000:
        gc.collect(2 if old > 20 else 1 if middle > 10 else 0)


def _as_ours(error: Exception) -> CkptscopeError:
    if isinstance(error, CkptscopeError):
        return error
    import traceback

    wrapped = CkptscopeError(unexpected(error))
    wrapped.details = "".join(traceback.format_exception(error))
    return wrapped
