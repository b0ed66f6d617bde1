"""Paints what text cannot say: a device's colour, a size bar, and rows that are missing."""

from __future__ import annotations

from PySide6.QtCore import QObject, QRectF, QSize
from PySide6.QtGui import QColor, QPainter, QPalette
from PySide6.QtWidgets import QStyledItemDelegate, QStyleOptionViewItem

from ckptscope_gui.theme import Theme, translucent
from ckptscope_gui.tree.model import DETAIL, DEVICE, SIZE, AnyIndex, TreeModel


def paint_bar(painter: QPainter, cell: QRectF, share: float, color: QColor) -> None:
    """A translucent bar behind a figure."""
    if share > 0:
        bar = cell.adjusted(3, 3, -1, -3)
        bar.setWidth(max(2.0, bar.width() * min(share, 1.0)))
        painter.fillRect(bar, translucent(color, 70))


class RowDelegate(QStyledItemDelegate):
    def __init__(self, model: TreeModel, theme: Theme, parent: QObject) -> None:
        super().__init__(parent)
        self._model, self._theme = model, theme

    def sizeHint(self, option: QStyleOptionViewItem, index: AnyIndex) -> QSize:
        return super().sizeHint(option, index) + QSize(0, 5)

    def initStyleOption(self, option: QStyleOptionViewItem, index: AnyIndex) -> None:
        super().initStyleOption(option, index)
        row, colors = self._model.row_at(index), self._theme.colors
        if row is None or row.missing or (index.column() == DETAIL and not row.is_tensor):
            palette = option.palette
            for role in (QPalette.ColorRole.Text, QPalette.ColorRole.HighlightedText):
                palette.setColor(role, QColor(colors.error if row and row.missing else colors.muted))
            option.palette = palette
        if row and row.device and index.column() == DEVICE:
            option.features |= QStyleOptionViewItem.ViewItemFeature.HasDecoration
            option.icon = self._theme.icon("dot", self._theme.device_color(row.device).name())
            option.decorationSize = QSize(8, 8)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: AnyIndex) -> None:
        super().paint(painter, option, index)
        if index.column() == SIZE and self._model.total_bytes and (row := self._model.row_at(index)):
            share = row.nbytes / self._model.total_bytes
            paint_bar(painter, QRectF(option.rect), share, self._theme.device_color(row.device))
