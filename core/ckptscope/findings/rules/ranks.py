"""partial-shard: the file holds only what one rank of a distributed run had."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ckptscope.base.parsing import json_object
from ckptscope.base.text import counted, format_shape, listed, natural_key
from ckptscope.findings.model import ERROR, Finding, finding
from ckptscope.findings.subject import Subject
from ckptscope.formats.safetensors import METADATA
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.entries import entries
from ckptscope.model.records import Instance
from ckptscope.model.tensors import Tensor
from ckptscope.storage import sources

ORDER = 22
_FLAT_PARAMETER = re.compile(r"(^|\.)(_flat_param|_fsdp_wrapped_module\.flat_param|flat_param_\d+)$")
_RANK = re.compile(r"(rank[_-]?|^shard-|^consolidated\.(?=\d+\.pth$))\d+", re.IGNORECASE)
_ZERO_PARTITIONS = ("single_partition_of_fp32_groups", "fp32_flat_groups")
_GATHER = (
    "Resume on the same number of ranks, each with its own file. For one file, save again from "
    "torch.distributed.checkpoint.state_dict.get_model_state_dict, with full_state_dict=True in its options."
)


def is_flat_parameter(name: str) -> bool:
    """Whether a key is that of the one vector in which FSDP keeps many parameters."""
    return "flat_param" in name and bool(_FLAT_PARAMETER.search(name))


def _class_name(tensor: Tensor) -> str:
    return str(getattr(tensor.subclass, "path", "")).rpartition(".")[2]


def _local_parts(tensor: Tensor) -> list[Tensor] | None:
    """What the file has of a DTensor or a ShardedTensor. None for any other tensor."""
    kind = _class_name(tensor)
    if kind == "DTensor":
        held = [value for name, value in entries(tensor) or () if name == "_local_tensor"]
    elif kind == "ShardedTensor" and isinstance(tensor.state, tuple) and tensor.state:
        held = [
            shard.attributes.get("tensor") for _, shard in entries(tensor.state[0]) or () if type(shard) is Instance
        ]
    else:
        return None
    return [part for part in held if isinstance(part, Tensor)]


def _other_ranks(checkpoint: Checkpoint) -> list[str]:
    """The files beside this one whose names differ from its own only in the rank."""
    pattern = _RANK.sub(r"\1", checkpoint.name)
    if pattern == checkpoint.name or sources.is_url(checkpoint.location):
        return []
    beside = sorted(sources.list_folder(os.path.dirname(checkpoint.location)) or [], key=natural_key)
    return [name for name in beside if name != checkpoint.name and _RANK.sub(r"\1", name) == pattern]


def _where_the_rest_is(checkpoint: Checkpoint) -> str:
    if others := _other_ranks(checkpoint):
        return f"The rest is in the other ranks' files: {listed(others)}."
    return "The rest is in the files that the other ranks saved; if only one rank saved, it was not kept."


def _open_the_folder(checkpoint: Checkpoint) -> str:
    folder = sources.base_name(sources.parent(checkpoint.location))
    return f"Open its folder, {folder}, to see the whole model; exporting the folder merges the ranks into one file."


def _partial(checkpoint: Checkpoint, what: str, keys: list[str], advice: str) -> Finding:
    message = f"{what} {_where_the_rest_is(checkpoint)}"
    return finding("partial-shard", ERROR, message, keys, advice, title="The file holds one rank's part")


def _zero_partition(checkpoint: Checkpoint) -> tuple[str, int] | None:
    """The key of DeepSpeed's slice of the weights, and how many slices there are."""
    state = checkpoint.root.get("optimizer_state_dict") if isinstance(checkpoint.root, dict) else None
    if not isinstance(state, dict):
        return None
    key = next((key for key in _ZERO_PARTITIONS if key in state), None)
    counts = state.get("partition_count")
    count = counts[0] if isinstance(counts, list) and counts else counts
    if key and isinstance(count, int) and 1 < count < 1 << 32:
        return f"optimizer_state_dict.{key}", count
    return None


def _safetensors_slices(checkpoint: Checkpoint) -> list[str]:
    """The tensors of one of the safetensors files that torch.distributed.checkpoint writes, a rank each."""
    metadata = checkpoint.metadata.get(METADATA) if checkpoint.container.loader == "safetensors" else None
    text = metadata.get("DCP_SHARDING_INFO") if isinstance(metadata, dict) else None
    if not isinstance(text, str) or not (slices := json_object(text.encode(errors="replace"))):
        return []
    starts = [each.get("saved_offsets") for each in slices.values() if isinstance(each, dict)]
    # The first rank's slices start at zero, as whole tensors do.
    starts_later = any(isinstance(start, list) and any(start) for start in starts)
    return list(slices) if starts_later or _other_ranks(checkpoint) else []


def find(subject: Subject) -> Iterator[Finding]:
    checkpoint = subject.checkpoint
    if checkpoint.container.has_ranks:
        return
    partial = {
        name: (tensor, parts)
        for name, tensor in checkpoint.tensors
        if tensor.subclass and (parts := _local_parts(tensor)) is not None
        if sum(part.numel for part in parts) < tensor.numel
    }
    if partial:
        name, (whole, parts) = next(iter(partial.items()))
        held = listed([format_shape(part.shape) for part in parts]) or "nothing"
        what = (
            f"The file holds one rank's part of {counted(len(partial), 'tensor')}: "
            f"{listed([name])} has {held} of {format_shape(whole.shape)}."
        )
        can_be_merged = _class_name(whole) == "DTensor" and _other_ranks(checkpoint)
        yield _partial(checkpoint, what, list(partial), _open_the_folder(checkpoint) if can_be_merged else _GATHER)
    elif flat := [name for name, _ in checkpoint.tensors if is_flat_parameter(name)]:
        what = (
            f"The file holds one rank's flat FSDP parameter ({listed(flat)}): a slice of many weights in one vector, "
            "without their names or shapes."
        )
        yield _partial(checkpoint, what, flat, _GATHER)
    elif slices := _safetensors_slices(checkpoint):
        what = f"The file holds one rank's part of a distributed checkpoint ({counted(len(slices), 'tensor')})."
        yield _partial(checkpoint, what, slices, _open_the_folder(checkpoint))
    elif partition := _zero_partition(checkpoint):
        key, count = partition
        what = f"The file holds one rank's part, of {count:,}, of a DeepSpeed ZeRO run's weights and optimizer state."
        yield _partial(checkpoint, what, [key], _open_the_folder(checkpoint))
    elif checkpoint.name.startswith("consolidated.") and _other_ranks(checkpoint):
        what = "The file holds one tensor-parallel rank's part of each of the model's matrices."
        yield _partial(checkpoint, what, [], _open_the_folder(checkpoint))
