"""What the files beside a checkpoint say of its quantization. They are read only for a scheme that asks."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ckptscope.base import limits
from ckptscope.base.errors import Cancelled, CkptscopeError, raise_if_exhausted
from ckptscope.model.tensors import Tensor
from ckptscope.storage import sources

if TYPE_CHECKING:
    from ckptscope.model.checkpoint import Checkpoint

Settings = Mapping[str, object]
# Where AutoGPTQ and AutoAWQ kept their settings before config.json did.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def settings_in(value: object) -> Settings:
    return value if isinstance(value, dict) else {}


def parsed(text: object) -> Settings:
    """A JSON object; empty for anything else."""
    try:
        return settings_in(json.loads(text)) if isinstance(text, (str, bytes)) else {}
    except (ValueError, RecursionError):
        return {}


class Config:
    """One folder's. A file that is absent or unreadable says nothing."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def _read(self, name: str) -> Settings:
        try:
            with contextlib.closing(sources.open_source(sources.join(self._folder, name))) as source:
                return parsed(source.peek(0, limits.METADATA_BYTES))
        except Cancelled:
            raise
        except CkptscopeError as error:
            raise_if_exhausted(error)
            return {}

    @functools.cached_property
    def _model(self) -> Settings:
        return self._read("config.json")

    @property
    def model_type(self) -> str:
        return str(self._model.get("model_type", ""))

    @property
    def dtype(self) -> str:
        levels = (self._model, settings_in(self._model.get("text_config")))
        return next((str(level[key]) for level in levels for key in ("dtype", "torch_dtype") if level.get(key)), "")

    @functools.cached_property
    def quantization(self) -> Settings:
        for level in (self._model, settings_in(self._model.get("text_config"))):
            if found := settings_in(level.get("quantization_config") or level.get("compression_config")):
                return found
        for name, method in _OWN_FILES.items():
            if found := self._read(name):
                return {"quant_method": method, **found}
        return {}

    @property
    def method(self) -> str:
        return str(self.quantization.get("quant_method") or "").lower().replace("_", "-")


class Configs:
    """Finds the config of the folder that a tensor's file lies in, since each component of a pipeline has its own."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.file_with = checkpoint.file_with
        self._of_folder = functools.cache(Config)

    def beside(self, tensor: Tensor) -> Config:
        location = self.file_with(tensor).opened_as
        return self._of_folder(location if os.path.isdir(location) else sources.parent(location))
