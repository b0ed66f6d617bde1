"""`ckptscope.load`: reads every storage straight into its final memory, then lets torch rebuild the rest."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import _weights_only_unpickler

from ckptscope import system
from ckptscope.checkpoint import Checkpoint
from ckptscope.contents.weights import select
from ckptscope.devices import canonical, is_accelerator
from ckptscope.errors import CkptscopeError, Unreadable, UsageError
from ckptscope.formats import legacy, open_checkpoint
from ckptscope.jobs import Job
from ckptscope.saving.placement import Placement
from ckptscope.saving.results import require_whole
from ckptscope.saving.verify import failed_crcs
from ckptscope.sources import MemorySource, Window
from ckptscope.tensors import Storage, Tensor
from ckptscope.text import listed
from ckptscope.worker.accelerators import Accelerator
from ckptscope.worker.transfer import Transfer

Path = str | os.PathLike[str]
_PICKLED = {"zip": 0, "legacy": legacy.MAIN_PICKLE}


def _open_whole(path: Path, verify: bool) -> Checkpoint:
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError("ckptscope.load takes a path or a URL; for a file object, use torch.load.")
    checkpoint = open_checkpoint(path)
    require_whole(checkpoint)
    if verify:
        storages, records = failed_crcs(checkpoint, Job())
        if storages or records:
            names = [name for name, tensor in checkpoint.tensors if storages.intersection(tensor.storages)]
            raise Unreadable(f"{listed(names + records)} failed the CRC check; get a fresh copy.", "corrupt")
    return checkpoint


def _transfer_for(checkpoint: Checkpoint) -> Transfer:
    return Transfer(cold=not all(system.is_cached(file) for file in checkpoint.files if os.path.isfile(file)))


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise CkptscopeError(f"torch {torch.__version__} has no dtype {name}; use a newer torch.")
    return dtype


def _read_storages(
    storages: list[Storage], places: list[str], transfer: Transfer
) -> dict[Storage, torch.UntypedStorage]:
    for place in filter(is_accelerator, set(places)):
        Accelerator(place)
    loaded = {
        storage: transfer.new(
            storage.open() if storage.nbytes else MemorySource(b""), "cpu" if storage.big_endian else place
        )
        for storage, place in zip(storages, places, strict=True)
    }
    transfer.run()
    for storage, place in zip(storages, places, strict=True):
        if storage.big_endian:
            loaded[storage].untyped_storage().byteswap(_dtype(storage.dtype))
            loaded[storage] = loaded[storage].to(place)
    return {storage: data.untyped_storage() for storage, data in loaded.items()}


def _unpickle(checkpoint: Checkpoint, loaded: dict[Storage, torch.UntypedStorage], device: str | None) -> Any:
    document = checkpoint.documents[_PICKLED[checkpoint.format]]
    typed = {
        storage.key: torch.storage.TypedStorage(
            wrap_storage=loaded[storage], dtype=_dtype(storage.dtype), _internal=True
        )
        for storage in checkpoint.storages
    }

    def persistent_load(saved: tuple[Any, ...]) -> Any:
        storage = typed[str(saved[2])]
        if not storage._untyped_storage.nbytes() and isinstance(dtype := getattr(saved[1], "dtype", None), torch.dtype):
            # Only empty tensors may share a storage across dtypes.
            return torch.storage.TypedStorage(wrap_storage=storage._untyped_storage, dtype=dtype, _internal=True)
        if len(saved) < 6 or saved[5] is None:
            return storage
        start, count = (number * storage.dtype.itemsize for number in saved[5][1:])
        part = storage._untyped_storage[start : start + count]
        return torch.storage.TypedStorage(wrap_storage=part, dtype=storage.dtype, _internal=True)

    unpickler: Any = _weights_only_unpickler.Unpickler(io.BytesIO(document.data), encoding="utf-8")
    unpickler.persistent_load = persistent_load
    # Wrapper subclasses and XLA tensors ask torch's thread-local state for their device.
    torch.serialization._serialization_tls.map_location = device
    try:
        result = unpickler.load()
        torch._utils._validate_loaded_sparse_tensors()
    except (RuntimeError, TypeError, ValueError) as error:
        cause = str(error).split(". ")[0][:200]
        raise CkptscopeError(f"torch cannot rebuild {checkpoint.name} ({cause}); try device='cpu'.") from error
    except pickle.UnpicklingError as error:
        raise CkptscopeError(
            f"weights_only refuses {checkpoint.name} ({str(error).split('. ')[0][:200]}); run `ckptscope check` "
            "on it, and `ckptscope export --portable` for a copy that loads."
        ) from error
    finally:
        torch.serialization._serialization_tls.map_location = None
    return result


def _view(tensor: Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    empty = torch.empty(0, dtype=_dtype(tensor.dtype), device=storage.device)
    return empty.set_(storage, tensor.offset, tensor.shape, tensor.geometry.stride)


def _rebuild(checkpoint: Checkpoint, loaded: dict[Storage, torch.UntypedStorage], device: str | None) -> Any:
    if checkpoint.format in _PICKLED:
        return _unpickle(checkpoint, loaded, device)
    if checkpoint.format == "safetensors":
        return {name: _view(tensor, loaded[tensor.storage]) for name, tensor in checkpoint.root.items()}
    shards = {file: _rebuild(shard, loaded, device) for file, shard in checkpoint.members.items()}
    return {name: shards[t.shard][name] for name, t in checkpoint.root.items() if isinstance(t, Tensor)}


def load(path: Path, device: Any, verify: bool) -> Any:
    with _open_whole(path, verify) as checkpoint:
        parts = list(checkpoint.members.values()) if checkpoint.format == "shards" else [checkpoint]
        if any(part.format not in (*_PICKLED, "safetensors") for part in parts):
            raise CkptscopeError(
                f"torch.load cannot read a {checkpoint.format} file with weights_only, and nor does this; "
                "fill a model with into=, or run `ckptscope export --portable` first."
            )
        target = None if device is None else canonical(str(_as_device(device)))
        placement = Placement(checkpoint, target)
        storages = [storage for part in parts for storage in part.storages]
        places = [canonical(placement.tag(storage)) for storage in storages]
        loaded = _read_storages(storages, places, _transfer_for(checkpoint))
        checkpoint.check_unchanged()
        return _rebuild(checkpoint, loaded, target)


def _as_device(device: Any) -> torch.device:
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"{device!r} is not a device here; write it like 'cpu' or 'cuda:0'.") from None
    if found.index is None and is_accelerator(found.type) and torch.accelerator.is_available():
        return torch.device(found.type, torch.accelerator.current_device_index())
    return found


def _pieces(tensor: Tensor, target: torch.Tensor) -> Iterator[tuple[Tensor, torch.Tensor]]:
    if not tensor.chunks:
        yield tensor, target
    for offsets, sizes, load_chunk in tensor.chunks:
        assert load_chunk
        yield (load_chunk(), target[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))])


def _copy_through_host(tensor: Tensor, target: torch.Tensor) -> None:
    """For another dtype, layout or byte order: one tensor's bytes pass through host memory."""
    assert tensor.storage
    (start, end), transfer = tensor.byte_range, Transfer(cold=False)
    staged = transfer.new(Window(tensor.storage.open(), start, end - start), "cpu").untyped_storage()
    transfer.run()
    if tensor.storage.big_endian:
        staged.byteswap(_dtype(tensor.dtype))
    view = _view(Tensor(tensor.dtype, tensor.shape, tensor.geometry.stride), staged)
    flags = tensor.flags or {}
    view = view.conj() if flags.get("conj") else view
    target.copy_(-view if flags.get("neg") else view)


def _saved_tensors(checkpoint: Checkpoint, prefix: str) -> dict[str, Tensor]:
    return dict(select(checkpoint, prefix, enter_models=False).tensors())


def _check_fit(saved: dict[str, Tensor], state: dict[str, Any], strict: bool) -> None:
    filled = {id(target) for name, target in state.items() if name in saved}
    if not filled:
        raise CkptscopeError(f"No key of the model is in the file, which has {listed(list(saved))}; give a prefix=.")
    # BatchNorm gained this counter in torch 0.4.1, and load_state_dict lets older files lack it.
    filled |= {id(target) for name, target in state.items() if name.endswith("num_batches_tracked")}
    faults = {
        "missing from the file": [n for n, t in state.items() if strict and id(t) not in filled],
        "not in the model": [name for name in saved if strict and name not in state],
    }
    common = [(name, saved[name], state[name]) for name in saved if name in state]
    if lazy := [name for name, _, target in common if torch.nn.parameter.is_lazy(target)]:
        raise CkptscopeError(f"{listed(lazy)} has no shape yet; run the model once, or use load_state_dict.")
    faults["of another shape"] = [name for name, tensor, target in common if tuple(target.shape) != tensor.shape]
    faults["on meta, with no memory to fill"] = [name for name, _, target in common if target.is_meta]
    faults["not plain tensors"] = [
        name
        for name, tensor, target in common
        if tensor.recipe or target.layout != torch.strided or target.is_quantized
    ]
    if found := [f"{why}: {listed(names)}" for why, names in faults.items() if names]:
        raise CkptscopeError(
            f"The model was left as it was, since some keys are {'; '.join(found)}. "
            "`ckptscope check --model` explains such differences."
        )


def fill(path: Path, model: torch.nn.Module, device: Any, prefix: str, strict: bool, verify: bool) -> Any:
    if device is not None or not isinstance(model, torch.nn.Module):
        raise UsageError("into= takes an nn.Module and fills it where it is; move it first, and pass no device.")
    with _open_whole(path, verify) as checkpoint, torch.no_grad():
        saved = _saved_tensors(checkpoint, prefix)
        whole_state = model.state_dict(keep_vars=True)
        if extra := [name for name in whole_state if name.endswith("_extra_state")]:
            raise CkptscopeError(f"into= cannot restore {listed(extra)}; use load_state_dict(ckptscope.load(path)).")
        state = {name: value for name, value in whole_state.items() if isinstance(value, torch.Tensor)}
        _check_fit(saved, state, strict)
        transfer = _transfer_for(checkpoint)
        # Of two names for one parameter the last wins, as in load_state_dict.
        for name, whole in {id(t): (name, t) for name, t in state.items() if name in saved and t.numel()}.values():
            for tensor, target in _pieces(saved[name], whole.detach()):
                storage = tensor.storage
                same = tensor.geometry.contiguous and target.is_contiguous() and target.dtype == _dtype(tensor.dtype)
                if storage and same and not (storage.big_endian or tensor.flags or target.is_conj()):
                    transfer.fill(Window(storage.open(), tensor.byte_range[0], tensor.nbytes), target)
                else:
                    _copy_through_host(tensor, target)
        transfer.run()
        torch.autograd.graph.increment_version([t for t in state.values() if not t.is_inference()])
        checkpoint.check_unchanged()
    return model.state_dict()
