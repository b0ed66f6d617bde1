"""Looks at a model and its state dict: where they are, and whether they are whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import torch

from ckptscope.model.device_maps import key_over
from ckptscope.model.devices import canonical


def model_tensors(model: object) -> dict[str, torch.Tensor]:
    """Parameters and buffers, saved or not, under each of their names."""
    if not isinstance(model, torch.nn.Module):
        return {}
    return {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers(remove_duplicate=False))}


def _held(name: str, value: object, depth: int = 2) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, torch.nn.Module):
        yield from ((f"{name}.{inner}", parameter) for inner, parameter in value.named_parameters())
    elif isinstance(value, (list, tuple, dict)) and depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _held(f"{name}[{key!r}]", item, depth - 1)


def held_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Every tensor among a module's own attributes, registered or not."""
    return [pair for name, value in vars(module).items() if name != "_modules" for pair in _held(name, value)]


def left_on_meta(model: torch.nn.Module) -> tuple[str, ...]:
    """The tensors, registered or not, that have no data."""
    loose = {
        f"{path}.{name}".lstrip("."): t for path, module in model.named_modules() for name, t in held_tensors(module)
    }
    names = {id(tensor): name for name, tensor in (*loose.items(), *model_tensors(model).items()) if tensor.is_meta}
    return tuple(names.values())


def never_loaded(model: torch.nn.Module, names: set[str]) -> tuple[str, ...]:
    """The parameters for which the file has no entry, under any of their names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    loaded = {id(parameter) for name, parameter in parameters.items() if name in names}
    return tuple(name for name, parameter in parameters.items() if id(parameter) not in loaded)


def where(tensors: object) -> str | None:
    """The device that holds a dictionary's tensors, `mixed`, or None if it has none."""
    values = tensors.values() if isinstance(tensors, dict) else ()
    found = {canonical(str(device)) for device in {v.device for v in values if isinstance(v, torch.Tensor)}}
    found = found - {"meta"} or found
    return "mixed" if len(found) > 1 else next(iter(found), None)


def misplaced(model: torch.nn.Module, device_map: Mapping[str, str]) -> tuple[str, ...]:
    """The tensors with data that are not where the map puts them."""
    return tuple(
        name
        for name, tensor in model_tensors(model).items()
        if (key := key_over(name, device_map)) is not None
        and canonical(str(tensor.device)) not in ("meta", device_map[key])
    )


def tied_names(model: object) -> tuple[tuple[str, ...], ...]:
    """The names of each parameter that has several."""
    groups: dict[int, list[str]] = {}
    for name, tensor in model_tensors(model).items():
        if isinstance(tensor, torch.nn.Parameter):
            groups.setdefault(id(tensor), []).append(name)
    return tuple(tuple(names) for names in groups.values() if len(names) > 1)


def split_ties(model: object, ties: Iterable[tuple[str, ...]]) -> tuple[tuple[str, ...], ...]:
    """Those of `ties` whose names no longer lead to one tensor."""
    tensors = model_tensors(model)
    return tuple(names for names in ties if len({id(tensors.get(name)) for name in names}) > 1)
