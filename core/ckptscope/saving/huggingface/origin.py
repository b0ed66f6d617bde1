"""The folder that a model came from, and which of its files belong with the model."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ckptscope.base.errors import AccessRefused, Unreadable
from ckptscope.model.checkpoint import SUFFIXES, Checkpoint
from ckptscope.model.folder_names import TRAINER_STATE, weights_file_or_shard
from ckptscope.model.pretrained import CONFIG
from ckptscope.saving.huggingface.config import Config
from ckptscope.storage import sources
from ckptscope.storage.sources import ByteSource

ADAPTER_CONFIG = "adapter_config.json"
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json", "quantization_config.json")
# Only these are asked of a server that lists nothing, or taken from beside a file that was opened by itself.
_USUAL_FILES = (
    *QUANTIZATION_FILES,
    *(CONFIG, ADAPTER_CONFIG, "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_OTHER_TOKENIZER_FILES = (".tiktoken", ".spm", ".codes")
_WEIGHTS = (*SUFFIXES, ".pkl", ".distcp", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".npz")
_OF_TRAINING = re.compile(rf"{TRAINER_STATE}|latest|zero_to_\w+\.py|events\.out\..*|.*\.index(\.[\w-]+)?\.json")
# Chat templates, and the modules of sentence-transformers.
_MODEL_SUBFOLDERS = re.compile(r"additional_chat_templates|\d+_[A-Z]\w+")
# DeepSpeed and FSDP put the weights one level below the config.
_BELOW_THE_CONFIG = re.compile(r"global_step\d+|pytorch_model_fsdp_\d+")
_LARGEST_FILE = 256 << 20


class Origin(NamedTuple):
    """`files` are to be carried over, by their paths in the folder, and `others` are not.

    `lost` may belong with the model, but cannot be carried. `stem` starts the names of the weights' files.
    """

    files: dict[str, ByteSource]
    others: list[str]
    lost: list[str]
    config: Config | None
    stem: str


def home_of(checkpoint: Checkpoint) -> tuple[str, bool]:
    """The folder in which the checkpoint's config would lie, and whether all of that folder is the checkpoint's."""
    if checkpoint.folder:
        return checkpoint.folder.opened_as, True
    location = checkpoint.asked_as
    if sources.list_folder(location) is None:
        return sources.parent(location), False
    if _BELOW_THE_CONFIG.fullmatch(sources.base_name(location)):
        return sources.parent(location), False
    return location, True


def _belongs(name: str) -> bool:
    return not name.startswith(".") and not name.endswith(_WEIGHTS) and not _OF_TRAINING.fullmatch(name)


def _is_usual(name: str, config: Config | None) -> bool:
    is_its_code = name.endswith(".py") and config is not None and config.has_own_code
    return name in _USUAL_FILES or name.endswith(_OTHER_TOKENIZER_FILES) or (is_its_code and _belongs(name))


def _stem(config: Config | None, names: list[str], weights: list[str]) -> str:
    stems = {found.stem for found in map(weights_file_or_shard, weights) if found}
    if stems in ({"adapter_model"}, {"pytorch_lora_weights"}):
        return stems.pop()
    if config is None and ADAPTER_CONFIG in names:
        return "adapter_model"
    return "diffusion_pytorch_model" if config and config.is_of_diffusers else "model"


class Origins:
    """Reads the folders of one checkpoint, whose own weights it knows."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._own = {os.path.normpath(sources.redact(file)) for file in (*checkpoint.files, checkpoint.opened_as)}
        self._weights = [sources.base_name(each.location) for each in checkpoint.loaded_files]

    def _open(self, folder: str, name: str) -> ByteSource | None:
        """None for a subfolder, a broken link, or what a server lacks."""
        location = sources.join(folder, name)
        try:
            return sources.open_source(location)
        except (Unreadable, AccessRefused):
            if os.path.isfile(location):
                raise
            return None

    def _config(self, folder: str, names: list[str]) -> Config | None:
        source = self._open(folder, CONFIG) if CONFIG in names else None
        return None if source is None else Config(source, sources.redact(sources.join(folder, CONFIG)))

    def read(self, folder: str, *, is_whole: bool) -> Origin:
        """Unless `is_whole`, the folder may hold anything, and only a model's usual files are taken."""
        listing = sources.list_folder(folder)
        names = list(_USUAL_FILES) if listing is None else listing
        config = self._config(folder, names)
        stem = _stem(config, listing or [], self._weights)
        is_adapter = stem == "adapter_model"
        if is_whole:
            wanted = list(filter(_belongs, names))
            for subfolder in filter(_MODEL_SUBFOLDERS.fullmatch, names):
                wanted += [f"{subfolder}/{name}" for name in sources.list_folder(sources.join(folder, subfolder)) or ()]
        elif is_adapter or (config and config.describes_a_model):
            wanted = [name for name in names if _is_usual(name, config)]
        else:
            wanted, config = [], None
        if not is_adapter:
            # from_pretrained would look for the adapter's weights, which stay behind.
            wanted = [name for name in wanted if name != ADAPTER_CONFIG]
        files, lost = {}, []
        for name in wanted:
            source = self._open(folder, name)
            if source and ("/" in name or source.size < _LARGEST_FILE):
                files[name] = source
            elif listing and ("/" in name or sources.list_folder(sources.join(folder, name)) is None):
                lost.append(name)
        named = {path.partition("/")[0] for path in (*files, *lost)}
        others = [
            name
            for name in (listing or () if is_whole else ())
            if name not in named and os.path.normpath(sources.redact(sources.join(folder, name))) not in self._own
        ]
        return Origin(files, others, lost, config, stem)
