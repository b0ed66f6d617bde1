"""Counts the bytes that cross between the host and a device."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ckptscope.model.devices import canonical
from ckptscope.worker.messages import DeviceMemory


class CopyCounter(TorchDispatchMode):
    """Sees each copy that torch makes inside its `with` block."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.to_device = self.to_host = 0
        self._sent_to = Counter[torch.device]()
        self._fetched_from = Counter[torch.device]()
        self._lock = threading.Lock()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first operation would import torch._dynamo, which takes seconds."""
        return False

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """For a second thread: the mode's own `with` also sets flags that all threads share."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def entered_in(self, devices: Mapping[str, DeviceMemory]) -> dict[str, DeviceMemory]:
        """These figures, each with the copies to and from its own device."""
        sent = {canonical(str(device)): size for device, size in self._sent_to.items()}
        fetched = {canonical(str(device)): size for device, size in self._fetched_from.items()}
        return {
            name: replace(memory, to_device=sent.get(name, 0), to_host=fetched.get(name, 0))
            for name, memory in devices.items()
        }

    def _count(self, source: object, result: object) -> None:
        if not isinstance(source, torch.Tensor) or not isinstance(result, torch.Tensor):
            return
        if source.is_meta or result.is_meta:
            return
        # torch casts on the host, so what crosses has the dtype of the device's side.
        if source.is_cpu and not result.is_cpu:
            size = source.numel() * result.element_size()
            self.to_device += size
            self._sent_to[result.device] += size
        elif result.is_cpu and not source.is_cpu:
            size = source.numel() * source.element_size()
            self.to_host += size
            self._fetched_from[source.device] += size

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.copy_.default:
            with self._lock:
                self._count(args[1], result)
        elif func is torch.ops.aten._to_copy.default:
            with self._lock:
                self._count(args[0], result)
        return result
