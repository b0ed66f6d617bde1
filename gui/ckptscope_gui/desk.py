"""The middle of the window: a workspace for each open document, or else the start page."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from PySide6.QtCore import QTimer, Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QStackedWidget, QWidget

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.jobs import Progress
from ckptscope.loading.results import Comparison
from ckptscope.loading.script import Script
from ckptscope.service import requests
from ckptscope_gui.actions import Actions
from ckptscope_gui.banner import Banner
from ckptscope_gui.change_watch import ChangeWatch
from ckptscope_gui.connection import Connection
from ckptscope_gui.document import Document
from ckptscope_gui.file_tabs import FileTabs, Tabbed
from ckptscope_gui.jobs import Jobs
from ckptscope_gui.opening import Opening
from ckptscope_gui.start_page import StartPage
from ckptscope_gui.theme import Theme
from ckptscope_gui.top_row import TopRow
from ckptscope_gui.widgets import column
from ckptscope_gui.workspace import Workspace

if TYPE_CHECKING:
    from ckptscope_gui.memory.tab import MemoryTab
    from ckptscope_gui.run.page import RunPage
    from ckptscope_gui.run.shelf import Shelf
    from ckptscope_gui.run.visit import Visit


class Desk(QWidget):
    """What commands work on. `changed` says that their conditions, the title or the progress may differ."""

    changed = Signal()

    def __init__(self, connection: Connection, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self.connection, self.theme, self._actions = connection, theme, actions
        self.workspaces: dict[Document, Workspace] = {}
        # What each tab shows: a document's workspace, or a run's page.
        self._tabbed: dict[Tabbed, QWidget] = {}
        self._runs: Shelf | None = None
        self._watch = ChangeWatch(self.workspaces, self)
        # The job slots of the files that are on their way.
        self._openings: list[str] = []
        self.message = Banner(theme, "Message", closable=True)
        self._pages, self._blank = QStackedWidget(), QWidget()
        self._pages.addWidget(self._blank)
        # Shows a saved comparison or a script while no file is open.
        self._lone_memory: MemoryTab | None = None
        self.files = FileTabs(actions, theme)
        self.top_row = TopRow(self.files)
        self.setLayout(layout := column(self.top_row, self._pages, self.message, grow=self._pages))
        layout.setContentsMargins(8, 2, 8, 0)
        layout.setSpacing(4)
        self.top_row.hide()
        self._pages.currentChanged.connect(self._on_page_changed)
        self.files.chosen.connect(self._show_workspace)
        connection.failed.connect(self.show_error)
        connection.host_changed.connect(self._on_host_changed)
        connection.runner.changed.connect(self._on_jobs_changed)

    @property
    def current(self) -> Workspace | None:
        """The workspace in front, if a file is open."""
        page = self._pages.currentWidget()
        return page if isinstance(page, Workspace) else None

    @property
    def workspace(self) -> Workspace:
        """The workspace in front, for a command that is enabled only with a file."""
        assert self.current
        return self.current

    @property
    def memory(self) -> MemoryTab | None:
        """Where the comparison in front is shown, once that page has been built."""
        if space := self.current:
            return space.memory if space.tabs.is_built("Memory") else None
        return self._lone_memory

    @property
    def runs(self) -> Shelf:
        """The open runs. Made on first use, so that it does not delay a plain file."""
        if self._runs is None:
            from ckptscope_gui.run.shelf import Shelf

            self._runs = Shelf(self, self._actions)
        return self._runs

    @property
    def run_page(self) -> RunPage | None:
        """The page in front, if that is a run's."""
        pages = self._runs.pages.values() if self._runs else ()
        return next((page for page in pages if page is self._pages.currentWidget()), None)

    @property
    def visit(self) -> Visit | None:
        """The place in its run of the file in front, if it was opened from one."""
        return self._runs.visits.get(self.current) if self._runs and self.current else None

    @functools.cached_property
    def start_page(self) -> StartPage:
        self._pages.addWidget(page := StartPage(self._actions, self.open_location))
        return page

    def folder(self) -> str:
        """Where a file dialog starts."""
        if self.run_page:
            return self.run_page.run.path
        return self.current.document.file.folder if self.current else ""

    def recent(self) -> list[str]:
        """The recent files, which are all on this machine."""
        return [] if self.connection.host else self.connection.settings.recent()

    def open_location(self, location: str) -> None:
        self.open_locations([location])

    def open_locations(self, locations: Sequence[str], then: Callable[[], object] | None = None) -> None:
        """Opens whatever the user named, each checkpoint in a tab of its own."""
        self.message.hide()
        self._openings = [*self._running_openings(), (opening := Opening(self, locations, then)).slot]
        opening.advance()

    def open_checkpoint(self, location: str, then: Callable[[], object] | None = None) -> None:
        self.open_locations([location], then)

    def _running_openings(self) -> list[str]:
        return list(filter(self.connection.jobs.is_running, self._openings))

    def open_sample(self) -> None:
        self.connection.ask("sample", requests.MakeSample(), self.open_location, label="Writing the sample")

    def add(self, document: Document, *, forward: bool = True) -> Workspace:
        """Gives a document a tab and a workspace, until it is closed."""
        self.remember_layout()
        space = self.workspaces[document] = Workspace(document, self._actions, self.theme, self._pages, self.top_row)
        space.changed.connect(self.changed)
        document.failed.connect(lambda error: self._show_failure(document, error))
        document.reloaded.connect(self.message.hide)
        document.closed.connect(lambda: self._remove(document))
        self.add_page(document, space)
        if forward:
            self.bring_forward(document)
        if (lone := self._lone_memory) and any(e.script and not e.group.is_saved for e in lone.board.entries):
            space.memory.take_scripts_from(lone)
            space.show_page("Memory")
        self._drop_lone_memory()
        self.changed.emit()
        return space

    def add_page(self, owner: Tabbed, page: QWidget) -> None:
        self._tabbed[owner] = page
        self._pages.addWidget(page)
        self.files.add(owner)

    def remove_page(self, owner: Tabbed, page: QWidget, controls: QWidget) -> None:
        del self._tabbed[owner]
        self.files.remove(owner)
        if not self._tabbed:
            self._show_start_page()
        self._pages.removeWidget(page)
        controls.deleteLater()
        page.deleteLater()
        self.changed.emit()

    def show_tab(self, owner: Tabbed) -> None:
        self.files.select(owner)
        # Its tab may have been the current one already, behind a saved comparison.
        self._show_workspace(owner)

    def bring_forward(self, document: Document) -> None:
        self.show_tab(document)
        self.workspaces[document].tree.view.setFocus()

    def _show_workspace(self, document: Tabbed) -> None:
        if (left := self.current) and left.document is not document:
            left.document.went_behind.emit()
        self._pages.setCurrentWidget(self._tabbed[document])

    def _on_page_changed(self) -> None:
        page = self.current or self.run_page
        self.top_row.show_controls(page.controls if page else None)
        self._watch.front = self.current.document if self.current else None
        self.changed.emit()

    def _remove(self, document: Document) -> None:
        space = self.workspaces.pop(document)
        if space is self.current:
            space.remember_layout()
            self.message.hide()
        self.remove_page(document, space, space.controls)

    def close_current(self) -> None:
        """Closes the file or the saved comparison in front. With no file open, gives up on those that are opening."""
        self.message.hide()
        if self.current:
            self.current.document.ask_to_close()
        elif self.run_page:
            self.run_page.run.close()
        else:
            for slot in self._running_openings():
                self.connection.jobs.abandon(slot)
            self._show_start_page()

    def open_comparison(self, path: str) -> None:
        """Shows a saved comparison in the workspace in front, or by itself."""
        from ckptscope_gui.memory.saved import read_comparison

        if space := self.current:
            read_comparison(path, space.document.jobs, space.show_comparison)
        else:
            read_comparison(path, self.connection.jobs, self._show_lone_comparison)

    def _show_lone_comparison(self, comparison: Comparison) -> None:
        if self.current:
            self.current.show_comparison(comparison)
        else:
            self.connection.jobs.abandon("load")
            self.show_memory().show_result(comparison)

    def open_script(self, path: str) -> None:
        """Gives a script that the service can read a row on the Memory page. It is not run."""
        self.connection.ask(f"script {path}", requests.ReadScript(path), self.add_script, label="Reading the script")

    def add_script(self, script: Script) -> None:
        self.show_memory().add_script(script)

    def show_memory(self) -> MemoryTab:
        """Turns to the Memory page of the file in front, or with none, to one that stands alone."""
        if space := self.current:
            space.show_page("Memory")
            return space.memory
        if self._lone_memory is None:
            from ckptscope_gui.memory.tab import MemoryTab

            self._lone_memory = MemoryTab(self.connection, self._actions, self.theme)
            self._lone_memory.changed.connect(self.changed)
            self._pages.addWidget(self._lone_memory)
        self._pages.setCurrentWidget(self._lone_memory)
        return self._lone_memory

    def drop_empty_page(self) -> None:
        """Back to the start page, once the page that stands alone has lost its last row."""
        if self._lone_memory and not self._lone_memory.board.entries:
            self._show_start_page()

    def _drop_lone_memory(self) -> None:
        if page := self._lone_memory:
            self._lone_memory = None
            self.connection.jobs.abandon("plots")
            self.connection.jobs.abandon("load")
            self._pages.removeWidget(page)
            page.deleteLater()
            self.changed.emit()

    def _show_start_page(self) -> None:
        """Or the run that a saved comparison was hiding."""
        self.start_page.refresh(self.recent(), self.connection.host)
        owner = self.files.documents[self.files.bar.currentIndex()] if self._tabbed else None
        self._pages.setCurrentWidget(self._tabbed[owner] if owner else self.start_page)
        self._drop_lone_memory()

    def _fill_blank(self) -> None:
        """The window starts blank: while the first file is opening, the start page would only flash by."""
        is_blank = self._pages.currentWidget() is self._blank
        if is_blank and self.isVisible() and not self._running_openings():
            self._show_start_page()

    def showEvent(self, event: QShowEvent) -> None:
        self._fill_blank()

    def _on_jobs_changed(self) -> None:
        if self._pages.currentWidget() is self._blank:
            # Later, since the job that has just ended may be about to add a workspace.
            QTimer.singleShot(0, self, self._fill_blank)
        self.files.show_states()
        self.changed.emit()

    def _on_host_changed(self) -> None:
        self.remember_layout()
        self.message.hide()
        self._show_start_page()
        self.changed.emit()

    def _jobs_in_view(self) -> list[Jobs]:
        if self.current:
            return [self.connection.jobs, self.current.document.jobs]
        if self.run_page:
            return [self.connection.jobs, self.run_page.run.jobs]
        return [self.connection.jobs]

    def progress(self) -> Progress | None:
        """The job for the status bar: the newest of the connection and the document in front."""
        return self.connection.runner.progress(self._jobs_in_view())

    def cancel_job(self) -> None:
        self.connection.runner.cancel_shown(self._jobs_in_view())

    def show_error(self, error: CkptscopeError, lead: str = "") -> None:
        self.message.say("error", f"{lead}{error}", details=f"{lead}{error}\n{error.details}".strip())

    def _show_failure(self, document: Document, error: CkptscopeError) -> None:
        """The error of a tab that is not in front names its file."""
        is_in_front = self.current is self.workspaces.get(document)
        self.show_error(error, "" if is_in_front else f"{document.file.summary.name}: ")

    def remember_layout(self) -> None:
        if self.current:
            self.current.remember_layout()

    def may_lose_edits(self, verb: str) -> bool:
        """For something that closes every document. The user is asked about each that has unsaved edits."""
        return all(document.may_lose_edits(verb) for document in list(self.workspaces))

    def may_close(self) -> bool:
        """Whether the window may close. If a save is running or edits are unsaved, the user is asked."""
        from ckptscope_gui.dialogs.base import confirm

        if not self.may_lose_edits("Quit"):
            return False
        question = "A save is still running. Quit without it? Nothing will be changed."
        return not self.connection.jobs.is_running("save") or confirm(self, "Stop Saving?", question, "Quit")
