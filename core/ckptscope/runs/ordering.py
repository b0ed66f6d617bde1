"""Puts checkpoints in training order, and finds the one that each follows."""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ckptscope.base.text import natural_key
from ckptscope.runs.members import Member

_COMES_LAST = re.compile(r"(?i)(^|[^a-z])(last|latest|final)([^a-z]|$)|^(adapter_|pytorch_)?model\.(safetensors|bin)")
_COMES_FIRST = re.compile(r"(?i)(^|[^a-z])(init|initial|untrained)([^a-z]|$)")
_Position = tuple[float, ...]


def _kind(member: Member) -> Hashable:
    """Equal for checkpoints that say where they stand in the same way."""
    says = member.line.epoch is not None, member.line.step is not None
    return says if any(says) or not member.name_facts.counters else member.name_facts.series


def _position(member: Member, beside: Member) -> _Position:
    """By what both checkpoints say. The epoch comes first, since some loops count steps within it."""
    pairs = [(member.line.epoch, beside.line.epoch), (member.line.step, beside.line.step)]
    shared = tuple(own for own, other in pairs if own is not None and other is not None)
    if not shared and member.name_facts.series == beside.name_facts.series:
        return member.name_facts.counters
    return shared


def _without_numbers(member: Member) -> tuple[int, float, str]:
    """For those that numbers do not tell apart."""
    name = member.line.name
    if _COMES_FIRST.search(name):
        rank = -1
    elif _COMES_LAST.search(name):
        rank = 1
    else:
        rank = 0
    return rank, member.line.modified, natural_key(name)


def _among_equals(member: Member) -> tuple[bool, int, str]:
    """A copy such as best.pt follows the numbered checkpoint of its step."""
    facts = member.name_facts
    is_copy = facts.step is None and facts.epoch is None and not facts.counters
    return is_copy, _without_numbers(member)[0], natural_key(member.line.name)


def _sorted(alike: list[Member]) -> list[Member]:
    if not _position(alike[0], alike[0]):
        return sorted(alike, key=_without_numbers)
    return sorted(alike, key=lambda member: (_position(member, member), _among_equals(member)))


def _insert(ordered: list[Member], member: Member) -> None:
    """Numbers bound its place, and within those bounds its time decides."""
    low, high = 0, len(ordered)
    for at, other in enumerate(ordered):
        own, others = _position(member, other), _position(other, member)
        if own and (own, _among_equals(member)) < (others, _among_equals(other)):
            high = at
            break
        if own:
            low = at + 1
    earlier = [at for at in range(low, high) if _without_numbers(ordered[at]) <= _without_numbers(member)]
    ordered.insert(earlier[-1] + 1 if earlier else low, member)


def in_training_order(members: Sequence[Member]) -> list[Member]:
    kinds: dict[Hashable, list[Member]] = {}
    for member in members:
        kinds.setdefault(_kind(member), []).append(member)
    groups = sorted(map(_sorted, kinds.values()), key=lambda alike: (not _position(alike[0], alike[0]), -len(alike)))
    ordered = groups[0] if groups else []
    for group in groups[1:]:
        for member in group:
            _insert(ordered, member)
    return ordered


def _parallel_series(members: Sequence[Member]) -> set[str]:
    """Those that were saved side by side, such as a model and its average, or two runs."""
    at_position: dict[object, set[str]] = collections.defaultdict(set)
    for member in members:
        if (position := _position(member, member)) and "#" in member.name_facts.series:
            at_position[position].add(member.name_facts.series)
    shared = collections.Counter(series for found in at_position.values() if len(found) > 1 for series in found)
    return {series for series, count in shared.items() if count > 1}


def link_to_previous(ordered: Sequence[Member]) -> None:
    """Each whole checkpoint follows the last one of its series and architecture, or else the last of all."""
    whole = [member for member in ordered if member.line.state == "whole"]
    parallel = _parallel_series(whole)
    of_series: dict[str, Member] = {}
    of_outline: dict[str, Member] = {}
    last: Member | None = None
    for member in whole:
        series, outline = member.name_facts.series, member.record.outline
        member.previous = of_series.get(series) if series in parallel else of_outline.get(outline, last)
        if member.previous:
            member.line = replace(member.line, previous=member.previous.line.name)
        of_series[series] = of_outline[outline] = last = member
