"""Weights that keep their shape and have scales beside them: FP8 in its several spellings, and 8-bit integers."""

from __future__ import annotations

from ckptscope.model.quantized import compressed_tensors
from ckptscope.model.quantized.affine import WIDE_FLOATS, Affine, Codes, blocks_of, granularity, scale_codes
from ckptscope.model.quantized.configs import parsed
from ckptscope.model.quantized.layout import Scheme, reshaped
from ckptscope.model.quantized.weight import UNTESTED, Plain, Table, Weight, narrow_float, small_contents, whole_numbers
from ckptscope.model.tensors import Tensor

_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_EXPONENTS = ("float8_e8m0fnu", "uint8")
_SCALE_DTYPES = (*WIDE_FLOATS, "float64", *_EXPONENTS)


def _scale_keys(key: str) -> list[str]:
    """In spite of its name, a `weight_scale_inv` multiplies too."""
    keys = [f"{key}_scale_inv", f"{key}_scale"]
    if key.rpartition(".")[2] == "weight":
        keys += [key.removesuffix("weight") + leaf for leaf in ("scale_weight", "scale")]
    return keys


def _in_step(scales: Tensor, shape: tuple[int, ...]) -> Tensor:
    """With an axis for each of the weight's. Those that were saved without are its first ones."""
    if scales.numel == 1:
        return reshaped(scales, [1] * len(shape))
    if scales.shape == shape[: len(scales.shape)]:
        return reshaped(scales, [*scales.shape, *[1] * (len(shape) - len(scales.shape))])
    return scales


def _is_plain_float8(comfy_label: Tensor) -> bool:
    """ComfyUI describes each layer in a tensor of JSON. Its other formats tile their scales or rotate their weights."""
    settings = parsed(small_contents(comfy_label))
    return str(settings.get("format")).startswith("float8_") and not settings.get("convrot")


def _same_shape(table: Table, key: str, codes: Tensor, scale_key: str, scales: Tensor) -> Weight:
    config, shape = table.config(codes), codes.shape
    extras = table.beside(key, {"zeros": "_zero_point", "groups": "_g_idx"})
    parts = {"codes": codes, "scales": _in_step(scales, shape), **extras}
    if zeros := extras.get("zeros"):
        parts["zeros"] = _in_step(zeros, shape)
    stated = compressed_tensors.stated_blocks(config)
    if block := whole_numbers(config.quantization.get("weight_block_size")):
        stated = [block]
    blocks = blocks_of(shape, parts["scales"].shape, stated)
    scheme = Scheme("INT8" if codes.dtype == "int8" else "FP8", "")
    comfy_key = key.removesuffix("weight") + "comfy_quant"
    if (label := table.tensor(comfy_key)) and not _is_plain_float8(label):
        scheme = scheme.refused(UNTESTED)
    elif codes.dtype == "int8" and config.method != compressed_tensors.METHOD:
        scheme = scheme.refused("only a compressed-tensors config.json beside it would say what its integers mean")
    elif scales.dtype not in _SCALE_DTYPES or table.tensor(f"{key}_scale_2") or table.tensor(f"{key}_global_scale"):
        scheme = scheme.refused(UNTESTED)
    elif not blocks:
        scheme = scheme.refused("its scales do not show the size of its blocks, and no config.json beside it does")
    elif scales.dtype in _EXPONENTS and 1 in blocks[-2:] and not config.quantization:
        scheme = scheme.refused("MXFP8's scales may be tiled for a GPU, and no config.json beside it says they are not")
    elif zeros and parts["zeros"].shape != parts["scales"].shape:
        scheme = scheme.refused("its zero points do not fit its scales")
    else:
        recipe = Affine(Codes("codes"), blocks, scale_codes(scales), Codes("zeros") if zeros else None)
        scheme = compressed_tensors.with_groups(Scheme(scheme.name, granularity(shape, blocks)), recipe, parts, shape)
    scheme = compressed_tensors.unless_transformed(scheme, config)
    keys = [key, scale_key, f"{key}_zero_point", f"{key}_g_idx", f"{key}_shape", comfy_key]
    return table.weight(key, scheme, Plain(narrow_float(scales), shape, parts), keys)


def _model_optimizer(table: Table, key: str, codes: Tensor) -> Weight | None:
    """NVIDIA's NVFP4, which keeps the name `weight` for two values a byte."""
    endings = {"codes": "", "scales": "_scale", "second scale": "_scale_2"}
    parts, shape = table.beside(key, endings), (*codes.shape[:-1], 2 * codes.shape[-1])
    if len(parts) < len(endings) or parts["scales"].shape != (*shape[:-1], shape[-1] // 16):
        return None
    scheme = Scheme("NVFP4", "Model Optimizer").refused(UNTESTED)
    return table.weight(key, scheme, Plain(None, shape, parts), [key + ending for ending in endings.values()])


def recognise(table: Table, key: str, tensor: Tensor) -> Weight | None:
    if not tensor.shape or not tensor.numel:
        return None
    if tensor.dtype == "uint8":
        return _model_optimizer(table, key, tensor)
    if tensor.dtype in _FLOAT8:
        scale_keys = _scale_keys(key)
    elif tensor.dtype == "int8" and key.endswith("weight"):
        scale_keys = [f"{key}_scale"]
    else:
        return None
    found = [(scale_key, scales) for scale_key in scale_keys if (scales := table.tensor(scale_key))]
    return _same_shape(table, key, tensor, *found[0]) if len(found) == 1 else None
