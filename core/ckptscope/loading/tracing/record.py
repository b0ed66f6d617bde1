"""Builds a trace's lines, curves and peaks from a worker's messages and from samples of its process."""

from __future__ import annotations

import bisect
import time
from collections.abc import Iterable
from dataclasses import replace

from ckptscope.loading.memory.driver import DriverWatch
from ckptscope.loading.memory.host import ProcessWatch
from ckptscope.loading.results import DevicePeaks, DeviceUsage, Sample
from ckptscope.loading.tracing.results import LineDevice, Trace, TraceStep
from ckptscope.worker.messages import DeviceMemory
from ckptscope.worker.trace_messages import Cost, Costs, HostFigures, Statement
from ckptscope.worker.tracing import slate

_DRIVER_SECONDS = 0.1
# A line that stays under both of these, and does nothing on a device, is folded away.
_LITTLE_SECONDS, _LITTLE_BYTES = 0.02, 1 << 20


def _peak(figures: Iterable[int | None]) -> int | None:
    return max((figure for figure in figures if figure is not None), default=None)


def _total(figures: Iterable[int | None]) -> int | None:
    """Unknown if there is no part, or any is unknown."""
    parts = list(figures)
    return None if not parts or None in parts else sum(filter(None, parts))


def _costs_something(cost: Cost) -> bool:
    on_a_device = cost.to_device or cost.to_host or any(device.change for device in cost.devices.values())
    on_the_host = max(cost.read, abs(cost.host_change)) >= _LITTLE_BYTES
    return bool(on_a_device) or on_the_host or cost.is_notable or cost.seconds >= _LITTLE_SECONDS


class TraceRecord:
    """One trace so far. It takes samples only between `start` and `stop`, and none during an import."""

    def __init__(self, shared: slate.Slate) -> None:
        self._cells = shared.cells
        self.statements: dict[int, Statement] = {}
        self.samples: list[Sample] = []
        self._costs: dict[int, Cost] = {}
        self._imports: dict[int, Cost] = {}
        self._host_peaks: dict[int, int] = {}
        self._host: ProcessWatch | None = None
        self._pid = 0
        self._devices: dict[str, DeviceMemory] = {}
        self._device_peaks: dict[str, DevicePeaks] = {}
        self._driver = DriverWatch((), 0)
        self._driver_bytes: int | None = None
        self._driver_due = 0.0
        self._measured_until = 0.0
        self._sampled_until = 0.0

    @property
    def running(self) -> Statement | None:
        """The statement that is running, or was when the worker went."""
        return self.statements.get(self._cells[slate.STATEMENT])

    def start(self, pid: int) -> None:
        self._pid, self._host = pid, ProcessWatch(pid)

    def stop(self) -> None:
        self._host = None
        self._driver.close()
        self._driver = DriverWatch((), 0)

    def watch_driver(self, uuids: Iterable[str]) -> None:
        self._driver.close()
        self._driver = DriverWatch(uuids, self._pid)

    def host_figures(self) -> HostFigures:
        if self._host is None or (memory := self._host.memory()) is None:
            return HostFigures(0, None, 0)
        return HostFigures(memory.private, memory.mapped, self._host.bytes_read())

    def _raise_peaks(self, name: str, allocated: int | None, reserved: int | None) -> None:
        before = self._device_peaks.get(name, DevicePeaks())
        self._device_peaks[name] = DevicePeaks(
            peak_bytes=_peak([before.peak_bytes, allocated]),
            peak_reserved_bytes=_peak([before.peak_reserved_bytes, reserved]),
        )

    def note_devices(self, devices: dict[str, DeviceMemory]) -> None:
        self._devices = devices
        for name, now in devices.items():
            self._raise_peaks(name, _peak([now.allocated, now.peak_allocated]), now.reserved)

    def _add_sample(self, at: float, private: int, mapped: int | None) -> None:
        devices = self._devices.values()
        sample = Sample(
            time=at,
            private=private,
            mapped=mapped,
            allocated=_total(device.allocated for device in devices),
            reserved=_total(device.reserved for device in devices),
            driver=self._driver_bytes,
            devices={name: DeviceUsage(each.allocated, each.reserved) for name, each in self._devices.items()},
        )
        # The worker's own sample may arrive after later ones of ours, whose figures for the devices are then stale.
        place = bisect.bisect_right(self.samples, at, key=lambda each: each.time)
        later = [
            replace(each, allocated=sample.allocated, reserved=sample.reserved, devices=sample.devices)
            for each in self.samples[place:]
        ]
        self.samples[place:] = [sample, *later]

    def sample(self) -> None:
        before, now = self._cells.tolist(), time.perf_counter_ns()
        if self._host is None or (memory := self._host.memory()) is None:
            return
        if before[slate.PAUSED] or self._cells[slate.PAUSED]:
            return
        at = max(0, now - before[slate.CLOCK_ZERO]) / 1e9
        if at >= self._driver_due:
            self._driver_bytes, self._driver_due = self._driver.used(), at + _DRIVER_SECONDS
        private = max(0, memory.private - before[slate.PRIVATE_ZERO])
        mapped = None if memory.mapped is None else max(0, memory.mapped - before[slate.MAPPED_ZERO])
        statement = before[slate.STATEMENT]
        self._host_peaks[statement] = max(private, self._host_peaks.get(statement, 0))
        self._sampled_until = at
        self._add_sample(at, private, mapped)

    def note_costs(self, costs: Costs) -> None:
        for cost in costs.costs:
            (self._imports if cost.is_import else self._costs)[cost.statement] = cost
            for name, device in cost.devices.items():
                self._raise_peaks(name, device.peak, device.reserved)
        self._devices = {name: DeviceMemory(size, costs.reserved[name]) for name, size in costs.allocated.items()}
        self._measured_until = costs.time
        self._add_sample(costs.time, costs.private, costs.mapped)

    def charge_unfinished(self) -> None:
        """Gives the statement that was cut off what our own samples saw of it."""
        statement = self.running
        if statement is None or self._cells[slate.PAUSED] or not self.samples:
            return
        last, start = self.samples[-1], self._measured_until
        seconds = max(0.0, self._sampled_until - start)
        earlier = max(self._costs.values(), key=lambda cost: cost.end, default=None)
        added = last.private - (earlier.private if earlier else 0)
        nothing = Cost(statement.number, start=start)
        cost = self._costs.get(statement.number, nothing)
        self._costs[statement.number] = replace(
            cost,
            is_notable=True,
            end=start + seconds,
            seconds=cost.seconds + seconds,
            host_change=cost.host_change + added,
            private=last.private,
            mapped=last.mapped,
        )

    def _step(self, cost: Cost) -> TraceStep:
        statement = self.statements[cost.statement]
        return TraceStep(
            file=statement.file,
            line=statement.line,
            code=statement.code,
            function=statement.function,
            seconds=cost.seconds,
            start=cost.start,
            end=cost.end,
            read_bytes=cost.read,
            host_to_device_bytes=cost.to_device,
            device_to_host_bytes=cost.to_host,
            host_change_bytes=cost.host_change,
            peak_host_bytes=max(cost.host_peak, self._host_peaks.get(cost.statement, 0)),
            private_bytes=cost.private,
            mapped_bytes=cost.mapped,
            devices={
                name: LineDevice(device.change, device.peak, device.allocated, device.reserved)
                for name, device in cost.devices.items()
            },
            state_dict_device=cost.state_dict_device,
            model_device=cost.model_device,
        )

    def filled_in(self, trace: Trace, kept: Iterable[tuple[str, int]] = ()) -> Trace:
        """`trace` with its lines and totals, but no samples. No line that is `kept` is folded away."""
        wanted = set(kept)
        numbers = {number for number, each in self.statements.items() if (each.file, each.line) in wanted}
        costs = sorted(self._costs.values(), key=lambda cost: cost.start)
        shown = [cost for cost in costs if _costs_something(cost) or cost.statement in numbers]
        imports, devices = self._imports.values(), self._device_peaks.values()
        return replace(
            trace,
            seconds=sum(cost.seconds for cost in costs),
            peak_host_bytes=_peak([*(cost.host_peak for cost in costs), *self._host_peaks.values(), 0]),
            peak_device_bytes=_total(device.peak_bytes for device in devices) if devices else 0,
            peak_reserved_bytes=_total(device.peak_reserved_bytes for device in devices) if devices else 0,
            host_to_device_bytes=sum(cost.to_device for cost in (*costs, *imports)),
            device_to_host_bytes=sum(cost.to_host for cost in (*costs, *imports)),
            devices=dict(sorted(self._device_peaks.items())),
            steps=tuple(map(self._step, shown)),
            folded_lines=len(costs) - len(shown),
            imports=tuple(self._step(cost) for cost in imports if _costs_something(cost)),
            import_seconds=sum(cost.seconds for cost in imports),
            import_host_bytes=max(0, sum(cost.host_change for cost in imports)),
        )
