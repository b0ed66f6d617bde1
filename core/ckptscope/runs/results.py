"""What `history` reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ckptscope.base.errors import Failure, Severity
from ckptscope.saving.results import SaveResult

# "writing" is a checkpoint that is incomplete but has only just changed, so that it is not judged yet.
State = Literal["whole", "damaged", "writing"]
LayerPurpose = Literal["model", "EMA", "optimizer", "other"]
Number = int | float


@dataclass(frozen=True)
class RunCheckpoint:
    """One checkpoint of a run. `name` is its path inside the run's folder, and `aliases` are links to it.

    `step` and `epoch` are None where neither the checkpoint nor its name says. `loss` is the one of its `scalars`
    that `loss_name` names. `verdict` is the worst finding in a few words, and `detail` the sentence behind it.
    Neither depends on this machine: `needs` has the devices that a plain load would ask for.
    `previous` is the checkpoint that its changes are measured from.
    """

    name: str
    location: str
    state: State
    step: int | None = None
    epoch: Number | None = None
    loss: float | None = None
    loss_name: str = ""
    scalars: dict[str, Number] = field(default_factory=dict)
    size: int = 0
    modified: float = 0.0
    format: str = ""
    is_folder: bool = False
    devices: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    verdict: str = ""
    severity: Severity = "note"
    detail: str = ""
    aliases: tuple[str, ...] = ()
    previous: str | None = None


@dataclass(frozen=True)
class Layer:
    """One tensor through the run. Each tuple has an item for each checkpoint, which is None where it is not known.

    `norms` are Euclidean, over the finite elements. `changes` are exact: the norm of the difference from the
    previous checkpoint, over the elements that are finite in both, divided by the norm that it had there.
    `keys` has the tensor's full name in each checkpoint. `expects_inf` marks a mask or the like, where Inf is no alarm.
    """

    name: str
    purpose: LayerPurpose
    keys: tuple[str | None, ...]
    norms: tuple[float | None, ...]
    changes: tuple[float | None, ...]
    nans: tuple[int | None, ...]
    infinities: tuple[int | None, ...]
    expects_inf: bool = False

    def is_alarming(self, at: int) -> bool:
        """Whether it holds NaN, or an Inf that it should not, in the checkpoint at this position."""
        return bool(self.nans[at] or (self.infinities[at] and not self.expects_inf))


@dataclass(frozen=True)
class NonFinite:
    """The first checkpoint that holds NaN or Inf, and the tensors that do, with the weights first."""

    checkpoint: str
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Growth:
    """The largest factor by which a weight's norm grew from one checkpoint to the next."""

    checkpoint: str
    key: str
    factor: float


@dataclass(frozen=True)
class Skipped:
    """A file that is named like a checkpoint, and why it is not one of the run's."""

    name: str
    reason: str


@dataclass(frozen=True)
class History:
    """A run's checkpoints in training order, and the figures of its `layers`.

    `values_read` is False until the values have been gone through: only then does a `first_non_finite` of None mean
    that none was found. `unread` then names the checkpoints whose values, or some of them, could not be read.
    """

    folder: str
    checkpoints: tuple[RunCheckpoint, ...]
    first_non_finite: NonFinite | None = None
    largest_growth: Growth | None = None
    layers: tuple[Layer, ...] = ()
    values_read: bool = False
    unread: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()


@dataclass(frozen=True)
class Copy:
    """How saving one of several checkpoints went. It has either a `result` or an `error`."""

    name: str
    destination: str
    result: SaveResult | None = None
    error: Failure | None = None
