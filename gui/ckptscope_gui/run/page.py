"""The page for one run: what went wrong, the list of checkpoints, and the grid."""

from __future__ import annotations

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QLayout, QSplitter, QWidget

from ckptscope.base.text import listed
from ckptscope.runs import wording
from ckptscope.runs.results import RunCheckpoint
from ckptscope_gui.actions import Actions
from ckptscope_gui.banner import Banner
from ckptscope_gui.run.followed import FollowedRun
from ckptscope_gui.run.grid_pane import GridPane
from ckptscope_gui.run.listing import CheckpointList
from ckptscope_gui.theme import Theme, Tone
from ckptscope_gui.widgets import STRETCH, column, row


class RunControls(QWidget):
    """Belongs to one run's page, but is shown in the window's top row."""

    def __init__(self, actions: Actions, parent: QWidget) -> None:
        super().__init__(parent)
        self.remap_button = actions.button("run_remap")
        self.export_button = actions.button("run_export")
        self.setLayout(layout := row(STRETCH, self.remap_button, self.export_button))
        layout.setSizeConstraint(QLayout.SizeConstraint.SetNoConstraint)

    def width_needed(self, *, brief: bool) -> int:
        return self.sizeHint().width()

    def set_brief(self, brief: bool) -> None:
        """There is nothing to leave out."""


class RunPage(QWidget):
    """Lives as long as its run. `changed` says that something which a command's condition may read has changed."""

    changed = Signal()

    def __init__(self, run: FollowedRun, actions: Actions, theme: Theme, parent: QWidget, top_row: QWidget) -> None:
        super().__init__(parent)
        self.run, self._actions = run, actions
        self.controls = RunControls(actions, top_row)
        self.answer = Banner(theme, "What the run shows")
        self.list, self.grid = CheckpointList(theme), GridPane(actions, theme)
        self._splitter = QSplitter(Qt.Orientation.Vertical, childrenCollapsible=False, handleWidth=8)
        self._splitter.addWidget(self.list)
        self._splitter.addWidget(self.grid)
        self._splitter.setStretchFactor(1, 1)
        self.setLayout(layout := column(self.answer, self._splitter, grow=self._splitter))
        layout.setSpacing(4)
        self._is_split_by_hand = False
        self._trouble: str | None = None
        actions.offer(self.list, "run_open", "run_remap", "run_export")
        self._splitter.splitterMoved.connect(self._note_splitting)
        self.list.activated.connect(actions["run_open"].trigger)
        self.list.itemSelectionChanged.connect(self.changed)
        self.list.clicked.connect(self._follow_list)
        self.grid.view.chosen.connect(self._open_cell)
        self.grid.changed.connect(self.changed)
        run.changed.connect(self._follow_run)
        theme.changed.connect(self._follow_run)
        self._follow_run()

    def chosen(self) -> list[RunCheckpoint]:
        """What a remap or an export applies to: the selection, or with none, the whole run."""
        return self.list.selected() or list(self.list.checkpoints)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._split()

    def _follow_run(self) -> None:
        history = self.run.history
        self.list.show_history(history)
        self._say_answer()
        self._split()
        self.grid.show_history(history, self._why_no_grid())
        trouble = history.first_non_finite or history.largest_growth
        if trouble and trouble.checkpoint != self._trouble and not self.list.selected():
            self._trouble = trouble.checkpoint
            self.list.bring_into_view(trouble.checkpoint)
        self.changed.emit()

    def _why_no_grid(self) -> str:
        history = self.run.history
        if not history.values_read:
            return "The grid fills in as the checkpoints are read."
        if history.checkpoints:
            return "None of these checkpoints has floating-point tensors that can be read."
        return f"No checkpoint in {self.run.path} yet. Each shows here as soon as it is saved."

    def _say_answer(self) -> None:
        history = self.run.history
        tone: Tone = "good" if history.values_read and history.layers else "note"
        if history.first_non_finite:
            tone = "error"
        elif history.largest_growth or any(each.severity == "error" for each in history.checkpoints):
            tone = "warning"
        sentences = wording.conclusion(history)
        if self.run.stopped:
            text = " ".join([*sentences, self.run.stopped, "New checkpoints are not picked up."])
            self.answer.say(tone if tone == "error" else "warning", text, "Go On", self.run.resume)
            return
        if not history.values_read:
            sentences.append("Reading the values…" if history.layers else "Listing the checkpoints…")
        elif history.skipped and not history.checkpoints:
            sentences.append(f"Not checkpoints of a run: {listed([each.name for each in history.skipped])}.")
        action = "Show in the Grid" if history.first_non_finite or history.largest_growth else ""
        self.answer.say(tone, " ".join(sentences) or "Waiting for a checkpoint.", action, self.grid.go_to_trouble)

    def _note_splitting(self) -> None:
        self._is_split_by_hand = True

    def _split(self) -> None:
        """The list takes what it needs, up to a third."""
        if not self._is_split_by_hand:
            height = min(self.list.fitting_height(), self.height() * 3 // 10)
            self._splitter.setSizes([height, self._splitter.height() - height])

    def _follow_list(self) -> None:
        if checkpoint := self.list.current():
            self.grid.follow_checkpoint(checkpoint.name)

    def _open_cell(self) -> None:
        """The first checkpoint has nothing to be diffed against."""
        can_diff = self.grid.measure == "Change" and self._actions["run_open_diff"].isEnabled()
        self._actions["run_open_diff" if can_diff else "run_open_tensor"].trigger()
