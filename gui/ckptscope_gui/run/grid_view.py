"""Draws the grid: its cells, the steps and the loss above them, and all of its rows in small beside them."""

from __future__ import annotations

import itertools
import math

import numpy as np
from PySide6.QtCore import QModelIndex, QPointF, QRect, QRectF, QSize, Qt, Signal
from PySide6.QtGui import QColor, QImage, QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QPen, QResizeEvent
from PySide6.QtWidgets import (
    QAbstractItemView,
    QHeaderView,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTableView,
    QWidget,
)

from ckptscope_gui.paged_model import AnyIndex
from ckptscope_gui.run import heat
from ckptscope_gui.run.grid_model import GridModel
from ckptscope_gui.theme import Theme, translucent
from ckptscope_gui.widgets import RIGHT, scaled_font
from ckptscope_resources.palettes import DARK, LIGHT

_NARROWEST, _WIDEST = 4, 110
_NARROWEST_TEXT = 36
_CURVE_HEIGHT = 40
_PADDING = 8
_CENTRE = Qt.AlignmentFlag.AlignCenter


def ink_on(ground: QColor) -> QColor:
    brightness = 0.299 * ground.red() + 0.587 * ground.green() + 0.114 * ground.blue()
    return QColor(LIGHT.text if brightness > 128 else DARK.text)


class _Cells(QStyledItemDelegate):
    def __init__(self, view: GridView, theme: Theme) -> None:
        super().__init__(view)
        self._view, self._theme = view, theme

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: AnyIndex) -> None:
        view, box = self._view, option.rect
        ground = view.cells.colour(index.row(), index.column())
        painter.save()
        painter.fillRect(box.adjusted(0, 0, -1 if box.width() > 12 else 0, -1), ground)
        # In narrow columns only a few numbers would fit, and would seem to stand out.
        is_alarm = view.cells.heat[index.row(), index.column()] == heat.ALARM
        if box.width() > (_NARROWEST_TEXT // 2 if is_alarm else _NARROWEST_TEXT):
            text = view.cells.text(index.row(), index.column())
            painter.setFont(view.small_font)
            # A number that was cut short would read as another.
            if painter.fontMetrics().horizontalAdvance(text) < box.width() - 2:
                painter.setPen(ink_on(ground))
                painter.drawText(box, _CENTRE, text)
        if index == view.currentIndex():
            painter.setPen(QPen(QColor(self._theme.colors.text), 2))
            painter.drawRect(box.adjusted(1, 1, -1, -1))
        painter.restore()


class _Steps(QHeaderView):
    """The loss as a curve over the columns, and under it as many of their labels as fit."""

    def __init__(self, view: GridView, theme: Theme) -> None:
        super().__init__(Qt.Orientation.Horizontal, view)
        self._view, self._theme = view, theme
        self.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.setMinimumSectionSize(_NARROWEST)

    def losses(self) -> dict[int, float]:
        """By column. Only one kind, since a training loss and a validation loss make no one curve."""
        name = self._view.loss_name()
        return {at: each.scalars[name] for at, each in enumerate(self._view.cells.checkpoints) if name in each.scalars}

    def sizeHint(self) -> QSize:
        return QSize(0, self.fontMetrics().height() + 6 + (_CURVE_HEIGHT if self._view.shows_loss() else 0))

    def _middle(self, at: int) -> float:
        return self.sectionViewportPosition(at) + self.sectionSize(at) / 2

    def paintEvent(self, event: QPaintEvent) -> None:
        colors, labels = self._theme.colors, self._view.cells.labels
        with QPainter(self.viewport()) as painter:
            painter.fillRect(self.rect(), QColor(colors.surface))
            if not labels:
                return
            painter.setFont(self._view.small_font)
            room = max(map(painter.fontMetrics().horizontalAdvance, labels)) + 5
            every, current = math.ceil(room / max(self.sectionSize(0), 1)), self._view.currentIndex().column()
            line = self.fontMetrics().height() + 6
            for at, label in enumerate(labels):
                if at == current or (at % every == every // 2 and (current < 0 or abs(at - current) >= every)):
                    box = QRectF(self._middle(at) - room / 2, self.height() - line, room, line)
                    if at == current and 0 <= self._middle(at) <= self.width():
                        box.moveLeft(min(max(box.left(), 0), self.width() - room))
                    painter.setPen(QColor(colors.text if at == current else colors.muted))
                    painter.drawText(box, _CENTRE, label)
            if self._view.shows_loss():
                self._draw_loss(painter)

    def _draw_loss(self, painter: QPainter) -> None:
        colors, losses = self._theme.colors, self.losses()
        finite = {at: loss for at, loss in losses.items() if math.isfinite(loss)}
        # On a scale of logarithms, a spike leaves the rest of the curve readable.
        if all(loss > 0 for loss in finite.values()):
            finite = {at: math.log(loss) for at, loss in finite.items()}
        low, high = min(finite.values(), default=0), max(finite.values(), default=0)
        top, span = _PADDING, _CURVE_HEIGHT - _PADDING - 2
        points = [
            QPointF(self._middle(at), top + span * ((high - loss) / (high - low) if high > low else 0.5))
            for at, loss in finite.items()
        ]
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QPen(QColor(colors.muted), 1.5))
        for start, end in itertools.pairwise(points):
            painter.drawLine(start, end)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(QColor(colors.muted))
        for point in points:
            painter.drawEllipse(point, 2, 2)
        painter.setBrush(QColor(colors.alarm))
        for at in losses.keys() - finite.keys():
            painter.drawEllipse(QPointF(self._middle(at), top), 3, 3)


class _Names(QHeaderView):
    def __init__(self, view: GridView, theme: Theme) -> None:
        super().__init__(Qt.Orientation.Vertical, view)
        self._view, self._theme = view, theme
        self.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.setMinimumSectionSize(1)
        self.setDefaultSectionSize(self.fontMetrics().height() + 3)

    def paintSection(self, painter: QPainter, rect: QRect, logicalIndex: int) -> None:
        colors, is_current = self._theme.colors, logicalIndex == self._view.currentIndex().row()
        name = str(self._view.cells.headerData(logicalIndex, Qt.Orientation.Vertical))
        painter.fillRect(rect, QColor(colors.selection if is_current else colors.surface))
        painter.setPen(QColor(colors.text))
        box = rect.adjusted(_PADDING, 0, -_PADDING, 0)
        shown = self.fontMetrics().elidedText(name, Qt.TextElideMode.ElideMiddle, box.width())
        painter.drawText(box, Qt.AlignmentFlag.AlignVCenter, shown)


class _Corner(QWidget):
    """Says what the curve and the labels beside it are."""

    def __init__(self, view: GridView, theme: Theme) -> None:
        super().__init__(view)
        self._view, self._theme = view, theme

    def paintEvent(self, event: QPaintEvent) -> None:
        line, box = self.fontMetrics().height() + 6, self.rect().adjusted(0, 0, -_PADDING, 0)
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor(self._theme.colors.surface))
            painter.setPen(QColor(self._theme.colors.muted))
            painter.drawText(box.adjusted(0, self.height() - line, 0, 0), RIGHT, self._view.cells.axis)
            if self._view.shows_loss():
                painter.drawText(box.adjusted(0, 0, 0, -line), RIGHT, self._view.loss_name())


class GridView(QTableView):
    """`chosen` follows a click on a cell, or Enter. `steered` says that the user has moved or scrolled.

    Columns narrow so that a long run still fits.
    """

    chosen = Signal()
    moved = Signal()
    steered = Signal()
    resized = Signal()

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self.cells, self.small_font = GridModel(theme, self), scaled_font(self, 0.9)
        self._steps, self._names, self._corner = _Steps(self, theme), _Names(self, theme), _Corner(self, theme)
        self._longest_name = 0
        self.setAccessibleName("Layers against checkpoints")
        self.setHorizontalHeader(self._steps)
        self.setVerticalHeader(self._names)
        self.setModel(self.cells)
        self.setItemDelegate(_Cells(self, theme))
        self.setShowGrid(False)
        self.setCornerButtonEnabled(False)
        self.setTabKeyNavigation(False)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setHorizontalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
        self.viewport().setCursor(Qt.CursorShape.PointingHandCursor)
        self.clicked.connect(self.chosen)
        self.pressed.connect(self.steered)
        for bar in (self.verticalScrollBar(), self.horizontalScrollBar()):
            bar.actionTriggered.connect(self.steered)

    def loss_name(self) -> str:
        return next((each.loss_name for each in reversed(self.cells.checkpoints) if each.loss_name), "")

    def shows_loss(self) -> bool:
        return self.height() > 5 * _CURVE_HEIGHT and len(self._steps.losses()) > 1

    def follow_model(self) -> None:
        longest = max((layer.name for layer in self.cells.layers), key=len, default="")
        self._longest_name = self.fontMetrics().horizontalAdvance(longest)
        self._fit()

    def _fit(self) -> None:
        self._names.setFixedWidth(max(min(self._longest_name + 3 * _PADDING, self.width() // 3), 110))
        room = self.width() - self._names.width() - self.verticalScrollBar().sizeHint().width() - 4
        self._steps.setDefaultSectionSize(min(max(room // max(self.cells.columnCount(), 1), _NARROWEST), _WIDEST))
        self.updateGeometries()
        self._corner.setGeometry(1, 1, self._names.width(), self._steps.height())
        self._corner.raise_()
        self._corner.update()
        self._steps.viewport().update()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit()
        self.resized.emit()

    def currentChanged(self, current: AnyIndex, previous: AnyIndex) -> None:
        super().currentChanged(current, previous)
        self._steps.viewport().update()
        self._names.viewport().update()
        self.moved.emit()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        self.steered.emit()
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.chosen.emit()
        else:
            super().keyPressEvent(event)

    def go_to(self, index: QModelIndex) -> None:
        self.setCurrentIndex(index)
        self.scrollTo(index, QAbstractItemView.ScrollHint.PositionAtCenter)


class WholeGrid(QWidget):
    """Every row at once, with a frame round those that the view shows. A click or a drag moves the view."""

    def __init__(self, view: GridView, theme: Theme) -> None:
        super().__init__()
        self._view, self._theme = view, theme
        self.setAccessibleName("All of the grid")
        self.setToolTip("Every layer at once. Click to go there.")
        self.setFixedWidth(100)
        view.verticalScrollBar().valueChanged.connect(lambda: self.update())
        view.verticalScrollBar().rangeChanged.connect(lambda low, high: self.setVisible(high > low))
        self.hide()

    def paintEvent(self, event: QPaintEvent) -> None:
        every, colors, box = self._view.cells.heat, self._theme.colors, self.rect().adjusted(1, 1, -1, -1)
        if not every.size or box.height() < 3:
            return
        # Three pixels for each, so that one layer among thousands still catches the eye.
        small = heat.squeezed(heat.squeezed(every, box.height() // 3).T, box.width() // 3).T
        pixels = np.ascontiguousarray(heat.colours(small, colors))
        rows, columns = small.shape
        bar, scale = self._view.verticalScrollBar(), box.height() / len(every)
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor(colors.border))
            painter.drawImage(box, QImage(pixels.data, columns, rows, 3 * columns, QImage.Format.Format_RGB888))
            painter.setPen(QColor(colors.accent))
            painter.setBrush(translucent(colors.accent, 20))
            painter.drawRect(QRectF(0, 1 + bar.value() * scale, self.width() - 1, max(bar.pageStep() * scale, 4)))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        bar, row = self._view.verticalScrollBar(), event.position().y() / self.height() * len(self._view.cells.layers)
        bar.setSliderPosition(round(row - bar.pageStep() / 2))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self.mousePressEvent(event)
