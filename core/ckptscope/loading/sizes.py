"""What a file and its model ask of memory, in the order that torch asks for it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ckptscope.loading.model_tensors import Module, is_parameter
from ckptscope.loading.plan import LoadPlan
from ckptscope.loading.pretrained_load import Arrival
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.contents.weights import ties
from ckptscope.model.device_maps import key_over
from ckptscope.model.devices import canonical
from ckptscope.model.tensors import Storage, Tensor


class Weight(NamedTuple):
    """What `load_state_dict` copies under one name."""

    name: str
    storage: Storage | None
    size: int
    is_contiguous: bool


class Part:
    """What one call of the loader reads: the file, or one shard. `weights` are those that go into the model."""

    def __init__(self, storages: list[Storage], weights: list[Weight]) -> None:
        self.storages, self.weights = storages, weights

    @functools.cached_property
    def by_saved_device(self) -> dict[str, list[Storage]]:
        places = {tag: canonical(tag or "cpu") for tag in {storage.device for storage in self.storages}}
        found: dict[str, list[Storage]] = {}
        for storage in self.storages:
            found.setdefault(places[storage.device], []).append(storage)
        return found


def _storages_as_loaded(checkpoint: Checkpoint) -> list[Storage]:
    """In the order in which the file first names them."""
    used = dict.fromkeys(storage for _, tensor in checkpoint.tensors for storage in tensor.storages)
    listed = [storage for storage in checkpoint.storages if storage in used]
    return list(dict.fromkeys([*listed, *used]))


def _as_moved(weights: list[NamedTensor]) -> list[Tensor]:
    """`Module.to` takes a module's children first, then its parameters, and then its buffers."""
    # Visiting parents first and the last child first gives the wanted order backwards.
    visited, waiting = [], [Module.of(weights)]
    while waiting:
        visited.append(module := waiting.pop())
        waiting += module.children.values()
    return [
        tensor
        for module in reversed(visited)
        for _, tensor in sorted(module.tensors, key=lambda named: not is_parameter(named.tensor))
    ]


class Sizes:
    """Worked out once, for every strategy."""

    def __init__(self, plan: LoadPlan) -> None:
        checkpoint = plan.checkpoint
        weights = [
            Weight(name, tensor.storage, tensor.nbytes, tensor.geometry.contiguous) for name, tensor in plan.weights
        ]
        self._named, self._layout, self._dtype = plan.weights, plan.layout, plan.setting.dtype
        self._device_map = plan.setting.device_map or {"": plan.setting.device}
        self._own = own = plan.built.memory if plan.built else None
        identities = (tensor.identity for _, tensor in plan.weights)
        self.distinct = list(dict(zip(identities, weights, strict=True)).values())
        # The user's model has its own dtypes, and tensors that are never saved. A stand-in is as the file is.
        self.built = list(own.built) if own else [weight.size for weight in self.distinct]
        self.never_saved = own.never_saved if own else ()
        self.picked = {weight.storage for weight in weights}
        self.parts = [Part(_storages_as_loaded(checkpoint), weights)]
        if plan.setting.shards:
            self.parts = [Part(_storages_as_loaded(shard), []) for shard in checkpoint.members.values()]
            part_with = {storage: part for part in self.parts for storage in part.storages}
            for weight in weights:
                if weight.storage in part_with:
                    part_with[weight.storage].weights.append(weight)
        self.ties = own.ties if own else tuple(map(tuple, ties(plan.weights)))
        self.pretrained = plan.pretrained
        self.staging_copies = checkpoint.container.device_copies

    @functools.cached_property
    def cast(self) -> list[int]:
        """The model's tensors, in the dtype that was asked for."""
        return [tensor.bytes_as(self._dtype) for tensor in self._layout.tensors]

    def _device_of(self, name: str) -> str:
        key = key_over(name, self._device_map)
        return "cpu" if key is None else self._device_map[key]

    @functools.cached_property
    def placed(self) -> dict[str, list[int]]:
        """The same, by the device that each is meant for."""
        found: dict[str, list[int]] = {}
        for tensor, size in zip(self._layout.tensors, self.cast, strict=True):
            found.setdefault(self._device_of(tensor.names[0]), []).append(size)
        return found

    @functools.cached_property
    def arrivals(self) -> dict[str, list[Arrival]]:
        """What from_pretrained puts on each device."""
        found: dict[str, list[Arrival]] = {}
        for arrival in self.pretrained.arrivals:
            found.setdefault(self._device_of(arrival.name), []).append(arrival)
        return found

    @functools.cached_property
    def _size_by_name(self) -> dict[str, int]:
        pairs = zip(self._layout.tensors, self.cast, strict=True)
        return {name: size for tensor, size in pairs for name in tensor.names}

    def in_model(self, weight: Weight) -> tuple[str, int]:
        """The device that a weight is meant for, and its size in the model's dtype."""
        if not self._own and not self._dtype and "" in self._device_map:
            return self._device_map[""], weight.size
        name = self._layout.model_name(weight.name)
        return self._device_of(name), self._size_by_name.get(name, weight.size)

    @functools.cached_property
    def moved(self) -> list[int]:
        if self._dtype:
            return self.cast
        return list(self._own.moved) if self._own else self.moved_as_saved

    @functools.cached_property
    def moved_as_saved(self) -> list[int]:
        """A tied parameter moves once, but a tied buffer under each of its names."""
        tensors = enumerate(_as_moved(self._named))
        return list({t.identity if is_parameter(t) else at: t.nbytes for at, t in tensors}.values())
