"""Opens the files that were named, chosen or dropped together."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ckptscope.base.errors import Cancelled, CkptscopeError
from ckptscope.base.text import counted
from ckptscope.loading.script import is_script
from ckptscope.service import requests
from ckptscope.storage import sources
from ckptscope_gui.document import Document

if TYPE_CHECKING:
    from ckptscope_gui.desk import Desk

_SHOWN_FAILURES = 3
_numbers = itertools.count()


class Opening:
    """Takes its files one at a time, so that their tabs keep their order. The first that opens comes forward.

    `then` is called at the end, if any has opened. Each opening has a job slot of its own.
    """

    def __init__(self, desk: Desk, locations: Sequence[str], then: Callable[[], object] | None = None) -> None:
        self._desk, self._connection, self._then = desk, desk.connection, then
        self.slot = f"open {next(_numbers)}"
        named = list(dict.fromkeys(locations))
        self._comparisons = [] if self._connection.host else list(filter(_is_saved_comparison, named))
        self._scripts = list(filter(is_script, named))
        self._waiting = deque(location for location in named if location not in (*self._comparisons, *self._scripts))
        self._is_one_file = len(named) == 1
        self._has_shown_one = False
        self._failures: list[tuple[str, CkptscopeError]] = []

    def advance(self) -> None:
        """Starts on the next file that is not open already."""
        while self._waiting:
            location = self._waiting.popleft()
            if document := self._tab_of(location):
                self._return_to(document)
            else:
                self._open(location)
                return
        # Last, since a saved comparison or a script is shown in the workspace in front.
        for path in self._comparisons:
            self._desk.open_comparison(path)
        for path in self._scripts:
            self._desk.open_script(path)
        if self._then and self._has_shown_one:
            self._then()

    def _open(self, location: str) -> None:
        def opened(file: requests.Opened) -> None:
            if document := self._tab_of(location, file):
                self._return_to(document)
                self._connection.release(self._connection.service, file)
            else:
                self._desk.add(Document(self._connection, location, file), forward=not self._has_shown_one)
                self._has_shown_one = True
            self.advance()

        def failed(error: CkptscopeError) -> None:
            if isinstance(error, Cancelled):
                self._offer_the_rest()
            elif error.code == "is-a-run":
                forward, self._has_shown_one = not self._has_shown_one, True
                self._desk.runs.open(location, slot=self.slot, forward=forward, then=self.advance, on_error=failed)
            else:
                self._failures.append((location, error))
                self._show_failures()
                self.advance()

        self._connection.open_file(self._connection, location, opened, slot=self.slot, on_error=failed, unless_run=True)

    def _tab_of(self, location: str, file: requests.Opened | None = None) -> Document | None:
        """With `file`, also finds one that was opened by another name, as a folder is by its index or a shard."""
        for document in self._desk.workspaces:
            is_alike = file and not sources.is_url(location) and file.summary == document.file.summary
            if is_alike or document.is_at(location):
                return document
        return None

    def _return_to(self, document: Document) -> None:
        """Whoever asks for an open file again wants what it holds now."""
        if not self._has_shown_one:
            self._desk.bring_forward(document)
            self._has_shown_one = True
        document.reload_if_changed()

    def _offer_the_rest(self) -> None:
        if rest := [*self._waiting, *self._comparisons, *self._scripts]:
            note = f"Cancelled, with {counted(len(rest), 'more file')} still to open."
            self._desk.message.say("note", note, "Open the Rest", lambda: self._desk.open_locations(rest))

    def _show_failures(self) -> None:
        if self._is_one_file:
            self._desk.show_error(self._failures[0][1])
            return
        lines = [_naming(sources.base_name(location), str(error)) for location, error in self._failures]
        shown = lines[:_SHOWN_FAILURES]
        if len(lines) > _SHOWN_FAILURES:
            shown.append(f"{len(lines) - _SHOWN_FAILURES:,} more did not open; Copy Details lists them all.")
        self._desk.message.say("error", "\n".join(shown), details="\n".join(lines))


def _naming(name: str, message: str) -> str:
    return message if name in message else f"{name}: {message}"


def _is_saved_comparison(location: str) -> bool:
    if location.lower().endswith(".json") and os.path.isfile(location):
        from ckptscope.loading.reports import holds_comparison

        with contextlib.suppress(OSError, ValueError):
            return holds_comparison(location)
    return False
