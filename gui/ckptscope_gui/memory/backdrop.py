"""Paints what lies behind a run's curves: each step's code, the columns, and the lanes' names and scales."""

from __future__ import annotations

from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QBrush, QColor, QFont, QFontMetrics, QPainter, QPen, QPolygonF

from ckptscope.base.text import counted, printable
from ckptscope.loading.steps import START_DEVICE
from ckptscope_gui.memory.columns import Column
from ckptscope_gui.memory.frame import PADDING, Frame
from ckptscope_gui.memory.scene import Place, Scene
from ckptscope_gui.memory.traces import brief_bytes, brief_seconds
from ckptscope_gui.theme import translucent
from ckptscope_resources.palettes import Palette

Align = Qt.AlignmentFlag
_CLOCK_TICKS = 4


class Brush:
    """A painter, with the scene and the measures that everything in the picture is drawn from."""

    def __init__(self, painter: QPainter, scene: Scene, frame: Frame, colors: Palette) -> None:
        self.painter, self.scene, self.frame, self.colors = painter, scene, frame, colors
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)

    def color_of(self, place: Place) -> str:
        return {"disk": self.colors.muted, "host": self.colors.cpu, "gpu": self.colors.gpu}[place]

    def write(self, area: QRectF, text: str, color: str, font: QFont, align: Align = Align.AlignLeft) -> None:
        """One line of plain text, shortened to fit."""
        self.painter.setFont(font)
        self.painter.setPen(QColor(color))
        shown = QFontMetrics(font).elidedText(printable(text), Qt.TextElideMode.ElideRight, int(area.width()) + 1)
        self.painter.drawText(area, align | Align.AlignVCenter, shown)

    def rule(self, line: QLineF, color: str, style: Qt.PenStyle = Qt.PenStyle.SolidLine) -> None:
        self.painter.setPen(QPen(QColor(color), 1, style))
        self.painter.drawLine(line.translated(0.5, 0.5))


class Backdrop(Brush):
    def paint(self) -> None:
        for column in self.scene.columns:
            self._paint_code(column)
            self._paint_column(column)
        self._paint_lane("disk", "Disk")
        self._paint_lane("host", "Host")
        for lane in self.scene.gpu_lanes if self.scene.has_gpu else ():
            self._paint_lane("gpu", lane.device or "GPU", lane.device)
        if self.scene.axis == "time":
            self._paint_clock()

    def _caption(self, column: Column) -> str:
        if column.state == "running":
            return "running…"
        if column.result is None or self.scene.entry.is_predicted:
            return ""
        return brief_seconds(column.result.seconds)

    def _paint_line_name(self, column: Column, row: QRectF) -> None:
        """A script's line is named beside its time, with its findings if there is room."""
        metrics = QFontMetrics(self.frame.small)
        row = row.adjusted(0, 0, -metrics.horizontalAdvance(self._caption(column)) - 4, 0)
        name, color = column.name, self.colors.muted
        if column.findings:
            ways = (", ".join(column.findings), counted(len(column.findings), "finding"))
            labels = (f"{name}: {way}" for way in ways)
            name = next((label for label in labels if metrics.horizontalAdvance(label) <= row.width()), name)
            color = self.colors.error
        self.write(row, name, color, self.frame.small)

    def _aside_lines(self, column: Column) -> list[str]:
        if column.folded:
            return [f"+{column.folded}", "lines"]
        if column.name != START_DEVICE.name:
            return ["first use", "of weights"]
        return ["GPU start,", "uncounted"]

    def _paint_code(self, column: Column) -> None:
        frame, colors = self.frame, self.colors
        box = frame.code_box(column)
        edge = {"running": colors.accent, "stopped": colors.error}.get(column.state)
        if column.findings:
            edge = colors.error
        self.painter.setPen(QPen(QColor(edge), 1.5) if edge else Qt.PenStyle.NoPen)
        self.painter.setBrush(QColor(colors.selection if column.state == "running" else colors.window))
        self.painter.drawRoundedRect(box.adjusted(0, 1, 0, 0), 4, 4)
        row = QRectF(box.left() + PADDING, box.top() + PADDING / 2, box.width() - 2 * PADDING, frame.line)
        if column.is_aside:
            lines, font, color = self._aside_lines(column), frame.small, colors.muted
        else:
            lines, font = frame.code_lines(column), frame.code_font
            color = colors.muted if column.state == "ahead" else colors.text
        for number, line in enumerate(lines):
            self.write(row.translated(0, number * frame.line), line, color, font)
        row.moveBottom(box.bottom() - 2)
        self.write(row, self._caption(column), colors.muted, frame.small, Align.AlignRight)
        if self.scene.entry.script and not column.folded:
            self._paint_line_name(column, row)

    def _paint_column(self, column: Column) -> None:
        frame, colors = self.frame, self.colors
        top = frame.lanes["host"].top()
        area = frame.across(self.scene.ruler.span(column), top, frame.bottom - top)
        if column.name == START_DEVICE.name:
            if self.scene.axis == "step":
                self._paint_start(area)
            return
        box = frame.code_box(column)
        if self.scene.axis == "time":
            # A funnel leads from the code to the stretch of time that it took.
            self.painter.setPen(Qt.PenStyle.NoPen)
            self.painter.setBrush(translucent(colors.muted, 45 if self.scene.columns.index(column) % 2 else 22))
            corners = [box.bottomLeft(), box.bottomRight(), area.topRight(), area.topLeft()]
            self.painter.drawPolygon(QPolygonF(corners))
        else:
            top = box.bottom()
        self.rule(QLineF(round(area.left()), top, round(area.left()), frame.bottom), colors.border)

    def _paint_start(self, area: QRectF) -> None:
        """Starting the device has no curve, since the curves are counted from its end."""
        self.painter.fillRect(area, QBrush(translucent(self.colors.muted, 45), Qt.BrushStyle.BDiagPattern))
        if size := self.scene.entry.run.start_host_bytes:
            row = QRectF(
                area.left(), self.frame.lanes["host"].bottom() - self.frame.line, area.width(), self.frame.line
            )
            self.write(row, f"+{brief_bytes(size)}", self.colors.muted, self.frame.small, Align.AlignHCenter)

    def _paint_lane(self, place: Place, name: str, gpu: str | None = None) -> None:
        frame, colors, lane = self.frame, self.colors, self.frame.lane(place, gpu)
        label = QRectF(PADDING, 0, frame.left - 2 * PADDING, frame.line)
        label.moveCenter(QPointF(label.center().x(), lane.center().y()))
        self.write(label, name, self.color_of(place), frame.bold)
        if place == "disk":
            return
        self.rule(QLineF(lane.bottomLeft(), lane.bottomRight()), colors.border)
        # A lower lane has no room for figures beside its name. The table's heading gives the scale too.
        if lane.height() >= 3 * frame.line:
            label.moveTop(lane.top())
            self.write(label, brief_bytes(self.scene.top_bytes), colors.muted, frame.small, Align.AlignRight)
            label.moveBottom(lane.bottom() + frame.line / 3)
            self.write(label, "0", colors.muted, frame.small, Align.AlignRight)

    def _paint_clock(self) -> None:
        frame = self.frame
        for tick in range(1, _CLOCK_TICKS + 1):
            x = frame.x(tick / _CLOCK_TICKS) - 1
            self.rule(QLineF(x, frame.bottom, x, frame.bottom + 4), self.colors.muted)
            text = brief_seconds(self.scene.ruler.seconds * tick / _CLOCK_TICKS)
            self.write(
                QRectF(x - 84, frame.bottom + 2, 80, frame.line), text, self.colors.muted, frame.small, Align.AlignRight
            )
