"""Remaps a folder as one thing: each file that names a device is rewritten, and every other is carried along."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ckptscope.base.errors import CkptscopeError, Unreadable
from ckptscope.base.jobs import Job
from ckptscope.base.parsing import collector_paused
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.places import named_devices
from ckptscope.model.devices import parse_target
from ckptscope.model.folders import UNREAD_ROLES, Companion, Folder
from ckptscope.model.integrity import damage, require_whole
from ckptscope.model.placement import Placement
from ckptscope.model.tensors import Storage
from ckptscope.saving.atomic import atomic_folder, copy_file, local_destination, rehearse
from ckptscope.saving.checks import refusal_of, spare_the_original, warn_of_failed_records, what_stays
from ckptscope.saving.in_place import keep_in_place, links_above
from ckptscope.saving.ledger import Ledger, Reason
from ckptscope.saving.remainders import enter_remap_losses
from ckptscope.saving.results import Move, Remark, Remarks, SaveResult
from ckptscope.saving.retagging import add_notes, changes_nothing, estimated_size, moves_of, write_remapped
from ckptscope.saving.verify import check_copied, require_crcs
from ckptscope.storage import sources
from ckptscope.storage.sources import ByteSource

_APART = Reason("Not copied, being another checkpoint or a tool's own folder", is_asked=True)
_NO_FILE = Reason("Not copied, being a broken link or no regular file")
_UNLINKED = "No longer a link, so that what it led to stays as it was"
_RNG_STAYS = "Kept on the CPU, because RNG state can only be restored from a CPU tensor"


class _Rewrite(NamedTuple):
    """One file that gets new tags."""

    checkpoint: Checkpoint
    placement: Placement


def _summed(moves: list[Move]) -> tuple[Move, ...]:
    storages, nbytes, places = (Counter[tuple[str, str]]() for _ in range(3))
    for move in moves:
        storages[move.old, move.new] += move.storages
        nbytes[move.old, move.new] += move.nbytes
        places[move.old, move.new] += move.places
    return tuple(Move(*route, storages[route], nbytes[route], places[route]) for route in sorted(storages))


def _enter(remarks: tuple[Remark, ...], into: Remarks, file: str) -> None:
    """Enters one file's remarks among the folder's. The weights, whose `file` is empty, keep their names."""
    for remark in remarks:
        add = into.warn if remark.is_warning else into.add
        for key in remark.keys or ("",):
            add(remark.text, ".".join(filter(None, (file, key))))


class FolderRemap:
    """Works out what becomes of each file. `by_storage` is for the weights alone."""

    def __init__(
        self,
        weights: Checkpoint,
        folder: Folder,
        to: str | None,
        mapping: Mapping[str, str] | None,
        by_storage: Mapping[Storage, str] | None,
        job: Job,
    ) -> None:
        self._weights, self._folder, self._job = weights, folder, job
        self._ledger, self._stayed = Ledger(), Remarks()
        self._moves: list[Move] = []
        self._rewrites: dict[str, _Rewrite] = {}
        self._to, self._mapping = to, mapping
        self._present = named_devices(*weights.with_companions(job))
        require_whole(weights)
        folder.check_unchanged()
        self._plan_weights(Placement(weights, to, mapping, by_storage=by_storage, present=self._present))
        for companion in folder.companions(job):
            self._plan_companion(companion)

    def _plan_weights(self, placement: Placement) -> None:
        weights = self._weights
        has_files = weights.container.is_sharded or weights.container.has_ranks
        files = weights.members if has_files else {weights.name: weights}
        if not any(file.container.records_devices and not file.container.is_folder for file in files.values()):
            self._ledger.notes.add("The weights record no device, and are copied as they are")
            return
        self._account_for(weights, placement, "")
        for name, file in files.items():
            self._plan_file(name, file, placement)

    def _plan_companion(self, companion: Companion) -> None:
        state, file = companion.checkpoint, companion.file
        if trouble := damage(state) if state else str(companion.error):
            if companion.role not in UNREAD_ROLES:
                raise CkptscopeError(
                    f"{file} is not whole, so training could not resume from a copy. {trouble} Get a fresh copy of "
                    "it, move it out of the folder, or export the weights alone.",
                    companion.error.code if companion.error else "truncated",
                )
            self._ledger.notes.add("Copied as it is, since it cannot be read", file)
        if trouble or not state or not state.container.records_devices:
            return
        if companion.role == "RNG":
            placement = Placement(state, "cpu")
            if any(parse_target(new) != "cpu" for new in (self._to or "cpu", *(self._mapping or {}).values())):
                self._stayed.add(_RNG_STAYS, file)
        else:
            placement = Placement(state, self._to, self._mapping, present=self._present)
        self._account_for(state, placement, file)
        self._plan_file(file, state, placement)

    def _account_for(self, checkpoint: Checkpoint, placement: Placement, file: str) -> None:
        placement.check_keys_stay_distinct()
        notes = Remarks()
        add_notes(checkpoint, placement, notes)
        _enter(notes.frozen(), self._ledger.notes, file)
        _enter(what_stays(checkpoint, placement), self._stayed, file)
        self._moves += moves_of(checkpoint, placement)

    def _plan_file(self, name: str, file: Checkpoint, placement: Placement) -> None:
        if not file.container.records_devices or changes_nothing(file, moves_of(file, placement)):
            return
        if obstacle := file.why_not_rewritable():
            raise CkptscopeError(f"{name} cannot be remapped. {obstacle} Move it out of the folder first.")
        enter_remap_losses(file, self._ledger, name)
        self._rewrites[name] = _Rewrite(file, placement)

    def _carried(self, opened: contextlib.ExitStack) -> dict[str, ByteSource]:
        carried = {}
        for name in self._folder.listing.files:
            location = sources.join(self._folder.opened_as, name)
            if name in self._rewrites:
                continue
            try:
                carried[name] = opened.enter_context(contextlib.closing(sources.open_source(location)))
            except Unreadable:
                if os.path.isfile(location):
                    raise
                self._ledger.leave_out(_NO_FILE, name)
        return carried

    def _is_source(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samefile(path, self._folder.location)
        return False

    def _kept_in_place(self) -> list[str]:
        """Hidden folders, such as .git. One with other checkpoints in it may be a live run, and is never replaced."""
        return [name for name in self._folder.listing.apart if os.path.basename(name).startswith(".")]

    def _names(self, carried: dict[str, ByteSource], kept: list[str]) -> list[str]:
        """Everything that the copy has."""
        root = self._folder.location
        names = [*self._rewrites, *carried, *self._folder.listing.folders, *kept]
        for place, folders, files in (level for name in kept for level in os.walk(os.path.join(root, name))):
            names += [os.path.relpath(os.path.join(place, name), root) for name in (*folders, *files)]
        return names

    def _checked_path(self, destination: str) -> str:
        path, notes = local_destination(destination, is_folder=True), self._ledger.notes
        self._folder.check_same_files()
        for name, rewrite in self._rewrites.items():
            failed = Remarks()
            warn_of_failed_records(rewrite.checkpoint, failed, self._job)
            _enter(failed.frozen(), notes, name)
        spare_the_original(self._weights, path, notes)
        return path

    def _fill(self, target: str, carried: dict[str, ByteSource], *, in_place: bool, verify: bool) -> int:
        """Returns the size of the files."""
        job, root, size = self._job, self._folder.location, 0
        if in_place:
            keep_in_place(root, target, self._folder.listing, self._rewrites, self._kept_in_place())
        for name in () if in_place else self._folder.listing.folders:
            os.makedirs(os.path.join(target, name), exist_ok=True)
        for name, (checkpoint, placement) in self._rewrites.items():
            path = os.path.join(target, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            size += write_remapped(checkpoint, placement, path, False, verify, job)
        if in_place:
            # The Trainer deletes the checkpoints whose folders seem oldest.
            shutil.copystat(root, target)
        else:
            job.begin("Copying the other files", sum(source.size for source in carried.values()))
            for name, source in carried.items():
                copy_file(source, os.path.join(target, name), job)
            for name, source in carried.items() if verify else ():
                check_copied(source, os.path.join(target, name), job)
        return size + sum(source.size for source in carried.values())

    def save(
        self, destination: str | os.PathLike[str] | None, *, force: bool, verify: bool, dry_run: bool
    ) -> SaveResult:
        """Writes the copy. With `dry_run`, or with no `destination`, only says what would happen."""
        name, path, refusal = None if destination is None else os.fspath(destination), "", None
        in_place = name is not None and self._is_source(sources.normalise(name))
        kept = self._kept_in_place() if in_place else []
        for apart in (each for each in self._folder.listing.apart if each not in kept):
            self._ledger.leave_out(_APART, apart)
        for link in links_above(self._folder.location, self._rewrites) if in_place else ():
            self._ledger.notes.add(_UNLINKED, link)
        with contextlib.ExitStack() as opened:
            carried = self._carried(opened)
            names = self._names(carried, kept)
            rewritten = sum(estimated_size(rewrite.checkpoint) for rewrite in self._rewrites.values())
            size = rewritten + sum(source.size for source in carried.values())
            room = rewritten if in_place else size
            if name is not None and dry_run:
                refusal = refusal_of(lambda: rehearse(self._checked_path(name), room, force, names))
            elif name is not None:
                path = self._checked_path(name)
                with collector_paused(), atomic_folder(path, names, room, force) as target:
                    if verify:
                        require_crcs(self._weights.with_companions(), self._job)
                    size = self._fill(target, carried, in_place=in_place, verify=verify)
                    self._weights.check_unchanged(replacing=path)
                    self._folder.check_unchanged(replacing=path)
                    self._job.check()
        result = SaveResult(
            destination=path,
            format=self._weights.format,
            size=size,
            tensors=sum(len(each.tensors) for each in self._weights.with_companions()),
            moves=_summed(self._moves),
            changes_nothing=not self._rewrites,
            stayed=self._stayed.frozen(),
            refusal=refusal,
        )
        for file in self._rewrites:
            self._ledger.changes.add("Rewritten", file)
        return self._ledger.entered_in(result)
