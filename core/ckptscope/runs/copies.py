"""Saves a copy of each of several checkpoints. One that fails does not stop the rest."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence

from ckptscope.base.errors import CkptscopeError, Failure, UsageError, raise_if_exhausted, reason
from ckptscope.base.jobs import Job, Progress
from ckptscope.model.checkpoint import SUFFIXES, Checkpoint
from ckptscope.model.repairs import Repairs
from ckptscope.runs.examining import open_until
from ckptscope.runs.results import Copy
from ckptscope.saving.atomic import local_destination
from ckptscope.saving.export import export
from ckptscope.saving.remap import remap
from ckptscope.saving.results import SaveResult
from ckptscope.storage import sources


def _exported_name(name: str, format: str | None) -> str:
    """A folder becomes one file, and a file keeps its name unless that would belie the format."""
    stem, suffix = os.path.splitext(name)
    if name.endswith(".index.json"):
        stem, suffix = os.path.splitext(name.removesuffix(".index.json"))[0], ""
    elif suffix not in SUFFIXES:
        stem, suffix = name, ""
    if format == "huggingface":
        return stem
    if format == "safetensors":
        return f"{stem}.safetensors"
    return stem + (suffix if suffix in (".pth", ".pt", ".ckpt", ".bin", ".tar") else ".pth")


class Copier:
    """Copies from a run's `folder` into `target`, under the same names. No checkpoint of the run is ever replaced."""

    def __init__(self, folder: str, target: str, originals: Sequence[str], job: Job, *, force: bool) -> None:
        self._folder, self._target = folder, local_destination(target, is_folder=True)
        self._originals, self._job, self._force = originals, job, force
        if sources.is_same_place(self._target, folder):
            raise UsageError("The copies would replace the run's own checkpoints; choose another folder.")

    def remap(self, names: Sequence[str], to: str) -> tuple[Copy, ...]:
        def save(checkpoint: Checkpoint, destination: str, job: Job) -> SaveResult:
            return remap(checkpoint, destination, to, None, job, force=self._force)

        return self._each({name: name.removesuffix(".index.json") for name in names}, save)

    def export(self, names: Sequence[str], repairs: Repairs) -> tuple[Copy, ...]:
        def save(checkpoint: Checkpoint, destination: str, job: Job) -> SaveResult:
            return export(checkpoint, destination, repairs, job, force=self._force)

        return self._each({name: _exported_name(name, repairs.format) for name in names}, save)

    def _each(self, names: dict[str, str], save: Callable[[Checkpoint, str, Job], SaveResult]) -> tuple[Copy, ...]:
        """After a Cancel, the copies that were made stay, and the rest are reported as cancelled."""
        copies: list[Copy] = []
        for number, (name, new_name) in enumerate(names.items(), 1):
            destination = os.path.normpath(os.path.join(self._target, new_name))
            job = self._job_for(f"Saving {name}, {number} of {len(names)}")
            try:
                job.check()
                self._check_place(name, destination, copies)
                with contextlib.ExitStack() as closer:
                    checkpoint = open_until(closer, os.path.join(self._folder, name), job)
                    _make_parent(destination)
                    copies.append(Copy(name, destination, result=save(checkpoint, destination, job)))
            except Exception as error:
                copies.append(Copy(name, destination, error=Failure.of(error)))
        return tuple(copies)

    def _job_for(self, label: str) -> Job:
        def relabel(event: object) -> None:
            if isinstance(event, Progress):
                self._job.emit(Progress(label, event.done, event.total))

        return Job(relabel, self._job.token)

    def _check_place(self, name: str, destination: str, copies: Sequence[Copy]) -> None:
        if os.path.isabs(name) or os.pardir in name.split("/"):
            raise UsageError(f"{name} is not inside the run's folder; choose a checkpoint from the list.")
        if any(sources.lies_in(destination, each) or sources.lies_in(each, destination) for each in self._originals):
            raise UsageError("Its copy would replace or alter a checkpoint of the run; choose another folder.")
        if twin := next((copy for copy in copies if copy.destination == destination), None):
            raise UsageError(f"Its copy would have the name of that of {twin.name}; save it in another folder.")


def _make_parent(destination: str) -> None:
    try:
        os.makedirs(os.path.dirname(destination), exist_ok=True)
    except OSError as error:
        raise_if_exhausted(error)
        raise CkptscopeError(f"Cannot make the folder for it ({reason(error)}); choose another folder.") from None
