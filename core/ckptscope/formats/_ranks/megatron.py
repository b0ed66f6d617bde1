"""Megatron's own layout, which is known only so that it can be refused by name."""

from __future__ import annotations

import re

from ckptscope.formats._probe import Probe
from ckptscope.formats._ranks.rank_set import unmergeable
from ckptscope.storage import sources

_TRACKER = "latest_checkpointed_iteration.txt"
_RANK_FOLDER = re.compile(r"mp_rank_\d+(_\d+){0,2}")


def refuse(probe: Probe, names: list[str]) -> None:
    """Raises for an iteration's folder, or for the folder of a run's iterations."""
    if _TRACKER in names and (iterations := [name for name in names if re.fullmatch(r"iter_\d+|release", name)]):
        newest = sources.list_folder(sources.join(probe.location, iterations[-1])) or []
        names = [*names, *newest]
    if any(map(_RANK_FOLDER.fullmatch, names)):
        raise unmergeable(
            probe,
            "a Megatron checkpoint",
            "its files do not say how each tensor is split",
            "Convert it with Megatron's tools/checkpoint/convert.py",
        )
