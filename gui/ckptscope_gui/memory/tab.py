"""The Memory tab: an invitation, or a comparison that is live, finished or predicted."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QStackedWidget

from ckptscope.loading.results import Comparison, RunUpdate
from ckptscope_gui.actions import Actions
from ckptscope_gui.session import Session
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import EmptyPane, action_button

if TYPE_CHECKING:
    from ckptscope_gui.memory.view import ComparisonView

_INVITATION = "See where the weights go at each step of a load, and what that costs in time and memory."


class MemoryTab(QStackedWidget):
    def __init__(self, session: Session, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self._session, self._actions, self._theme = session, actions, theme
        self.comparison: Comparison | None = None
        self.addWidget(EmptyPane(_INVITATION, action_button(actions.compare, text="Compare Load Strategies")))
        session.file_changed.connect(lambda: self.show_comparison(None))

    @functools.cached_property
    def view(self) -> ComparisonView:
        """Made for the first run, so that it does not delay the tree."""
        from ckptscope_gui.memory.view import ComparisonView

        self.addWidget(view := ComparisonView(self._session, self._actions, self._theme))
        return view

    def update_run(self, update: RunUpdate) -> None:
        if not self.comparison:
            return
        runs, run = list(self.comparison.runs), update.run
        is_new = update.position >= len(runs)
        if not is_new and not update.restarted:
            run = replace(run, samples=runs[update.position].samples + run.samples)
        runs[update.position : update.position + 1] = [run]
        live = replace(self.comparison, runs=tuple(runs), verdict=f"Running {run.strategy}…")
        self.show_comparison(live, update.position if is_new else None)

    def show_result(self, comparison: Comparison) -> None:
        names = [run.strategy for run in comparison.runs]
        self.show_comparison(comparison, names.index(comparison.recommended) if comparison.recommended in names else 0)

    def show_comparison(self, comparison: Comparison | None, select: int | None = None) -> None:
        self.comparison = comparison
        self._actions.export_comparison.setEnabled(bool(comparison and comparison.runs))
        if comparison is None:
            self._actions.copy_code.setEnabled(False)
            self.setCurrentIndex(0)
            return
        self.setCurrentWidget(self.view)
        self.view.show_comparison(comparison, select)
