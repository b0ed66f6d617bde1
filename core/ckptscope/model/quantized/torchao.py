"""torchao's tensor subclasses: pickled whole, or taken apart for safetensors and described in its metadata."""

from __future__ import annotations

from collections.abc import Mapping

from ckptscope.model.contents.entries import entries
from ckptscope.model.contents.index import Index
from ckptscope.model.quantized.affine import UNFIT, WIDE_FLOATS, Affine, Codes, granularity
from ckptscope.model.quantized.configs import parsed, settings_in
from ckptscope.model.quantized.layout import Scheme, blocks_in, decoded, reshaped
from ckptscope.model.quantized.weight import UNTESTED, Plain, Table, Weight, whole_numbers
from ckptscope.model.tensors import Tensor

_LIBRARY = "torchao"
_CODES = "qdata"
_DECODED = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor")
# By the start of a class's name.
_SCHEMES = {"Int8": "INT8", "Int4": "INT4", "Intx": "INTx", "Float8": "FP8", "NF4": "NF4", "NVFP4": "NVFP4", "MX": "MX"}


def _reading(
    kind: str, shape: tuple[int, ...], held: Mapping[str, Tensor], block: object
) -> tuple[Scheme, dict[str, Tensor]]:
    """The scheme of the class called `kind`, and its parts by role."""
    name = next((name for start, name in _SCHEMES.items() if kind.startswith(start)), _LIBRARY)
    scheme, blocks = Scheme(name, f"{_LIBRARY}'s {kind}"), whole_numbers(block)
    if kind not in _DECODED or not {_CODES, "scale"} <= held.keys():
        return scheme.refused(UNTESTED), dict(held)
    if "act_pre_scale" in held:
        return scheme.refused("its inputs are rescaled as it runs, which a plain layer would not do"), dict(held)
    if len(blocks) != len(shape) or held[_CODES].shape != shape:
        return scheme.refused(UNFIT), dict(held)
    grid = tuple(map(blocks_in, shape, blocks))
    roles = {"scales": "scale", "zeros": "zero_point"}
    tables = {role: reshaped(held[leaf], grid) for role, leaf in roles.items() if leaf in held}
    if any(each.shape != grid for each in tables.values()):
        return scheme.refused(UNFIT), dict(held)
    recipe = Affine(Codes("codes"), blocks, zeros=Codes("zeros") if "zeros" in tables else None)
    return Scheme(name, f"{scheme.details}, {granularity(shape, blocks)}", recipe), {"codes": held[_CODES], **tables}


def of_subclass(name: str, tensor: Tensor) -> Weight | None:
    """For a pickled wrapper, which knows its own shape and dtype."""
    path = str(getattr(tensor.subclass, "path", ""))
    if not path.startswith(f"{_LIBRARY}.") or tensor.dtype not in WIDE_FLOATS:
        return None
    attributes = dict(entries(tensor) or ())
    held = {leaf: inner for leaf, inner in Index(attributes, {}, {}).tensors if inner.kind == "dense"}
    scheme, parts = _reading(path.rpartition(".")[2], tensor.shape, held, attributes.get("block_size"))
    values = decoded(scheme, tensor.dtype, tensor.shape, parts)
    values.is_parameter, values.requires_grad = tensor.is_parameter, tensor.requires_grad
    return Weight("", name, values, {name: tensor}, scheme)


def _shape(kind: str, settings: Mapping[str, object], codes: Tensor) -> tuple[int, ...]:
    """Empty if it cannot be told."""
    if "shape" in settings:
        return whole_numbers(settings["shape"])
    if kind == "NVFP4Tensor" or settings_in(settings.get("elem_dtype")).get("_data") == "float4_e2m1fn_x2":
        return (*codes.shape[:-1], 2 * codes.shape[-1])
    return codes.shape if kind in (*_DECODED, "MXTensor") else ()


def _plain_key(key: str) -> str:
    """`fc.weight` for `fc._weight_qdata`."""
    layer, dot, leaf = key.removesuffix(f"_{_CODES}").rpartition(".")
    return layer + dot + leaf.removeprefix("_")


def recognise(table: Table, key: str, tensor: Tensor) -> Weight | None:
    if not key.endswith(f"_{_CODES}") or not tensor.storage or not tensor.shape:
        return None
    metadata = settings_in(table.configs.file_with(tensor).metadata.get("__metadata__"))
    # The metadata goes by the name in the tensor's own file.
    description = parsed(metadata.get(_plain_key(tensor.storage.key)))
    kind, settings = str(description.get("_type")), settings_in(description.get("_data"))
    leaves = description.get("_tensor_data_names")
    if not isinstance(leaves, list) or _CODES not in leaves or not (shape := _shape(kind, settings, tensor)):
        return None
    start, endings = key.removesuffix(_CODES), {str(leaf): str(leaf) for leaf in (_CODES, *leaves)}
    held = table.beside(start, endings)
    scheme, parts = _reading(kind, shape, held, settings.get("block_size"))
    if len(held) < len(endings):
        scheme = scheme.refused("some of its tensors are missing")
    dtype = settings_in(settings.get("dtype") or settings.get("orig_dtype")).get("_data")
    plain = Plain(str(dtype) if dtype in WIDE_FLOATS else None, shape, parts)
    return table.weight(_plain_key(key), scheme, plain, [start + ending for ending in endings])
