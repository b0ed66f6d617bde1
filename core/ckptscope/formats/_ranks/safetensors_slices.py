"""What torch.distributed.checkpoint's HuggingFaceStorageWriter saves: safetensors files with each rank's slices.

A file says where its slices start, but neither the whole shapes nor how many ranks there were.
"""

from __future__ import annotations

import itertools
import math
import re

from ckptscope.base.errors import Unreadable
from ckptscope.base.parsing import json_object
from ckptscope.base.text import counted, listed, shorten
from ckptscope.formats._probe import Probe
from ckptscope.formats._ranks.joining import Part, Shape, from_parts, lost
from ckptscope.formats._ranks.rank_set import RankSet, table, unmergeable
from ckptscope.formats.safetensors import METADATA
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.format import Format
from ckptscope.model.tensors import Tensor

FORMAT = Format(
    "distributed-safetensors",
    no_remap="safetensors records no devices, so there is nothing to remap. "
    "You can merge the ranks into one .pth on a chosen device, by exporting it.",
    is_folder=True,
    is_flat=True,
    records_devices=False,
    has_ranks=True,
)
# The first number is the rank's, counted from 1.
_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_SLICES = "DCP_SHARDING_INFO"
_WHAT = "a distributed checkpoint in safetensors"
_STEP = "Move out any files of another save"


def _file_name(rank: int, number: int, total: int) -> str:
    return f"shard-{rank + 1:05d}-model-{number:05d}-of-{total:05d}.safetensors"


def _add_parts(files: RankSet, member: Checkpoint, rank: int, parts: dict[str, list[Part]]) -> None:
    metadata = table(member.metadata.get(METADATA))
    slices = json_object(str(metadata.get(_SLICES)).encode(errors="replace")) or {}
    for name, tensor in member.tensors:
        offsets = table(slices.get(name)).get("saved_offsets")
        if not isinstance(offsets, list) or len(offsets) != len(tensor.shape):
            raise unmergeable(files.probe, _WHAT, f"{member.name} does not say where {shorten(name)} lies", _STEP)
        parts.setdefault(name, []).append(Part(rank, tensor, Tensor("uint8", offsets).shape))
    kept = table(files.checkpoint.metadata.setdefault(METADATA, {}))
    kept.update((key, text) for key, text in metadata.items() if key not in (_SLICES, "DCP_VERSION"))


def _edges(boxes: list[tuple[Shape, Shape]], axis: int) -> list[tuple[int, int]]:
    """The distinct starts and lengths along one axis, in order."""
    return sorted({(offsets[axis], sizes[axis]) for offsets, sizes in boxes})


class _Slices:
    """One tensor's parts, which DTensor cuts along a grid."""

    def __init__(self, parts: list[Part]) -> None:
        tensors = [(part, part.tensor) for part in parts if part.tensor]
        self.dtype, axes = tensors[0][1].dtype, range(len(tensors[0][1].shape))
        self.parts = [part for part, tensor in tensors if tensor.numel]
        self.is_consistent = all((t.dtype, len(t.shape)) == (self.dtype, len(axes)) for _, t in tensors)
        if not self.is_consistent:
            return
        boxes = [(part.offsets, tensor.shape) for part, tensor in tensors if tensor.numel]
        edges = [_edges(boxes, axis) for axis in axes]
        self.shape = [sum(each[-1]) for each in edges] if boxes else list(tensors[0][1].shape)
        steps = [pair for each in edges for pair in itertools.pairwise(each)]
        self.is_consistent = len(set(boxes)) == len(boxes) and all(sum(a) <= b[0] for a, b in steps)
        self.has_holes = sum(math.prod(sizes) for _, sizes in boxes) < math.prod(self.shape)
        split = [each for each in edges if len(each) > 1]
        # Only the last part of a row of parts can be shorter than the first.
        self.shows_its_end = len(split) == 1 and len(split[0]) == len(boxes) and split[0][-1][1] < split[0][0][1]


def _report_absent(files: RankSet, present: set[tuple[int, int]], ranks: int, total: int) -> None:
    absent = {}
    for rank in range(ranks):
        if number := next((number for number in range(1, total + 1) if (rank, number) not in present), None):
            absent[rank] = _file_name(rank, number, total)
    if ranks == 1 and not absent:
        remark = "The files do not say how many ranks there were; if there was only one, open its file by itself."
        files.report_absent({1: _file_name(1, 1, total)}, remark=remark)
    files.report_absent(absent)


def _merged(files: RankSet, parts: dict[str, list[Part]], ranks: int) -> dict[str, Tensor]:
    slices = {name: _Slices(held) for name, held in parts.items()}
    if odd := [name for name, each in slices.items() if not each.is_consistent]:
        raise unmergeable(files.probe, _WHAT, f"the ranks' slices of {listed(odd)} overlap or disagree", _STEP)
    if files.checkpoint.problems:
        # A lost file may have had the end of any tensor, so no shape is certain.
        return {name: lost(each.dtype, each.shape) for name, each in slices.items()}
    if holed := [name for name, each in slices.items() if each.has_holes]:
        next_file = _file_name(ranks, 1, 1).partition("model")[0]
        message = f"No file has some parts of {listed(holed)}, so rank {ranks} ({next_file}*) is probably missing."
        files.report("missing-shard", message, files.probe.name)
        return {name: lost(each.dtype, each.shape) for name, each in slices.items()}
    if not any(each.shows_its_end and len(each.parts) == ranks for each in slices.values()):
        message = (
            f"The files do not say how many ranks saved them. The shapes are those of the {counted(ranks, 'rank')} "
            "here, and are too small if there were more."
        )
        files.report("unknown-rank-count", message, files.probe.name, "note")
    return {name: from_parts(each.dtype, each.shape, each.parts) for name, each in slices.items()}


def read(probe: Probe, names: list[str]) -> Checkpoint | None:
    matches = [match for match in map(_FILE.fullmatch, names) if match and int(match[1])]
    if not matches:
        return None
    if len({match[3] for match in matches}) > 1:
        raise unmergeable(probe, _WHAT, "its files are numbered as those of two saves", _STEP)
    present = {(int(match[1]) - 1, int(match[2])): match[0] for match in matches}
    ranks = max(present)[0] + 1
    with RankSet(probe, FORMAT) as files:
        parts: dict[str, list[Part]] = {}
        for (rank, _), name in sorted(present.items()):
            if member := files.open(name, rank):
                _add_parts(files, member, rank, parts)
        if not files.checkpoint.members:
            raise Unreadable(files.checkpoint.problems[0].message, "missing-shard")
        _report_absent(files, set(present), ranks, int(matches[0][3]))
        return files.finish(_merged(files, parts, ranks), names)
