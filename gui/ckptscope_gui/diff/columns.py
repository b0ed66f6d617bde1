"""The columns of a diff, apart from its model so that the menus can name them without importing that."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckptscope.values.diff_rows import DiffSort

# Each heading, and what it sorts by. The bars have a column of their own, clear of the digits.
COLUMNS: tuple[tuple[str, DiffSort], ...] = (
    ("Name", "name"),
    ("Change", "change"),
    ("Relative", "relative"),
    ("", "relative"),
    ("Largest", "largest"),
)
NAME, CHANGE, RELATIVE, BAR, LARGEST = range(len(COLUMNS))
