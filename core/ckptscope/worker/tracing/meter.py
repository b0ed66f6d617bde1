"""Charges time, memory and bytes to whichever statement is running, and reports them to the parent."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter_ns

from ckptscope.worker.channel import Channel
from ckptscope.worker.messages import DeviceMemory
from ckptscope.worker.trace_messages import Cost, Costs, DeviceCost, HostFigures, ScriptBegan
from ckptscope.worker.tracing import slate
from ckptscope.worker.tracing.host_gauge import HostGauge

_SECOND = 10**9
# Less time than this is too little to fill or free much host memory, so the gauges are not read.
_SLOW = 500_000
# A statement that only touches tensors is measured this many times. After that, it must be slow or move much.
_CLOSE_LOOKS = 256
_MUCH = 1 << 20
# This many of a statement's changes of memory are reported at once, so that each is drawn where it happened.
_PROMPT_MOVES = 64
_REPORT_EVERY = _SECOND // 20


@dataclass(eq=False, slots=True)
class Account:
    """What one statement has cost, or what the imports under it have. Times are nanoseconds."""

    statement: int
    is_import: bool = False
    is_notable: bool = False
    moves: int = 0
    looks: int = 0
    start: int = 0
    end: int = 0
    time: int = 0
    read: int = 0
    to_device: int = 0
    to_host: int = 0
    host_change: int = 0
    host_peak: int = 0
    private: int = 0
    mapped: int | None = None
    devices: dict[str, DeviceCost] = field(default_factory=dict)
    state_dict_device: str | None = None
    model_device: str | None = None

    def cost(self) -> Cost:
        return Cost(
            statement=self.statement,
            is_import=self.is_import,
            is_notable=self.is_notable,
            start=self.start / _SECOND,
            end=self.end / _SECOND,
            seconds=self.time / _SECOND,
            read=self.read,
            to_device=self.to_device,
            to_host=self.to_host,
            host_change=self.host_change,
            host_peak=self.host_peak,
            private=self.private,
            mapped=self.mapped,
            devices=dict(self.devices),
            state_dict_device=self.state_dict_device,
            model_device=self.model_device,
        )


class Meter:
    """One account is open at a time. Imports, and the meter's own work, are off the script's clock and curves."""

    def __init__(self, channel: Channel, shared: slate.Slate) -> None:
        self._channel, self._cells = channel, shared.cells
        self._cells[slate.PAUSED] = 1
        self._gauge = HostGauge(channel)
        self.lock = threading.RLock()
        # What runs outside any statement of the user's is not the script's, like an import.
        self.outside = self.account = Account(slate.NOWHERE, is_import=True)
        self.read_devices: Callable[[], dict[str, DeviceMemory]] = dict
        self.state_dict_device: str | None = None
        self.model_device: str | None = None
        # Whether a tensor was used or freed since the gauges were read, and how many bytes were copied.
        self.touched = False
        self._copied = 0
        self._host = HostFigures(0, None, 0)
        # The mapped bytes when last seen, how many were copied since, and how many the open account has read so.
        self._mapped = self._copied_unseen = self._read_mapped = 0
        self._devices: dict[str, DeviceMemory] = {}
        self._since = self._report_due = 0
        self._unreported: dict[Account, None] = {}
        self._accounts: dict[Account, None] = {}

    def begin(self, prepare: Callable[[], None] | None) -> None:
        """Takes the baseline, after `prepare` has started the device."""
        began = ScriptBegan(os.getpid())
        self._channel.pause(began)
        self._host = self._gauge.read()
        if prepare:
            before, start = self._host, perf_counter_ns()
            prepare()
            self._host = self._gauge.read()
            seconds = (perf_counter_ns() - start) / _SECOND
            self._channel.pause(ScriptBegan(began.pid, seconds, max(0, self._host.private - before.private)))
        self._cells[slate.PRIVATE_ZERO] = self._host.private
        self._cells[slate.MAPPED_ZERO] = self._mapped = self._host.mapped or 0
        self._cells[slate.CLOCK_ZERO] = self._since = perf_counter_ns()

    def switch(self, account: Account) -> None:
        """Closes the open account, and opens this one. It runs for each line, so mostly it only adds up time."""
        with self.lock:
            closing, now = self.account, perf_counter_ns()
            elapsed = now - self._since
            closing.time += elapsed
            if (
                elapsed > _SLOW
                or self._read_mapped
                or not closing.looks
                or closing.is_import
                or account.is_import
                or (self.touched and (closing.looks < _CLOSE_LOOKS or self._copied > _MUCH))
            ):
                self._measure(closing, elapsed, now)
                self._leave_out(self._since if closing.is_import else now)
                self._cells[slate.PAUSED] = int(account.is_import)
            else:
                self._since = now
            self.account = account
            self._cells[slate.STATEMENT] = account.statement

    def _leave_out(self, since: int) -> None:
        self._since = perf_counter_ns()
        self._cells[slate.CLOCK_ZERO] += self._since - since

    def discount(self, since: int) -> None:
        """Takes the time from `since` until now, which was ours, off the open account."""
        with self.lock:
            spent = perf_counter_ns() - max(since, self._since)
            self._since += spent
            self._cells[slate.CLOCK_ZERO] += spent

    def mark(self) -> None:
        """Measures in the middle of a statement that handles a checkpoint, where memory is at a peak."""
        with self.lock:
            self.account.is_notable = self.touched = True
            self._copied = _MUCH + 1
            self.switch(self.account)
            self.touched = True

    def count_copy(self, *, to_device: int = 0, to_host: int = 0) -> None:
        with self.lock:
            self.account.to_device += to_device
            self.account.to_host += to_host
            self._copied += to_device + to_host

    def note_copy_from_host(self, size: int) -> None:
        """Looks at the mapped pages, since a loader may unmap its file before the statement ends."""
        with self.lock:
            self._copied_unseen += size
            if self._copied_unseen >= _MUCH and (mapped := self._gauge.mapped()) is not None:
                self._note_mapped(mapped)

    def _note_mapped(self, mapped: int) -> None:
        grown, self._mapped, self._copied_unseen = mapped - self._mapped, mapped, 0
        if grown > _MUCH // 4 and not self.account.is_import and self._gauge.has_mapped_data():
            self._read_mapped += grown

    def _measure_host(self, account: Account) -> bool:
        """Returns whether the statement changed much."""
        before, host = self._host, self._gauge.read()
        self._host, cells = host, self._cells
        change, newly_mapped = host.private - before.private, (host.mapped or 0) - (before.mapped or 0)
        self._note_mapped(host.mapped or 0)
        read, self._read_mapped = max(0, host.read - before.read) + self._read_mapped, 0
        if account.is_import:
            cells[slate.PRIVATE_ZERO] += change
            cells[slate.MAPPED_ZERO] += newly_mapped
        account.read += read
        account.host_change += change
        account.private = max(0, host.private - cells[slate.PRIVATE_ZERO])
        account.mapped = None if host.mapped is None else max(0, host.mapped - cells[slate.MAPPED_ZERO])
        account.host_peak = max(account.host_peak, account.private)
        return max(read, abs(change)) > _MUCH

    def _measure_devices(self, account: Account) -> bool:
        """Returns whether the statement changed anything. torch's peaks are never reset: the script may want them."""
        earlier, self._devices = self._devices, self.read_devices()
        has_changed = False
        for name, now in self._devices.items():
            if now.allocated is None:
                continue
            before = earlier.get(name, DeviceMemory(0, 0, 0))
            so_far = account.devices.get(name, DeviceCost(0, 0, 0, None))
            change = now.allocated - (before.allocated or 0)
            new_peak = now.peak_allocated if now.peak_allocated != before.peak_allocated else None
            peak = max(so_far.peak, now.allocated, new_peak or 0)
            account.devices[name] = DeviceCost(so_far.change + change, peak, now.allocated, now.reserved)
            has_changed = has_changed or change != 0
        return has_changed

    def _measure(self, account: Account, elapsed: int, now: int) -> None:
        changes = [self._measure_host(account), self._measure_devices(account), self._copied > 0]
        start = self._since - self._cells[slate.CLOCK_ZERO]
        account.end = start if account.is_import else start + elapsed
        # A statement takes its place in the order when it first does something, not when it calls another.
        if (any(changes) and not account.moves) or not account.looks:
            account.start = start
        account.moves += any(changes)
        account.state_dict_device, account.model_device = self.state_dict_device, self.model_device
        account.looks += 1
        self.touched, self._copied = False, 0
        if account is self.outside:
            return
        self._accounts[account] = None
        if elapsed > _SLOW or any(changes) or account.is_notable:
            self._unreported[account] = None
            if (any(changes) and account.moves <= _PROMPT_MOVES) or account.looks < 4 or now > self._report_due:
                self._report(account)
                self._report_due = now + _REPORT_EVERY

    def _report(self, latest: Account) -> None:
        devices = self._devices.items()
        costs = Costs(
            costs=tuple(account.cost() for account in self._unreported),
            time=latest.end / _SECOND,
            private=latest.private,
            mapped=latest.mapped,
            allocated={name: memory.allocated for name, memory in devices if memory.allocated is not None},
            reserved={name: memory.reserved for name, memory in devices},
        )
        self._unreported.clear()
        self._channel.send(costs)

    def finish(self) -> None:
        """Closes the open account, and reports them all."""
        with self.lock:
            self.switch(self.outside)
            self.switch(self.outside)
            self._unreported = dict(self._accounts)
            self._report(self.outside)
