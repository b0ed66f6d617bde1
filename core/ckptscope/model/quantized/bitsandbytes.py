"""bitsandbytes: NF4 and FP4, with or without double quantization, and LLM.int8()."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

from ckptscope.model.dtypes import ITEM_BYTES
from ckptscope.model.layouts import Box
from ckptscope.model.quantized.affine import UNFIT, WIDE_FLOATS, Affine, Codes
from ckptscope.model.quantized.configs import Settings, parsed
from ckptscope.model.quantized.layout import Parts, Scheme, blocks_in, bytes_in, from_runs, reshaped
from ckptscope.model.quantized.weight import Plain, Table, Weight, small_contents, whole_numbers
from ckptscope.model.tensors import Tensor

if TYPE_CHECKING:
    from numpy import ndarray as Array

_LIBRARY = "bitsandbytes"
_STATE = ".quant_state.bitsandbytes__"
_TABLES = {role: f".{role}" for role in ("absmax", "quant_map", "nested_absmax", "nested_quant_map")}


class _FourBit(NamedTuple):
    """`nested_block` is 0 unless the blocks' maxima are themselves quantized."""

    shape: tuple[int, ...]
    block: int
    nested_block: int
    nested_offset: float

    def values(self, parts: Parts, box: Box) -> Array:
        return from_runs(self.shape, box, functools.partial(self._run, parts), parts.arrays)

    def _run(self, parts: Parts, span: range) -> Array:
        packed = parts.picked("codes", [range(span.start // 2, span[-1] // 2 + 1)])
        nibbles = packed.repeat(2)
        nibbles[0::2] >>= 4
        nibbles[1::2] &= 15
        values = Codes("quant_map").at(parts, [range(16)]).take(nibbles[span.start % 2 :][: len(span)])
        blocks = range(span.start // self.block, span[-1] // self.block + 1)
        values *= self._maxima(parts, blocks).take(parts.indices(span) // self.block - blocks.start)
        return values

    def _maxima(self, parts: Parts, blocks: range) -> Array:
        if not self.nested_block:
            return Codes("absmax").at(parts, [blocks])
        maxima = Codes("nested_quant_map").at(parts, [range(256)]).take(parts.picked("absmax", [blocks]))
        maxima *= Codes("nested_absmax").at(parts, [parts.indices(blocks) // self.nested_block])
        maxima += self.nested_offset
        return maxima


def _recipe(state: Settings, shape: tuple[int, ...], tables: dict[str, Tensor]) -> _FourBit | None:
    """None unless every table has the size that the state implies."""
    is_nested = "nested_blocksize" in state
    sizes = whole_numbers([state.get("blocksize"), state.get("nested_blocksize", 1)])
    offset = state.get("nested_offset") if is_nested else 0.0
    if not sizes or not isinstance(offset, (int, float)) or state.get("nested_dtype", "float32") != "float32":
        return None
    blocks = blocks_in(math.prod(shape), sizes[0])
    wanted = {"absmax": (blocks,), "quant_map": (16,)}
    if is_nested:
        wanted |= {"nested_absmax": (blocks_in(blocks, sizes[1]),), "nested_quant_map": (256,)}
    if {role: table.shape for role, table in tables.items()} != wanted:
        return None
    for role, table in tables.items():
        if table.dtype not in (("uint8",) if is_nested and role == "absmax" else WIDE_FLOATS):
            return None
    return _FourBit(shape, sizes[0], sizes[1] if is_nested else 0, float(offset))


def _four_bit(table: Table, state_key: str, state_tensor: Tensor) -> Weight | None:
    key, _, kind = state_key.rpartition(_STATE)
    packed = table.tensor(key)
    if packed is None or kind not in ("nf4", "fp4") or packed.dtype not in ITEM_BYTES:
        return None
    tables, state = table.beside(key, _TABLES), parsed(small_contents(state_tensor))
    shape, dtype = whole_numbers(state.get("shape")), str(state.get("dtype"))
    scheme, parts = Scheme(kind.upper(), _LIBRARY), {"codes": packed, **tables}
    # The bytes may be viewed as any dtype, and are then padded to a whole element.
    padding = packed.nbytes - blocks_in(math.prod(shape), 2)
    if not shape or dtype not in WIDE_FLOATS:
        scheme, shape, dtype = scheme.refused("its quant_state cannot be read"), (2 * packed.nbytes,), "float32"
    elif not 0 <= padding < ITEM_BYTES[packed.dtype]:
        scheme, shape = scheme.refused("its bytes are not all of the shape that it states"), (2 * packed.nbytes,)
    elif recipe := _recipe(state, shape, tables):
        details = f"{_LIBRARY}, blocks of {recipe.block}{', double quantization' if recipe.nested_block else ''}"
        scheme, parts["codes"] = Scheme(scheme.name, details, recipe), bytes_in(packed)
    else:
        scheme = scheme.refused("its absmax or quant_map is missing, or does not fit it")
    keys = [key, *(key + ending for ending in _TABLES.values()), state_key]
    return table.weight(key, scheme, Plain(dtype, shape, parts), keys)


def _eight_bit(table: Table, start: str, codes: Tensor, maxima: Tensor) -> Weight:
    rows, columns = codes.shape
    recipe = Affine(Codes("codes"), (1, columns), factor=1 / 127)
    scheme, scales = Scheme("INT8", f"{_LIBRARY}, a scale for each channel", recipe), reshaped(maxima, (rows, 1))
    order = table.entries.get(f"{start}weight_format", "row")
    if isinstance(order, Tensor):
        order = "row" if small_contents(order) == bytes(order.nbytes) else "tiled"
    if order != "row":
        scheme = scheme.refused("it is tiled for one kind of GPU; load and save it with bitsandbytes 0.42")
    elif scales.shape != (rows, 1) or scales.dtype not in WIDE_FLOATS:
        scheme = scheme.refused(UNFIT)
    keys = [start + leaf for leaf in ("weight", "SCB", "weight_format")]
    return table.weight(keys[0], scheme, Plain(None, codes.shape, {"codes": codes, "scales": scales}), keys)


def recognise(table: Table, key: str, tensor: Tensor) -> Weight | None:
    found, start = None, key.removesuffix("weight")
    if _STATE in key:
        found = _four_bit(table, key, tensor)
    elif start != key and tensor.dtype == "int8" and len(tensor.shape) == 2 and (scb := table.tensor(f"{start}SCB")):
        found = _eight_bit(table, start, tensor, scb)
    return found and table.as_its_layer_has_it(found)
