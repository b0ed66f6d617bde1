"""Opens one candidate, and makes its record. No weights are read."""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import replace

from ckptscope.base.errors import Cancelled, CkptscopeError, OutOfResource, Pointer, raise_if_exhausted
from ckptscope.base.jobs import Job
from ckptscope.base.text import natural_key
from ckptscope.findings import report as reporting
from ckptscope.findings.model import ERROR, NOTE, CheckOptions
from ckptscope.formats import is_pickle, open_checkpoint
from ckptscope.loading.results import Machine
from ckptscope.model.checkpoint import SUFFIXES, Checkpoint
from ckptscope.model.contents.places import named_devices
from ckptscope.model.contents.summary import saved_devices
from ckptscope.model.devices import is_accelerator
from ckptscope.model.integrity import damage
from ckptscope.runs import scalars
from ckptscope.runs.candidates import Candidate, stamp_of
from ckptscope.runs.records import Kind, Record, RowFacts
from ckptscope.runs.rows import holds_weights, is_named_for_inf, rows_of
from ckptscope.storage.sources import lies_in
from ckptscope.storage.sources.descriptors import closed_with, read_start


def open_until(closer: contextlib.ExitStack, path: str, job: Job) -> Checkpoint:
    """Reports no progress of its own, since it is one of many."""
    with closed_with(closer):
        return closer.enter_context(open_checkpoint(path, Job(token=job.token)))


def _is_worth_opening(candidate: Candidate) -> bool:
    """A packed data set may lie beside the checkpoints, and opening it would unpack it."""
    if candidate.is_folder or candidate.name.endswith(".json"):
        return True
    if any(f".{part}" in SUFFIXES and part != "tar" for part in os.path.basename(candidate.path).lower().split(".")):
        return True
    try:
        head = read_start(candidate.path, 1024)
    except OSError as error:
        raise_if_exhausted(error)
        return False
    return head.startswith(b"PK\3\4") or is_pickle(head) or head[8:10] == b'{"'


def _saved_files(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Merged weights say nothing of the devices that the ranks saved on."""
    weights, *companions = checkpoint.with_companions()
    return [*(weights.members.values() if weights.container.has_ranks else [weights]), *companions]


def _with_verdict(record: Record, checkpoint: Checkpoint, job: Job) -> Record:
    """Of the file alone: asking about this machine's devices would start torch."""
    report = reporting.check(checkpoint, CheckOptions(on="cpu"), lambda: Machine(()), Job(token=job.token))
    if any(found.code == "device-missing" for found in report.findings):
        needs = sorted(filter(is_accelerator, named_devices(*_saved_files(checkpoint))), key=natural_key)
        record = replace(record, needs=tuple(needs))
    worst = next((f for f in report.findings if f.code != "device-missing" and f.severity != NOTE), None)
    if worst is None:
        return replace(record, verdict="OK", detail="Nothing found that would stop it loading.")
    return replace(record, verdict=worst.heading, severity=worst.severity, detail=worst.message)


def _described(record: Record, checkpoint: Checkpoint, job: Job) -> Record:
    others = [path for path in checkpoint.files if not any(lies_in(path, part) for part in record.parts)]
    if others:
        parts = (*record.parts, *others)
        record = replace(record, parts=parts, stamp=stamp_of(parts).digest)
        checkpoint.check_unchanged()
    record = replace(
        record,
        format=checkpoint.format,
        devices=saved_devices(*_saved_files(checkpoint)),
        scalars=scalars.scalars_of(checkpoint, record.scalars),
    )
    if lost := damage(checkpoint):
        return replace(record, kind="damaged", verdict="Damaged", severity=ERROR, detail=lost)
    if not holds_weights(checkpoint):
        return replace(record, kind="weightless", detail="It holds no weights.")
    rows, companions = rows_of(checkpoint), checkpoint.folder.companions() if checkpoint.folder else []
    shapes = sorted((row.name, keyed.tensor.shape) for row, keyed in rows.items() if row.purpose == "model")
    record = replace(
        record,
        outline=hashlib.sha256(ascii(shapes).encode()).hexdigest()[:16],
        rows=tuple(RowFacts(*row, key, tensor.nbytes, is_named_for_inf(row)) for row, (key, tensor) in rows.items()),
        has_broken_companion=any(each.checkpoint is None or damage(each.checkpoint) for each in companions),
    )
    return _with_verdict(record, checkpoint, job)


def examine(candidate: Candidate, job: Job) -> Record:
    """The record's stamp is from before the reading, so a checkpoint that changes meanwhile no longer matches it."""
    state = scalars.trainer_state_beside(candidate.path, candidate.is_folder)
    parts = (candidate.path, state) if state else (candidate.path,)
    record = Record(stamp_of(parts).digest, parts, "whole", scalars=scalars.of_trainer_state(state) if state else {})
    if not _is_worth_opening(candidate):
        return replace(record, kind="foreign")
    try:
        with contextlib.ExitStack() as closer:
            return _described(record, open_until(closer, candidate.path, job), job)
    except (Cancelled, OutOfResource):
        raise
    except CkptscopeError as error:
        is_foreign = error.code == "not-a-checkpoint" and not isinstance(error, Pointer)
        verdict = "Damaged" if error.code in ("truncated", "corrupt") else "Cannot be read"
        kind: Kind = "foreign" if is_foreign else "damaged"
        return replace(record, kind=kind, verdict=verdict, severity=ERROR, detail=str(error))
