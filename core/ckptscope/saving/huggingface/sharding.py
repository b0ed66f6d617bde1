"""Deals a model's tensors into safetensors files, named and indexed as save_pretrained does it."""

from __future__ import annotations

import json
from collections.abc import Callable

from ckptscope.model.contents.index import NamedTensor

# The most that a tensor's dtype, offsets and punctuation take in a header.
_ENTRY_BYTES = 96


def _bundles(tensors: list[NamedTensor], *, by_layer: bool) -> list[list[NamedTensor]]:
    if not by_layer:
        return [[named] for named in tensors]
    layers: dict[str, list[NamedTensor]] = {}
    for named in tensors:
        layer, found, _ = named.name.rpartition(".weight.")
        layers.setdefault(layer if found else named.name.rpartition(".")[0], []).append(named)
    return list(layers.values())


def deal(
    tensors: list[NamedTensor], nbytes: Callable[[NamedTensor], int], room: int, *, by_layer: bool
) -> list[list[NamedTensor]]:
    """Keeps their order. What is larger than `room` gets a shard to itself.

    `by_layer` is for quantized weights, whose scales a loader looks for in the same file.
    """
    shards: list[list[NamedTensor]] = []
    used = 0
    for bundle in _bundles(tensors, by_layer=by_layer):
        size = sum(nbytes(named) + len(json.dumps([named.name, named.tensor.shape])) + _ENTRY_BYTES for named in bundle)
        if not shards or used + size > room:
            shards.append([])
            used = 0
        shards[-1] += bundle
        used += size
    return shards


def by_file_name(stem: str, shards: list[list[NamedTensor]]) -> dict[str, list[NamedTensor]]:
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def index_of(files: dict[str, list[NamedTensor]], total_size: int) -> bytes:
    weight_map = {name: file for file, tensors in files.items() for name, _ in tensors}
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    return json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
