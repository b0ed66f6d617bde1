"""Says whether a run can work, and fits, in the memory that each device has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from ckptscope.base.errors import UsageError
from ckptscope.base.text import counted, format_bytes, listed
from ckptscope.loading.results import DevicePeaks, LoadOptions, Machine, Run
from ckptscope.model.devices import gpus_of, index_of, kind_of, parse_targets

# What a plan keeps back for the context of a GPU that is not yet started, where it has room to spare.
CONTEXT_BYTES = 768 << 20
_ROOMY_BYTES = 2 << 30


def given_sizes(options: LoadOptions) -> dict[str, int]:
    """The size that the user gave for each GPU of the target. Empty if they gave none."""
    gpus = gpus_of(parse_targets(options.device))
    sizes = options.gpu_sizes or (() if options.gpu_memory is None else (options.gpu_memory,))
    if len(sizes) == 1:
        return dict.fromkeys(gpus, sizes[0])
    if sizes and len(sizes) != len(gpus):
        raise UsageError(
            f"There are {len(sizes)} sizes for {counted(len(gpus), 'GPU')} ({options.device}); give one for each GPU, "
            "or one for all, as in --device cuda:0,cuda:1 --gpu-memory 24GiB,16GiB."
        )
    return dict(zip(gpus, sizes, strict=False))


def less_a_context(free: int) -> int:
    """What a plan may use of a GPU's free memory."""
    return free - CONTEXT_BYTES if free >= _ROOMY_BYTES else free


class Room:
    """The memory that a prediction counts on: this machine's, with the target's GPUs assumed to be there.

    `sizes` are theirs, if the user gave any. `machine` starts torch, so it is called only at need.
    """

    def __init__(
        self, target: str, *, sizes: Mapping[str, int], host_free: int, machine: Callable[[], Machine]
    ) -> None:
        self._gpus, self._sizes = gpus_of(target), sizes
        self._ask_machine = machine
        self._host_free = host_free

    @functools.cached_property
    def _machine(self) -> Machine:
        return self._ask_machine()

    def _is_assumed(self, device: str) -> bool:
        """A machine that has cuda:1 has cuda:0 too."""
        return any(kind_of(device) == kind_of(gpu) and index_of(device) <= index_of(gpu) for gpu in self._gpus)

    def _lacks(self, device: str) -> bool:
        if self._is_assumed(device):
            return False
        return not self._machine.problem and self._machine.find(device) is None

    def _given(self, device: str) -> int | None:
        if not self._sizes or not self._is_assumed(device):
            return None
        return self._sizes.get(device, min(self._sizes.values()))

    def free_on(self, device: str) -> int | None:
        """The bytes that an accelerator has to spare, if that is known. An Apple GPU has no more than the host."""
        free = self._given(device)
        if free is None:
            present = self._machine.find(device)
            free = present.free if present else None
        return min(free, self._host_free) if device == "mps" and free is not None else free

    def to_plan_in(self) -> dict[str, int]:
        """What a plan may use of each of the target's GPUs. Empty unless that is known of all."""
        known = {gpu: free for gpu in self._gpus if (free := self.free_on(gpu)) is not None}
        if len(known) < len(self._gpus):
            return {}
        return known if self._sizes else {gpu: less_a_context(free) for gpu, free in known.items()}

    def _judge_device(self, run: Run, device: str) -> tuple[DevicePeaks, str]:
        """The device's peaks with `fits` set, where that can be told; and why it does not."""
        needed, free = run.devices[device].peak_reserved_bytes or 0, self.free_on(device)
        peaks = replace(run.devices[device], free_bytes=free)
        if free is None:
            present = self._machine.find(device)
            if not present or not present.total or needed <= present.total:
                return peaks, ""
            why = f"Needs {format_bytes(needed)} on {device}, which has {format_bytes(present.total)} in all."
            return replace(peaks, fits=False), why
        if device == "mps":
            needed = max(sample.private + (sample.reserved or 0) for sample in run.samples)
            where = "of the memory that host and GPU share"
        else:
            where = "on the GPU" if (device,) == self._gpus == tuple(run.devices) else f"on {device}"
        if needed <= free:
            return replace(peaks, fits=True), ""
        room = f"only {format_bytes(free)} is {'assumed' if free == self._given(device) else 'free'}"
        return replace(
            peaks, fits=False
        ), f"Needs {format_bytes(needed)} {where} with the allocator's cache, and {room}."

    def judge(self, run: Run) -> Run:
        """The run with `fits` set, where that can be told. One that needs a missing device has failed."""
        host = run.peak_host_bytes
        if host is None:
            return run
        if missing := [device for device in run.devices if self._lacks(device)]:
            message = (
                f"It fails: the file was saved on {listed(missing)}, which this machine lacks. "
                "Give torch.load a map_location."
            )
            return replace(run, status="failed", fits=False, message=message)
        judged = {device: self._judge_device(run, device) for device in run.devices}
        run = replace(run, devices={device: peaks for device, (peaks, _) in judged.items()})
        if host > self._host_free:
            message = f"Needs {format_bytes(host)} of host memory, of which {format_bytes(self._host_free)} is free."
            return replace(run, fits=False, message=message)
        if reasons := [why for _, why in judged.values() if why]:
            return replace(run, fits=False, message=" ".join(reasons))
        return replace(run, fits=True) if all(peaks.fits for peaks in run.devices.values()) else run


def held_against(run: Run, predicted: Run, sizes: Mapping[str, int]) -> Run:
    """A measured run with each device's room, as its prediction had it. Only given `sizes` can be overstepped."""
    devices, reasons = dict(run.devices), []
    for device, peaks in run.devices.items():
        free = predicted.devices.get(device, DevicePeaks()).free_bytes
        devices[device] = replace(peaks, free_bytes=free)
        if run.status != "done" or free is None or peaks.peak_reserved_bytes is None:
            continue
        is_over = device in sizes and peaks.peak_reserved_bytes > sizes[device]
        devices[device] = replace(devices[device], fits=not is_over)
        if is_over:
            took, given = format_bytes(peaks.peak_reserved_bytes), format_bytes(sizes[device])
            reasons.append(f"Took {took} on {device} with the allocator's cache, and only {given} is assumed.")
    if reasons:
        return replace(run, devices=devices, fits=False, message=" ".join(reasons))
    return replace(run, devices=devices)
