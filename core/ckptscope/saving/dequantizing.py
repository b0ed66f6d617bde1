"""`export --dequantize`: every quantized weight of the copy is decoded, or there is no copy."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckptscope.base.text import counted, listed
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import dotted
from ckptscope.model.contents.quantization import quantization_data
from ckptscope.model.dtypes import CODE_DTYPES
from ckptscope.model.layouts import CannotDecode
from ckptscope.model.quantized.configs import Configs
from ckptscope.model.quantized.plain import PlainView, as_in_model
from ckptscope.model.quantized.weight import Weight
from ckptscope.model.repairs import Repairs
from ckptscope.model.tensors import Tensor
from ckptscope.saving.ledger import Ledger, Reason
from ckptscope.saving.row_edits import EditedRows

_ABSORBED = Reason("Left out, being a part of a weight that was decoded", is_asked=True)
_UNUSED = Reason("Left out, being of use only to a quantized model's kernels", is_asked=True)
_KEEPS_NAMES = "The keys and the order of rows stay llama.cpp's, which a torch model may not share"
_OF_INPUTS = re.compile(r"(input|output|activation)_(global_)?(scale|zero_point)(_ub)?|scale_input|weight_format")
_OF_THE_CACHE = re.compile(r"([qkv]|kv|prob)_(scale|zero_point)")
_NAMED_AS_CODES = re.compile(r"weight(_packed)?$|blocks$|qdata$|(^|\.)(W_q|codes|_data|trellis)$")
# The weights were rescaled to suit these, so a model that ignored them would be wrong.
_RESCALES_INPUTS = re.compile(r"(^|\.)(act\w*\.scales|_?pre_quant_scale|smooth_(scale|factor))$")


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _for_kernels(checkpoint: Checkpoint, weights: list[Weight]) -> Iterator[str]:
    """The scales of activations and of the KV cache. Plain models use such names too, so their place must fit."""
    layers = {_layer(weight.name) for weight in weights}
    blocks = layers | set(map(_layer, layers))
    of_experts = {f"{weight.name}_activation_scale" for weight in weights}
    configs = Configs(checkpoint)
    for name, tensor in checkpoint.tensors if weights else ():
        layer, _, leaf = name.rpartition(".")
        if name in of_experts or leaf == "scaled_fp8" or (layer in layers and _OF_INPUTS.fullmatch(leaf)):
            yield name
        elif layer in blocks and _OF_THE_CACHE.fullmatch(leaf):
            has_cache_scheme = configs.beside(tensor).quantization.get("kv_cache_scheme")
            if tensor.numel == 1 or has_cache_scheme:
                yield name


class _Dequantizing:
    """`source` is what to copy instead of the file's own values."""

    def __init__(self, edited: EditedRows, repairs: Repairs) -> None:
        stored = edited.checkpoint
        self._configs, self._stored_in_blocks = Configs(stored), stored.needs_decoding
        # With a cast to come, nothing is rounded on the way.
        self._weights = as_in_model(stored, stored.quantized, "float32" if repairs.dtype else "")
        self._understood = {self._configs.beside(weight.codes) for weight in self._weights}
        self._unused = set(_for_kernels(stored, self._weights))
        view = PlainView(stored, self._weights, self._unused)
        reach_a_model = edited.reach_a_model or view.reaches_a_model
        self.source = edited._replace(checkpoint=view.checkpoint, reach_a_model=reach_a_model, settle=self._settle)

    def _is_left_over(self, name: str, tensor: Tensor, known: set[Tensor]) -> bool:
        """Whether a tensor of the model is quantized, or serves one that is, in a way that was not recognised."""
        if tensor.encoding or self.source.checkpoint.census.purpose(name, tensor) in ("optimizer", "RNG"):
            return False
        if tensor.kind == "quantized" or tensor in known or (self._weights and _RESCALES_INPUTS.search(name)):
            return True
        if tensor.dtype not in (*CODE_DTYPES, "uint16", "uint32"):
            return False
        config = self._configs.beside(tensor)
        if _NAMED_AS_CODES.search(name):
            # Some models are merely cast to float8, and have no scales to lose.
            return not tensor.dtype.startswith("float8") or bool(config.quantization)
        # A scheme that is unknown here may give its codes any name.
        return len(tensor.shape) > 1 and config not in self._understood and bool(config.quantization)

    def _require_decoded(self, kept: set[Tensor]) -> None:
        if refused := [weight for weight in self._weights if weight.scheme.obstacle and weight.tensor in kept]:
            first = refused[0]
            others = f" So it is with {counted(len(refused) - 1, 'more weight')}." if len(refused) > 1 else ""
            raise CannotDecode(
                f"{first.name} ({first.scheme.name}) cannot be decoded, since {first.scheme.obstacle}.{others} "
                "Nothing was saved."
            )
        plain = self.source.checkpoint
        known = quantization_data(plain.index) | {w.codes for w in self._weights if w.codes.kind == "wrapper"}
        left = [name for name, tensor in plain.tensors if tensor in kept and self._is_left_over(name, tensor, known)]
        if left:
            raise CannotDecode(
                f"The copy would be only partly decoded, so nothing was saved: {listed(left)} "
                f"{'belongs' if len(left) == 1 else 'belong'} to a quantization that is incomplete, or that ckptscope "
                "cannot decode. Open all of the model's shards, or dequantize it with the library that wrote it."
            )

    def _settle(self, kept: set[Tensor], ledger: Ledger) -> None:
        """Raises unless all that the copy keeps is plain, and enters in the ledger what became of the rest."""
        self._require_decoded(kept)
        decoded = [weight for weight in self._weights if weight.tensor in kept]
        for weight in decoded:
            ledger.changes.add(f"Decoded from {weight.scheme.name}", weight.name)
            for key in list(weight.stored)[1:]:
                ledger.leave_out(_ABSORBED, dotted(weight.owner, key))
        for name in sorted(self._unused):
            ledger.leave_out(_UNUSED, name)
        if decoded and self._stored_in_blocks:
            ledger.notes.add(_KEEPS_NAMES)
        if not decoded:
            ledger.notes.add("No quantized weight was recognised in the copy, so none was decoded")


def dequantized(source: EditedRows, repairs: Repairs) -> EditedRows:
    """The source as its plain model. What cannot be decoded is refused later, unless the copy leaves it out."""
    return _Dequantizing(source, repairs).source
