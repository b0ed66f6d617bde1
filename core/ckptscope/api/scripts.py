"""The user's own code as a row of a comparison, for `compare --script` and for the window."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckptscope.api.opening import Path, optional_path
from ckptscope.api.tracing import run_trace
from ckptscope.base.jobs import Job, Progress
from ckptscope.loading.catalogue import all_strategies
from ckptscope.loading.results import Comparison, LoadOptions, Run, RunUpdate
from ckptscope.loading.script import Script, free_name, kept_output, place_of, read_script
from ckptscope.loading.tracing.as_run import as_run
from ckptscope.loading.tracing.results import ScriptOutput, TraceOptions
from ckptscope.loading.verdict import judged
from ckptscope.model.checkpoint import Checkpoint

# Once a GPU has been started, setting such a variable does nothing, and the script would get the wrong one.
_PICKS_ITS_GPUS = re.compile(r"""["'](CUDA|HIP|ROCR)_VISIBLE_DEVICES["']""")
_OWN_GPUS = "It picks its own GPUs, so it was given no path or device, and starting a GPU is in its figures."
_NO_LOCAL_FILE = "The checkpoint is not a local file, so it was given no path or device."


def read_scripts(given: Path | Iterable[Path] | None) -> list[Script]:
    """One script or several, each with a name of its own for its row."""
    paths = [given] if isinstance(given, (str, os.PathLike)) or not isinstance(given, Iterable) else given
    scripts: list[Script] = []
    for path in paths:
        if (location := optional_path(path)) is not None:
            script = read_script(location)
            taken = {*all_strategies(), *(other.name for other in scripts)}
            scripts.append(replace(script, name=free_name(script.name, taken)))
    return scripts


def _as_it_is_now(script: Script) -> Script:
    if script.path and not script.is_edited:
        return replace(script, source=read_script(script.path).source)
    return script


def _trace_options(
    script: Script, checkpoint: Checkpoint | None, setting: Comparison, options: LoadOptions
) -> tuple[TraceOptions, tuple[str, ...]]:
    """How to run it, and a note if that is not as a strategy starts."""
    plain = TraceOptions(
        script=script.path,
        args=script.arguments,
        text=None if script.path and not script.is_edited else script.source,
        to_end=script.to_the_end,
        python=options.python,
    )
    if checkpoint is None:
        return plain, ()
    if not checkpoint.files:
        return plain, (_NO_LOCAL_FILE,)
    if setting.gpus and _PICKS_ITS_GPUS.search(script.source):
        return plain, (_OWN_GPUS,)
    device, files = next(iter(setting.gpus), "cpu"), tuple(checkpoint.files)
    return replace(plain, path=checkpoint.opened_as, device=device, files=files, cold=options.cold), ()


def _row(
    script: Script, checkpoint: Checkpoint | None, setting: Comparison, options: LoadOptions, position: int, job: Job
) -> Run:
    output = ""

    def hear(event: object) -> None:
        nonlocal output
        if isinstance(event, ScriptOutput):
            output = kept_output(output + event.text)
        job.emit(event)

    script = _as_it_is_now(script)
    how, notes = _trace_options(script, checkpoint, setting, options)
    job.emit(Progress(f"Running {script.name}"))
    trace = run_trace(how, Job(hear, job.token), position=position, name=script.name)
    if trace.stopped_at_forward:
        notes += (trace.message,)
    run = replace(
        as_run(trace, script.name),
        title=script.title,
        code=script.source,
        script=script,
        findings=trace.findings,
        last_step=place_of(trace.file, trace.line, trace.script) if trace.file and trace.line else "",
        notes=(*trace.notes, *notes),
        output=output,
    )
    job.emit(RunUpdate(position, run, restarted=True))
    return run


def with_scripts(
    comparison: Comparison, scripts: Sequence[Script], checkpoint: Checkpoint | None, options: LoadOptions, job: Job
) -> Comparison:
    """Runs each script once, and adds its row. Of a prediction, only the setting and the reasons are kept."""
    if comparison.predicted:
        unfit = {run.strategy: f"It is not expected to fit. {run.message}" for run in comparison.runs}
        skipped = {**(comparison.skipped or {}), **unfit}
        comparison = replace(comparison, runs=(), predicted=False, notes=(), skipped=skipped)
    runs = list(comparison.runs)
    for script in scripts:
        if job.token.cancelled:
            runs.append(Run(script.name, script.title, "cancelled", code=script.source, script=script))
        else:
            runs.append(_row(script, checkpoint, comparison, options, len(runs), job))
    return judged(replace(comparison, runs=tuple(runs)), model_seen=bool(options.model))
