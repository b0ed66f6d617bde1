"""What the format implies for an export's options: the weights alone, under the model's own names."""

from __future__ import annotations

from dataclasses import replace

from ckptscope.base.errors import CkptscopeError, UsageError
from ckptscope.base.text import listed, parse_size
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.weights import find_parts, select_only, weights_name, wrapper_prefix
from ckptscope.model.repairs import DEFAULT_SHARD_SIZE, Repairs

# A state dict this many times smaller than the model's is a callback's or a metric's.
_NEGLIGIBLE = 20


def shard_limit(repairs: Repairs) -> int:
    text = DEFAULT_SHARD_SIZE if repairs.max_shard_size is None else repairs.max_shard_size
    if not (limit := parse_size(text)):
        raise UsageError(f"A shard of {text} would hold nothing; give a size such as {DEFAULT_SHARD_SIZE}.")
    return limit


def _only_model(checkpoint: Checkpoint) -> str:
    """The subtree that holds the model. Where several could, the user must choose."""
    chosen, parts = weights_name(checkpoint), find_parts(checkpoint)
    size = sum(part.nbytes for part in parts if part.name == chosen)
    rivals = [
        part.name or "the top level"
        for part in parts
        if part.role == "model" and part.nbytes * _NEGLIGIBLE >= size and not f"{part.name}.".startswith(f"{chosen}.")
    ]
    if chosen and rivals:
        raise CkptscopeError(
            f"A Hugging Face folder holds one model, and this checkpoint has {listed([chosen, *rivals])}; "
            "choose one with --select."
        )
    return chosen


def for_one_model(checkpoint: Checkpoint, repairs: Repairs) -> Repairs:
    """Selects the model in a training checkpoint, and strips the prefix of DataParallel or `torch.compile`."""
    if not repairs.select:
        repairs = replace(repairs, select=_only_model(checkpoint))
    if not repairs.select and any(part.role == "optimizer" for part in find_parts(checkpoint)):
        repairs = replace(repairs, drop_optimizer=True)
    # The user's own edits are written for the keys as they are.
    if repairs.strip_prefix or repairs.add_prefix or repairs.key_edits or repairs.tie:
        return repairs
    tensors = select_only(checkpoint, repairs.select).tensors() if repairs.select else checkpoint.tensors
    return replace(repairs, strip_prefix=wrapper_prefix([name for name, _ in tensors]))
