"""One open run, which is read again whenever its folder changes."""

from __future__ import annotations

from PySide6.QtCore import QTimer, Signal

from ckptscope.base.errors import Cancelled, CkptscopeError
from ckptscope.base.text import counted, format_bytes
from ckptscope.runs.results import History, RunCheckpoint
from ckptscope.service import run_requests
from ckptscope.storage import sources
from ckptscope_gui.caller import Caller
from ckptscope_gui.connection import Connection

_INTERVAL_MS = 2000


class FollowedRun(Caller):
    """Lasts until `close`. `history` is what is known so far.

    A Cancel or a failure stops the following until `resume`, and `stopped` then says why.
    """

    changed = Signal()
    closed = Signal()

    def __init__(self, connection: Connection, found: run_requests.RunState) -> None:
        super().__init__(connection.service, connection.runner, connection)
        self.connection, self.path, self.name = connection, found.folder, sources.base_name(found.folder)
        self.history = History(found.folder, ())
        self.stopped = ""
        self.is_closed = False
        self._digest = ""
        self._timer = QTimer(self, interval=_INTERVAL_MS)
        self._timer.timeout.connect(self.look)
        self._timer.start()
        connection.host_changed.connect(self.close)
        connection.closing.connect(self._stop_jobs)
        self._read(found)

    @property
    def is_reading(self) -> bool:
        return self.jobs.is_running("read")

    @property
    def summary(self) -> str:
        checkpoints = self.history.checkpoints
        parts = [counted(len(checkpoints), "checkpoint"), format_bytes(sum(each.size for each in checkpoints))]
        return " · ".join([*parts, "not following the folder" if self.stopped else "following the folder"])

    def mark(self) -> tuple[str, str]:
        return ("warning", self.stopped) if self.stopped else ("run", "A training run")

    def checkpoint(self, name: str | None) -> RunCheckpoint | None:
        return next((each for each in self.history.checkpoints if each.name == name), None)

    def look(self) -> None:
        """Reads what is new, if anything is."""
        if not (self.stopped or self.is_reading or self.jobs.is_running("look")):
            self.ask("look", run_requests.LookAtRun(self.path), self._read_if_changed, on_error=self._lost_sight)

    def resume(self) -> None:
        self.stopped = self._digest = ""
        self.ask("look", run_requests.LookAtRun(self.path), self._read, on_error=self._stop)
        self.changed.emit()

    def _read_if_changed(self, state: run_requests.RunState) -> None:
        if state.digest != self._digest:
            self._read(state)

    def _lost_sight(self, error: CkptscopeError) -> None:
        if error.code == "not-a-run":
            self._stop(error)

    def _read(self, state: run_requests.RunState) -> None:
        # The digest is from before the reading, so that a change meanwhile leads to another.
        self._digest = state.digest
        request = run_requests.ReadRun(self.path)
        self.ask("read", request, self._take, label="Reading the run", on_event=self._hear, on_error=self._stop)

    def _hear(self, event: object) -> None:
        # A second reading starts with a part of the list again, which would empty the grid for a moment.
        if isinstance(event, History) and (event.layers or not self.history.layers):
            self._take(event)

    def _take(self, history: History) -> None:
        self.history = history
        self.changed.emit()

    def _stop(self, error: CkptscopeError) -> None:
        self.stopped = "Reading was cancelled." if isinstance(error, Cancelled) else str(error)
        self.changed.emit()

    def _stop_jobs(self) -> None:
        self._timer.stop()
        self.jobs.close()

    def ask_to_close(self) -> None:
        """A run has no edits to lose."""
        self.close()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._stop_jobs()
            self.closed.emit()
            self.deleteLater()
