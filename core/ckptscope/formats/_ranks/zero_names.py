"""Finds DeepSpeed's files by their names, and refuses the layouts that the names give away."""

from __future__ import annotations

import contextlib
import re
from typing import NamedTuple

from ckptscope.base.errors import Unreadable
from ckptscope.base.text import listed, shorten
from ckptscope.formats._probe import Probe
from ckptscope.formats._ranks.rank_set import unmergeable
from ckptscope.storage import sources

WHOLE_MODEL = "mp_rank_00_model_states.pt"
_LATEST = "latest"
_OF_A_RANK = re.compile(r"(bf16_)?zero_pp_rank_(\d{1,6})_mp_rank_00_(optim|model)_states\.pt")
_ENDINGS = ("model_states.pt", "optim_states.pt")
TENSOR_PARALLEL, PIPELINE, EXPERTS = "tensor-parallel", "pipeline-parallel", "mixture-of-experts (MoE)"
_MARKS = {
    EXPERTS: r"expert_\d+_mp_rank|^expp_rank_",
    PIPELINE: r"^layer_\d+-",
    TENSOR_PARALLEL: r"mp_rank_0*[1-9]",
}


class ZeroNames(NamedTuple):
    """Paths in the folder that was opened. `place` is the tag's folder with its slash, or empty."""

    place: str
    all: list[str]
    optimizers: dict[int, str]
    models: dict[int, str]
    # Whether each rank has a model file, as in stage 3.
    has_model_parts: bool
    is_bf16: bool

    def optimizer_file(self, rank: int) -> str:
        return f"{self.place}{'bf16_' if self.is_bf16 else ''}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"

    def model_file(self, rank: int) -> str:
        return f"{self.place}zero_pp_rank_{rank}_{WHOLE_MODEL}" if self.has_model_parts else self.place + WHOLE_MODEL


def parallel_refusal(probe: Probe, kind: str) -> Unreadable:
    return unmergeable(
        probe,
        f"a {kind} DeepSpeed checkpoint",
        "how its parts fit together is in the model's code",
        "Convert it with DeepSpeed's ds_to_universal.py or the code that trained it",
    )


def _is_deepspeeds(names: list[str]) -> bool:
    return any(name.endswith(_ENDINGS) and ("mp_rank_" in name or name.startswith("layer_")) for name in names)


def _latest_tag(probe: Probe) -> str:
    """Empty if `latest` is something else, such as a link to a folder."""
    try:
        with contextlib.closing(sources.open_source(sources.join(probe.location, _LATEST))) as source:
            tag = source.peek(0, 256).decode("utf-8-sig").strip().removesuffix("/")
    except (Unreadable, UnicodeDecodeError):
        return ""
    return tag if tag.isprintable() and sources.stays_inside(tag) else ""


def _tag_folder(probe: Probe, names: list[str]) -> tuple[str, list[str]] | None:
    if _is_deepspeeds(names):
        return "", names
    if _LATEST not in names or not (tag := _latest_tag(probe)):
        return None
    inside = sources.list_folder(sources.join(probe.location, tag)) or []
    if _is_deepspeeds(inside):
        return f"{tag}/", inside
    if tag.startswith("global_step") or "zero_to_fp32.py" in names:
        others = [name for name in names if name.startswith("global_step") and name != tag]
        step = f"open another step's folder, such as {listed(others)}" if others else "copy the whole checkpoint again"
        raise Unreadable(
            f"`latest` in {probe.name} names {shorten(tag)}, but no such folder has DeepSpeed's files; {step}.",
            "missing-shard",
        )
    return None


def find(probe: Probe, names: list[str]) -> ZeroNames | None:
    """For a tag's folder, or the one above it whose `latest` names it."""
    if not (found := _tag_folder(probe, names)):
        return None
    place, inside = found
    for kind, mark in _MARKS.items():
        if any(re.search(mark, name) for name in inside if name.endswith(_ENDINGS)):
            raise parallel_refusal(probe, kind)
    matches = sorted(filter(None, map(_OF_A_RANK.fullmatch, inside)), key=lambda match: int(match[2]))
    optimizers = {int(match[2]): place + match[0] for match in matches if match[3] == "optim"}
    model_parts = {int(match[2]): place + match[0] for match in matches if match[3] == "model"}
    if len(optimizers) + len(model_parts) < len(matches) or (model_parts and WHOLE_MODEL in inside):
        why = "it has the files of two saves, with different precisions or stages"
        raise unmergeable(probe, "a DeepSpeed checkpoint", why, "Move the older files out")
    whole_model = {0: place + WHOLE_MODEL} if WHOLE_MODEL in inside else {}
    outer = [name for name in names if f"{name}/" != place] if place else []
    return ZeroNames(
        place=place,
        all=[*outer, *(place + name for name in inside)],
        optimizers=optimizers,
        models=model_parts or whole_model,
        has_model_parts=bool(model_parts),
        is_bf16=any(match[1] for match in matches),
    )
