"""What the files of a checkpoint folder are, by the names that transformers, accelerate and diffusers give them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from ckptscope.model.folders import CompanionRole

TRAINER_STATE = "trainer_state.json"
PIPELINE_INDEX = "model_index.json"
SAVED_SUFFIXES = (".pt", ".pth", ".bin", ".pkl", ".ckpt", ".safetensors")

_STATES: dict[CompanionRole, str] = {
    "optimizer": r"(rank\d+-of-\d+-)?optimizer(_\d+)?(_rank\d+)?\.(pt|bin)|optimizer_\d+",
    "scheduler": r"scheduler(_\d+)?\.(pt|bin)",
    "gradient scaler": r"scaler\.pt",
    "RNG": r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl",
    "training arguments": r"training_args\.bin",
    "data position": r"(sampler|dl_state_dict)(_\d+)?\.bin",
    "custom state": r"custom_checkpoint_\d+\.pkl",
}
_FURTHER_MODEL = re.compile(
    r"model_\d+\.safetensors|pytorch_model(_fsdp)?(_\d+)?(_rank\d+)?\.bin|pytorch_model_fsdp_\d+"
)
_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model", "adapter_model", "pytorch_lora_weights")
# A variant, such as fp16, has had two places in the name of an index.
_WEIGHTS = re.compile(
    rf"(?P<stem>{'|'.join(_STEMS)})(\.(?P<variant>[\w-]+))?\.(?P<kind>safetensors|bin)"
    r"((\.(?P<early>[\w-]+))?(?P<index>\.index)(\.(?P<late>[\w-]+))?\.json)?"
)
_SHARD_NUMBERS = re.compile(r"-\d+-of-\d+")


class WeightsFile(NamedTuple):
    """A whole file of weights, or the index of its shards."""

    name: str
    stem: str
    variant: str
    is_safetensors: bool
    is_index: bool


def weights_file(name: str) -> WeightsFile | None:
    if _SHARD_NUMBERS.search(name) or not (match := _WEIGHTS.fullmatch(name)):
        return None
    variant = match["variant"] or match["early"] or match["late"] or ""
    return WeightsFile(name, match["stem"], variant, match["kind"] == "safetensors", bool(match["index"]))


def weights_file_or_shard(name: str) -> WeightsFile | None:
    """For a shard, the whole file that it is a part of."""
    return weights_file(_SHARD_NUMBERS.sub("", name))


def preferred_weights(names: Iterable[str]) -> WeightsFile | None:
    """The one that from_pretrained reads, or where there are only variants, one of those."""

    def rank(file: WeightsFile) -> tuple[bool, bool, str, bool, int, bool]:
        # diffusers looks for an index first, and transformers for a whole file.
        comes_second = file.is_index != (file.stem == "diffusion_pytorch_model")
        stem = _STEMS.index(file.stem)
        return bool(file.variant), file.variant != "fp16", file.variant, not file.is_safetensors, stem, comes_second

    return min(filter(None, map(weights_file, names)), key=rank, default=None)


def state_role(name: str) -> CompanionRole | None:
    """For a file that a trainer saves beside the weights."""
    return next((role for role, pattern in _STATES.items() if re.fullmatch(pattern, name)), None)


def has_training_state(names: Iterable[str]) -> bool:
    return any(name == TRAINER_STATE or state_role(name) for name in names)


def role_of(path: str, with_weights: Iterable[str]) -> CompanionRole:
    """`path` lies in the folder. `with_weights` are the subfolders whose weights are open; empty for the folder."""
    place, _, name = path.rpartition("/")
    if not place and (role := state_role(name)):
        return role
    if not place and _FURTHER_MODEL.fullmatch(name) and not weights_file(name):
        return "model"
    if name.endswith(("_model_states.pt", "_optim_states.pt")):
        return "rank shard"
    if weights_file_or_shard(name):
        return "variant" if place in with_weights else "model"
    return "other"
