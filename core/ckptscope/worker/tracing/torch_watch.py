"""Sees what torch does for a script."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType

import torch

from ckptscope.torch_io.accelerators import Accelerator
from ckptscope.worker.channel import Channel
from ckptscope.worker.tracing.device_gauge import DeviceGauge
from ckptscope.worker.tracing.follower import Follower, OnReturn
from ckptscope.worker.tracing.meter import Meter
from ckptscope.worker.tracing.operations import Operations, bytes_of


class TorchWatch:
    """The follower's observer."""

    names = frozenset({"_wrapped_call_impl"})

    def __init__(
        self, follower: Follower, meter: Meter, channel: Channel, on_forward: Callable[[], None] | None
    ) -> None:
        self._follower, self._meter, self._on_forward = follower, meter, on_forward
        self._gauge = DeviceGauge(channel)
        self._operations = Operations(self)
        meter.read_devices = self._gauge.read

    def start_device(self, name: str) -> None:
        device = Accelerator(name)
        device.start()
        self._gauge.name_of(device.device)

    def enter_thread(self) -> None:
        self._operations.enter()

    def leave_thread(self) -> None:
        self._operations.leave()

    def operating(self) -> None:
        if self._follower.is_on:
            self._follower.claim()
            self._meter.touched = True

    def made(self, tensor: torch.Tensor) -> None:
        if self._follower.is_on:
            self._gauge.name_of(tensor.device)

    def copied(self, source: torch.Tensor | None, result: torch.Tensor, *, in_place: bool) -> None:
        if not self._follower.is_on:
            return
        from_host = source is None or source.is_cpu
        if from_host and not result.is_cpu:
            self._meter.count_copy(to_device=bytes_of(result if source is None else source))
        elif source is not None and result.is_cpu and not from_host:
            self._meter.count_copy(to_host=bytes_of(source))

    def called(self, frame: FrameType) -> OnReturn | None:
        if self._on_forward:
            self._on_forward()
        return None

    def own_function_ends(self, frame: FrameType, began: int) -> None:
        pass

    def finish(self, *, is_cut_short: bool) -> list[str]:
        self._gauge.stop()
        return []
