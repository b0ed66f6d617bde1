"""gpt-oss's MXFP4: `NAME.blocks` and `NAME.scales` as OpenAI saves it, or with underscores as transformers does."""

from __future__ import annotations

from ckptscope.model.quantized.affine import E2M1, E8M0, Affine, Codes
from ckptscope.model.quantized.layout import Scheme, reshaped
from ckptscope.model.quantized.weight import Plain, Table, Weight, transposed
from ckptscope.model.tensors import Tensor

_BLOCK = 32
# transformers' plain experts have their inputs before their outputs, unlike the packed ones.
_TRANSPOSED_WHEN_PLAIN = ("gate_up_proj_blocks", "down_proj_blocks")


def recognise(table: Table, key: str, tensor: Tensor) -> Weight | None:
    if not key.endswith((".blocks", "_blocks")):
        return None
    scale_key = key.removesuffix("blocks") + "scales"
    scales = table.tensor(scale_key)
    if scales is None or not scales.shape or {tensor.dtype, scales.dtype} != {"uint8"}:
        return None
    if tensor.shape != (*scales.shape, _BLOCK // 2):
        return None
    *outer, groups = scales.shape
    codes = reshaped(tensor, (*outer, groups * _BLOCK // 2))
    recipe = Affine(Codes("codes", 4, table=E2M1), (*[1] * len(outer), _BLOCK), Codes("scales", table=E8M0))
    scheme = Scheme("MXFP4", f"groups of {_BLOCK}", recipe)
    plain = Plain(None, (*outer, groups * _BLOCK), {"codes": codes, "scales": scales})
    weight = table.weight(key[: -len(".blocks")], scheme, plain, [key, scale_key])
    return transposed(weight) if key.endswith(_TRANSPOSED_WHEN_PLAIN) and len(outer) == 2 else weight
