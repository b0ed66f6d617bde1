"""The curves of one lane of a run's picture. Importing this imports pyqtgraph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QWidget

from ckptscope_gui.memory.columns import Ruler
from ckptscope_gui.memory.scene import Scene
from ckptscope_gui.memory.traces import Point
from ckptscope_gui.theme import translucent
from ckptscope_resources.palettes import Palette

Figure = Literal["host", "mapped", "gpu", "reserved"]


class Lane:
    """Draws the `main` figure filled, the `other` dotted, and the pinned run's `main` as a ghost."""

    def __init__(self, parent: QWidget, name: str, main: Figure, other: Figure) -> None:
        self._main, self._other = main, other
        self.canvas = pg.GraphicsView(parent, background=None)
        self.canvas.setAccessibleName(name)
        self.canvas.setFrameShape(QFrame.Shape.NoFrame)
        self.canvas.setStyleSheet("background: transparent")
        self.canvas.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.canvas.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self._box = pg.ViewBox(enableMouse=False, enableMenu=False)
        self.canvas.setCentralItem(self._box)
        self.curve, self.dotted, self.ghost = (pg.PlotCurveItem(antialias=True) for _ in range(3))
        for item in (self.curve, self.dotted, self.ghost):
            self._box.addItem(item, ignoreBounds=True)

    def draw(self, scene: Scene, colors: Palette, gpu: str | None = None) -> None:
        """With `gpu`, the figures are that device's alone."""
        color = colors.cpu if self._main == "host" else colors.gpu
        points, is_predicted = [point.on(gpu) for point in scene.entry.trace.points], scene.entry.is_predicted
        pinned = [point.on(gpu) for point in scene.ghost.trace.points] if scene.ghost else []
        # pyqtgraph's pens are in device pixels.
        pixel = self.canvas.devicePixelRatioF()
        style = Qt.PenStyle.DashLine if is_predicted else Qt.PenStyle.SolidLine
        self.curve.setData(
            **_series(points, self._main, scene.ruler),
            pen=pg.mkPen(color, width=1.8 * pixel, style=style),
            fillLevel=0,
            brush=translucent(color, 35 if is_predicted else 70),
        )
        dotted_pen = pg.mkPen(color, width=1.2 * pixel, style=Qt.PenStyle.DotLine)
        has_other = self._other == "reserved" or scene.entry.trace.maps_the_file
        self.dotted.setData(**_series(points if has_other else (), self._other, scene.ruler), pen=dotted_pen)
        behind = _series(pinned, self._main, scene.ruler)
        if scene.ghost and scene.axis == "step":
            peak = max((getattr(point, self._main) for point in pinned), default=0)
            behind = {"x": np.array([0.0, 1.0]), "y": np.array([peak, peak], float)}
        self.ghost.setData(**behind, pen=pg.mkPen(translucent(colors.muted, 170), width=2 * pixel))
        self._box.setRange(xRange=(0, 1), yRange=(0, scene.top_bytes), padding=0)


def _series(points: Sequence[Point], figure: Figure, ruler: Ruler) -> dict[str, object]:
    return {
        "x": np.array([ruler.place(point.time) for point in points], float),
        "y": np.array([getattr(point, figure) for point in points], float),
    }
