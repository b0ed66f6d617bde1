"""The picture of one run: its code, curves and data movement in the same columns. Imports pyqtgraph."""

from __future__ import annotations

from PySide6.QtCore import QEvent, QLineF, QSize, Qt, Signal
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QWidget

from ckptscope.base.text import shorten
from ckptscope_gui.memory.backdrop import Backdrop
from ckptscope_gui.memory.frame import Frame
from ckptscope_gui.memory.lane import Lane
from ckptscope_gui.memory.marks import Marks
from ckptscope_gui.memory.scene import Scene
from ckptscope_gui.memory.traces import Point
from ckptscope_gui.memory.wording import ASIDES
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import plain_tip

_LONGEST_TIP = 1200


class _Glass(QWidget):
    """Lies over the lanes, since an arrow crosses from one into another."""

    def __init__(self, picture: RunPicture, theme: Theme) -> None:
        super().__init__(picture)
        self._picture, self._theme = picture, theme
        self.crosshair: float | None = None
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)

    def paintEvent(self, event: QPaintEvent) -> None:
        scene, frame = self._picture.scene, self._picture.frame
        if not scene or not frame:
            return
        with QPainter(self) as painter:
            marks = Marks(painter, scene, frame, self._theme.colors)
            marks.paint()
            if (x := self.crosshair) is not None:
                marks.rule(QLineF(x, frame.lanes["host"].top(), x, frame.bottom), self._theme.colors.muted)


class RunPicture(QWidget):
    """`pointed` carries the `Point` under the mouse, or None."""

    pointed = Signal(object)

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        self._theme = theme
        self.scene: Scene | None = None
        self.frame: Frame | None = None
        self.host = Lane(self, "Host memory plot", "host", "mapped")
        self.gpu = Lane(self, "GPU memory plot", "gpu", "reserved")
        # The first is `gpu`. More are made when a run needs them.
        self.gpus = [self.gpu]
        self._glass = _Glass(self, theme)
        self.setAccessibleName("The selected run, step by step")
        self.setMouseTracking(True)

    def minimumSizeHint(self) -> QSize:
        return QSize(300, 10 * self.fontMetrics().height())

    def show_scene(self, scene: Scene | None) -> None:
        self.scene = scene
        self._arrange()

    def _arrange(self) -> None:
        scene = self.scene
        self.host.canvas.setVisible(scene is not None)
        shown = scene.gpu_lanes if scene and scene.has_gpu else []
        while len(self.gpus) < len(shown):
            self.gpus.append(Lane(self, f"Memory plot of GPU {len(self.gpus) + 1}", "gpu", "reserved"))
            self._glass.raise_()
        for at, lane in enumerate(self.gpus):
            lane.canvas.setVisible(at < len(shown))
        self.frame = Frame(scene, self.size(), self.font()) if scene else None
        if scene and self.frame:
            self.host.canvas.setGeometry(self.frame.lanes["host"].toRect())
            self.host.draw(scene, self._theme.colors)
            for lane, gpu in zip(self.gpus, scene.gpu_lanes, strict=False):
                lane.canvas.setGeometry(self.frame.lane("gpu", gpu.device).toRect())
                lane.draw(scene, self._theme.colors, gpu.device)
        self._glass.setGeometry(self.rect())
        self.update()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._arrange()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor(self._theme.colors.surface))
            if self.scene and self.frame:
                Backdrop(painter, self.scene, self.frame, self._theme.colors).paint()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        scene, frame, where = self.scene, self.frame, event.position()
        if not scene or not frame:
            return
        codes = [
            ASIDES.get(column.name, shorten(column.code, _LONGEST_TIP))
            for column in scene.columns
            if frame.code_box(column).contains(where)
        ]
        self.setToolTip(plain_tip("".join(codes)))
        points = scene.entry.trace.points
        if where.y() < frame.code_height or not points:
            self._point_at(None)
        else:
            self._point_at(min(points, key=lambda point: abs(frame.x(scene.ruler.place(point.time)) - where.x())))

    def leaveEvent(self, event: QEvent) -> None:
        self._point_at(None)

    def _point_at(self, point: Point | None) -> None:
        self._glass.crosshair = None
        if point and self.scene and self.frame:
            self._glass.crosshair = round(self.frame.x(self.scene.ruler.place(point.time)))
        self._glass.update()
        self.pointed.emit(point)
