"""Two guards for any code that walks a file's index."""

from __future__ import annotations

import contextlib
import gc
import pickle
import struct
from collections.abc import Iterator

from ckptscope.errors import damaged

_MALFORMED = (
    *(pickle.UnpicklingError, struct.error, EOFError, TypeError, ValueError),
    *(LookupError, AttributeError, ArithmeticError, RecursionError, MemoryError),
)


@contextlib.contextmanager
def parse_errors() -> Iterator[None]:
    """A file's values have whatever types it likes; what trips over one is the file's fault."""
    try:
        yield
    except _MALFORMED as error:
        raise damaged(f"its index is malformed: {type(error).__name__}, {str(error)[:120]}") from error


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """An index is millions of live objects, which the collector would scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
