"""See what is in a PyTorch checkpoint, move it to any device, and load it fast.

Each command is a function here, with the command's options as keywords; `docs/api.md` is the guide. Only `load`
imports torch, and nothing runs a file's code unless it is given `trust=True`.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING

from ckptscope.base.moved import FormerNames

if TYPE_CHECKING:
    from ckptscope.api.checking import check
    from ckptscope.api.describing import ChunkInfo, CompanionInfo, Info, QuantizedWeight, TensorInfo, info
    from ckptscope.api.diffing import diff
    from ckptscope.api.doctoring import doctor
    from ckptscope.api.exporting import export
    from ckptscope.api.histories import history
    from ckptscope.api.loads import compare, predict
    from ckptscope.api.opening import open
    from ckptscope.api.remapping import remap
    from ckptscope.api.saved import open_comparison
    from ckptscope.api.several import FileReport, Reports
    from ckptscope.api.tracing import trace
    from ckptscope.base.errors import (
        AccessRefused,
        Cancelled,
        CkptscopeError,
        DestinationExists,
        DeviceMissing,
        Failure,
        OutOfResource,
        Unreadable,
        UsageError,
    )
    from ckptscope.base.jobs import CancelToken, Job, Progress
    from ckptscope.findings.model import Finding, Report
    from ckptscope.loading.diagnosis import Diagnosis, Measurement, Peaks
    from ckptscope.loading.forecast import Forecast
    from ckptscope.loading.results import (
        Comparison,
        DeviceInfo,
        DevicePeaks,
        DevicePlan,
        DeviceShare,
        DeviceUsage,
        MachineProblem,
        Run,
        RunUpdate,
        Sample,
        StepResult,
    )
    from ckptscope.loading.script import Script
    from ckptscope.loading.tracing.results import LineDevice, Trace, TracedModel, TraceFinding, TraceStep
    from ckptscope.model.checkpoint import Checkpoint, Problem
    from ckptscope.model.contents.index import NamedTensor
    from ckptscope.model.contents.places import Place
    from ckptscope.model.format import Format
    from ckptscope.model.indexing import BadIndex
    from ckptscope.model.layouts import CannotDecode, NoValues
    from ckptscope.model.repairs import Fix, Repairs
    from ckptscope.model.tensors import Tensor
    from ckptscope.model.view import AmbiguousName, TensorView, UnknownTensor
    from ckptscope.runs.results import Growth, History, Layer, NonFinite, RunCheckpoint, Skipped
    from ckptscope.saving.results import Move, Remark, SaveResult
    from ckptscope.torch_io.entry import empty_weights, load
    from ckptscope.values.results import Change, Diff, Statistics

__version__ = "0.1.0"
__all__ = [
    "AccessRefused",
    "AmbiguousName",
    "BadIndex",
    "CancelToken",
    "Cancelled",
    "CannotDecode",
    "Change",
    "Checkpoint",
    "ChunkInfo",
    "CkptscopeError",
    "CompanionInfo",
    "Comparison",
    "DestinationExists",
    "DeviceInfo",
    "DeviceMissing",
    "DevicePeaks",
    "DevicePlan",
    "DeviceShare",
    "DeviceUsage",
    "Diagnosis",
    "Diff",
    "Failure",
    "FileReport",
    "Finding",
    "Fix",
    "Forecast",
    "Format",
    "Growth",
    "History",
    "Info",
    "Job",
    "Layer",
    "LineDevice",
    "MachineProblem",
    "Measurement",
    "Move",
    "NamedTensor",
    "NoValues",
    "NonFinite",
    "OutOfResource",
    "Peaks",
    "Place",
    "Problem",
    "Progress",
    "QuantizedWeight",
    "Remark",
    "Repairs",
    "Report",
    "Reports",
    "Run",
    "RunCheckpoint",
    "RunUpdate",
    "Sample",
    "SaveResult",
    "Script",
    "Skipped",
    "Statistics",
    "StepResult",
    "Tensor",
    "TensorInfo",
    "TensorView",
    "Trace",
    "TraceFinding",
    "TraceStep",
    "TracedModel",
    "UnknownTensor",
    "Unreadable",
    "UsageError",
    "check",
    "compare",
    "diff",
    "doctor",
    "empty_weights",
    "export",
    "history",
    "info",
    "load",
    "open",
    "open_comparison",
    "predict",
    "remap",
    "trace",
]

# Each name is imported when it is first used, so that a command pays only for what it needs.
_NAMES_BY_MODULE = {
    "api.checking": "check",
    "api.describing": "info Info TensorInfo ChunkInfo CompanionInfo QuantizedWeight",
    "api.diffing": "diff",
    "api.doctoring": "doctor",
    "api.exporting": "export",
    "api.histories": "history",
    "api.loads": "compare predict",
    "api.opening": "open",
    "api.remapping": "remap",
    "api.saved": "open_comparison",
    "api.several": "FileReport Reports",
    "api.tracing": "trace",
    "base.errors": "AccessRefused Cancelled CkptscopeError DestinationExists DeviceMissing Failure "
    "OutOfResource Unreadable UsageError",
    "base.jobs": "CancelToken Job Progress",
    "findings.model": "Finding Report",
    "loading.diagnosis": "Diagnosis Measurement Peaks",
    "loading.forecast": "Forecast",
    "loading.results": "Comparison DeviceInfo DevicePeaks DevicePlan DeviceShare DeviceUsage MachineProblem "
    "Run RunUpdate Sample StepResult",
    "loading.script": "Script",
    "loading.tracing.results": "LineDevice Trace TracedModel TraceFinding TraceStep",
    "model.checkpoint": "Checkpoint Problem",
    "model.contents.index": "NamedTensor",
    "model.contents.places": "Place",
    "model.format": "Format",
    "model.indexing": "BadIndex",
    "model.layouts": "CannotDecode NoValues",
    "model.repairs": "Fix Repairs",
    "model.tensors": "Tensor",
    "model.view": "AmbiguousName TensorView UnknownTensor",
    "runs.results": "Growth History Layer NonFinite RunCheckpoint Skipped",
    "saving.results": "Move Remark SaveResult",
    "torch_io.entry": "empty_weights load",
    "values.results": "Change Diff Statistics",
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

sys.meta_path.insert(0, FormerNames())


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("checkpoint", "errors", "steps"):
            return importlib.import_module(f"ckptscope.{name}")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'ckptscope' has no attribute {name!r}")
        found = globals()[name] = getattr(importlib.import_module(f"ckptscope.{_MODULE_BY_NAME[name]}"), name)
        return found
