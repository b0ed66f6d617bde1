"""Paints what lies over a run's curves: arrows, chips, the GPU's capacity, and where the run stopped."""

from __future__ import annotations

from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QFont, QFontMetrics, QPen, QPolygonF

from ckptscope_gui.memory.backdrop import Align, Brush
from ckptscope_gui.memory.columns import Column
from ckptscope_gui.memory.frame import PADDING
from ckptscope_gui.memory.scene import Arrow, Chip, GpuLane, Place
from ckptscope_gui.memory.traces import brief_bytes
from ckptscope_gui.theme import translucent

_HEAD = 5
# A step that is narrower than this on the clock has no room for an arrow.
_NARROWEST = 14


class Marks(Brush):
    def paint(self) -> None:
        scene = self.scene
        for lane in scene.gpu_lanes if scene.has_gpu else ():
            self._paint_capacity(lane)
        self._paint_key()
        for column in scene.columns:
            area = self.frame.across(scene.ruler.span(column), 0, 0)
            if area.width() >= _NARROWEST:
                self._paint_arrows(area, scene.arrows(column))
                self._paint_chips(area, scene.chips(column))
            if column.state == "stopped":
                self._paint_stop(column)

    def _y(self, lane: QRectF, size: float) -> float:
        return lane.bottom() - lane.height() * min(1.0, size / self.scene.top_bytes)

    def _label(self, corner: QPointF, text: str, color: str, font: QFont) -> None:
        """Text on a patch of the background, so that it can be read over a curve."""
        area = QRectF(corner.x(), corner.y(), QFontMetrics(font).horizontalAdvance(text) + 4, self.frame.line)
        area.moveRight(min(area.right(), self.frame.x(1)))
        self.painter.fillRect(area, translucent(self.colors.surface, 190))
        self.write(area, text, color, font, Align.AlignHCenter)

    def _paint_capacity(self, gpu: GpuLane) -> None:
        if gpu.capacity is None:
            return
        lane = self.frame.lane("gpu", gpu.device)
        y = round(self._y(lane, gpu.capacity))
        self.rule(QLineF(lane.left(), y, lane.right(), y), self.colors.muted, Qt.PenStyle.DashLine)
        has_room_above = y - lane.top() > self.frame.line
        top = y - self.frame.line - 1 if has_room_above else y + 2
        self._label(QPointF(lane.left() + 2, top), self.scene.capacity_label(gpu), self.colors.muted, self.frame.small)

    def _paint_key(self) -> None:
        """Names the lines other than the filled one, and marks a prediction in both lanes."""
        scene, frame = self.scene, self.frame
        noticeable = scene.top_bytes / 20
        points = scene.entry.trace.points
        keys: dict[Place, list[str]] = {"host": [], "gpu": []}
        if scene.entry.trace.maps_the_file:
            keys["host"].append("dotted: mapped from the file")
        if any(point.reserved - point.gpu > noticeable for point in points):
            keys["gpu"].append("dotted: reserved")
        if scene.ghost:
            pinned = scene.ghost.run.strategy
            keys["host"].append(f"grey: {pinned}" if scene.axis == "time" else f"grey: the peaks of {pinned}")
        for place in ("host", "gpu") if scene.has_gpu else ("host",):
            words = ["PREDICTED", *keys[place]] if scene.entry.is_predicted else keys[place]
            if words:
                color = self.colors.warning if scene.entry.is_predicted else self.colors.muted
                self._label(QPointF(frame.x(1), frame.lanes[place].top() + 2), " · ".join(words), color, frame.small)

    def _paint_arrows(self, area: QRectF, arrows: list[Arrow]) -> None:
        """Two arrows between the same lanes share the column's width."""
        crossing = [arrow for arrow in arrows if arrow.source != "disk"]
        for arrow in arrows:
            share = QRectF(area)
            if arrow in crossing:
                share.setWidth(area.width() / len(crossing))
                share.translate(share.width() * crossing.index(arrow), 0)
            self._paint_arrow(share, arrow)

    def _paint_arrow(self, area: QRectF, arrow: Arrow) -> None:
        frame, lanes = self.frame, self.frame.lanes
        reach = min(1.3 * frame.line, lanes["host"].height() / 4)
        if arrow.source == "disk":
            top, ends, middle = lanes["disk"].top() + 3, [lanes["host"].top() + reach / 2], lanes["disk"].center().y()
        else:
            top = lanes["host"].bottom() - reach
            ends = [frame.lane("gpu", gpu).top() + reach for gpu in arrow.gpus] or [lanes["gpu"].top() + reach]
            middle = (lanes["host"].bottom() + lanes["gpu"].top()) / 2
        # One shaft, with a head in each lane that it feeds.
        tail, tips = (max(ends), [top]) if arrow.source == "gpu" else (top, sorted(ends))
        back = 1.6 * _HEAD if arrow.source == "gpu" else -1.6 * _HEAD
        x = area.left() + min(16, area.width() / 2)
        color = self.colors.error if arrow.is_waste else self.colors.text
        self.painter.setPen(QPen(QColor(color), 2.2))
        self.painter.drawLine(QPointF(x, tail), QPointF(x, tips[-1] + back))
        self.painter.setPen(Qt.PenStyle.NoPen)
        self.painter.setBrush(QColor(color))
        for tip in tips:
            head = [QPointF(x, tip), QPointF(x - _HEAD, tip + back), QPointF(x + _HEAD, tip + back)]
            self.painter.drawPolygon(QPolygonF(head))
        room = QRectF(x + PADDING, middle - frame.line / 2, area.right() - x - PADDING + 8, frame.line)
        size = brief_bytes(arrow.size)
        for text in (f"{size} {arrow.words}", f"{size} {arrow.word}", size):
            if QFontMetrics(frame.bold).horizontalAdvance(text) <= room.width():
                self.write(room, text, color, frame.bold)
                break

    def _paint_chips(self, area: QRectF, chips: list[Chip]) -> None:
        frame, colors = self.frame, self.colors
        # How far left the chips have come, by the bottom of their lane.
        right: dict[float, float] = {}
        for chip in chips:
            width = QFontMetrics(frame.bold).horizontalAdvance(chip.text) + 2 * PADDING
            floor = frame.lane(chip.place, chip.gpu).bottom()
            box = QRectF(
                right.get(floor, area.right() - PADDING) - width, floor - frame.line - 6, width, frame.line + 2
            )
            if box.left() < area.left():
                continue
            right[floor] = box.left() - 3
            color = {"plain": self.color_of(chip.place), "empty": colors.muted, "waste": colors.error}[chip.tone]
            self.painter.setPen(QPen(QColor(color), 1))
            self.painter.setBrush(QColor(colors.surface))
            self.painter.drawRoundedRect(box, 4, 4)
            self.write(box, chip.text, color, frame.bold, Align.AlignHCenter)

    def _paint_stop(self, column: Column) -> None:
        scene, frame = self.scene, self.frame
        points = [p for p in scene.entry.trace.points if column.seconds.start <= p.time <= column.seconds.end]
        place: Place = "gpu" if scene.has_gpu and any(point.gpu for point in points) else "host"
        gpu = scene.fullest_lane(points)
        points, lane = [point.on(gpu.device) for point in points], frame.lane(place, gpu.device)
        if scene.entry.is_predicted or not points:
            span = scene.ruler.span(column)
            x, size = frame.x(span.start + span.length / 2), gpu.capacity or 0
        else:
            x, size = frame.x(scene.ruler.place(points[-1].time)), max(getattr(point, place) for point in points)
        x, y = min(x, frame.x(1) - _HEAD), self._y(lane, size)
        self.painter.setPen(QPen(QColor(self.colors.error), 2.5))
        self.painter.drawLines([QLineF(x - 5, y - 5, x + 5, y + 5), QLineF(x - 5, y + 5, x + 5, y - 5)])
        top = y + PADDING if y + PADDING + frame.line < lane.bottom() else y - PADDING - frame.line
        self._label(QPointF(x + PADDING, top), scene.stop_label, self.colors.error, frame.bold)
