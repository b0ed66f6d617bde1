"""Turns a part of a checkpoint into a pickle of its own, so that torch never meets the rest."""

from __future__ import annotations

import copy
import functools
from typing import NamedTuple

from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.tensors import Storage, Tensor
from ckptscope.pickles import writer
from ckptscope.torch_io.storages import Assembled


class Pickled(NamedTuple):
    """A pickle, and the storages that it refers to, by the keys that it uses."""

    data: bytes
    storages: dict[str, Storage]


def join_chunks(checkpoint: Checkpoint) -> None:
    """Replaces each distributed tensor of the checkpoint with a plain one, whose storage is `Assembled`."""
    saved_whole = {id(member.root) for member in checkpoint.members.values()}

    @functools.cache  # Tied tensors stay tied.
    def assembled(tensor: Tensor) -> Tensor:
        return Tensor(tensor.dtype, tensor.shape, storage=Assembled(tensor))

    def joined(value: object) -> object:
        if id(value) in saved_whole:
            return value
        if isinstance(value, Tensor):
            return assembled(value) if value.kind == "chunked" else value
        if isinstance(value, dict):
            table = copy.copy(value)
            table.update((key, joined(item)) for key, item in value.items())
            return table
        if isinstance(value, list):
            return [joined(item) for item in value]
        return tuple(map(joined, value)) if type(value) is tuple else value

    checkpoint.root = joined(checkpoint.root)
    del checkpoint.index  # It names the tensors that were replaced.


def pickled(checkpoint: Checkpoint, value: object) -> Pickled:
    """`value` is made of the checkpoint's records."""
    # The writer renumbers the storages that it meets, but the file still knows them by their old keys.
    keys = {storage: storage.key for each in checkpoint.family() for storage in each.storages}
    keys |= {storage: storage.key for _, tensor in checkpoint.tensors for storage in tensor.storages}
    data, storages = writer.dumps(value)
    by_new_key = {storage.key: storage for storage in storages}
    for storage, key in keys.items():
        storage.key = key
    return Pickled(data, by_new_key)
