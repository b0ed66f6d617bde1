"""Lines up a quantized model with another by the weights that it stands for."""

from __future__ import annotations

from ckptscope.base.text import counted, listed
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.quantized.plain import PlainView, as_in_model, usual_dtype


def decoded_for_diff(checkpoint: Checkpoint, other: Checkpoint) -> tuple[Checkpoint, list[str]]:
    """The checkpoint with each weight decoded that can be, and notes that say so. The rest stay as they are stored."""
    # Where only one file can decode a weight that both store alike, their stored tensors still line up.
    stored_only = {(weight.name, *sorted(weight.stored)) for weight in other.quantized if weight.scheme.obstacle}
    weights = [
        weight
        for weight in checkpoint.quantized
        if not weight.scheme.obstacle and (weight.name, *sorted(weight.stored)) not in stored_only
    ]
    refused = [weight for weight in checkpoint.quantized if weight.scheme.obstacle]
    notes = []
    if weights:
        schemes = listed(list(dict.fromkeys(weight.scheme.name for weight in weights)))
        notes.append(f"{checkpoint.name}: {counted(len(weights), 'weight')} ({schemes}) compared as decoded values.")
    if refused:
        first = refused[0].scheme
        notes.append(
            f"{checkpoint.name}: {counted(len(refused), 'weight')} compared only as stored. "
            f"{refused[0].name} ({first.name}) cannot be decoded, since {first.obstacle}."
        )
    if not weights:
        return checkpoint, notes
    if not other.quantized:
        # As an export would write them, so that a dtype which nothing records is no difference.
        weights = as_in_model(checkpoint, weights, usual_dtype(other))
    return PlainView(checkpoint, weights).checkpoint, notes
