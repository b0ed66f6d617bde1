"""Export: a new file with repairs applied, streamed tensor by tensor."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from ckptscope.base.errors import CkptscopeError, UsageError
from ckptscope.base.jobs import Job
from ckptscope.base.parsing import collector_paused, parse_errors
from ckptscope.base.text import counted, listed
from ckptscope.formats import legacy, safetensors, torch_zip
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import Index, dotted
from ckptscope.model.contents.rows import RowEdit
from ckptscope.model.contents.weights import tensors_in, ties, weights_name
from ckptscope.model.crcs import CrcWatch, failed_crcs
from ckptscope.model.downloads import confirm_download
from ckptscope.model.dtypes import parse_cast_target
from ckptscope.model.integrity import require_whole
from ckptscope.model.placement import Placement
from ckptscope.model.repairs import Repairs
from ckptscope.model.tensors import Piece, Tensor
from ckptscope.saving.atomic import atomic_file, atomic_folder, local_destination, rehearse
from ckptscope.saving.balance import balance
from ckptscope.saving.casting import Caster
from ckptscope.saving.checks import (
    chosen_format,
    refusal_of,
    spare_the_original,
    warn_of_a_misleading_name,
    warn_of_failed_records,
    what_stays,
)
from ckptscope.saving.conversion import DROPPED, Converter
from ckptscope.saving.extracts import StoragePlan
from ckptscope.saving.flattening import flatten
from ckptscope.saving.huggingface.layout import FolderLayout
from ckptscope.saving.huggingface.options import for_one_model
from ckptscope.saving.key_editor import InsideAnObject, KeyEditor
from ckptscope.saving.ledger import Ledger, Reason
from ckptscope.saving.legacy_writer import LegacyLayout
from ckptscope.saving.pattern_edits import apply_pattern
from ckptscope.saving.remainders import enter_companions, enter_export_losses
from ckptscope.saving.renaming import dotted_prefix, rename_keys
from ckptscope.saving.results import SaveResult
from ckptscope.saving.row_edits import EditedRows, apply_row_edits
from ckptscope.saving.safetensors_writer import SafetensorsLayout
from ckptscope.saving.selection import choose, places_on_the_way
from ckptscope.saving.torch_writer import TorchLayout
from ckptscope.saving.tying import with_ties
from ckptscope.saving.verify import check_exported

_PREVIEWED_NAMES = 200
_FORMATS = {"torch": torch_zip.FORMAT, "legacy": legacy.FORMAT, "safetensors": safetensors.FORMAT}
_FOLDER = "huggingface"
_OF_SAFETENSORS = ("safetensors", _FOLDER)
_LATER_SAVE = Reason("Left out, being a later torch.save in the same file; export each with --select")


def _settled(source: EditedRows, repairs: Repairs) -> Repairs:
    """The user's options, with those that they imply for this source and format."""
    if repairs.dtype is not None:
        repairs = replace(repairs, dtype=parse_cast_target(repairs.dtype))
    if repairs.portable and repairs.to is None:
        repairs = replace(repairs, to="cpu")
    if source.checkpoint.container.has_own_classes:
        repairs = replace(repairs, portable=True, state_dict=repairs.state_dict or not repairs.portable)
    renames = (repairs.strip_prefix or repairs.add_prefix) and not repairs.portable
    takes_state_dicts = repairs.format in _OF_SAFETENSORS or renames or (source.reach_a_model and not repairs.portable)
    return replace(repairs, state_dict=True) if takes_state_dicts else repairs


class _Export:
    """The copy's structure and layout, worked out before anything is written."""

    def __init__(self, edited: EditedRows, asked: Repairs, repairs: Repairs, damaged: set[Piece], job: Job) -> None:
        checkpoint, as_safetensors = edited.checkpoint, repairs.format in _OF_SAFETENSORS
        self._checkpoint, self._job = checkpoint, job
        self._repairs, self._editor = repairs, KeyEditor(job)
        self.placement = Placement(checkpoint, repairs.to and str(repairs.to), rebuilding=True)
        self.ledger = Ledger()
        edited.enter_in(self.ledger)

        def is_lost(tensor: Tensor) -> bool:
            return tensor.missing or not damaged.isdisjoint(tensor.pieces)

        # Only the weights get a new prefix, even if their dictionary is also kept under another name.
        self._prefixed = weights_name(checkpoint) if repairs.add_prefix and not repairs.select else ""
        edits_tensors = bool(repairs.dtype or repairs.strip_prefix or repairs.add_prefix or repairs.key_edits)
        self._converter = Converter(
            checkpoint,
            asked=asked,
            repairs=repairs,
            placement=self.placement,
            is_lost=is_lost,
            private=places_on_the_way(checkpoint, self._prefixed) if self._prefixed else {},
            unpacks_archives=as_safetensors or (repairs.portable and edits_tensors),
            ledger=self.ledger,
            job=job,
        )
        source, extras = self._choose()
        with self.ledger.within(repairs.select.removesuffix(".")):
            self._root = self._convert(source, extras)
            self._edit_keys()
            self.tensors = flatten(self._root, self.ledger) if as_safetensors else tensors_in(self._root)
        if edited.settle:
            edited.settle({self._converter.origins[tensor] for _, tensor in self._converter.tensors}, self.ledger)
        enter_export_losses(
            checkpoint, self.ledger, keeps_metadata=as_safetensors, drops_optimizer=repairs.drop_optimizer
        )
        for name, inner in self._converter.unpacked:
            enter_export_losses(inner, self.ledger, keeps_metadata=False, name=name or "the archive")

        self._caster = Caster(checkpoint, repairs.dtype, self._converter, self.ledger.changes)
        self.layout: FolderLayout | SafetensorsLayout | TorchLayout | LegacyLayout
        if repairs.format == _FOLDER:
            self.layout = FolderLayout(checkpoint, self.tensors, self._caster.new_dtype, repairs, self.ledger)
            self.tensors = self.layout.tensors
        else:
            enter_companions(checkpoint, self.ledger)
            self.layout = self._safetensors_layout() if as_safetensors else self._torch_layout()
        self.renamed = self._first_names(edited.source_names)

    def _choose(self) -> tuple[object, dict[str, object]]:
        """The value to copy, and the extras that go with it."""
        select = self._repairs.select
        if not select:
            return self._checkpoint.root, self._checkpoint.extras
        value, outside = choose(self._checkpoint, select)
        for name in outside:
            self.ledger.leave_out(Reason(f"Left out, being outside {select!r}", is_asked=True), name)
        return value, {}

    def _convert(self, source: object, extras: dict[str, object]) -> object:
        """Makes the copy's structure, and enters in the ledger each value that it lacks."""
        checkpoint, converter = self._checkpoint, self._converter
        root = converter.convert(source, "")
        for name in (name for name in extras if name in checkpoint.members):
            self.ledger.leave_out(_LATER_SAVE, name)
        # A frozen script module keeps its weights among its constants.
        constants = {name: value for name, value in extras.items() if name not in checkpoint.members}
        if isinstance(root, dict):
            for name, tensor in Index(None, constants, {}).tensors:
                if name not in root and (copy := converter.convert(tensor, name)) is not DROPPED:
                    root[name] = copy
        if root is DROPPED or (checkpoint.tensors and self._repairs.salvage and not converter.tensors):
            raise CkptscopeError("These options leave nothing to save; change them, or get a fresh copy.")
        balance(source, root, converter.trail, self.ledger, self._job, additions=constants)
        return root

    def _edit_keys(self) -> None:
        """These edits come after the balance, so each enters in the ledger what it drops."""
        repairs = self._repairs
        if repairs.strip_prefix or repairs.add_prefix:
            self._change_prefixes()
        for edit in repairs.key_edits:
            self._root = apply_pattern(self._editor, self._root, edit, self.ledger)
        if any(new is None for _, new in repairs.key_edits):
            self._converter.keep_only_tensors_of(self._root)
            if not self._root:
                raise CkptscopeError("These options leave nothing to save; drop fewer keys.")
        if repairs.tie:
            self._root = with_ties(self._root, repairs.tie, self.ledger)

    def _first_names(self, source_names: dict[str, str]) -> tuple[tuple[str, str], ...]:
        """The source's name and the copy's, for the first tensors; those that an edit renamed come first."""
        repairs = self._repairs
        is_edited = bool(repairs.key_edits or source_names)
        earlier = self._editor.source_names(self._root)
        renamed, others = list[tuple[str, str]](), list[tuple[str, str]]()
        for name, _ in self.tensors if is_edited else self.tensors[:_PREVIEWED_NAMES]:
            old = dotted(repairs.select, earlier.get(name, name))
            is_renamed = is_edited and (name in earlier or old in source_names)
            (renamed if is_renamed else others).append((source_names.get(old, old), name))
        return tuple([*renamed, *others][:_PREVIEWED_NAMES])

    def _change_prefixes(self) -> None:
        repairs, changes = self._repairs, self.ledger.changes
        strip, add = dotted_prefix(repairs.strip_prefix), dotted_prefix(repairs.add_prefix)
        weights = self._converter.private_copies.get(self._prefixed, self._root)
        stripped = added = 0
        for name, state in self._converter.state_dicts:
            matches = sum(isinstance(key, str) and key.startswith(strip) for key in state) if strip else 0
            if matches and strip == "module." and "n_averaged" in state and state is not self._root:
                changes.add("Not stripped, since an AveragedModel's keys have this prefix", name)
                matches = 0
            if matches or (add and state is weights):
                old_keys = list(state)
                rename_keys(state, strip if matches else "", add if state is weights else "")
                self._editor.note_new_keys(state, old_keys)
                stripped += matches
                added += len(state) if state is weights else 0
        if strip and not stripped:
            raise CkptscopeError(f"No tensor's key starts with {strip!r}; look at the names with `ckptscope info`.")
        if add and not added:
            raise CkptscopeError("There is no state dict to add the prefix to; choose one with --select.")
        for verb, prefix, count in (("Stripped", strip, stripped), ("Added", add, added)):
            if prefix:
                changes.add(f"{verb} the prefix {prefix!r} ({counted(count, 'key')})")

    def _torch_layout(self) -> TorchLayout | LegacyLayout:
        changes, tensors = self.ledger.changes, self._converter.tensors
        for names in ties(self.tensors):
            for name in names:
                changes.add("Tied tensors stay tied, and are stored once", name)
        old = {tensor.device for _, tensor in tensors}
        plan = StoragePlan(tensors, self._caster.new_dtype, self._repairs.compact, self.placement, changes)
        if moved := sorted(d for d in old if d and self.placement.target(d) != d):
            changes.add(f"Moved from {', '.join(moved)} to {self.placement.target(moved[0])}")
        if self._repairs.format == "legacy":
            return LegacyLayout(self._root, plan.extracts, self.ledger.notes)
        return TorchLayout(self._root, plan.extracts)

    def _safetensors_layout(self) -> SafetensorsLayout:
        changes, metadata = self.ledger.changes, self._checkpoint.metadata.get(safetensors.METADATA)
        if self._repairs.to not in (None, "cpu"):
            changes.add("safetensors records no device; name one when you load it")
        kept = metadata if isinstance(metadata, dict) else {}
        return SafetensorsLayout(self.tensors, self._caster.new_dtype, changes, kept)


def _planned(source: EditedRows, asked: Repairs, damaged: set[Piece], job: Job) -> _Export:
    if asked.dequantize:
        from ckptscope.saving.dequantizing import dequantized

        source = dequantized(source, asked)
    if asked.format == _FOLDER:
        asked = for_one_model(source.checkpoint, asked)
    repairs = _settled(source, asked)
    try:
        return _Export(source, asked, repairs, damaged, job)
    except InsideAnObject:
        if repairs.state_dict or repairs.portable:
            raise
    # A model's keys can be edited only in its state dict.
    return _Export(source, asked, replace(repairs, state_dict=True), damaged, job)


def _refuse_hidden_damage(watch: CrcWatch, job: Job) -> None:
    """Where the copy does not carry the source's CRC, this is the last chance to hold the data against it."""
    if damaged := watch.failures(job):
        raise CkptscopeError(
            f"The bytes of {listed(damaged)} do not match their CRC; get a fresh copy, or keep the rest with --salvage."
        )


def _write(checkpoint: Checkpoint, plan: _Export, path: str, force: bool, job: Job) -> int:
    """Returns the size of the copy."""
    layout, notes, watch = plan.layout, plan.ledger.notes, CrcWatch()
    warn_of_failed_records(checkpoint, notes, job)
    spare_the_original(checkpoint, path, notes)

    def check_the_source() -> None:
        job.begin("Checking the copy")
        checkpoint.check_unchanged()  # First, since a change also fails CRCs.
        _refuse_hidden_damage(watch, job)
        confirm_download(checkpoint, job, crcs_were_checked=True)
        spare_the_original(checkpoint, path, notes)  # Again, since a cast warns as it goes.

    if isinstance(layout, FolderLayout):
        with atomic_folder(path, layout.names, layout.size, force) as folder:
            layout.write(folder, watch, job)
            check_the_source()
            checkpoint.check_unchanged(replacing=path)
            job.check()
        return layout.size
    with atomic_file(path, layout.size, force, job) as pending:
        job.begin(f"Writing {os.path.basename(path)}", layout.size)
        layout.write(pending.sink, notes, watch)
        check_the_source()
        check_exported(pending.synced(), plan.tensors, job)
        checkpoint.check_unchanged(replacing=path)
        return pending.sink.position


def _rehearse(checkpoint: Checkpoint, plan: _Export, destination: str, force: bool, job: Job) -> None:
    """Raises what `_write` would before its first byte."""
    names = plan.layout.names if isinstance(plan.layout, FolderLayout) else None
    path = local_destination(destination, is_folder=names is not None)
    warn_of_failed_records(checkpoint, plan.ledger.notes, job)
    spare_the_original(checkpoint, path, plan.ledger.notes)
    rehearse(path, plan.layout.size, force, names)


def export(
    checkpoint: Checkpoint,
    destination: str | os.PathLike[str] | None,
    repairs: Repairs,
    job: Job,
    *,
    force: bool = False,
    as_safetensors: bool = False,
    dry_run: bool = False,
    row_edits: Sequence[RowEdit] = (),
) -> SaveResult:
    """Writes the copy, in the format that `repairs` or else the name of `destination` asks for.

    With `dry_run` it only says what would happen. So it does with no `destination`, for which
    `as_safetensors` names the format.
    """
    name = "" if destination is None else os.fspath(destination)
    is_folder = repairs.format == _FOLDER
    if repairs.max_shard_size is not None and not is_folder:
        raise UsageError("Only a Hugging Face folder has shards; add --format huggingface.")
    path = "" if destination is None or dry_run else local_destination(destination, is_folder)
    written_as = chosen_format(repairs.format, name, as_safetensors=as_safetensors)
    as_safetensors = written_as in _OF_SAFETENSORS
    if not repairs.salvage:
        require_whole(checkpoint)
    damaged = failed_crcs(checkpoint, job)[0] if repairs.salvage and path else set()
    job.begin("Planning the copy")
    with collector_paused(), parse_errors():
        source = apply_row_edits(checkpoint, row_edits, job)
        plan = _planned(source, replace(repairs, format=written_as), damaged, job)
    notes = plan.ledger.notes
    for problem in checkpoint.problems:
        if problem.code in ("missing-shard", "bad-index", "truncated") or checkpoint.container.has_ranks:
            notes.add(problem.message)
    if repairs.salvage and not path:
        notes.add("CRCs are checked when saving, which may leave out more tensors")
    if not as_safetensors:
        warn_of_a_misleading_name(name, notes, also=(".pt2", ".ptl"))
    elif name and not is_folder and not name.lower().endswith(".safetensors"):
        notes.add("The copy is safetensors, which torch.load reads only under a name that ends in .safetensors")
    refusal = None
    if dry_run and destination is not None:
        refusal = refusal_of(lambda: _rehearse(checkpoint, plan, name, force, job))
    result = SaveResult(
        destination=path,
        format=_FOLDER if is_folder else _FORMATS[written_as].name,
        size=_write(checkpoint, plan, path, force, job) if path else plan.layout.size,
        tensors=len(plan.tensors),
        stayed=() if as_safetensors else what_stays(checkpoint, plan.placement),
        renamed=plan.renamed,
        refusal=refusal,
    )
    return plan.ledger.entered_in(result)
