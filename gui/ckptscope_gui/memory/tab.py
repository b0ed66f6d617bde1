"""The Memory page: gathers runs, live, finished, predicted or saved, and keeps the view true to them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from PySide6.QtCore import QSignalBlocker, QTimer, Signal
from PySide6.QtWidgets import QStackedWidget

from ckptscope.loading.forecast import Forecast
from ckptscope.loading.results import Comparison, DevicePlan, Run, RunUpdate
from ckptscope.loading.script import Script
from ckptscope.loading.tracing.results import ScriptOutput
from ckptscope_gui.actions import Actions
from ckptscope_gui.connection import Connection
from ckptscope_gui.document import Document
from ckptscope_gui.habits import Aspect
from ckptscope_gui.memory import wording
from ckptscope_gui.memory.board import Board, Entry, Group
from ckptscope_gui.memory.gpu_offer import DEFAULT_GPU_SIZE
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import EmptyPane

if TYPE_CHECKING:
    from ckptscope_gui.memory.view import ComparisonView

_REDRAW_MS = 60
_INVITATION = "See where the weights go at each step of a load, and what that costs in time and memory."


class MemoryTab(QStackedWidget):
    """`source` is the document, or the connection alone for a saved comparison or a script with no file open."""

    changed = Signal()

    def __init__(self, source: Document | Connection, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self._source, self._actions, self.theme = source, actions, theme
        self._connection = source.connection if isinstance(source, Document) else source
        self.board = Board()
        self.selected: Entry | None = None
        self.pinned: Entry | None = None
        self.is_loading = False
        # The size of the GPU to predict for, as the user gave it.
        self.gpu_size = DEFAULT_GPU_SIZE
        # The last such size, which later predictions for a missing GPU keep to.
        self.assumed_gpu_bytes: int | None = None
        self._redraw = QTimer(self, singleShot=True, interval=_REDRAW_MS)
        self._redraw.timeout.connect(self._refresh)
        # The selection follows the running strategy, until the user picks another.
        self._follows = False
        self._starting: Entry | None = None
        self.addWidget(
            EmptyPane(
                _INVITATION, actions.button("compare", text="Compare Load Strategies"), actions.button("add_code")
            )
        )
        if isinstance(source, Document):
            source.reloaded.connect(self._set_runs_aside)

    @functools.cached_property
    def view(self) -> ComparisonView:
        """Made for the first run, so that it does not delay the tree."""
        from ckptscope_gui.memory.view import ComparisonView

        self.addWidget(view := ComparisonView(self._source.jobs, self._actions, self.theme))
        view.runs.currentItemChanged.connect(self._note_selection)
        view.panel.changed.connect(self.changed)
        view.panel.prediction_asked.connect(self._ask_for_prediction)
        self.theme.changed.connect(self._refresh)
        self._connection.machine_changed.connect(self._refresh)
        return view

    @property
    def comparison(self) -> Comparison | None:
        """The runs of the selected row's group, with the verdict on them."""
        return self.selected.group.comparison if self.selected else None

    @property
    def plan(self) -> DevicePlan | None:
        """The plan of the selected row's group, if it is for the file as it is open now."""
        group = self.selected.group if self.selected else None
        return group.comparison.plan if group and group.key is not None else None

    @property
    def aspect(self) -> Aspect | None:
        """How the selected run is shown, if the view is."""
        return self.view.panel.aspect if self.currentIndex() > 0 else None

    def selected_run(self) -> Run | None:
        return self.selected.run if self.selected else None

    def best_run(self) -> Run | None:
        best = self.selected.group.best if self.selected else None
        return best.run if best else None

    def start_loading(self, unrun: Entry | None = None) -> None:
        """Shows that a load is coming, before anything is known of it. If it is the user's code, that is `unrun`."""
        self.board.end_batch()
        self._starting = unrun
        self.is_loading = self._follows = True
        self._refresh()

    def expect(self, forecast: Forecast, model: str | None, *, skip_unfit: bool) -> None:
        self.board.begin(forecast, model, skip_unfit=skip_unfit)
        self._refresh()

    def add_script(self, script: Script, instead_of: Entry | None = None) -> Entry:
        """Gives the user's code a row, and does not run it. A row that has run is never replaced."""
        if instead_of and instead_of.origin == "unrun":
            self.board.remove(instead_of)
        self.selected = entry = self.board.add_script(script)
        self._follows = False
        self._refresh()
        return entry

    def expect_script(self, setting: Comparison, model: str | None, unrun: Entry) -> None:
        self.board.begin_script(setting, model, unrun)
        self._follows = True
        self._refresh()

    def remove_selected(self) -> None:
        if entry := self.selected:
            if entry in self.board.batch or (self.is_loading and entry is self._starting):
                self._source.jobs.abandon("load")
                self.board.batch = []
                self.is_loading = self._follows = False
            self.board.remove(entry)
            self._refresh()

    def take_scripts_from(self, other: MemoryTab) -> None:
        """Takes over the user's code and its runs from a page that is about to go."""
        other.board.seal("with no file open")
        self.board.groups += [group for group in other.board.groups if not group.is_saved]
        for entry in other.board.unrun.entries:
            if entry.script:
                self.board.add_script(entry.script)
        self._refresh()

    def update_run(self, update: RunUpdate) -> None:
        """Updates that have queued up are drawn as one."""
        self.board.update(update)
        self._redraw_soon()

    def add_output(self, printed: ScriptOutput) -> None:
        self.board.add_output(printed)
        self._redraw_soon()

    def _redraw_soon(self) -> None:
        if not self._redraw.isActive():
            self._redraw.start()

    def finish_loading(self, result: Comparison | None = None) -> None:
        """Keeps what was measured. With no `result` the load was given up."""
        batch = self.board.batch
        self.board.end_batch(result)
        if self._follows and len(batch) > 1 and batch[0].group.best in batch:
            self.selected = batch[0].group.best
        self._stop_loading()

    def fail_loading(self) -> None:
        self.board.drop_batch()
        self._stop_loading()

    def _stop_loading(self) -> None:
        self.board.drop_unmeasured()
        self.is_loading = self._follows = False
        self._refresh()

    def show_prediction(self, prediction: Comparison, model: str | None) -> None:
        """Keeps to the selected strategy, so that its prediction takes the place of what was shown."""
        self.finish_loading()
        before = self.selected.run.strategy if self.selected else None
        if len(prediction.runs) == 1:
            before = prediction.runs[0].strategy
        self._select_in(self.board.add_prediction(prediction, model), before)

    def show_result(self, saved: Comparison) -> None:
        """Adds a saved comparison, apart from the runs that were made here."""
        self.finish_loading()
        self._select_in(self.board.add_saved(saved), None)

    def _select_in(self, group: Group, strategy: str | None) -> None:
        self.selected = group.newest(strategy) or group.best or next(iter(group.entries), None)
        self._refresh()
        self.view.runs.reveal(group)

    def _ask_for_prediction(self, size: str) -> None:
        self.gpu_size = size
        self._actions["predict_for_size"].trigger()

    def toggle_pin(self) -> None:
        self.pinned = None if self.pinned is self.selected else self.selected
        if self.pinned and not self.pinned.is_predicted:
            # Two runs have different steps, so only the clock lines their curves up.
            self.view.panel.show_aspect("By time")
        self._refresh()

    def clear(self) -> None:
        self._source.jobs.abandon("load")
        self.board.clear()
        self._stop_loading()

    def _set_runs_aside(self) -> None:
        self.board.seal("before the file was reloaded")
        self._stop_loading()

    def _note_selection(self) -> None:
        runs = self.view.runs
        self.selected = runs.entry_at(runs.current_row()) or self.selected
        self._follows = self.selected is self.board.running
        self._refresh()

    def _refresh(self) -> None:
        entries = self.board.entries
        if self._follows and self.board.running:
            self.selected = self.board.running
        if self.selected not in entries:
            self.selected = entries[-1] if entries else None
        if self.pinned not in entries:
            self.pinned = None
        if entries or self.is_loading:
            self._show_runs()
        else:
            self.setCurrentIndex(0)
        self.changed.emit()

    def _show_runs(self) -> None:
        view, selected = self.view, self.selected
        self.setCurrentWidget(view)
        if self.is_loading:
            view.say(wording.live_line(self.board))
        elif selected and selected.origin == "unrun":
            view.say(*wording.not_run(selected))
        elif selected:
            view.say(*wording.verdict_of(selected))
        view.plan.show_entry(selected)
        view.panel.offer.offer(self._connection.machine)
        is_of_this_file = selected is not None and selected.group.key is not None and not selected.script
        view.panel.show_run(selected, self.pinned, can_predict=is_of_this_file and not self.is_loading)
        with QSignalBlocker(view.runs):
            view.runs.show_groups(self.board.groups, self.board.unrun.entries)
            view.fit_table()
            if view.runs.entry_at(view.runs.current_row()) is not selected:
                view.runs.select(selected)
