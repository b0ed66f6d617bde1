"""Reads each watched device's allocator, which can only be done from inside the worker."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from ckptscope.torch_io.accelerators import Accelerator
from ckptscope.worker.channel import Channel
from ckptscope.worker.messages import DeviceMemory, DeviceSample, DevicesStarted

_SAMPLE_SECONDS = 0.02


def _memory(device: Accelerator, *, with_peak: bool) -> DeviceMemory:
    return DeviceMemory(
        allocated=device.figure("memory_allocated"),
        reserved=device.figure("memory_reserved"),
        peak_allocated=device.figure("max_memory_allocated") if with_peak else None,
    )


class DeviceWatch:
    """Sends the parent a sample of each device, from `start` until `stop`."""

    def __init__(self, names: Iterable[str], channel: Channel) -> None:
        self.devices = [Accelerator(name) for name in sorted(names)]
        self._channel = channel
        self._stopped = threading.Event()

    def start(self) -> None:
        for device in self.devices:
            device.start()
        uuids = {device.name: uuid for device in self.devices if (uuid := device.uuid())}
        self._channel.send(DevicesStarted(tuple(uuids.values()), names=tuple(uuids)))
        threading.Thread(target=self._sample, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _sample(self) -> None:
        while not self._stopped.wait(_SAMPLE_SECONDS):
            self._channel.send_sample(lambda: DeviceSample(self.memory(with_peak=False)))

    def synchronize(self) -> None:
        for device in self.devices:
            device.synchronize()

    def memory(self, *, with_peak: bool) -> dict[str, DeviceMemory]:
        return {device.name: _memory(device, with_peak=with_peak) for device in self.devices}

    def pinned(self) -> int | None:
        """Pinned memory belongs to the process, so any one device can give it."""
        return self.devices[0].pinned() if self.devices else 0
