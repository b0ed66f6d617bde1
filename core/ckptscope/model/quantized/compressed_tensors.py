"""compressed-tensors' packed formats, as llm-compressor writes them: integers, NVFP4 and MXFP4."""

from __future__ import annotations

from ckptscope.model.dtypes import ITEM_BYTES
from ckptscope.model.quantized.affine import (
    E2M1,
    UNFIT,
    WIDE_FLOATS,
    Affine,
    Codes,
    blocks_of,
    granularity,
    scale_codes,
)
from ckptscope.model.quantized.configs import Config, Settings, settings_in
from ckptscope.model.quantized.layout import Scheme, blocks_in, reshaped
from ckptscope.model.quantized.weight import (
    UNTESTED,
    Plain,
    Table,
    Weight,
    in_one_piece,
    narrow_float,
    small_contents,
    whole_numbers,
)
from ckptscope.model.tensors import Tensor

METHOD = "compressed-tensors"
_ENDINGS = {
    "codes": "_packed",
    "scales": "_scale",
    "zeros": "_zero_point",
    "groups": "_g_idx",
    "global scale": "_global_scale",
    "shape": "_shape",
}
_Reading = tuple[Scheme, tuple[int, ...]]


def _weight_settings(config: Config) -> list[Settings]:
    groups = settings_in(config.quantization.get("config_groups")).values()
    return [found for group in groups if (found := settings_in(settings_in(group).get("weights")))]


def stated_blocks(config: Config) -> list[tuple[int, ...]]:
    """Those of any layer. A weight's scales then show which is its own."""
    blocks = (each.get("block_structure") or [1, each.get("group_size")] for each in _weight_settings(config))
    return [found for block in blocks if (found := whole_numbers(block))]


def unless_transformed(scheme: Scheme, config: Config) -> Scheme:
    """A rotation may be applied as the model runs, and then the weights alone are not the model."""
    if settings_in(config.quantization.get("transform_config")).get("config_groups"):
        return scheme.refused("its config has transforms, which a plain model would not apply")
    return scheme


def with_groups(scheme: Scheme, recipe: Affine, parts: dict[str, Tensor], shape: tuple[int, ...]) -> Scheme:
    """Gives a scheme its recipe. With activation order, an index names each column's group."""
    if (index := parts.get("groups")) is None:
        return scheme._replace(recipe=recipe)
    if index.shape != shape[-1:] or index.dtype not in ("int32", "int64"):
        return scheme.refused("its weight_g_idx does not fit its shape")
    return scheme._replace(recipe=recipe._replace(grouped_axis=len(shape) - 1))


def _stated_shape(tensor: Tensor | None) -> tuple[int, ...]:
    tensor = tensor and in_one_piece(tensor)
    if tensor is None or not tensor.storage or tensor.dtype not in ("int32", "int64"):
        return ()
    data, width = small_contents(tensor) or b"", ITEM_BYTES[tensor.dtype]
    sizes = (data[start : start + width] for start in range(0, len(data), width))
    return whole_numbers([int.from_bytes(size, "big" if tensor.storage.big_endian else "little") for size in sizes])


def _integers(parts: dict[str, Tensor], config: Config) -> _Reading | None:
    codes, shape = parts["codes"], _stated_shape(parts.get("shape"))
    if len(shape) < 2 or shape[:-1] != codes.shape[:-1] or shape[-1] > 32 * codes.shape[-1]:
        return None
    stated = [each.get("num_bits") for each in _weight_settings(config) if each.get("type", "int") == "int"]
    widths = [bits for bits in range(1, 9) if blocks_in(shape[-1] * bits, 32) == codes.shape[-1]]
    widths = [bits for bits in widths if bits in stated or not config.quantization]
    if len(widths) != 1:
        return Scheme("packed", METHOD).refused("neither its shape nor a config.json gives its codes' width"), shape
    (bits,) = widths
    if parts["scales"].numel == 1:
        parts["scales"] = reshaped(parts["scales"], [1] * len(shape))
    grid = parts["scales"].shape
    blocks = blocks_of(shape, grid, stated_blocks(config))
    if not blocks or parts["scales"].dtype not in WIDE_FLOATS or "global scale" in parts:
        return Scheme(f"INT{bits}", METHOD).refused(UNFIT), shape
    scheme = Scheme(f"INT{bits}", f"{METHOD}, {granularity(shape, blocks)}")
    signed = tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))
    recipe = Affine(Codes("codes", bits, table=signed), blocks)
    if zeros := parts.get("zeros"):
        parts["zeros"] = zeros = zeros if zeros.dtype == "int32" else reshaped(zeros, grid)
        if zeros.dtype == "int32" and zeros.shape == (*grid[:-2], blocks_in(grid[-2] * bits, 32), grid[-1]):
            recipe = recipe._replace(zeros=Codes("zeros", bits, axis=-2, table=signed))
        elif zeros.dtype == "int8" and zeros.shape == grid:
            recipe = recipe._replace(zeros=Codes("zeros"))
        else:
            return scheme.refused("its zero points do not fit its scales"), shape
    elif (settings := _weight_settings(config)) and all(each.get("symmetric") is False for each in settings):
        return scheme.refused("its config says that it has zero points, and there are none"), shape
    return with_groups(scheme, recipe, parts, shape), shape


def _floats(parts: dict[str, Tensor]) -> _Reading | None:
    codes, scales = parts["codes"], parts["scales"]
    if not scales.shape or scales.shape[:-1] != codes.shape[:-1]:
        return None
    if scales.dtype == "uint8" and codes.shape[-1] == 24 * scales.shape[-1]:
        return Scheme("MXFP6", METHOD).refused(UNTESTED), (*scales.shape[:-1], 32 * scales.shape[-1])
    name, size = ("MXFP4", 32) if scales.dtype in ("uint8", "float8_e8m0fnu") else ("NVFP4", 16)
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    if shape[-1] != size * scales.shape[-1]:
        return None
    scheme = Scheme(name, f"{METHOD}, groups of {size}")
    if overall := parts.get("global scale"):
        parts["global scale"] = reshaped(overall, (1,))
    if name == "NVFP4" and (not overall or parts["global scale"].shape != (1,)):
        return scheme.refused("it lacks its one weight_global_scale"), shape
    recipe = Affine(Codes("codes", 4, table=E2M1), (*[1] * (len(shape) - 1), size), scale_codes(scales))
    return with_groups(scheme, recipe, parts, shape), shape


def recognise(table: Table, key: str, tensor: Tensor) -> Weight | None:
    if not key.endswith("weight_packed") or not tensor.shape or not tensor.numel:
        return None
    plain_key, found = key.removesuffix("_packed"), None
    parts, config = table.beside(plain_key, _ENDINGS), table.config(tensor)
    if "scales" in parts and tensor.dtype == "int32":
        found = _integers(parts, config)
    elif "scales" in parts and tensor.dtype == "uint8":
        found = _floats(parts)
    if found is None:
        return None
    scheme, shape = found
    keys = [plain_key + ending for ending in _ENDINGS.values()]
    plain = Plain(narrow_float(parts["scales"]), shape, parts)
    return table.weight(plain_key, unless_transformed(scheme, config), plain, keys)
