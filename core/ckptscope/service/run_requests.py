"""What can be asked about a training run. The service keeps nothing open for one."""

from __future__ import annotations

from dataclasses import dataclass

from ckptscope.model.repairs import Repairs
from ckptscope.runs.results import Copy, History
from ckptscope.service.requests import Request


@dataclass(frozen=True)
class RunState:
    """`folder` is absolute. `digest` differs whenever reading the run again may give something else."""

    folder: str
    digest: str


@dataclass(frozen=True, eq=False, repr=False)
class LookAtRun(Request[RunState]):
    """Opens no file."""

    folder: str


@dataclass(frozen=True, eq=False, repr=False)
class ReadRun(Request[History]):
    """Emits a `History` now and then, with what is known so far."""

    folder: str


@dataclass(frozen=True, eq=False, repr=False)
class SaveCopies(Request[tuple[Copy, ...]]):
    """Copies the checkpoints with these `names` into the folder `target`. A remap uses only `repairs.to`."""

    folder: str
    names: tuple[str, ...]
    target: str
    repairs: Repairs
    is_export: bool
    force: bool = False
