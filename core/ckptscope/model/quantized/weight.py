"""One quantized weight, and what a scheme's module is given in order to recognise it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from ckptscope.base.errors import Unreadable
from ckptscope.model.contents.index import dotted
from ckptscope.model.quantized.configs import Config, Configs
from ckptscope.model.quantized.layout import Scheme, Transposed, decoded
from ckptscope.model.tensors import Tensor

UNTESTED = "ckptscope has no tested decoder for it; dequantize it with the library that wrote it"
_SMALL_BYTES = 1 << 16
# Their plain layers are transformers' Conv1D, whose weight is the transpose of the Linear that replaces it.
_WITH_CONV1D = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_fc", "c_proj")


class Weight(NamedTuple):
    """`key` is the one that a plain state dict has, and `tensor` the values that it would hold there.

    `stored` has the entries that it is kept in, its codes first. They lie in `table`, which `owner` names.
    Unless it `has_own_dtype`, nothing records the plain weight's dtype, and the tensor's is float32.
    """

    owner: str
    key: str
    tensor: Tensor
    stored: dict[str, Tensor]
    scheme: Scheme
    has_own_dtype: bool = True
    table: Mapping[object, object] | None = None

    @property
    def name(self) -> str:
        return dotted(self.owner, self.key)

    @property
    def codes(self) -> Tensor:
        return next(iter(self.stored.values()))

    @property
    def is_one_entry(self) -> bool:
        """Whether one value of the file is all of it, as a tensor subclass is."""
        return self.table is None

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.scheme.name, self.scheme.details)))

    @property
    def nbytes(self) -> int:
        """As it is stored."""
        return self.tensor.nbytes if self.is_one_entry else sum(tensor.nbytes for tensor in self.stored.values())

    def short(self, key: str) -> str:
        """One of its keys, without the name of the layer."""
        return key[self.key.rfind(".") + 1 :]

    def as_dtype(self, dtype: str) -> Tensor:
        twin = self.tensor.copy()
        twin.dtype = dtype
        return twin


class Plain(NamedTuple):
    """What a weight stands for, and by role the tensors that it is decoded from. `dtype` is None if unrecorded."""

    dtype: str | None
    shape: tuple[int, ...]
    parts: Mapping[str, Tensor]


class Table:
    """One dictionary of a checkpoint, which may hold quantized weights."""

    def __init__(self, name: str, entries: Mapping[object, object], configs: Configs) -> None:
        self.name, self.entries, self.configs = name, entries, configs

    def tensor(self, key: str) -> Tensor | None:
        found = self.entries.get(key)
        return found if isinstance(found, Tensor) and found.kind in ("dense", "chunked", "encoded") else None

    def beside(self, start: str, endings: Mapping[str, str]) -> dict[str, Tensor]:
        """By role, those of the keys `start + ending` that there are."""
        return {role: found for role, ending in endings.items() if (found := self.tensor(start + ending))}

    def config(self, tensor: Tensor) -> Config:
        return self.configs.beside(tensor)

    def weight(self, key: str, scheme: Scheme, stands_for: Plain, keys: list[str]) -> Weight:
        """Of `keys`, those that the dictionary lacks are ignored."""
        stored = {each: found for each in keys if (found := self.tensor(each))}
        tensor = decoded(scheme, stands_for.dtype or "float32", stands_for.shape, stands_for.parts)
        return Weight(self.name, key, tensor, stored, scheme, stands_for.dtype is not None, self.entries)

    def as_its_layer_has_it(self, weight: Weight) -> Weight:
        """For the schemes that store every layer as a Linear."""
        layer = weight.key.rpartition(".")[0].rpartition(".")[2]
        if layer not in _CONV1D_LAYERS or len(weight.tensor.shape) != 2:
            return weight
        return transposed(weight) if self.config(weight.codes).model_type in _WITH_CONV1D else weight


def transposed(weight: Weight) -> Weight:
    scheme, (*outer, rows, columns) = weight.scheme, weight.tensor.shape
    if scheme.recipe:
        scheme = scheme._replace(recipe=Transposed(scheme.recipe))
    tensor = decoded(scheme, weight.tensor.dtype, (*outer, columns, rows), dict(weight.tensor.parts))
    return weight._replace(tensor=tensor, scheme=scheme)


def in_one_piece(tensor: Tensor) -> Tensor:
    """For a distributed tensor of which one rank saved all, that rank's own."""
    if len(tensor.chunks) == 1 and (load := tensor.chunks[0].load):
        with contextlib.suppress(Unreadable):
            return load()
    return tensor


def small_contents(tensor: Tensor) -> bytes | None:
    """The bytes of a tensor that only describes another; None if they cannot be had."""
    tensor = in_one_piece(tensor)
    storage = tensor.storage
    if storage and tensor.geometry.contiguous and not tensor.missing and tensor.nbytes <= _SMALL_BYTES:
        with contextlib.suppress(Unreadable):
            return storage.open().read(tensor.byte_range[0], tensor.nbytes)
    return None


def narrow_float(scales: Tensor) -> str | None:
    """Libraries keep 16-bit scales in the model's own dtype, while float32 ones say nothing of it."""
    return scales.dtype if scales.dtype in ("float16", "bfloat16") else None


def whole_numbers(value: object) -> tuple[int, ...]:
    """A shape or a block that a file states; empty if it is anything else."""
    if isinstance(value, (list, tuple)) and len(value) <= 8 and all(type(n) is int and 0 < n < 2**40 for n in value):
        return tuple(value)
    return ()
