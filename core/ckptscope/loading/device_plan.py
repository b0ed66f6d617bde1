"""A file's model as a plan sees it, and the plan that spreads it over a target's devices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from ckptscope.loading.blocks import Cutter
from ckptscope.loading.model_tensors import stand_in_tensors, with_tied_head
from ckptscope.loading.results import DevicePlan
from ckptscope.loading.spreading import Spreader, by_shortest_keys
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import NamedTensor, dotted
from ckptscope.model.device_maps import key_over
from ckptscope.model.pretrained import described_model
from ckptscope.worker.messages import BuiltModel, ModelTensor


class ModelLayout:
    """The model that was `built`, or else one like the file's `weights`. `model_name` has its name for a key."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: list[NamedTensor],
        built: BuiltModel | None,
        model_name: Callable[[str], str],
    ) -> None:
        self._checkpoint, self._weights = checkpoint, weights
        # A config's model is built unquantized, so then only the file has the true sizes.
        pretrained = built and built.spec and built.spec.pretrained
        self._built = None if pretrained and pretrained.quantization else built
        self.model_name = model_name

    @functools.cached_property
    def _as_the_model_names_them(self) -> list[NamedTensor]:
        return [NamedTensor(self.model_name(name), tensor) for name, tensor in self._weights]

    @functools.cached_property
    def tensors(self) -> tuple[ModelTensor, ...]:
        """In the order in which a load gives them memory."""
        if self._built:
            return self._built.memory.tensors
        return with_tied_head(stand_in_tensors(self._as_the_model_names_them), described_model(self._checkpoint))

    def _order(self) -> list[str]:
        """The names as the model defines them. Empty where the file has lost that order by sorting them."""
        if self._built:
            return list(self._built.wanted.shapes)
        names = [name for name, _ in self._as_the_model_names_them]
        is_safetensors = any(file.container.loader == "safetensors" for file in self._checkpoint.loaded_files)
        return [] if is_safetensors or self._checkpoint.container.is_folder or names == sorted(names) else names

    @functools.cached_property
    def spreader(self) -> Spreader:
        whole = self._built.memory.whole if self._built else ()
        return Spreader(self.tensors, Cutter(self.tensors, self._order(), whole))

    def plan(self, gpus: Sequence[str], sizes: Mapping[str, int], *, dtype: str, part: str) -> DevicePlan:
        """`part` is where the weights lie in the file."""
        spread = self.spreader.spread(gpus, sizes, dtype)
        device_map, in_file = spread.device_map, {}
        for name, _ in self._weights:
            if (key := key_over(self.model_name(name), device_map)) is not None:
                in_file[name] = device_map[key]
        file_map = {dotted(part, key): device for key, device in by_shortest_keys(in_file).items()}
        return DevicePlan(device_map=device_map, file_map=file_map, shares=spread.shares)
