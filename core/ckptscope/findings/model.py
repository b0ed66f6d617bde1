"""A finding, a check's options, and its report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ckptscope.base.codec import RARE
from ckptscope.base.errors import Failure, Severity
from ckptscope.model.repairs import Fix

ERROR: Severity = "error"
WARNING: Severity = "warning"
NOTE: Severity = "note"
_MOST_KEYS = 1000


@dataclass(frozen=True)
class Finding:
    """`where` is the first key, file or class concerned; `keys` lists up to a thousand.

    `title` names the trouble in a few plain words. It is empty in an older server's answer, so show `heading`.
    `remedy` is the advice for someone with no command line, where `advice` names its options.
    `snippet` is Python that cures the finding, if there is any; it may use the caller's `model`.
    `stops_load` says that the file's usual loader raises, rather than something after it.
    `companion` is the file that it is about, where that lies beside a folder's weights.
    """

    code: str
    severity: Severity
    message: str
    where: str = ""
    keys: tuple[str, ...] = ()
    advice: str = ""
    fix: Fix | None = None
    title: str = ""
    remedy: str = ""
    snippet: str = ""
    stops_load: bool = False
    companion: str = field(default="", metadata=RARE)

    @property
    def heading(self) -> str:
        return self.title or self.code.replace("-", " ").capitalize()


def finding(
    code: str,
    severity: Severity,
    message: str,
    keys: Sequence[str] = (),
    advice: str = "",
    fix: Fix | None = None,
    *,
    title: str = "",
    remedy: str = "",
    snippet: str = "",
    stops_load: bool = False,
) -> Finding:
    """A finding about these `keys`. One with a `fix` and no `snippet` is later given the fix's own."""
    return Finding(
        code,
        severity,
        message,
        where=keys[0] if keys else "",
        keys=tuple(keys[:_MOST_KEYS]),
        advice=advice,
        fix=fix,
        title=title,
        remedy=remedy,
        snippet=snippet,
        stops_load=stops_load,
    )


@dataclass(frozen=True)
class CheckOptions:
    """`on` asks about a machine with that device and no later one; by default, about this machine."""

    on: str | None = None
    verify: bool = False
    model: str | None = None
    against: str | None = None
    select: str | None = None
    python: str | None = None
    # Lets `auto` run the code that a config names.
    trust: bool = False


@dataclass(frozen=True)
class Report:
    """What `check` found. `severity` is that of the worst finding.

    `fix` combines the fixes of the errors and warnings, and `fix_command` is the same as a command line.
    `fix_arguments` are the options of the one `export` that cures all that can be cured, and `unfixed` has the codes
    of the errors that it leaves.
    `headline` is the verdict in a few words that name what fails, and `cause` is the sentence behind it.
    `map_location_line` is the line of Python that loads the file, where a missing device is all that stops it.
    `error` is set if the file could not be read at all.
    """

    verdict: str
    severity: Severity
    findings: tuple[Finding, ...]
    fix: Fix | None = None
    fix_command: str = ""
    error: Failure | None = field(default=None, metadata=RARE)
    headline: str = ""
    cause: str = ""
    map_location_line: str = ""
    fix_arguments: tuple[str, ...] = ()
    unfixed: tuple[str, ...] = ()
