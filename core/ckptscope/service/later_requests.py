"""The requests that a window makes only after it has shown a tree. `requests` gives them too, by the same names."""

from __future__ import annotations

from dataclasses import dataclass

from ckptscope.loading.diagnosis import Diagnosis
from ckptscope.loading.results import Comparison, LoadOptions
from ckptscope.loading.script import Script
from ckptscope.model.contents.rows import RowEdit, RowPath
from ckptscope.model.contents.tiles import Overview
from ckptscope.model.repairs import Repairs
from ckptscope.saving.results import SaveResult
from ckptscope.service.requests import Request
from ckptscope.values.results import Diff, Slice, Statistics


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


@dataclass(frozen=True, eq=False, repr=False)
class ShowOverview(Request[Overview]):
    """Where the bytes under the row at `path` go; with no path, those of the whole file."""

    handle: int
    path: RowPath = ()


@dataclass(frozen=True, eq=False, repr=False)
class ListFolder(Request[Listing]):
    path: str


@dataclass(frozen=True, eq=False, repr=False)
class Diagnose(Request[Diagnosis]):
    python: str | None = None
    measure: bool = False
    device: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class MakeSample(Request[str]):
    pass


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
class CompareFiles(Request[Diff]):
    handle: int
    other: str
