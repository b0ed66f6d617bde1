"""The tree as a window sees it. Kept apart so that naming these types does not import the checkpoint's model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

# The steps that lead to a row, each a kind of key and its text: ("str:state", "int:0"). The name
# "a.b" is ("group:a", "str:b"). Unlike an id, a path finds the row in another version of the file.
RowPath: TypeAlias = tuple[str, ...]
# The kind of step that leads to a quantized weight. It is no key itself, and its children are those that store it.
WEIGHT = "weight"


@dataclass(frozen=True)
class Row:
    """One line of the tree. `detail` is a tensor's shape, a plain value, or a word on a group.

    `key` is the dotted name, which two rows may share. `path` is unique; release 0.1.0 sends none.
    `parameters` counts the model's alone. Under a filter, it and `nbytes` count only what matches.
    `owner` names the parameter of an entry in an optimizer's state. `is_twin` where earlier rows hold all its bytes.
    `scheme` describes a quantized weight in words, and `dtype` is then the scheme's name.
    """

    id: int
    label: str
    key: str
    is_tensor: bool
    children: int
    device: str
    dtype: str
    detail: str
    parameters: int
    nbytes: int
    shard: str
    missing: bool
    tip: str
    path: RowPath = ()
    owner: str = ""
    is_twin: bool = False
    scheme: str = ""


@dataclass(frozen=True)
class RowEdit:
    """A new `label` for the row at `path` in the source's tree. With None, the row is left out."""

    path: RowPath
    label: str | None


@dataclass(frozen=True)
class Page:
    parent: int
    offset: int
    total: int
    rows: tuple[Row, ...]


@dataclass(frozen=True)
class Order:
    """`sort` is a field of `Row`, or empty for the file's order. Every word of `filter` must match."""

    filter: str = ""
    sort: str = ""
    descending: bool = False


@dataclass(frozen=True)
class View:
    """Pages, parents first. Each page's parent is to be shown expanded."""

    pages: tuple[Page, ...]
    selected: tuple[int, ...]
    matches: int
    nbytes: int
