"""The account that a save keeps of what it changes, warns of and leaves out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ckptscope.saving.results import Remarks, SaveResult

WHOLE_FILE = "(top level)"


class Reason(NamedTuple):
    """Why something is left out. `is_asked` says that the user's options chose to lose it."""

    text: str
    is_asked: bool = False
    # Said instead of whatever holds a tensor, so that those are not buried among settings.
    text_for_tensors: str = ""


DROPPED_OPTIMIZER = Reason("Dropped the optimizer", is_asked=True)


class Ledger:
    def __init__(self) -> None:
        self.changes, self.notes, self._left_out = Remarks(), Remarks(), Remarks()
        self._subtree = ""

    @contextlib.contextmanager
    def within(self, subtree: str) -> Iterator[None]:
        """Names are given relative to `subtree`, and entered as the source has them."""
        self._subtree = subtree
        try:
            yield
        finally:
            self._subtree = ""

    def change(self, text: str, name: str) -> None:
        self.changes.add(text, ".".join(filter(None, (self._subtree, name))))

    def leave_out(self, reason: Reason, name: str, *, holds_tensors: bool = False) -> None:
        text = reason.text_for_tensors if holds_tensors and reason.text_for_tensors else reason.text
        name = ".".join(filter(None, (self._subtree, name))) or WHOLE_FILE
        if reason.is_asked:
            self._left_out.add(text, name)
        else:
            self._left_out.warn(text, name)
            self.notes.warn(text, name)

    def entered_in(self, result: SaveResult) -> SaveResult:
        left_out = self._left_out.frozen()
        changes = (*left_out, *self.changes.frozen())
        return replace(result, left_out=left_out, changes=changes, notes=self.notes.frozen())
