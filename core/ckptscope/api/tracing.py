"""`trace`: what each line of the user's own script costs, and where its weights go."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace

from ckptscope.api.opening import Path, new_job, optional_path
from ckptscope.base.errors import CkptscopeError, UsageError, reason
from ckptscope.base.jobs import CancelToken, Job
from ckptscope.base.resources import guarded
from ckptscope.loading.results import RunUpdate
from ckptscope.loading.tracing.results import ScriptOutput, Trace, TraceOptions
from ckptscope.loading.tracing.watcher import watch_script
from ckptscope.model.devices import parse_target

_NOT_SCRIPTS = {
    ".ipynb": "is a notebook; make a script of it with `jupyter nbconvert --to script`, and trace that",
    ".sh": "is a shell script; trace the Python script that it runs",
}


def _check_script(script: str) -> None:
    """Raises unless it is a file that Python could take for source."""
    if os.path.isdir(script):
        raise UsageError(f"{script} is a folder; name the Python script that loads the model.")
    if cause := _NOT_SCRIPTS.get(os.path.splitext(script)[1].lower()):
        raise UsageError(f"{script} {cause}.")
    if script in ("python", "python3", "torchrun") and not os.path.exists(script):
        raise UsageError(f"Leave out `{script}`: write `ckptscope trace SCRIPT.py`. --python chooses the interpreter.")
    try:
        with open(script, "rb") as file:
            head = file.read(4096)
    except OSError as error:
        code = "not-found" if isinstance(error, FileNotFoundError) else None
        raise CkptscopeError(f"Cannot read the script {script} ({reason(error)}); check its path.", code) from None
    if b"\0" in head:
        raise UsageError(
            f"{script} is not a Python script; name the script that loads it, or measure a checkpoint with "
            "`ckptscope compare`."
        )


def run_trace(options: TraceOptions, job: Job, *, position: int = 0, name: str = "") -> Trace:
    """Runs the code, and emits `ScriptOutput` and a `RunUpdate` at `position`, for a row called `name`.

    A script that fails, is killed or is cancelled gives a `Trace` too. `as_run` makes the row from it.
    """
    if options.text is None:
        options = replace(options, script=os.path.expanduser(options.script))
        _check_script(options.script)
    if options.path is not None:
        options = replace(options, device=parse_target(options.device))
    return watch_script(options, job, position=position, name=name)


def _to_stderr(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


@guarded()
def trace(
    script: Path,
    args: Iterable[object] = (),
    *,
    to_end: bool = False,
    python: Path | None = None,
    on_output: Callable[[str], object] | None = None,
    on_update: Callable[[RunUpdate], object] | None = None,
    cancel: CancelToken | None = None,
) -> Trace:
    """Runs your script in a fresh process, and measures each of its lines, as `ckptscope trace` does.

    Args:
        script: A Python file. It really runs, as under `python script`, so it writes whatever it usually writes.
        args: Its arguments, as a list.
        to_end: Go on past the first forward pass.
        python: The interpreter, with the script's packages, that it runs in.
        on_output: Hears what the script prints. By default that goes to standard error.
        on_update: Hears a `RunUpdate` several times a second.

    Returns:
        A `Trace`. A script that fails or is killed has that `status`, and its `line`; it is not an exception.

    Example:
        for finding in ckptscope.trace("train.py", ["--resume", "last.pth"]).findings:
            print(finding.line, finding.message, finding.advice)
    """
    if isinstance(args, (str, bytes, os.PathLike)):
        raise UsageError("args= takes a list, such as ['--resume', 'last.pth'], not one string.")
    options = TraceOptions(
        script=optional_path(script) or "",
        args=tuple(map(str, args)),
        to_end=to_end,
        python=optional_path(python),
    )

    def tell(event: object) -> None:
        if isinstance(event, ScriptOutput):
            (on_output or _to_stderr)(event.text)
        elif on_update and isinstance(event, RunUpdate):
            on_update(event)

    return run_trace(options, new_job(None, cancel, tell))
