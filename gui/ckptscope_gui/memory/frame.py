"""Where the parts of a run's picture lie, in pixels."""

from __future__ import annotations

from PySide6.QtCore import QRectF, QSize
from PySide6.QtGui import QFont, QFontDatabase, QFontMetrics

from ckptscope.base.text import printable
from ckptscope_gui.memory.columns import Column, Span
from ckptscope_gui.memory.scene import Place, Scene

PADDING = 6
_MOST_CODE_LINES = 5
_BETWEEN_GPUS = 5


class Frame:
    """From the top: the code, the disk, the host, each GPU, and a clock if the axis is time."""

    def __init__(self, scene: Scene, size: QSize, font: QFont) -> None:
        self.font, self.small, self.bold = QFont(font), QFont(font), QFont(font)
        self.small.setPointSizeF(font.pointSizeF() * 0.9)
        self.bold.setBold(True)
        self.code_font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
        self.code_font.setPointSizeF(font.pointSizeF() * 0.95)
        self.line = QFontMetrics(font).height()
        self.left = QFontMetrics(self.small).horizontalAdvance("8888 MiB") + 2 * PADDING
        self.width = max(1, size.width() - self.left - PADDING)
        # Under the code stands the step's time, which a prediction lacks.
        caption_lines = 0 if scene.entry.is_predicted else 1
        self._most_lines = max(3, min(_MOST_CODE_LINES, size.height() // (4 * self.line))) - caption_lines
        code_lines = max((len(self.code_lines(column)) for column in scene.columns if not column.is_aside), default=1)
        self.code_height = (max(code_lines, 2) + caption_lines) * self.line + PADDING
        disk = self._strip(self.code_height, self.line + PADDING)
        bottom = size.height() - (self.line + PADDING if scene.axis == "time" else PADDING)
        count = len(scene.gpu_lanes)
        if scene.has_gpu:
            gaps = self.line + PADDING + (count - 1) * _BETWEEN_GPUS
            height = max(1, (bottom - disk.bottom() - gaps) / (count + 1))
            all_gpus = count * height + (count - 1) * _BETWEEN_GPUS
            host, gpu = self._strip(disk.bottom(), height), self._strip(bottom - all_gpus, all_gpus)
        else:
            height = 0
            host, gpu = self._strip(disk.bottom(), max(1, bottom - disk.bottom())), self._strip(bottom, 0)
        self.lanes: dict[Place, QRectF] = {"disk": disk, "host": host, "gpu": gpu}
        self._gpus = {
            lane.device: self._strip(gpu.top() + at * (height + _BETWEEN_GPUS), height)
            for at, lane in enumerate(scene.gpu_lanes)
        }
        self.bottom = bottom

    def lane(self, place: Place, gpu: str | None = None) -> QRectF:
        """One GPU's part of the GPU lane, if it has one of its own; otherwise all of `place`."""
        return self._gpus.get(gpu, self.lanes[place]) if place == "gpu" else self.lanes[place]

    def _strip(self, top: float, height: float) -> QRectF:
        return QRectF(self.left, round(top), self.width, round(height))

    def x(self, share: float) -> float:
        return self.left + share * self.width

    def across(self, span: Span, top: float, height: float) -> QRectF:
        return QRectF(self.x(span.start), top, span.length * self.width, height)

    def code_box(self, column: Column) -> QRectF:
        return self.across(column.box, 0, self.code_height).adjusted(1.5, 0, -1.5, 0)

    def code_lines(self, column: Column) -> list[str]:
        """The column's code, broken after brackets and commas to fit its box, and cut if it is still too long."""
        letter = QFontMetrics(self.code_font).horizontalAdvance("m")
        room = max(8, int((column.box.length * self.width - 2 * PADDING - 3) // letter))
        lines = []
        for line in map(printable, column.code.split("\n")):
            while len(line) > room:
                cut = _break_in(line, room)
                lines.append(line[:cut].rstrip())
                line = "  " + line[cut:].lstrip()
            lines.append(line)
        if len(lines) > self._most_lines:
            lines[self._most_lines - 1 :] = [lines[self._most_lines - 1][: room - 2] + " …"]
        return lines


def _break_in(line: str, room: int) -> int:
    """Where to end a line that is too long: at the best kind of place that leaves a fair share on it."""
    for mark in (", ", "(", " ", "=", ".", "_"):
        if (at := line.rfind(mark, room // 3, room + len(mark) - 1)) >= 0 and line[at + 1 :] != ")":
            return at + 1
    return room
