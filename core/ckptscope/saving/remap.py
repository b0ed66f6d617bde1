"""Remap: new device tags, and every other byte copied."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping

from ckptscope.base.errors import CkptscopeError, Unreadable, UsageError
from ckptscope.base.jobs import Job
from ckptscope.base.parsing import collector_paused, parse_errors
from ckptscope.model.checkpoint import SUFFIXES, Checkpoint
from ckptscope.model.contents.places import other_places
from ckptscope.model.contents.script_code import device_like_strings, moves_to_cpu
from ckptscope.model.devices import TAGGABLE, kind_of, parse_target
from ckptscope.model.documents import Document
from ckptscope.model.downloads import confirm_download
from ckptscope.model.integrity import require_whole
from ckptscope.model.parallel import parallel_wrappers
from ckptscope.model.placement import Placement
from ckptscope.model.tensors import Storage
from ckptscope.pickles import inert
from ckptscope.pickles.retag import retag
from ckptscope.saving.atomic import atomic_file, atomic_folder, local_destination, rehearse
from ckptscope.saving.checks import (
    refusal_of,
    spare_the_original,
    warn_of_a_misleading_name,
    warn_of_failed_records,
    what_stays,
)
from ckptscope.saving.ledger import Ledger, Reason
from ckptscope.saving.remainders import enter_companions, enter_remap_losses
from ckptscope.saving.results import Move, Remarks, SaveResult
from ckptscope.saving.verify import check_remapped
from ckptscope.storage import sources
from ckptscope.storage.sinks import Sink
from ckptscope.storage.sources import ByteSource

_LARGEST_COMPANION = 256 << 20
_NOT_CARRIED = Reason("Not copied, being a folder or other weights")


class Retagger:
    """The `Editor` that formats call while they rewrite."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement, job: Job) -> None:
        self._placement, self._job = placement, job
        self._owners = {id(document): each for each in checkpoint.family() for document in each.documents}

    def tag(self, storage: Storage) -> str:
        return self._placement.tag(storage)

    def code(self, source: bytes) -> bytes:
        return self._placement.code(source)

    def _moves(self, document: Document) -> bool:
        builder, placement = document.builder, self._placement
        return (
            any(placement.tag(storage) != storage.device for storage in builder.storages.values())
            or any(placement.value(device) != device.text for device in builder.devices)
            or any(placement.parallel(wrapper) != wrapper.devices for wrapper in parallel_wrappers(builder))
            or any(path.startswith("torch.cuda.") for path in builder.globals)
        )

    def blob(self, inner: Checkpoint) -> bytes:
        if inner.rewrite is None:
            raise CkptscopeError(inner.no_remap)
        sink = Sink()
        inner.rewrite(self, sink)
        return bytes(sink.buffer)

    def pickle(self, document: Document) -> bytes:
        self._job.check()
        assert isinstance(document, inert.Document)
        owner, blobs = self._owners[id(document)], {}
        for data in document.byte_strings():
            if (inner := owner.blobs.get(data)) and inner.rewrite and data not in blobs:
                blobs[data] = self.blob(inner)
        if not blobs and not self._moves(document):
            return document.data
        with parse_errors():
            return retag(document, self._placement, blobs, self._job)


def _moves(checkpoint: Checkpoint, placement: Placement) -> tuple[Move, ...]:
    storages, nbytes, places = (Counter[tuple[str, str]]() for _ in range(3))
    for storage in (s for each in checkpoint.family() for s in each.storages):
        if storage.device:
            route = storage.device, placement.tag(storage)
            storages[route] += 1
            nbytes[route] += storage.nbytes
    for place in other_places(checkpoint):
        if place.kind not in ("generator", "class"):
            places[place.device, placement.target(place.device)] += 1
    return tuple(Move(*route, storages[route], nbytes[route], places[route]) for route in sorted(storages | places))


def _changes_nothing(checkpoint: Checkpoint, moves: tuple[Move, ...]) -> bool:
    """Even with no move, a remap unpacks a repacked file, and rewrites classes such as torch.cuda.FloatTensor."""
    if any(move.old != move.new for move in moves):
        return False
    if any(problem.code == "repacked" for problem in checkpoint.problems) and not checkpoint.container.is_bundle:
        return False
    documents = (document for each in checkpoint.family() for document in each.documents)
    return not any(path.startswith("torch.cuda.") for document in documents for path in document.builder.globals)


def _code_notes(source: bytes, placement: Placement) -> Iterator[str]:
    if "cpu" in placement.targets and b"torch.cuda(" in source:
        yield "The code calls .cuda(), which no remap can change; script the model again without it"
    for text in device_like_strings(source):
        if placement.target(text) != text:
            yield f"Left as it is, being a string in the code: {text!r}"
    if (target := placement.target("cpu")) != "cpu" and moves_to_cpu(source):
        if placement.keeps_moves_to_cpu(source):
            yield "The code's own moves to the CPU are kept"
        else:
            yield f"The code's moves to the CPU now go to {target}; trace on a GPU if they must stay"


def _add_notes(checkpoint: Checkpoint, placement: Placement, notes: Remarks) -> None:
    for name, text in checkpoint.index.device_like_strings:
        if placement.target(text) != text:
            notes.add(f"Left as it is, being your own string: {text!r}", name)
    for place in other_places(checkpoint):
        if place.kind == "generator" and kind_of(placement.target(place.device)) != kind_of(place.device):
            notes.add(f"A torch.Generator stays on {place.device}, since its state fits no other device", place.where)
    for name, tensor in checkpoint.tensors:
        if tensor.kind == "meta":
            notes.add("Meta tensors have no data, and stay on meta", name)
    for target in placement.targets:
        if kind_of(target) not in TAGGABLE:
            notes.add(f"{kind_of(target)!r} is not built into torch; the copy loads only where that backend is present")
    if "cpu" in placement.targets:
        for name in checkpoint.index.capturable:
            notes.add("An optimizer has capturable=True; set it to False before a step on the CPU", name)
    for name, source in checkpoint.code.items():
        for text in _code_notes(source, placement):
            notes.add(text, name)
    if checkpoint.container.is_sharded and len(checkpoint.companions) == 1 and sources.is_url(checkpoint.location):
        notes.add("Only the shards and their index are saved; download the config and tokenizer beside them")
    for part in (part for each in checkpoint.family() for part in each.out_of_reach):
        notes.add("Left as it is, and may still name a device", part)
    if checkpoint.is_wrapped and checkpoint.container.own_loader and not checkpoint.problems:
        notes.add(f"The copy is not compressed; {checkpoint.container.own_loader} reads it all the same")
    for problem in checkpoint.problems:
        if problem.code == "repacked" and not checkpoint.container.is_bundle:
            notes.add("The source was repacked; the copy is a plain checkpoint, as torch writes it")


def _estimate(checkpoint: Checkpoint) -> int:
    """A little over the size of the copy, in which compressed storages are stored."""
    family = list(checkpoint.family())
    parts = sum(s.nbytes + 256 for each in family for s in each.storages)
    return max(checkpoint.size, parts + sum(len(document.data) for document in checkpoint.documents))


def _write(checkpoint: Checkpoint, placement: Placement, path: str, force: bool, verify: bool, job: Job) -> int:
    assert checkpoint.rewrite
    with atomic_file(path, _estimate(checkpoint), force, job) as pending:
        job.begin(f"Writing {os.path.basename(path)}", _estimate(checkpoint))
        checkpoint.rewrite(Retagger(checkpoint, placement, job), pending.sink)
        job.begin("Checking the copy")
        confirm_download(checkpoint, job, crcs_were_checked=True)
        check_remapped(checkpoint, pending.synced(), placement, verify, job)
        checkpoint.check_unchanged(replacing=path)
        return pending.sink.position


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
    with atomic_folder(path, [*checkpoint.members, *carried], _estimate(checkpoint), force) as folder:
        for name, shard in checkpoint.members.items():
            os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
            size += _write(shard, placement, os.path.join(folder, name), False, verify, job)
        for name, source in carried.items():
            with atomic_file(os.path.join(folder, name), source.size, False, job) as pending:
                pending.sink.copy(source)
                size += pending.synced().size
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
    placement = Placement(checkpoint, to, None if checkpoint.no_remap else mapping, by_storage=by_storage)
    if obstacle := checkpoint.why_not_remappable():
        raise CkptscopeError(f"{obstacle} To export: ckptscope export SRC out.pth --to {to or 'DEVICE'}")
    require_whole(checkpoint)
    placement.check_keys_stay_distinct()
    ledger, path, size = Ledger(), "", _estimate(checkpoint)
    _add_notes(checkpoint, placement, ledger.notes)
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
                size = _write(checkpoint, placement, path, force, verify, job)
    moves = _moves(checkpoint, placement)
    result = SaveResult(
        destination=path,
        format=checkpoint.format,
        size=size,
        tensors=len(checkpoint.tensors),
        moves=moves,
        changes_nothing=_changes_nothing(checkpoint, moves),
        stayed=what_stays(checkpoint, placement),
        refusal=refusal,
    )
    return ledger.entered_in(result)
