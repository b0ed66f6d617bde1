"""Decides which candidates are a run's checkpoints, and what each one's line in the list says."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckptscope.runs import scalars
from ckptscope.runs.candidates import Candidate, Stamp
from ckptscope.runs.names import NameFacts, read_names
from ckptscope.runs.records import Record
from ckptscope.runs.results import RunCheckpoint, Skipped

_NAMED_AS_ONE = re.compile(r"(?i)\.(pth?|ckpt|safetensors)(\.tar)?$")
_OF_ANOTHER_PART = re.compile(r"(?i)(^|[^a-z])(optim(izer)?|sched(uler)?|rng|scaler)[^/]*$")


class Examined(NamedTuple):
    """`stamp` is from after the reading."""

    candidate: Candidate
    record: Record
    stamp: Stamp

    @property
    def is_being_written(self) -> bool:
        has_changed = self.stamp.digest != self.record.stamp
        is_incomplete = self.record.kind in ("damaged", "foreign") or self.record.has_broken_companion
        return has_changed or (is_incomplete and self.stamp.is_recent)


@dataclass(eq=False)
class Member:
    """A checkpoint of the run, while it is being read."""

    line: RunCheckpoint
    record: Record
    stamp: Stamp
    name_facts: NameFacts
    previous: Member | None = None


def _belongs(examined: Examined, facts: NameFacts) -> bool:
    """What cannot be read is judged by its name."""
    candidate, record, stamp = examined
    if record.kind in ("whole", "weightless"):
        return record.kind == "whole"
    if not stamp.modified:  # It has been deleted, or is a link to something that was.
        return False
    if candidate.is_folder:
        return True
    if _OF_ANOTHER_PART.search(candidate.name) and not record.format:
        return False
    is_numbered = facts.step is not None or facts.epoch is not None or bool(facts.counters)
    if record.kind == "foreign":
        return bool(_NAMED_AS_ONE.search(candidate.name)) and (is_numbered or not stamp.size)
    return bool(_NAMED_AS_ONE.search(candidate.name) or is_numbered or record.format)


def _line(examined: Examined, facts: NameFacts) -> RunCheckpoint:
    candidate, record, stamp = examined
    held = {key: value for key, value in facts.metrics.items() if key not in record.scalars} | record.scalars
    step_key, epoch_key, loss_key = scalars.step_name(held), scalars.epoch_name(held), scalars.loss_name(held)
    step = int(held[step_key]) if step_key else facts.step
    epoch = held[epoch_key] if epoch_key else facts.epoch
    # A bare number is the step, unless it follows the epoch, which people count from 0 or from 1.
    if step is None and facts.number is not None and (epoch is None or abs(facts.number - epoch) > 1):
        step = facts.number
    line = RunCheckpoint(
        name=candidate.name,
        location=candidate.path,
        state="whole" if record.kind == "whole" else "damaged",
        step=step,
        epoch=epoch,
        loss=float(held[loss_key]) if loss_key else None,
        loss_name=loss_key or "",
        scalars={key: value for key, value in held.items() if key not in (step_key, epoch_key)},
        size=stamp.size,
        modified=stamp.modified,
        format=record.format,
        is_folder=candidate.is_folder,
        devices=record.devices,
        needs=record.needs,
        verdict=record.verdict,
        severity=record.severity,
        detail=record.detail,
        aliases=candidate.aliases,
    )
    if not examined.is_being_written:
        return line
    detail = "It is not whole, but has only just changed. If it stays so for a minute, it counts as damaged."
    return replace(line, state="writing", verdict="Incomplete: being written?", severity="note", detail=detail)


def sort_out(found: Sequence[Examined]) -> tuple[list[Member], list[Skipped]]:
    """The run's checkpoints, in no order, and the files that only look like them."""
    members, skipped = [], []
    for examined, facts in zip(found, read_names([each.candidate.name for each in found]), strict=True):
        if _belongs(examined, facts):
            members.append(Member(_line(examined, facts), examined.record, examined.stamp, facts))
        elif examined.record.detail:
            skipped.append(Skipped(examined.candidate.name, examined.record.detail))
    return members, skipped
