"""The top of the window: the files' tabs, and the controls of the file in front."""

from __future__ import annotations

from typing import TYPE_CHECKING

from PySide6.QtCore import QEvent, QSize
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QSizePolicy, QWidget

from ckptscope_gui.controls import Controls

if TYPE_CHECKING:
    from ckptscope_gui.run.page import RunControls

_GAP = 12
_LINE_GAP = 4
# Tabs that want more than this may be squeezed to it, which beats taking a second line.
_ENOUGH_FOR_TABS = 420


class TopRow(QWidget):
    """One line where there is room. With less, the controls drop their captions, and then take a second line."""

    def __init__(self, tabs: QWidget) -> None:
        super().__init__()
        self._tabs = tabs
        self._controls: Controls | RunControls | None = None
        tabs.setParent(self)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def show_controls(self, controls: Controls | RunControls | None) -> None:
        if self._controls and self._controls is not controls:
            self._controls.hide()
        self._controls = controls
        if controls:
            controls.show()
        self.setVisible(controls is not None)
        self._arrange()

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.LayoutRequest:
            self._arrange()
        return super().event(event)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._arrange()

    def _arrange(self) -> None:
        if not (controls := self._controls):
            return
        width, tabs = self.width(), self._tabs.sizeHint()
        beside_tabs = width - _GAP - min(tabs.width(), _ENOUGH_FOR_TABS)
        is_one_line = controls.width_needed(brief=True) <= beside_tabs
        room = width - _GAP - tabs.width() if is_one_line else width
        is_brief = controls.width_needed(brief=False) > room
        controls.set_brief(is_brief)
        line = max(tabs.height(), controls.sizeHint().height())
        if is_one_line:
            start = width - controls.width_needed(brief=is_brief)
            self._tabs.setGeometry(0, 0, start - _GAP, line)
            controls.setGeometry(start, 0, width - start, line)
        else:
            self._tabs.resize(QSize(width, line))
            controls.setGeometry(0, line + _LINE_GAP, width, line)
        self.setFixedHeight(controls.geometry().bottom() + 1)
