"""Folders with a model in each of several subfolders. A tensor's name starts with its subfolder's."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from ckptscope.base import limits
from ckptscope.base.errors import AccessRefused, Pointer, Unreadable, damaged
from ckptscope.base.parsing import parse_errors
from ckptscope.formats import shards
from ckptscope.formats._companions import attach_folder, list_whole, open_part
from ckptscope.formats._probe import Probe
from ckptscope.model.checkpoint import Checkpoint, Problem
from ckptscope.model.folder_names import (
    PIPELINE_INDEX,
    SAVED_SUFFIXES,
    WeightsFile,
    has_training_state,
    preferred_weights,
    role_of,
)
from ckptscope.model.records import Ordered
from ckptscope.model.tensors import Tensor
from ckptscope.storage import sources

if TYPE_CHECKING:
    from ckptscope.model.format import Format

_FSDP_WEIGHTS = ("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0")
# How the weights of a pipeline for ONNX Runtime, OpenVINO or Flax end.
_FOREIGN_WEIGHTS = (".onnx", ".xml", ".msgpack", ".gguf")


def _open_weights(probe: Probe, folder: str, weights: WeightsFile) -> Checkpoint:
    with parse_errors():
        if weights.is_index:
            return shards.open_indexed(probe, folder, weights.name)
        return open_part(sources.join(folder, weights.name), probe.job)


def _add_component(probe: Probe, whole: Checkpoint, component: str, weights: WeightsFile) -> None:
    try:
        part = _open_weights(probe, sources.join(whole.opened_as, component), weights)
    except (Unreadable, AccessRefused) as error:
        file = f"{component}/{weights.name}"
        message = f"The weights of {component}, {file}, cannot be read. {error}"
        whole.problems.append(Problem("missing-shard", message, file, is_loss=not isinstance(error, Pointer)))
        return
    if weights.is_index:
        whole.sources += part.sources[1:]
        for problem in part.problems:
            where, message = f"{component}/{problem.where}", f"In {component}: {problem.message}"
            whole.problems.append(problem._replace(where=where, message=message))
    for name, member in part.members.items() if weights.is_index else [(weights.name, part)]:
        whole.members[f"{component}/{name}"] = member
    whole.files += part.files
    whole.size += part.size
    for key, value in part.root.items() if isinstance(part.root, dict) else [("value", part.root)]:
        if isinstance(value, Tensor):
            value.shard = f"{component}/{value.shard or weights.name}"
        whole.root[f"{component}.{key}"] = value


def _assemble(probe: Probe, format: Format, location: str, found: dict[str, WeightsFile]) -> Checkpoint:
    whole = Checkpoint(format, location, probe.source)
    whole.root, whole.size, whole.files = Ordered(), 0, []
    for component, weights in found.items():
        _add_component(probe, whole, component, weights)
    return whole


def _declared_components(location: str) -> list[str]:
    """Each is given as [library, class], and one that the pipeline does without as [null, null]."""
    source = sources.open_source(sources.join(location, PIPELINE_INDEX))
    try:
        index = json.loads(source.peek(0, limits.METADATA_BYTES))
    except (ValueError, RecursionError) as error:
        raise damaged(f"{PIPELINE_INDEX} is not valid JSON: {error}") from None
    finally:
        source.close()
    return [
        name
        for name, entry in (index.items() if isinstance(index, dict) else ())
        if isinstance(entry, list) and len(entry) == 2 and all(isinstance(word, str) for word in entry)
        if not name.startswith("_") and "/" not in name and sources.stays_inside(name)
    ]


def _lack(component: str, names: list[str] | None) -> Problem | None:
    """For a component with no weights, as is right for a scheduler or a tokenizer."""
    if not names:
        message = f"{PIPELINE_INDEX} names the component {component}, but the folder has no files for it."
    elif "config.json" in names and not any(name.endswith(_FOREIGN_WEIGHTS) for name in names):
        has_some = any(name.endswith(SAVED_SUFFIXES) for name in names)
        what = "no weights file or shard index by a name that diffusers reads" if has_some else "no weights"
        message = f"The component {component} has a config, but {what}."
    else:
        return None
    return Problem("missing-component", message, component)


def read_pipeline(probe: Probe, format: Format) -> Checkpoint:
    location = sources.parent(probe.location) if probe.folder is None else probe.location
    present = sources.list_folder(location) or []
    held = {
        name: sources.list_folder(sources.join(location, name)) if name in present else None
        for name in _declared_components(location)
    }
    found = {component: weights for component, names in held.items() if (weights := preferred_weights(names or ()))}
    if not found:
        raise Unreadable(
            f"No component of the pipeline in {sources.base_name(location)} has PyTorch weights; download them "
            "into its subfolders, or open a weights file."
        )
    whole = _assemble(probe, format, location, found)
    folder = attach_folder(whole, location, present, list(found))
    folder.problems += filter(None, (_lack(name, names) for name, names in held.items() if name not in found))
    return whole


def read_training_state(probe: Probe, names: list[str], format: Format) -> Checkpoint | None:
    if not has_training_state(names):
        return None
    location = probe.location
    if name := next((name for name in _FSDP_WEIGHTS if name in names), None):
        return open_part(sources.join(location, name), probe.job)
    subfolders = [name for name in list_whole(location, names).folders if "/" not in name]
    held = {name: preferred_weights(sources.list_folder(sources.join(location, name)) or ()) for name in subfolders}
    if found := {name: weights for name, weights in held.items() if weights}:
        whole = _assemble(probe, format, location, found)
        attach_folder(whole, location, names, list(found))
        return whole
    # A script that saves the weights itself names them as it likes.
    others = [name for name in names if name.endswith(SAVED_SUFFIXES) and role_of(name, [""]) == "other"]
    return open_part(sources.join(location, others[0]), probe.job) if len(others) == 1 else None
