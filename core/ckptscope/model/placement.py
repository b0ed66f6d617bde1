"""Decides the new device of each thing in a checkpoint, and what has to stay on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

from ckptscope.base.errors import CkptscopeError, UsageError
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.entries import key_once_loaded
from ckptscope.model.contents.index import Index
from ckptscope.model.contents.places import named_devices
from ckptscope.model.contents.quantization import beside_torch_quantized
from ckptscope.model.contents.roles import is_rng_state, is_step_count, optimizer_state
from ckptscope.model.contents.script_code import packs_sequences, replace_code_literals
from ckptscope.model.devices import canonical, is_accelerator, kind_of, parse_target
from ckptscope.model.parallel import Parallel
from ckptscope.model.records import Device
from ckptscope.model.tensors import Chunk, Storage, Tensor

_NO_DOUBLES = "MPS has no float64"


def _host_reasons(index: Index) -> Iterator[tuple[Tensor, str]]:
    with_quantized = beside_torch_quantized(index)
    of_optimizers = optimizer_state(index)
    for name, tensor in index.tensors:
        if tensor.dtype == "uint8" and is_rng_state(name, tensor):
            yield tensor, "RNG state can only be restored from a CPU tensor"
        elif tensor in of_optimizers and is_step_count(name, tensor):
            yield tensor, "an optimizer's step count is read on the CPU at every step"
        elif tensor in with_quantized:
            yield tensor, "it belongs with quantized weights, whose kernels exist only for the CPU"


class Placement:
    """`to` is the target of every device that `mapping` does not name; with neither, nothing moves.

    `rebuilding` says that tensors will be made afresh, rather than by the file's own pickle.
    `by_storage` gives some storages a target of their own, whatever device they were saved on.
    `present` are the devices that `mapping` may name, where those are more than this file's.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        to: str | None,
        mapping: Mapping[str, str] | None = None,
        rebuilding: bool = False,
        by_storage: Mapping[Storage, str] | None = None,
        present: list[str] | None = None,
    ) -> None:
        self._checkpoint, self._rebuilding = checkpoint, rebuilding
        self._to = None if to is None else parse_target(to)
        self._mapping = {old.strip().lower(): parse_target(new) for old, new in (mapping or {}).items()}
        self._by_storage = by_storage or {}
        self.targets = {*self._mapping.values(), *self._by_storage.values(), *filter(None, [self._to])}
        self._target_of: dict[str, str] = {}
        self._reasons: dict[Storage, str] = {}
        self._reasons_of_chunked: dict[tuple[Chunk, ...], str] = {}
        if self._mapping:
            self._check_mapping(named_devices(checkpoint) if present is None else present)
        if self.targets - {"cpu"}:
            files = (checkpoint, *self.rank_files)
            for tensor, why in (reason for file in files for reason in _host_reasons(file.index)):
                if tensor.storage:
                    self._reasons[tensor.storage] = why
                elif tensor.chunks:
                    self._reasons_of_chunked[tensor.chunks] = why
            for name, tensor in checkpoint.tensors:
                if tensor.recipe and tensor.dtype == "float64" and self.target(tensor.device or "cpu") == "mps":
                    raise CkptscopeError(f"{name} is a {tensor.kind} tensor, and {_NO_DOUBLES}; choose another device.")

    @property
    def rank_files(self) -> list[Checkpoint]:
        """These hold more than their merge does, and a remap places all of it."""
        checkpoint = self._checkpoint
        return list(checkpoint.members.values()) if checkpoint.container.has_ranks and not self._rebuilding else []

    def check_keys_stay_distinct(self) -> None:
        for name, keys in self._checkpoint.index.device_keys.items():
            if len({key_once_loaded(key, self.value) for key in keys}) < len(keys):
                raise CkptscopeError(
                    f"{name or 'The file'} is keyed by device, and two keys would become one, losing an entry; "
                    "give each device its own target with --map, or export it."
                )

    def _check_mapping(self, present: list[str]) -> None:
        for old in self._mapping:
            if not any(old in (device, canonical(device), kind_of(device)) for device in present):
                raise UsageError(f"The file has nothing on {old!r}; it names {', '.join(present) or 'no device'}.")

    def target(self, device: str) -> str:
        """Where the user asked for things on `device` to go."""
        if device not in self._target_of:
            self._target_of[device] = self._find_target(device)
        return self._target_of[device]

    def _find_target(self, device: str) -> str:
        if kind_of(device) == "meta":
            return device
        for spelling in (device, canonical(device), kind_of(device)) if self._mapping else ():
            if spelling in self._mapping:
                return self._mapping[spelling]
        return self._to or device

    def held_back(self, storage: Storage, dtype: str | None = None) -> str:
        """Why a storage ends on the CPU although its target is not the CPU; empty if it does not."""
        device = storage.device or "cpu"
        target = self._by_storage.get(storage) or self.target(device)
        if target == "cpu":
            return ""
        if target == "mps" and (dtype or storage.dtype) in ("float64", "complex128"):
            return _NO_DOUBLES
        if storage.host_only_as_pickled and not self._rebuilding:
            return storage.host_only_as_pickled
        return (storage.host_only or self._reasons.get(storage, "")) if device == "cpu" else ""

    def joined_on_host(self, tensor: Tensor) -> str:
        """Like `held_back`, for a chunked tensor, which has no storage until it is put together."""
        return self._reasons_of_chunked.get(tensor.chunks, "") if self._reasons_of_chunked else ""

    def tag(self, storage: Storage, dtype: str | None = None) -> str:
        """`dtype` is what the storage is being cast to."""
        target = self._by_storage.get(storage) or self.target(storage.device or "cpu")
        return "cpu" if target == "cpu" or self.held_back(storage, dtype) else target

    def value(self, device: Device) -> str:
        target = self.target(device.text)
        # A generator's state fits one kind of device only.
        return device.text if device.of_generator and kind_of(target) != kind_of(device.text) else target

    @functools.cached_property
    def _traced_on_accelerator(self) -> bool:
        return any(map(is_accelerator, named_devices(self._checkpoint)))

    def keeps_moves_to_cpu(self, source: bytes) -> bool:
        """Traced on the CPU, `x.cpu()` looks like `x.to(y.device)`; but packing needs its lengths there."""
        return self._traced_on_accelerator or packs_sequences(source)

    def code(self, source: bytes) -> bytes:
        return replace_code_literals(source, self.target, self.keeps_moves_to_cpu(source))

    def parallel(self, wrapper: Parallel) -> list[str]:
        targets = list(dict.fromkeys(map(self.target, wrapper.devices)))
        if not wrapper.ids:
            return [kind_of(target) for target in targets]
        if targets[0] == "cpu":
            return ["cpu"] if wrapper.kind_text else []
        return [f"{t}:0" if t == "mps" else t for t in targets if kind_of(t) == kind_of(targets[0])]
