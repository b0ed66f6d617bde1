"""What checkpoints' names say of their place in a run."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

_STEP_WORDS = r"global[-_]?steps?|steps?|iterations?|iters?|itr?|updates?|batch(?:es)?|ba"
_AMOUNT = r"(\d{1,15}(?:\.\d+(?=[km]))?)([km](?![a-z]))?"
# The number may follow its word, or come before a plural.
_STEP = [rf"(?<![a-z])(?:{_STEP_WORDS})[-_= ]?{_AMOUNT}", rf"{_AMOUNT}[-_ ]?(?:steps|iters|iterations|updates)"]
_EPOCH = [r"(?<![a-z])(?:epochs?|ep)[-_= ]?(\d{1,9})", r"(?<![a-z\d])e(\d{1,9})(?![a-z\d])", r"(\d{1,9})[-_ ]?epochs"]
_METRIC = r"(?<![a-z])([a-z][a-z_]*?\d?)(?:=|[-_]?(?<!\d))(-?\d{1,15}\.\d+(?:e-?\d+)?)(?![km\d])"
_SCALE = {None: 1, "k": 1000, "m": 1_000_000}
_MOMENT = r"20\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?:[-_t ]?[0-2]\d(?:[-_:.]?[0-5]\d){1,2})?(?!\d)|1[5-9]\d{8}"
_NO_COUNT = r"(?<![a-z])(?:version|v|rank|seed|fold|run|trial|fp|bf)[-_=]?\d+"
_NUMBER = rf"(?P<decimal>\d+\.\d+)|(?P<label>{_NO_COUNT})|(?<!\d)(?P<moment>{_MOMENT})|{_AMOUNT}"
_PLAINLY_NUMBERED = r"(?:.*/)?(?:checkpoint|ckpt|model|snapshot|)[-_]?#(?:\.[a-z.]+|/[^#]*)?"


class NameFacts(NamedTuple):
    """`series` is the name without its numbers, and `counters` are those that differ within that series.

    `number` is the one counter, where there is just one and it is no date.
    """

    step: int | None
    epoch: int | None
    metrics: dict[str, float]
    series: str
    counters: tuple[int, ...]
    number: int | None


def _amount(digits: str, unit: str | None) -> int:
    return round(float(digits) * _SCALE[unit])


def _last_match(patterns: list[str], name: str) -> re.Match[str] | None:
    """The last, since the folders above a checkpoint may name a run's settings."""
    for pattern in patterns:
        if found := list(re.finditer(pattern, name)):
            return found[-1]
    return None


class _Split(NamedTuple):
    series: str
    numbers: list[int]
    has_moment: bool


def _split(name: str) -> _Split:
    numbers: list[int] = []
    moments: list[str] = []

    def mask(match: re.Match[str]) -> str:
        if match["decimal"]:
            return "~"
        if match["label"]:
            return match[0]
        if match["moment"]:
            moments.append(match[0])
            numbers.append(int(re.sub(r"\D", "", match[0])))
        else:
            numbers.append(_amount(match[4], match[5]))
        return "#"

    return _Split(re.sub(_NUMBER, mask, name.replace("#", "_")), numbers, bool(moments))


def read_names(names: Sequence[str]) -> list[NameFacts]:
    """Together, since only its neighbours tell the 100 of resnet50_100.pt from the 50."""
    lowered = [name.lower() for name in names]
    splits = [_split(name) for name in lowered]
    values: dict[tuple[str, int], set[int]] = collections.defaultdict(set)
    for split in splits:
        for at, number in enumerate(split.numbers):
            values[split.series, at].add(number)
    found = []
    for name, split in zip(lowered, splits, strict=True):
        counters = [number for at, number in enumerate(split.numbers) if len(values[split.series, at]) > 1]
        if not counters and re.fullmatch(_PLAINLY_NUMBERED, split.series):
            counters = split.numbers[-1:]
        step, epoch = _last_match(_STEP, name), _last_match(_EPOCH, name)
        is_bare = len(counters) == 1 and not split.has_moment
        found.append(
            NameFacts(
                step=_amount(step[1], step[2]) if step else None,
                epoch=int(epoch[1]) if epoch else None,
                metrics={key.strip("_"): float(value) for key, value in re.findall(_METRIC, name.rpartition("/")[2])},
                series=split.series,
                counters=tuple(counters),
                number=counters[0] if is_bare else None,
            )
        )
    return found
