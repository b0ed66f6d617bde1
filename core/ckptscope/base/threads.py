"""Spreads work that releases the interpreter's lock, such as reading, summing and NumPy's loops, over the cores."""

from __future__ import annotations

import collections
import contextvars
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ckptscope.base import system

T = TypeVar("T")
R = TypeVar("R")
# Each thread holds a few blocks, and memory must stay small on a machine of any size.
_MOST_THREADS = 4
_LARGEST_BLOCK = 16 << 20


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if system.LINUX else os.cpu_count() or 1


def map_in_order(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """As `map`, on several threads, and never more than a few items ahead. One item starts no thread."""
    rest = iter(items)
    first = list(itertools.islice(rest, 2))
    threads = min(cores(), _MOST_THREADS)
    if len(first) < 2 or threads < 2:
        yield from map(function, itertools.chain(first, rest))
        return
    system.reuse_freed_blocks(_LARGEST_BLOCK)
    pending: collections.deque[Future[R]] = collections.deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in itertools.chain(first, rest):
            pending.append(pool.submit(contextvars.copy_context().run, function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
