"""What can be asked of a service. An open file is a handle, and a location is a string."""

from __future__ import annotations

import typing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, Protocol, TypeVar

from ckptscope.base.jobs import Job
from ckptscope.findings.model import CheckOptions, Report
from ckptscope.loading.results import LoadOptions, Machine
from ckptscope.model.contents.rows import Order, Page, RowPath, View
from ckptscope.model.contents.summary import Summary
from ckptscope.values.results import Scan

if TYPE_CHECKING:
    from ckptscope.service.later_requests import Compare as Compare
    from ckptscope.service.later_requests import CompareFiles as CompareFiles
    from ckptscope.service.later_requests import Diagnose as Diagnose
    from ckptscope.service.later_requests import Entry as Entry
    from ckptscope.service.later_requests import Export as Export
    from ckptscope.service.later_requests import ListFolder as ListFolder
    from ckptscope.service.later_requests import Listing as Listing
    from ckptscope.service.later_requests import MakeSample as MakeSample
    from ckptscope.service.later_requests import Measure as Measure
    from ckptscope.service.later_requests import Predict as Predict
    from ckptscope.service.later_requests import ReadScript as ReadScript
    from ckptscope.service.later_requests import ReadSlice as ReadSlice
    from ckptscope.service.later_requests import Remap as Remap
    from ckptscope.service.later_requests import RunScript as RunScript
    from ckptscope.service.later_requests import ShowOverview as ShowOverview
    from ckptscope.service.later_requests import TryRowEdits as TryRowEdits

R = TypeVar("R", covariant=True)
DiskState = Literal["unchanged", "changed", "deleted"]


class Request(Generic[R]):
    """`R` is the type of the answer. Requests have no `repr`, since a location may hold credentials."""

    @classmethod
    def result_type(cls) -> type[R]:
        return typing.cast("type[R]", typing.get_args(vars(cls)["__orig_bases__"][0])[0])


class Service(Protocol):
    def call(self, request: Request[R], job: Job) -> R:
        """Blocks, so never call it on the GUI thread. Safe from several threads at once."""

    def close(self) -> None:
        """Ends every job and process."""


@dataclass(frozen=True)
class Opened:
    """`reopen` is the location to remember, without credentials. `folder` is where a copy would go."""

    handle: int
    summary: Summary
    reopen: str
    folder: str
    named_devices: tuple[str, ...]
    no_remap: str
    weights: str
    parts: tuple[str, ...]
    view: View
    # An older server would ignore edits of keys and the choice of a format, and save without them.
    edits_keys: bool = False
    # The model that a config.json beside it describes, if there is one.
    described_model: str = ""


@dataclass(frozen=True)
class StrategyInfo:
    name: str
    title: str
    obstacle: str


@dataclass(frozen=True, eq=False, repr=False)
class Open(Request[Opened]):
    """With `unless_run`, a folder that holds a training run is refused with the code "is-a-run"."""

    location: str
    unless_run: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Close(Request[bool]):
    handle: int


@dataclass(frozen=True, eq=False, repr=False)
class LookAtDisk(Request[DiskState]):
    """Whether the file on disk is still the one that was opened."""

    handle: int


@dataclass(frozen=True, eq=False, repr=False)
class ShowTree(Request[View]):
    """The tree, opened as far as asked. With no `rows`, as much as can be shown is expanded.

    Ids hold for one handle; paths also hold once the file has been opened again.
    """

    handle: int
    order: Order
    expanded: tuple[int, ...] = ()
    reveal: tuple[str, ...] = ()
    rows: int | None = 0
    expanded_paths: tuple[RowPath, ...] = ()
    selected_paths: tuple[RowPath, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class ListRows(Request[Page]):
    handle: int
    order: Order
    parent: int
    offset: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class ListDevices(Request[Machine]):
    python: str | None = None
    fresh: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class ListStrategies(Request[tuple[StrategyInfo, ...]]):
    handle: int
    options: LoadOptions


@dataclass(frozen=True, eq=False, repr=False)
class Check(Request[Report]):
    handle: int
    options: CheckOptions


@dataclass(frozen=True, eq=False, repr=False)
class ScanValues(Request[Scan]):
    """Which tensors are known to hold NaN or Inf, after reading this much. Small local files are cheap."""

    handle: int
    read: Literal["nothing", "if cheap", "everything"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Making their classes, and their answers', would delay a window's start."""
        if name[:1].isupper():
            from ckptscope.service import later_requests

            if hasattr(later_requests, name):
                return getattr(later_requests, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
