"""A comparison as a table, as CSV, and as JSON that can be opened again."""

from __future__ import annotations

import csv
import dataclasses
import functools
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence

from ckptscope.base import codec
from ckptscope.base.errors import CkptscopeError
from ckptscope.base.text import format_bytes, format_seconds, listed, natural_key, printable
from ckptscope.loading.results import (
    COMPARISON_KIND,
    COMPARISON_VERSION,
    Comparison,
    DevicePeaks,
    DevicePlan,
    DeviceUsage,
    Run,
    StepResult,
)

_KIND = re.compile(rf'"kind"\s*:\s*"{COMPARISON_KIND}"'.encode())
_END_BYTES = 1 << 20


def _bytes(size: int | None) -> str:
    return "–" if size is None else format_bytes(size)


def cache_in_words(run: Run) -> str:
    return f"{run.cache} cache" if run.cache in ("warm", "cold") else f"cache {run.cache}"


def _time(run: Run) -> str:
    times = run.repeat_seconds
    return format_seconds(run.seconds) + (f" ±{(max(times) - min(times)) / 2:.3f}" if len(times) > 1 else "")


def _fits(run: Run) -> str:
    if run.status != "done":
        return "fails" if run.fits is False else "–"
    return {True: "yes", False: "no", None: "unknown"}[run.fits]


def several_gpus(runs: Iterable[Run]) -> list[str]:
    """The GPUs of these runs if there is more than one, so that each needs figures of its own."""
    names = sorted({name for run in runs for name in run.devices}, key=natural_key)
    return names if len(names) > 1 else []


def _of_device(gpu: str, figure: str, record: Run | StepResult) -> str:
    return _bytes(getattr(record.devices.get(gpu), figure, None))


def run_columns(predicted: bool, has_device: bool, gpus: Sequence[str] = ()) -> dict[str, Callable[[Run], str]]:
    """The heading and the text of each column that is worth showing. `gpus` get a peak each, in place of the sum."""
    columns: dict[str, Callable[[Run], str]] = {"Strategy": lambda run: run.strategy}
    if predicted:
        columns["Fits"] = _fits
    else:
        columns["Time"] = lambda run: _time(run) if run.status == "done" else run.status
    columns["Host peak"] = lambda run: _bytes(run.peak_host_bytes)
    columns["Mapped"] = lambda run: _bytes(run.peak_mapped_bytes)
    columns |= {f"{gpu} peak": functools.partial(_of_device, gpu, "peak_bytes") for gpu in gpus}
    if has_device and not gpus:
        columns["GPU peak"] = lambda run: _bytes(run.peak_device_bytes)
    if has_device:
        columns["To GPU"] = lambda run: _bytes(run.host_to_device_bytes)
    columns["Dict on"] = lambda run: run.state_dict_device or "–"
    columns["Model on"] = lambda run: run.model_device or "–"
    return columns


def step_columns(predicted: bool, has_device: bool, gpus: Sequence[str] = ()) -> dict[str, Callable[[StepResult], str]]:
    columns: dict[str, Callable[[StepResult], str]] = {"Step": lambda step: step.name}
    if not predicted:
        columns["Time"] = lambda step: format_seconds(step.seconds)
    columns["Dict on"] = lambda step: step.state_dict_device or "–"
    columns["Model on"] = lambda step: step.model_device or "–"
    columns["Private"] = lambda step: format_bytes(step.private_bytes)
    columns["Mapped"] = lambda step: format_bytes(step.mapped_bytes)
    if has_device:
        columns["To GPU"] = lambda step: format_bytes(step.host_to_device_bytes)
        columns["To host"] = lambda step: format_bytes(step.device_to_host_bytes)
    for gpu in gpus:
        for figure in ("allocated", "reserved") if predicted else ("allocated", "reserved", "driver"):
            columns[f"{gpu} {figure}"] = functools.partial(_of_device, gpu, figure)
    if has_device and not gpus:
        columns["Allocated"] = lambda step: format_bytes(step.allocated_bytes)
        columns["Reserved"] = lambda step: format_bytes(step.reserved_bytes)
    if has_device and not predicted:
        if not gpus:
            columns["Driver"] = lambda step: format_bytes(step.driver_bytes)
        columns["Pinned"] = lambda step: format_bytes(step.pinned_bytes)
    return columns


PLAN_HEADINGS = ["Device", "Weights", "Reserved", "Room", "Holds"]


def plan_rows(plan: DevicePlan) -> list[list[str]]:
    """A row for each device, under `PLAN_HEADINGS`."""
    rows = []
    for device, share in plan.shares.items():
        keys = [key or "the whole model" for key, place in plan.device_map.items() if place == device]
        sizes = (share.weights_bytes, share.reserved_bytes, share.size_bytes)
        rows.append([device, *map(_bytes, sizes), listed(_as_ranges(keys), 6) or "nothing"])
    return rows


def _as_ranges(keys: Iterable[str]) -> list[str]:
    """`layers.0`, `layers.1` and `layers.2` become `layers.0-2`."""
    texts, first, expected = list[str](), "", ""
    for key in keys:
        stem = key.rstrip("0123456789")
        number = key.removeprefix(stem)
        if key == expected:
            texts[-1] = f"{first}-{number}"
        else:
            texts.append(first := key)
        expected = f"{stem}{int(number) + 1}" if 0 < len(number) < 10 else ""
    return texts


def _cell(value: object) -> object:
    """A terminal would obey control characters, and a spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if value.lstrip().startswith(("=", "+", "-", "@")) else text


def _step_cell(step: StepResult | None, field: str) -> object:
    """A step's code keeps its lines."""
    if step and field == "code":
        return "\n".join(str(_cell(line)) for line in step.code.split("\n"))
    return _cell(getattr(step, field, None))


def _device_cells(gpu: str, run: Run, step: StepResult | None) -> list[int | None]:
    usage = (step.devices.get(gpu) if step else None) or DeviceUsage()
    return [run.devices.get(gpu, DevicePeaks()).peak_bytes, usage.allocated, usage.reserved, usage.driver]


def to_csv(comparison: Comparison) -> str:
    """One row a step, each with its run's totals. Where there are several GPUs, the columns of each come last."""
    gpus = several_gpus(comparison.runs)
    of_gpu = ["peak_bytes", "step_allocated_bytes", "step_reserved_bytes", "step_driver_bytes"]
    of_gpus = [_cell(f"{gpu}_{name}") for gpu in gpus for name in of_gpu]
    of_run = ["strategy", "status", "cache", "seconds", "peak_host_bytes", "peak_device_bytes"]
    of_step = [field.name for field in dataclasses.fields(StepResult) if field.name != "devices"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["file", "device", "predicted", *of_run, *(f"step_{name}" for name in of_step), *of_gpus])
    for run in comparison.runs:
        for step in run.steps or [None]:
            row = [comparison.file, comparison.device, comparison.predicted, *(getattr(run, name) for name in of_run)]
            by_gpu = [cell for gpu in gpus for cell in _device_cells(gpu, run, step)]
            writer.writerow([*map(_cell, row), *(_step_cell(step, name) for name in of_step), *by_gpu])
    return text.getvalue()


def to_json(comparison: Comparison) -> str:
    return json.dumps(codec.encode(comparison))


def is_saved_comparison(head: bytes) -> bool:
    """Whether this part of a JSON file has a comparison's `kind`. Without its zeros, UTF-16 reads as ASCII."""
    return _KIND.search(head.replace(b"\0", b"")) is not None


def holds_comparison(path: str) -> bool:
    """Whether a JSON file is a saved comparison. Only the runs are long, so `kind` lies near one end or the other."""
    with open(path, "rb") as file:
        if is_saved_comparison(file.read(_END_BYTES)):
            return True
        file.seek(max(0, os.fstat(file.fileno()).st_size - _END_BYTES))
        return is_saved_comparison(file.read(_END_BYTES))


def from_json(data: bytes) -> Comparison:
    try:
        saved = json.loads(data)
        if saved["version"] > COMPARISON_VERSION:
            raise CkptscopeError("This comparison was saved by a newer ckptscope; upgrade to open it.")
        return codec.decode(Comparison, saved)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise CkptscopeError("This is not a saved comparison; make one with `ckptscope compare --json`.") from None
