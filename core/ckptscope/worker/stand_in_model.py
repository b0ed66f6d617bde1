"""A real `nn.Module` with a checkpoint's own names, shapes and ties."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from ckptscope.model.contents.index import NamedTensor
from ckptscope.torch_io.copying import torch_dtype


def _submodule(module: torch.nn.Module, path: list[str]) -> torch.nn.Module:
    """Finds or makes it through the registries, since a key may be called `training` or `forward`."""
    for part in path:
        child = module._modules.get(part)
        if child is None:
            child = module._modules[part] = torch.nn.Module()
        module = child
    return module


def _device_for_parameters() -> torch.device:
    """Where a real module's would be, if it were built now. The stand-in's go round the hooks that decide that."""
    return torch.nn.ParameterList([torch.nn.Parameter(torch.empty(0))]).get_parameter("0").device


def build_stand_in(tensors: list[NamedTensor]) -> torch.nn.Module:
    """Zeroed, so that its pages are resident, as those of an initialised model are."""
    root, for_parameters = torch.nn.Module(), _device_for_parameters()
    made: dict[Hashable, torch.Tensor] = {}
    for name, tensor in tensors:
        *path, leaf = name.split(".")
        module = _submodule(root, path)
        dtype = torch_dtype(tensor.dtype)
        trainable = dtype.is_floating_point or dtype.is_complex
        if tensor.identity not in made:
            value = torch.empty(tensor.shape, dtype=dtype, device=for_parameters if trainable else None)
            if tensor.numel and not value.is_meta:
                value.view(-1).view(torch.uint8).zero_()
            made[tensor.identity] = torch.nn.Parameter(value, requires_grad=False) if trainable else value
        held = made[tensor.identity]
        if isinstance(held, torch.nn.Parameter):
            module._parameters[leaf] = held
        else:
            module._buffers[leaf] = held
    return root
