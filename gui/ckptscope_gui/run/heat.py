"""How much each cell of the grid stands out, and in what colour. It knows nothing of widgets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptscope.runs import wording
from ckptscope.runs.results import History, Layer
from ckptscope_gui.run.measures import Measure
from ckptscope_resources.palettes import Palette

Heat = NDArray[np.float64]
# Heat runs from -1, for a norm that has shrunk, to 1. A cell with NaN or Inf has this, and one with no figure NaN.
ALARM = 2.0
# In powers of ten: the ends of the scales, for a norm over the layer's first, and for a change.
_LEAST_GROWTH, _FULL_GROWTH = 0.3, 2
_LEAST_CHANGE, _FULL_CHANGE = -3, 1
_GREW, _SHRANK = "#f0a000", "#3d8fd9"


class Legend(NamedTuple):
    caption: str
    swatches: tuple[tuple[str, float], ...]


def _of_growth(factors: Heat) -> Heat:
    """Nothing up to a doubling, which any bias does."""
    powers = np.log10(factors)
    return np.asarray(np.sign(powers) * np.clip((abs(powers) - _LEAST_GROWTH) / (_FULL_GROWTH - _LEAST_GROWTH), 0, 1))


def _of_change(changes: Heat) -> Heat:
    """Squared, so that the few percent of ordinary training stay pale."""
    return np.asarray(np.clip((np.log10(changes) - _LEAST_CHANGE) / (_FULL_CHANGE - _LEAST_CHANGE), 0, 1) ** 2)


def legend(measure: Measure) -> Legend:
    alarm = ("NaN, Inf", ALARM)
    if measure == "Norm":
        heats = _of_growth(np.array([0.1, 1, 10, 100])).tolist()
        return Legend("Against its first norm", (*zip(("÷10", "×1", "×10", "×100"), heats, strict=True), alarm))
    if measure == "Change":
        changes = [0.001, 0.1, 1, 10]
        swatches = zip(map(wording.change_text, changes), _of_change(np.array(changes)).tolist(), strict=True)
        return Legend("Since the one before", (*swatches, alarm))
    return Legend("", (("none", 0.0), alarm))


def _table(rows: Sequence[Sequence[float | None]], columns: int) -> Heat:
    return np.array(rows, dtype=np.float64).reshape(len(rows), columns)


@np.errstate(all="ignore")
def heat_of(layers: Sequence[Layer], columns: int, measure: Measure) -> Heat:
    """A row for each layer, and a column for each checkpoint."""
    nans = _table([layer.nans for layer in layers], columns)
    if measure == "Norm" and nans.size:
        norms = _table([layer.norms for layer in layers], columns)
        first = np.take_along_axis(norms, (norms > 0).argmax(axis=1, keepdims=True), axis=1)
        # Biases and adapters start from zeros, which is not a norm that has shrunk.
        is_unborn = (norms == 0) & ~np.maximum.accumulate(norms > 0, axis=1)
        heat = np.where(is_unborn, 0.0, _of_growth(norms / first))
    elif measure == "Change":
        changes = _table([layer.changes for layer in layers], columns)
        heat = np.where(np.isinf(changes), 0.0, _of_change(changes))
    else:
        heat = nans * 0
    has_inf = _table([layer.infinities for layer in layers], columns) > 0
    has_inf[[layer.expects_inf for layer in layers]] = False
    heat[(nans > 0) | has_inf] = ALARM
    return heat


def by_trouble(layers: Sequence[Layer], columns: int) -> list[Layer]:
    """The earliest NaN or Inf first. Where it hit many at once, those that had grown most before it lead."""
    heat = heat_of(layers, columns, "Norm")
    if not heat.size:
        return list(layers)
    is_alarm = heat == ALARM
    first_alarm = np.where(is_alarm.any(axis=1), is_alarm.argmax(axis=1), columns)
    growth = np.nan_to_num(np.where(is_alarm, 0, heat)).max(axis=1)
    return [layers[at] for at in np.lexsort((-growth, first_alarm)).tolist()]


def squeezed(heat: Heat, rows: int) -> Heat:
    """At most `rows` rows. Each cell has what stands out most among those that it covers, so that nothing is lost."""
    if len(heat) <= rows:
        return heat
    starts = np.arange(rows) * len(heat) // rows
    highest, lowest = np.fmax.reduceat(heat, starts), np.fmin.reduceat(heat, starts)
    return np.asarray(np.where(highest >= -lowest, highest, lowest))


def _channels(color: str) -> Heat:
    return np.array(list(bytes.fromhex(color.removeprefix("#"))), dtype=np.float64)


def colours(heat: Heat, palette: Palette) -> NDArray[np.uint8]:
    """Red, green and blue, along a new last axis."""
    known = np.nan_to_num(heat)[..., None]
    plain = _channels(palette.surface)
    mixed = plain + (np.where(known > 0, _channels(_GREW), _channels(_SHRANK)) - plain) * np.minimum(abs(known), 1)
    mixed[heat == ALARM] = _channels(palette.alarm)
    mixed[np.isnan(heat)] = (_channels(palette.window) + _channels(palette.border)) / 2
    return np.ascontiguousarray(mixed.round(), dtype=np.uint8)


def culprit(history: History) -> tuple[Layer, int] | None:
    """The layer and the column that best answer "which layer blew up, and when?"."""
    column = {checkpoint.name: at for at, checkpoint in enumerate(history.checkpoints)}
    first, growth = history.first_non_finite, history.largest_growth
    if growth and wording.growth_tells_most(history):
        key, at = growth.key, column[growth.checkpoint]
    elif first:
        key, at = first.keys[0], column[first.checkpoint]
    else:
        return None
    return next(((layer, at) for layer in history.layers if layer.keys[at] == key), None)
