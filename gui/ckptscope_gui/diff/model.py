"""The rows of a diff that have been fetched so far, and how they are painted."""

from __future__ import annotations

import math

from PySide6.QtCore import QObject, QRectF, QSize, Qt
from PySide6.QtGui import QColor, QPainter, QPalette, QStandardItem
from PySide6.QtWidgets import QStyledItemDelegate, QStyleOptionViewItem

from ckptscope.base.text import printable, shorten
from ckptscope.values.diff_rows import DiffPage, DiffRow
from ckptscope_gui.diff.columns import BAR, CHANGE, COLUMNS, LARGEST, NAME, RELATIVE
from ckptscope_gui.paged_model import AnyIndex, PagedModel
from ckptscope_gui.theme import Theme, translucent
from ckptscope_gui.widgets import RIGHT, plain_tip

_TIPS = {
    RELATIVE: "The norm of B − A over that of A. A group's is over all its float tensors that could be paired.",
    LARGEST: "The largest change in one element.",
}


def percentage(share: float | None) -> str:
    if share is None:
        return ""
    if not math.isfinite(share):
        return "∞"
    return f"{share * 100:.3g}%" if share < 9.995 else f"{share:.3g}×"


class DiffModel(PagedModel[DiffRow]):
    def __init__(self, parent: QObject) -> None:
        super().__init__([heading for heading, _ in COLUMNS], parent)
        for section, tip in _TIPS.items():
            self.setHeaderData(section, Qt.Orientation.Horizontal, RIGHT, Qt.ItemDataRole.TextAlignmentRole)
            self.setHeaderData(section, Qt.Orientation.Horizontal, tip, Qt.ItemDataRole.ToolTipRole)
        self._scale: tuple[int, int] | None = None

    def set_scale(self, scale: tuple[int, int] | None) -> None:
        self._scale = scale
        ends = " to ".join(percentage(10.0 ** min(power, 308)) for power in scale or ())
        self.setHeaderData(BAR, Qt.Orientation.Horizontal, "log scale" if scale else "")
        tip = f"The relative change, on a logarithmic scale from {ends}."
        self.setHeaderData(BAR, Qt.Orientation.Horizontal, tip, Qt.ItemDataRole.ToolTipRole)

    def bar_share(self, row: DiffRow) -> float | None:
        """How much of its column a row's bar fills; None if it has none."""
        if not row.relative or self._scale is None:
            return None
        low, high = self._scale
        return min(max((math.log10(row.relative) - low) / (high - low), 0.0), 1.0)

    def add_page(self, page: DiffPage) -> None:
        self.add_rows(page.parent, page.offset, page.rows, page.total)

    def _cells(self, row: DiffRow) -> list[QStandardItem]:
        largest = "" if row.largest is None else f"{row.largest:.3g}"
        cells = [QStandardItem(text) for text in (row.label, row.change, percentage(row.relative), "", largest)]
        cells[NAME].setToolTip(plain_tip(printable(shorten(row.key, 300))))
        cells[CHANGE].setToolTip(plain_tip(row.change))
        cells[RELATIVE].setTextAlignment(RIGHT)
        cells[LARGEST].setTextAlignment(RIGHT)
        return cells


class DiffDelegate(QStyledItemDelegate):
    """Colours what was added or removed, and draws the bars."""

    def __init__(self, model: DiffModel, theme: Theme, parent: QObject) -> None:
        super().__init__(parent)
        self._model, self._theme = model, theme

    def sizeHint(self, option: QStyleOptionViewItem, index: AnyIndex) -> QSize:
        return super().sizeHint(option, index) + QSize(0, 5)

    def initStyleOption(self, option: QStyleOptionViewItem, index: AnyIndex) -> None:
        super().initStyleOption(option, index)
        if index.column() > CHANGE:
            return
        row, colors = self._model.row_at(index), self._theme.colors
        by_status = {"added": colors.good, "removed": colors.error, "unknown": colors.warning, "same": colors.muted}
        if color := by_status.get(row.status) if row else colors.muted:
            palette = option.palette
            for role in (QPalette.ColorRole.Text, QPalette.ColorRole.HighlightedText):
                palette.setColor(role, QColor(color))
            option.palette = palette

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: AnyIndex) -> None:
        super().paint(painter, option, index)
        row = self._model.row_at(index) if index.column() == BAR else None
        if row and (share := self._model.bar_share(row)) is not None:
            colors, bar = self._theme.colors, QRectF(option.rect).adjusted(4, 6, -4, -6)
            painter.fillRect(bar, translucent(colors.border, 110))
            bar.setWidth(max(2.0, bar.width() * share))
            painter.fillRect(bar, QColor(colors.accent))
