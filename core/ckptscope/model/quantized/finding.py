"""Finds a checkpoint's quantized weights. A scheme is a module with `recognise(table, key, tensor)`."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from ckptscope.base.parsing import parse_errors
from ckptscope.model.dtypes import CODE_DTYPES
from ckptscope.model.quantized import bitsandbytes, compressed_tensors, gptq_awq, mxfp4, scaled, torchao
from ckptscope.model.quantized.configs import Configs
from ckptscope.model.quantized.layout import Scheme
from ckptscope.model.quantized.weight import Table, Weight
from ckptscope.model.tensors import Tensor
from ckptscope.storage.sources.descriptors import burst_of_reads

if TYPE_CHECKING:
    from ckptscope.model.checkpoint import Checkpoint

_SCHEMES = (bitsandbytes, gptq_awq, compressed_tensors, mxfp4, torchao, scaled)
_REQUESTS_AT_ONCE = 8
_Candidate = tuple[Table, str, Tensor]


def _candidates(checkpoint: Checkpoint) -> Iterator[_Candidate]:
    configs = Configs(checkpoint)
    for name, container in checkpoint.index.named_containers():
        if isinstance(container, dict):
            table = Table(name, container, configs)
            for key, value in container.items():
                if isinstance(key, str) and table.tensor(key) and value.dtype in CODE_DTYPES:
                    yield table, key, value


def _recognise(candidate: _Candidate) -> Weight | None:
    return next(filter(None, (scheme.recognise(*candidate) for scheme in _SCHEMES)), None)


def _recognise_all(candidates: list[_Candidate], *, is_remote: bool) -> list[Weight | None]:
    if not is_remote:
        return list(map(_recognise, candidates))
    from concurrent.futures import ThreadPoolExecutor

    # Some schemes keep each weight's shape in a tensor, which takes a request to read.
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(_recognise, candidates))


def _identity(part: Tensor) -> Hashable:
    """A view of a distributed tensor is made anew for each of its names."""
    return (part.parts[0][1] if part.encoding else part).identity


def _in_several_entries(checkpoint: Checkpoint) -> Iterator[Weight]:
    candidates = list(_candidates(checkpoint))
    is_remote = any(source.remote for each in checkpoint.family() for source in each.sources)
    taken: set[tuple[int, str]] = set()
    tied: dict[Hashable, Tensor] = {}
    for (table, _, _), weight in zip(candidates, _recognise_all(candidates, is_remote=is_remote), strict=True):
        if weight is None or (weight.key in table.entries and weight.key not in weight.stored):
            continue
        places = {(id(table), key) for key in (weight.key, *weight.stored)}
        if taken.isdisjoint(places):
            taken |= places
            likeness = weight.tensor.shape, *(_identity(part) for _, part in weight.tensor.parts)
            yield weight._replace(tensor=tied.setdefault(likeness, weight.tensor))


def _in_one_entry(checkpoint: Checkpoint) -> Iterator[Weight]:
    tied: dict[Tensor, Tensor] = {}
    inside = ""
    for name, tensor in checkpoint.tensors:
        may_be_subclass = tensor.kind == "wrapper" and not (inside and name.startswith(inside))
        if tensor.encoding and (layout := tensor.layout).scheme:
            yield Weight("", name, tensor, {name: tensor}, Scheme(layout.scheme, layout.details, None, layout.obstacle))
        elif may_be_subclass and (weight := torchao.of_subclass(name, tensor)):
            inside = f"{name}."
            yield weight._replace(tensor=tied.setdefault(tensor, weight.tensor))


def find_weights(checkpoint: Checkpoint) -> list[Weight]:
    """Each under each of its names. What is not recognised for certain is left as the tensors that it is stored as."""
    with parse_errors(), burst_of_reads():
        return [*_in_several_entries(checkpoint), *_in_one_entry(checkpoint)]
