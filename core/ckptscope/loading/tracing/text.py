"""A trace as a table and as paragraphs."""

from __future__ import annotations

import os
from collections.abc import Callable

from ckptscope.base.text import counted, format_bytes, format_seconds, shorten
from ckptscope.loading.tracing.results import Trace, TraceStep

Column = Callable[[TraceStep], str]
# Host memory and reading are never exactly still, so less than this is left blank.
_NOISE_BYTES = 1 << 19


def line_name(trace: Trace, file: str, line: int) -> str:
    return str(line) if file == trace.script else f"{os.path.basename(file)}:{line}"


def one_line(code: str, length: int) -> str:
    joined = " ".join(line.strip() for line in code.splitlines())
    return shorten(joined.replace("( ", "(").replace(", )", ")").replace(" )", ")"), length)


def _amount(size: int, least: int = 1) -> str:
    return format_bytes(size) if size >= least else ""


def _change(size: int, least: int = 1) -> str:
    return f"{'+' if size > 0 else '-'}{format_bytes(abs(size))}" if abs(size) >= least else ""


def _device_column(name: str) -> Column:
    def cell(step: TraceStep) -> str:
        return _change(step.devices[name].change_bytes) if name in step.devices else ""

    return cell


def figure_columns(trace: Trace) -> dict[str, tuple[Column, str, str]]:
    """Each column that is worth showing: its cells, its total and its peak."""
    read = sum(step.read_bytes for step in trace.steps)
    columns: dict[str, tuple[Column, str, str]] = {
        "Time": (lambda step: format_seconds(step.seconds), format_seconds(trace.seconds), ""),
        "Read": (lambda step: _amount(step.read_bytes, _NOISE_BYTES), _amount(read, _NOISE_BYTES), ""),
        "Host": (lambda step: _change(step.host_change_bytes, _NOISE_BYTES), "", format_bytes(trace.peak_host_bytes)),
    }
    for name, peaks in trace.devices.items():
        columns[name] = _device_column(name), "", format_bytes(peaks.peak_bytes)
    if trace.host_to_device_bytes:
        columns["To GPU"] = lambda step: _amount(step.host_to_device_bytes), _amount(trace.host_to_device_bytes), ""
    if trace.device_to_host_bytes:
        columns["To host"] = lambda step: _amount(step.device_to_host_bytes), _amount(trace.device_to_host_bytes), ""
    return columns


def asides(trace: Trace) -> list[str]:
    """What the table leaves out, and where the models ended up."""
    lines = []
    left_out = [f"imports ({format_seconds(trace.import_seconds)}, {format_bytes(trace.import_host_bytes)})"]
    if trace.folded_lines:
        left_out.append(f"{counted(trace.folded_lines, 'line')} that cost next to nothing")
    lines.append(f"Left out: {' and '.join(left_out)}.")
    sizes = [sum(model.devices.values()) for model in trace.models]
    large = [model for model, size in zip(trace.models, sizes, strict=True) if size >= max(sizes) / 100]
    for model in large[:3]:
        places = ", ".join(f"{format_bytes(size)} on {device}" for device, size in model.devices.items())
        lines.append(f"{model.name}: {places}.")
    return [*lines, *trace.notes]
