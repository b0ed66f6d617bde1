"""The tar that torch 0.1 wrote, with the members `storages`, `tensors` and `pickle`."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

from ckptscope.base import limits
from ckptscope.base.errors import damaged
from ckptscope.formats._members import OTHER_FILE, note_trailing
from ckptscope.formats._probe import Probe
from ckptscope.formats._tar import read_tar
from ckptscope.model.checkpoint import Checkpoint, Editor, Remainder
from ckptscope.model.documents import Document
from ckptscope.model.dtypes import ITEM_BYTES
from ckptscope.model.format import Format
from ckptscope.model.tensors import Offsets, Storage, Tensor
from ckptscope.pickles.inert import storage_dtype
from ckptscope.storage.sources import ByteSource, Window

if TYPE_CHECKING:
    from ckptscope.storage.sinks import Sink

# Before the legacy format, as in torch.load.
ORDER = 15
FORMAT = Format("tar", loader="torch", refusal="Default torch.load refuses the tar format of torch 0.1.")
_OWN_MEMBERS = {"storages", "tensors", "pickle"}


class _Member:
    """Reads a member's pickles and raw bytes in turn, keeping the pieces in order to write them again."""

    def __init__(self, probe: Probe, checkpoint: Checkpoint, source: ByteSource) -> None:
        self._probe, self._checkpoint, self.source, self.position = probe, checkpoint, source, 0
        self.pieces: list[tuple[Document, Storage | None] | ByteSource] = []

    def pickle(self, **options: Any) -> Any:
        document = self._probe.read_pickle(self._checkpoint, self.source, self.position, **options)
        self.position += document.size
        self.pieces.append((document, None))
        return document.root

    def raw(self, size: int) -> ByteSource:
        window = Window(self.source, self.position, size)
        self.position += size
        self.pieces.append(window)
        return window

    def integers(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}q", self.raw(8 * count).read(0, 8 * count))


def _key(value: Any) -> int:
    if not isinstance(value, (int, str)):
        raise damaged("a storage or tensor has no key")
    return int(value)


def _read_storages(member: _Member, checkpoint: Checkpoint) -> dict[int, tuple[Storage, int]]:
    """Each storage or view of one, with its first element."""
    found, offsets = {}, Offsets(member.source)
    for _ in range(member.pickle()):
        key, tag, storage_class = member.pickle()
        at, dtype = len(member.pieces) - 1, storage_dtype(storage_class)
        if not isinstance(tag, str):
            raise damaged("a storage has no device")
        storage = Storage(str(_key(key)), dtype, member.integers(1)[0] * ITEM_BYTES[dtype], tag)
        member.pieces[at] = checkpoint.documents[-1], storage
        offsets.place(storage, member.position)
        member.raw(storage.nbytes)
        found[_key(key)] = storage, 0
        checkpoint.storages.append(storage)
    for key, whole, start, _ in member.pickle():
        found[_key(key)] = found[_key(whole)][0], _key(start)
    return found


def _rewritten(member: _Member, editor: Editor) -> list[ByteSource]:
    from ckptscope.pickles.writer import dumps
    from ckptscope.storage.sources import MemorySource

    def new_bytes(document: Document, storage: Storage | None) -> bytes:
        if storage is None or editor.tag(storage) == storage.device:
            return editor.pickle(document)
        return dumps((document.root[0], editor.tag(storage), document.root[2]))[0]

    pieces = [MemorySource(new_bytes(*piece)) if isinstance(piece, tuple) else piece for piece in member.pieces]
    return [*pieces, Window(member.source, member.position, member.source.size - member.position)]


def read(probe: Probe) -> Checkpoint | None:
    tar = None if probe.archive else read_tar(probe)
    if tar is None or not tar.files.keys() >= _OWN_MEMBERS:
        return None
    checkpoint = probe.new(FORMAT)
    members = {name: _Member(probe, checkpoint, source) for name, source in tar.files.items()}
    for name in (*tar.files, *tar.others):
        if name not in (*_OWN_MEMBERS, "sys_info"):
            checkpoint.remainders.append(Remainder(OTHER_FILE, name, name in tar.files))
    note_trailing(checkpoint, tar.trailing, survives_remap=False)
    storages = _read_storages(members["storages"], checkpoint)
    objects: dict[int, Any] = {key: storage for key, (storage, _) in storages.items()}
    tensors = members["tensors"]
    for _ in range(tensors.pickle()):
        key, storage_key, _class = tensors.pickle()
        dimensions = tensors.integers(1)[0] & 0xFFFFFFFF
        if dimensions > limits.DIMENSIONS:
            raise damaged("a tensor has an impossible shape")
        shape, stride, (offset,) = (tensors.integers(dimensions), tensors.integers(dimensions), tensors.integers(1))
        storage, start = storages[_key(storage_key)]
        objects[_key(key)] = Tensor(storage.dtype, shape, stride, start + offset, storage)
    checkpoint.root = members["pickle"].pickle(
        resolve=lambda saved: saved[0] if isinstance(saved, tuple) else objects[_key(saved)]
    )

    def rewrite(editor: Editor, sink: Sink) -> None:
        import tarfile

        for name, member in members.items():
            pieces, header = _rewritten(member, editor), tarfile.TarInfo(name)
            header.size = sum(piece.size for piece in pieces)
            sink.write(header.tobuf(tarfile.PAX_FORMAT))
            for piece in pieces:
                sink.copy(piece)
            sink.write(bytes(-header.size % tarfile.BLOCKSIZE))
        sink.write(bytes(2 * tarfile.BLOCKSIZE))

    checkpoint.rewrite = rewrite
    return checkpoint
