"""Gives each storage of a load its memory and its bytes."""

from __future__ import annotations

import os
from collections.abc import Iterator

import torch

from ckptscope.base import system
from ckptscope.base.errors import damaged
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.tensors import Storage, Tensor
from ckptscope.storage.sources import ByteSource, MemorySource
from ckptscope.torch_io.copying import copy_into, torch_dtype
from ckptscope.torch_io.destinations import Destination, moved, saved_tag
from ckptscope.torch_io.transfer import Transfer

Loaded = dict[Storage, torch.UntypedStorage]
# How much waits on the host for a `map_location` function, which may be sending it all to a device.
_BATCH_BYTES = 32 << 20


class Assembled(Storage):
    """The storage that a distributed tensor has once its chunks are put together."""

    def __init__(self, chunked: Tensor) -> None:
        super().__init__("assembled", chunked.dtype, chunked.nbytes, None)
        self.chunked, self.present = chunked, chunked.nbytes


def is_cold(checkpoint: Checkpoint) -> bool:
    """Whether reading it is known to have to wait for a disk."""
    return any(system.is_cached(file) is False for file in checkpoint.files if os.path.isfile(file))


def _bytes_of(storage: Storage) -> ByteSource:
    source = storage.open() if storage.nbytes else MemorySource(b"")
    if source.size != storage.nbytes:
        raise damaged(f"storage {storage.key!r} is not of the size that the pickle declares")
    return source


def _map(path: str) -> torch.Tensor:
    try:
        return torch.from_file(path, shared=False, size=os.path.getsize(path), dtype=torch.uint8, device="cpu")
    except RuntimeError:
        if not system.LINUX:
            raise
    # Linux refuses torch's kind of mapping for a file that is larger than the RAM and swap.
    return torch.frombuffer(system.map_unreserved(path), dtype=torch.uint8)


def _mapped_file(checkpoint: Checkpoint) -> torch.UntypedStorage | None:
    """A private mapping, so that no write reaches the file. None unless it is one plain, local zip."""
    if checkpoint.no_mmap or checkpoint.is_wrapped or checkpoint.blobs or checkpoint.container.is_folder:
        return None
    if len(checkpoint.files) != 1 or not os.path.isfile(checkpoint.files[0]):
        return None
    mapping = _map(checkpoint.files[0])
    for source in checkpoint.sources:
        source.check_in_place()  # It was mapped by name, which a newer file may have taken.
    return mapping.untyped_storage()


def _start_reading(
    storage: Storage, place: str, transfer: Transfer, mapping: torch.UntypedStorage | None
) -> torch.UntypedStorage:
    if place == "meta":
        return torch.UntypedStorage(storage.nbytes, device="meta")
    if isinstance(storage, Assembled):
        whole = torch.empty(storage.chunked.shape, dtype=torch_dtype(storage.dtype), device=place)
        copy_into(storage.chunked, whole, transfer)
        return whole.untyped_storage()
    source = _bytes_of(storage)
    if storage.big_endian:
        return transfer.new(source, "cpu").untyped_storage()
    if mapping is not None and place == "cpu" and (local := source.descriptor()):
        part: torch.UntypedStorage = mapping[local[1] : local[1] + source.size]
        return part
    # Half of all safetensors files start their data at 8 modulo 16, which suits all but complex128.
    # `view_as_complex` makes that of float64, and torch then crashes.
    alignment = 16 if storage.dtype in ("float64", "complex128") else 8
    return transfer.new(source, place, alignment).untyped_storage()


def _read(places: dict[Storage, str], mapping: torch.UntypedStorage | None, *, cold: bool) -> Loaded:
    with Transfer(cold) as transfer:
        loaded = {storage: _start_reading(storage, place, transfer, mapping) for storage, place in places.items()}
        transfer.run()
    for storage, place in places.items():
        if storage.big_endian and place != "meta":
            loaded[storage].byteswap(torch_dtype(storage.dtype))
            if place != "cpu":
                loaded[storage] = loaded[storage].to(device=torch.device(place))
    return loaded


def _batches(places: dict[Storage, str]) -> Iterator[dict[Storage, str]]:
    batch, size = dict[Storage, str](), 0
    for storage, place in places.items():
        if batch and size + storage.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
        batch[storage] = place
        size += storage.nbytes
    yield batch


def read_storages(
    checkpoint: Checkpoint, places: dict[Storage, str], destination: Destination, *, mmap: bool
) -> Loaded:
    """Reads these storages, and no others, to the `places` that `destination` gave."""
    cold = is_cold(checkpoint)
    mapping = _mapped_file(checkpoint) if mmap else None
    if destination.mover is None:
        return _read(places, mapping, cold=cold)
    loaded: Loaded = {}
    for batch in _batches(places):
        on_host = _read(batch, mapping, cold=cold)
        for storage in batch:
            loaded[storage] = moved(destination.mover, on_host.pop(storage), saved_tag(storage))
    return loaded
