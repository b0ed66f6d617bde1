"""Which of a script's lines get a column. A real script has more than a picture can hold."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from ckptscope.loading.results import Run, StepResult
from ckptscope.loading.script import TraceFinding
from ckptscope.loading.script_verdict import place_in

_MOST_UNFOLDED, _KEPT_WHEN_FOLDING = 7, 5


def findings_by_step(run: Run) -> dict[str, list[TraceFinding]]:
    found: dict[str, list[TraceFinding]] = {}
    for finding in run.findings:
        found.setdefault(place_in(run, finding), []).append(finding)
    return found


def _bytes_moved(step: StepResult, before: StepResult | None) -> int:
    held = step.private_bytes + (step.allocated_bytes or 0)
    held_before = before.private_bytes + (before.allocated_bytes or 0) if before else 0
    return step.read_bytes + step.host_to_device_bytes + step.device_to_host_bytes + abs(held - held_before)


def grouped_steps(run: Run) -> list[Sequence[StepResult]]:
    """The steps of each column. Those with a finding, the last, and those that moved the most stand alone."""
    steps = run.steps
    if len(steps) <= _MOST_UNFOLDED:
        return [[step] for step in steps]
    notable = {*findings_by_step(run), run.last_step}
    alone = {at for at, step in enumerate(steps) if step.name in notable}
    moved = [_bytes_moved(step, before) for step, before in zip(steps, (None, *steps), strict=False)]
    for at in sorted(range(len(steps)), key=lambda at: (moved[at], steps[at].seconds), reverse=True):
        if len(alone) < _KEPT_WHEN_FOLDING:
            alone.add(at)
    columns = itertools.groupby(range(len(steps)), key=lambda at: at if at in alone else None)
    return [[steps[at] for at in together] for _, together in columns]


def line_of(run: Run, step_name: str) -> int | None:
    """The number of a step's line, if it is in the script itself."""
    named = re.fullmatch("line ([1-9][0-9]{0,8})", step_name)
    return int(named[1]) if named and int(named[1]) <= run.code.count("\n") + 1 else None


def code_of(run: Run, step_name: str) -> str:
    """The first line of a statement that has not ended, or failing that, its name."""
    number = line_of(run, step_name)
    return run.code.split("\n")[number - 1].strip() if number else step_name
