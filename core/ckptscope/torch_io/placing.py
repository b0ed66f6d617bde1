"""Gives a model's tensors memory on the devices of a `device_map`, and builds a model that has none yet."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Collection, Iterator, Mapping

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from ckptscope.base.text import listed
from ckptscope.model.device_maps import devices_by_name, one_device, refuse_uncovered
from ckptscope.model.devices import canonical
from ckptscope.torch_io.destinations import require_device


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Each parameter that a module registers meanwhile is swapped for one on meta. Ties survive."""
    swapped = WeakIdKeyDictionary()

    def swap(_module: torch.nn.Module, _name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
        if type(parameter) is not torch.nn.Parameter or parameter.is_meta:
            return None
        if parameter not in swapped:
            swapped[parameter] = _like(parameter, torch.empty_like(parameter, device="meta"))
        on_meta: torch.nn.Parameter = swapped[parameter]
        return on_meta

    with register_module_parameter_registration_hook(swap):  # type: ignore[arg-type]
        yield


def _like(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """A parameter or a buffer, as `old` is, that holds `data`."""
    new = torch.nn.Parameter(data, old.requires_grad) if isinstance(old, torch.nn.Parameter) else data
    vars(new).update(vars(old))
    return new


def _names_by_tensor(model: torch.nn.Module) -> dict[torch.Tensor, list[str]]:
    """Parameters and then buffers. Predictions count on memory being asked for in this order."""
    found: dict[torch.Tensor, list[str]] = {}
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)):
        found.setdefault(tensor, []).append(name)
    return found


def _targets(model: torch.nn.Module, device_map: Mapping[str, str], saved: Collection[int]) -> dict[torch.Tensor, str]:
    """As in accelerate, a buffer that is never saved needs no device, and then stays where it is."""
    groups = _names_by_tensor(model)
    devices = devices_by_name([name for names in groups.values() for name in names], device_map)
    targets = {tensor: one_device(names, devices) for tensor, names in groups.items()}
    refuse_uncovered([groups[tensor][0] for tensor, device in targets.items() if not device and id(tensor) in saved])
    for device in sorted(set(filter(None, targets.values()))):
        require_device(device, keyword="device_map")
    return {tensor: device for tensor, device in targets.items() if device}


def _replace(model: torch.nn.Module, memory: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """As `Module.to` does, keeps a parameter's identity where torch can, since an optimizer may hold it."""
    new = {}
    for old, data in memory.items():
        if isinstance(old, torch.nn.Parameter) and torch._has_compatible_shallow_copy_type(old, data):
            old.data, old.grad = data, None
        else:
            new[id(old)] = _like(old, data)
    for module in model.modules():
        for name, parameter in module._parameters.items():
            module._parameters[name] = new.get(id(parameter), parameter)  # type: ignore[assignment]
        for name, buffer in module._buffers.items():
            module._buffers[name] = new.get(id(buffer), buffer)


def place(
    model: torch.nn.Module, device_map: Mapping[str, str], state: Mapping[str, torch.Tensor], filled: Collection[str]
) -> None:
    """Puts the model on the map's devices. The `filled` names of its `state` get memory, but not their old values.

    If a device runs out of memory, the model is left as it was.
    """
    to_fill = {id(state[name]) for name in filled}
    memory = {}
    for tensor, device in _targets(model, device_map, saved={id(tensor) for tensor in state.values()}).items():
        if canonical(str(tensor.device)) == device:
            continue
        if id(tensor) in to_fill:
            memory[tensor] = torch.empty_like(tensor, device=device)
        elif not tensor.is_meta:
            memory[tensor] = tensor.detach().to(device)
    _replace(model, memory)
    if empty := [names[0] for tensor, names in _names_by_tensor(model).items() if tensor.is_meta]:
        warnings.warn(
            f"{listed(empty)} stayed on meta, with no data, since the file has nothing for them. Build the model "
            "under ckptscope.empty_weights(), which keeps its buffers, or on the CPU.",
            stacklevel=5,
        )
