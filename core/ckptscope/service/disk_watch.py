"""Tells whether opening a checkpoint again would give something else."""

from __future__ import annotations

import contextlib
import os

from ckptscope.base.errors import CkptscopeError
from ckptscope.model.checkpoint import SUFFIXES, Checkpoint
from ckptscope.service.requests import DiskState
from ckptscope.storage.sources import is_url
from ckptscope.storage.sources.descriptors import Version

# What may make up a folder's checkpoint. Logs, which grow all the time, are not among it.
_PARTS = (*SUFFIXES, ".index.json", ".distcp", ".metadata")


class DiskWatch:
    """Make it as soon as the checkpoint is open. A URL is never asked again, so it counts as unchanged."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._parts = self._list_parts()

    def state(self) -> DiskState:
        checkpoint = self._checkpoint
        if is_url(checkpoint.location):
            return "unchanged"
        if not os.path.exists(checkpoint.whole_location):
            return "deleted"
        try:
            for member in (each for file in checkpoint.with_companions() for each in file.family()):
                for source in member.sources:
                    source.check_in_place()
        except CkptscopeError as error:
            if error.code != "changed":
                raise
            return "changed"
        return "unchanged" if self._list_parts() == self._parts else "changed"

    def _list_parts(self) -> dict[str, Version]:
        """Covers what no open source does, such as a missing shard that arrives."""
        paths, location = set(self._checkpoint.files), self._checkpoint.whole_location
        if self._checkpoint.folder:
            paths.update(file for name, file in self._checkpoint.companions.items() if name.endswith(_PARTS))
        if (self._checkpoint.container.is_folder or self._checkpoint.folder) and not is_url(location):
            with contextlib.suppress(OSError):
                paths.update(os.path.join(location, name) for name in os.listdir(location) if name.endswith(_PARTS))
        parts = {}
        for path in filter(os.path.isfile, paths):
            with contextlib.suppress(OSError):
                parts[path] = Version.of(os.stat(path))
        return parts
