"""Makes one chunked tensor of the parts that several open files have."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckptscope.base.errors import damaged
from ckptscope.model.layouts import boxes_of_run
from ckptscope.model.tensors import Chunk, Tensor
from ckptscope.storage.sources import Window

Shape = tuple[int, ...]
_MOST_BYTES_COMPARED = 1 << 20
_SCALAR_CODES = {"float32": "f", "float64": "d", "int32": "i", "int64": "q"}


class Run(NamedTuple):
    """Consecutive elements of a rank's flat vector, which is None if it is lost."""

    rank: int
    vector: Tensor | None
    start: int
    length: int


class Part(NamedTuple):
    """A rank's box of a tensor. `tensor` is None if it is lost."""

    rank: int
    tensor: Tensor | None
    offsets: Shape


def is_plain(value: object) -> bool:
    """Whether it is a tensor whose elements lie in a storage as they are."""
    return isinstance(value, Tensor) and value.kind == "dense" and value.storage is not None


def lost(dtype: str, shape: Sequence[int]) -> Tensor:
    tensor = Tensor(dtype, shape)
    tensor.kind = "chunked"
    if tensor.numel:
        tensor.chunks = (Chunk((0,) * len(shape), tensor.shape, None),)
    return tensor


def _of_chunks(dtype: str, shape: Sequence[int], chunks: list[Chunk], ranks: list[int]) -> Tensor:
    tensor = Tensor(dtype, shape)
    if sum(math.prod(chunk.sizes) for chunk in chunks) != tensor.numel:
        return lost(dtype, shape)
    tensor.kind, tensor.chunks = "chunked", tuple(chunks)
    distinct = sorted(set(ranks))
    if len(distinct) == 1:
        tensor.shard = f"rank {distinct[0]}"
    elif distinct:
        is_range = distinct[-1] - distinct[0] == len(distinct) - 1
        tensor.shard = f"ranks {distinct[0]} to {distinct[-1]}" if is_range else f"{len(distinct)} ranks"
    return tensor


def from_parts(dtype: str, shape: Sequence[int], parts: Iterable[Part]) -> Tensor:
    """The parts must not overlap. Unless they fill the shape, the tensor counts as missing."""
    chunks, ranks = [], []
    for rank, tensor, offsets in parts:
        if tensor and tensor.numel and not tensor.missing:
            chunks.append(Chunk(offsets, tensor.shape, tensor.copy, tensor.storage))
            ranks.append(rank)
    return _of_chunks(dtype, shape, chunks, ranks)


def from_one_rank(rank: int, tensor: Tensor, dtype: str | None = None) -> Tensor:
    """Like the merged tensors beside it, it is on no device and has no storage in common with another."""
    if not is_plain(tensor):
        return tensor
    return from_parts(dtype or tensor.dtype, tensor.shape, [Part(rank, tensor, (0,) * len(tensor.shape))])


def from_runs(dtype: str, shape: Shape, runs: Iterable[Run]) -> Tensor:
    """The runs hold the tensor's elements in row-major order."""
    chunks, ranks, done = [], [], 0
    for rank, vector, start, length in runs:
        if vector is None:
            return lost(dtype, shape)
        if not is_plain(vector) or not vector.geometry.contiguous or vector.flags:
            raise damaged("a rank's part of the weights is not one plain vector")
        offset = vector.offset + start
        if Tensor(vector.dtype, (length,), None, offset, vector.storage).missing:
            return lost(dtype, shape)
        for offsets, sizes in boxes_of_run(shape, done, done + length):
            view = functools.partial(Tensor, vector.dtype, sizes, None, offset, vector.storage)
            chunks.append(Chunk(offsets, sizes, view, vector.storage))
            offset += math.prod(sizes)
        ranks.append(rank)
        done += length
    return _of_chunks(dtype, shape, chunks, ranks)


def _bytes_of(tensor: Tensor) -> bytes:
    assert tensor.storage
    return Window(tensor.storage.open(), tensor.byte_range[0], tensor.nbytes).read(0, tensor.nbytes)


def _own_crc(tensor: Tensor) -> int:
    """0 unless the tensor is all of a storage that has one."""
    storage = tensor.storage
    return storage.crc if storage and tensor.nbytes == storage.nbytes and tensor.geometry.span == tensor.numel else 0


def are_equal(first: Tensor, second: Tensor) -> bool | None:
    """Goes by the recorded CRCs, or else by the bytes of small tensors. None where neither can tell."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if not first.numel:
        return True
    if not is_plain(first) or not is_plain(second) or first.missing or second.missing:
        return None
    if first.geometry.stride == second.geometry.stride and _own_crc(first) and _own_crc(second):
        return _own_crc(first) == _own_crc(second)
    if first.nbytes <= _MOST_BYTES_COMPARED and first.geometry.contiguous and second.geometry.contiguous:
        return _bytes_of(first) == _bytes_of(second)
    return None


def count_in(value: object) -> int | None:
    """A step count, which may have been saved as a number or as a tensor."""
    if isinstance(value, Tensor):
        code = _SCALAR_CODES.get(value.dtype)
        if not code or not value.storage or not is_plain(value) or value.numel != 1 or value.missing:
            return None
        (value,) = struct.unpack((">" if value.storage.big_endian else "<") + code, _bytes_of(value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, int) and 0 <= value < 1 << 63 else None
