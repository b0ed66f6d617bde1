"""What can be asked of a service. An open file is a handle, and a location is a string."""

from __future__ import annotations

import typing
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

from ckptscope.base.jobs import Job
from ckptscope.findings.model import CheckOptions, Report
from ckptscope.loading.diagnosis import Diagnosis
from ckptscope.loading.results import Comparison, LoadOptions, Machine
from ckptscope.loading.script import Script
from ckptscope.model.contents.rows import Order, Page, RowEdit, RowPath, View
from ckptscope.model.contents.summary import Summary
from ckptscope.model.contents.tiles import Overview
from ckptscope.model.repairs import Repairs
from ckptscope.saving.results import SaveResult
from ckptscope.values.results import Diff, Scan, Slice, Statistics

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
class Entry:
    name: str
    is_folder: bool
    size: int


@dataclass(frozen=True)
class Listing:
    path: str
    parent: str
    entries: tuple[Entry, ...]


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
class ShowOverview(Request[Overview]):
    """Where the bytes under the row at `path` go; with no path, those of the whole file."""

    handle: int
    path: RowPath = ()


@dataclass(frozen=True, eq=False, repr=False)
class ListFolder(Request[Listing]):
    path: str


@dataclass(frozen=True, eq=False, repr=False)
class ListDevices(Request[Machine]):
    python: str | None = None
    fresh: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Diagnose(Request[Diagnosis]):
    python: str | None = None
    measure: bool = False
    device: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class ListStrategies(Request[tuple[StrategyInfo, ...]]):
    handle: int
    options: LoadOptions


@dataclass(frozen=True, eq=False, repr=False)
class MakeSample(Request[str]):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Check(Request[Report]):
    handle: int
    options: CheckOptions


@dataclass(frozen=True, eq=False, repr=False)
class Remap(Request[SaveResult]):
    """With no `destination`, a preview."""

    handle: int
    destination: str | None
    to: str | None
    mapping: dict[str, str] | None = None
    force: bool = False
    verify: bool = False
    device_map: dict[str, str] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Export(Request[SaveResult]):
    """With no `destination`, a preview."""

    handle: int
    destination: str | None
    repairs: Repairs
    force: bool = False
    as_safetensors: bool = False
    row_edits: tuple[RowEdit, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class TryRowEdits(Request[bool]):
    """Fails as an export would if these edits cannot be made. Nothing is kept."""

    handle: int
    edits: tuple[RowEdit, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Compare(Request[Comparison]):
    """Emits a `Forecast`, and then each `RunUpdate`."""

    handle: int
    options: LoadOptions
    skip_unfit: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class ReadScript(Request[Script]):
    """A script's text. Nothing is run."""

    path: str


@dataclass(frozen=True, eq=False, repr=False)
class RunScript(Request[Comparison]):
    """Runs the user's code, with the file's `path` and the target's `device` unless there is no `handle`.

    Emits a `Forecast` with no runs, and then each `RunUpdate`.
    """

    handle: int | None
    script: Script
    options: LoadOptions


@dataclass(frozen=True, eq=False, repr=False)
class Predict(Request[Comparison]):
    handle: int
    options: LoadOptions


@dataclass(frozen=True, eq=False, repr=False)
class Measure(Request[Statistics]):
    """The statistics of the tensor at `path`, or with no path, in the row whose id is `row`."""

    handle: int
    row: int
    path: RowPath = ()


@dataclass(frozen=True, eq=False, repr=False)
class ReadSlice(Request[Slice]):
    """Values of the tensor at `path`, or with no path, in the row whose id is `row`.

    To `search` is to read all of the slice, so that the heat map shows every NaN and infinity.
    """

    handle: int
    row: int
    expression: str = ""
    path: RowPath = ()
    search: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class ScanValues(Request[Scan]):
    """Which tensors are known to hold NaN or Inf, after reading this much. Small local files are cheap."""

    handle: int
    read: Literal["nothing", "if cheap", "everything"]


@dataclass(frozen=True, eq=False, repr=False)
class CompareFiles(Request[Diff]):
    handle: int
    other: str
