"""One module a container, chosen by content.

A module has `ORDER`, a `Format` that declares its abilities, and `read(probe)`, which returns a
Checkpoint, or None if the file is not its kind.
"""

from __future__ import annotations

import contextlib
import functools
import os

from ckptscope.base.errors import Unreadable
from ckptscope.base.jobs import Job
from ckptscope.base.parsing import collector_paused, parse_errors
from ckptscope.formats._probe import Probe, is_legacy
from ckptscope.formats._probe import is_pickle as is_pickle
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.integrity import refused_ending
from ckptscope.storage.sources import ByteSource, MemorySource, list_folder, normalise, open_source
from ckptscope.storage.sources.descriptors import burst_of_reads


def read_source(name: str, source: ByteSource, job: Job) -> Checkpoint:
    """One file's index, without looking at what lies beside it."""
    with collector_paused(), parse_errors():
        return Probe(name, source, job).identify()


def _seems_garbled(checkpoint: Checkpoint) -> bool:
    return (
        any(problem.code in ("truncated", "corrupt") for problem in checkpoint.problems)
        or any(storage.present < storage.nbytes for storage in checkpoint.storages)
        or any("\r" in path for document in checkpoint.documents for path in document.builder.globals)
        or bool(refused_ending(checkpoint))
    )


def _opens_whole(failed: Probe, path: str) -> bool:
    if path == failed.location:
        return False
    try:
        with contextlib.closing(open_source(path)) as source, read_source(path, source, failed.job) as checkpoint:
            return not _seems_garbled(checkpoint)
    except Unreadable:
        return False


def _mishap(probe: Probe) -> Unreadable | None:
    """What happened to a file on its way here, if that explains why it does not open whole."""
    from ckptscope.formats._split import split_file
    from ckptscope.formats._text_mode import copied_as_text

    if probe.folder is not None:
        return None
    return split_file(probe.location, functools.partial(_opens_whole, probe)) or copied_as_text(
        probe.name, probe.source
    )


def _identify(probe: Probe) -> Checkpoint:
    try:
        with parse_errors():
            checkpoint = probe.identify()
    except Unreadable:
        if mishap := _mishap(probe):
            raise mishap from None
        raise
    if _seems_garbled(checkpoint) and (mishap := _mishap(probe)):
        checkpoint.close()
        raise mishap
    return checkpoint


def open_checkpoint(location: str | os.PathLike[str], job: Job | None = None, *, alone: bool = False) -> Checkpoint:
    """`alone` opens a shard without the rest of its set."""
    location, job = normalise(location), job or Job()
    job.begin("Reading the index")
    names = list_folder(location)
    source = open_source(location) if names is None else MemorySource(b"")
    try:
        with collector_paused(), parse_errors(), burst_of_reads():
            checkpoint = _identify(Probe(location, source, job, folder=names, alone=alone))
            checkpoint.asked_as, checkpoint.alone = location, alone
            if (names is not None or checkpoint.container.is_sharded) and not checkpoint.folder:
                from ckptscope.formats._companions import attach_training_state

                attach_training_state(checkpoint, location, names)
            checkpoint.index  # noqa: B018  (walk now, so that a limit is met while opening)
    except BaseException:
        source.close()
        raise
    return checkpoint


def open_first_save(name: str, source: ByteSource) -> Checkpoint:
    """What one `torch.load` would read from `source`, which the checkpoint then owns.

    Saves that follow the first in a legacy stream are not looked at, and `size` is where the first ends.
    """
    from ckptscope.formats.legacy import read_save

    try:
        with collector_paused(), parse_errors(), burst_of_reads():
            probe = Probe(name, source, Job())
            if is_legacy(probe.head):
                checkpoint, end = read_save(probe, 0)
                checkpoint.size = end
            else:
                checkpoint = probe.identify()
            checkpoint.index  # noqa: B018  (walk now, so that a limit is met while opening)
    except BaseException:
        source.close()
        raise
    return checkpoint
