"""The main window: puts the pages together and connects the actions."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import TracebackType

from PySide6.QtCore import QMimeData, Qt, QTimer
from PySide6.QtGui import QAction, QCloseEvent, QDragEnterEvent, QDropEvent, QIcon
from PySide6.QtWidgets import QMainWindow, QStackedWidget

from ckptscope import sources
from ckptscope.errors import CkptscopeError, UsageError
from ckptscope.loading.reports import is_saved_comparison
from ckptscope.saving.repairs import Repairs
from ckptscope.service.requests import Service
from ckptscope.text import printable
from ckptscope_gui.actions import Actions
from ckptscope_gui.banner import Banner
from ckptscope_gui.dialogs.files import choose_existing
from ckptscope_gui.dialogs.load_options import LoadOptionsDialog, ModelDialog
from ckptscope_gui.dialogs.places import ConnectDialog, SettingsDialog, UrlDialog
from ckptscope_gui.dialogs.reports import TextDialog, about
from ckptscope_gui.memory.flow import LoadFlow
from ckptscope_gui.save_flow import SaveFlow
from ckptscope_gui.session import Session
from ckptscope_gui.settings import Settings
from ckptscope_gui.start_page import StartPage
from ckptscope_gui.status_bar import StatusBar
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import column, holder
from ckptscope_gui.workspace import Workspace
from ckptscope_resources import APP_ICON

# Starting torch takes a core for a second or two, so the first tree gets a head start.
_DEVICE_SEARCH_DELAY_MS = 400


def _dropped_location(data: QMimeData) -> str:
    if data.hasUrls() and (urls := data.urls()):
        return urls[0].toLocalFile() if urls[0].isLocalFile() else urls[0].toString()
    return data.text().strip() if sources.is_url(data.text().strip()) else ""


class MainWindow(QMainWindow):
    def __init__(self, service: Service, python: str | None = None) -> None:
        super().__init__()
        self.setAcceptDrops(True)
        self.settings = Settings()
        self.theme = Theme(self.settings.text("theme"), self)
        self.session = session = Session(service, self.settings, python, self)
        self.commands = Actions(self, self.theme)
        self.message = Banner(self.theme, "Message", closable=True)
        self.start_page = StartPage(self.commands, self.open_location)
        self.workspace = Workspace(session, self.commands, self.theme)
        self.pages = QStackedWidget()
        self.pages.addWidget(self.start_page)
        self.pages.addWidget(self.workspace)
        self.setCentralWidget(holder(layout := column(self.pages, self.message, grow=self.pages)))
        layout.setContentsMargins(10, 6, 10, 0)
        self.status = StatusBar(session, self.commands)
        self.setStatusBar(self.status)
        self.setWindowIcon(QIcon(str(APP_ICON)))
        self.resize(1280, 800)
        self.restoreGeometry(self.settings.state("geometry"))

        self._saving = SaveFlow(self, session, self.message)
        self._loading = LoadFlow(
            session, self.workspace.controls, self.workspace.memory, self.message, self._show_memory
        )
        self._unexpected: TextDialog | None = None
        self._connect_actions()
        self.workspace.findings.fix_chosen.connect(self._saving.fix)
        session.jobs.failed.connect(self._show_error)
        session.file_changed.connect(self._show_file)
        session.close_file()
        self._device_search = QTimer(self, singleShot=True)
        self._device_search.timeout.connect(session.find_devices)
        self._device_search.start(_DEVICE_SEARCH_DELAY_MS)

    def _connect_actions(self) -> None:
        do, session, pick = self.commands, self.session, functools.partial(choose_existing, self, self.session)
        handlers: dict[QAction, Callable[[], object]] = {
            do.open: lambda: pick("Open a Checkpoint", self.open_location),
            do.open_folder: lambda: pick("Open a Folder of Shards", self.open_location, ""),
            do.open_url: lambda: UrlDialog(self, self.open_location).open(),
            do.sample: session.open_sample,
            do.reload: session.reload,
            do.connect_host: lambda: ConnectDialog(self, session, do.open.trigger).open(),
            do.disconnect_host: session.disconnect_host,
            do.remap: self._remap,
            do.export: lambda: self._saving.export(Repairs()),
            do.close: session.close_file,
            do.quit: self.close,
            do.settings: lambda: SettingsDialog(self, session).open(),
            do.load: self._loading.load,
            do.compare: self._loading.compare,
            do.predict: self._loading.predict,
            do.use_as_weights: self._use_as_weights,
            do.load_options: lambda: LoadOptionsDialog(self, session).open(),
            do.open_comparison: self._loading.open_saved,
            do.export_comparison: self._loading.save,
            do.fix: self._fix,
            do.verify: lambda: self._check(verify=True),
            do.choose_model: self._choose_model,
            do.against: lambda: pick("Check Keys Against", lambda other: self._check(against=other)),
            do.cpu_only: lambda: session.check(on="cpu" if do.cpu_only.isChecked() else None),
            do.diff: lambda: pick("Compare With", self._diff),
            do.about: lambda: about(self, session).open(),
        }
        handlers |= {action: functools.partial(self._set_theme, mode) for mode, action in do.themes.items()}
        for action, handler in handlers.items():
            action.triggered.connect(lambda _=False, handler=handler: handler())

    def open_location(self, location: str) -> None:
        self.message.hide()
        if location.endswith(".json") and not self.session.host:
            with contextlib.suppress(OSError, ValueError), open(location, "rb") as file:
                if is_saved_comparison(file.read(64)):
                    self._loading.open_saved(location)
                    return
        self.session.open(location)

    def _show_file(self) -> None:
        session, do = self.session, self.commands
        file, recent = session.file, self.settings.recent()
        title = [file.summary.name] if file else []
        self.setWindowTitle(
            printable(" – ".join([*title, *filter(None, [session.host]), "ckptscope"])).replace("[*]", "[*][*]")
        )
        self.pages.setCurrentWidget(self.workspace if file else self.start_page)
        for action in do.needing_a_file:
            action.setEnabled(file is not None)
        do.disconnect_host.setEnabled(bool(session.host))
        do.recent.clear()
        do.recent.setEnabled(bool(recent) and not session.host)
        for location in recent:
            do.recent.addAction(printable(location).replace("&", "&&"), functools.partial(self.open_location, location))
        if file:
            self.workspace.tree.view.setFocus()
        else:
            self.start_page.refresh(recent, session.host)

    def _show_memory(self) -> None:
        self.pages.setCurrentWidget(self.workspace)
        self.workspace.tabs.setCurrentWidget(self.workspace.memory)

    def _show_error(self, error: CkptscopeError) -> None:
        self.message.say("error", str(error), details=f"{error}\n{error.details}".strip())

    def show_unexpected(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """An exception hook. Only the first of a burst is shown, since one in painting would repeat for ever."""
        if self._unexpected is None:
            lead = "ckptscope hit a bug. Your files are unchanged, and you can carry on. Please report these details."
            self._unexpected = TextDialog(
                self, "Unexpected Error", lead, "".join(traceback.format_exception(kind, error, trace))
            )
            self._unexpected.finished.connect(lambda: setattr(self, "_unexpected", None))
            self._unexpected.show()

    def _remap(self) -> None:
        try:
            self._saving.remap(self.workspace.controls.target.device())
        except UsageError as error:
            self._show_error(error)

    def _fix(self) -> None:
        if (report := self.session.report) and report.fix:
            self._saving.fix(report.fix)

    def _use_as_weights(self) -> None:
        if row := self.workspace.tree.current_row():
            self.session.set_options(replace(self.session.options, select=row.key))
            self.message.say("note", f"Loads and key checks now use the weights under {row.key}.")

    def _check(self, **changes: object) -> None:
        self.workspace.tabs.setCurrentWidget(self.workspace.findings)
        self.session.check(**changes)

    def _choose_model(self) -> None:
        self.workspace.tabs.setCurrentWidget(self.workspace.findings)
        ModelDialog(self, self.session).open()

    def _diff(self, other: str) -> None:
        self.workspace.tabs.setCurrentWidget(self.workspace.diff)
        self.workspace.diff.compare_with(other)

    def _set_theme(self, mode: str) -> None:
        self.settings.set("theme", mode)
        self.theme.set_mode(mode)

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if _dropped_location(event.mimeData()):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent) -> None:
        location = _dropped_location(event.mimeData())
        # Always a copy: accepting a move would let the file manager delete the original.
        event.setDropAction(Qt.DropAction.CopyAction)
        event.accept()
        if self.session.host and not sources.is_url(location):
            warning = f"That file is on this machine, and the window is working on {self.session.host}."
            self.message.say("warning", warning, "Disconnect and Open It", lambda: self._open_locally(location))
        else:
            self.open_location(location)

    def _open_locally(self, location: str) -> None:
        self.session.disconnect_host()
        self.open_location(location)

    def closeEvent(self, event: QCloseEvent) -> None:
        self._device_search.stop()
        self.settings.set("geometry", self.saveGeometry())
        self.workspace.remember_layout()
        self.session.close()
