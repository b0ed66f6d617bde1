"""The grid with its controls: what it measures, which rows it has, and what its colours mean."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QModelIndex, QRect, QSize, Qt, Signal
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QCheckBox, QLineEdit, QSizePolicy, QStackedWidget, QTabBar, QWidget

from ckptscope.runs.results import History, Layer, RunCheckpoint
from ckptscope_gui.actions import Actions
from ckptscope_gui.run import heat
from ckptscope_gui.run.grid_view import GridView, WholeGrid, ink_on
from ckptscope_gui.run.measures import MEASURES, Measure
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import EmptyPane, OneLine, column, holder, named, row


class Cell(NamedTuple):
    """`key` is the tensor's full name in that checkpoint, which may lack it."""

    layer: Layer
    checkpoint: RunCheckpoint
    key: str | None


class _Key(QWidget):
    """The meaning of the colours. With little room, it leaves out its caption."""

    def __init__(self, view: GridView, theme: Theme) -> None:
        super().__init__()
        self._view, self._theme = view, theme
        self.setAccessibleName("What the colours mean")
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def sizeHint(self) -> QSize:
        return QSize(0, self.fontMetrics().height() + 4)

    def paintEvent(self, event: QPaintEvent) -> None:
        legend, colors, right = heat.legend(self._view.cells.measure), self._theme.colors, self.width() - 1
        with QPainter(self) as painter:
            painter.setFont(self._view.small_font)
            for text, value in reversed(legend.swatches):
                width = painter.fontMetrics().horizontalAdvance(text) + 14
                right -= width
                box, ground = QRect(right, 0, width, self.height() - 1), heat.colours(np.array([value]), colors)[0]
                painter.setPen(QColor(colors.border))
                painter.setBrush(QColor(*ground.tolist()))
                painter.drawRect(box)
                painter.setPen(ink_on(painter.brush().color()))
                painter.drawText(box, Qt.AlignmentFlag.AlignCenter, text)
            if (left := right - 8 - painter.fontMetrics().horizontalAdvance(legend.caption)) >= 0:
                painter.setPen(QColor(colors.muted))
                painter.drawText(self.rect().adjusted(left, 0, 0, 0), Qt.AlignmentFlag.AlignVCenter, legend.caption)


class GridPane(QWidget):
    """Keeps the cursor on the worst trouble as it is found, until the user moves or scrolls the grid."""

    changed = Signal()

    def __init__(self, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self._history, self._if_empty = History("", ()), ""
        self._is_steered = self._is_arranging = False
        self.view = GridView(theme)
        self.measures = named(QTabBar(drawBase=False, expanding=False), "What the grid shows")
        self.measures.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        for measure in MEASURES:
            self.measures.addTab(measure)
        self.filter = named(QLineEdit(placeholderText="Filter the layers", clearButtonEnabled=True), "Filter")
        self.filter.setMaximumWidth(200)
        self.trouble_first = named(QCheckBox("Trouble first"), "Sort the layers by trouble")
        self.trouble_first.setToolTip("The earliest NaN or Inf first, and then the norms that grew most.")
        self.with_optimizer = named(QCheckBox("Optimizer too"), "Also show the optimizer's state")
        self.with_optimizer.setToolTip("Without this, the optimizer's tensors show only if NaN or Inf is first there.")
        self.detail, self.empty = OneLine(muted=True), EmptyPane("")
        self._key, self._whole, self._stack = _Key(self.view, theme), WholeGrid(self.view, theme), QStackedWidget()
        self._stack.addWidget(self.empty)
        self._stack.addWidget(holder(row(self.view, self._whole, grow=self.view)))
        controls = row(self.measures, self.filter, self.trouble_first, self.with_optimizer, self._key, grow=self._key)
        controls.setSpacing(12)
        self.setLayout(layout := column(controls, self._stack, self.detail, grow=self._stack))
        layout.setSpacing(4)
        actions.offer(self.view, "run_open_tensor", "run_open_diff")
        self.measures.currentChanged.connect(self._arrange)
        self.filter.textChanged.connect(self._rearrange)
        self.filter.returnPressed.connect(self.view.setFocus)
        self.trouble_first.toggled.connect(self._rearrange)
        self.with_optimizer.toggled.connect(self._rearrange)
        self.view.moved.connect(self._on_moved)
        self.view.steered.connect(self._note_steering)
        self.view.resized.connect(self._keep_in_view)
        theme.changed.connect(self._arrange)

    @property
    def measure(self) -> Measure:
        return MEASURES[self.measures.currentIndex()]

    def set_measure(self, measure: Measure) -> None:
        self.measures.setCurrentIndex(MEASURES.index(measure))

    def current(self) -> Cell | None:
        cells, index = self.view.cells, self.view.currentIndex()
        if not index.isValid():
            return None
        layer = cells.layers[index.row()]
        return Cell(layer, cells.checkpoints[index.column()], layer.keys[index.column()])

    def show_history(self, history: History, if_empty: str) -> None:
        self._history, self._if_empty = history, if_empty
        self._arrange()

    def go_to_trouble(self) -> None:
        self.filter.clear()
        self._rearrange()
        self.view.setFocus()

    def follow_checkpoint(self, name: str) -> None:
        """Moves the cursor along its row."""
        if (cell := self.current()) and cell.checkpoint.name != name:
            self._is_steered = True
            self.view.setCurrentIndex(self.view.cells.find(cell.layer, name))

    def _rows(self) -> list[Layer]:
        history, words = self._history, self.filter.text().lower().split()
        layers = [layer for layer in history.layers if all(word in layer.name.lower() for word in words)]
        if not self.with_optimizer.isChecked():
            first = history.first_non_finite
            # The optimizer's state matters where it went bad before any weight did.
            suspects = set(first.keys) if first else set()
            if any(not suspects.isdisjoint(layer.keys) for layer in history.layers if layer.purpose == "model"):
                suspects = set()
            layers = [layer for layer in layers if layer.purpose != "optimizer" or not suspects.isdisjoint(layer.keys)]
        return heat.by_trouble(layers, len(history.checkpoints)) if self.trouble_first.isChecked() else layers

    def _rearrange(self) -> None:
        self._is_steered = False
        self.view.scrollToTop()
        self._arrange()

    def _arrange(self) -> None:
        view, history, was = self.view, self._history, self.current()
        scrolled = view.horizontalScrollBar().value(), view.verticalScrollBar().value()
        self._is_arranging = True
        view.cells.show(self._rows(), history.checkpoints, self.measure)
        view.follow_model()
        self._stack.setCurrentIndex(1 if view.cells.layers else 0)
        view.setCurrentIndex(view.cells.find(was.layer, was.checkpoint.name) if was else QModelIndex())
        view.horizontalScrollBar().setValue(scrolled[0])
        view.verticalScrollBar().setValue(scrolled[1])
        if not self._is_steered and (found := heat.culprit(history)):
            index = view.cells.find(found[0], history.checkpoints[found[1]].name)
            if index.isValid():
                view.go_to(index)
        self._is_arranging = False
        self.empty.reason.setText("No layer matches the filter." if history.layers else self._if_empty)
        self.with_optimizer.setVisible(any(layer.purpose == "optimizer" for layer in history.layers))
        self._key.update()
        self._whole.update()
        self._describe()

    def _keep_in_view(self) -> None:
        if not self._is_steered:
            self.view.go_to(self.view.currentIndex())

    def _note_steering(self) -> None:
        self._is_steered = True

    def _on_moved(self) -> None:
        if not self._is_arranging:
            self._describe()

    def _describe(self) -> None:
        index = self.view.currentIndex()
        hint = "A click opens the diff." if self.measure == "Change" else "A click opens the tensor."
        told = f"{self.view.cells.description(index.row(), index.column())}. " if index.isValid() else ""
        self.detail.setText(told + hint if self.view.cells.layers else "")
        self.changed.emit()
