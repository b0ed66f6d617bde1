"""Turns a pickle into records. Nothing that the file names is imported or called."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator

from ckptscope.base import limits
from ckptscope.base.errors import cut_short, over_limit
from ckptscope.pickles.builder import ENCODING, Builder, storage_dtype
from ckptscope.pickles.lenient import LenientUnpickler
from ckptscope.pickles.screen import Screening, screen
from ckptscope.pickles.skeleton import Skeleton, read_skeleton
from ckptscope.storage.sources import ByteSource

__all__ = ["ENCODING", "Builder", "Document", "read_document", "storage_dtype"]

_READ_AHEAD = 128 << 10
_WORTH_A_SKELETON = 1 << 20
_UTF8_TEXT = pickle.BINUNICODE + pickle.SHORT_BINUNICODE + pickle.BINUNICODE8


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: Skeleton, builder: Builder) -> None:
        # Given `peek`, the unpickler reads ahead; without it, it calls `read` for every instruction.
        file = io.BufferedReader(io.BytesIO(skeleton.data), _READ_AHEAD)
        super().__init__(file, buffers=skeleton.values(), **ENCODING)
        self.find_class = builder.find_class  # type: ignore[method-assign]
        self.persistent_load = builder.persistent_load  # type: ignore[method-assign]


class Document:
    """One pickle of a checkpoint, and what it turned out to hold."""

    def __init__(self, skeleton: Skeleton, screening: Screening, make_builder: Callable[[], Builder]) -> None:
        self.skeleton, self.size, self.make_builder = skeleton, skeleton.size, make_builder
        self.protocol, self.refused_opcode = screening.protocol, screening.refused
        self.complete, self._blobs = screening.end is not None, screening.blobs
        self.builder = make_builder()
        if self.complete:
            try:
                self.root = _Unpickler(skeleton, self.builder).load()
                return
            except pickle.UnpicklingError:
                self.builder = make_builder()
        lenient = LenientUnpickler(skeleton.data, self.builder, self.complete, skeleton.values())
        self.root = lenient.load() if self.complete else lenient.salvage()

    @property
    def data(self) -> bytes:
        """The whole pickle, which is a copy of all the data in it."""
        return b"".join(self.skeleton.pieces()) if self.skeleton.cuts or self.skeleton.frames else self.skeleton.data

    def byte_strings(self) -> Iterator[bytes]:
        """Those that may be archives."""
        data = self.skeleton.data
        yield from filter(None, (cut.archive() for cut in self.skeleton.cuts))
        for start, end, opcode in self._blobs:
            if opcode == pickle.UNICODE[0]:
                yield data[start : end - 1].decode("raw-unicode-escape", "ignore").encode("latin-1", "ignore")
            elif opcode in _UTF8_TEXT:
                yield data[start:end].decode("utf-8", "ignore").encode("latin-1", "ignore")
            else:
                yield data[start:end]


def read_document(
    source: ByteSource, offset: int, make_builder: Callable[[], Builder], *, window: int = 4096, partial: bool = False
) -> Document:
    """Reads the pickle at `offset`, whose length is unknown. `partial` accepts one that is cut short."""
    tries_skeleton = source.descriptor() is not None
    while True:
        data = source.peek(offset, window)
        screening = screen(data)
        if screening.end is not None:
            return Document(Skeleton(data[: screening.end]), screening, make_builder)
        if offset + window >= source.size:
            if partial:
                return Document(Skeleton(data), screening, make_builder)
            raise cut_short("it ends inside the pickle that lists its contents")
        if window >= limits.PICKLE_BYTES:
            raise over_limit(f"a pickle is larger than {limits.PICKLE_BYTES:,} bytes")
        if tries_skeleton and window >= _WORTH_A_SKELETON:
            del data
            if skeleton := read_skeleton(source, offset):
                opcodes = {cut.position: cut.head[0] for cut in skeleton.cuts}
                return Document(skeleton, screen(skeleton.data, opcodes), make_builder)
            tries_skeleton = False
        window = min(window * 4, limits.PICKLE_BYTES)
