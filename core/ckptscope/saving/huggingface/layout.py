"""Lays out and writes the folder: shards, an index, and the model's other files."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Callable

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.jobs import Job
from ckptscope.formats.safetensors import METADATA
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import NamedTensor, dotted
from ckptscope.model.contents.weights import ties, wrapper_prefix
from ckptscope.model.crcs import CrcWatch
from ckptscope.model.dtypes import bytes_of
from ckptscope.model.pretrained import CONFIG
from ckptscope.model.repairs import Repairs
from ckptscope.saving.atomic import atomic_file, copy_file
from ckptscope.saving.huggingface import sharding
from ckptscope.saving.huggingface.config import Config
from ckptscope.saving.huggingface.options import shard_limit
from ckptscope.saving.huggingface.origin import ADAPTER_CONFIG, QUANTIZATION_FILES, Origin, Origins, home_of
from ckptscope.saving.huggingface.tied import tied_again_on_load
from ckptscope.saving.ledger import Ledger, Reason
from ckptscope.saving.safetensors_writer import TIES_ARE_COPIED, SafetensorsLayout
from ckptscope.saving.verify import check_exported
from ckptscope.storage import sources
from ckptscope.storage.sources import ByteSource, MemorySource

_TIED = Reason("Left out, being tied to a tensor that is saved; from_pretrained ties it again", is_asked=True)
_NOT_CARRIED = Reason("Not copied, being training state, other weights or a subfolder", is_asked=True)
_OF_QUANTIZATION = Reason("Not copied, since the weights are no longer quantized", is_asked=True)
_LOST = Reason("Not copied, being a broken link, a nested folder or too large for a tokenizer")
_NO_CONFIG = f"No model's {CONFIG} lies beside the source; save yours into the folder, as from_pretrained needs it"
# PEFT and diffusers read no shards of an adapter.
_NEVER_SHARDED = ("adapter_model", "pytorch_lora_weights")
_HEADER_BYTES = 40


class FolderLayout:
    """`tensors` are those that it holds. A pipeline's components each get their subfolder again."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tensors: list[NamedTensor],
        new_dtype: Callable[[NamedTensor], str],
        repairs: Repairs,
        ledger: Ledger,
    ) -> None:
        if not tensors:
            raise CkptscopeError("The copy has no tensor, so it is no model; save a .pth instead.")
        self._repairs, self._ledger = repairs, ledger
        self._dtypes = {named.tensor: new_dtype(named) for named in tensors}
        kept = checkpoint.metadata.get(METADATA)
        # transformers refuses a file that says any other format.
        self._metadata = {**(kept if isinstance(kept, dict) else {}), "format": "pt"}
        self._shards: dict[str, tuple[SafetensorsLayout, list[NamedTensor]]] = {}
        self._files: dict[str, ByteSource] = {}
        if repairs.to not in (None, "cpu"):
            ledger.changes.add("safetensors records no device; give from_pretrained a device_map")
        self._origins = Origins(checkpoint)
        self.tensors: list[NamedTensor] = []

        home, is_whole = home_of(checkpoint)
        components = checkpoint.folder.components if checkpoint.folder else []
        if components and not repairs.select:
            self._add_pipeline(home, components, tensors)
        elif (component := repairs.select.partition(".")[0]) in components:
            self._add_model("", self._origins.read(sources.join(home, component), is_whole=True), tensors)
        else:
            self._add_model("", self._origins.read(home, is_whole=is_whole), tensors)
        self.names = [*self._shards, *self._files]
        self.size = sum(layout.size for layout, _ in self._shards.values()) + sum(f.size for f in self._files.values())

    def _add_pipeline(self, home: str, components: list[str], tensors: list[NamedTensor]) -> None:
        held: dict[str, list[NamedTensor]] = {component: [] for component in components}
        for name, tensor in tensors:
            component, _, key = name.partition(".")
            if component not in held:
                raise CkptscopeError(
                    f"{name} would belong to no component; keep each key's first part, or choose one with --select."
                )
            held[component].append(NamedTensor(key, tensor))
        top = self._origins.read(home, is_whole=True)
        others = []
        for name in top.others:
            location = sources.join(home, name)
            if held.get(name):
                self._add_model(name, self._origins.read(location, is_whole=True), held[name])
            elif name in held:
                self._ledger.notes.warn("No tensor of this component is left, so the pipeline lacks it", name)
            elif not name.startswith(".") and sources.list_folder(location):
                self._carry(name, self._origins.read(location, is_whole=True))
            else:
                others.append(name)
        self._carry("", top._replace(others=others))

    def _carry(self, place: str, origin: Origin) -> None:
        for name, source in origin.files.items():
            if self._repairs.dequantize and name in QUANTIZATION_FILES:
                self._ledger.leave_out(_OF_QUANTIZATION, posixpath.join(place, name))
                continue
            self._files[posixpath.join(place, name)] = source
            self._ledger.changes.add("Carried over", posixpath.join(place, name))
        for name in origin.lost:
            self._ledger.leave_out(_LOST, posixpath.join(place, name))
        for name in origin.others:
            self._ledger.leave_out(_NOT_CARRIED, posixpath.join(place, name))

    def _add_model(self, place: str, origin: Origin, tensors: list[NamedTensor]) -> None:
        config, notes = origin.config, self._ledger.notes
        if prefix := wrapper_prefix([name for name, _ in tensors]):
            notes.warn(f"Every key starts with {prefix!r}, so from_pretrained will know none of them; strip it")
        if config is None and ADAPTER_CONFIG not in origin.files and origin.stem != "pytorch_lora_weights":
            notes.warn(_NO_CONFIG, place)
        self._carry(place, origin)
        if origin.stem == "model" and (config is None or config.ties_embeddings):
            tensors = self._without_tied(place, config, tensors)
        if config and origin.stem not in _NEVER_SHARDED:
            self._update_config(place, config, tensors)
        self._add_shards(place, origin, tensors)
        self.tensors += [NamedTensor(dotted(place, name), tensor) for name, tensor in tensors]

    def _without_tied(self, place: str, config: Config | None, tensors: list[NamedTensor]) -> list[NamedTensor]:
        tied = dict.fromkeys(tied_again_on_load(tensors))
        with self._ledger.within(place or self._repairs.select.removesuffix(".")):
            for name in tied:
                self._ledger.leave_out(_TIED, name)
        if tied and config:
            config.say_tied()
        elif tied:
            self._ledger.notes.add("The config must have tie_word_embeddings true, since the tied head is left out")
        return [named for named in tensors if named.name not in tied]

    def _update_config(self, place: str, config: Config, tensors: list[NamedTensor]) -> None:
        config.forget_weights_name()
        if self._repairs.dequantize:
            config.forget_quantization()
        config.match_dtype(((tensor, self._dtypes[tensor]) for _, tensor in tensors), self._repairs.dtype)
        for change in config.changes:
            self._ledger.changes.add(change, place)
            self._files[posixpath.join(place, CONFIG)] = MemorySource(config.encoded())

    def _dtype(self, named: NamedTensor) -> str:
        return self._dtypes[named.tensor]

    def _nbytes(self, named: NamedTensor) -> int:
        return bytes_of(self._dtype(named), named.tensor.numel)

    def _add_shards(self, place: str, origin: Origin, tensors: list[NamedTensor]) -> None:
        limit, changes = shard_limit(self._repairs), self._ledger.changes
        room = limit - len(json.dumps(self._metadata)) - _HEADER_BYTES
        by_layer = origin.config is not None and origin.config.is_quantized
        shards = sharding.deal(tensors, self._nbytes, room, by_layer=by_layer)
        if origin.stem in _NEVER_SHARDED and shards[1:]:
            changes.add("Not sharded, since an adapter is loaded from one file")
            shards = [tensors]
        files = sharding.by_file_name(origin.stem, shards)
        for file, shard in files.items():
            layout = SafetensorsLayout(shard, self._dtype, changes, self._metadata)
            self._shards[posixpath.join(place, file)] = layout, shard
            if layout.size > limit and origin.stem not in _NEVER_SHARDED:
                changes.add("Larger than a shard, so it has one to itself", shard[0].name)
        if len(files) > 1:
            index = sharding.index_of(files, sum(map(self._nbytes, tensors)))
            self._files[posixpath.join(place, f"{origin.stem}.safetensors.index.json")] = MemorySource(index)
        for name in (name for names in ties(tensors) for name in names):
            changes.add(TIES_ARE_COPIED, name)

    def write(self, folder: str, watch: CrcWatch, job: Job) -> None:
        """Fills the folder that `atomic_folder` gave, and reads each shard's header back."""
        for name, (layout, tensors) in self._shards.items():
            path = os.path.join(folder, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with atomic_file(path, layout.size, False, job) as pending:
                job.begin(f"Writing {name}", layout.size)
                layout.write(pending.sink, self._ledger.notes, watch)
                check_exported(pending.synced(), tensors, job)
        job.begin("Copying the other files", sum(source.size for source in self._files.values()))
        for name, source in self._files.items():
            copy_file(source, os.path.join(folder, name), job)
