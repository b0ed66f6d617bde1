"""GPTQ and AWQ, which use the same names: `qweight`, `qzeros` and `scales`. Their shapes tell them apart."""

from __future__ import annotations

from ckptscope.model.quantized.affine import UNFIT, WIDE_FLOATS, Affine, Codes
from ckptscope.model.quantized.configs import Config
from ckptscope.model.quantized.layout import Scheme, Transposed, blocks_in
from ckptscope.model.quantized.weight import UNTESTED, Plain, Table, Weight, narrow_float
from ckptscope.model.tensors import Tensor

_ENDINGS = {"codes": "qweight", "zeros": "qzeros", "scales": "scales", "groups": "g_idx"}
# Where each of eight columns lies in a word of AWQ's GEMM.
_GEMM_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_NEEDS_CONFIG = "; put the model's config.json beside it"

# A scheme, and the shape of the Linear's weight.
_Reading = tuple[Scheme, tuple[int, int]]


def _group_size(config: Config, inputs: int) -> int:
    """0 if it is not stated."""
    size = config.quantization.get("group_size", config.quantization.get("q_group_size"))
    if type(size) is not int:
        return 0
    return min(size, inputs) if size > 0 else inputs


def _gptq_version(config: Config) -> str:
    if config.method != "gptq":
        return config.method
    settings = config.quantization
    if settings.get("is_marlin_format"):
        return "marlin"
    stated = {str(settings[key]).lower() for key in ("checkpoint_format", "format") if settings.get(key)}
    return " and ".join(sorted(stated)) or "gptq"


def _gptq(parts: dict[str, Tensor], config: Config) -> _Reading | None:
    (words, outputs), (groups, zero_words) = parts["codes"].shape, parts["zeros"].shape
    bits = next((bits for bits in (2, 3, 4, 8) if outputs * bits == zero_words * 32), 0)
    if not bits or words * 32 % bits or parts["scales"].shape != (groups, outputs):
        return None
    inputs, index = words * 32 // bits, parts.get("groups")
    size, version = _group_size(config, inputs), _gptq_version(config)
    fits = size > 0 and blocks_in(inputs, size) == groups
    scheme = Scheme("GPTQ", f"{bits} bits, groups of {size}" if fits else f"{bits} bits")
    if not version:
        scheme = scheme.refused(f"its two versions store zero points one apart, and nothing says which{_NEEDS_CONFIG}")
    elif version not in ("gptq", "gptq_v2"):
        scheme = scheme.refused(f"its config names the format {version!r}, and {UNTESTED}")
    elif index and (index.shape != (inputs,) or index.dtype not in ("int32", "int64")):
        scheme = scheme.refused("its g_idx does not fit its shape")
    elif not index and (not fits or config.quantization.get("desc_act") is True):
        scheme = scheme.refused("it has no g_idx, and its config does not give its groups")
    else:
        # The first version stores each zero point less one.
        table = tuple((code + 1) % 2**bits for code in range(2**bits)) if version == "gptq" else ()
        zeros = Codes("zeros", bits, table=table)
        recipe = Affine(Codes("codes", bits, axis=0), (size, 1), zeros=zeros, grouped_axis=0 if index else None)
        scheme = scheme._replace(recipe=Transposed(recipe))
    return scheme, (outputs, inputs)


def _unless_contradicted(scheme: Scheme, config: Config, version: str) -> Scheme:
    stated = str(config.quantization.get("version") or version).lower()
    if config.method not in ("", "awq") or stated != version:
        named = stated if config.method == "awq" else config.method
        return scheme.refused(f"its config names the format {named!r}, and {UNTESTED}")
    return scheme


def _awq_gemm(parts: dict[str, Tensor], config: Config) -> _Reading | None:
    (inputs, words), (groups, outputs) = parts["codes"].shape, parts["scales"].shape
    if outputs != 8 * words or parts["zeros"].shape != (groups, words) or inputs % groups:
        return None
    codes, zeros = (Codes(role, 4, order=_GEMM_ORDER) for role in ("codes", "zeros"))
    recipe = Transposed(Affine(codes, (inputs // groups, 1), zeros=zeros))
    scheme = Scheme("AWQ", f"4 bits, groups of {inputs // groups}", recipe)
    return _unless_contradicted(scheme, config, "gemm"), (outputs, inputs)


def _awq_gemv(parts: dict[str, Tensor], config: Config) -> _Reading | None:
    (outputs, words), (rows, zero_words) = parts["codes"].shape, parts["zeros"].shape
    if rows != outputs or parts["scales"].shape != (outputs, 8 * zero_words) or "groups" in parts:
        return None
    inputs = 8 * words
    size, scheme = _group_size(config, inputs), Scheme("AWQ", "4 bits, GEMV")
    if not size:
        scheme = scheme.refused(f"GEMV pads its scales, which hides the size of its groups{_NEEDS_CONFIG}")
    elif blocks_in(inputs, size) > 8 * zero_words:
        scheme = scheme.refused(UNFIT)
    else:
        recipe = Affine(Codes("codes", 4), (1, size), zeros=Codes("zeros", 4))
        scheme = _unless_contradicted(Scheme("AWQ", f"4 bits, groups of {size}, GEMV", recipe), config, "gemv")
    return scheme, (outputs, inputs)


def _awq_gemv_fast(parts: dict[str, Tensor]) -> _Reading | None:
    rows, inputs = parts["codes"].shape
    if parts["scales"].shape[1] != 4 * rows:
        return None
    return Scheme("AWQ", "4 bits, GEMV fast").refused(UNTESTED), (4 * rows, inputs)


def _reading(parts: dict[str, Tensor], config: Config) -> _Reading | None:
    if parts["codes"].dtype == "int16":
        return _awq_gemv_fast(parts)
    if {parts["codes"].dtype, parts["zeros"].dtype} != {"int32"}:
        return None
    if config.method == "gptq":
        return _gptq(parts, config)
    return _awq_gemv(parts, config) or _awq_gemm(parts, config) or _gptq(parts, config)


def recognise(table: Table, key: str, tensor: Tensor) -> Weight | None:
    if key.rpartition(".")[2] != "qweight":
        return None
    start = key.removesuffix("qweight")
    parts = table.beside(start, _ENDINGS)
    if not all(role in parts and len(parts[role].shape) == 2 and parts[role].numel for role in list(_ENDINGS)[:3]):
        return None
    if parts["scales"].dtype not in WIDE_FLOATS or not (found := _reading(parts, table.config(tensor))):
        return None
    scheme, shape = found
    keys = [start + ending for ending in _ENDINGS.values()]
    weight = table.weight(f"{start}weight", scheme, Plain(narrow_float(parts["scales"]), shape, parts), keys)
    return table.as_its_layer_has_it(weight)
