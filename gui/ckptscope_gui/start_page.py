"""What the window shows with no file: a drop target, recent files and the sample."""

from __future__ import annotations

import functools
from collections.abc import Callable

from PySide6.QtCore import Qt
from PySide6.QtGui import QIcon
from PySide6.QtWidgets import QFrame, QLabel, QWidget

from ckptscope.base.text import printable, shorten
from ckptscope.storage import sources
from ckptscope_gui.actions import Actions
from ckptscope_gui.widgets import STRETCH, Text, button, column, plain_tip, row, scaled_font
from ckptscope_resources import APP_ICON

_SHOWN_RECENT = 5


class StartPage(QWidget):
    def __init__(self, actions: Actions, open_location: Callable[[str], None]) -> None:
        super().__init__()
        self._open_location = open_location
        logo = QLabel()
        logo.setPixmap(QIcon(str(APP_ICON)).pixmap(72, 72))
        self._title = Text()
        self._title.setFont(scaled_font(self, 1.7))
        hint = Text(
            "A .pth, .pt, .ckpt or .safetensors file, a folder of shards, a whole run, or the .py that loads one.\n"
            "Opening never changes it, and never runs its code.",
            muted=True,
        )
        self._recent_title = Text("Recent", muted=True)
        for label in (logo, self._title, hint, self._recent_title):
            label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.sample_button = actions.button("sample")
        buttons = row(
            STRETCH,
            button("Open…", actions["open"].trigger, primary=True),
            self.sample_button,
            actions.button("connect_host"),
            STRETCH,
        )
        self._recent = column()
        self._recent.setSpacing(0)
        inside = column(
            STRETCH,
            logo,
            self._title,
            hint,
            buttons,
            Text(),
            self._recent_title,
            row(STRETCH, self._recent, STRETCH),
            STRETCH,
        )
        inside.setSpacing(12)
        frame = QFrame()
        frame.setObjectName("drop")
        frame.setLayout(inside)
        self.setLayout(layout := column(frame))
        layout.setContentsMargins(24, 16, 24, 8)

    def refresh(self, recent: list[str], host: str) -> None:
        self._title.setText(f"Open a checkpoint on {host}" if host else "Drop checkpoints here")
        while (item := self._recent.takeAt(0)) and (widget := item.widget()):
            widget.hide()
            widget.deleteLater()
        shown = recent[:_SHOWN_RECENT]
        self._recent_title.setVisible(bool(shown))
        for location in shown:
            name = printable(shorten(sources.base_name(location), 70)).replace("&", "&&")
            link = button(name, functools.partial(self._open_location, location))
            link.setFlat(True)
            link.setToolTip(plain_tip(printable(location)))
            self._recent.addWidget(link)
