"""The table of runs, with bars behind the times and peaks. It is also the plots' legend."""

from __future__ import annotations

from collections.abc import Sequence

from PySide6.QtCore import QRectF, QSize, Qt
from PySide6.QtGui import QColor, QPainter, QPalette
from PySide6.QtWidgets import QStyledItemDelegate, QStyleOptionViewItem

from ckptscope.loading.reports import run_columns
from ckptscope.loading.results import Run
from ckptscope.loading.verdict import flaws
from ckptscope_gui.memory.styles import run_color, run_icon
from ckptscope_gui.theme import Theme
from ckptscope_gui.tree.delegate import paint_bar
from ckptscope_gui.tree.model import AnyIndex
from ckptscope_gui.widgets import Table, plain_tip, scaled_font

_SHARE = Qt.ItemDataRole.UserRole
_BARS = {
    "Time": "seconds",
    "Host peak": "peak_host_bytes",
    "GPU peak": "peak_device_bytes",
    "To GPU": "host_to_device_bytes",
}


class _BarDelegate(QStyledItemDelegate):
    def __init__(self, theme: Theme, table: Table) -> None:
        super().__init__(table)
        self._theme = theme

    def initStyleOption(self, option: QStyleOptionViewItem, index: AnyIndex) -> None:
        """A cell that is red stays red when its row is selected."""
        super().initStyleOption(option, index)
        palette = option.palette
        palette.setColor(QPalette.ColorRole.HighlightedText, palette.color(QPalette.ColorRole.Text))
        option.palette = palette

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: AnyIndex) -> None:
        super().paint(painter, option, index)
        paint_bar(painter, QRectF(option.rect), index.data(_SHARE) or 0, run_color(index.row(), self._theme.colors))


class RunsTable(Table):
    def __init__(self, theme: Theme) -> None:
        super().__init__("Runs")
        self._theme = theme
        self.setIconSize(QSize(28, 12))
        self.setItemDelegate(_BarDelegate(theme, self))

    def show_runs(
        self, runs: Sequence[Run], device: str, recommended: str | None, predicted: bool, has_gpu: bool
    ) -> None:
        columns, colors = run_columns(predicted, has_gpu), self._theme.colors
        with_bars = [at for at, heading in enumerate(columns) if heading in _BARS]
        self.show_rows(list(columns), [[text(run) for text in columns.values()] for run in runs], with_bars)
        for at, heading in enumerate(columns):
            figures = [getattr(run, _BARS[heading]) or 0 if heading in _BARS else 0 for run in runs]
            for item, run, figure in zip(self.items(), runs, figures, strict=True):
                item.setData(at, _SHARE, figure / (max(figures) or 1))
                is_wrong = run.status == "done" and heading == "Model on" and run.model_device != device
                is_wrong |= heading in ("Time", "Fits") and (run.status in ("failed", "killed") or run.fits is False)
                item.setForeground(at, QColor(colors.error if is_wrong else colors.text))
                item.setToolTip(at, plain_tip("\n".join(filter(None, (run.title, run.message, *flaws(run))))))
        for position, (item, run) in enumerate(zip(self.items(), runs, strict=True)):
            item.setIcon(0, run_icon(position, colors))
            item.setFont(0, scaled_font(self, 1, bold=run.strategy == recommended))
        self.setFixedHeight(self.fitting_height())
