"""Which devices a plan gives each row of the tree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ckptscope.model.contents.rows import Row


def _levels(key: str) -> Iterator[str]:
    """A dotted name, then each name above it, and last the empty one."""
    while key:
        yield key
        key = key.rpartition(".")[0]
    yield ""


class PlannedDevices:
    """In `file_map`, a dotted name stands for all that lies under it."""

    def __init__(self, file_map: Mapping[str, str]) -> None:
        self.file_map = file_map
        self._below: dict[str, list[str]] = {}
        for key, device in file_map.items():
            for level in _levels(key):
                if device not in self._below.setdefault(level, []):
                    self._below[level].append(device)

    def of(self, row: Row) -> tuple[str, ...]:
        """None for a row that holds no tensor of the model, and several for one that is split."""
        if not row.dtype:
            return ()
        inherited = [self.file_map[level] for level in _levels(row.key) if level in self.file_map]
        below = [] if row.is_tensor else self._below.get(row.key, [])
        return tuple(dict.fromkeys([*inherited[:1], *below]))
