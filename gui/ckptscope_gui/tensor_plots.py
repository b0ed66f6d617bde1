"""A tensor's histogram and heatmap. Importing this imports pyqtgraph."""

from __future__ import annotations

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QRectF, Qt
from PySide6.QtWidgets import QWidget

from ckptscope.values.results import Slice, Statistics
from ckptscope_gui.plotting import style_plot
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import OneLine, column, row

_FEW_INDICES = 8


class TensorPlots(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self._theme = theme
        self._histogram, self._heatmap = pg.PlotWidget(), pg.PlotWidget()
        self.bars = pg.BarGraphItem(x0=[], width=1, height=[], pen=pg.mkPen(None))
        self.image = pg.ImageItem(axisOrder="row-major")
        self._histogram.addItem(self.bars)
        self._heatmap.addItem(self.image)
        self._heatmap.invertY()
        for canvas, name in ((self._histogram, "Histogram"), (self._heatmap, "Heatmap")):
            canvas.setAccessibleName(name)
            canvas.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            # Fixed, since an axis that has been without labels does not make room for them again.
            canvas.getAxis("left").setWidth(52)
            canvas.getAxis("bottom").setHeight(self.fontMetrics().height() + 8)
            canvas.getPlotItem().layout.setContentsMargins(2, 10, 18, 2)
        self._scale = OneLine("Heatmap", muted=True)
        self.setLayout(
            row(column(OneLine("Histogram", muted=True), self._histogram), column(self._scale, self._heatmap))
        )
        theme.changed.connect(self._restyle)
        self._restyle()

    def _restyle(self) -> None:
        colors = self._theme.colors
        for canvas in (self._histogram, self._heatmap):
            canvas.setBackground(colors.surface)
            style_plot(canvas.getPlotItem(), colors)
        self.bars.setOpts(brush=colors.accent)
        self.image.setColorMap(pg.ColorMap([0, 0.5, 1], [colors.series[0], colors.surface, colors.series[1]]))

    def show_statistics(self, found: Statistics | None) -> None:
        low, high = (found.minimum or 0.0, found.maximum or 0.0) if found else (0.0, 0.0)
        counts = np.array(found.histogram if found and max(-low, high) < 1e150 else (), float)
        width = (high - low) / max(len(counts), 1) or max(abs(low), 1) / 64
        self.bars.setVisible(bool(len(counts)))
        for side in ("left", "bottom"):
            self._histogram.getAxis(side).setTicks(None if len(counts) else [[]])
        if len(counts):
            self.bars.setOpts(x0=low + width * np.arange(len(counts)), width=width, height=counts)
            self._histogram.setRange(xRange=(low - width, low + width * (len(counts) + 1)), yRange=(0, counts.max()))

    def show_slice(self, found: Slice | None) -> None:
        values = np.array(found.heatmap if found else (), float)
        self.image.setVisible(bool(values.size))
        self._scale.setText("Heatmap")
        for side, size in zip(("left", "bottom"), found.extent if found else (0, 0), strict=True):
            # The automatic ticks of a short axis fall between its indices.
            whole = [[(at + 0.5, str(at)) for at in range(size)]] if size <= _FEW_INDICES else None
            self._heatmap.getAxis(side).setTicks(whole)
        if found and values.size:
            finite = np.abs(values[np.isfinite(values)])
            limit = float(np.quantile(finite, 0.995) or finite.max() or 1) if finite.size else 1.0
            self.image.setImage(np.clip(values, -limit, limit) / limit, levels=(-1, 1))
            self.image.setRect(QRectF(0, 0, found.extent[1], found.extent[0]))
            self._heatmap.setRange(xRange=(0, found.extent[1]), yRange=(0, found.extent[0]), padding=0)
            sampled = ", sampled" if values.shape != found.extent else ""
            self._scale.setText(f"Heatmap{sampled}: blue −{limit:.2g} to orange {limit:.2g}")
