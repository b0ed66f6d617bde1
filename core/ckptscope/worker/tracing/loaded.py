"""Finds the tensors and models in whatever a loader returned."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

_DEEPEST = 8
_PLAIN = (str, bytes, int, float)


class Found(NamedTuple):
    value: torch.Tensor | torch.nn.Module
    is_optimizer_state: bool


def contents(value: object, depth: int = _DEEPEST, *, in_optimizer: bool = False) -> Iterator[Found]:
    if isinstance(value, (torch.Tensor, torch.nn.Module)):
        yield Found(value, in_optimizer)
        return
    if isinstance(value, dict):
        in_optimizer = in_optimizer or dict.__contains__(value, "param_groups")
        items = list(dict.values(value))
    elif isinstance(value, (list, tuple)):
        items = list(value)
    else:
        return
    for item in items if depth else ():
        if not isinstance(item, _PLAIN):
            yield from contents(item, depth - 1, in_optimizer=in_optimizer)
