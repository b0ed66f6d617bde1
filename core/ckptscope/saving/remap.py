"""Remap: new device tags, and every other byte copied."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ckptscope.base.errors import CkptscopeError, Unreadable, UsageError
from ckptscope.base.jobs import Job
from ckptscope.base.parsing import collector_paused
from ckptscope.model.checkpoint import SUFFIXES, Checkpoint
from ckptscope.model.devices import parse_target
from ckptscope.model.integrity import require_whole
from ckptscope.model.placement import Placement
from ckptscope.model.tensors import Storage
from ckptscope.saving.atomic import atomic_folder, copy_file, local_destination, rehearse
from ckptscope.saving.checks import (
    refusal_of,
    spare_the_original,
    warn_of_a_misleading_name,
    warn_of_failed_records,
    what_stays,
)
from ckptscope.saving.ledger import Ledger, Reason
from ckptscope.saving.remainders import enter_companions, enter_remap_losses
from ckptscope.saving.results import Remarks, SaveResult
from ckptscope.saving.retagging import add_notes, changes_nothing, estimated_size, moves_of, write_remapped
from ckptscope.storage import sources
from ckptscope.storage.sources import ByteSource

_LARGEST_COMPANION = 256 << 20
_NOT_CARRIED = Reason("Not copied, being a folder or other weights")


def _carried_companions(checkpoint: Checkpoint, ledger: Ledger) -> dict[str, ByteSource]:
    carried = {}
    for name, location in checkpoint.companions.items():
        try:
            source = sources.open_source(location)
        except Unreadable:
            source = None
        if source and (
            name.endswith(".json") or source.size < (1 << 20 if name.endswith(SUFFIXES) else _LARGEST_COMPANION)
        ):
            carried[name] = source
        else:
            ledger.leave_out(_NOT_CARRIED, name)
    return carried


def _write_folder(
    checkpoint: Checkpoint,
    placement: Placement,
    carried: dict[str, ByteSource],
    path: str,
    *,
    force: bool,
    verify: bool,
    job: Job,
) -> int:
    size = 0
    with atomic_folder(path, [*checkpoint.members, *carried], estimated_size(checkpoint), force) as folder:
        for name, shard in checkpoint.members.items():
            os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
            size += write_remapped(shard, placement, os.path.join(folder, name), False, verify, job)
        for name, source in carried.items():
            size += copy_file(source, os.path.join(folder, name), job)
        checkpoint.check_unchanged(replacing=path)
    return size


def _checked_path(checkpoint: Checkpoint, destination: str, notes: Remarks, job: Job) -> str:
    """Where the copy goes, provided that the name suits it and the original is not put at risk."""
    if destination.lower().endswith(".safetensors"):
        raise UsageError("A remap keeps torch's format, which that name would hide; use `export` for safetensors.")
    warn_of_a_misleading_name(destination, notes)
    path = local_destination(destination, is_folder=not checkpoint.rewrite)
    warn_of_failed_records(checkpoint, notes, job)
    spare_the_original(checkpoint, path, notes)
    return path


def _by_device_map(checkpoint: Checkpoint, given: Mapping[str, object], *, has_rest: bool) -> dict[Storage, str]:
    from ckptscope.model.device_maps import in_checkpoint, parse_device_map

    device_map = parse_device_map(given, lambda name: parse_target(f"cuda:{name}" if isinstance(name, int) else name))
    return in_checkpoint(checkpoint, device_map, may_be_partial=has_rest)


def _asks_for_the_weights_alone(checkpoint: Checkpoint, destination: str | os.PathLike[str] | None) -> bool:
    """A folder whose weights are one file gives that file to a destination that is named like one."""
    name = os.fspath(destination or "")
    if checkpoint.container.is_folder or not name.lower().endswith(SUFFIXES) or os.path.isdir(name):
        return False
    if not checkpoint.rewrite:
        raise UsageError(
            f"The copy of a folder is a folder, and {name} is a file's name; give a new folder's name, or export "
            "the weights alone."
        )
    return True


def remap(
    checkpoint: Checkpoint,
    destination: str | os.PathLike[str] | None,
    to: str | None,
    mapping: Mapping[str, str] | None,
    job: Job,
    *,
    force: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    device_map: Mapping[str, object] | None = None,
) -> SaveResult:
    """Writes the copy. With `dry_run`, or with no `destination`, only says what would happen.

    `device_map` places tensors by their names, and leaves the rest to `mapping` and `to`.
    """
    if to is None and not mapping and device_map is None:
        raise UsageError("Say where the tensors should go, with --to DEVICE or --map OLD=NEW.")
    by_storage = None
    if device_map is not None and not checkpoint.no_remap:
        by_storage = _by_device_map(checkpoint, device_map, has_rest=to is not None)
    if checkpoint.folder and not _asks_for_the_weights_alone(checkpoint, destination):
        from ckptscope.saving.folder_remap import FolderRemap

        whole = FolderRemap(checkpoint, checkpoint.folder, to, mapping, by_storage, job)
        return whole.save(destination, force=force, verify=verify, dry_run=dry_run)
    placement = Placement(checkpoint, to, None if checkpoint.no_remap else mapping, by_storage=by_storage)
    if obstacle := checkpoint.why_not_rewritable():
        decode = " --dequantize" if any(tensor.kind == "encoded" for _, tensor in checkpoint.tensors) else ""
        raise CkptscopeError(f"{obstacle} To export: ckptscope export SRC out.pth --to {to or 'DEVICE'}{decode}")
    require_whole(checkpoint)
    placement.check_keys_stay_distinct()
    ledger, path, size = Ledger(), "", estimated_size(checkpoint)
    add_notes(checkpoint, placement, ledger.notes)
    enter_remap_losses(checkpoint, ledger)
    is_folder, carried = not checkpoint.rewrite, {}
    if is_folder:
        carried = _carried_companions(checkpoint, ledger)
    else:
        enter_companions(checkpoint, ledger)
    name, refusal = None if destination is None else os.fspath(destination), None
    if name is not None and dry_run:
        names = [*checkpoint.members, *carried] if is_folder else None
        refusal = refusal_of(lambda: rehearse(_checked_path(checkpoint, name, ledger.notes, job), size, force, names))
    elif name is not None:
        path = _checked_path(checkpoint, name, ledger.notes, job)
        with collector_paused():
            if is_folder:
                size = _write_folder(checkpoint, placement, carried, path, force=force, verify=verify, job=job)
            else:
                size = write_remapped(checkpoint, placement, path, force, verify, job)
    moves = moves_of(checkpoint, placement)
    result = SaveResult(
        destination=path,
        format=checkpoint.format,
        size=size,
        tensors=len(checkpoint.tensors),
        moves=moves,
        changes_nothing=changes_nothing(checkpoint, moves),
        stayed=what_stays(checkpoint, placement),
        refusal=refusal,
    )
    return ledger.entered_in(result)
