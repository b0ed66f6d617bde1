"""A model's config.json, kept true of the weights that are written beside it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator

from ckptscope.base import limits
from ckptscope.base.errors import CkptscopeError
from ckptscope.model.tensors import Tensor
from ckptscope.storage.sources import ByteSource

Settings = dict[str, object]
_DTYPE_KEYS = ("dtype", "torch_dtype")
_MODEL_DTYPES = ("float32", "float16", "bfloat16", "float64")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def _levels(config: Settings) -> Iterator[Settings]:
    """The config, and those inside it, such as its text model's."""
    waiting = [config]
    while waiting:
        yield (level := waiting.pop())
        waiting += [inner for key, inner in level.items() if isinstance(inner, dict) and key not in _QUANTIZATION_KEYS]


def _dtypes_by_share(written: Iterable[tuple[Tensor, str]]) -> list[str]:
    """The commonest comes first. Norms and biases often stay in float32, and say nothing of the model."""
    floats = [(tensor, dtype) for tensor, dtype in written if dtype in _MODEL_DTYPES]
    elements = Counter[str]()
    for tensor, dtype in [pair for pair in floats if len(pair[0].shape) > 1] or floats:
        elements[dtype] += tensor.numel
    return [dtype for dtype, _ in elements.most_common()]


class Config:
    """`changes` says in words what was edited."""

    def __init__(self, source: ByteSource, shown: str) -> None:
        try:
            settings = json.loads(source.peek(0, limits.METADATA_BYTES))
        except (ValueError, RecursionError):
            settings = None
        if not isinstance(settings, dict):
            message = f"{shown} is not a JSON object, so no copy of it would load; mend it, or download it again."
            raise CkptscopeError(message, "bad-config")
        self._settings: Settings = settings
        self.changes: list[str] = []

    def _values(self, key: str) -> list[object]:
        return [level[key] for level in _levels(self._settings) if key in level]

    @property
    def is_of_diffusers(self) -> bool:
        return "_class_name" in self._settings and "model_type" not in self._settings

    @property
    def describes_a_model(self) -> bool:
        """Many programs call their settings config.json."""
        return not self._settings.keys().isdisjoint(("model_type", "architectures", "_class_name"))

    @property
    def has_own_code(self) -> bool:
        return any(self._values("auto_map"))

    @property
    def is_quantized(self) -> bool:
        return any(value for key in _QUANTIZATION_KEYS for value in self._values(key))

    @property
    def ties_embeddings(self) -> bool:
        """Whether from_pretrained is sure to tie them, after `say_tied`."""
        return all(self._values("tie_word_embeddings")) and not self.has_own_code and not self.is_of_diffusers

    def _set(self, level: Settings, key: str, value: object) -> None:
        if level.get(key) != value:
            level[key] = value
            self.changes.append(f"Set the config's {key} to {str(value).lower()}")

    def _remove(self, *keys: str) -> None:
        for level in _levels(self._settings):
            for key in (key for key in keys if key in level):
                del level[key]
                self.changes.append(f"Removed {key} from the config")

    def say_tied(self) -> None:
        """A config that is silent leaves it to its class, and some classes do not tie."""
        if not self._values("tie_word_embeddings"):
            self._set(self._settings, "tie_word_embeddings", True)

    def forget_quantization(self) -> None:
        self._remove(*_QUANTIZATION_KEYS, "_pre_quantization_dtype")

    def forget_weights_name(self) -> None:
        self._remove("transformers_weights")

    def match_dtype(self, written: Iterable[tuple[Tensor, str]], cast: str | None) -> None:
        """`written` has each tensor with its dtype in the copy. from_pretrained would cast them to the config's."""
        asked = [cast] if cast in _MODEL_DTYPES else []
        # A quantized model's dtype is the one to compute in, which its scales' need not be.
        dtypes = asked if self.is_quantized else _dtypes_by_share(written)
        if not dtypes:
            return
        for level in _levels(self._settings):
            for key in (key for key in _DTYPE_KEYS if level.get(key) in _MODEL_DTYPES and level[key] not in dtypes):
                self._set(level, key, dtypes[0])
        if cast and not self.is_of_diffusers and not any(map(self._settings.get, _DTYPE_KEYS)):
            # Every release of transformers reads the older name.
            self._set(self._settings, "dtype" if "dtype" in self._settings else "torch_dtype", dtypes[0])

    def encoded(self) -> bytes:
        return json.dumps(self._settings, indent=2).encode() + b"\n"
