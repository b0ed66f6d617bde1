"""One open file, with the user's choices about it, its findings and its jobs."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QApplication

from ckptscope.base.errors import Cancelled, CkptscopeError, Disconnected
from ckptscope.findings.model import CheckOptions, Report
from ckptscope.loading.results import LoadOptions
from ckptscope.service import requests
from ckptscope.storage import sources
from ckptscope_gui.caller import Caller
from ckptscope_gui.connection import Connection
from ckptscope_gui.edits import Edits
from ckptscope_gui.plotting import PLOT_SLOTS


class Document(Caller):
    """Lasts from opening to `close`. A reload keeps it, and replaces `file` with its handle.

    `checks` is what the user asked to check, and `checked` what `report` really checked.
    `report` is None while the check runs. `disk` says whether the file is still the one that was read.
    `edits` are the renamed and dropped keys that the next export will have.
    """

    reloaded = Signal()
    report_changed = Signal()
    options_changed = Signal()
    disk_changed = Signal()
    went_behind = Signal()
    target_changed = Signal()
    closed = Signal()

    def __init__(self, connection: Connection, location: str, file: requests.Opened) -> None:
        super().__init__(connection.service, connection.runner, connection)
        self.connection, self.location, self.file = connection, location, file
        self.is_closed = False
        self.disk: requests.DiskState = "unchanged"
        self.options = replace(connection.habits.options, trust=False, select=None, model=None, dtype=None)
        self.checks = self.checked = CheckOptions(on=connection.habits.check_on)
        self.report: Report | None = None
        self.target = connection.habits.target
        self.edits = Edits(self)
        self.edits.made.connect(self._try_edits)
        connection.host_changed.connect(self.close)
        connection.python_changed.connect(self.check)
        connection.closing.connect(self._stop_jobs)
        self.check()

    @property
    def name(self) -> str:
        return self.file.summary.name

    @property
    def path(self) -> str:
        return self.file.summary.location

    def mark(self) -> tuple[str, str]:
        """The name of its tab's icon while it is idle, and the same in words."""
        if self.disk != "unchanged":
            return "warning", f"{self.disk.title()} on disk"
        return ("edited", "Has unsaved edits") if self.edits.are_unsaved else ("file", "")

    def _try_edits(self) -> None:
        """An edit shows at once, and is taken back if the service finds that it cannot be saved."""
        tried = self.edits.for_request()

        def refused(error: CkptscopeError) -> None:
            if not isinstance(error, (Cancelled, Disconnected)):
                self.edits.withdraw(tried)
            self.jobs.report(error)

        self.ask("edits", requests.TryRowEdits(self.file.handle, tried), lambda _: None, on_error=refused)

    def may_lose_edits(self, verb: str) -> bool:
        """Whether to go on with what `verb` names. If edits are unsaved, the user is asked."""
        if not self.edits.are_unsaved:
            return True
        from ckptscope_gui.dialogs.base import confirm

        question = f"{self.file.summary.name} has unsaved edits ({self.edits.summary}). {verb} and lose them?"
        return confirm(QApplication.activeWindow(), "Lose the Edits?", question, verb)

    def ask_to_reload(self) -> None:
        if self.may_lose_edits("Reload") and not self.is_closed:
            self.reload()

    def ask_to_close(self) -> None:
        if self.may_lose_edits("Close"):
            self.close()

    def reload(self, then: Callable[[], object] | None = None, location: str = "") -> None:
        """Reads the file again, or in its place the one at `location`. If that fails, the document stays as it was."""

        def opened(file: requests.Opened) -> None:
            self.jobs.abandon_all(but=PLOT_SLOTS)
            self.connection.release(self.service, self.file)
            self.file, self.location = file, location or self.location
            self.edits.clear()
            # Trust was given to what the file held before.
            self.options = replace(self.options, trust=False)
            self._set_disk("unchanged")
            self.reloaded.emit()
            self.options_changed.emit()
            self.check(CheckOptions(on=self.checks.on))
            if then:
                then()

        self.connection.open_file(self, location or self.location, opened, is_recent=not location)

    def is_at(self, location: str) -> bool:
        """Whether `location` names this file, perhaps in another spelling or through a link."""
        if location == self.location:
            return True
        if sources.is_url(location) or sources.is_url(self.location):
            return False
        if self.connection.host:
            return location == self.file.summary.location
        return os.path.realpath(sources.normalise(location)) == os.path.realpath(self.file.summary.location)

    def look_at_disk(self) -> None:
        """Brings `disk` up to date. A failure is passed over: the user did not ask, and an old server cannot tell."""
        if not self.jobs.is_running("disk"):
            self.ask("disk", requests.LookAtDisk(self.file.handle), self._set_disk, on_error=lambda _: None)

    def reload_if_changed(self) -> None:
        """Reloads unless the file is known to be the same, which a URL never is."""

        def told(state: requests.DiskState) -> None:
            self._set_disk(state)
            if state != "unchanged" or sources.is_url(self.location):
                self.ask_to_reload()

        self.ask("disk", requests.LookAtDisk(self.file.handle), told, on_error=lambda _: self.ask_to_reload())

    def _set_disk(self, state: requests.DiskState) -> None:
        if state != self.disk:
            self.disk = state
            self.disk_changed.emit()

    def close(self) -> None:
        """Ends its jobs and releases the file. A save goes on: it is the connection's job."""
        if self.is_closed:
            return
        self.is_closed = True
        self.jobs.close()
        self.connection.release(self.service, self.file)
        self.closed.emit()
        self.deleteLater()

    def _stop_jobs(self) -> None:
        self.jobs.close()

    def set_target(self, typed: str) -> None:
        """Follows the Target box, whose text may not be a device yet."""
        self.target = typed
        self.target_changed.emit()

    def options_for(self, device: str) -> LoadOptions:
        """The options for a load to `device`, with the sizes that the user gave for just those GPUs."""
        sizes = self.connection.habits.gpu_sizes.get(device, ())
        return replace(self.options, device=device, gpu_sizes=sizes, python=self.connection.python)

    def set_options(self, options: LoadOptions) -> None:
        from ckptscope.model.model_spec import is_auto

        changes_keys = (options.model, options.select) != (self.options.model, self.options.select)
        # Trust decides whether a config's own code builds the model.
        changes_keys = changes_keys or (is_auto(options.model) and options.trust != self.options.trust)
        self.options = self.connection.habits.options = options
        self.options_changed.emit()
        if changes_keys:
            self.check(replace(self.checks, against=None) if options.model else None)

    def check(self, checks: CheckOptions | None = None) -> None:
        """Asks for findings again, with these `checks` or else the last."""
        if self.is_closed:
            return
        self.checks = checks or self.checks
        self._set_report(None)
        model = None if self.checks.against else self.options.model
        select, python, trust = self.options.select, self.connection.python, self.options.trust
        self.checked = replace(self.checks, model=model, select=select, python=python, trust=trust)
        request = requests.Check(self.file.handle, self.checked)
        self.ask("check", request, self._set_report, label="Checking", on_error=self._check_failed)

    def _check_failed(self, error: CkptscopeError) -> None:
        """Falls back to the plain check, so that a bad model or a Cancel does not cost the verdict."""
        self.jobs.report(error)
        if isinstance(error, Disconnected):
            return
        was_about_keys = bool(self.checked.model or self.checked.against or self.checked.select is not None)
        verify = self.checks.verify and was_about_keys and not isinstance(error, Cancelled)
        self.checks = self.checked = CheckOptions(on=self.checks.on, verify=verify)
        request = requests.Check(self.file.handle, replace(self.checks, python=self.connection.python))
        if verify:
            self.ask("check", request, self._set_report, label="Checking", on_error=self._check_failed)
        else:
            self.ask("check", request, self._set_report)

    def _set_report(self, report: Report | None) -> None:
        self.report = report
        self.report_changed.emit()
