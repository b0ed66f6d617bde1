"""The model that a Hugging Face folder's config.json describes, as far as that is known without transformers."""

from __future__ import annotations

import json
import keyword
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ckptscope.base import limits
from ckptscope.base.errors import CkptscopeError, reason
from ckptscope.storage.sources.descriptors import read_start

if TYPE_CHECKING:
    from ckptscope.model.checkpoint import Checkpoint

CONFIG = "config.json"
# transformers reads these as it is imported.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_ADAPTER_CONFIG = "adapter_config.json"
_OTHERWISE = "or name your model as file.py:Name"
_MODEL_DTYPES = ("float32", "float16", "bfloat16", "float64")
# The files that from_pretrained looks for, in its order. A variant's name, such as fp16, goes in the gap.
_WEIGHTS_FILES = (
    "model{}.safetensors",
    "model.safetensors.index{}.json",
    "pytorch_model{}.bin",
    "pytorch_model.bin.index{}.json",
)


@dataclass(frozen=True)
class Pretrained:
    """A folder's model. `dtype` is the one that it is built in, and `quantization` the config's method, if any.

    `arguments` make from_pretrained read the open file rather than another; `unread` says why none would.
    `has_own_code` if the config points at Python code, which runs only if `trusted`.
    """

    folder: str
    model_type: str
    architecture: str
    dtype: str
    quantization: str = ""
    arguments: tuple[str, ...] = ()
    unread: str = ""
    has_own_code: bool = False
    trusted: bool = False
    # The attribute of transformers whose from_pretrained loads it, and that call's keyword. A worker knows best.
    loader: str = "AutoModel"
    dtype_keyword: str = "dtype"
    # Without it, from_pretrained takes no device_map.
    has_accelerate: bool = True

    @property
    def runs_own_code(self) -> bool:
        return self.has_own_code and self.trusted


@dataclass(frozen=True)
class Resized:
    """A tensor whose shape in the file, once converted, is not the model's."""

    name: str
    in_file: tuple[int, ...]
    in_model: tuple[int, ...]
    is_vocabulary: bool = False


@dataclass(frozen=True)
class PretrainedFit:
    """What from_pretrained makes of the file, by the model's names. `unknown` says why it could not be tried.

    `unconverted` are the tensors that it failed to put together, and `packed` those whose shapes quantizing hides.
    `fused` has the bytes of each tensor that it computes from the file's, and `sizes` those of each that it ends with.
    `depths` gives the length of each list of layers, and `base` is the prefix of what is not a task's head.
    """

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    resized: tuple[Resized, ...] = ()
    unconverted: tuple[str, ...] = ()
    packed: tuple[str, ...] = ()
    unknown: str = ""
    fused: dict[str, int] = field(default_factory=dict, hash=False)
    sizes: dict[str, int] = field(default_factory=dict, hash=False)
    depths: dict[str, int] = field(default_factory=dict, hash=False)
    base: str = ""

    @property
    def raises(self) -> bool:
        return bool(self.resized or self.unconverted)


def untrusted_code(folder: str) -> CkptscopeError:
    return CkptscopeError(
        f"{os.path.join(folder, CONFIG)} builds its model with code that is not part of transformers (auto_map, or a "
        "kernel from the Hub), and that code was not run. Read it, and to run it, trust the file first (--trust).",
        "remote-code",
    )


def folder_of(checkpoint: Checkpoint) -> str:
    """The local folder in which a config would lie; empty for a URL."""
    if not checkpoint.files:
        return ""
    location = os.path.abspath(checkpoint.location)
    return location if os.path.isdir(location) else os.path.dirname(location)


def _read_config(path: str) -> dict[str, object]:
    try:
        config = json.loads(read_start(path, limits.METADATA_BYTES))
    except OSError as error:
        raise CkptscopeError(f"Cannot read {path} ({reason(error)}); check its permissions.", "bad-config") from None
    except (ValueError, RecursionError) as error:
        message = f"{path} is not valid JSON ({error}); mend it or download it again, {_OTHERWISE}."
        raise CkptscopeError(message, "bad-config") from None
    if not isinstance(config, dict):
        raise CkptscopeError(f"{path} holds no JSON object; download it again, {_OTHERWISE}.", "bad-config")
    return config


def _adapter_error(folder: str) -> CkptscopeError:
    try:
        base = _read_config(os.path.join(folder, _ADAPTER_CONFIG)).get("base_model_name_or_path")
    except CkptscopeError:
        base = None
    named = f" ({base})" if isinstance(base, str) and base else ""
    return CkptscopeError(
        f"{folder} holds a PEFT adapter, which is only a change to a base model{named}. Use --model auto on the base "
        "model's folder, or on one that merge_and_unload() and save_pretrained() wrote.",
        "peft-adapter",
    )


def _config_beside(checkpoint: Checkpoint, folder: str) -> dict[str, object]:
    if not folder:
        message = f"--model auto reads {CONFIG} from a local folder; download the model first, {_OTHERWISE}."
        raise CkptscopeError(message, "no-config")
    path = os.path.join(folder, CONFIG)
    is_adapter = os.path.basename(checkpoint.files[0]).startswith("adapter_model")
    if os.path.isfile(os.path.join(folder, _ADAPTER_CONFIG)) and (is_adapter or not os.path.isfile(path)):
        raise _adapter_error(folder)
    if not os.path.isfile(path):
        message = f"There is no {CONFIG} in {folder} to build the model from; put the model's there, {_OTHERWISE}."
        raise CkptscopeError(message, "no-config")
    config = _read_config(path)
    if not isinstance(config.get("model_type"), str) or not config["model_type"]:
        whose = "is a diffusers model's" if "_diffusers_version" in config else "has no model_type"
        message = f"{path} {whose}, so transformers cannot build it; use the one that it saved, {_OTHERWISE}."
        raise CkptscopeError(message, "bad-config")
    return config


def _settings(config: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Those of the config and of each one inside it."""
    waiting = [config]
    while waiting:
        for key, value in waiting.pop().items():
            yield key, value
            if isinstance(value, dict):
                waiting.append(value)


def _names_a_kernel(config: Mapping[str, object]) -> bool:
    """transformers imports an implementation that is named as a repository."""
    return any("_implementation" in key and "/" in str(value) for key, value in _settings(config))


def _architecture(config: Mapping[str, object]) -> str:
    names = config.get("architectures") or [""]
    name = names[0] if isinstance(names, list) else names
    # It is written into code.
    if not isinstance(name, str) or (name and not name.isidentifier()) or keyword.iskeyword(name):
        message = f"The architectures in {CONFIG} are not names of classes; mend it, {_OTHERWISE}."
        raise CkptscopeError(message, "bad-config")
    return name


def _dtype(config: Mapping[str, object], checkpoint: Checkpoint) -> str:
    """As dtype="auto" chooses: the config's, or else that of the first weight."""
    named = str(config.get("dtype") or config.get("torch_dtype"))
    if named in _MODEL_DTYPES:
        return named
    return next((tensor.dtype for _, tensor in checkpoint.tensors if tensor.dtype in _MODEL_DTYPES), "float32")


def _quantization(config: Mapping[str, object]) -> str:
    for key, value in _settings(config):
        if key == "quantization_config" and isinstance(value, dict) and value:
            return str(value.get("quant_method") or "bitsandbytes")
    return ""


def _arguments_to_read(name: str, folder: str, config: Mapping[str, object]) -> tuple[str, ...] | None:
    """None if from_pretrained cannot be made to read the file called `name`."""
    if chosen := config.get("transformers_weights"):
        return () if chosen == name else None
    for pattern in _WEIGHTS_FILES:
        before, after = pattern.split("{}")
        if not (match := re.fullmatch(rf"{re.escape(before)}(\.[\w-]+)?{re.escape(after)}", name)):
            continue
        variant = match[1] or ""
        arguments = [f"variant={variant[1:]!r}"] if variant else []
        candidates = [each.format(variant) for each in _WEIGHTS_FILES]
        present = [each for each in candidates if os.path.isfile(os.path.join(folder, each))]
        if "safetensors" not in name and any("safetensors" in each for each in present):
            arguments.append("use_safetensors=False")
            present = [each for each in present if "safetensors" not in each]
        return tuple(arguments) if present[:1] == [name] else None
    return None


def read_pretrained(checkpoint: Checkpoint, *, trust: bool = False, dtype: str = "") -> Pretrained:
    """Reads the config beside a checkpoint, and raises if there is none that transformers could use."""
    folder = folder_of(checkpoint)
    config = _config_beside(checkpoint, folder)
    names_a_kernel = _names_a_kernel(config)
    if names_a_kernel and not trust:
        raise untrusted_code(folder)
    name = os.path.basename(checkpoint.opened_as if checkpoint.container.is_sharded else checkpoint.location)
    arguments = _arguments_to_read(name, folder, config)
    unread = f"from_pretrained reads the folder's model.safetensors, pytorch_model.bin or their shards, not {name}."
    architecture = _architecture(config)
    return Pretrained(
        folder=folder,
        model_type=str(config["model_type"]),
        architecture=architecture,
        dtype=dtype or _dtype(config, checkpoint),
        quantization=_quantization(config),
        arguments=arguments or (),
        unread=unread if arguments is None else "",
        has_own_code=names_a_kernel or any(key == "auto_map" and value for key, value in _settings(config)),
        trusted=trust,
        loader=architecture or "AutoModel",
    )


def described_model(checkpoint: Checkpoint) -> str:
    """What `--model auto` would build, in a word; empty if the folder has no config for it."""
    try:
        found = read_pretrained(checkpoint, trust=True)
    except CkptscopeError:
        return ""
    return found.architecture or found.model_type
