"""oversized-storage, tied-weights and empty-weights: tensors that are not as large as they seem."""

from __future__ import annotations

from collections.abc import Iterator

from ckptscope.base.text import counted, format_bytes, listed
from ckptscope.findings.model import ERROR, NOTE, WARNING, Finding, finding
from ckptscope.findings.subject import Subject
from ckptscope.model.contents.index import dotted
from ckptscope.model.contents.weights import ties
from ckptscope.model.repairs import Fix, Repairs
from ckptscope.model.tensors import Storage

ORDER = 70
_NOTICEABLE_WASTE = 16 << 10
_DEEPSPEED_KEYS = ("ds_version", "ds_config", "param_shapes")


def _oversized(subject: Subject) -> Iterator[Finding]:
    views: dict[Storage, dict[object, tuple[str, int]]] = {}
    for name, tensor in subject.checkpoint.tensors:
        if tensor.storage and tensor.storage.nbytes > _NOTICEABLE_WASTE:
            views.setdefault(tensor.storage, {})[tensor.identity] = name, tensor.nbytes
    used = {storage: sum(size for _, size in found.values()) for storage, found in views.items()}
    if wasteful := [s for s, size in used.items() if s.nbytes - size > max(_NOTICEABLE_WASTE, s.nbytes // 4)]:
        keys = [name for storage in wasteful for name, _ in views[storage].values()]
        needed, stored = (sum(used[storage] for storage in wasteful), sum(storage.nbytes for storage in wasteful))
        message = (
            f"Views ({listed(keys)}) use {format_bytes(needed)}, but drag along {format_bytes(stored)} of storage."
        )
        advice = "An export keeps only what is used. Next time, save tensor.clone()."
        yield finding(
            "oversized-storage",
            WARNING,
            message,
            keys,
            advice,
            Fix("Compact", Repairs()),
            title="The file is larger than its tensors need",
        )


def _tied(subject: Subject) -> Iterator[Finding]:
    if groups := ties(subject.weights):
        keys = [dotted(subject.weights_name, name) for names in groups for name in names]
        shown = " = ".join(groups[0][:2]) + (f", and {len(groups) - 1:,} more" if groups[1:] else "")
        message = f"Some weights are tied ({shown}), and are stored and counted once."
        advice = "Remap and export keep ties. assign=True splits them, and safetensors cannot hold them."
        yield finding("tied-weights", NOTE, message, keys, advice, title="Some weights are tied")


def _were_sharded_away(subject: Subject, hollow: set[str]) -> bool:
    """Whether the empty tensors are placeholders. A layer may also keep one in place of a bias that it lacks."""
    root, tensors = subject.checkpoint.root, dict(subject.weights)
    if isinstance(root, dict) and any(key in root for key in _DEEPSPEED_KEYS):
        return True
    if len(hollow) > 1 and len(hollow) == len(tensors):
        return True
    weights = {name for name in tensors if name.rpartition(".")[2] == "weight"}
    # ZeRO-3 takes the large tensors and may leave the small: a bias with values belongs to a weight that had some.
    biases = (tensors.get(name.removesuffix("weight") + "bias") for name in weights & hollow)
    if any(bias and bias.numel for bias in biases):
        return True
    has_a_matrix = any(len(tensor.shape) > 1 and tensor.numel for tensor in tensors.values())
    return len(weights & hollow) * 2 > len(weights) or (len(weights & hollow) > 1 and not has_a_matrix)


def _empty(subject: Subject) -> Iterator[Finding]:
    tensors, weights = subject.checkpoint.tensors, subject.weights
    if on_meta := [name for name, tensor in tensors if tensor.kind == "meta"]:
        message = f"Saved on meta, with a shape and no data: {counted(len(on_meta), 'tensor')} ({listed(on_meta)})."
        advice = (
            "The model was saved before it was filled, or while offloaded; find the weights that it was loaded from."
        )
        yield finding("empty-weights", ERROR, message, on_meta, advice, title="Some tensors were saved without data")
    hollow = [name for name, tensor in weights if tensor.shape == (0,) and "float" in tensor.dtype]
    keys = [name for name, tensor in tensors if tensor.numel and tensor.storage and not tensor.storage.nbytes]
    if hollow and _were_sharded_away(subject, set(hollow)):
        keys += [dotted(subject.weights_name, name) for name in hollow]
    elif named := [dotted(subject.weights_name, name) for name in hollow if name.rpartition(".")[2] == "weight"]:
        message = f"There are no values in {counted(len(named), 'weight')} ({listed(named)}), unlike the others."
        advice = "That is right only if the model leaves them empty too."
        yield finding("empty-weights", NOTE, message, named, advice, title="Some weights are empty")
    if keys:
        message = (
            f"There is no data in {counted(len(keys), 'tensor')}: the weights were sharded away by DeepSpeed ZeRO-3 "
            "or FSDP, and lie in the ranks' own files."
        )
        advice = (
            "Open the global_step* folder, which has the whole model, and export it; or save again with "
            "stage3_gather_16bit_weights_on_model_save (DeepSpeed) or a full state dict (FSDP)."
        )
        yield finding("empty-weights", ERROR, message, keys, advice, title="The weights are in other files")


def find(subject: Subject) -> Iterator[Finding]:
    for rule in (_oversized, _tied, _empty):
        yield from rule(subject)
