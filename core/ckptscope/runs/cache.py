"""Keeps records in the user's cache folder. Whatever goes wrong there only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import threading
import time
import zlib

import ckptscope
from ckptscope.base import system
from ckptscope.runs.candidates import Stamp
from ckptscope.runs.records import Figures, Record, RowFacts

# Raise it when a record's fields or their meaning change.
_LAYOUT = 3
_MOST_BYTES = 256 << 20
_MOST_IN_MEMORY = 2000
# A file system's clock ticks, and a file that changes twice within a tick keeps its stamp.
_COARSE_TICK_SECONDS, _FINE_TICK_SECONDS = 2.0, 0.02


def _may_change_unseen(stamp: Stamp) -> bool:
    tick = _COARSE_TICK_SECONDS if stamp.modified.is_integer() else _FINE_TICK_SECONDS
    return abs(time.time() - stamp.modified) < tick


def _decoded(packed: bytes) -> Record:
    """zlib's checksum has vouched for the fields, and `codec` would take several times as long over a large grid."""
    fields = json.loads(zlib.decompress(packed))
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
    fields["rows"] = tuple(RowFacts(*row) for row in fields["rows"])
    fields["figures"] = tuple(found and Figures(*found) for found in fields["figures"])
    return Record(**fields)


class Cache:
    """One record for each path, so that a file that is overwritten replaces its own. Safe from several threads.

    Records also stay in memory, so that following a run reads nothing twice even where the folder is unwritable.
    """

    def __init__(self, *, on_disk: bool = True) -> None:
        self._folder = os.path.join(system.cache_folder(), "runs") if on_disk else None
        self._in_memory: dict[str, Record] = {}
        self._lock = threading.Lock()
        self._has_grown = False

    def _file_for(self, path: str) -> str | None:
        key = hashlib.sha256(ascii((_LAYOUT, ckptscope.__version__, path)).encode()).hexdigest()[:32]
        return self._folder and os.path.join(self._folder, key)

    def get(self, path: str) -> Record | None:
        """The caller must see that its stamp is still true."""
        record = self._in_memory.get(path)
        if record is None and (cached := self._file_for(path)):
            with contextlib.suppress(OSError, zlib.error, ValueError, TypeError, LookupError, AttributeError):
                with open(cached, "rb") as file:
                    record = _decoded(file.read())
                self._remember(path, record)
        return record

    def _remember(self, path: str, record: Record) -> None:
        with self._lock:
            self._in_memory[path] = record
            if len(self._in_memory) > _MOST_IN_MEMORY:
                del self._in_memory[next(iter(self._in_memory))]

    def put(self, path: str, record: Record, stamp: Stamp) -> None:
        if _may_change_unseen(stamp):
            return
        self._remember(path, record)
        if not (cached := self._file_for(path)):
            return
        pending = f"{cached}.{os.getpid()}.{threading.get_ident()}"
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(cached), mode=0o700, exist_ok=True)
            try:
                with open(pending, "wb") as file:
                    file.write(zlib.compress(json.dumps(vars(record)).encode(), 1))
                os.replace(pending, cached)
            except BaseException:
                os.unlink(pending)
                raise
            self._has_grown = True

    def trim(self) -> None:
        """Deletes the oldest records, once there are too many."""
        if not self._has_grown or not self._folder:
            return
        self._has_grown = False
        with contextlib.suppress(OSError), os.scandir(self._folder) as listing:
            total = 0
            for entry in sorted(listing, key=lambda each: -each.stat().st_mtime):
                total += max(entry.stat().st_size, 4096)
                if total > _MOST_BYTES:
                    os.unlink(entry)
