"""`info`: what a checkpoint holds."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from ckptscope.api.opening import Source, opened
from ckptscope.base.codec import RARE
from ckptscope.base.jobs import Job
from ckptscope.base.resources import guarded
from ckptscope.model.checkpoint import Checkpoint, Problem
from ckptscope.model.contents.entries import describe
from ckptscope.model.contents.index import dotted
from ckptscope.model.contents.places import Place, other_places
from ckptscope.model.contents.summary import Summary, saved_devices, summarise
from ckptscope.model.integrity import damage
from ckptscope.model.tensors import Tensor

if TYPE_CHECKING:
    from ckptscope.model.folders import Companion
    from ckptscope.model.quantized.weight import Weight


class ChunkInfo(NamedTuple):
    """One rank's part of a distributed tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class TensorInfo:
    """One tensor under one of its names. Tensors with the same `storage` share their bytes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    device: str | None
    nbytes: int
    storage: str | None
    storage_bytes: int | None
    kind: str = field(default="dense", metadata=RARE)
    missing: bool = field(default=False, metadata=RARE)
    shard: str = field(default="", metadata=RARE)
    chunks: tuple[ChunkInfo, ...] = field(default=(), metadata=RARE)


class CompanionInfo(NamedTuple):
    """A saved state beside a folder's weights. `file` is its path in the folder, and `role` what it is for.

    `problem` says why it cannot be read, or what it lacks. It is empty for a whole file.
    """

    file: str
    role: str
    format: str = ""
    file_bytes: int = 0
    devices: tuple[str, ...] = ()
    problem: str = ""
    tensors: tuple[TensorInfo, ...] = ()


class QuantizedWeight(NamedTuple):
    """What several of a file's tensors, whose names are in `stored`, stand for together.

    `name`, `shape` and `dtype` are those of the decoded weight. `obstacle` says why it cannot be decoded, if so.
    """

    name: str
    scheme: str
    details: str
    shape: tuple[int, ...]
    dtype: str
    parameters: int
    nbytes: int
    stored: tuple[str, ...]
    obstacle: str


@dataclass(frozen=True, kw_only=True)
class Info(Summary):
    """A checkpoint's summary, the devices that it names outside its tensors, its metadata and its tensors.

    A folder's `tensors` are its weights. `companions` are its other states, and `components` a pipeline's models.
    """

    other_devices: tuple[Place, ...]
    metadata: dict[str, dict[str, str]]
    problems: tuple[Problem, ...]
    companions: tuple[CompanionInfo, ...] = ()
    components: tuple[str, ...] = field(default=(), metadata=RARE)
    quantized: tuple[QuantizedWeight, ...] = field(default=(), metadata=RARE)
    tensors: tuple[TensorInfo, ...] = ()


def describe_tensor(name: str, tensor: Tensor) -> TensorInfo:
    storage = tensor.storage
    return TensorInfo(
        name=name,
        dtype=(tensor.encoding and tensor.layout.scheme) or tensor.dtype,
        shape=tensor.shape,
        device=tensor.device,
        nbytes=tensor.nbytes,
        storage=storage.key if storage else None,
        storage_bytes=storage.nbytes if storage else None,
        kind=tensor.kind,
        missing=tensor.missing,
        shard=tensor.shard,
        chunks=tuple(ChunkInfo(chunk.offsets, chunk.sizes) for chunk in tensor.chunks),
    )


def _describe_companion(companion: Companion) -> CompanionInfo:
    if (state := companion.checkpoint) is None:
        return CompanionInfo(companion.file, companion.role, problem=str(companion.error))
    return CompanionInfo(
        companion.file,
        companion.role,
        format=state.format,
        file_bytes=state.size,
        devices=saved_devices(state),
        problem=damage(state),
        tensors=tuple(describe_tensor(name, tensor) for name, tensor in state.tensors),
    )


def _describe_weight(weight: Weight) -> QuantizedWeight:
    return QuantizedWeight(
        name=weight.name,
        scheme=weight.scheme.name,
        details=weight.scheme.details,
        shape=weight.tensor.shape,
        dtype=weight.tensor.dtype,
        parameters=weight.tensor.numel,
        nbytes=weight.nbytes,
        stored=tuple(dotted(weight.owner, key) for key in weight.stored),
        obstacle=weight.scheme.obstacle,
    )


def describe_all_but_tensors(checkpoint: Checkpoint) -> Info:
    """Apart, since the command line prints a million tensors without making a record of each."""
    metadata = {
        name: {key: value if isinstance(value, str) else describe(value) for key, value in table.items()}
        for name, table in checkpoint.metadata.items()
        if isinstance(table, dict)
    }
    folder = checkpoint.folder
    return Info(
        **vars(summarise(checkpoint)),
        other_devices=tuple(other_places(checkpoint)),
        metadata=metadata,
        problems=(*checkpoint.problems, *(folder.problems if folder else ())),
        companions=tuple(map(_describe_companion, folder.companions())) if folder else (),
        components=tuple(folder.components) if folder else (),
        quantized=tuple(map(_describe_weight, checkpoint.quantized)),
    )


@guarded()
def info(path: Source, *, alone: bool = False) -> Info:
    """Lists every tensor's saved device, dtype, shape and size, as `ckptscope info` does.

    Args:
        path: A file, a folder of shards, a URL, or an open checkpoint.
        alone: Open a shard without the rest of its set.

    Returns:
        An `Info`, which holds no file open.

    Example:
        print(ckptscope.info("model.pth").devices)
    """
    with opened(path, Job(), alone=alone) as checkpoint:
        tensors = tuple(describe_tensor(name, tensor) for name, tensor in checkpoint.tensors)
        return replace(describe_all_but_tensors(checkpoint), tensors=tensors)
