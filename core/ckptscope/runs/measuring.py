"""Reads the values that a run's records lack: a layer at a time, through a batch of checkpoints."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ckptscope.base.errors import Cancelled, CkptscopeError, OutOfResource
from ckptscope.base.jobs import Job
from ckptscope.runs.cache import Cache
from ckptscope.runs.candidates import stamp_of
from ckptscope.runs.examining import open_until
from ckptscope.runs.grid import PURPOSES, Grid
from ckptscope.runs.members import Member
from ckptscope.runs.records import Figures
from ckptscope.runs.rows import Keyed, Row, rows_of
from ckptscope.storage.sources.descriptors import burst_of_reads
from ckptscope.values.series import measure_series

# A batch's indexes are in memory together. Only the checkpoint before a batch is read a second time.
_MOST_CHECKPOINTS, _MOST_TENSORS = 32, 100_000


def _batches(members: Sequence[Member]) -> Iterator[list[Member]]:
    batch: list[Member] = []
    for member in members:
        if len(batch) >= _MOST_CHECKPOINTS or sum(len(each.record.rows) for each in batch) >= _MOST_TENSORS:
            yield batch
            batch = []
        batch.append(member)
    if batch:
        yield batch


def _is_unchanged(member: Member) -> bool:
    return stamp_of(member.record.parts).digest == member.record.stamp


class Measuring:
    """Fills `grid`, and calls `on_row` after each layer of a batch."""

    def __init__(self, grid: Grid, cache: Cache, job: Job, on_row: Callable[[], None]) -> None:
        self._grid, self._cache, self._job, self._on_row = grid, cache, job, on_row

    def run(self) -> None:
        plans = [self._plan(batch) for batch in _batches(self._grid.unfinished())]
        total = sum(
            self._grid.nbytes(member, row) for plan in plans for row, members in plan.items() for member in members
        )
        self._job.begin("Reading the values", total)
        for plan in plans:
            self._read_batch(plan)

    def _plan(self, batch: list[Member]) -> dict[Row, list[Member]]:
        """Which checkpoints each row is read from, in order. The weights come first."""
        plan: dict[Row, dict[Member, None]] = {}
        for member in batch:
            for row in self._grid.lacking(member):
                readers = plan.setdefault(Row(*row), {})
                if member.previous and self._grid.has_row(member.previous, row):
                    readers[member.previous] = None
                readers[member] = None
        return {row: list(plan[row]) for row in sorted(plan, key=lambda row: PURPOSES.index(row.purpose))}

    def _open(self, member: Member, closer: contextlib.ExitStack) -> dict[Row, Keyed]:
        """Nothing for one that has gone or changed since it was listed."""
        try:
            return rows_of(open_until(closer, member.line.location, self._job)) if _is_unchanged(member) else {}
        except (Cancelled, OutOfResource):
            raise
        except CkptscopeError:
            return {}

    def _read_batch(self, plan: dict[Row, list[Member]]) -> None:
        members = list(dict.fromkeys(member for readers in plan.values() for member in readers))
        with contextlib.ExitStack() as closer:
            tensors = {member: self._open(member, closer) for member in members}
            # Also when cancelled, so that the next reading goes on from here.
            closer.callback(self._keep, members, [member for member in members if not tensors[member]])
            measured: dict[object, list[Figures | None]] = {}
            for row, readers in plan.items():
                held = {member: tensors[member][row] for member in readers if row in tensors[member]}
                tied = tuple((member, keyed.tensor.identity) for member, keyed in held.items())
                if tied not in measured:
                    measured[tied] = self._measure(held)
                for member, figures in zip(held, measured[tied], strict=True):
                    self._grid.enter(member, row, figures)
                self._on_row()

    def _measure(self, held: dict[Member, Keyed]) -> list[Figures | None]:
        place: dict[Member | None, int] = {member: at for at, member in enumerate(held)}
        earlier = [place.get(member.previous) for member in held]
        with burst_of_reads():
            tallies = measure_series([keyed.tensor for keyed in held.values()], earlier, self._job.advance)
        return [Figures(t.norm, t.nans, t.infinities, t.is_mask, t.distance) if t else None for t in tallies]

    def _keep(self, members: list[Member], unopened: list[Member]) -> None:
        """Figures of a checkpoint that changed while it was read are of neither version, so they are dropped."""
        changed = {member for member in members if member in unopened or not _is_unchanged(member)}
        for member in members:
            if member in changed:
                self._grid.forget(member)
            elif member.previous in changed:
                self._grid.forget_distances(member)
            else:
                since = member.previous.record.stamp if member.previous else ""
                record = replace(member.record, figures=self._grid.figures(member), measured_from=since)
                if record != member.record:
                    self._cache.put(member.line.location, record, member.stamp)
