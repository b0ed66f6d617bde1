"""What a model's own tensors ask of memory, whatever dtypes and sizes a file has for them."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ckptscope.model.contents.key_fit import Wanted
from ckptscope.worker.messages import ModelMemory, ModelTensor
from ckptscope.worker.observation import held_tensors, model_tensors, tied_names


def _nbytes(tensor: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()


def _as_moved(module: torch.nn.Module, seen: set[int]) -> Iterator[torch.Tensor]:
    """Children first, then parameters, then buffers. A tied parameter moves once, but a tied buffer each time."""
    for child in module.children():
        if id(child) not in seen:
            seen.add(id(child))
            yield from _as_moved(child, seen)
    for parameter in module.parameters(recurse=False):
        if id(parameter) not in seen:
            seen.add(id(parameter))
            yield parameter
    yield from (buffer for _, buffer in module.named_buffers(recurse=False, remove_duplicate=False))


def _registered(model: torch.nn.Module) -> Iterator[ModelTensor]:
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in model_tensors(model).items():
        names.setdefault(tensor, []).append(name)
    for tensor, own in names.items():
        size = _nbytes(tensor)
        yield ModelTensor(tuple(own), size, floats=size // tensor.element_size() if tensor.is_floating_point() else 0)


def _unsplittable(modules: dict[str, torch.nn.Module]) -> tuple[str, ...]:
    """transformers and diffusers list the classes whose forward pass needs one device."""
    classes = {name for module in modules.values() for name in getattr(module, "_no_split_modules", None) or ()}
    return tuple(path for path, module in modules.items() if type(module).__name__ in classes)


def memory_of(model: torch.nn.Module, wanted: Wanted) -> ModelMemory:
    modules = dict(model.named_modules(remove_duplicate=False))
    held = {id(tensor): tensor for module in model.modules() for _, tensor in held_tensors(module)}

    def is_one_slot(names: tuple[str, ...]) -> bool:
        """As when one module is used twice, which assigning cannot split."""
        return len({(id(modules[path]), leaf) for path, _, leaf in (name.rpartition(".") for name in names)}) == 1

    return ModelMemory(
        built=tuple(map(_nbytes, held.values())),
        moved=tuple(map(_nbytes, _as_moved(model, set()))),
        ties=tuple(names for names in tied_names(model) if not is_one_slot(names)),
        never_saved=wanted.unsaved,
        tensors=tuple(_registered(model)),
        whole=_unsplittable(modules),
    )
