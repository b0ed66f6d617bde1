"""Which tensors of a checkpoint have a row in the grid, and under what name."""

from __future__ import annotations

import re
from typing import NamedTuple

from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.weights import WRAPPER_PREFIXES
from ckptscope.model.tensors import Tensor
from ckptscope.runs.results import LayerPurpose
from ckptscope.values.scan import may_hold_nan

# A mask, an observer's range and a best score all start at Inf.
_STARTS_AT_INF = re.compile(r"(?i)mask|m(in|ax)_vals?$|best")


class Row(NamedTuple):
    """`name` is the same whatever holds the weights: model.module.fc.bias and fc.bias are one layer."""

    purpose: LayerPurpose
    name: str


class Keyed(NamedTuple):
    key: str
    tensor: Tensor


def is_named_for_inf(row: Row) -> bool:
    return bool(_STARTS_AT_INF.search(row.name.rpartition(".")[2]))


def _unwrapped(name: str) -> str:
    while name.startswith(WRAPPER_PREFIXES):
        name = name.partition(".")[2]
    return name


def holds_weights(checkpoint: Checkpoint) -> bool:
    """False for an optimizer's file, a generator's state or a run's arguments."""
    census = checkpoint.census
    return any(
        census.purpose(key, tensor) in ("model", "EMA") or (census.purpose(key, tensor) == "other" and tensor.numel > 1)
        for key, tensor in checkpoint.tensors
    )


def _own_rows(checkpoint: Checkpoint) -> dict[Row, Keyed]:
    """A lone number outside the weights, such as the loss, is in the list and has no row."""
    census = checkpoint.census
    holder = f"{census.model[0].name}." if len(census.model) == 1 else ""
    found: dict[Row, Keyed] = {}
    for key, tensor in checkpoint.tensors:
        purpose = census.purpose(key, tensor)
        if purpose == "RNG" or not may_hold_nan(tensor) or tensor in checkpoint.opaque:
            continue
        if tensor.numel == 1 and (purpose == "other" or (purpose == "optimizer" and key.endswith("step"))):
            continue
        row = Row(purpose, _unwrapped(key.removeprefix(holder)) if purpose == "model" else key)
        while row in found:  # Different keys may read the same when joined by dots.
            row = Row(purpose, f"{row.name} (again)")
        found[row] = Keyed(key, tensor)
    return found


def rows_of(checkpoint: Checkpoint) -> dict[Row, Keyed]:
    """With those of a folder's optimizer and further models, under the names that the tree gives them."""
    found = _own_rows(checkpoint)
    for file, role, state, _ in checkpoint.folder.companions() if checkpoint.folder else ():
        if state and role in ("optimizer", "model"):
            purpose: LayerPurpose = "optimizer" if role == "optimizer" else "model"
            for key, tensor in _own_rows(state).values():
                found.setdefault(Row(purpose, f"{file}.{key}"), Keyed(f"{file}.{key}", tensor))
    return found
