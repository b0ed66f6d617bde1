"""A few numbers in memory that a worker shares with its parent.

Writing one costs next to nothing, so it is done for every line, and the parent can still read it after a kill.
"""

from __future__ import annotations

import mmap

# The statement that is running, or NOWHERE.
STATEMENT = 0
# 1 while the script's clock stands still, as it does for an import.
PAUSED = 1
# What to take from `time.perf_counter_ns()`, and from the process's memory, to get the script's own.
CLOCK_ZERO, PRIVATE_ZERO, MAPPED_ZERO = 2, 3, 4
NOWHERE = 0
_SIZE = 5 * 8


class Slate:
    """`cells` is indexed by this module's constants."""

    def __init__(self, path: str) -> None:
        with open(path, "r+b") as file:
            self._mapping = mmap.mmap(file.fileno(), _SIZE)
        self.cells = memoryview(self._mapping).cast("q")

    @classmethod
    def create(cls, path: str) -> Slate:
        with open(path, "xb") as file:
            file.write(bytes(_SIZE))
        return cls(path)

    def close(self) -> None:
        self.cells.release()
        self._mapping.close()
