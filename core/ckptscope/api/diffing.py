"""`diff`: what differs between two checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptscope.api.aligning import aligned
from ckptscope.api.opening import OnProgress, Source, new_job, opened
from ckptscope.base.jobs import CancelToken, Job
from ckptscope.base.parsing import parse_errors
from ckptscope.base.resources import guarded
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.key_edits import KeyEdit, Renames, key_edits
from ckptscope.values.diff import diff as run_diff
from ckptscope.values.diff import diff_in_detail
from ckptscope.values.diff_entries import Entry
from ckptscope.values.results import Diff

__all__ = ["diff", "run_aligned_diff", "run_diff"]


def _decoded(first: Checkpoint, second: Checkpoint) -> tuple[Checkpoint, Checkpoint, list[str]]:
    if not first.quantized and not second.quantized:
        return first, second, []
    from ckptscope.values.diff_quantized import decoded_for_diff

    (a, of_first), (b, of_second) = decoded_for_diff(first, second), decoded_for_diff(second, first)
    return a, b, list(dict.fromkeys(of_first + of_second))


def run_aligned_diff(
    first: Checkpoint, second: Checkpoint, renames: Sequence[KeyEdit], job: Job, *, weigh_equal: bool = True
) -> tuple[Diff, Iterator[Entry]]:
    """The diff after the renames, and an entry for each of its keys. Only a tree of them needs `weigh_equal`."""
    with parse_errors():
        first, second, of_weights = _decoded(first, second)
        first, second, of_renames = aligned(first, second, renames, job)
    found, entries = diff_in_detail(first, second, job, weigh_equal=weigh_equal)
    return replace(found, notes=(*of_weights, *of_renames, *found.notes)), entries


@guarded()
def diff(
    a: Source,
    b: Source,
    *,
    rename: Renames | None = (),
    alone: bool = False,
    progress: OnProgress | None = None,
    cancel: CancelToken | None = None,
) -> Diff:
    """Lists the keys that `b` adds to, removes from or changes in `a`, as `ckptscope diff` does.

    Args:
        a, b: Each a file, a folder of shards, a URL, or an open checkpoint.
        rename: Renames to make first, as `export` takes them. Each applies to `a`, or failing that to `b`.
        alone: Open shards without the rest of their sets.

    Returns:
        A `Diff`, whose `differs` is False only if the two are known to be the same.

    Example:
        for change in ckptscope.diff("epoch1.pth", "epoch2.pth").changed:
            print(change.name, change.relative_difference)
    """
    job, renames = new_job(progress, cancel), key_edits(rename)
    with opened(a, job, alone=alone) as first, opened(b, job, alone=alone) as second:
        return run_aligned_diff(first, second, renames, job, weigh_equal=False)[0]
