"""Holds data against the CRCs that its zip recorded, which torch never does."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable

from ckptscope.base.errors import Unreadable
from ckptscope.base.jobs import Job
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.tensors import Chunk, Piece, Storage, Tensor
from ckptscope.storage.sources import ByteSource, Window

_SIZES_FOR_A_THREAD = range(1 << 20, 1 << 30)


class _Sum:
    """The CRC of a record's first `done` bytes."""

    crc = done = 0
    # The record's size and CRC, once it has been opened.
    whole: tuple[int, int] | None = None

    def note(self, offset: int, data: bytes | memoryview) -> None:
        if offset <= self.done < offset + len(data):
            self.crc = zlib.crc32(memoryview(data)[self.done - offset :], self.crc)
            self.done = offset + len(data)

    def fails(self, crc: int, open_source: Callable[[], ByteSource], job: Job) -> bool:
        """Reads whatever has not been seen yet."""
        if not crc:
            return False
        try:
            source = open_source()
            for data in Window(source, self.done, source.size - self.done).chunks():
                self.note(self.done, data)
                job.advance(len(data))
        except Unreadable:
            return True
        return self.crc != crc

    def piece_fails(self, piece: Piece, job: Job) -> bool:
        if self.whole == (self.done, self.crc):
            return False
        try:
            storage = piece if isinstance(piece, Storage) else piece.load and piece.load().storage
        except Unreadable:
            return True
        return storage is not None and self.fails(storage.crc, storage.open, job)


def failed_records(checkpoint: Checkpoint, job: Job) -> list[str]:
    """The names of the pickles, code and members that fail."""
    summed = (pair for each in checkpoint.family() for pair in each.summed.items())
    return [name for name, (crc, open_source) in summed if _Sum().fails(crc, open_source, job)]


def failed_crcs(checkpoint: Checkpoint, job: Job) -> tuple[set[Piece], list[str]]:
    """The storages and chunks that fail, and the names of other records that do."""
    from ckptscope.base.threads import map_in_order  # A plain remap would wait for it.

    storages = [storage for each in checkpoint.family() for storage in each.storages if storage.crc]
    chunked = [tensor for _, tensor in checkpoint.tensors if tensor.chunks and not tensor.chunks[0].storage]
    job.begin("Checking CRCs", sum(storage.nbytes for storage in storages) + sum(tensor.nbytes for tensor in chunked))
    pieces: list[Piece] = [*storages, *(chunk for tensor in chunked for chunk in tensor.chunks)]
    # A thread reports no progress, so it gets no storage that takes long.
    shared = [each for each in storages if each.nbytes in _SIZES_FOR_A_THREAD and each.is_local()]
    verdicts = map_in_order(lambda storage: _Sum().piece_fails(storage, Job(token=job.token)), shared)
    failed = set[Piece]()
    for storage, fails in zip(shared, verdicts, strict=True):
        job.advance(storage.nbytes)
        if fails:
            failed.add(storage)
    done = set[Piece](shared)
    failed.update(piece for piece in pieces if piece not in done and _Sum().piece_fails(piece, job))
    return failed, failed_records(checkpoint, job)


class _SummedSource(ByteSource):
    def __init__(self, source: ByteSource, total: _Sum) -> None:
        self._source, self._total, self.size, self.remote = source, total, source.size, source.remote

    def _read(self, offset: int, count: int) -> bytes:
        self._total.note(offset, data := self._source.read(offset, count))
        return data

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._source.read_into(offset, buffer)
        self._total.note(offset, buffer)


class _SummingHolder:
    def __init__(self, real: Storage, total: _Sum) -> None:
        self._real, self._total, self.big_endian = real, total, real.big_endian

    def open(self, storage: Storage) -> ByteSource:
        return _SummedSource(self._real.open(), self._total)

    def crc(self, storage: Storage) -> int:
        return self._real.crc


def _summed(tensor: Tensor, total: _Sum) -> Tensor:
    twin = tensor.copy()
    if (real := tensor.storage) and real.crc:
        total.whole = real.nbytes, real.crc
        twin.storage = Storage(real.key, real.dtype, real.nbytes, real.device)
        twin.storage.present, twin.storage.holder = real.present, _SummingHolder(real, total)
    return twin


class CrcWatch:
    """Sums data as an export reads it, so that it need not be read, or downloaded, twice."""

    def __init__(self) -> None:
        self._sums: dict[Piece, tuple[str, _Sum]] = {}

    def _sum_of(self, piece: Piece, name: str) -> _Sum:
        return self._sums.setdefault(piece, (name, _Sum()))[1]

    def _load(self, chunk: Chunk, name: str) -> Tensor:
        assert chunk.load
        return _summed(chunk.load(), self._sum_of(chunk.piece, name))

    def watched(self, tensor: Tensor, name: str) -> Tensor:
        """The same tensor, to be read in its place."""
        twin = _summed(tensor, self._sum_of(tensor.storage, name)) if tensor.storage else tensor.copy()
        twin.chunks = tuple(
            chunk._replace(load=chunk.load and functools.partial(self._load, chunk, name)) for chunk in tensor.chunks
        )
        if tensor.encoding:
            twin.parts = tuple((part_name, self.watched(part, name)) for part_name, part in tensor.parts)
        return twin

    def failures(self, job: Job) -> list[str]:
        return list({name: None for piece, (name, total) in self._sums.items() if total.piece_fails(piece, job)})
