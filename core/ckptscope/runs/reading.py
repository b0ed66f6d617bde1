"""Reads a run: first the list, and then the values. What is known so far goes out as events on the way."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.jobs import Job
from ckptscope.runs.cache import Cache
from ckptscope.runs.candidates import Candidate, find_candidates, stamp_of
from ckptscope.runs.grid import Grid
from ckptscope.runs.members import Examined, Member, sort_out
from ckptscope.runs.ordering import in_training_order, link_to_previous
from ckptscope.runs.results import History, Skipped

_UPDATE_SECONDS = 0.25
# Making an update of a large grid takes a while, and may have this share of the time.
_UPDATE_SHARE = 0.05


class _Updates:
    def __init__(self, job: Job, is_wanted: bool) -> None:
        self._job, self._is_wanted = job, is_wanted
        self._due = time.monotonic() + _UPDATE_SECONDS

    def send(self, make: Callable[[], History]) -> None:
        if self._is_wanted:
            start = time.monotonic()
            self._job.emit(make())
            self._due = time.monotonic() + max(_UPDATE_SECONDS, (time.monotonic() - start) / _UPDATE_SHARE)

    def send_if_due(self, make: Callable[[], History]) -> None:
        if time.monotonic() >= self._due:
            self.send(make)


def _examined(candidate: Candidate, cache: Cache, job: Job) -> Examined:
    if (record := cache.get(candidate.path)) and (stamp := stamp_of(record.parts)).digest == record.stamp:
        return Examined(candidate, record, stamp)
    from ckptscope.runs.examining import examine  # Late, so that a run that is cached imports no reader.

    record = examine(candidate, job)
    stamp = stamp_of(record.parts)
    # A failure may be the network's, or be cured by a file that we do not know to watch.
    if stamp.digest == record.stamp and record.kind in ("whole", "weightless"):
        cache.put(candidate.path, record, stamp)
    return Examined(candidate, record, stamp)


def _ordered(found: Sequence[Examined]) -> tuple[list[Member], tuple[Skipped, ...]]:
    members, skipped = sort_out(found)
    members = in_training_order(members)
    link_to_previous(members)
    return members, tuple(skipped)


def _list_only(folder: str, found: Sequence[Examined]) -> History:
    members, skipped = _ordered(found)
    return History(folder, tuple(member.line for member in members), skipped=skipped)


def _examine_all(folder: str, cache: Cache, job: Job, updates: _Updates) -> list[Examined]:
    candidates = find_candidates(folder, job)
    job.begin("Listing the checkpoints", len(candidates))
    found: list[Examined] = []
    # The files of a set all open as the same checkpoint.
    covered: set[str] = set()
    for candidate in candidates:
        if candidate.path not in covered:
            found.append(_examined(candidate, cache, job))
            covered.update(found[-1].record.parts)
        job.advance(1)
        updates.send_if_due(lambda: _list_only(folder, found))
    return found


def no_checkpoints(history: History) -> CkptscopeError:
    but = "".join(f" {each.name}: {each.reason}" for each in history.skipped[:1])
    message = f"{history.folder} holds no checkpoints; give the folder that a training run saves them in.{but}"
    return CkptscopeError(message, "not-a-run")


def read_run(folder: str, cache: Cache, job: Job, *, values: bool = True, with_updates: bool = False) -> History:
    """With `with_updates`, emits a `History` now and then. The first that has `layers` has the whole list."""
    updates = _Updates(job, with_updates)
    try:
        found = _examine_all(folder, cache, job, updates)
        if not values:
            return _list_only(folder, found)
        members, skipped = _ordered(found)
        grid = Grid(members)

        def so_far(*, is_done: bool = False) -> History:
            layers, unfinished = grid.layers(), grid.unfinished()
            unread = [m.line.name for m in members if m in unfinished or m.line.state != "whole"]
            return History(
                folder,
                tuple(member.line for member in members),
                first_non_finite=grid.first_non_finite(layers),
                largest_growth=grid.largest_growth(),
                layers=layers,
                values_read=is_done,
                unread=tuple(unread) if is_done else (),
                skipped=skipped,
            )

        if grid.unfinished():
            updates.send(so_far)
            from ckptscope.runs.measuring import Measuring

            Measuring(grid, cache, job, lambda: updates.send_if_due(so_far)).run()
        return so_far(is_done=True)
    finally:
        cache.trim()
