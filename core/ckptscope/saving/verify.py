"""Reads a new file's index again before it takes its name, and its data when asked to."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ckptscope.base.errors import CkptscopeError, Unreadable
from ckptscope.base.jobs import Job
from ckptscope.formats import read_source
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import Index, NamedTensor
from ckptscope.model.crcs import failed_crcs
from ckptscope.model.parallel import parallel_wrappers
from ckptscope.model.placement import Placement
from ckptscope.storage.sources import ByteSource, FileSource, Window


def _failed(what: str) -> CkptscopeError:
    return CkptscopeError(f"The copy failed its check ({what}), so nothing was changed; please report this file.")


def _reopen(copy: ByteSource, job: Job) -> Checkpoint:
    try:
        return read_source("the copy", copy, job)
    except Unreadable as error:
        raise _failed(str(error)) from None


def _check_layout(copy: Checkpoint) -> None:
    """Every storage is whole and where the index says, and a zip's are stored and aligned."""
    # A bundle is always "repacked", and so is safetensors under the name that the copy has for now.
    if copy.problems and not copy.container.is_bundle and copy.container.loader != "safetensors":
        raise _failed(copy.problems[0].message)
    for storage in copy.storages:
        if storage.present != storage.nbytes:
            raise _failed(f"storage {storage.key} is short")
        if storage.nbytes and not isinstance(storage.open(), Window):
            raise _failed(f"storage {storage.key} is compressed")


def _facts(checkpoint: Checkpoint, placement: Placement | None) -> Iterator[object]:
    """What must agree between a source, once placed, and its copy. Blobs are compared apart."""
    yield checkpoint.format, len(checkpoint.members), list(checkpoint.metadata)
    yield sorted(remainder.name for remainder in checkpoint.remainders if remainder.survives_remap)
    for storage in checkpoint.storages:
        tag = placement.tag(storage) if placement and storage.device else storage.device
        yield storage.key, storage.dtype, storage.nbytes, tag
    for document in checkpoint.documents:
        for device in document.builder.devices:
            yield placement.value(device) if placement else device.text
        for wrapper in parallel_wrappers(document.builder):
            yield placement.parallel(wrapper) if placement else wrapper.devices
    for source in checkpoint.code.values():
        yield placement.code(source) if placement else source
    for member in checkpoint.members.values():
        yield from _facts(member, placement)
    # Blobs that differed only in their tags are one blob afterwards.
    yield {repr(list(_facts(blob, placement))) for blob in checkpoint.blobs.values()}


def _same_bytes(first: ByteSource, second: ByteSource, job: Job) -> bool:
    for ours, theirs in zip(first.chunks(), second.chunks(), strict=True):
        job.advance(len(ours))
        if ours != theirs:
            return False
    return True


def require_crcs(files: list[Checkpoint], job: Job) -> None:
    if any(any(failed_crcs(file, job)) for file in files):
        raise CkptscopeError("The source fails its own CRCs, so nothing was saved; run `ckptscope check --verify`.")


def check_copied(source: ByteSource, path: str, job: Job) -> None:
    """The file at `path` has the same bytes."""
    job.begin("Comparing the data", source.size)
    with contextlib.closing(FileSource(path)) as copy:
        if copy.size != source.size or not _same_bytes(source, copy, job):
            raise _failed(f"{os.path.basename(path)} differs from the source")


def check_exported(written: ByteSource, planned: list[NamedTensor], job: Job) -> None:
    """The copy reads back whole, with every tensor that was planned."""
    copy = _reopen(written, job)
    _check_layout(copy)
    found = len(Index(copy.root, {}, {}).tensors)
    if found < len(planned):
        raise _failed(f"it has {found:,} of {len(planned):,} tensors")
    written.close()


def check_remapped(source: Checkpoint, written: ByteSource, placement: Placement, data: bool, job: Job) -> None:
    copy = _reopen(written, job)
    _check_layout(copy)
    for wanted, found in zip(_facts(source, placement), _facts(copy, None), strict=False):
        if wanted != found:
            raise _failed(f"expected {str(wanted)[:80]}, found {str(found)[:80]}")
    if data:
        require_crcs([source], job)
        job.begin("Comparing the data", sum(storage.nbytes for each in source.family() for storage in each.storages))
        for old_part, new_part in zip(source.family(), copy.family(), strict=False):
            for old, new in zip(old_part.storages, new_part.storages, strict=False):
                if old.nbytes and old.key == new.key and not _same_bytes(old.open(), new.open(), job):
                    raise _failed(f"storage {old.key} differs from the source")
    written.close()
