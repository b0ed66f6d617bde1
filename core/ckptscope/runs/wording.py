"""A run's figures in words, the same on the command line and in the window."""

from __future__ import annotations

import collections
import math
import re
from itertools import compress

from ckptscope.base.text import counted, listed
from ckptscope.runs.results import History, Layer, Number, RunCheckpoint


def number_text(value: Number | None, digits: int = 4) -> str:
    if value is None:
        return "–"
    if isinstance(value, int):
        return f"{value:,}"
    if not math.isfinite(value):
        return str(value).replace("nan", "NaN").replace("inf", "Inf")
    return f"{value:,.0f}" if 10**digits - 1 < abs(value) < 1e5 else f"{value:.{digits}g}"


def change_text(change: float | None) -> str:
    if change is None:
        return "–"
    if change == math.inf:
        return "from 0"
    if change >= 10:
        return f"{change:.3g}×"
    return f"{change:.0%}" if change >= 1 else f"{change * 100:.2g}%".replace("1e+02", "100")


def non_finite_text(layer: Layer, at: int) -> str:
    """As in "3 NaN, 1 Inf"; empty where there is none."""
    counts = [(layer.nans[at], "NaN"), (layer.infinities[at], "Inf")]
    return ", ".join(f"{count:,} {word}" for count, word in counts if count)


def alarm_counts(history: History) -> list[int]:
    """For each checkpoint, how many of its tensors are known to hold NaN or Inf."""
    places, counts = range(len(history.checkpoints)), collections.Counter[int]()
    for layer in history.layers:
        counts.update({*compress(places, layer.nans), *compress(places, () if layer.expects_inf else layer.infinities)})
    return [counts[at] for at in places]


def verdict_text(checkpoint: RunCheckpoint, alarms: int = 0) -> str:
    """A checkpoint that loads but has `alarms` is not called OK."""
    parts = [f"NaN or Inf in {counted(alarms, 'tensor')}"] if alarms else []
    if not alarms or checkpoint.severity != "note":
        parts.append(checkpoint.verdict)
    if checkpoint.needs and checkpoint.state == "whole":
        parts.append(f"needs {listed(checkpoint.needs, 2)}")
    return "; ".join(parts)


def scalar_columns(history: History, most: int) -> list[str]:
    """The names of the scalars most worth a column: losses, and then those that vary."""
    values: dict[str, list[Number]] = collections.defaultdict(list)
    for checkpoint in history.checkpoints:
        for name, value in checkpoint.scalars.items():
            values[name].append(value)
    losses = {checkpoint.loss_name for checkpoint in history.checkpoints}
    return sorted(values, key=lambda name: (name not in losses, len(set(values[name])) < 2))[:most]


def _at(history: History, name: str) -> str:
    checkpoint = next(each for each in history.checkpoints if each.name == name)
    is_in_name = str(checkpoint.step) in (number.lstrip("0") for number in re.findall(r"\d+", name))
    return name if checkpoint.step is None or is_in_name else f"{name} (step {checkpoint.step:,})"


def growth_tells_most(history: History) -> bool:
    """When NaN is in many tensors at once, the layer that had grown before says more than the first of them."""
    first, growth = history.first_non_finite, history.largest_growth
    if not first or not growth:
        return growth is not None
    names = [each.name for each in history.checkpoints]
    return len(first.keys) > 1 and names.index(growth.checkpoint) <= names.index(first.checkpoint)


def conclusion(history: History) -> list[str]:
    """Answers "which layer blew up, and when?" in a sentence or a few."""
    sentences = []
    if first := history.first_non_finite:
        so_far = "" if history.values_read else " so far"
        sentences.append(f"First NaN or Inf{so_far}: {_at(history, first.checkpoint)}, in {listed(first.keys)}.")
        before = next(each.previous for each in history.checkpoints if each.name == first.checkpoint)
        if before and history.values_read and before not in history.unread:
            sentences.append(f"The one before it, {before}, has none.")
    elif history.values_read and (count := len(history.checkpoints) - len(history.unread)):
        but = ", apart from masks and the like" if any(layer.expects_inf for layer in history.layers) else ""
        sentences.append(f"No NaN or Inf in the tensors of {counted(count, 'checkpoint')}{but}.")
    if growth := history.largest_growth:
        grew = f"The norm of {growth.key} grew {growth.factor:.3g}× at {_at(history, growth.checkpoint)}."
        sentences.insert(0 if growth_tells_most(history) else len(sentences), grew)
    if faulty := [each.name for each in history.checkpoints if each.state == "whole" and each.severity == "error"]:
        sentences.append(f"The weights can be read, but check finds an error, in {listed(faulty)}.")
    if history.unread:
        sentences.append(f"Not read, or not all of it: {listed(history.unread)}.")
    return sentences
