"""Follows a script's run in a fresh worker, and reports it as it goes."""

from __future__ import annotations

import codecs
import contextlib
import os
import tempfile
import time
from dataclasses import replace
from typing import BinaryIO

from ckptscope.base.errors import CkptscopeError, Failure
from ckptscope.base.jobs import Job
from ckptscope.loading.recording import thinned
from ckptscope.loading.results import Phase, RunUpdate, Status
from ckptscope.loading.runner import SAMPLE_SECONDS, prepare_cache
from ckptscope.loading.tracing.as_run import as_run, place_of
from ckptscope.loading.tracing.explaining import explain
from ckptscope.loading.tracing.record import TraceRecord
from ckptscope.loading.tracing.results import SNIPPET, ScriptOutput, Trace, TracedModel, TraceOptions
from ckptscope.loading.worker_process import Ended, Worker
from ckptscope.worker import messages
from ckptscope.worker import trace_messages as told
from ckptscope.worker.tracing.slate import Slate

_REPORT_SECONDS = 0.06
_OUTPUT_BYTES = 1 << 16
_NOTHING_LOADED_YET = "No checkpoint had been loaded by then. If the script loads one later, use --to-end."
_NOTHING_LOADED = "No checkpoint was seen to be loaded. Processes that the script starts are not traced."


def _variables(options: TraceOptions) -> dict[str, str]:
    """What code that stands beside the strategies finds defined. from_pretrained needs the `folder`."""
    if options.path is None:
        return {}
    location = os.path.abspath(options.path)
    folder = location if os.path.isdir(location) else os.path.dirname(location)
    return {"path": options.path, "folder": folder, "device": options.device}


class _Watcher:
    def __init__(self, options: TraceOptions, shared: Slate, output: BinaryIO, job: Job, row: tuple[int, str]) -> None:
        self._options, self._output, self._job = options, output, job
        self._position, self._name = row
        self._record = TraceRecord(shared)
        script = os.path.abspath(options.script) if options.script else SNIPPET
        self._trace = Trace(script, "running", args=options.args)
        self._seen = told.Observations()
        self._ended: told.ScriptEnded | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._phase: Phase = "starting"
        self._reported = 0
        self._report_due = self._sample_due = 0.0

    def _place(self, statement: told.Statement) -> str:
        return place_of(statement.file, statement.line, self._trace.script)

    def report(self) -> None:
        samples, running = self._record.samples, self._record.running
        so_far = replace(self._record.filled_in(self._trace), samples=tuple(samples[self._reported :]))
        step = self._place(running) if running else ""
        run = as_run(so_far, self._name)
        self._job.emit(RunUpdate(self._position, run, restarted=not self._reported, phase=self._phase, step=step))
        self._reported, self._report_due = len(samples), time.perf_counter() + _REPORT_SECONDS

    def _pass_on_output(self) -> bool:
        """Returns whether there may be more."""
        data = self._output.read(_OUTPUT_BYTES)
        if text := self._decoder.decode(data):
            # Whoever prints this on Windows adds the carriage returns again.
            self._job.emit(ScriptOutput(text.replace(os.linesep, "\n"), self._position))
        return len(data) == _OUTPUT_BYTES

    def _begin(self, began: told.ScriptBegan) -> None:
        if self._phase == "starting":
            self._record.start(began.pid)
            if self._options.files:
                self._phase = "caching"
                self.report()
                cache = prepare_cache(list(self._options.files), self._job, cold=self._options.cold)
                self._trace = replace(self._trace, cache=cache)
        self._trace = replace(self._trace, start_seconds=began.start_seconds, start_host_bytes=began.start_host_bytes)
        self._phase = "stepping"

    def _hear(self, message: messages.Reply, worker: Worker) -> None:
        record = self._record
        if isinstance(message, told.Statement):
            record.statements[message.number] = message
        elif isinstance(message, told.Costs):
            record.note_costs(message)
        elif isinstance(message, messages.DeviceSample) and not self._ended:
            record.note_devices(message.devices)
        elif isinstance(message, messages.DevicesStarted):
            record.watch_driver(message.uuids)
        elif isinstance(message, told.AskHost):
            worker.send(record.host_figures())
        elif isinstance(message, told.ScriptBegan):
            self._begin(message)
            worker.send(messages.Proceed())
        elif isinstance(message, told.TorchImported):
            self._trace = replace(self._trace, torch=message.version)
        elif isinstance(message, told.Observations):
            self._seen = message
        elif isinstance(message, told.ScriptEnded):
            self._ended = message
            record.stop()
        elif isinstance(message, Failure):
            raise message.error()

    def follow(self, worker: Worker) -> Trace:
        """Goes on until the process has exited, since the script may still have files to close."""
        try:
            while not self._job.token.cancelled:
                message = worker.receive(SAMPLE_SECONDS)
                if isinstance(message, Ended):
                    return self._finished(self._ended) if self._ended else self._vanished(worker)
                if message is not None:
                    self._hear(message, worker)
                if (now := time.perf_counter()) >= self._sample_due:
                    self._sample_due = now + SAMPLE_SECONDS
                    self._record.sample()
                    self._pass_on_output()
                if now >= self._report_due and len(self._record.samples) > self._reported:
                    self.report()
            return self._finished(self._ended) if self._ended else self._cut_off("cancelled", "Cancelled{at}.")
        finally:
            self._record.stop()

    def pass_on_last_output(self) -> None:
        while self._pass_on_output():
            pass

    def _result(self, status: Status, sentence: str, statement: told.Statement | None, cause: str = "") -> Trace:
        """`sentence` has `{at}` where the line goes, and is followed by `cause`."""
        at = f" at {self._place(statement)}" if statement else ""
        findings = explain(self._seen, self._record.statements, self._trace.script)
        kept = [(finding.file, finding.line) for finding in findings]
        if statement:
            kept.append((statement.file, statement.line))
        samples = self._record.samples
        return replace(
            self._record.filled_in(self._trace, kept),
            status=status,
            message=f"{sentence.format(at=at)} {cause}".strip(),
            file=statement.file if statement else None,
            line=statement.line if statement else None,
            peak_mapped_bytes=max((sample.mapped for sample in samples if sample.mapped is not None), default=None),
            findings=findings,
            models=tuple(TracedModel(model.name, model.devices) for model in self._seen.models),
            samples=thinned(samples),
        )

    def _finished(self, ended: told.ScriptEnded) -> Trace:
        statement = self._record.statements.get(ended.statement or 0)
        notes = list(ended.gaps)
        if ended.failure:
            sentence = "Ran out of memory{at}." if ended.failure.code == "out-of-memory" else "Failed{at}."
            trace = self._result("failed", sentence, statement, ended.failure.message)
            trace = replace(trace, details=ended.failure.details)
        elif ended.exit_code:
            trace = self._result("failed", f"Exited with status {ended.exit_code}{{at}}.", statement)
        elif ended.at_forward:
            trace = self._result("done", "Stopped before the first forward pass{at}.", statement)
        else:
            trace = self._result("done", "Ran to the end.", None)
        if trace.status == "done" and not self._seen.has_loaded:
            notes.append(_NOTHING_LOADED_YET if ended.at_forward else _NOTHING_LOADED)
        return replace(trace, stopped_at_forward=ended.at_forward, exit_code=ended.exit_code, notes=tuple(notes))

    def _cut_off(self, status: Status, sentence: str, cause: str = "") -> Trace:
        self._record.charge_unfinished()
        trace = self._result(status, sentence, self._record.running, cause)
        return replace(trace, notes=("The script was not seen to its end, so it may have other mistakes.",))

    def _vanished(self, worker: Worker) -> Trace:
        ending = worker.ending()
        if self._phase == "starting":
            raise CkptscopeError(ending.sentence)
        if ending.killed:
            return self._cut_off("killed", "Killed{at}.", f"The cause was {ending.cause}.")
        trace = self._cut_off("failed" if ending.status else "done", f"Exited with status {ending.status}{{at}}.")
        return replace(trace, exit_code=ending.status)


def watch_script(options: TraceOptions, job: Job, *, position: int, name: str) -> Trace:
    """Traces the code, however it ends. Raises only if the worker cannot start on it."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptscope-", ignore_cleanup_errors=True))
        slate_file, output_file = os.path.join(folder, "slate"), os.path.join(folder, "output")
        shared = stack.enter_context(contextlib.closing(Slate.create(slate_file)))
        log = stack.enter_context(open(output_file, "a+b"))
        output = stack.enter_context(open(output_file, "rb", buffering=0))
        request = told.TraceScript(
            file=options.script or SNIPPET,
            text=options.text,
            arguments=options.args,
            variables=_variables(options),
            to_end=options.to_end,
            slate=slate_file,
        )
        watcher = _Watcher(options, shared, output, job, (position, name))
        watcher.report()
        with Worker(options.python, request, log) as worker:
            trace = watcher.follow(worker)
        watcher.pass_on_last_output()
    job.emit(RunUpdate(position, as_run(trace, name), restarted=True))
    return trace
