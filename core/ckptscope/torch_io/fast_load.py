"""`ckptscope.load`: reads every storage straight into its final memory, then lets torch rebuild the rest."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import _weights_only_unpickler

from ckptscope.base.errors import CkptscopeError, raise_if_exhausted
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents import weights
from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.tensors import Storage, Tensor
from ckptscope.torch_io.copying import require_dtypes, torch_dtype, view_of
from ckptscope.torch_io.destinations import Destination
from ckptscope.torch_io.opening import Loadable, open_whole, require_crcs, require_one_version
from ckptscope.torch_io.storages import Loaded, read_storages
from ckptscope.torch_io.subtrees import join_chunks, pickled


@dataclass(frozen=True)
class Options:
    """What the caller asked of a load without `into`. An empty `select` is the whole file."""

    destination: Destination
    select: str
    verify: bool
    mmap: bool
    encoding: str


def _typed(data: torch.UntypedStorage, dtype: torch.dtype) -> torch.storage.TypedStorage:
    return torch.storage.TypedStorage(wrap_storage=data, dtype=dtype, _internal=True)


def _first_sentence(error: Exception) -> str:
    return str(error).split(". ")[0][:200]


def _unpickle(
    name: str, pickle_data: bytes, keyed: Iterable[tuple[str, Storage]], loaded: Loaded, options: Options
) -> object:
    typed = {key: _typed(loaded[storage], torch_dtype(storage.dtype)) for key, storage in keyed}

    def persistent_load(saved: tuple[Any, ...]) -> torch.storage.TypedStorage:
        key = saved[2]
        storage = typed[key.decode() if isinstance(key, bytes) else str(key)]
        data = storage._untyped_storage
        if not data.nbytes() and isinstance(dtype := getattr(saved[1], "dtype", None), torch.dtype):
            # Only empty tensors may share a storage across dtypes.
            return _typed(data, dtype)
        if len(saved) < 6 or saved[5] is None:
            return storage
        start, count = (number * storage.dtype.itemsize for number in saved[5][1:])
        return _typed(data[start : start + count], storage.dtype)

    unpickler: Any = _weights_only_unpickler.Unpickler(io.BytesIO(pickle_data), encoding=options.encoding)
    unpickler.persistent_load = persistent_load
    # Wrapper subclasses and XLA tensors ask torch's thread-local state for their device.
    shared: Any = torch.serialization._serialization_tls
    shared.map_location = options.destination.device or options.destination.map_location
    try:
        result = unpickler.load()
        torch._utils._validate_loaded_sparse_tensors()
    except UnicodeDecodeError as error:
        raise CkptscopeError(f"{name} has text that is not {options.encoding}; try encoding='latin1'.") from error
    except (RuntimeError, TypeError, ValueError) as error:
        raise_if_exhausted(error)
        raise CkptscopeError(f"torch cannot rebuild {name} ({_first_sentence(error)}); try device='cpu'.") from error
    except pickle.UnpicklingError as error:
        raise CkptscopeError(
            f"weights_only refuses {name} ({_first_sentence(error)}); load only the weights with select=, or run "
            "`ckptscope check` on it, and `ckptscope export --portable` for a copy that loads."
        ) from error
    finally:
        shared.map_location = None
    return result


def _rebuild(checkpoint: Checkpoint, loaded: Loaded, options: Options) -> object:
    if checkpoint.container.main_pickle is not None:
        data = checkpoint.documents[checkpoint.container.main_pickle].data
        keyed = ((storage.key, storage) for storage in checkpoint.storages)
        return _unpickle(checkpoint.name, data, keyed, loaded, options)
    if checkpoint.container.loader == "safetensors":
        return {name: view_of(tensor, loaded[tensor.storage]) for name, tensor in checkpoint.root.items()}
    shards = {file: _rebuild(shard, loaded, options) for file, shard in checkpoint.members.items()}
    tables = {file: shard for file, shard in shards.items() if isinstance(shard, dict)}
    return {name: tables[t.shard][name] for name, t in checkpoint.root.items() if isinstance(t, Tensor)}


def _read(
    checkpoint: Checkpoint, storages: list[Storage], options: Options, selected: list[NamedTensor] | None = None
) -> Loaded:
    places = options.destination.places(checkpoint, storages, selected)
    loaded = read_storages(checkpoint, places, options.destination, mmap=options.mmap)
    require_one_version(checkpoint)
    return loaded


def _load_as_saved(checkpoint: Checkpoint, options: Options) -> object:
    """Runs the file's own pickle."""
    parts = checkpoint.loaded_files
    if any(part.container.main_pickle is None and part.container.loader != "safetensors" for part in parts):
        raise CkptscopeError(
            f"torch.load cannot read a {checkpoint.format} file with weights_only, and nor does this; "
            "fill a model with into=, or run `ckptscope export --portable` first."
        )
    require_dtypes(checkpoint.tensors)
    storages = [storage for part in parts for storage in part.storages]
    return _rebuild(checkpoint, _read(checkpoint, storages, options), options)


def _load_from_records(checkpoint: Checkpoint, options: Options) -> object:
    """For what has no pickle of its own: a subtree, or a distributed checkpoint."""
    selected = weights.select_only(checkpoint, options.select).contents()
    tensors = weights.tensors_in(selected)
    require_dtypes(tensors)
    source = pickled(checkpoint, selected)
    loaded = _read(checkpoint, list(source.storages.values()), options, tensors if options.select else None)
    return _unpickle(checkpoint.name, source.data, source.storages.items(), loaded, options)


def load(file: Loadable, options: Options) -> object:
    """What the file holds, as `torch.load` with `weights_only` would build it."""
    with open_whole(file) as checkpoint:
        if options.verify and options.select:
            selected = weights.select_only(checkpoint, options.select).contents()
            require_crcs(checkpoint, only=weights.tensors_in(selected))
        elif options.verify:
            require_crcs(checkpoint)
        is_distributed = checkpoint.container.is_folder and not checkpoint.container.is_sharded
        if is_distributed:
            join_chunks(checkpoint)
        if is_distributed or options.select or checkpoint.container.has_components:
            return _load_from_records(checkpoint, options)
        return _load_as_saved(checkpoint, options)
