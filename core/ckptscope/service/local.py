"""The service that does the work, in this process. Heavy modules are imported by the request that needs them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar, cast

from ckptscope.api.machines import Machines
from ckptscope.api.opening import open_for
from ckptscope.base.errors import CkptscopeError, reason
from ckptscope.base.jobs import Job
from ckptscope.base.parsing import collector_paused
from ckptscope.base.resources import guarded
from ckptscope.loading.script import read_script
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.overview import survey
from ckptscope.model.contents.places import named_devices
from ckptscope.model.contents.summary import summarise
from ckptscope.model.contents.tree import Order, RowPath, Tree
from ckptscope.model.contents.weights import find_parts, weights_name
from ckptscope.model.pretrained import described_model
from ckptscope.model.tensors import Tensor
from ckptscope.service import diff_requests, requests, run_requests
from ckptscope.service.disk_watch import DiskWatch
from ckptscope.service.open_files import OpenFile, OpenFiles, OtherFile
from ckptscope.storage import sources
from ckptscope.storage.sources.descriptors import closed_with
from ckptscope.values import scan
from ckptscope.values.diff_rows import OpenedDiff
from ckptscope.values.diff_tree import DiffTree

if TYPE_CHECKING:
    from ckptscope.runs.cache import Cache

R = TypeVar("R")
_FIRST_ROWS = 40
_MOST_ENTRIES = 5000


def _open_until(closer: contextlib.ExitStack, location: str, job: Job) -> Checkpoint:
    """`closer` also gets the shards of an opening that fails or is cancelled midway."""
    with closed_with(closer):
        return closer.enter_context(open_for(location, job))


def _open_unless_run(closer: contextlib.ExitStack, folder: str, job: Job) -> Checkpoint:
    from ckptscope.runs.candidates import holds_several_saves, may_be_a_run

    if not holds_several_saves(folder):
        try:
            return _open_until(closer, folder, job)
        except CkptscopeError as error:
            if error.code != "not-a-checkpoint" or not may_be_a_run(folder, job):
                raise
    raise CkptscopeError(f"{folder} holds a training run; open it as one.", "is-a-run")


class LocalService:
    def __init__(self) -> None:
        self._files = OpenFiles[OpenFile]()
        self._diffs = OpenFiles[OtherFile]()
        self._machines = Machines()
        self._jobs: set[Job] = set()
        self._workers_parent = contextlib.ExitStack()

    def call(self, request: requests.Request[R], job: Job) -> R:
        self._jobs.add(job)
        handle: int | None = getattr(request, "handle", None)
        try:
            with guarded(), contextlib.ExitStack() as held:
                if handle is not None and not isinstance(request, requests.Close):
                    held.enter_context(self._files.using(handle))
                return cast(R, self._answer(request, job))
        finally:
            self._jobs.discard(job)

    def close(self) -> None:
        for job in list(self._jobs):
            job.token.cancel()
        self._files.close_all()
        self._workers_parent.close()

    def _file(self, handle: int) -> OpenFile:
        return self._files[handle]

    def _tensor(self, handle: int, row: int, path: RowPath) -> Tensor:
        checkpoint, tree, *_ = self._file(handle)
        for each in checkpoint.with_companions():
            each.check_unchanged()
        node = tree.find(path) if path else tree.nodes[row]
        if node is None or node.values is None:
            raise CkptscopeError("That row is not a tensor; select one in the tree.")
        return node.values

    @functools.singledispatchmethod
    def _answer(self, request: object, job: Job) -> object:
        raise NotImplementedError(type(request).__name__)

    @_answer.register
    def _open(self, request: requests.Open, job: Job) -> object:
        with contextlib.ExitStack() as closer:
            may_be_run = request.unless_run and os.path.isdir(sources.normalise(request.location))
            with collector_paused():
                checkpoint = (_open_unless_run if may_be_run else _open_until)(closer, request.location, job)
                files = checkpoint.with_companions(job)
                watch = DiskWatch(checkpoint)
                tree = Tree(checkpoint)
            parts = [part.name for part in find_parts(checkpoint)[:50] if part.name and part.role in ("model", "EMA")]
            opened = functools.partial(
                requests.Opened,
                # A window of release 0.1.0 takes only a number; `parameters_unknown` tells the others.
                summary=replace(summarise(checkpoint), parameters=checkpoint.parameters or 0),
                reopen=sources.redact(sources.normalise(request.location)),
                folder=sources.parent(checkpoint.whole_location) if checkpoint.files else os.path.expanduser("~"),
                named_devices=tuple(named_devices(*files)),
                no_remap=checkpoint.why_not_remappable(),
                weights=weights_name(checkpoint),
                parts=(*(checkpoint.folder.components if checkpoint.folder else ()), *parts),
                view=tree.view(Order(), (), (), _FIRST_ROWS),
                edits_keys=True,
                described_model=described_model(checkpoint),
            )
            job.check()
            # Last of all, since nobody can close a handle that they were never given.
            return opened(handle=self._files.add(OpenFile(checkpoint, tree, closer.pop_all(), watch)))

    @_answer.register
    def _close(self, request: requests.Close, job: Job) -> object:
        return self._files.close(request.handle)

    @_answer.register
    def _look_at_disk(self, request: requests.LookAtDisk, job: Job) -> object:
        return self._file(request.handle).watch.state()

    @_answer.register
    def _show_tree(self, request: requests.ShowTree, job: Job) -> object:
        return self._file(request.handle).tree.view(
            request.order,
            request.expanded,
            request.reveal,
            request.rows,
            expanded_paths=request.expanded_paths,
            selected_paths=request.selected_paths,
        )

    @_answer.register
    def _list_rows(self, request: requests.ListRows, job: Job) -> object:
        return self._file(request.handle).tree.page(request.parent, request.order, request.offset)

    @_answer.register
    def _show_overview(self, request: requests.ShowOverview, job: Job) -> object:
        file = self._file(request.handle)
        with collector_paused():
            return survey(file.tree.find(request.path) or file.tree.nodes[0], file.checkpoint.census, job)

    @_answer.register
    def _list_folder(self, request: requests.ListFolder, job: Job) -> object:
        path, found = sources.normalise(request.path or "~"), []
        try:
            with os.scandir(path) as listing:
                for entry in itertools.islice(listing, _MOST_ENTRIES):
                    with contextlib.suppress(OSError):
                        found.append(requests.Entry(entry.name, entry.is_dir(), entry.stat().st_size))
        except OSError as error:
            raise CkptscopeError(f"Cannot list {path} ({reason(error)}); choose another folder.") from None
        found.sort(key=lambda entry: (not entry.is_folder, entry.name.lower()))
        return requests.Listing(path, os.path.dirname(path), tuple(found))

    @_answer.register
    def _list_devices(self, request: requests.ListDevices, job: Job) -> object:
        from ckptscope.loading.forked import forking

        # A window asks this as it opens, so torch has been imported by the time that anyone clicks Load.
        self._workers_parent.enter_context(forking())
        return self._machines.get(request.python, job, fresh=request.fresh)

    @_answer.register
    def _diagnose(self, request: requests.Diagnose, job: Job) -> object:
        from ckptscope.api.doctoring import run_doctor

        return run_doctor(request.python, self._machines, job, measure=request.measure, device=request.device)

    @_answer.register
    def _list_strategies(self, request: requests.ListStrategies, job: Job) -> object:
        from ckptscope.loading.catalogue import all_strategies
        from ckptscope.loading.plan import LoadPlan

        plan = LoadPlan(self._file(request.handle).checkpoint, request.options, implies_model=False)
        return tuple(requests.StrategyInfo(c.name, c.title, c.obstacle) for c in map(plan.candidate, all_strategies()))

    @_answer.register
    def _make_sample(self, request: requests.MakeSample, job: Job) -> object:
        from ckptscope.saving.sample import make_sample

        return make_sample(job)

    @_answer.register
    def _check(self, request: requests.Check, job: Job) -> object:
        from ckptscope.api.checking import run_check

        return run_check(self._file(request.handle).checkpoint, request.options, self._machines, job)

    @_answer.register
    def _remap(self, request: requests.Remap, job: Job) -> object:
        from ckptscope.api.remapping import run_remap

        checkpoint = self._file(request.handle).checkpoint
        return run_remap(
            checkpoint,
            request.destination,
            request.to,
            request.mapping,
            job,
            force=request.force,
            verify=request.verify,
            device_map=request.device_map,
        )

    @_answer.register
    def _export(self, request: requests.Export, job: Job) -> object:
        from ckptscope.api.exporting import run_export

        checkpoint = self._file(request.handle).checkpoint
        return run_export(
            checkpoint,
            request.destination,
            request.repairs,
            job,
            force=request.force,
            as_safetensors=request.as_safetensors,
            row_edits=request.row_edits,
        )

    @functools.cached_property
    def _run_cache(self) -> Cache:
        from ckptscope.runs.cache import Cache

        return Cache()

    @_answer.register
    def _look_at_run(self, request: run_requests.LookAtRun, job: Job) -> object:
        from ckptscope.runs.candidates import folder_state, run_folder

        folder = run_folder(request.folder)
        return run_requests.RunState(folder, folder_state(folder, job))

    @_answer.register
    def _read_run(self, request: run_requests.ReadRun, job: Job) -> object:
        from ckptscope.api.histories import run_history

        return run_history(request.folder, self._run_cache, job, with_updates=True)

    @_answer.register
    def _save_copies(self, request: run_requests.SaveCopies, job: Job) -> object:
        from ckptscope.api.histories import run_copies

        return run_copies(
            request.folder,
            request.names,
            request.target,
            request.repairs,
            job,
            is_export=request.is_export,
            force=request.force,
        )

    @_answer.register
    def _try_row_edits(self, request: requests.TryRowEdits, job: Job) -> object:
        from ckptscope.saving.row_edits import apply_row_edits

        with collector_paused():
            apply_row_edits(self._file(request.handle).checkpoint, request.edits, job)
        return True

    @_answer.register
    def _compare(self, request: requests.Compare, job: Job) -> object:
        from ckptscope.api.loads import run_compare

        checkpoint = self._file(request.handle).checkpoint
        return run_compare(checkpoint, request.options, self._machines, job, skip_unfit=request.skip_unfit)

    @_answer.register
    def _read_script(self, request: requests.ReadScript, job: Job) -> object:
        return read_script(request.path)

    @_answer.register
    def _run_script(self, request: requests.RunScript, job: Job) -> object:
        from ckptscope.api.loads import run_script

        checkpoint = None if request.handle is None else self._file(request.handle).checkpoint
        return run_script(checkpoint, request.script, request.options, self._machines, job)

    @_answer.register
    def _predict(self, request: requests.Predict, job: Job) -> object:
        from ckptscope.api.loads import run_predict

        return run_predict(self._file(request.handle).checkpoint, request.options, self._machines, job)

    @_answer.register
    def _measure(self, request: requests.Measure, job: Job) -> object:
        from ckptscope.values.statistics import statistics

        tensor = self._tensor(request.handle, request.row, request.path)
        found = statistics(tensor, job)
        self._file(request.handle).checkpoint.non_finite[tensor.identity] = found.nans, found.infinities
        return found

    @_answer.register
    def _read_slice(self, request: requests.ReadSlice, job: Job) -> object:
        from ckptscope.values.slices import read_slice, search_slice

        tensor = self._tensor(request.handle, request.row, request.path)
        if request.search:
            return search_slice(tensor, request.expression, job)
        is_remote = scan.is_remote(self._file(request.handle).checkpoint)
        return read_slice(tensor, request.expression, job, is_remote=is_remote)

    @_answer.register
    def _scan_values(self, request: requests.ScanValues, job: Job) -> object:
        file = self._file(request.handle)
        if request.read == "everything" or (request.read == "if cheap" and scan.is_cheap(file.checkpoint)):
            scan.read_through(file.checkpoint, job)
        return scan.known_so_far(file.checkpoint, file.tree)

    @_answer.register
    def _compare_files(self, request: requests.CompareFiles, job: Job) -> object:
        from ckptscope.api.diffing import run_diff

        with contextlib.ExitStack() as closer:
            other = _open_until(closer, request.other, job)
            return run_diff(self._file(request.handle).checkpoint, other, job)

    @_answer.register
    def _open_diff(self, request: diff_requests.OpenDiff, job: Job) -> object:
        from ckptscope.api.diffing import run_aligned_diff
        from ckptscope.model.key_edits import key_edits

        file = self._file(request.handle)
        with contextlib.ExitStack() as closer:
            other = _open_until(closer, request.other, job)
            found, entries = run_aligned_diff(file.checkpoint, other, key_edits(request.renames), job)
            with collector_paused():
                tree = DiffTree(entries)
            scale = tree.scale()
            job.check()
            number = self._diffs.add(OtherFile(other, tree, closer.pop_all()))
        file.closer.callback(self._diffs.close, number)
        return OpenedDiff(number, found.summary, found.notes, scale, found.suggested_renames)

    @_answer.register
    def _close_diff(self, request: diff_requests.CloseDiff, job: Job) -> object:
        return self._diffs.close(request.diff)

    @_answer.register
    def _show_diff(self, request: diff_requests.ShowDiff, job: Job) -> object:
        with self._diffs.using(request.diff), collector_paused():
            return self._diffs[request.diff].tree.view(request.order, request.expanded)

    @_answer.register
    def _list_diff_rows(self, request: diff_requests.ListDiffRows, job: Job) -> object:
        with self._diffs.using(request.diff):
            return self._diffs[request.diff].tree.page(request.parent, request.order, request.offset)

    @_answer.register
    def _read_diff_values(self, request: diff_requests.ReadDiffValues, job: Job) -> object:
        from ckptscope.values.diff_values import read_values

        with self._diffs.using(request.diff):
            other = self._diffs[request.diff]
            checkpoints = self._file(request.handle).checkpoint, other.checkpoint
            for each in checkpoints:
                each.check_unchanged()
            if (entry := other.tree.entry(request.row)) is None:
                raise CkptscopeError("That row is not a tensor; select one in the diff.")
            return read_values(entry, request.expression, job, is_remote=any(map(scan.is_remote, checkpoints)))
