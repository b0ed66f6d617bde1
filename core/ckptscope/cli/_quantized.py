"""Prints the tensors of a quantized model: each weight as what it stands for, over the tensors that store it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ckptscope.base.text import counted, format_bytes, format_count, format_shape, printable
from ckptscope.cli._shared import say, table_lines
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import dotted
from ckptscope.model.quantized.weight import Weight
from ckptscope.model.tensors import Tensor

_Line = tuple[str, ...]


def _lines(checkpoint: Checkpoint, cells: Callable[[Tensor], _Line]) -> Iterator[_Line]:
    weights = {(dotted(w.owner, key), tensor): w for w in checkpoint.quantized for key, tensor in w.stored.items()}
    for name, tensor in checkpoint.tensors:
        if (weight := weights.get((name, tensor))) is None:
            yield name, *cells(tensor)
        elif tensor is weight.codes:
            size, shape = format_bytes(weight.nbytes), format_shape(weight.tensor.shape)
            remark = " ".join(filter(None, (tensor.shard, "MISSING" if weight.tensor.missing else "")))
            yield weight.name, tensor.device or "–", weight.scheme.name, shape, size, remark
            for key, part in () if weight.is_one_entry else weight.stored.items():
                yield f"  {weight.short(key)}", *cells(part)


def _print_schemes(weights: list[Weight]) -> None:
    alike: dict[tuple[str, str], list[Weight]] = {}
    for weight in weights:
        alike.setdefault((weight.label, weight.scheme.obstacle), []).append(weight)
    say("", "Quantized weights:")
    for (label, obstacle), group in alike.items():
        distinct = {weight.tensor: weight for weight in group}.values()
        parameters = format_count(sum(weight.tensor.numel for weight in distinct))
        size = format_bytes(sum(weight.nbytes for weight in distinct))
        say(f"  {label}: {counted(len(group), 'weight')}, {parameters} parameters in {size}")
        if obstacle:
            say(f"    Such a weight cannot be decoded, since {obstacle}.")


def print_quantized(checkpoint: Checkpoint, cells: Callable[[Tensor], _Line]) -> None:
    """`cells` gives all but the name of a stored tensor's line."""
    lines = [(printable(name), *rest) for name, *rest in _lines(checkpoint, cells)]
    say("", *table_lines([("Name", "Device", "Dtype", "Shape", "Size", ""), *lines], left=4))
    _print_schemes(checkpoint.quantized)
