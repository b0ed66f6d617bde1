"""A plan over several devices, as a bar for each, and the advice when the GPUs cannot hold the model."""

from __future__ import annotations

from typing import NamedTuple

from PySide6.QtCore import QLineF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QFrame, QGridLayout, QSizePolicy, QWidget

from ckptscope.base.text import counted, printable
from ckptscope_gui.actions import Actions
from ckptscope_gui.memory.board import Entry
from ckptscope_gui.memory.traces import brief_bytes
from ckptscope_gui.theme import Theme, translucent
from ckptscope_gui.widgets import Text, column, plain_tip, row, scaled_font
from ckptscope_gui.wording import without_flags

_BAR_HEIGHT = 9
_BARS_IN_A_ROW = 4
_ON_TOP = "Activations and caches come on top."


class Share(NamedTuple):
    """What one bar shows. `size` is the device's room, and `peak` the most that the selected run held there."""

    device: str
    weights: int
    blocks: int
    size: int | None
    peak: int | None

    @property
    def fill(self) -> str:
        room = "" if self.size is None else f" of {brief_bytes(self.size)}"
        return f"{brief_bytes(self.weights)}{room}"

    @property
    def caption(self) -> str:
        return f"{self.fill} · {counted(self.blocks, 'block')}"


def shares_of(entry: Entry) -> list[Share]:
    if not (plan := entry.group.comparison.plan):
        return []
    peaks = {device: held.peak_bytes for device, held in entry.run.devices.items()}
    return [
        Share(device, share.weights_bytes, share.blocks, share.size_bytes, peaks.get(device))
        for device, share in plan.shares.items()
    ]


class DeviceBar(QWidget):
    """The weights as a share of the device's room, with a tick at the selected run's peak."""

    def __init__(self, share: Share, most_weights: int, theme: Theme) -> None:
        super().__init__()
        self.share, self._theme = share, theme
        # A device of unknown size is measured against the fullest.
        self._whole = max(share.size or most_weights, 1)
        self.setFixedHeight(self.fontMetrics().height() + _BAR_HEIGHT + 6)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        peak = "" if share.peak is None else f"\nThe tick is the selected run's peak, {brief_bytes(share.peak)}."
        self.setAccessibleName(printable(f"{share.device}: {share.caption}"))
        self.setToolTip(plain_tip(f"Weights planned for {share.device}: {share.caption}.{peak}"))

    def paintEvent(self, event: QPaintEvent) -> None:
        share, colors, line = self.share, self._theme.colors, self.fontMetrics().height()
        track = QRectF(0, line + 2, self.width() - 2, _BAR_HEIGHT)
        with QPainter(self) as painter:
            painter.setFont(scaled_font(self, 1, bold=True))
            painter.setPen(QColor(colors.text))
            left = painter.drawText(self.rect(), Qt.AlignmentFlag.AlignTop, printable(share.device)).width() + 8
            painter.setFont(self.font())
            metrics, room = self.fontMetrics(), self.width() - left
            caption = share.caption
            if metrics.horizontalAdvance(caption) > room:
                caption = metrics.elidedText(share.fill, Qt.TextElideMode.ElideRight, room)
            painter.drawText(self.rect().adjusted(left, 0, 0, 0), Qt.AlignmentFlag.AlignTop, caption)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            if share.size is not None:
                painter.setBrush(translucent(colors.muted, 55))
                painter.drawRoundedRect(track, 2, 2)
            painter.setBrush(self._theme.device_color(share.device))
            painter.drawRoundedRect(QRectF(0, track.top(), self._x(share.weights), _BAR_HEIGHT), 2, 2)
            if share.peak:
                is_over = share.size is not None and share.peak > share.size
                painter.setPen(QPen(QColor(colors.error if is_over else colors.text), 2))
                painter.drawLine(QLineF(self._x(share.peak), track.top() - 1, self._x(share.peak), track.bottom() + 1))

    def _x(self, size: int) -> float:
        return (self.width() - 2) * min(1.0, size / self._whole)


class PlanPanel(QFrame):
    """Hides itself when the selected run has neither a plan nor advice."""

    def __init__(self, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self.setObjectName("panel")
        self._theme = theme
        self.bars: list[DeviceBar] = []
        self._grid = QGridLayout()
        self._grid.setHorizontalSpacing(16)
        self._grid.setVerticalSpacing(2)
        self.copy_button = actions.button("copy_device_map")
        self.change_button = actions.button("choose_gpus", text="GPUs…")
        self.advice = Text()
        said = column(self._grid, self.advice)
        said.setSpacing(3)
        self._layout = row(said, self.change_button, self.copy_button, grow=said)
        self._layout.insertSpacing(1, 10)
        self._layout.setContentsMargins(8, 5, 5, 5)
        self.setLayout(self._layout)
        self.hide()

    def layout_height(self, width: int) -> int:
        return max(self._layout.totalHeightForWidth(width), self._layout.totalMinimumSize().height())

    def show_entry(self, entry: Entry | None) -> None:
        shares = shares_of(entry) if entry else []
        advice = entry.group.comparison.advice if entry else ()
        if shares != [bar.share for bar in self.bars]:
            self._show_bars(shares)
        self.copy_button.setVisible(bool(shares))
        self.advice.setText(without_flags(" ".join(advice)) or _ON_TOP)
        self.advice.setStyleSheet("" if advice else f"color: {self._theme.colors.muted}")
        self.setVisible(bool(shares or advice))

    def _show_bars(self, shares: list[Share]) -> None:
        for bar in self.bars:
            self._grid.removeWidget(bar)
            bar.hide()
            bar.deleteLater()
        most = max((share.weights for share in shares), default=0)
        self.bars = [DeviceBar(share, most, self._theme) for share in shares]
        for at, bar in enumerate(self.bars):
            self._grid.addWidget(bar, *divmod(at, _BARS_IN_A_ROW))
        for at in range(_BARS_IN_A_ROW):
            self._grid.setColumnStretch(at, 1 if at < len(shares) else 0)
