"""`check`: whether a checkpoint will load, and why not."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar, overload

from ckptscope.api.machines import Machines
from ckptscope.api.opening import (
    OnProgress,
    Path,
    Source,
    check_selection,
    new_job,
    opened,
    optional_model,
    optional_path,
    optional_text,
)
from ckptscope.api.several import Reports, check_each
from ckptscope.base.errors import Unreadable
from ckptscope.base.jobs import CancelToken, Job
from ckptscope.base.resources import guarded
from ckptscope.findings import report as reporting
from ckptscope.findings.model import CheckOptions, Report
from ckptscope.loading.forked import forking
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.storage import sources

S = TypeVar("S", bound=Source)


def run_check(
    checkpoint: Checkpoint,
    options: CheckOptions,
    machines: Machines,
    job: Job,
    typed: str = "",
    *,
    against: Checkpoint | None = None,
) -> Report:
    """`typed` is the checkpoint's location as the user wrote it, for the command that mends it.

    `against` is the file that `options.against` names, if the caller has it open.
    """
    check_selection(checkpoint, options.select)
    report = reporting.check(checkpoint, options, lambda: machines.get(options.python, job), job, against)
    if report.fix is None:
        return report
    location = sources.redact(typed) or checkpoint.whole_location
    is_folder = checkpoint.container.is_sharded or checkpoint.container.has_ranks or checkpoint.folder is not None
    return replace(report, fix_command=report.fix.command_line(location, is_folder))


def _check_source(
    path: Source, against: Source | None, options: CheckOptions, machines: Machines, job: Job, *, alone: bool
) -> Report:
    typed = os.fspath(path) if isinstance(path, (str, os.PathLike)) else ""
    with contextlib.ExitStack() as stack:
        try:
            checkpoint = stack.enter_context(opened(path, job, alone=alone))
        except Unreadable as error:
            name = path.name if isinstance(path, Checkpoint) else sources.base_name(typed)
            return reporting.unreadable_report(error, name)
        other = stack.enter_context(opened(against, job, alone=alone)) if against and not options.model else None
        return run_check(checkpoint, options, machines, job, typed, against=other)


@overload
def check(
    path: Source,
    *,
    on: object = ...,
    verify: bool = ...,
    model: str | None = ...,
    against: Source | None = ...,
    select: str | None = ...,
    python: Path | None = ...,
    trust: bool = ...,
    alone: bool = ...,
    progress: OnProgress | None = ...,
    cancel: CancelToken | None = ...,
) -> Report: ...
@overload
def check(
    path: list[S] | tuple[S, ...] | Iterator[S],
    *,
    on: object = ...,
    verify: bool = ...,
    model: str | None = ...,
    against: Source | None = ...,
    select: str | None = ...,
    python: Path | None = ...,
    trust: bool = ...,
    alone: bool = ...,
    progress: OnProgress | None = ...,
    cancel: CancelToken | None = ...,
) -> Reports: ...
@guarded()
def check(
    path: Source | list[S] | tuple[S, ...] | Iterator[S],
    *,
    on: object = None,
    verify: bool = False,
    model: str | None = None,
    against: Source | None = None,
    select: str | None = None,
    python: Path | None = None,
    trust: bool = False,
    alone: bool = False,
    progress: OnProgress | None = None,
    cancel: CancelToken | None = None,
) -> Report | Reports:
    """Says whether a checkpoint will load, and why not, as `ckptscope check` does.

    Args:
        path: A file, a folder of shards, a URL, or an open checkpoint; or a list of those.
        on: Ask about a machine with this device; "cpu" means one with no GPU. By default, about this one.
        verify: Read every byte, for CRC failures, NaN and Inf.
        model: Match the keys against your model, named as "net.py:Net(3)" or "package.module:Name".
            "auto" is the model of the folder's config.json, as transformers' from_pretrained loads it.
        against: Match the keys against another checkpoint, given in any of the ways that `path` is.
        select: The subtree that holds the weights.
        python: The interpreter, with torch, that builds the model and lists the devices.
        trust: Let model="auto" run the code that the config names.
        alone: Open a shard without the rest of its set. It applies to `against` too.

    Returns:
        A `Report`. A file that cannot be read gives a report too, with `error` set.
        For a list, `Reports`, whose `files` has a report for each.

    Example:
        for finding in ckptscope.check("model.pth", on="cpu").findings:
            print(finding.code, finding.message)
    """
    job = new_job(progress, cancel)
    options = CheckOptions(
        on=optional_text(on),
        verify=verify,
        model=optional_model(model),
        against=against.location if isinstance(against, Checkpoint) else optional_path(against),
        select=select,
        python=optional_path(python),
        trust=trust,
    )
    machines = Machines()

    def check_one(source: Source) -> Report:
        return _check_source(source, against, options, machines, job, alone=alone)

    with forking():
        if not isinstance(path, (list, tuple, Iterator)):
            return check_one(path)
        return check_each(list(path), check_one)
