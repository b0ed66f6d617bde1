"""Tells a model's parameters from its buffers, and from the scales of its quantized weights."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptscope.model.contents.index import Index, NamedTensor, tensors_of
from ckptscope.model.dtypes import ITEM_BYTES, UnknownDtype, is_floating
from ckptscope.model.tensors import Tensor

if TYPE_CHECKING:
    from ckptscope.model.quantized.weight import Weight

_TRAINABLE = {dtype for dtype, size in ITEM_BYTES.items() if size > 1 and (is_floating(dtype) or "complex" in dtype)}
_NEVER_WEIGHTS = {"int64", "bool"}
# A state dict does not mark its buffers, but these are torch's own and those of common models.
_BUFFERS = (
    *("running_mean", "running_var", "num_batches_tracked", "inv_freq", "cos_cached", "sin_cached", "position_ids"),
    *("masked_bias", "attn_mask", "causal_mask", "weight_mask", "bias_mask", "weight_u", "._u", "._v", "_extra_state"),
)
_CODES = r"weight(_packed)?$|blocks$|qdata$|^(W_q|codes)$"


class Uncountable(Exception):
    """The number of parameters cannot be told. The message says why."""


def _buffer_names(tensors: list[NamedTensor]) -> set[str]:
    # Most names are passed over at once, since there may be a million.
    others = [named for named in tensors if not named.name.endswith(".weight")]
    names = {name for name, tensor in others if tensor.is_buffer or name.endswith(_BUFFERS)}
    # Spectral norm's `weight_v` is a buffer, and weight norm's is a parameter.
    names |= {name.removesuffix("u") + "v" for name in names if name.endswith("weight_u")}
    # GPT-2 and its descendants call their causal mask `bias`.
    masks = (named for named in others if named.name.endswith(("attn.bias", "attention.bias")))
    return names | {name for name, tensor in masks if len(tensor.shape) == 4 and tensor.shape[:2] == (1, 1)}


def count_parameters(tensors: list[NamedTensor], quantized: Sequence[Weight] = ()) -> dict[Tensor, int]:
    """How many parameters each tensor of a state dict holds, for those that hold any.

    Those of a weight in `quantized` are counted with its codes.
    """
    if buffers := _buffer_names(tensors):
        tensors = [named for named in tensors if named.name not in buffers]
    if {tensor.dtype for tensor in tensors_of(tensors)} <= _TRAINABLE | _NEVER_WEIGHTS:
        return {tensor: tensor.geometry.numel for tensor in tensors_of(tensors) if tensor.dtype in _TRAINABLE}
    known = {tensor: 0 for weight in quantized for tensor in weight.stored.values()}
    known |= {weight.codes: weight.tensor.numel for weight in quantized}
    return _count_quantized([named for named in tensors if named.dtype not in _NEVER_WEIGHTS], known)


def _count_quantized(tensors: list[NamedTensor], known: dict[Tensor, int]) -> dict[Tensor, int]:
    from ckptscope.model.contents.quantization import quantization_data  # Its patterns are slow to compile.

    scales_and_codes = quantization_data(Index(dict(tensors), {}, {}))
    counts = {}
    for name, tensor in tensors:
        leaf = name.rpartition(".")[2]
        if isinstance(tensor.dtype, UnknownDtype):
            raise Uncountable(f"ckptscope does not know how many values an element of {tensor.dtype} holds")
        if tensor in known:
            if known[tensor]:
                counts[tensor] = known[tensor]
        elif tensor.kind in ("quantized", "encoded"):
            counts[tensor] = tensor.numel
        elif tensor.dtype in _TRAINABLE:
            is_bias = leaf == "bias" or leaf.endswith("_bias") or leaf.isdigit()
            if is_bias or tensor not in scales_and_codes:
                counts[tensor] = tensor.numel
        elif is_floating(tensor.dtype):
            if "scale" not in leaf:
                counts[tensor] = tensor.numel
        elif re.search(_CODES, leaf):
            if tensor.dtype != "int8" or not name.endswith((".weight", "_weight")):
                raise Uncountable("its weights are quantized, and may be packed several to an element")
            counts[tensor] = tensor.numel
    return counts
