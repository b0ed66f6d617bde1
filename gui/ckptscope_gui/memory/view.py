"""Lays out the Memory page: the verdict, the table of runs, and the selected run."""

from __future__ import annotations

from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QSizePolicy, QWidget

from ckptscope.base.text import shorten
from ckptscope_gui.actions import Actions
from ckptscope_gui.jobs import Jobs
from ckptscope_gui.memory.plan_panel import PlanPanel
from ckptscope_gui.memory.run_panel import RunPanel
from ckptscope_gui.memory.runs_table import RunsTable
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import Text, column, row, scaled_font

# The table takes no more than this of the page's height, and then scrolls.
_TABLE_SHARE = 0.4
# In a low window it scrolls sooner, to leave the verdict and the picture this many lines.
_LINES_BESIDE_THE_TABLE = 21
_LINES_FOR_A_GPU = 4
_FEWEST_ROWS = 3
_LONGEST = 200


class ComparisonView(QWidget):
    def __init__(self, jobs: Jobs, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self.verdict, self.reasons = Text(), Text()
        self.verdict.setFont(scaled_font(self, 1.1, bold=True))
        self.copy_button = actions.button("copy_best_code")
        self.clear_button = actions.button("clear_runs", text="Clear")
        self.add_button = actions.button("add_code")
        self.plan = PlanPanel(actions, theme)
        self.runs = RunsTable(theme)
        actions.offer(
            self.runs, "copy_code", "pin_run", "run_code", "edit_code", "remove_code", "export_comparison", "clear_runs"
        )
        self.panel = RunPanel(jobs, actions, theme)
        self.panel.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Ignored)
        said = column(self.verdict, self.reasons)
        said.setSpacing(0)
        heading = row(said, self.clear_button, self.add_button, self.copy_button, grow=said)
        self.setLayout(layout := column(heading, self.plan, self.runs, self.panel, grow=self.panel))
        layout.setContentsMargins(0, 4, 0, 0)
        layout.setSpacing(5)

    def say(self, headline: str, reasons: str = "") -> None:
        """Both are kept short, since a failure's whole message is under the run's Notes."""
        self.verdict.setText(shorten(headline, _LONGEST))
        self.reasons.setText(shorten(reasons, _LONGEST))
        self.reasons.setVisible(bool(reasons))

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.fit_table()

    def fit_table(self) -> None:
        """Gives the rows the height that the page can spare."""
        line = self.fontMetrics().height()
        chrome = self.runs.header().sizeHint().height() + 2 * self.runs.frameWidth()
        spare = self.height() - _LINES_BESIDE_THE_TABLE * line
        if not self.plan.isHidden():
            spare -= self.plan.layout_height(self.width())
        if scene := self.panel.scene:
            spare -= _LINES_FOR_A_GPU * line * (len(scene.gpu_lanes) - 1)
        room = max(min(int(self.height() * _TABLE_SHARE), spare), chrome + _FEWEST_ROWS * (line + 2))
        each = (room - chrome) // max(self.runs.topLevelItemCount(), 1)
        self.runs.set_row_height(min(max(each, line + 2), int(2.2 * line)))
        self.runs.setFixedHeight(min(self.runs.fitting_height(), room))
