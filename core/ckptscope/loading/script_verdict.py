"""What a comparison says of the user's own code, which it measures and never recommends."""

from __future__ import annotations

from ckptscope.base.text import counted, listed
from ckptscope.loading.results import Run
from ckptscope.loading.script import SNIPPET, TraceFinding, place_of


def place_in(run: Run, finding: TraceFinding) -> str:
    """The name of the step that a finding is about."""
    return place_of(finding.file, finding.line, (run.script and run.script.path) or SNIPPET)


def verdict_on(run: Run) -> str:
    if run.status == "cancelled":
        return f"{run.strategy} was cancelled."
    if run.status != "done":
        how = "was killed" if run.status == "killed" else "failed"
        return f"{run.strategy} {how} at {run.last_step}." if run.last_step else f"{run.strategy} {how}."
    if not run.findings:
        return f"{run.strategy} has no findings."
    found = [f"{finding.code} at {place_in(run, finding)}" for finding in run.findings]
    return f"{run.strategy} has {counted(len(found), 'finding')}: {listed(found)}."
