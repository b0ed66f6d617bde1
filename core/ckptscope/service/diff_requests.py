"""What can be asked about a diff that the service keeps open."""

from __future__ import annotations

from dataclasses import dataclass

from ckptscope.service.requests import Request
from ckptscope.values.diff_rows import DiffOrder, DiffPage, DiffValues, DiffView, OpenedDiff


@dataclass(frozen=True, eq=False, repr=False)
class OpenDiff(Request[OpenedDiff]):
    """Diffs the file against `other`, and keeps the result until it is closed or the file is."""

    handle: int
    other: str
    renames: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class CloseDiff(Request[bool]):
    diff: int


@dataclass(frozen=True, eq=False, repr=False)
class ShowDiff(Request[DiffView]):
    """With no `expanded` rows given, the first few levels are."""

    diff: int
    order: DiffOrder
    expanded: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class ListDiffRows(Request[DiffPage]):
    diff: int
    order: DiffOrder
    parent: int
    offset: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class ReadDiffValues(Request[DiffValues]):
    handle: int
    diff: int
    row: int
    expression: str = ""
