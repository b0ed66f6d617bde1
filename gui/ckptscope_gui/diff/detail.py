"""A, B and their difference for one tensor, as heat maps or as numbers. Importing this imports pyqtgraph."""

from __future__ import annotations

import functools

import numpy as np
from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QCheckBox, QGridLayout, QLineEdit, QSizePolicy, QStackedWidget, QWidget

from ckptscope.base.errors import Cancelled, CkptscopeError
from ckptscope.service import diff_requests
from ckptscope.values.diff_rows import DiffRow, DiffValues
from ckptscope.values.results import NO_SLICE, Slice
from ckptscope_gui.document import Document
from ckptscope_gui.tensor.heatmap import Heatmap, Legend, color_limit
from ckptscope_gui.tensor.values_table import ValuesTable
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import OneLine, Text, column, named, row, scaled_font

_SLOT = "diff values"


def _largest(found: Slice) -> float:
    """The colours of a difference end at its largest change, since outliers are what it is read for."""
    values = np.array(found.heatmap, float)
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


class _Panel(QStackedWidget):
    """One of the three slices: its heat map, its numbers, or a word on why there are neither."""

    def __init__(self, name: str, theme: Theme) -> None:
        super().__init__()
        self._name, self._theme = name, theme
        self.table = ValuesTable(f"Values of {name}", theme)
        self.reason = Text(muted=True)
        self.reason.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.addWidget(self.reason)
        self.addWidget(self.table)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.setMinimumHeight(70)

    @functools.cached_property
    def heatmap(self) -> Heatmap:
        self.addWidget(made := Heatmap(f"Heat map of {self._name}", self._theme))
        return made

    def say(self, reason: str) -> None:
        self.reason.setText(reason)
        self.setCurrentWidget(self.reason)

    def show_slice(self, found: Slice | None, limit: float, *, as_numbers: bool) -> None:
        if found is None:
            self.say("No values")
        elif as_numbers:
            self.table.show_slice(found)
            self.setCurrentWidget(self.table)
        else:
            self.heatmap.show_slice(found, limit)
            self.setCurrentWidget(self.heatmap)


class DiffDetail(QWidget):
    """A and B share one colour scale."""

    def __init__(self, document: Document, theme: Theme) -> None:
        super().__init__()
        self._document = document
        # The diff's id and the row's.
        self._address: tuple[int, int] | None = None
        self._values: DiffValues | None = None
        self._undrawn: list[tuple[_Panel, Slice | None, float]] = []
        self.title, self.note = OneLine(), OneLine(muted=True)
        self.title.setFont(scaled_font(self, 1, bold=True))
        self.expression = named(QLineEdit(), "Slice of both tensors")
        self.expression.setToolTip("As in NumPy, such as 0, :, 10:20. Press Enter.")
        self.expression.setMaximumWidth(130)
        self.expression.returnPressed.connect(self._read)
        self.as_numbers = named(QCheckBox("Numbers"), "Show numbers instead of heat maps")
        self.as_numbers.toggled.connect(self._draw)
        names = ("A", "B", "B − A")
        self.a, self.b, self.difference = self._panels = tuple(_Panel(name, theme) for name in names)
        self._shared_legend, self._difference_legend = Legend(theme), Legend(theme, has_alarms=False)
        grid = QGridLayout()
        grid.setVerticalSpacing(2)
        for at, (name, panel) in enumerate(zip(names, self._panels, strict=True)):
            grid.addWidget(OneLine(name), 0, at)
            grid.addWidget(panel, 1, at)
            grid.setColumnStretch(at, 1)
        grid.addWidget(self._shared_legend, 2, 0, 1, 2)
        grid.addWidget(self._difference_legend, 2, 2)
        slicing = Text("Slice", muted=True, wrap=False), self.expression, self.as_numbers
        self.setLayout(layout := column(row(self.title, *slicing, grow=self.title), self.note, grid, grow=grid))
        layout.setSpacing(3)

    def show_row(self, diff: int, selected: DiffRow) -> None:
        if self._address != (diff, selected.id):
            self._address, self._values = (diff, selected.id), None
            self.title.setText(selected.key)
            self.expression.clear()
            self._draw()
            self._read()

    def clear(self) -> None:
        self._address = None
        self._document.jobs.abandon(_SLOT)

    def _read(self) -> None:
        if self._address:
            self.note.setText("Reading…")
            request = diff_requests.ReadDiffValues(self._document.file.handle, *self._address, self.expression.text())
            self._document.ask(_SLOT, request, self._show, label="Reading values", on_error=self._failed)

    def _failed(self, error: CkptscopeError) -> None:
        is_cancelled = isinstance(error, Cancelled)
        self.note.setText("Cancelled. Press Enter in the slice to read it." if is_cancelled else str(error))

    def _show(self, values: DiffValues) -> None:
        self._values = values
        self.note.setText(values.note)
        expressions = {side.expression for side in (values.a, values.b) if side}
        self.expression.setText(expressions.pop() if len(expressions) == 1 else "")
        self._draw()

    def _draw(self) -> None:
        values, as_numbers = self._values or DiffValues(None, None, None, ""), self.as_numbers.isChecked()
        shared = color_limit(values.a or NO_SLICE, values.b or NO_SLICE)
        own = _largest(values.difference or NO_SLICE)
        self._shared_legend.show_limit(shared if (values.a or values.b) and not as_numbers else None)
        self._difference_legend.show_limit(own if own and not as_numbers else None)
        if self._values is None:
            self._undrawn.clear()
            for panel in self._panels:
                panel.say("")
            return
        slices, limits = (values.a, values.b, values.difference), (shared, shared, own or 1.0)
        self._undrawn = list(zip(self._panels, slices, limits, strict=True))
        self._draw_next()

    def _draw_next(self) -> None:
        """One panel a turn of the event loop, as building and painting all three would stall it."""
        if self._undrawn:
            panel, found, limit = self._undrawn.pop(0)
            panel.show_slice(found, limit, as_numbers=self.as_numbers.isChecked())
            QTimer.singleShot(1, self, self._draw_next)
