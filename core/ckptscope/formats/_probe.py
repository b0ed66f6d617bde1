"""A file under examination, with the helpers that the format readers share."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, TypeGuard

from ckptscope.base import discovery, limits
from ckptscope.base.errors import Unreadable, damaged, over_limit
from ckptscope.base.jobs import Job
from ckptscope.base.parsing import parse_errors
from ckptscope.formats._foreign import explain
from ckptscope.model import numpy_values
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.format import Format
from ckptscope.model.parallel import mark_host_bound
from ckptscope.model.tensors import Storage, Tensor
from ckptscope.pickles.inert import ENCODING, Builder, Document, read_document
from ckptscope.pickles.screen import ARCHIVE_STARTS
from ckptscope.storage.sources import ByteSource, MemorySource, base_name, is_url
from ckptscope.storage.zips.reader import Archive, read_directory
from ckptscope.storage.zips.unpacked import FolderArchive

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


# Protocols 0 and 1 have no signature, so these are their usual beginnings.
_PICKLE_START = re.compile(
    rb"\x80[\x02-\x05]|\([dl]p\d|[}\]]q[\0\1]|\((I-?\d+\n|V.*\np0\n|X.\0\0\0|K[\0-\x1f])|\(*c[\w.]+\n[\w.]+\n"
    rb"|\((?s:.*)ctorch[\w.]*\n\w+\n"
)


def is_pickle(head: bytes) -> bool:
    return bool(_PICKLE_START.match(head))


def is_legacy(head: bytes) -> bool:
    return LEGACY_MAGIC.to_bytes(10, "little") in head[:32] or head.startswith(b"L%d" % LEGACY_MAGIC)


def _may_hold_tensors(data: bytes) -> bool:
    if data.startswith(b"PK"):
        return re.search(rb"\.(?i:pkl|pt)", data) is not None
    return is_legacy(data) or b"_load_from_bytes" in data


def _is_like_an_archive(data: object) -> TypeGuard[bytes | bytearray]:
    return isinstance(data, (bytes, bytearray)) and data.startswith(ARCHIVE_STARTS)


class Probe:
    """`folder` lists the names in `location` if that is a folder, in which case `source` is empty."""

    def __init__(
        self,
        location: str,
        source: ByteSource,
        job: Job,
        *,
        folder: list[str] | None = None,
        alone: bool = True,
        depth: int = 0,
    ) -> None:
        self.location, self.source, self.job = location, source, job
        self.folder, self.alone, self.depth = folder, alone, depth
        self.name = base_name(location)
        self.head = source.peek(0, 1024)

    @functools.cached_property
    def archive(self) -> Archive | None:
        if self.folder is not None:
            unpacked = "data.pkl" in self.folder and not is_url(self.location)
            return FolderArchive(self.location) if unpacked else None
        if not self.head.startswith(b"PK\3\4"):
            return None
        if archive := read_directory(self.source):
            return archive
        from ckptscope.storage.zips.salvage import walk_records

        return walk_records(self.source, self.job)

    def identify(self) -> Checkpoint:
        self.job.check()
        for reader in discovery.modules("ckptscope.formats"):
            checkpoint: Checkpoint | None = reader.read(self)
            if checkpoint:
                return checkpoint
        raise explain(self.name, self.head, self.folder, self.archive)

    def open_inner(self, source: ByteSource, location: str | None = None) -> Checkpoint:
        if self.depth >= limits.CONTAINERS_DEEP:
            raise over_limit(f"archives lie more than {limits.CONTAINERS_DEEP} deep inside each other")
        return Probe(location or self.location, source, self.job, depth=self.depth + 1).identify()

    def new(self, format: Format) -> Checkpoint:
        return Checkpoint(format, self.location, self.source)

    def read_pickle(
        self,
        owner: Checkpoint,
        source: ByteSource,
        offset: int = 0,
        storages: dict[str, Storage] | None = None,
        *,
        resolve: Callable[[Any], Any] | None = None,
        window: int = 4096,
        partial: bool = False,
    ) -> Document:
        """Reads one pickle, and adds it and the archives in its byte strings to `owner`."""
        shared = {} if storages is None else storages

        def open_blob(data: bytes) -> Checkpoint:
            if data not in owner.blobs:
                owner.blobs[data] = self.open_inner(MemorySource(data))
            return owner.blobs[data]

        def open_storage(data: Any) -> Any:
            data = data.encode(**ENCODING) if isinstance(data, str) else data  # Python 2's bytes.
            if not isinstance(data, bytes):
                raise damaged("a nested storage is not a byte string")
            root = open_blob(data).root
            return root if isinstance(root, (Storage, Tensor)) else data

        self.job.check()
        make_builder = functools.partial(Builder, shared, open_storage, resolve)
        document = read_document(source, offset, make_builder, window=window, partial=partial)
        mark_host_bound(document.builder)
        owner.documents.append(document)
        candidates = list(filter(_may_hold_tensors, document.byte_strings()))
        arrays = filter(None, map(numpy_values.parse, document.builder.instances if candidates else ()))
        array_data = {bytes(array.data) for array in arrays if _is_like_an_archive(array.data)}
        for data in candidates:
            if data in array_data:
                # Its length is part of the array's shape.
                owner.out_of_reach.append("an archive inside a NumPy array")
                continue
            try:
                with parse_errors():
                    open_blob(data)
            except Unreadable as error:
                if error.code != "not-a-checkpoint" and (is_legacy(data) or b"data.pkl" in data):
                    owner.no_remap = f"An archive inside {self.name} cannot be read. {error}"
        if "torch.fx.graph_module.reduce_graph_module" in document.builder.globals and b"device(type=" in document.data:
            owner.out_of_reach.append("the generated code of a torch.fx GraphModule")
        return document
