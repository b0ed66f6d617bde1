"""The list of a run's checkpoints, in training order."""

from __future__ import annotations

from PySide6.QtCore import QItemSelectionModel, QSize, Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QAbstractItemView, QHeaderView, QStyledItemDelegate, QStyleOptionViewItem

from ckptscope.base.text import format_bytes, listed, printable
from ckptscope.runs import wording
from ckptscope.runs.results import History, Number, RunCheckpoint
from ckptscope_gui.paged_model import AnyIndex
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import Table, plain_tip
from ckptscope_gui.wording import without_flags

_MOST_SCALARS = 6
_MARGINS = QSize(20, 4)


def _name(checkpoint: RunCheckpoint) -> str:
    return f"{checkpoint.name} ({listed(checkpoint.aliases)})" if checkpoint.aliases else checkpoint.name


def _tip(checkpoint: RunCheckpoint) -> str:
    scalars = [f"{name}: {wording.number_text(value)}" for name, value in checkpoint.scalars.items()]
    return plain_tip("\n".join(map(printable, [checkpoint.name, without_flags(checkpoint.detail), *scalars[:30]])))


class _Roomy(QStyledItemDelegate):
    def sizeHint(self, option: QStyleOptionViewItem, index: AnyIndex) -> QSize:
        return super().sizeHint(option, index) + _MARGINS


class CheckpointList(Table):
    """The selection is kept by name, as checkpoints come and go."""

    def __init__(self, theme: Theme) -> None:
        super().__init__("Checkpoints", left=2)
        self._theme = theme
        self.checkpoints: tuple[RunCheckpoint, ...] = ()
        self._shown: object = None
        self.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        self.setItemDelegate(_Roomy(self))
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.header().setStretchLastSection(True)

    def selected(self) -> list[RunCheckpoint]:
        return [self.checkpoints[at] for at in sorted(index.row() for index in self.selectionModel().selectedRows())]

    def current(self) -> RunCheckpoint | None:
        return self.checkpoints[at] if (at := self.current_row()) >= 0 else None

    def bring_into_view(self, name: str) -> None:
        if (at := next((at for at, each in enumerate(self.checkpoints) if each.name == name), None)) is not None:
            self.scrollTo(self.model().index(at, 0), QAbstractItemView.ScrollHint.PositionAtCenter)

    def show_history(self, history: History) -> None:
        alarms = wording.alarm_counts(history)
        if self._shown == (shown := (history.checkpoints, alarms, self._theme.colors)):
            return
        self._shown = shown
        selected, current = {each.name for each in self.selected()}, self.current()
        self.clearSelection()
        self.checkpoints = history.checkpoints
        self._fill(history, alarms)
        flags, selection = QItemSelectionModel.SelectionFlag, self.selectionModel()
        self.setAutoScroll(False)
        selection.clearCurrentIndex()
        for at, each in enumerate(self.checkpoints):
            if each.name in selected:
                selection.select(self.model().index(at, 0), flags.Select | flags.Rows)
            if current and each.name == current.name:
                selection.setCurrentIndex(self.model().index(at, 0), flags.NoUpdate)
        self.setAutoScroll(True)

    def _fill(self, history: History, alarms: list[int]) -> None:
        checkpoints, colors = history.checkpoints, self._theme.colors
        numbers: list[tuple[str, list[Number | None]]] = [
            ("Step", [each.step for each in checkpoints]),
            ("Epoch", [each.epoch for each in checkpoints]),
        ]
        for name in wording.scalar_columns(history, _MOST_SCALARS):
            numbers.append((name, [each.scalars.get(name) for each in checkpoints]))
        columns = [
            ("#", [str(at + 1) for at in range(len(checkpoints))]),
            ("Checkpoint", list(map(_name, checkpoints))),
            *((name, list(map(wording.number_text, values))) for name, values in numbers if set(values) - {None}),
            ("Size", [format_bytes(each.size) for each in checkpoints]),
            ("Devices", [listed(each.devices, 2) or "–" for each in checkpoints]),
            ("Verdict", list(map(wording.verdict_text, checkpoints, alarms))),
        ]
        rows = list(zip(*(cells for _, cells in columns), strict=True))
        # Else every cell that is set would measure its whole column again.
        self.header().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.show_rows([heading for heading, _ in columns], rows, stretch=())
        verdict = len(columns) - 1
        for item in (self.headerItem(), *self.items()):
            item.setTextAlignment(verdict, Qt.AlignmentFlag.AlignVCenter)
            item.setText(verdict, f"   {item.text(verdict)}")
        for item, each, alarm in zip(self.items(), checkpoints, alarms, strict=True):
            tones = {"error": colors.error, "warning": colors.warning}
            plain = colors.muted if each.state == "writing" else colors.text
            ink, tip = colors.alarm if alarm else tones.get(each.severity, plain), _tip(each)
            # Every column, since a new scalar moves the verdict along.
            for at in range(len(columns)):
                item.setForeground(at, QColor(ink if at == verdict else plain))
                item.setToolTip(at, tip)
