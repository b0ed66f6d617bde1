"""The ways to colour bytes, and the colour of each device, dtype and role."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Literal, get_args

from PySide6.QtGui import QColor

from ckptscope.model.contents.tiles import SEVERAL_DEVICES, Share
from ckptscope_gui.theme import Theme

Colouring = Literal["device", "dtype", "role"]
COLOURINGS: tuple[Colouring, ...] = get_args(Colouring)
NO_DEVICE = "no device recorded"

# Blue, orange and red are left out, since they mean host, GPU and waste.
_GREEN, _VIOLET, _OLIVE, _TEAL, _PINK, _BROWN = "#22a06b", "#8b6cd9", "#b0a81a", "#17a5ad", "#cc79a7", "#96785a"
_ROLES = {"model": _GREEN, "optimizer": _VIOLET, "EMA": _OLIVE, "RNG": _PINK}
_DTYPES = {"float32": _GREEN, "bfloat16": _VIOLET, "float16": _OLIVE}
_SPARE = (_TEAL, _PINK, _BROWN)


def totals(shares: Iterable[Share], colouring: Colouring) -> list[tuple[str, int]]:
    """The bytes of each device, dtype or role, the largest first."""
    found: collections.Counter[str] = collections.Counter()
    for share in shares:
        names = {"device": share.device or NO_DEVICE, "dtype": share.dtype, "role": share.role}
        found[names[colouring]] += share.nbytes
    return found.most_common()


def most_telling(shares: tuple[Share, ...]) -> Colouring:
    """The first colouring under which a second colour would show."""
    whole = sum(share.nbytes for share in shares)
    preferred: tuple[Colouring, ...] = ("device", "role", "dtype")
    for colouring in preferred:
        if any(nbytes * 50 >= whole for _, nbytes in totals(shares, colouring)[1:]):
            return colouring
    return "device"


class Colours:
    """Gives each name its colour. A rare dtype keeps the spare colour that it first got."""

    def __init__(self, theme: Theme) -> None:
        self._theme = theme
        self._spare: dict[str, str] = {}

    def of(self, colouring: Colouring, name: str) -> QColor:
        muted = self._theme.colors.muted
        if colouring == "device":
            return self._theme.device_color("" if name in (NO_DEVICE, SEVERAL_DEVICES) else name)
        if colouring == "role":
            return QColor(_ROLES.get(name, muted))
        if name not in _DTYPES and name not in self._spare and len(self._spare) < len(_SPARE):
            self._spare[name] = _SPARE[len(self._spare)]
        return QColor(_DTYPES.get(name) or self._spare.get(name, muted))

    def fill(self, colouring: Colouring, name: str) -> QColor:
        """For a tile: thinned, so that ordinary text reads on it."""
        surface = QColor(self._theme.colors.surface)
        is_dark = surface.lightnessF() < 0.5
        return _thinned(self.of(colouring, name), surface, 0.54 if is_dark else 0.45)

    def wash(self, colouring: Colouring, name: str) -> QColor:
        """For the frame around tiles."""
        return _thinned(self.of(colouring, name), QColor(self._theme.colors.surface), 0.12)


def _thinned(colour: QColor, under: QColor, strength: float) -> QColor:
    channels = ((colour.red(), under.red()), (colour.green(), under.green()), (colour.blue(), under.blue()))
    red, green, blue = (round(over * strength + below * (1 - strength)) for over, below in channels)
    return QColor(red, green, blue)


def percent(part: int, whole: int) -> str:
    """Never rounds a part to none or to all."""
    if 0 < part * 100 < whole:
        return "<1%"
    if 0 < (whole - part) * 100 < whole:
        return ">99%"
    return f"{part / whole:.0%}"
