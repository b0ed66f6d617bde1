"""Builds a run's curves, steps and peaks from a worker's messages and from samples of its process."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptscope.loading.memory.driver import DriverWatch
from ckptscope.loading.memory.host import HostMemory, ProcessWatch
from ckptscope.loading.results import DevicePeaks, DeviceUsage, Run, Sample, Status, StepResult
from ckptscope.loading.steps import START_DEVICE
from ckptscope.worker.messages import DeviceMemory, StepEnded

_DRIVER_SECONDS = 0.1
_KEPT_SAMPLES = 1500


class _Totals(NamedTuple):
    """Running counts, of which a step's share is the rise."""

    read: int = 0
    mapped: int = 0
    to_device: int = 0
    to_host: int = 0


def _peak(figures: Iterable[int | None]) -> int | None:
    return max((figure for figure in figures if figure is not None), default=None)


def _above(peak: int | None, start: int | None) -> int | None:
    return None if peak is None else peak - (start or 0)


def _total(figures: Iterable[int | None]) -> int | None:
    """Unknown if any part is."""
    parts = list(figures)
    return None if None in parts else sum(filter(None, parts))


def thinned(samples: list[Sample]) -> tuple[Sample, ...]:
    """A curve that is short enough to save, and keeps its host peaks."""
    step = max(1, math.ceil(len(samples) / _KEPT_SAMPLES))
    groups = (samples[at : at + step] for at in range(0, len(samples), step))
    return tuple(max(group, key=lambda sample: sample.private) for group in groups)


class Recording:
    """One run so far. It takes samples only between `start` and `stop`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.samples: list[Sample] = []
        self._host: ProcessWatch | None = None
        self._baseline = HostMemory(0, 0)
        self._totals = _Totals()
        self._most_mapped = 0
        self._pid = 0
        self._origin = 0.0
        self._devices: dict[str, DeviceMemory] = {}
        self._device_peaks: dict[str, DevicePeaks] = {}
        self._drivers: dict[str, DriverWatch] = {}
        self._driver_bytes: dict[str, int | None] = {}
        self._driver_due = 0.0
        # The first sample that counts towards the host's peaks.
        self._first_counted = 0

    @property
    def is_sampling(self) -> bool:
        return self._host is not None

    def start(self, pid: int) -> None:
        """Takes the process as it is now for the baseline."""
        self._pid, self._host = pid, ProcessWatch(pid)
        self._baseline = self._host.memory() or self._baseline
        self._totals = _Totals(read=self._host.bytes_read())
        self._origin = time.perf_counter()
        self.sample()

    def stop(self) -> None:
        self._host = None

    def watch_driver(self, uuids: Sequence[str], names: Sequence[str] = ()) -> None:
        """Without torch's `names` for these GPUs, only the driver's total is kept."""
        pairs = zip(names or uuids, uuids, strict=True)
        self._drivers = {name: DriverWatch([uuid], self._pid) for name, uuid in pairs}

    def note_devices(self, devices: dict[str, DeviceMemory]) -> None:
        self._devices = devices
        for name, now in devices.items():
            before = self._device_peaks.get(name, DevicePeaks())
            self._device_peaks[name] = DevicePeaks(
                peak_bytes=_peak([before.peak_bytes, now.allocated, now.peak_allocated]),
                peak_reserved_bytes=_peak([before.peak_reserved_bytes, now.reserved]),
                host_to_device_bytes=_peak([before.host_to_device_bytes, now.to_device]),
                device_to_host_bytes=_peak([before.device_to_host_bytes, now.to_host]),
            )

    def sample(self, *, ask_driver: bool = False) -> None:
        now = time.perf_counter()
        if self._host is None or (memory := self._host.memory()) is None:
            return
        if ask_driver or now >= self._driver_due:
            self._driver_bytes = {name: driver.used() for name, driver in self._drivers.items()}
            self._driver_due = now + _DRIVER_SECONDS
        mapped = memory.mapped
        if mapped is not None:
            mapped = max(0, mapped - (self._baseline.mapped or 0))
            self._most_mapped = max(self._most_mapped, mapped)
        devices = self._devices.values()
        sample = Sample(
            time=now - self._origin,
            private=max(0, memory.private - self._baseline.private),
            mapped=mapped,
            allocated=_total(device.allocated for device in devices) if devices else None,
            reserved=_total(device.reserved for device in devices) if devices else None,
            driver=_total(self._driver_bytes.values()) if self._driver_bytes else None,
            devices={
                name: DeviceUsage(device.allocated, device.reserved, self._driver_bytes.get(name))
                for name, device in self._devices.items()
            },
        )
        self.samples.append(sample)

    def end_step(self, ended: StepEnded) -> None:
        """Adds a step's result, while the worker holds still."""
        assert self._host
        self.note_devices(ended.devices)
        self.sample(ask_driver=True)
        last, devices = self.samples[-1], ended.devices.values()
        totals = _Totals(
            read=self._host.bytes_read(),
            # A step may unmap its file before it ends, as from_pretrained does on the way to a GPU.
            mapped=self._most_mapped,
            to_device=ended.to_device,
            to_host=ended.to_host,
        )
        rise = _Totals(*(max(0, now - was) for now, was in zip(totals, self._totals, strict=True)))
        self._most_mapped = last.mapped or 0
        self._totals = totals._replace(mapped=self._most_mapped)
        result = StepResult(
            name=ended.step.name,
            code=ended.step.code,
            start=max(0.0, last.time - ended.seconds),
            seconds=ended.seconds,
            state_dict_device=ended.state_dict_device,
            model_device=ended.model_device,
            read_bytes=rise.read + rise.mapped,
            host_to_device_bytes=rise.to_device,
            device_to_host_bytes=rise.to_host,
            private_bytes=last.private,
            mapped_bytes=last.mapped,
            pinned_bytes=ended.pinned,
            allocated_bytes=_total(device.allocated for device in devices),
            reserved_bytes=_total(device.reserved for device in devices),
            driver_bytes=last.driver,
            devices=last.devices,
        )
        self.run = replace(
            self.run,
            steps=(*self.run.steps, result),
            state_dict_device=ended.state_dict_device or self.run.state_dict_device,
            model_device=ended.model_device,
            peak_device_bytes=_total(device.peak_allocated for device in devices),
            host_to_device_bytes=ended.to_device,
            device_to_host_bytes=ended.to_host,
            devices=dict(self._device_peaks),
        )
        if ended.step.name == START_DEVICE.name:
            self._first_counted = len(self.samples) - 1
            self.run = replace(
                self.run,
                start_seconds=ended.seconds,
                start_host_bytes=last.private,
                start_mapped_bytes=last.mapped,
            )

    def finish(self, status: Status, *, message: str = "", details: str = "") -> Run:
        """The run with its peaks, however it ended."""
        for driver in self._drivers.values():
            driver.close()
        samples, run = self.samples, self.run
        by_device = self._device_peaks.values()
        allocated = [run.peak_device_bytes, *(sample.allocated for sample in samples)]
        reserved = [step.reserved_bytes for step in run.steps] + [s.reserved for s in samples]
        # A device may have peaked between two of our samples, and no total is below a part.
        allocated += [device.peak_bytes for device in by_device]
        reserved += [device.peak_reserved_bytes for device in by_device]
        counted = samples[self._first_counted :]
        seconds = sum(step.seconds for step in run.steps if step.name != START_DEVICE.name)
        return replace(
            run,
            status=status,
            message=message,
            details=details,
            seconds=seconds if status == "done" else None,
            peak_host_bytes=_above(_peak(sample.private for sample in counted), run.start_host_bytes),
            peak_mapped_bytes=_above(_peak(sample.mapped for sample in counted), run.start_mapped_bytes),
            peak_device_bytes=_peak(allocated),
            peak_reserved_bytes=_peak(reserved),
            devices=dict(self._device_peaks),
            samples=thinned(samples),
        )
