"""The main window: puts the desk, the commands and the status bar together, and takes drops."""

from __future__ import annotations

import traceback
from types import TracebackType

from PySide6.QtCore import QMargins, QRect, QTimer
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDragLeaveEvent, QDragMoveEvent, QDropEvent, QIcon
from PySide6.QtWidgets import QDialog, QMainWindow

from ckptscope.base.errors import exhausted
from ckptscope.base.text import printable
from ckptscope.service.requests import Service
from ckptscope_gui.actions import Actions
from ckptscope_gui.commands import MENUS
from ckptscope_gui.connection import Connection
from ckptscope_gui.desk import Desk
from ckptscope_gui.drops import DropTarget
from ckptscope_gui.settings import Settings
from ckptscope_gui.status_bar import StatusBar
from ckptscope_gui.theme import Theme
from ckptscope_resources import APP_ICON

# Starting torch takes a core for a second or two, so the first tree gets a head start.
_DEVICE_SEARCH_DELAY_MS = 400
# Room for a title bar, whose true size is known only once the window shows.
_FRAME = QMargins(0, 32, 0, 0)


class MainWindow(QMainWindow):
    def __init__(self, service: Service, python: str | None = None) -> None:
        super().__init__()
        self.setAcceptDrops(True)
        self.settings = Settings()
        self.theme = Theme(self.settings.text("theme"), self)
        self.connection = Connection(service, self.settings, python, self)
        self.commands = Actions(self.theme, self)
        self.desk = Desk(self.connection, self.commands, self.theme)
        self.commands.install(self.menuBar(), MENUS, self.desk)
        self.setCentralWidget(self.desk)
        self.drops = DropTarget(self.desk)
        self.status = StatusBar(self.commands)
        self.setStatusBar(self.status)
        self.setWindowIcon(QIcon(str(APP_ICON)))
        self.resize(1280, 800)
        self.restoreGeometry(self.settings.state("geometry"))
        self._fit_the_screen()

        self.theme.apply()  # Last, or each widget would be styled again whenever it got a new parent.

        self._unexpected: QDialog | None = None
        self.desk.changed.connect(self._follow_desk)
        self._follow_desk()
        self._device_search = QTimer(self, singleShot=True)
        self._device_search.timeout.connect(self.connection.find_devices)
        self._device_search.start(_DEVICE_SEARCH_DELAY_MS)

    def _fit_the_screen(self) -> None:
        """At a scale of 2, a 1920x1080 screen is smaller than the usual size, and than one stored at another scale."""
        room = self.screen().availableGeometry().marginsRemoved(_FRAME)
        size = self.size().boundedTo(room.size())
        if size != self.size() and not self.isMaximized() and not self.isFullScreen():
            fitted = QRect(room.topLeft(), size)
            fitted.moveCenter(room.center())
            self.setGeometry(fitted)

    def open_location(self, location: str) -> None:
        """Opens a checkpoint, a folder, a URL or a saved comparison."""
        self.desk.open_location(location)

    def _follow_desk(self) -> None:
        space, host = self.desk.current, self.connection.host
        name, summary = (space.document.name, str(space.document.file.summary)) if space else ("", "")
        if page := self.desk.run_page:
            name, summary = page.run.name, page.run.summary
        title = " – ".join(filter(None, (name, host, "ckptscope")))
        self.setWindowTitle(printable(title).replace("[*]", "[*][*]"))
        self.status.show_state(summary, host, self.desk.progress())
        self.commands.refresh()

    def show_unexpected(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """An exception hook. Only the first of a burst is shown, since one in painting would repeat for ever."""
        from ckptscope_gui.dialogs.reports import TextDialog

        if shortage := exhausted(error):
            self.desk.show_error(shortage)
        elif self._unexpected is None:
            lead = "ckptscope hit a bug. Your files are unchanged, and you can carry on. Please report these details."
            self._unexpected = TextDialog(
                self, "Unexpected Error", lead, "".join(traceback.format_exception(kind, error, trace))
            )
            self._unexpected.finished.connect(lambda: setattr(self, "_unexpected", None))
            self._unexpected.show()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        self.drops.follow(event)

    def dragMoveEvent(self, event: QDragMoveEvent) -> None:
        self.drops.follow(event)

    def dragLeaveEvent(self, event: QDragLeaveEvent) -> None:
        self.drops.hide()

    def dropEvent(self, event: QDropEvent) -> None:
        self.drops.take(event)

    def closeEvent(self, event: QCloseEvent) -> None:
        if event.spontaneous() and not self.desk.may_close():
            event.ignore()
            return
        self._device_search.stop()
        self.settings.set("geometry", self.saveGeometry())
        self.desk.remember_layout()
        self.connection.close()
