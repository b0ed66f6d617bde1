"""Files that are dragged over the window: shows where they would land, and takes them."""

from __future__ import annotations

from dataclasses import replace

from PySide6.QtCore import QMimeData, QPoint, QRect, Qt
from PySide6.QtGui import QDropEvent, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QWidget

from ckptscope.base.text import printable, shorten
from ckptscope.loading.script import is_script, read_script
from ckptscope.storage import sources
from ckptscope_gui.desk import Desk
from ckptscope_gui.theme import translucent
from ckptscope_gui.widgets import scaled_font
from ckptscope_gui.workspace import Workspace


def dropped_locations(data: QMimeData) -> list[str]:
    if data.hasUrls():
        named = [url.toLocalFile() if url.isLocalFile() else url.toString() for url in data.urls()]
        return list(filter(None, named))
    return list(filter(sources.is_url, map(str.strip, data.text().splitlines())))


class DropTarget(QWidget):
    """Covers the desk during a drag, which also keeps text boxes from taking the drop as text."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._desk = desk
        self.zone, self.caption = QRect(), ""
        self.hide()

    def follow(self, event: QDropEvent) -> None:
        """Takes an event of the window, as a drag enters or moves."""
        if not (locations := dropped_locations(event.mimeData())):
            event.ignore()
            return
        _accept_as_copy(event)
        self.setGeometry(self._desk.rect())
        name = printable(shorten(sources.base_name(locations[0]), 40))
        if space := self._diffing(event, locations):
            self.zone = self._area_of(space.tabs)
            self.caption = f"Drop to diff against {name}"
        else:
            self.zone = self.rect().adjusted(6, 2, -6, -2)
            self.caption = f"Drop to open {name}" if len(locations) == 1 else f"Drop to open {len(locations):,} files"
            if len(locations) == 1 and is_script(locations[0]):
                self.caption = f"Drop to add {name}. It runs only when you click Run."
        self.setAccessibleName(self.caption)
        self.show()
        self.raise_()
        self.update()

    def take(self, event: QDropEvent) -> None:
        self.hide()
        if not (locations := dropped_locations(event.mimeData())):
            return
        _accept_as_copy(event)
        if space := self._diffing(event, locations):
            space.diff.compare_with(locations[0])
        else:
            self.open_from_here(locations)

    def open_from_here(self, locations: list[str]) -> None:
        """Opens what this machine's desktop handed over, which a host may not be able to reach."""
        if self._are_in_reach(locations):
            self._desk.open_locations(locations)
        elif all(map(is_script, locations)):
            for path in locations:
                self._send_script(path)
        else:
            self._offer_to_disconnect(locations)

    def _send_script(self, path: str) -> None:
        """The host lacks the file, so its text becomes code as if typed."""
        desk = self._desk
        desk.connection.jobs.start(f"script {path}", lambda _: replace(read_script(path), path=""), desk.add_script)

    def _are_in_reach(self, locations: list[str]) -> bool:
        return not self._desk.connection.host or all(map(sources.is_url, locations))

    def _diffing(self, event: QDropEvent, locations: list[str]) -> Workspace | None:
        """The workspace whose Diff page is under a single dragged file."""
        space = self._desk.current
        if space is None or space.tabs.current != "Diff" or len(locations) > 1 or not self._are_in_reach(locations):
            return None
        if is_script(locations[0]):
            return None
        pointer = self._desk.mapFrom(self.window(), event.position().toPoint())
        return space if self._area_of(space.tabs).contains(pointer) else None

    def _area_of(self, widget: QWidget) -> QRect:
        return QRect(widget.mapTo(self._desk, QPoint()), widget.size())

    def _offer_to_disconnect(self, locations: list[str]) -> None:
        desk = self._desk

        def open_here() -> None:
            if desk.may_lose_edits("Disconnect"):
                desk.connection.disconnect_host()
                desk.open_locations(locations)

        what, them = ("That file is", "It") if len(locations) == 1 else ("Those files are", "Them")
        warning = f"{what} on this machine, and the window is working on {desk.connection.host}."
        desk.message.say("warning", warning, f"Disconnect and Open {them}", open_here)

    def paintEvent(self, event: QPaintEvent) -> None:
        colors = self._desk.theme.colors
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(translucent(colors.accent, 255), 2, Qt.PenStyle.DashLine))
            painter.setBrush(translucent(colors.selection, 240))
            painter.drawRoundedRect(self.zone.adjusted(1, 1, -1, -1), 12, 12)
            painter.setPen(colors.text)
            painter.setFont(scaled_font(self, 1.6))
            painter.drawText(self.zone, Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap, self.caption)


def _accept_as_copy(event: QDropEvent) -> None:
    """Accepting a move would let the file manager delete the original."""
    event.setDropAction(Qt.DropAction.CopyAction)
    event.accept()
