"""`history`: a training run's checkpoints in order, and each layer through them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from ckptscope.api.opening import OnProgress, Path, new_job
from ckptscope.base.errors import UsageError
from ckptscope.base.jobs import CancelToken, Job
from ckptscope.base.resources import guarded
from ckptscope.model.repairs import Repairs
from ckptscope.runs.cache import Cache
from ckptscope.runs.candidates import find_candidates, run_folder, with_links_inside
from ckptscope.runs.reading import no_checkpoints, read_run
from ckptscope.runs.results import Copy, History


def run_history(folder: Path, cache: Cache, job: Job, *, values: bool = True, with_updates: bool = False) -> History:
    """A folder with no checkpoint yet gives an empty history, for whoever follows a run from its start."""
    return read_run(run_folder(folder), cache, job, values=values, with_updates=with_updates)


def run_copies(
    folder: Path, names: Sequence[str], target: str, repairs: Repairs, job: Job, *, is_export: bool, force: bool
) -> tuple[Copy, ...]:
    """Remaps or exports some of a run's checkpoints into the folder `target`, and reports on each."""
    from ckptscope.runs.copies import Copier

    root = run_folder(folder)
    copier = Copier(root, target, with_links_inside(find_candidates(root, job)), job, force=force)
    return copier.export(names, repairs) if is_export else copier.remap(names, repairs.to or "cpu")


@guarded()
def history(
    folder: Path,
    *,
    values: bool = True,
    cache: bool = True,
    on_update: Callable[[History], object] | None = None,
    progress: OnProgress | None = None,
    cancel: CancelToken | None = None,
) -> History:
    """Lists a run's checkpoints in training order, and measures each layer in each, as `ckptscope history` does.

    Args:
        folder: Where the run saves its checkpoints. Folders inside it are searched too.
        values: Read the tensors, for their norms, changes, NaN and Inf. Without that, only the list is made.
        cache: Keep the figures in the user's cache folder, so that a later call reads only what is new.
        on_update: Called now and then with what is known so far.

    Returns:
        A `History`. A checkpoint that is damaged or still being written is in its list, with that `state`.

    Example:
        if first := ckptscope.history("runs/exp1").first_non_finite:
            print(first.checkpoint, first.keys)
    """
    if not isinstance(folder, (str, os.PathLike)):
        raise UsageError(f"Give the path of a run's folder, not a {type(folder).__name__}.")

    def hear(event: object) -> None:
        if on_update and isinstance(event, History):
            on_update(event)

    job = new_job(progress, cancel, hear)
    found = run_history(folder, Cache(on_disk=cache), job, values=values, with_updates=on_update is not None)
    if not found.checkpoints:
        raise no_checkpoints(found)
    return found
