"""The runs that are open on a desk, and the workspaces that show their checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from ckptscope.base.errors import CkptscopeError
from ckptscope.runs.results import RunCheckpoint
from ckptscope.service import requests, run_requests
from ckptscope.storage import sources
from ckptscope_gui.actions import Actions
from ckptscope_gui.document import Document
from ckptscope_gui.run.followed import FollowedRun
from ckptscope_gui.run.visit import Visit
from ckptscope_gui.workspace import Workspace

if TYPE_CHECKING:
    from ckptscope_gui.desk import Desk
    from ckptscope_gui.jobs import OnError
    from ckptscope_gui.run.page import RunPage


class Shelf:
    def __init__(self, desk: Desk, actions: Actions) -> None:
        self._desk, self._actions, self._connection = desk, actions, desk.connection
        self.pages: dict[FollowedRun, RunPage] = {}
        self.visits: dict[Workspace, Visit] = {}

    def open(
        self,
        folder: str,
        *,
        slot: str = "open run",
        forward: bool = True,
        then: Callable[[], object] | None = None,
        on_error: OnError | None = None,
    ) -> None:
        """Gives a run a tab, unless it has one."""

        def found(state: run_requests.RunState) -> None:
            if not self._connection.host:
                self._connection.settings.remember(state.folder)
            if run := next((run for run in self.pages if run.path == state.folder), None):
                run.resume()
            else:
                run = self._add(state)
            if forward:
                self.bring_forward(run)
            if then:
                then()

        label = f"Opening {sources.base_name(folder)}"
        self._connection.ask(slot, run_requests.LookAtRun(folder), found, label=label, on_error=on_error)

    def _add(self, state: run_requests.RunState) -> FollowedRun:
        from ckptscope_gui.run.page import RunPage

        desk, run = self._desk, FollowedRun(self._connection, state)
        page = self.pages[run] = RunPage(run, self._actions, desk.theme, desk, desk.top_row)
        page.changed.connect(desk.changed)
        run.changed.connect(desk.files.show_states)
        run.failed.connect(desk.show_error)
        run.closed.connect(functools.partial(self._remove, run))
        desk.add_page(run, page)
        return run

    def _remove(self, run: FollowedRun) -> None:
        for space in self._spaces_of(run):
            self.visits.pop(space).deleteLater()
        page = self.pages.pop(run)
        self._desk.remove_page(run, page, page.controls)

    def _spaces_of(self, run: FollowedRun) -> list[Workspace]:
        return [space for space, visit in self.visits.items() if visit.run is run]

    def bring_forward(self, run: FollowedRun) -> None:
        self._desk.show_tab(run)
        self.pages[run].grid.view.setFocus()

    def visit(self, run: FollowedRun, checkpoint: RunCheckpoint, then: Callable[[Workspace], object]) -> None:
        """Opens a checkpoint in the run's one tab for that, so that looking at ten cells leaves no ten tabs.

        A tab with unsaved edits or a running load is left alone.
        """

        def arrived(space: Workspace) -> None:
            self._desk.bring_forward(space.document)
            then(space)

        def opened(file: requests.Opened) -> None:
            space = self._desk.add(Document(self._connection, checkpoint.location, file), forward=False)
            self.visits[space] = Visit(run, checkpoint, space, self._actions)
            space.put_on_top(self.visits[space])
            space.document.closed.connect(lambda: self.visits.pop(space, None))
            arrived(space)

        def failed(error: CkptscopeError) -> None:
            run.jobs.report(error)
            run.look()

        self._desk.message.hide()
        spaces = self._spaces_of(run)
        there = [space for space in spaces if self.visits[space].name == checkpoint.name]
        if space := next(iter([*there, *filter(_is_free, spaces)]), None):
            self.visits[space].move_to(checkpoint, functools.partial(arrived, space))
        else:
            self._connection.open_file(run, checkpoint.location, opened, on_error=failed, is_recent=False)


def _is_free(space: Workspace) -> bool:
    return not (space.document.edits.are_unsaved or space.document.jobs.is_running("load"))
