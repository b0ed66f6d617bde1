"""`export`: a repaired copy."""

from __future__ import annotations

from collections.abc import Iterable

from ckptscope.api.opening import OnProgress, Path, Source, check_destination, new_job, opened, optional_text
from ckptscope.base.jobs import CancelToken
from ckptscope.base.resources import guarded
from ckptscope.model.key_edits import Renames, Ties, drop_patterns, key_edits, tie_pairs
from ckptscope.model.repairs import Repairs
from ckptscope.saving.export import export as run_export
from ckptscope.saving.results import SaveResult

__all__ = ["export", "run_export"]


@guarded()
def export(
    src: Source,
    dst: Path | None,
    *,
    to: object = None,
    select: str | None = "",
    strip_prefix: str | None = "",
    add_prefix: str | None = "",
    rename: Renames | None = (),
    drop: str | Iterable[str] | None = (),
    tie: Ties | None = (),
    drop_optimizer: bool = False,
    state_dict: bool = False,
    portable: bool = False,
    salvage: bool = False,
    dequantize: bool = False,
    dtype: object = None,
    compact: bool = True,
    format: str | None = None,
    max_shard_size: str | int | None = None,
    force: bool = False,
    dry_run: bool = False,
    alone: bool = False,
    progress: OnProgress | None = None,
    cancel: CancelToken | None = None,
) -> SaveResult:
    """Writes a repaired copy of a checkpoint, as `ckptscope export` does. The repairs combine.

    Args:
        src: A file, a folder of shards, a URL, or an open checkpoint.
        dst: The new file, or for "huggingface" the new folder.
        to: The device to save on: a string or a `torch.device`.
        select: Keep only this subtree.
        strip_prefix, add_prefix: Remove a prefix from keys, or put one before the weights' keys.
        rename: Renames to make in order, after the prefixes: "REGEX=NEW" texts, (regex, new) pairs, or a mapping.
            A pair whose `new` is None drops the keys, at that place in the order.
        drop: Regular expressions for the keys to leave out, after the renames.
        tie: Keys to add last, each for the tensor of another: "NEW=KEY" texts, (new, key) pairs, or a mapping.
        drop_optimizer: Leave out optimizer state.
        state_dict: Turn each pickled model into its state dict.
        portable: Make a copy that default `torch.load` accepts; on the CPU, unless `to` says otherwise.
        salvage: Keep the whole tensors of a damaged file.
        dequantize: Decode quantized weights, under the names that the plain model has. It raises if any cannot be.
        dtype: Cast floating-point tensors to this: a name or a `torch.dtype`.
        compact: Keep only the viewed part of each storage.
        format: "torch", "safetensors", "legacy" for torch before 1.6, or "huggingface" for a folder that
            from_pretrained loads. By default the name of `dst` decides between the first two.
        max_shard_size: For "huggingface", the largest file of weights: bytes, or a size such as "5GB", the default.
        force: Replace `dst` if it exists.
        dry_run: Say what would change, and write nothing. If `dst` would be refused, the result's `refusal` says why.
        alone: Open a shard without the rest of its set.

    Returns:
        A `SaveResult`, whose `left_out` names every part of the source that the copy lacks.

    Example:
        ckptscope.export("last.ckpt", "weights.safetensors", select="state_dict", strip_prefix="module.")
    """
    repairs = Repairs(
        to=optional_text(to),
        select=select or "",
        strip_prefix=strip_prefix or "",
        add_prefix=add_prefix or "",
        drop_optimizer=drop_optimizer,
        state_dict=state_dict,
        portable=portable,
        salvage=salvage,
        dequantize=dequantize,
        dtype=optional_text(dtype),
        compact=compact,
        format=format,
        max_shard_size=optional_text(max_shard_size),
        rename=key_edits(rename),
        drop=drop_patterns(drop),
        tie=tie_pairs(tie),
    )
    check_destination(dst, dry_run=dry_run)
    job = new_job(progress, cancel)
    with opened(src, job, alone=alone) as checkpoint:
        return run_export(checkpoint, dst, repairs, job, force=force, dry_run=dry_run)
