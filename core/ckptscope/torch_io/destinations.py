"""Where each storage of a load goes: the meanings of `device`, `map_location` and `device_map`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from ckptscope.base.errors import DeviceMissing, UsageError
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.device_maps import BadDeviceMap, in_checkpoint, parse_device_map, storage_devices
from ckptscope.model.devices import canonical, is_accelerator, kind_of
from ckptscope.model.placement import Placement
from ckptscope.model.tensors import Storage
from ckptscope.torch_io.accelerators import available, built_kind

Device = str | torch.device
Mover = Callable[[torch.UntypedStorage, str], torch.UntypedStorage | None]
DeviceMap = Mapping[str, Device] | Mapping[torch.device, Device] | Mapping[Device, Device]
MapLocation = Device | DeviceMap | Mover
# A device for each part of a model, or one for all. A number is that GPU.
ModelMap = Mapping[str, Device | int] | Device | int


def device_name(device: Device) -> str:
    """The canonical name of a device that the caller gave. One without an index is the current one."""
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"{device!r} is not a device here; give one, such as 'cpu' or 'cuda:0'.") from None
    if found.index is None and is_accelerator(found.type) and torch.accelerator.is_available():
        found = torch.device(found.type, torch.accelerator.current_device_index())
    return canonical(str(found))


def _device_in_map(given: int | str) -> str:
    if isinstance(given, int):
        given = f"{built_kind() or 'cuda'}:{given}"
    if (name := device_name(given)) == "meta":
        raise BadDeviceMap("meta holds no data, so a device map cannot name it; use 'cpu', or map_location='meta'.")
    return name


def device_map_of(given: ModelMap) -> dict[str, str]:
    """A `device_map` in any of accelerate's forms, with canonical names."""
    return parse_device_map(given, _device_in_map)


def require_device(name: str, keyword: str = "map_location") -> None:
    if is_accelerator(name) and name not in available():
        others = ", ".join(["cpu", *available()])
        message = f"This machine has no {name}; choose one of {others} with {keyword}=."
        if kind_of(name) == "cuda" and not torch.backends.cuda.is_built():
            message += f" torch {torch.__version__} is built without CUDA, so an NVIDIA GPU would need a CUDA build."
        elif kind_of(name) == "cuda" and not available():
            message += " If it has an NVIDIA GPU, `ckptscope doctor` says why torch cannot use it."
        raise DeviceMissing(message)


def saved_tag(storage: Storage) -> str:
    """Formats that record no devices count as saved on the CPU."""
    return storage.device or "cpu"


@dataclass(frozen=True)
class Destination:
    """With neither `device` nor `map_location`, every storage goes where it was saved."""

    # One real device, for all but what has to stay on the CPU.
    device: str | None = None
    # Followed to the letter, as torch does.
    map_location: MapLocation | None = None
    # By the tensors' names. What is no part of the weights, and is not named, goes to the CPU.
    device_map: Mapping[str, str] | None = None

    @classmethod
    def of(cls, device: MapLocation | None, map_location: MapLocation | None) -> Destination:
        """From `load`'s arguments. What is not a real device can only be meant as a `map_location`."""
        if device is not None and map_location is not None:
            raise UsageError("device (the second argument) and map_location both say where to load; give only one.")
        given = map_location if device is None else device
        if given is None or callable(given):
            return cls(map_location=given)
        if isinstance(given, Mapping):
            return cls(map_location=dict(given))
        name = device_name(given)
        if device is None or name == "meta":
            return cls(map_location=name)
        return cls(device=name)

    @property
    def mover(self) -> Mover | None:
        """The caller's function, which is handed each storage on the CPU."""
        return self.map_location if callable(self.map_location) else None

    def places(
        self, checkpoint: Checkpoint, storages: list[Storage], selected: list[NamedTensor] | None = None
    ) -> dict[Storage, str]:
        """The device to read each storage to. Raises if this machine lacks one of them.

        `selected` names the tensors as the caller will see them, if that is not as the file does.
        """
        if self.device_map:
            if selected is None:
                by_storage = in_checkpoint(checkpoint, self.device_map)
            else:
                by_storage = storage_devices(selected, self.device_map)
            placement = Placement(checkpoint, "cpu", by_storage=by_storage)
            places = {storage: canonical(placement.tag(storage)) for storage in storages}
        elif self.map_location is None:
            placement = Placement(checkpoint, self.device)
            places = {storage: canonical(placement.tag(storage)) for storage in storages}
        else:
            mapped = functools.cache(self._mapped)
            places = {storage: mapped(saved_tag(storage)) for storage in storages}
        for place in sorted(set(places.values())):
            require_device(place, "device_map" if self.device_map else "map_location")
        return places

    def _mapped(self, tag: str) -> str:
        if isinstance(self.map_location, str):
            return self.map_location
        if not isinstance(self.map_location, Mapping):
            return "cpu"
        targets = {str(old): new for old, new in self.map_location.items()}
        return device_name(targets[tag]) if tag in targets else canonical(tag)


def moved(mover: Mover, data: torch.UntypedStorage, tag: str) -> torch.UntypedStorage:
    """What a `map_location` function makes of a storage. Its None means the device that was saved."""
    result: object = mover(data, tag)
    if result is None:
        require_device(place := canonical(tag))
        return data if place == "cpu" else data.to(device=torch.device(place))
    if not isinstance(result, torch.UntypedStorage):
        raise UsageError(
            f"The map_location function returned {type(result).__name__}; "
            "return a storage, as in `lambda storage, tag: storage`, or None."
        )
    return result
