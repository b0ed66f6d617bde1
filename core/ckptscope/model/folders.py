"""A folder that is one checkpoint: weights, and beside them an optimizer, RNG states or other variants."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from ckptscope.base.errors import CkptscopeError, changed
from ckptscope.base.jobs import Job
from ckptscope.storage.sources import base_name, redact

if TYPE_CHECKING:
    from ckptscope.model.checkpoint import Checkpoint, Problem

CompanionRole = Literal[
    "optimizer",
    "scheduler",
    "gradient scaler",
    "RNG",
    "training arguments",
    "data position",
    "custom state",
    "model",
    "rank shard",
    "variant",
    "other",
]
# Neither resuming nor a plain from_pretrained reads these.
UNREAD_ROLES: tuple[CompanionRole, ...] = ("training arguments", "variant", "other")


class Companion(NamedTuple):
    """A saved state beside the weights. `file` is its path in the folder. It has a `checkpoint` or an `error`."""

    file: str
    role: CompanionRole
    checkpoint: Checkpoint | None
    error: CkptscopeError | None = None


class Listing(NamedTuple):
    """What a folder holds, by paths with forward slashes. `apart` are subfolders that are no part of the checkpoint."""

    files: list[str]
    folders: list[str]
    apart: list[str]


class Folder:
    """Its companions are opened when they are first asked for, so whatever wants only the weights pays nothing."""

    def __init__(
        self,
        opened_as: str,
        listing: Listing,
        list_again: Callable[[], Listing],
        open_companions: Callable[[Job], list[Companion]],
    ) -> None:
        # For a URL, `opened_as` may hold credentials: never show or store it.
        self.opened_as, self.location = opened_as, redact(opened_as)
        self.listing, self._list_again = listing, list_again
        # The subfolders whose weights the checkpoint has, each under its name.
        self.components: list[str] = []
        # What the folder lacks as a whole. Unlike a checkpoint's own problems, these stop no copy.
        self.problems: list[Problem] = []
        self._open_companions, self._lock = open_companions, threading.Lock()
        self._companions: list[Companion] | None = None

    @property
    def name(self) -> str:
        return base_name(self.location)

    def companions(self, job: Job | None = None) -> list[Companion]:
        with self._lock:
            if self._companions is None:
                self._companions = self._open_companions(job or Job())
            return self._companions

    @property
    def opened(self) -> list[Checkpoint]:
        """The companions that are open by now."""
        return [companion.checkpoint for companion in self._companions or () if companion.checkpoint]

    def check_unchanged(self, replacing: str = "") -> None:
        for checkpoint in self.opened:
            checkpoint.check_unchanged(replacing)

    def check_same_files(self) -> None:
        """Raises if a file has come or gone since the folder was opened."""
        if self._list_again() != self.listing:
            raise changed(self.location)

    def close(self) -> None:
        for checkpoint in self.opened:
            checkpoint.close()
