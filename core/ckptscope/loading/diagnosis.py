"""What `doctor` reports, and the same as text to paste into a bug report."""

from __future__ import annotations

from dataclasses import dataclass

from ckptscope.base.text import format_bytes, format_seconds
from ckptscope.loading.results import DeviceInfo, MachineProblem, Run, Status


@dataclass(frozen=True)
class Peaks:
    """A run's peaks in bytes: the host's private memory, and the device's allocated and reserved."""

    host_bytes: int | None
    device_bytes: int | None
    reserved_bytes: int | None

    @classmethod
    def of(cls, run: Run) -> Peaks:
        return cls(run.peak_host_bytes, run.peak_device_bytes, run.peak_reserved_bytes)


@dataclass(frozen=True)
class Measurement:
    """One strategy on the generated file. `message` says why it did not finish."""

    strategy: str
    status: Status
    seconds: float | None
    measured: Peaks
    predicted: Peaks
    message: str = ""


@dataclass(frozen=True)
class Diagnosis:
    """A machine as the workers find it. `torch` and `driver` are None where there is none.

    `measurements` are of a file of `weights_bytes`, loaded to `measured_on`, if they were asked for.
    """

    ckptscope: str
    system: str
    python: str
    python_version: str
    torch: str | None
    build: str
    driver: str | None
    devices: tuple[DeviceInfo, ...]
    problems: tuple[MachineProblem, ...]
    measured_on: str | None = None
    weights_bytes: int | None = None
    measurements: tuple[Measurement, ...] = ()


def _device_line(device: DeviceInfo) -> str:
    size = f" of {format_bytes(device.total)}" if device.total else ""
    free = "an unknown amount" if device.free is None else format_bytes(device.free)
    return f"{device.name}: {device.title}, {free} free{size}"


def _against(measured: int | None, predicted: int | None) -> str:
    return " / ".join("?" if size is None else f"{size / 2**20:.1f}" for size in (measured, predicted))


def _markdown_table(rows: list[list[str]]) -> list[str]:
    """Padded, so that it reads as well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *body = rows
    ruled = [heading, ["-" * width for width in widths], *body]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled]


def _measurement_lines(diagnosis: Diagnosis) -> list[str]:
    uses_gpu = diagnosis.measured_on != "cpu"
    rows = [["Strategy", "Time", "Host", *(["GPU allocated", "GPU reserved"] if uses_gpu else [])]]
    for each in diagnosis.measurements:
        real, guess = each.measured, each.predicted
        cells = [_against(real.host_bytes, guess.host_bytes)]
        if uses_gpu:
            cells.append(_against(real.device_bytes, guess.device_bytes))
            cells.append(_against(real.reserved_bytes, guess.reserved_bytes))
        rows.append([each.strategy, format_seconds(each.seconds) if each.status == "done" else each.status, *cells])
    heading = (
        f"Loading {format_bytes(diagnosis.weights_bytes)} to {diagnosis.measured_on}; "
        "peaks in MiB, measured / predicted:"
    )
    remarks = [f"- {each.strategy}: {each.message}" for each in diagnosis.measurements if each.message]
    return ["", heading, "", *_markdown_table(rows), *(["", *remarks] if remarks else [])]


def report_lines(diagnosis: Diagnosis) -> list[str]:
    """Markdown that reads as plain text."""
    python = f"{diagnosis.python_version} at {diagnosis.python}" if diagnosis.python_version else diagnosis.python
    facts = [
        f"ckptscope: {diagnosis.ckptscope}",
        f"System: {diagnosis.system}",
        f"Python: {python or 'not chosen'}",
        f"torch: {diagnosis.torch} ({diagnosis.build})" if diagnosis.torch else "torch: not available",
        f"Driver: {diagnosis.driver or 'unknown (no NVIDIA driver answered)'}",
        *map(_device_line, diagnosis.devices),
    ]
    lines = [*(f"- {fact}" for fact in facts), "", "Problems:" if diagnosis.problems else "No problems were found."]
    for problem in diagnosis.problems:
        lines.append(f"- [{problem.code}] {problem.message}")
        if problem.cure:
            lines.append(f"  {problem.cure}")
    if diagnosis.measurements:
        lines += _measurement_lines(diagnosis)
    return lines
