"""An overview as a window sees it. Kept apart so that naming these types does not import the checkpoint's model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ckptscope.model.contents.rows import RowPath

# Stands for the device of a merged tensor whose ranks saved on different ones.
SEVERAL_DEVICES = "several devices"


class Share(NamedTuple):
    """The bytes that have one device, dtype and role."""

    device: str
    dtype: str
    role: str
    nbytes: int


@dataclass(frozen=True)
class Tile:
    """A tensor or a group. `parent` is a place in the list of tiles, or -1 for the first.

    Where a group has one member, its tile is the member's. Members too small for tiles of their own
    share one, which has their group's `path` and their number in `merged`.
    """

    parent: int
    label: str
    key: str
    path: RowPath
    nbytes: int
    shares: tuple[Share, ...]
    is_tensor: bool = False
    merged: int = 0


class Large(NamedTuple):
    """One of the largest tensors. `name` is its key, or for an optimizer's state says whose it is."""

    name: str
    key: str
    path: RowPath
    shape: str
    nbytes: int


@dataclass(frozen=True)
class Overview:
    """The first of `tiles` is the whole group, and each comes before those in it; with no bytes there are none.

    `unused_bytes` is the storage that no tensor uses. It is told only for the whole file.
    """

    key: str
    path: RowPath
    tensors: int
    parameters: int | None
    unused_bytes: int
    tiles: tuple[Tile, ...]
    largest: tuple[Large, ...]
