"""Tells whether two paths lead to one place, however each is spelled.

`realpath` is not enough: macOS ignores the case of a name, and a container may mount one folder twice.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator


def _identity(path: str) -> tuple[int, ...] | None:
    """A file's includes its folder's, since a hard link elsewhere is another place. None where it is not known."""
    try:
        status = os.stat(path)
        folder = status if stat.S_ISDIR(status.st_mode) else os.stat(os.path.dirname(path))
    except (OSError, ValueError):
        return None
    # Some network drives number every file 0.
    return (status.st_dev, status.st_ino, folder.st_ino) if status.st_ino else None


def _upwards(path: str) -> Iterator[str]:
    yield path
    while path != (path := os.path.dirname(path)):
        yield path


def lies_in(path: str, place: str) -> bool:
    """Whether `place` is that file, or a folder above it."""
    inner, outer = os.path.realpath(path), os.path.realpath(place)
    if os.path.normcase(outer) in _upwards(os.path.normcase(inner)):
        return True
    identity = _identity(outer)
    return identity is not None and identity in map(_identity, _upwards(inner))


def is_same_place(first: str, second: str) -> bool:
    return lies_in(first, second) and lies_in(second, first)
