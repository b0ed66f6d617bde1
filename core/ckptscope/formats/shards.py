"""A Hugging Face folder: shards, and an index that says which tensor lies in which."""

from __future__ import annotations

import json
import re
from typing import Any

from ckptscope.base import limits
from ckptscope.base.errors import AccessRefused, CkptscopeError, Pointer, Unreadable, damaged, raise_if_exhausted
from ckptscope.base.parsing import parse_errors
from ckptscope.base.text import counted, listed
from ckptscope.formats._probe import Probe
from ckptscope.formats.safetensors import METADATA
from ckptscope.model.checkpoint import Checkpoint, Problem, Remainder
from ckptscope.model.format import Format
from ckptscope.model.records import Ordered, metadata_of
from ckptscope.model.tensors import Tensor
from ckptscope.storage import sources
from ckptscope.storage.sources import ByteSource

ORDER = 1
# What can be done with the whole depends on its shards.
FORMAT = Format("shards", no_mmap="", is_folder=True, is_sharded=True, is_flat=True)
_NUMBERED = re.compile(r"(.+)-\d+-of-(\d{1,9})(\..+)")
_PADDED = re.compile(r"-\d{5,}-of-\d{5,}\.")
_LIBRARY_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model", "consolidated")
_UNSHARDED = (
    *("model.safetensors", "pytorch_model.bin"),
    *(f"{stem}.{suffix}" for stem in ("diffusion_pytorch_model", "adapter_model") for suffix in ("safetensors", "bin")),
)
_INDEX = ".index.json"
# A variant, such as fp16, is named after `index`.
_is_index = re.compile(r"\.index(\.\w+)?\.json$").search


def _weight_map(source: ByteSource) -> dict[str, str] | None:
    if source.size > limits.METADATA_BYTES:
        return None
    try:
        index = json.loads(source.read(0, source.size))
    except (ValueError, RecursionError) as error:
        raise damaged(f"the shard index is not valid JSON: {error}") from None
    found = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(found, dict) or not all(isinstance(file, str) for file in found.values()):
        return None
    return {name: file.removeprefix("./") for name, file in found.items()}


def _required_map(name: str, source: ByteSource) -> dict[str, str]:
    if not (weight_map := _weight_map(source)):
        raise Unreadable(f"{name} has no weight_map of tensor names to files; open a shard or the right index.")
    return weight_map


def _is_named_as_one_of_several(name: str) -> bool:
    """Whole files are numbered too, as in `fold-3-of-5.pt`, so the name must have two more marks of a shard."""
    numbered = _NUMBERED.fullmatch(name)
    if not numbered or int(numbered[2]) <= 1:
        return False
    marks = [
        numbered[1].partition(".")[0] in _LIBRARY_STEMS,
        _PADDED.search(name) is not None,
        name.endswith((".safetensors", ".bin")),
    ]
    return marks.count(True) >= 2


def _likely_indices(shard: str) -> list[str]:
    """For a server, which may not list its folders. A variant is named before or after the numbers."""
    if not (numbered := _NUMBERED.fullmatch(shard)):
        return []
    whole = numbered[1] + numbered[3]
    variant = re.fullmatch(r"(.+)\.(\w+)(\.\w+)", whole)
    return [whole + _INDEX, *([f"{variant[1]}{variant[3]}.index.{variant[2]}.json"] if variant else [])]


def _index_of_shard(probe: Probe, folder: str) -> tuple[str, dict[str, str]] | None:
    if sources.is_url(folder):
        names = _likely_indices(probe.name)
    else:
        names = [name for name in sources.list_folder(folder) or () if _is_index(name)]
    for name in names:
        try:
            weight_map = _weight_map(sources.open_source(sources.join(folder, name)))
        except (Unreadable, AccessRefused):
            continue
        except CkptscopeError as error:
            # A server may answer in any way for an index that we only guessed at.
            raise_if_exhausted(error)
            if _is_named_as_one_of_several(probe.name):
                raise
            continue
        if weight_map and probe.name in weight_map.values():
            return name, weight_map
    return None


def _locate(probe: Probe) -> tuple[str, str, dict[str, str]] | None:
    """The folder, the index's name and its weight map."""
    if probe.folder is None:
        folder = sources.parent(probe.location)
        if not _is_index(probe.name) and not re.match(rb'[^\0]{0,3}\s*\{\s*"(metadata|weight_map)"', probe.head):
            found = _index_of_shard(probe, folder)
            return found and (folder, *found)
        name, source = probe.name, probe.source
    else:
        indices = sorted((n for n in probe.folder if _is_index(n)), key=lambda n: ("safetensors" not in n, len(n)))
        if not indices or (_UNSHARDED[0] in probe.folder and "safetensors" not in indices[0]):
            return None
        folder, name = probe.location, indices[0]
        source = sources.open_source(sources.join(folder, name))
    weight_map = _required_map(name, source)
    # Like transformers, prefer a whole file to the index of shards that it has replaced.
    is_stale = _UNSHARDED[0] in (probe.folder or ()) and _UNSHARDED[0] not in weight_map.values()
    return None if is_stale else (folder, name, weight_map)


def _add_shard(probe: Probe, checkpoint: Checkpoint, location: str, file: str, expected: list[str]) -> None:
    try:
        with parse_errors():
            shard = probe.open_inner(sources.open_source(location), location)
    except (Unreadable, AccessRefused) as error:
        message = f"Shard {file}, which holds {counted(len(expected), 'tensor')}, cannot be read. {error}"
        checkpoint.problems.append(Problem("missing-shard", message, file, is_loss=not isinstance(error, Pointer)))
        return
    held: dict[Any, Any] = shard.root if isinstance(shard.root, dict) else {}
    checkpoint.members[file] = shard
    checkpoint.files += shard.files
    checkpoint.size += shard.size
    checkpoint.no_remap = checkpoint.no_remap or shard.no_remap
    checkpoint.no_mmap = checkpoint.no_mmap or shard.no_mmap
    if absent := [name for name in expected if name not in held]:
        message = f"The index places {listed(absent)} in {file}, which lacks them. Download both again."
        checkpoint.problems.append(Problem("bad-index", message, file))
    indexed = set(expected)
    known = {held[name].identity for name in expected if isinstance(held.get(name), Tensor)}
    if extra := [str(n) for n, t in held.items() if isinstance(t, Tensor) and t.identity not in known]:
        message = f"{file} holds {listed(extra)}, which the index does not place there. Download both again."
        checkpoint.problems.append(Problem("bad-index", message, file, "warning"))
    for value in held.values():
        if isinstance(value, Tensor):
            value.shard = file
    _merge(checkpoint, shard, file, indexed)


def _merge(checkpoint: Checkpoint, shard: Checkpoint, file: str, indexed: set[str]) -> None:
    """Adds a shard's values and metadata to the whole. Where two shards disagree, one is a remainder."""
    unmerged = list(shard.extras)
    if not isinstance(shard.root, dict):
        unmerged.append("its contents")
    for name, value in shard.root.items() if isinstance(shard.root, dict) else ():
        if name in checkpoint.root:
            unmerged.append(f"one of two values of {name}")
        if name in indexed or name not in checkpoint.root:
            checkpoint.root[name] = value
    if versions := metadata_of(shard.root):
        checkpoint.root.state = checkpoint.root.state or {"_metadata": Ordered()}
        checkpoint.root.state["_metadata"].update(versions)
    if isinstance(settings := shard.metadata.get(METADATA), dict):
        merged = checkpoint.metadata.setdefault(METADATA, {})
        assert isinstance(merged, dict)
        unmerged += [f"{METADATA}.{key}" for key, text in settings.items() if merged.setdefault(key, text) != text]
    checkpoint.remainders += [Remainder("a part of one shard, not of the whole", f"{file}: {n}") for n in unmerged]


def _open_unsharded(probe: Probe, name: str) -> Checkpoint:
    location = sources.join(probe.location, name)
    checkpoint = probe.open_inner(sources.open_source(location), location)
    checkpoint.companions = {n: sources.join(probe.location, n) for n in probe.folder or () if n != name}
    return checkpoint


def _unsharded_name(names: list[str]) -> str | None:
    if usual := next((name for name in _UNSHARDED if name in names), None):
        return usual
    from ckptscope.model.folder_names import preferred_weights

    found = preferred_weights(names)
    return found.name if found else None


def read(probe: Probe) -> Checkpoint | None:
    if probe.alone:
        return None
    found = _locate(probe)
    if found is None and probe.folder is None and _is_named_as_one_of_several(probe.name):
        lone = probe.open_inner(probe.source)
        message = (
            f"{probe.name} is one shard of several, and no readable index lies beside it. Fetch the "
            "index, or pass --alone."
        )
        lone.problems.append(Problem("bad-index", message, probe.name))
        return lone
    if found is None:
        single = _unsharded_name(probe.folder) if probe.folder else None
        return _open_unsharded(probe, single) if single else None
    return _assemble(probe, *found)


def open_indexed(probe: Probe, folder: str, index_name: str) -> Checkpoint:
    """The shards that one index names, in a folder other than the one that `probe` is of."""
    source = sources.open_source(sources.join(folder, index_name))
    return _assemble(probe, folder, index_name, _required_map(index_name, source))


def _assemble(probe: Probe, folder: str, index_name: str, weight_map: dict[str, str]) -> Checkpoint:
    checkpoint = Checkpoint(FORMAT, folder, probe.source)
    checkpoint.root, checkpoint.size, checkpoint.files = Ordered(), 0, []
    checkpoint.opened_as = sources.join(folder, index_name)
    if probe.name != index_name and not sources.is_url(folder):
        checkpoint.sources.append(sources.open_source(checkpoint.opened_as))  # To notice if it changes.
    by_file: dict[str, list[str]] = {}
    for name, file in weight_map.items():
        by_file.setdefault(file, []).append(name)
    for file, names in sorted(by_file.items()):
        if sources.stays_inside(file):
            _add_shard(probe, checkpoint, sources.join(folder, file), file, names)
        else:
            message = f"The index points outside its folder, to {file}, which was not opened. Get a fresh index."
            checkpoint.problems.append(Problem("bad-index", message, file))
    others = {index_name, *(sources.list_folder(folder) or ())} - set(by_file)
    checkpoint.companions = {name: sources.join(folder, name) for name in sorted(others)}
    return checkpoint
