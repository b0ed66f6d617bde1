"""Export: a new file with repairs applied, streamed tensor by tensor."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from ckptscope.checkpoint import Checkpoint
from ckptscope.contents.entries import entries, label
from ckptscope.contents.index import Index, NamedTensor, dotted
from ckptscope.contents.roles import is_step_count
from ckptscope.contents.weights import is_model, select, state_dict, ties, weights_name
from ckptscope.dtypes import CAST_TARGETS, ITEM_BYTES, is_floating
from ckptscope.errors import CkptscopeError, UsageError
from ckptscope.jobs import Job
from ckptscope.parsing import collector_paused, parse_errors
from ckptscope.pickles.records import Ordered, metadata_of
from ckptscope.saving.atomic import atomic_file, local_destination
from ckptscope.saving.checks import require_whole, spare_the_original, warn_of_losses, what_stays
from ckptscope.saving.conversion import DROPPED, Converter
from ckptscope.saving.crcs import CrcWatch, failed_crcs
from ckptscope.saving.extracts import StoragePlan
from ckptscope.saving.placement import Placement
from ckptscope.saving.renaming import dotted_prefix, rename_keys
from ckptscope.saving.repairs import Repairs
from ckptscope.saving.results import Remarks, SaveResult
from ckptscope.saving.safetensors_writer import SafetensorsLayout
from ckptscope.saving.torch_writer import TorchLayout
from ckptscope.saving.verify import check_exported
from ckptscope.tensors import Piece, Tensor
from ckptscope.text import counted, listed

_PREVIEWED_NAMES = 200
_DTYPE_ALIASES = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
# Their pickles name classes that exist only inside the archive.
_ALWAYS_PORTABLE = ("torchscript", "mobile", "package")


def _settled(checkpoint: Checkpoint, repairs: Repairs, as_safetensors: bool) -> Repairs:
    if repairs.dtype is not None:
        dtype = str(repairs.dtype).removeprefix("torch.").lower()
        repairs = replace(repairs, dtype=_DTYPE_ALIASES.get(dtype, dtype))
        if repairs.dtype not in CAST_TARGETS:
            raise UsageError(f"Cannot cast to {dtype!r}; choose one of {', '.join(CAST_TARGETS)}.")
    if repairs.portable and repairs.to is None:
        repairs = replace(repairs, to="cpu")
    if checkpoint.format in _ALWAYS_PORTABLE:
        repairs = replace(repairs, portable=True, state_dict=repairs.state_dict or not repairs.portable)
    renames = (repairs.strip_prefix or repairs.add_prefix) and not repairs.portable
    return replace(repairs, state_dict=True) if as_safetensors or renames else repairs


def _selected(checkpoint: Checkpoint, repairs: Repairs) -> Any:
    if not repairs.select:
        if not checkpoint.extras:
            return checkpoint.root
        weights = state_dict(checkpoint.root) if is_model(checkpoint.root) else checkpoint.root
        return Ordered({**weights, **dict(Index(None, checkpoint.extras, {}).tensors)})
    value, _, prefix = select(checkpoint, repairs.select)
    if not prefix:
        return value
    labelled = ((label(key, at), child) for at, (key, child) in enumerate(entries(value) or ()))
    part = Ordered((key, child) for key, child in labelled if key.startswith(prefix))
    part.state = dict(value.state) if isinstance(value, Ordered) and isinstance(value.state, dict) else None
    if part.state and (metadata := metadata_of(part)) is not None:
        part.state["_metadata"] = {k: v for k, v in metadata.items() if f"{label(k, 0)}.".startswith(prefix)}
    rename_keys(part, prefix, "")
    return part


class _Export:
    def __init__(self, checkpoint: Checkpoint, repairs: Repairs, damaged: set[Piece], job: Job) -> None:
        self.checkpoint, self.repairs = checkpoint, repairs
        self.placement = Placement(checkpoint, repairs.to and str(repairs.to), rebuilding=True)

        def is_lost(tensor: Tensor) -> bool:
            return tensor.missing or not damaged.isdisjoint(tensor.pieces)

        self.converter = Converter(checkpoint, repairs, self.placement, is_lost, job)
        self.changes = self.converter.changes
        self.root = self.converter.convert(_selected(checkpoint, repairs), "")
        if self.root is DROPPED or (checkpoint.tensors and repairs.salvage and not self.converter.tensors):
            raise CkptscopeError("These options leave nothing to save; change them, or get a fresh copy.")
        for parent, chosen in select(checkpoint, repairs.select).trail:
            for position, (key, _) in enumerate(entries(parent) or ()):
                if key is not chosen:
                    self.changes.add(f"Left out, being outside {repairs.select!r}", label(key, position))
        before = [name for name, _ in Index(self.root, {}, {}).tensors]
        self._rename()
        self.index = Index(self.root, {}, {})
        self.renamed = tuple(
            (dotted(repairs.select, old), new)
            for old, (new, _) in zip(before, self.index.tensors[:_PREVIEWED_NAMES], strict=False)
        )

    def _rename(self) -> None:
        repairs, state_dicts = self.repairs, self.converter.state_dicts
        strip, add = dotted_prefix(repairs.strip_prefix), dotted_prefix(repairs.add_prefix)
        weights = self.root
        if add and not repairs.select:
            weights = self.converter.copy_of(select(self.checkpoint, weights_name(self.checkpoint)).value) or weights
        stripped = added = 0
        for name, state in state_dicts:
            matches = sum(isinstance(key, str) and key.startswith(strip) for key in state) if strip else 0
            if matches and strip == "module." and "n_averaged" in state and state is not self.root:
                self.changes.add("Not stripped, since an AveragedModel's keys have this prefix", name)
                matches = 0
            if matches or (add and state is weights):
                rename_keys(state, strip if matches else "", add if state is weights else "")
                stripped, added = stripped + matches, added + len(state) * (state is weights)
        if strip and not stripped:
            raise CkptscopeError(f"No tensor's key starts with {strip!r}; look at the names with `ckptscope info`.")
        if add and not added:
            raise CkptscopeError("There is no state dict to add the prefix to; choose one with --select.")
        for verb, prefix, count in (("Stripped", strip, stripped), ("Added", add, added)):
            if prefix:
                self.changes.add(f"{verb} the prefix {prefix!r} ({counted(count, 'key')})")

    def new_dtype(self, named: NamedTensor) -> str:
        name, tensor = named
        target = self.repairs.dtype
        of_optimizer = tensor in self.converter.optimizer_state
        exempt = tensor in self.converter.auxiliary or (of_optimizer and is_step_count(name, tensor))
        if not target or target == tensor.dtype or not is_floating(tensor.dtype) or exempt:
            return tensor.dtype
        if of_optimizer and ITEM_BYTES[target] < ITEM_BYTES[tensor.dtype]:
            self.changes.add("Not cast, since an optimizer's small moments would become zero", name)
            return tensor.dtype
        is_float8 = target.startswith("float8")
        if tensor.recipe or (is_float8 and tensor.flags):
            self.changes.add(f"Not cast, being a {tensor.kind if tensor.recipe else 'negated'} tensor", name)
            return tensor.dtype
        if is_float8 and tensor.requires_grad and not tensor.is_parameter:
            self.changes.add("No longer requires a gradient, since torch cannot load that in float8", name)
            tensor.requires_grad = False
        self.changes.add(f"Cast to {target}", name)
        return target

    def torch_layout(self) -> TorchLayout:
        for names in ties(self.index.tensors):
            for name in names:
                self.changes.add("Tied tensors stay tied, and are stored once", name)
        old = {tensor.device for _, tensor in self.converter.tensors}
        plan = StoragePlan(self.converter.tensors, self.new_dtype, self.repairs.compact, self.placement, self.changes)
        if moved := sorted(d for d in old if d and self.placement.target(d) != d):
            self.changes.add(f"Moved from {', '.join(moved)} to {self.placement.target(moved[0])}")
        return TorchLayout(self.root, plan.extracts)

    def safetensors_layout(self) -> SafetensorsLayout:
        for name, _ in self.index.plain_values():
            self.changes.add("Dropped, since safetensors holds only tensors", name)
        if self.repairs.to not in (None, "cpu"):
            self.changes.add("safetensors records no device; name one when you load it")
        return SafetensorsLayout(self.index.tensors, self.new_dtype, self.changes)


def _refuse_hidden_damage(watch: CrcWatch, job: Job) -> None:
    """Where the copy does not carry the source's CRC, this is the last chance to hold the data against it."""
    if damaged := watch.failures(job):
        raise CkptscopeError(
            f"The bytes of {listed(damaged)} do not match their CRC; get a fresh copy, or keep the rest with --salvage."
        )


def export(
    checkpoint: Checkpoint,
    destination: str | os.PathLike[str] | None,
    repairs: Repairs,
    job: Job,
    *,
    force: bool = False,
    as_safetensors: bool = False,
) -> SaveResult:
    """With no `destination`, only says what would happen, in the format that `as_safetensors` names."""
    path = "" if destination is None else local_destination(destination)
    as_safetensors = path.endswith(".safetensors") if path else as_safetensors
    repairs = _settled(checkpoint, repairs, as_safetensors)
    if not repairs.salvage:
        require_whole(checkpoint)
    damaged = failed_crcs(checkpoint, job)[0] if repairs.salvage and path else set()
    job.begin("Planning the copy")
    with collector_paused(), parse_errors():
        plan, notes = _Export(checkpoint, repairs, damaged, job), Remarks()
        layout = plan.safetensors_layout() if as_safetensors else plan.torch_layout()
    size = layout.size
    for problem in checkpoint.problems:
        if problem.code in ("missing-shard", "bad-index", "truncated"):
            notes.add(problem.message)
    if repairs.salvage and not path:
        notes.add("CRCs are checked when saving, which may leave out more tensors")
    if path:
        warn_of_losses(checkpoint, notes, job)
        with atomic_file(path, size, force, job) as pending:
            job.begin(f"Writing {os.path.basename(path)}", size)
            layout.write(pending.sink, notes, watch := CrcWatch())
            job.begin("Checking the copy")
            checkpoint.check_unchanged()  # First, since a change also fails CRCs.
            _refuse_hidden_damage(watch, job)
            spare_the_original(checkpoint, path, notes)
            check_exported(pending.synced(), job)
            checkpoint.check_unchanged(replacing=path)
            size = pending.sink.position
    return SaveResult(
        destination=path,
        format="safetensors" if as_safetensors else "zip",
        size=size,
        tensors=len(plan.index.tensors),
        stayed=() if as_safetensors else what_stays(checkpoint, plan.placement),
        changes=plan.changes.frozen(),
        notes=notes.frozen(),
        renamed=plan.renamed,
    )
