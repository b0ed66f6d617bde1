"""Reads the allocators of the devices that a script has used. It starts no device, and resets no figure."""

from __future__ import annotations

import contextlib
import sys
import threading
import time

import torch

from ckptscope.model.devices import canonical
from ckptscope.torch_io.accelerators import Accelerator
from ckptscope.worker.channel import Channel
from ckptscope.worker.messages import DeviceMemory, DeviceSample, DevicesStarted

_SAMPLE_SECONDS = 0.02


def _memory(device: Accelerator) -> DeviceMemory:
    if device.device.type == "cuda":
        # One call, which is ten times quicker than the three below.
        with contextlib.suppress(KeyError, RuntimeError):
            stats = torch.cuda.memory_stats_as_nested_dict(device.index)
            allocated = stats["allocated_bytes"]["all"]
            return DeviceMemory(allocated["current"], stats["reserved_bytes"]["all"]["current"], allocated["peak"])
    return DeviceMemory(
        allocated=device.figure("memory_allocated"),
        reserved=device.figure("memory_reserved"),
        peak_allocated=device.figure("max_memory_allocated"),
    )


class DeviceGauge:
    """`names` has each device on which a tensor has been seen. The parent gets samples of them until `stop`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.names: dict[torch.device, str] = {}
        self._watched: tuple[Accelerator, ...] = ()
        self._is_stopped = False

    def name_of(self, device: torch.device) -> str:
        """Watches the device from now on, if it is an accelerator."""
        if device not in self.names:
            name = self.names[device] = canonical(str(device))
            if name not in ("cpu", "meta", *(each.name for each in self._watched)):
                self._watch(name)
        return self.names[device]

    def _watch(self, name: str) -> None:
        self._watched = (*self._watched, Accelerator(name))
        self._channel.send(DevicesStarted(tuple(uuid for each in self._watched if (uuid := each.uuid()))))
        if len(self._watched) == 1:
            threading.Thread(target=self._sample, name="ckptscope", daemon=True).start()

    def read(self) -> dict[str, DeviceMemory]:
        return {device.name: _memory(device) for device in self._watched}

    def _sample(self) -> None:
        sys.settrace(None)
        while not self._is_stopped:
            self._channel.send_sample(lambda: DeviceSample(self.read()))
            time.sleep(_SAMPLE_SECONDS)

    def stop(self) -> None:
        self._is_stopped = True
