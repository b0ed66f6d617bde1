"""Follows one strategy's run in a fresh worker, and reports it as it goes."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace

import psutil

from ckptscope.base import system
from ckptscope.base.errors import CkptscopeError, Failure
from ckptscope.base.jobs import Job
from ckptscope.loading.plan import Candidate, LoadPlan
from ckptscope.loading.program import measure_request
from ckptscope.loading.recording import Recording
from ckptscope.loading.results import Phase, Run, RunUpdate
from ckptscope.loading.worker_process import WAIT_SECONDS, Ended, Ending, Worker
from ckptscope.storage.sources import FileSource
from ckptscope.worker import messages

SAMPLE_SECONDS = 0.02
_REPORT_SECONDS = 0.06


def prepare_cache(files: list[str], job: Job, *, cold: bool) -> str:
    """Empties or fills the page cache for these files, and says which it managed."""
    if cold:
        evicted = [system.evict(file) for file in files]
        return "cold" if all(evicted) else "unknown (the file could not be evicted)"
    to_read = [file for file in files if not system.is_cached(file, share=0.999)]
    if not to_read:
        return "warm"
    if sum(map(os.path.getsize, files)) > psutil.virtual_memory().available:
        return "unknown (the file is larger than the free memory)"
    for file in to_read:
        with contextlib.closing(FileSource(file)) as source:
            for _ in source.chunks():
                job.check()
    # Under a container's limit, the end of the reading may have pushed out its start.
    if any(system.is_cached(file, share=0.9) is False for file in files):
        return "unknown (the file did not stay in the cache)"
    return "warm"


class _Watcher:
    def __init__(self, plan: LoadPlan, run: Run, *, position: int, job: Job) -> None:
        self._plan, self._position, self._job = plan, position, job
        self._recording = Recording(run)
        self._running_step = ""
        self._phase: Phase = "starting"
        self._reported = 0
        self._report_due = 0.0

    def _report(self) -> None:
        samples = self._recording.samples
        run = replace(self._recording.run, samples=tuple(samples[self._reported :]))
        update = RunUpdate(
            self._position, run, restarted=not self._reported, phase=self._phase, step=self._running_step
        )
        self._job.emit(update)
        self._reported, self._report_due = len(samples), time.perf_counter() + _REPORT_SECONDS

    def _report_if_due(self) -> None:
        if len(self._recording.samples) > self._reported and time.perf_counter() >= self._report_due:
            self._report()

    def _enter(self, phase: Phase, step: str = "") -> None:
        """Says at once what the worker is doing, however short it turns out."""
        self._phase, self._running_step = phase, step
        self._report()

    def _record(self, event: messages.RunEvent) -> None:
        recording, plan = self._recording, self._plan
        if isinstance(event, messages.Ready):
            self._enter("caching")
            cache = prepare_cache(plan.checkpoint.files, self._job, cold=plan.options.cold)
            recording.run = replace(recording.run, cache=cache, torch=event.torch)
            recording.start(event.pid)
        elif isinstance(event, messages.DevicesStarted):
            recording.watch_driver(event.uuids, event.names)
        elif isinstance(event, messages.DeviceSample):
            recording.note_devices(event.devices)
        elif isinstance(event, messages.StepBegan):
            self._enter("stepping", event.step.name)
        elif isinstance(event, messages.StepEnded):
            self._running_step = ""
            recording.end_step(event)
        else:
            recording.stop()
            self._enter("checking")

    def _done(self, result: messages.RunFinished) -> Run:
        return replace(
            self._recording.finish("done"),
            fingerprint=result.fingerprint,
            split_ties=result.split_ties,
            left_on_meta=result.left_on_meta,
            not_in_file=result.not_in_file,
            misplaced=result.misplaced,
        )

    def _failed(self, failure: Failure) -> Run:
        return self._recording.finish("failed", message=failure.message, details=failure.details)

    def _vanished(self, ending: Ending) -> Run:
        if ending.killed:
            where = f"In the step '{self._running_step}': " if self._running_step else ""
            return self._recording.finish("killed", message=where + ending.sentence)
        if not self._recording.samples:
            raise CkptscopeError(ending.sentence)
        return self._recording.finish("failed", message=ending.sentence)

    def watch(self, worker: Worker, interval: float) -> Run:
        """Raises if the worker fails before its baseline, since any other strategy would too."""
        while not self._job.token.cancelled:
            message = worker.receive(interval if self._recording.is_sampling else WAIT_SECONDS)
            if message is None:
                self._recording.sample()
            elif isinstance(message, messages.RunEvent):
                self._record(message)
            elif isinstance(message, messages.RunFinished):
                return self._done(message)
            elif isinstance(message, messages.RunFailed):
                return self._failed(message.failure)
            elif isinstance(message, Failure):
                if not self._recording.samples:
                    raise message.error()
                return self._failed(message)
            elif isinstance(message, Ended):
                return self._vanished(worker.ending())
            self._report_if_due()
            if isinstance(message, (messages.Ready, messages.StepEnded, messages.Measured)):
                worker.send(messages.Proceed())
        return self._recording.finish("cancelled")


def run_once(plan: LoadPlan, candidate: Candidate, position: int, job: Job, interval: float = SAMPLE_SECONDS) -> Run:
    """Measures `candidate`, sampling every `interval` seconds. Its updates carry `position`."""
    run = plan.new_run(candidate, "running")
    job.emit(RunUpdate(position, run, restarted=True))
    with Worker(plan.options.python, measure_request(plan, candidate), job=job) as worker:
        return _Watcher(plan, run, position=position, job=job).watch(worker, interval)
