"""Rewrites one file with new device tags, and says what that moves."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Iterator

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.jobs import Job
from ckptscope.base.parsing import parse_errors
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.places import other_places
from ckptscope.model.contents.script_code import device_like_strings, moves_to_cpu
from ckptscope.model.devices import TAGGABLE, kind_of
from ckptscope.model.documents import Document
from ckptscope.model.downloads import confirm_download
from ckptscope.model.parallel import parallel_wrappers
from ckptscope.model.placement import Placement
from ckptscope.model.tensors import Storage
from ckptscope.pickles import inert
from ckptscope.pickles.retag import Rewriter, retag
from ckptscope.pickles.skeleton import Piece
from ckptscope.saving.atomic import atomic_file
from ckptscope.saving.results import Move, Remarks
from ckptscope.saving.verify import check_remapped
from ckptscope.storage import sources
from ckptscope.storage.sinks import Sink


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

    def blob(self, inner: Checkpoint) -> bytearray:
        if inner.rewrite is None:
            raise CkptscopeError(inner.no_remap)
        sink = Sink()
        inner.rewrite(self, sink)
        return sink.buffer

    def pieces(self, document: Document) -> Iterator[Piece]:
        self._job.check()
        assert isinstance(document, inert.Document)
        blobs = self._owners[id(document)].blobs

        def rewriter_of(data: bytes) -> Rewriter | None:
            inner = blobs.get(data)
            return functools.partial(self.blob, inner) if inner and inner.rewrite else None

        with parse_errors():
            if self._moves(document) or any(map(rewriter_of, document.byte_strings())):
                yield from retag(document, self._placement, rewriter_of, self._job)
            else:
                yield from document.skeleton.pieces()

    def pickle(self, document: Document) -> bytes:
        return b"".join(self.pieces(document))


def moves_of(checkpoint: Checkpoint, placement: Placement) -> tuple[Move, ...]:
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


def changes_nothing(checkpoint: Checkpoint, moves: tuple[Move, ...]) -> bool:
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


def add_notes(checkpoint: Checkpoint, placement: Placement, notes: Remarks) -> None:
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


def estimated_size(checkpoint: Checkpoint) -> int:
    """A little over the size of the copy, in which compressed storages are stored."""
    family = list(checkpoint.family())
    parts = sum(s.nbytes + 256 for each in family for s in each.storages)
    return max(checkpoint.size, parts + sum(document.size for document in checkpoint.documents))


def write_remapped(checkpoint: Checkpoint, placement: Placement, path: str, force: bool, verify: bool, job: Job) -> int:
    assert checkpoint.rewrite
    with atomic_file(path, estimated_size(checkpoint), force, job) as pending:
        job.begin(f"Writing {os.path.basename(path)}", estimated_size(checkpoint))
        checkpoint.rewrite(Retagger(checkpoint, placement, job), pending.sink)
        job.begin("Checking the copy")
        confirm_download(checkpoint, job, crcs_were_checked=True)
        check_remapped(checkpoint, pending.synced(), placement, verify, job)
        checkpoint.check_unchanged(replacing=path)
        return pending.sink.position
