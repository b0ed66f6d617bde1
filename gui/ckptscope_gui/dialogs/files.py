"""Choosing a path: the system's dialog on this machine, and our own for a server."""

from __future__ import annotations

import posixpath
from collections.abc import Callable

from PySide6.QtWidgets import QFileDialog, QLineEdit, QWidget

from ckptscope.base.errors import UsageError
from ckptscope.base.text import format_bytes
from ckptscope.model.checkpoint import SUFFIXES
from ckptscope.service import requests
from ckptscope_gui.connection import Connection
from ckptscope_gui.dialogs.base import FormDialog
from ckptscope_gui.widgets import Table, button, named, row

_PATTERNS = f"*{' *'.join(SUFFIXES)} *.gguf *.json"
CHECKPOINTS = f"Checkpoints ({_PATTERNS});;All files (*)"
_OPENABLE = f"Checkpoints and scripts ({_PATTERNS} *.py);;Python scripts (*.py);;All files (*)"
OnChosen = Callable[[str], object]


class RemoteBrowser(FormDialog):
    """With no name typed, accepting chooses the folder that is shown."""

    def __init__(
        self, parent: QWidget, connection: Connection, title: str, start: str, name: str | None, chosen: OnChosen
    ) -> None:
        super().__init__(parent, f"{title} on {connection.host}", "Open" if name is None else "Save", 640)
        self._connection, self._needs_name = connection, name is not None
        self.listing = requests.Listing(start, start, ())
        self.folder, self.name, self.table = named(QLineEdit(), "Folder"), QLineEdit(name or ""), Table("Files")
        self.table.setMinimumHeight(300)
        self.add("Folder", row(self.folder, button("Up", lambda: self.go(self.listing.parent))))
        self.form.addRow(self.table)
        self.add("Name", self.name)
        self.accept_button.setDefault(False)
        self.folder.returnPressed.connect(lambda: self.go(self.folder.text()))
        self.name.returnPressed.connect(self.accept_button.click)
        self.table.itemClicked.connect(self._pick)
        self.table.itemActivated.connect(self._enter)
        self.finished.connect(lambda: connection.jobs.abandon("browse"))
        self.accepted.connect(lambda: chosen(posixpath.join(self.listing.path, self.name.text().strip())))
        self.go(start)

    def go(self, path: str) -> None:
        self._connection.ask("browse", requests.ListFolder(path), self._show, on_error=self.complain)

    def _show(self, listing: requests.Listing) -> None:
        self.listing = listing
        self.complain(None)
        self.folder.setText(listing.path)
        self.table.clear()
        rows = [(f"{e.name}/", "") if e.is_folder else (e.name, format_bytes(e.size)) for e in listing.entries]
        self.table.show_rows(("Name", "Size"), rows)

    def _pick(self) -> None:
        entry = self.listing.entries[self.table.current_row()]
        if not (entry.is_folder and self._needs_name):
            self.name.setText(entry.name)

    def _enter(self) -> None:
        entry = self.listing.entries[self.table.current_row()]
        if entry.is_folder:
            self.name.setText(self.name.text() if self._needs_name else "")
            self.go(posixpath.join(self.listing.path, entry.name))
        else:
            self._pick()
            self.accept_button.click()

    def commit(self) -> None:
        if self._needs_name and not self.name.text().strip():
            raise UsageError("Type a name for the copy.")


def choose_existing(
    parent: QWidget, connection: Connection, title: str, start: str, chosen: OnChosen, kinds: str = CHECKPOINTS
) -> None:
    """Asks for a file, or with empty `kinds` a folder. An empty `start` means the usual place."""
    if connection.host:
        RemoteBrowser(parent, connection, title, start or "~", None, chosen).open()
    elif path := (
        QFileDialog.getOpenFileName(parent, title, start, kinds)[0]
        if kinds
        else QFileDialog.getExistingDirectory(parent, title, start)
    ):
        chosen(path)


def choose_several(
    parent: QWidget, connection: Connection, title: str, start: str, chosen: Callable[[list[str]], object]
) -> None:
    """Asks for any number of files. A server's browser gives one at a time."""
    if connection.host:
        choose_existing(parent, connection, title, start, lambda path: chosen([path]))
    elif paths := QFileDialog.getOpenFileNames(parent, title, start, _OPENABLE)[0]:
        chosen(paths)


def choose_destination(parent: QWidget, connection: Connection, start: str, name: str, chosen: OnChosen) -> None:
    """Replacing is confirmed later, when the service finds that the name is taken."""
    if connection.host:
        RemoteBrowser(parent, connection, "Save", start, name, chosen).open()
        return
    suggestion, unasked = posixpath.join(start, name), QFileDialog.Option.DontConfirmOverwrite
    if path := QFileDialog.getSaveFileName(parent, "Save the Copy", suggestion, "All files (*)", options=unasked)[0]:
        chosen(path)
