"""Divides a run's picture into a column for each step, and says where each moment falls in it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from ckptscope.loading.results import StepResult
from ckptscope.loading.steps import READ_WEIGHTS, START_DEVICE
from ckptscope_gui.memory.board import Entry
from ckptscope_gui.memory.script_columns import code_of, findings_by_step, grouped_steps

Axis = Literal["step", "time"]
# `stopped` is the step in which the run failed, or was killed or cancelled.
State = Literal["done", "running", "stopped", "ahead"]
# The widths of columns, in characters of code.
_ASIDE_WIDTH, _NARROWEST, _WIDEST = 14, 16, 32
_FOLDED_WIDTH = 9


class Span(NamedTuple):
    start: float
    end: float

    @property
    def length(self) -> float:
        return self.end - self.start


class Column(NamedTuple):
    """One step. `box` is where its code goes, from 0 to 1, and `seconds` when it ran, on its trace's clock.

    For a script, `findings` has the codes of those on this line, and `folded` counts the lines if it has several.
    """

    name: str
    code: str
    state: State
    result: StepResult | None
    seconds: Span
    box: Span = Span(0, 0)
    findings: tuple[str, ...] = ()
    folded: int = 0

    @property
    def is_aside(self) -> bool:
        """Whether it shows no code: it belongs to the measurement, or holds several lesser lines."""
        return bool(self.folded) or self.name in (START_DEVICE.name, READ_WEIGHTS.name)


def _with_device(code: str, device: str) -> str:
    """The code with the target written out, since the line that sets `device` is not shown."""
    return re.sub(r"(?<=[=(])device(?=[,)])", lambda _: f'"{device}"', code)


def _steps_ahead(entry: Entry) -> list[tuple[str, str]]:
    """The names and code of the steps that have not ended."""
    if entry.run.status == "done" or entry.expected is None:
        return []
    ended = [step.name for step in entry.run.steps]
    counted = len(ended) - ended.count(START_DEVICE.name)
    ahead = [(step.name, step.code) for step in entry.expected.steps[counted:]]
    will_start_device = entry.running_step == START_DEVICE.name or entry.group.comparison.device != "cpu"
    if not ended and will_start_device:
        ahead.insert(0, (START_DEVICE.name, START_DEVICE.code))
    return ahead


def _stopped_at(entry: Entry, columns: list[Column]) -> int | None:
    """The column in which the run ended badly, or is predicted to."""
    run, free = entry.run, entry.group.comparison.device_free_bytes
    if entry.is_predicted:
        if run.fits is not False:
            return None
        # A run that lacks a device fails as soon as it needs any room there.
        room = 0 if run.status == "failed" else free
        is_shared = entry.group.comparison.device == "mps"
        for point in entry.trace.points:
            if len(entry.gpus) > 1 and run.status != "failed":
                is_over = any(point.on(gpu).reserved > (entry.room_on(gpu) or math.inf) for gpu in entry.gpus)
            else:
                is_over = room is not None and point.reserved + (point.host if is_shared else 0) > room
            if is_over:
                return math.ceil(point.time) - 1
        return None
    if run.status == "failed" and run.steps and run.details:
        # The worker reports the step that raised, and then its traceback.
        return len(run.steps) - 1
    if run.status in ("failed", "killed", "cancelled") and run.samples and columns:
        return min(len(run.steps), len(columns) - 1)
    return None


def _placed(columns: list[Column]) -> list[Column]:
    widths = []
    for column in columns:
        longest = max(map(len, column.code.split("\n")))
        width = _ASIDE_WIDTH if column.is_aside else min(max(longest + 3, _NARROWEST), _WIDEST)
        widths.append(_FOLDED_WIDTH if column.folded else width)
    placed, left = [], 0.0
    for column, width in zip(columns, widths, strict=True):
        right = left + width / sum(widths)
        placed.append(column._replace(box=Span(left, right)))
        left = right
    return placed


def _joined(steps: Sequence[StepResult]) -> StepResult:
    """Several steps as one, which leaves memory as the last did."""
    return replace(
        steps[-1],
        code="\n".join(step.code for step in steps),
        seconds=sum(step.seconds for step in steps),
        read_bytes=sum(step.read_bytes for step in steps),
        host_to_device_bytes=sum(step.host_to_device_bytes for step in steps),
        device_to_host_bytes=sum(step.device_to_host_bytes for step in steps),
    )


def _script_columns(entry: Entry) -> list[Column]:
    """Each column ends when its line last did, and so takes in the cheap lines before it."""
    run, findings = entry.run, findings_by_step(entry.run)
    columns, clock = [], 0.0
    for steps in grouped_steps(run):
        step, end = _joined(steps), max(clock, steps[-1].start + steps[-1].seconds)
        state: State = "stopped" if step.name == run.last_step and run.status != "done" else "done"
        column = Column(step.name, step.code, state, step, Span(clock, end))
        if len(steps) > 1:
            columns.append(column._replace(folded=len(steps)))
        else:
            columns.append(column._replace(findings=tuple(found.code for found in findings.get(step.name, ()))))
        clock = end
    rest = Span(clock, max(clock, entry.trace.seconds))
    if entry.is_pending and entry.running_step:
        columns.append(Column(entry.running_step, code_of(run, entry.running_step), "running", None, rest))
    elif run.status != "done" and run.last_step and all(column.state != "stopped" for column in columns):
        columns.append(Column(run.last_step, code_of(run, run.last_step), "stopped", None, rest))
    return columns


def columns_of(entry: Entry) -> list[Column]:
    """Every step of the run, those still to come too."""
    if entry.script:
        return _placed(_script_columns(entry))
    trace, device = entry.trace, entry.group.comparison.device
    columns, clock = [], 0.0
    for step in entry.run.steps:
        end = max(clock, step.start + step.seconds - trace.origin)
        columns.append(Column(step.name, _with_device(step.code, device), "done", step, Span(clock, end)))
        clock = end
    for name, code in _steps_ahead(entry):
        end = max(clock, trace.seconds)
        state: State = "running" if entry.is_pending and name == entry.running_step else "ahead"
        columns.append(Column(name, _with_device(code, device), state, None, Span(clock, end)))
        clock = end
    if (at := _stopped_at(entry, columns)) is not None:
        columns[at] = columns[at]._replace(state="stopped")
    return _placed(columns)


class Ruler:
    """Places a run's moments from 0 to 1: each step across its own column, or all on a clock of `seconds`."""

    def __init__(self, columns: list[Column], axis: Axis, seconds: float) -> None:
        self.columns, self.axis, self.seconds = columns, axis, seconds or 1.0
        self._timed = [column for column in columns if column.name != START_DEVICE.name]

    def span(self, column: Column) -> Span:
        """Where the column's part of the curves lies."""
        if self.axis == "step":
            return column.box
        return Span(column.seconds.start / self.seconds, column.seconds.end / self.seconds)

    def place(self, time: float) -> float:
        if self.axis == "time":
            return time / self.seconds
        if not self._timed:
            return 0.0
        last_begun = next((c for c in reversed(self._timed) if c.seconds.length), self._timed[0])
        column = next((c for c in self._timed if time <= c.seconds.end + 1e-9), last_begun)
        length = column.seconds.length
        if column.result is None:
            # Nobody knows how long an unfinished step takes, so its curve nears the edge and never reaches it.
            length += 0.5
        share = (time - column.seconds.start) / length if length else 0.0
        return column.box.start + min(1.0, share) * column.box.length
