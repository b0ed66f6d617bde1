"""A run's samples as they are drawn, and the round scales that they are drawn on."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptscope.base.text import format_bytes
from ckptscope.loading.results import DeviceUsage, Run, Sample
from ckptscope.loading.steps import START_DEVICE

# Python's own libraries are mapped in a little at a time, in any step.
MAPPED_NOISE_BYTES = 4 << 20
_MOST_POINTS = 400
_ROUND = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
# A step's end is worked out from its last sample's time, and may be rounded past it.
_SLACK_SECONDS = 1e-6


class Point(NamedTuple):
    """Memory at one moment, in bytes. `gpu` and `reserved` are the sums over `devices`."""

    time: float
    host: int
    mapped: int
    gpu: int
    reserved: int
    devices: Mapping[str, DeviceUsage]

    def on(self, device: str | None) -> Point:
        """With the GPU figures of one device alone, or with None, of all together."""
        if device is None:
            return self
        usage = self.devices.get(device, DeviceUsage())
        return self._replace(gpu=usage.allocated or 0, reserved=usage.reserved or 0)

    @property
    def on_the_fullest_gpu(self) -> int:
        return max((usage.allocated or 0 for usage in self.devices.values()), default=self.gpu)


class Trace(NamedTuple):
    """The counted part of a run: time and host memory are from the end of starting the device, at `origin`."""

    points: tuple[Point, ...]
    origin: float
    most_bytes: int
    maps_the_file: bool = False
    # The GPUs that held anything. A comparison of release 0.1.0 does not name them.
    gpus: tuple[str, ...] = ()

    @property
    def seconds(self) -> float:
        return self.points[-1].time if self.points else 0.0

    @property
    def uses_gpu(self) -> bool:
        return any(point.gpu for point in self.points)


def _thinned(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Few enough to draw at each update, with the ends and the peaks of every lane kept."""
    stride = math.ceil(len(samples) / _MOST_POINTS)
    if stride <= 1:
        return samples
    kept = {samples[0], samples[-1]}
    for at in range(0, len(samples), stride):
        some = samples[at : at + stride]
        kept.add(max(some, key=lambda sample: sample.private))
        kept.add(max(some, key=lambda sample: sample.allocated or 0))
        for device in some[-1].devices:
            kept.add(max(some, key=lambda sample: sample.devices.get(device, DeviceUsage()).allocated or 0))
    return sorted(kept, key=lambda sample: sample.time)


def fullest_gpu_peak(run: Run) -> int:
    """The most that any one GPU held."""
    return max((peaks.peak_bytes or 0 for peaks in run.devices.values()), default=run.peak_device_bytes or 0)


def trace_of(run: Run, running_step: str = "") -> Trace:
    if running_step == START_DEVICE.name:
        return Trace((), 0.0, 0)
    origin = next((step.start + step.seconds for step in run.steps if step.name == START_DEVICE.name), 0.0)
    counted = [sample for sample in run.samples if sample.time >= origin - _SLACK_SECONDS]
    # A script's samples leave out the start already.
    start_host = 0 if run.script else run.start_host_bytes or 0
    points = tuple(
        Point(
            time=max(0.0, sample.time - origin),
            host=max(0, sample.private - start_host),
            mapped=max(0, (sample.mapped or 0) - (run.start_mapped_bytes or 0)),
            gpu=sample.allocated or 0,
            reserved=sample.reserved or 0,
            devices=sample.devices,
        )
        for sample in _thinned(counted)
    )
    mapped = max((point.mapped for point in points), default=0)
    maps = mapped >= MAPPED_NOISE_BYTES
    peaks = [max(point.host, point.on_the_fullest_gpu) for point in points]
    gpus = {name for point in points for name, usage in point.devices.items() if usage.allocated}
    return Trace(points, origin, max([*peaks, fullest_gpu_peak(run), mapped if maps else 0]), maps, tuple(sorted(gpus)))


def round_top(size: float) -> float:
    """The least round figure, in the unit that suits it, that is no less than `size`."""
    unit = 1
    while size > 800 * unit:
        unit *= 1024
    return next(top for tens in (1, 10, 100) for first in _ROUND if (top := first * tens * unit) >= max(size, 2))


def brief_bytes(size: float | None) -> str:
    """A size with no more digits than a glance takes in."""
    if size is None:
        return "–"
    number, unit = format_bytes(size).split()
    return f"{float(number):.0f} {unit}" if float(number) >= 100 else f"{float(number):g} {unit}"


def brief_seconds(seconds: float) -> str:
    if seconds < 0.0095:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"
