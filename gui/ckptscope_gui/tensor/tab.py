"""The selected tensor: statistics, histogram, heat map and values."""

from __future__ import annotations

from typing import TYPE_CHECKING

from PySide6.QtCore import Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QGridLayout, QLineEdit, QStackedWidget

from ckptscope.base.errors import Cancelled, CkptscopeError, UsageError
from ckptscope.base.text import format_bytes
from ckptscope.model.contents.rows import Row
from ckptscope.service import requests
from ckptscope.storage import sources
from ckptscope.values.results import NO_SLICE, Slice, Statistics
from ckptscope_gui.actions import Actions
from ckptscope_gui.document import Document
from ckptscope_gui.plotting import when_plots_are_ready
from ckptscope_gui.tensor.values_table import ValuesTable
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import EmptyPane, OneLine, Text, column, holder, named, row, scaled_font

if TYPE_CHECKING:
    from ckptscope_gui.tensor.plots import TensorPlots

_NOTHING_SELECTED = "Select a tensor in the tree to see its values."
# Statistics read all of a tensor twice. Above these sizes they wait to be asked for.
_UNASKED_BYTES, _UNASKED_URL_BYTES = 512 << 20, 16 << 20
_FIGURES = {
    "Min": "minimum",
    "Max": "maximum",
    "Mean": "mean",
    "Deviation": "deviation",
    "Zeros": "zeros",
    "NaN": "nans",
    "Inf": "infinities",
}


def _figure_text(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"


class TensorTab(QStackedWidget):
    """Reads only while it is showing.

    `measured` says that a tensor has been read through, and `changed` that a command's condition may have.
    """

    measured = Signal()
    changed = Signal()

    def __init__(self, document: Document, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self._document, self._actions, self._theme = document, actions, theme
        self._row: Row | None = None
        self._shown: Row | None = None
        self._statistics: Statistics | None = None
        # The slice that the user asked for, if any.
        self._typed = ""
        self.can_measure = False
        self.around_alarm = ""
        self.plots: TensorPlots | None = None
        self.empty = EmptyPane(_NOTHING_SELECTED, actions.button("filter", "Find a Tensor"))
        self.addWidget(self.empty)

    def _build(self) -> None:
        from ckptscope_gui.tensor.plots import TensorPlots

        self.title, self.note, self.problem = OneLine(), OneLine(muted=True), Text(error=True)
        self.title.setFont(scaled_font(self, 1, bold=True))
        self.figures, grid = {field: OneLine() for field in _FIGURES.values()}, QGridLayout()
        grid.setVerticalSpacing(0)
        for at, (heading, field) in enumerate(_FIGURES.items()):
            grid.addWidget(OneLine(heading, muted=True), 0, at)
            grid.addWidget(self.figures[field], 1, at)
            grid.setColumnStretch(at, 2 if field in ("nans", "infinities") else 3)
        self.notice = Text()
        self.measure_button = self._actions.button("measure_tensor", "Read It All")
        self.alarm_button = self._actions.button("go_to_alarm", "Go There")
        self._notice_line = holder(row(self.notice, self.measure_button, self.alarm_button, grow=self.notice))
        self.expression = named(QLineEdit(), "Slice")
        self.expression.setToolTip("As in NumPy, such as 0, :, 10:20. Press Enter.")
        self.expression.returnPressed.connect(lambda: self._slice_at(self.expression.text()))
        self.values = ValuesTable("Values", self._theme)
        self.plots, self._corner = TensorPlots(self._theme), Text(muted=True, wrap=False)
        slicing = row(Text("Slice", muted=True, wrap=False), self.expression, self._corner)
        layout = column(self.title, self.note, grid, self._notice_line, self.plots, slicing, self.problem, self.values)
        layout.setContentsMargins(0, 8, 0, 0)
        layout.setStretchFactor(self.plots, 3)
        layout.setStretchFactor(self.values, 2)
        self.addWidget(holder(layout))
        self._theme.changed.connect(self._color_figures)
        self._refresh()

    def select(self, selected: Row | None) -> None:
        self._row = selected if selected and selected.is_tensor else None
        self._refresh()

    def measure(self) -> None:
        """Reads all of the tensor that is showing, for its statistics."""
        if shown := self._shown:
            self._say("")
            request = requests.Measure(self._document.file.handle, shown.id, shown.path)
            self._document.ask(
                "statistics", request, self._on_measured, label="Reading the tensor", on_error=self._not_measured
            )

    def go_to_alarm(self) -> None:
        """Shows the values around the first NaN or infinity."""
        self._slice_at(self.around_alarm)

    def showEvent(self, event: QShowEvent) -> None:
        self._refresh()

    def _drop(self) -> None:
        """Forgets the tensor that is showing, and stops reading it."""
        self._document.jobs.abandon("statistics")
        self._document.jobs.abandon("slice")
        self._shown, self._typed, self.can_measure, self.around_alarm = None, "", False, ""
        self.changed.emit()

    def _show_reason(self, reason: str) -> None:
        self._drop()
        self.empty.reason.setText(reason)
        self.setCurrentIndex(0)

    def _refresh(self) -> None:
        selected = self._row
        if selected is None:
            self._show_reason(_NOTHING_SELECTED)
        elif selected == self._shown:
            return
        elif not self.isVisible():
            self._drop()
        elif self.plots is None:
            self.empty.reason.setText("Reading the tensor…")
            when_plots_are_ready(self._document.jobs, "tensor plots", self._build)
        else:
            self._show(selected)

    def _show(self, selected: Row) -> None:
        self._drop()
        self._shown = selected
        self.title.setText(selected.key)
        self._show_statistics(None)
        self._show_slice(NO_SLICE)
        self.setCurrentIndex(1)
        self._slice_at("")
        is_url = sources.is_url(self._document.location)
        if selected.nbytes <= (_UNASKED_URL_BYTES if is_url else _UNASKED_BYTES):
            self.measure()
        else:
            verb = "download" if is_url else "read"
            self._say(f"Statistics would {verb} all {format_bytes(selected.nbytes)}.", can_measure=True)

    def _say(self, notice: str, *, can_measure: bool = False, around_alarm: str = "") -> None:
        self.can_measure, self.around_alarm = can_measure, around_alarm
        self.notice.setText(notice)
        self.measure_button.setVisible(can_measure)
        self.alarm_button.setVisible(bool(around_alarm))
        self._notice_line.setVisible(bool(notice))
        self.changed.emit()

    @property
    def _has_alarms(self) -> bool:
        return bool(self._statistics and (self._statistics.nans or self._statistics.infinities))

    def _slice_at(self, expression: str) -> None:
        if shown := self._shown:
            self._typed = expression
            handle = self._document.file.handle
            request = requests.ReadSlice(handle, shown.id, expression, shown.path, search=self._has_alarms)
            self._document.ask("slice", request, self._show_slice, label="Reading values", on_error=self._not_sliced)

    def _on_measured(self, found: Statistics) -> None:
        self._show_statistics(found)
        if self._has_alarms:
            self._slice_at(self._typed)
        self.measured.emit()

    def _not_measured(self, error: CkptscopeError) -> None:
        """A slice may still be readable, as that of a view too repetitive to count is."""
        if isinstance(error, Cancelled):
            self._say("The statistics were cancelled.", can_measure=True)
        else:
            self._say(str(error))

    def _not_sliced(self, error: CkptscopeError) -> None:
        if isinstance(error, Cancelled):
            self.problem.setText("Reading was cancelled. Press Enter in the slice to read it.")
            self.problem.show()
        elif isinstance(error, UsageError):
            self.problem.setText(str(error))
            self.problem.show()
        else:
            self._show_reason(str(error))

    def _show_statistics(self, found: Statistics | None) -> None:
        assert self.plots and self._shown
        self._statistics = found
        shown = self._shown
        stored_as = f"Decoded from {shown.scheme}" if shown.scheme else shown.dtype
        facts = filter(None, (stored_as, shown.detail, shown.device, found.note if found else ""))
        self.note.setText(" · ".join(facts))
        for field, label in self.figures.items():
            label.setText(_figure_text(getattr(found, field, None)))
        self._color_figures()
        self.plots.show_statistics(found)

    def _color_figures(self) -> None:
        alarming = f"QLabel {{ color: {self._theme.colors.alarm}; font-weight: bold; }}"
        for field in ("nans", "infinities"):
            self.figures[field].setStyleSheet(alarming if getattr(self._statistics, field, 0) else "")

    def _show_slice(self, found: Slice) -> None:
        assert self.plots
        self.problem.hide()
        self.expression.setText(found.expression)
        self.plots.show_slice(found)
        self.values.show_slice(found)
        is_corner = found.extent != (len(found.rows), len(found.columns))
        self._corner.setText(f"The table has the first {len(found.rows)}×{len(found.columns)}" if is_corner else "")
        if found.first_alarm and self._statistics:
            what = "NaN" if self._statistics.nans else "Inf"
            self._say(f"The first {what} is at {list(found.first_alarm)}.", around_alarm=found.around_alarm)
