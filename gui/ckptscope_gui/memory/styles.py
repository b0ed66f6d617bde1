"""Each strategy's colour and dash, the same in the plots and the table."""

from __future__ import annotations

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QIcon, QPainter, QPen, QPixmap

from ckptscope_resources.palettes import Palette

_DASHES: tuple[list[float], ...] = (
    [],
    [4, 2],
    [1, 1.5],
    [6, 2, 1, 2],
    [9, 3],
    [2, 2],
    [4, 1.5, 1, 1.5, 1, 1.5],
    [1, 3],
)


def run_color(position: int, colors: Palette) -> QColor:
    return QColor(colors.series[position % len(colors.series)])


def run_pen(position: int, colors: Palette, width: float) -> QPen:
    pen = QPen(run_color(position, colors), width)
    pen.setCosmetic(True)
    pen.setCapStyle(Qt.PenCapStyle.FlatCap)
    if dashes := _DASHES[position % len(_DASHES)]:
        pen.setDashPattern(dashes)
    return pen


def run_icon(position: int, colors: Palette) -> QIcon:
    pixmap = QPixmap(56, 24)
    pixmap.fill(Qt.GlobalColor.transparent)
    with QPainter(pixmap) as painter:
        painter.setPen(run_pen(position, colors, 4))
        painter.drawLine(0, 12, 56, 12)
    icon = QIcon(pixmap)
    icon.addPixmap(pixmap, QIcon.Mode.Selected)
    return icon
