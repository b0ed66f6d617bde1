"""The one adapter over `torch.accelerator`, with fallbacks for older torch and for MPS."""

from __future__ import annotations

import contextlib
from typing import Any, Protocol

import torch

from ckptscope.base.errors import CkptscopeError
from ckptscope.model.devices import canonical, index_of, kind_of

_MPS_NAMES = {"memory_allocated": "current_allocated_memory", "memory_reserved": "driver_allocated_memory"}


class Mark(Protocol):
    """A point in a device's queue of work, which can be waited for."""

    def synchronize(self) -> None: ...


def built_kind() -> str:
    """The kind of accelerator that this torch is for, such as `cuda`. Empty for none."""
    try:
        return getattr(torch.accelerator.current_accelerator(), "type", "")
    except RuntimeError:  # From torch 2.6, where later ones give None.
        return ""


def available() -> list[str]:
    if not torch.accelerator.is_available():
        return []
    kind = built_kind()
    return [canonical(f"{kind}:{index}") for index in range(torch.accelerator.device_count())]


class Accelerator:
    """A figure that the backend cannot give is None."""

    def __init__(self, name: str) -> None:
        if canonical(name) not in available():
            others = ", ".join(["cpu", *available()])
            raise CkptscopeError(f"This machine has no {name}; choose one of {others}.")
        self.name, self.index = canonical(name), index_of(name)
        self._module = torch.get_device_module(kind_of(name))
        self.device = torch.device(self.name)

    def _ask(self, function: str, module_function: str | None = None) -> Any:
        attempts, arguments = (
            [(torch.accelerator, function), (self._module, module_function or function)],
            [self.index],
        )
        if kind_of(self.name) == "mps":
            attempts, arguments = [(self._module, _MPS_NAMES.get(function, function))], []
        for owner, name in attempts:
            with contextlib.suppress(AttributeError, RuntimeError, NotImplementedError):
                return getattr(owner, name)(*arguments)
        return None

    def start(self) -> None:
        torch.empty(1, device=self.device)
        self.synchronize()
        with self.current(), contextlib.suppress(AttributeError, RuntimeError):
            # Or that tensor's segment would count as the load's.
            self._module.empty_cache()
        self._ask("reset_peak_memory_stats")

    def synchronize(self) -> None:
        if kind_of(self.name) == "mps":
            # In torch 2.6, the general call does not wait for MPS (pytorch#143171).
            self._module.synchronize()
            return
        with self.current():
            torch.accelerator.synchronize(self.device)

    def figure(self, name: str) -> int | None:
        """memory_allocated, memory_reserved or max_memory_allocated."""
        value = self._ask(name)
        return None if value is None else int(value)

    def pinned(self) -> int | None:
        with contextlib.suppress(AttributeError, RuntimeError, KeyError):
            return int(self._module.host_memory_stats()["allocated_bytes.current"])
        return None

    def free_and_total(self) -> tuple[int | None, int | None]:
        """Only a context can ask CUDA what is free, and one costs hundreds of MiB; so that is left to NVML."""
        if kind_of(self.name) == "cuda":
            return None, getattr(self._ask("get_device_properties"), "total_memory", None)
        if pair := self._ask("get_memory_info", "mem_get_info"):
            return int(pair[0]), int(pair[1])
        total = self._ask("recommended_max_memory")
        return total and total - (self.figure("memory_reserved") or 0), total

    def title(self) -> str:
        return str(self._ask("get_device_name") or kind_of(self.name).upper())

    def uuid(self) -> str | None:
        uuid = getattr(self._ask("get_device_properties"), "uuid", None)
        return None if uuid is None else str(uuid)

    def current(self) -> contextlib.AbstractContextManager[object]:
        """A block in which this is the current device.

        Outside one, torch ends a wait or frees an event by choosing cuda:0 again, which starts a context there.
        """
        if kind_of(self.name) == "mps":
            return contextlib.nullcontext()
        scope = getattr(torch.accelerator, "device_index", None) or getattr(self._module, "device", None)
        return scope(self.index) if scope else contextlib.nullcontext()

    def mark(self) -> Mark:
        """Something whose `synchronize` waits for the work queued so far. Use it and drop it inside `current`."""
        try:
            event = torch.Event(self.device)
            event.record(torch.accelerator.current_stream(self.device))
        except (RuntimeError, NotImplementedError):
            return self
        return event

    @property
    def can_pin(self) -> bool:
        """Asked for pinned memory, MPS gives a tensor on the GPU, up to torch 2.13 (pytorch#181374)."""
        return kind_of(self.name) != "mps"

    def staging_buffer(self, size: int) -> torch.Tensor:
        """Host memory to copy to this device from, pinned where it can be."""
        if self.can_pin:
            with contextlib.suppress(RuntimeError, NotImplementedError):
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return torch.empty(size, dtype=torch.uint8, device="cpu")
