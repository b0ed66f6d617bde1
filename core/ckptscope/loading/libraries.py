"""Chooses the library whose call reads a checkpoint."""

from __future__ import annotations

from typing import NamedTuple

from ckptscope.loading.steps import Library
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.script_safety import load_time_code, needs_trust
from ckptscope.model.contents.weights import Selection
from ckptscope.model.integrity import refused_ending
from ckptscope.model.tensors import Storage

_OTHERWISE = "use `stream`, or export it first"


class Choice(NamedTuple):
    """A library, and why it cannot or may not read the file, if that is so."""

    library: Library
    obstacle: str = ""


def _for_one_file(part: Checkpoint, *, trust: bool) -> Choice:
    if part.container.loader == "safetensors" and not part.is_wrapped:
        if ending := refused_ending(part):
            return Choice("safetensors", f"safetensors refuses {part.name} for its {ending}; {_OTHERWISE}.")
        return Choice("safetensors")
    is_repacked = any(p.code == "repacked" and p.severity == "error" for p in part.problems)
    if part.container.loader == "jit":
        if is_repacked:
            return Choice("jit", "torch.jit.load cannot read a repacked archive; remap it first, for a plain copy.")
        # A model.json would have made this another format.
        found = "" if trust else load_time_code(part.sources[0].peek(0, 8), False, part.code.values())
        return Choice("jit", needs_trust(found) if found else "")
    if part.container.is_unpickled and not is_repacked:
        if loader := part.container.own_loader:
            return Choice("torch", f"{loader} would run the file's code, and torch.load cannot read it; {_OTHERWISE}.")
        return Choice("torch")
    kind = "repacked" if is_repacked else part.format
    return Choice("torch", f"torch.load cannot read a {kind} checkpoint; {_OTHERWISE}.")


def choose_library(checkpoint: Checkpoint, *, trust: bool) -> Choice:
    """The one library that reads this file, or each of its shards."""
    if not checkpoint.container.is_sharded:
        return _for_one_file(checkpoint, trust=trust)
    if checkpoint.container.has_components:
        return Choice("torch", "Each component is a model of its own; open its subfolder, or use `stream`.")
    found = {_for_one_file(shard, trust=trust) for shard in checkpoint.members.values()}
    if len(found) != 1 or any(choice.library == "jit" for choice in found):
        return Choice("torch", "No one loader reads all of these shards; use `stream`, or export them first.")
    return found.pop()


def why_out_of_reach(checkpoint: Checkpoint, selection: Selection) -> str:
    """Why a library's one call does not lead to the selected weights; empty if it does."""
    inner_roots = {
        id(blob.root) for each in checkpoint.family() for blob in each.blobs.values() if type(blob.root) is not Storage
    }
    path = [selection.value, *(parent for parent, _ in selection.trail)]
    if any(id(value) in inner_roots for value in path):
        return f"The weights are in an archive inside a byte string, which torch.load leaves as bytes; {_OTHERWISE}."
    return ""
