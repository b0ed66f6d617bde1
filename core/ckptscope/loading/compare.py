"""Runs strategies in turn, each in a fresh worker."""

from __future__ import annotations

from dataclasses import replace

from ckptscope.base.errors import Cancelled, CkptscopeError, exhausted
from ckptscope.base.jobs import Job, Progress
from ckptscope.loading.plan import Candidate, LoadPlan
from ckptscope.loading.results import Comparison, LoadOptions, Run, RunUpdate
from ckptscope.loading.runner import run_once
from ckptscope.loading.verdict import flaws, judged, usual_fingerprint
from ckptscope.model.checkpoint import Checkpoint


def _check_in_place(checkpoint: Checkpoint) -> None:
    """A worker opens the files by name, so each name must still lead to what we opened."""
    for each in checkpoint.family():
        for source in each.sources:
            source.check_in_place()


def _run_on_the_open_file(plan: LoadPlan, candidate: Candidate, position: int, job: Job) -> Run:
    _check_in_place(plan.checkpoint)
    try:
        return run_once(plan, candidate, position, job)
    finally:
        # After a failure too, of which this would be the cause.
        _check_in_place(plan.checkpoint)


def _repeated(plan: LoadPlan, candidate: Candidate, position: int, job: Job) -> Run:
    """The repeat of median time, or the first that did not finish."""
    if candidate.obstacle:
        return plan.new_run(candidate, "failed")
    runs, repeat = [], plan.options.repeat
    for number in range(repeat):
        label = f"Running {candidate.name}" + (f", {number + 1} of {repeat}" if repeat > 1 else "")
        job.emit(Progress(label, position * repeat + number, len(plan.candidates) * repeat))
        try:
            job.check()
            runs.append(_run_on_the_open_file(plan, candidate, position, job))
        except Cancelled:
            return Run(candidate.name, candidate.title, "cancelled")
        except Exception as error:
            failed = Run(candidate.name, candidate.title, "failed", message=str(exhausted(error) or error))
            job.emit(RunUpdate(position, failed, restarted=True))
            raise
        if runs[-1].status != "done":
            return runs[-1]
    times = tuple(run.seconds or 0.0 for run in runs)
    return replace(sorted(runs, key=lambda run: run.seconds or 0.0)[len(runs) // 2], repeat_seconds=times)


def compare(checkpoint: Checkpoint, options: LoadOptions, job: Job) -> Comparison:
    """Measures each strategy, and raises if the file is replaced or deleted. Cancelling keeps the runs so far."""
    if not checkpoint.files:
        raise CkptscopeError("Loads are measured on a local file; save a copy here first, with remap or export.")
    _check_in_place(checkpoint)
    plan, runs = LoadPlan(checkpoint, options, job), []
    for position, candidate in enumerate(plan.candidates):
        runs.append(_repeated(plan, candidate, position, job))
        job.emit(RunUpdate(position, runs[-1], restarted=True))
    usual = usual_fingerprint(runs)
    odd = [run.strategy for run in runs if run.fingerprint not in ("", usual)]
    notes = [f"{run.strategy}: {flaw}" for run in runs for flaw in flaws(run)]
    if odd:
        notes.append(
            f"{', '.join(odd)} ended with other weights than load_state_dict copies in; assign=True "
            "keeps the file's dtypes."
        )
    comparison = Comparison(
        file=checkpoint.name,
        device=plan.setting.device,
        weights=plan.setting.select,
        weights_bytes=plan.weights_bytes,
        runs=tuple(runs),
        verdict="",
        skipped=plan.skipped,
        notes=(*notes, *plan.notes()),
        dtype=plan.setting.dtype or None,
        plan=plan.device_plan,
    )
    return judged(comparison, model_seen=bool(options.model))
