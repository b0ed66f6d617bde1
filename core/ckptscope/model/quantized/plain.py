"""A checkpoint seen as its plain model: each quantized weight is one tensor, under the name that it had before."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable

from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.entries import REGISTRIES, is_module
from ckptscope.model.contents.index import dotted
from ckptscope.model.quantized.affine import WIDE_FLOATS
from ckptscope.model.quantized.configs import Configs, parsed
from ckptscope.model.quantized.weight import Weight
from ckptscope.model.records import Instance, Ordered, Size
from ckptscope.model.tensors import Tensor

_METADATA = "__metadata__"
_OF_TORCHAO, _OF_COMFY = "tensor_names", "_quantization_metadata"


def usual_dtype(checkpoint: Checkpoint) -> str:
    """That of most of the parameters which are not quantized; float32 if there are none."""
    packed = {tensor for weight in checkpoint.quantized for tensor in weight.stored.values()}
    counts = collections.Counter[str]()
    for tensor, count in checkpoint.census.counts.items():
        if tensor.dtype in WIDE_FLOATS and tensor not in packed:
            counts[tensor.dtype] += count
    return counts.most_common(1)[0][0] if counts else "float32"


def as_in_model(checkpoint: Checkpoint, weights: Iterable[Weight], dtype: str = "") -> list[Weight]:
    """Gives each weight whose scheme records no dtype that of its model, or else `dtype`."""
    configs, usual = Configs(checkpoint), dtype or usual_dtype(checkpoint)
    retyped: dict[Tensor, Tensor] = {}
    found = []
    for weight in weights:
        if not weight.has_own_dtype:
            stated = "" if dtype else configs.beside(weight.codes).dtype
            tensor = weight.as_dtype(stated if stated in WIDE_FLOATS else usual)
            weight = weight._replace(tensor=retyped.setdefault(weight.tensor, tensor))
        found.append(weight)
    return found


class PlainView:
    """`checkpoint` has `weights` decoded, and lacks the tensors whose dotted names are in `without`.

    If it `reaches_a_model`, that is good only for taking its state dict. Other pickled objects stay as they are.
    """

    def __init__(self, source: Checkpoint, weights: list[Weight], without: Collection[str] = ()) -> None:
        self._index, self._without = source.index, without
        self._whole = {weight.codes: weight.tensor for weight in weights if weight.is_one_entry}
        self._of_codes = {(id(w.table), next(iter(w.stored))): w for w in weights if not w.is_one_entry}
        self._absorbed = {(id(w.table), key) for w in self._of_codes.values() for key in w.stored}
        self._made: dict[int, object] = {}
        self.reaches_a_model = False
        self.checkpoint = source.with_root(self._plain(source.root))
        header = source.metadata.get(_METADATA)
        if isinstance(header, dict) and weights and len(weights) == len(source.quantized):
            self.checkpoint.metadata = {**source.metadata, _METADATA: _without_schemes(header)}

    def _plain(self, value: object) -> object:
        if isinstance(value, Tensor):
            return self._whole.get(value, value)
        if isinstance(value, Size) or not (isinstance(value, (dict, list, tuple)) or is_module(value)):
            return value
        if id(value) not in self._made:
            self._made[id(value)] = value  # For whatever leads back to it.
            self._made[id(value)] = self._rebuilt(value)
        return self._made[id(value)]

    def _rebuilt(self, value: dict[object, object] | list[object] | tuple[object, ...] | Instance) -> object:
        if isinstance(value, dict):
            return self._dictionary(value)
        if isinstance(value, Instance):
            return self._module(value)
        items = [self._plain(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return items if isinstance(value, list) else tuple(items)

    def _dictionary(self, table: dict[object, object]) -> object:
        name, copy = self._index.name_of(table) or "", type(table)()
        for key, item in table.items():
            if not isinstance(key, str):
                copy[key] = self._plain(item)
            elif weight := self._of_codes.get((id(table), key)):
                copy[weight.key] = weight.tensor
            elif (id(table), key) not in self._absorbed and dotted(name, key) not in self._without:
                copy[key] = self._plain(item)
        if len(copy) == len(table) and all(copy.get(key) is item for key, item in table.items()):
            return table
        if isinstance(table, Ordered) and isinstance(copy, Ordered):
            copy.state = table.state
        return copy

    def _module(self, module: Instance) -> Instance:
        attributes = module.attributes
        registries = {name: self._plain(attributes[name]) for name in REGISTRIES}
        if all(registries[name] is attributes[name] for name in REGISTRIES):
            return module
        self.reaches_a_model = True
        likeness = Instance(module.callee, module.args, [], module.kwargs)
        likeness.state = {**attributes, **registries}
        return likeness


def _without_schemes(header: dict[object, object]) -> dict[object, object]:
    """torchao and ComfyUI describe their weights in the metadata, and would take plain ones for quantized by it."""
    if _OF_TORCHAO in header:
        header = {key: text for key, text in header.items() if key != _OF_TORCHAO and "_type" not in parsed(text)}
    return {key: text for key, text in header.items() if key != _OF_COMFY}
