"""Opens what `load` is given, and makes sure that it is whole before and after the reading."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ckptscope.base.errors import Unreadable
from ckptscope.base.jobs import Job
from ckptscope.base.text import listed
from ckptscope.formats import open_checkpoint, open_first_save
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.crcs import CrcWatch, failed_crcs, failed_records
from ckptscope.model.downloads import confirm_download
from ckptscope.model.integrity import require_loadable
from ckptscope.storage import sources
from ckptscope.storage.sources.file_objects import BinaryFile, FileObjectSource

Loadable = str | os.PathLike[str] | BinaryFile
_NAMES_A_SET = (".json", ".metadata", ".distcp")


def _open_location(path: str | os.PathLike[str]) -> Checkpoint:
    location = sources.normalise(path)
    # As with torch.load, a shard gives its own tensors; its folder or index gives them all.
    if sources.base_name(location).endswith(_NAMES_A_SET) or sources.list_folder(location) is not None:
        return open_checkpoint(location)
    return open_first_save(location, sources.open_source(location))


@contextlib.contextmanager
def _open_file_object(file: BinaryFile) -> Iterator[Checkpoint]:
    """Leaves the file after the save that was loaded, or where it stood if that fails."""
    source, used = FileObjectSource(file), 0
    try:
        with open_first_save(source.name, source) as checkpoint:
            checkpoint.files = []  # Its name need not be a path, nor still lead to these bytes.
            yield checkpoint
            used = checkpoint.size
    finally:
        source.leave_at(used)


@contextlib.contextmanager
def open_whole(file: Loadable) -> Iterator[Checkpoint]:
    """A checkpoint that has all of its data. Raises if it has not."""
    opened = _open_location(file) if isinstance(file, (str, os.PathLike)) else _open_file_object(file)
    with opened as checkpoint:
        require_loadable(checkpoint)
        yield checkpoint


def require_one_version(checkpoint: Checkpoint) -> None:
    """Raises if the file, on disk or on its server, changed while it was being read."""
    checkpoint.check_unchanged()
    confirm_download(checkpoint, Job(), crcs_were_checked=False)


def _failed_among(tensors: list[NamedTensor]) -> list[str]:
    watch = CrcWatch()
    for name, tensor in tensors:
        chunks = [region.tensor for region in tensor.layout.regions()] if tensor.chunks else []
        for part in (tensor, *chunks):
            for storage in part.storages:
                watch.watched(storage.as_tensor(), name)
    return watch.failures(Job())


def require_crcs(checkpoint: Checkpoint, only: list[NamedTensor] | None = None) -> None:
    """Raises if a record fails its CRC. Given `only`, reads no other tensor's data."""
    if only is None:
        pieces, records = failed_crcs(checkpoint, Job())
        names = [name for name, tensor in checkpoint.tensors if pieces.intersection(tensor.pieces)]
        has_failed = bool(pieces or records)
    else:
        names, records = _failed_among(only), failed_records(checkpoint, Job())
        has_failed = bool(names or records)
    if has_failed:
        raise Unreadable(f"{listed(names + records)} failed the CRC check; get a fresh copy.", "corrupt")
