"""`check` of several files, where one that fails does not stop the rest."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ckptscope.api.opening import Source
from ckptscope.base.errors import Cancelled, CkptscopeError, Failure, OutOfResource, Severity, UsageError
from ckptscope.base.text import counted, listed
from ckptscope.findings.model import ERROR, NOTE, WARNING, Finding, Report
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.storage import sources


@dataclass(frozen=True, kw_only=True)
class FileReport(Report):
    """The report on one of several files. `file` is its location as it was given."""

    file: str


@dataclass(frozen=True)
class Reports:
    """A report for each file, in the order given. `severity` is the worst of theirs."""

    verdict: str
    severity: Severity
    files: tuple[FileReport, ...]


def _location(source: Source) -> str:
    if isinstance(source, Checkpoint):
        return source.location
    if not isinstance(source, (str, os.PathLike)):
        raise UsageError(f"Give a list of checkpoints' paths or URLs, not one with a {type(source).__name__} in it.")
    return sources.redact(os.fspath(source))


def _not_checked(error: CkptscopeError, file: str) -> Report:
    found = Finding(error.code, ERROR, str(error), sources.base_name(file), title="The file could not be checked")
    headline = "Could not be checked"
    return Report(f"{headline}. {error}", ERROR, (found,), error=Failure.of(error), headline=headline, cause=str(error))


def _summed_up(reports: list[FileReport]) -> Reports:
    checked = f"Checked {counted(len(reports), 'file')}"
    for severity in (ERROR, WARNING):
        if names := [report.file for report in reports if report.severity == severity]:
            return Reports(f"{checked}: {severity}s in {listed(names, 5)}.", severity, tuple(reports))
    return Reports(f"{checked}: no errors.", NOTE, tuple(reports))


def check_each(paths: Sequence[Source], check_one: Callable[[Source], Report]) -> Reports:
    """An option that suits none of the files is raised, as it would be for one."""
    if not paths:
        raise UsageError("The list of files is empty; give at least one.")
    reports, misuses = [], []
    for source, file in zip(paths, list(map(_location, paths)), strict=True):
        try:
            report = check_one(source)
        except (Cancelled, OutOfResource):
            raise
        except CkptscopeError as error:
            report = _not_checked(error, file)
            if isinstance(error, UsageError):
                misuses.append(error)
        reports.append(FileReport(**vars(report), file=file))
    if len(misuses) == len(paths):
        raise misuses[0]
    return _summed_up(reports)
