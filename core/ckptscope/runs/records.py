"""What is known of one checkpoint, whatever run it is in. This is what the cache keeps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ckptscope.base.errors import Severity
from ckptscope.runs.results import LayerPurpose, Number

# "foreign" is in no format of ours, and "weightless" is, but holds no model.
Kind = Literal["whole", "damaged", "foreign", "weightless"]


class RowFacts(NamedTuple):
    purpose: LayerPurpose
    name: str
    key: str
    nbytes: int
    is_named_for_inf: bool


class Figures(NamedTuple):
    """`distance` is from the previous checkpoint's tensor. `is_mask` says that it holds only 0 and -Inf, and both."""

    norm: float
    nans: int
    infinities: int
    is_mask: bool
    distance: float | None


@dataclass(frozen=True)
class Record:
    """It holds for as long as the files at `parts` have the `stamp`. `outline` is equal for equal architectures.

    `figures` are by position in `rows`, with None for one that has not been read. Their distances are from the
    checkpoint whose stamp is `measured_from`.
    """

    stamp: str
    parts: tuple[str, ...]
    kind: Kind
    verdict: str = ""
    severity: Severity = "note"
    detail: str = ""
    format: str = ""
    devices: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    scalars: dict[str, Number] = field(default_factory=dict)
    outline: str = ""
    rows: tuple[RowFacts, ...] = ()
    figures: tuple[Figures | None, ...] = ()
    measured_from: str = ""
    # A trainer writes the optimizer after the weights, so this may only mean that it has not finished.
    has_broken_companion: bool = False
