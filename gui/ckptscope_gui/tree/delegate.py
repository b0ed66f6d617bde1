"""Paints what text cannot say: a device's colour, a size bar, and rows that are missing or edited."""

from __future__ import annotations

from PySide6.QtCore import QRectF, QSize
from PySide6.QtGui import QColor, QPainter, QPalette
from PySide6.QtWidgets import QStyledItemDelegate, QStyleOptionViewItem, QTreeView

from ckptscope.base.text import printable
from ckptscope.model.contents.rows import Row
from ckptscope_gui.edits import Edits
from ckptscope_gui.paged_model import AnyIndex
from ckptscope_gui.theme import Theme, translucent
from ckptscope_gui.tree.model import DETAIL, DEVICE, NAME, SIZE, TreeModel

_BAR_HEIGHT, _BAR_MARGIN = 2, 3
_PLAN_TINT = 45


def paint_bar(painter: QPainter, cell: QRectF, share: float, color: QColor) -> None:
    """A thin bar under a figure, which grows from the right as the figure does."""
    width = (cell.width() - 2 * _BAR_MARGIN) * min(share, 1.0)
    if width >= _BAR_HEIGHT:
        bar = QRectF(cell.right() - _BAR_MARGIN - width, cell.bottom() - _BAR_HEIGHT - 1, width, _BAR_HEIGHT)
        painter.fillRect(bar, translucent(color, 170))


def _is_a_remark(row: Row, section: int) -> bool:
    """Whether a cell holds a word in place of a shape or a size."""
    return (section == DETAIL and not row.is_tensor) or (section == SIZE and row.is_twin)


def _colour_text(option: QStyleOptionViewItem, color: str) -> None:
    palette = option.palette
    for role in (QPalette.ColorRole.Text, QPalette.ColorRole.HighlightedText):
        palette.setColor(role, QColor(color))
    option.palette = palette


class RowDelegate(QStyledItemDelegate):
    def __init__(self, model: TreeModel, edits: Edits, theme: Theme, view: QTreeView) -> None:
        super().__init__(view)
        self._model, self._edits, self._theme, self._view = model, edits, theme, view

    def sizeHint(self, option: QStyleOptionViewItem, index: AnyIndex) -> QSize:
        return super().sizeHint(option, index) + QSize(0, 5)

    def initStyleOption(self, option: QStyleOptionViewItem, index: AnyIndex) -> None:
        super().initStyleOption(option, index)
        row, colors = self._model.row_at(index), self._theme.colors
        if row is None or row.missing or _is_a_remark(row, index.column()):
            _colour_text(option, colors.error if row and row.missing else colors.muted)
        is_plain_value = row and row.detail and not row.is_tensor and not row.children
        if row and is_plain_value and index.column() == NAME and self._view.isColumnHidden(DETAIL):
            option.text = f"{row.label} = {row.detail}"
        if row and index.column() == DEVICE and self._model.devices_of(row):
            option.features |= QStyleOptionViewItem.ViewItemFeature.HasDecoration
            option.icon = self._theme.icon("dot", self._colour_of(row).name())
            option.decorationSize = QSize(8, 8)
        if row and self._edits.current:
            self._mark_edits(option, row, index.column())

    def _colour_of(self, row: Row) -> QColor:
        devices = self._model.devices_of(row)
        return self._theme.device_color(devices[0] if len(devices) == 1 else "mixed")

    def _mark_edits(self, option: QStyleOptionViewItem, row: Row, section: int) -> None:
        """No mark is a colour alone. The new name comes first, since a narrow column cuts the end."""
        edits, colors, font = self._edits, self._theme.colors, option.font
        if edits.is_left_out(row.path):
            font.setStrikeOut(True)
            _colour_text(option, colors.muted)
        elif section == NAME and row.path in edits.current:
            option.text = f"{printable(edits.label_of(row)) or '(no level)'} ← {option.text}"
            font.setBold(True)
            _colour_text(option, colors.accent)
        elif section == NAME and edits.has_edits_below(row.path):
            option.text = f"{option.text} •"
        option.font = font

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: AnyIndex) -> None:
        if self._model.planned and (row := self._model.row_at(index)) and len(self._model.devices_of(row)) == 1:
            painter.fillRect(option.rect, translucent(self._colour_of(row), _PLAN_TINT))
        super().paint(painter, option, index)
        if index.column() == SIZE and self._model.total_bytes and (row := self._model.row_at(index)):
            share = 0 if row.is_twin else row.nbytes / self._model.total_bytes
            paint_bar(painter, QRectF(option.rect), share, self._colour_of(row))
