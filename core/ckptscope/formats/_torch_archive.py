"""What the zip-based formats share: a root folder, storages as records, and rewriting."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ckptscope.base import limits
from ckptscope.base.errors import damaged
from ckptscope.formats._members import no_directory, note_zip_ending
from ckptscope.formats._probe import Probe
from ckptscope.model.checkpoint import SUFFIXES, Checkpoint, Editor, Problem, Remainder
from ckptscope.model.format import Format
from ckptscope.model.tensors import Storage
from ckptscope.pickles.inert import Document
from ckptscope.storage.sources import ByteSource, Window
from ckptscope.storage.zips.reader import Archive, Record, duplicate_names, folded, is_litter

if TYPE_CHECKING:
    from ckptscope.storage.sinks import Sink


# What an archive says about its own layout, which every copy says anew.
_BOOKKEEPING = frozenset(
    ["version", ".data/version", "byteorder", ".format_version", ".storage_alignment", ".data/serialization_id"]
)
_PICKLE_BYTES_A_RECORD = 512
_DESCRIPTOR = b"PK\7\x08"


def find_root(archive: Archive | None, marker: str) -> str | None:
    """The folder, with its slash, that holds `marker` and every other record."""
    return archive.root if archive and archive.locate(archive.root + marker) else None


def pickle_root(archive: Archive | None) -> str | None:
    """The folder that holds `data.pkl`, even if it was zipped again beside other files, such as a README."""
    if archive is None:
        return None
    if (root := find_root(archive, "data.pkl")) is not None:
        return root
    folders = (name[: -len("data.pkl")] for name in archive.records if folded(name).endswith("/data.pkl"))
    roots = [folder for folder in folders if archive.locate(f"{folder}version")]
    if len(roots) != 1 or any(name.endswith(SUFFIXES) for name in archive.records if not name.startswith(roots[0])):
        return None
    return roots[0]


class RecordFolder:
    """Storages that are the records `{prefix}{key}{suffix}`."""

    def __init__(self, archive: Archive, prefix: str, big_endian: bool, suffix: str = "") -> None:
        self.archive, self.prefix, self.suffix, self.big_endian = archive, prefix, suffix, big_endian
        self.storages: dict[str, Storage] = {}

    def record_name(self, storage: Storage) -> str:
        name = self.prefix + storage.key + self.suffix
        return name if name in self.archive.records else self.archive.locate(name) or name

    def open(self, storage: Storage) -> ByteSource:
        return self.archive.open(self.record_name(storage))

    def crc(self, storage: Storage) -> int:
        record = self.archive.records[self.record_name(storage)]
        return record.crc if record.size == storage.nbytes else 0

    def attach(self, unclaimed: dict[str, Record]) -> None:
        """Gives each storage its record, and takes those that hold nothing else out of `unclaimed`."""
        records, prefix, suffix = self.archive.records, self.prefix, self.suffix
        for storage in self.storages.values():
            # Nearly always spelled exactly, and there may be a million.
            if (record := records.get(name := f"{prefix}{storage.key}{suffix}")) is None:
                record = records.get(name := self.record_name(storage))
            if record is None:
                continue
            storage.holder, storage.present = self, storage.nbytes
            if record.size <= storage.nbytes or not self.archive.complete:
                unclaimed.pop(name, None)
            if record.size < storage.nbytes:
                storage.present = record.size
                if self.archive.complete and storage.nbytes > max(self.archive.source.size, 1 << 20):
                    raise damaged(f"storage {storage.key!r} claims more bytes than the whole file has")
            elif record.size > storage.nbytes and not (
                self.archive.complete or self._ends_where_it_should(name, storage)
            ):
                storage.present = 0

    def _ends_where_it_should(self, name: str, storage: Storage) -> bool:
        """A record whose end was not found runs on to the end of the file, and may have a hole anywhere."""
        return _DESCRIPTOR.startswith(self.archive.open(name).peek(storage.nbytes, len(_DESCRIPTOR)))


class TorchArchive:
    """Names are relative to the root folder, and are matched as torch matches them."""

    def __init__(self, probe: Probe, archive: Archive, root: str, format: Format) -> None:
        self.probe, self.archive, self.root = probe, archive, root
        self.checkpoint = probe.new(format)
        self.checkpoint.sources = [archive.source]
        self._pickles: dict[str, Document] = {}
        self._folders: dict[str, RecordFolder] = {}
        self._unclaimed = dict(archive.records)
        self._folded_root = folded(root)
        if archive.has_ambiguous_names:
            raise duplicate_names()
        byte_order = self.read("byteorder") if self.has("byteorder") else b"little"
        if byte_order not in (b"little", b"big") and archive.complete:
            raise damaged("its byteorder record says neither little nor big")
        self.big_endian = byte_order == b"big"

    def _locate(self, name: str) -> str:
        found = self.archive.locate(self.root + name)
        if found is None:
            raise damaged(f"its record {name!r} is missing")
        return found

    def has(self, name: str) -> bool:
        return self.archive.locate(self.root + name) is not None

    def crc_of(self, name: str) -> int:
        return self.archive.records[self._locate(name)].crc

    def size_of(self, name: str) -> int:
        return self.archive.records[self._locate(name)].size

    def open(self, name: str) -> ByteSource:
        return self.archive.open(self._locate(name))

    def read(self, name: str) -> bytes:
        return self.archive.read(self._locate(name))

    def claim(self, name: str) -> None:
        """Says that all of a record is among the checkpoint's values. Any other is a remainder."""
        self._unclaimed.pop(self._locate(name), None)

    def _belongs(self, name: str) -> bool:
        is_inside = name.startswith(self.root) or folded(name).startswith(self._folded_root)
        return is_inside and not is_litter(name)

    def names(self, keep: Callable[[str], bool]) -> list[str]:
        """The records that `keep` accepts. It is shown each name folded, so that case cannot hide one."""
        inside = (name[len(self.root) :] for name in self.archive.records if self._belongs(name))
        return [name for name in inside if keep(folded(name))]

    def folder(self, prefix: str, suffix: str = "") -> RecordFolder:
        if prefix not in self._folders:
            self._folders[prefix] = RecordFolder(self.archive, self.root + prefix, self.big_endian, suffix)
        return self._folders[prefix]

    def read_pickle(self, name: str, folder: RecordFolder, *, is_shown: bool = True) -> Document:
        """`is_shown` says that what it holds will be in the checkpoint's root or extras."""
        full = self._locate(name)
        source = self.archive.open_whole(full, limits.PICKLE_BYTES)
        # A longer pickle than its tensors explain is likely to hold data, and is better not read in one piece.
        window = (1 << 20) + _PICKLE_BYTES_A_RECORD * len(self.archive.records)
        if source.descriptor() is None:
            window = source.size
        document = self.probe.read_pickle(self.checkpoint, source, 0, folder.storages, window=window)
        self._pickles[full] = document
        self._note_crc(name)
        if is_shown and document.size == source.size:
            self.claim(name)
        return document

    def read_code(self, name: str) -> None:
        self.checkpoint.code[name] = self.read(name)
        self._note_crc(name)

    def _note_crc(self, name: str) -> None:
        self.checkpoint.summed[name] = self.archive.summed(self._locate(name))

    def _remainders(self) -> Iterator[Remainder]:
        for name in self._unclaimed:
            if self._belongs(name):
                inner = name[len(self.root) :]
                if folded(inner).startswith("code/"):
                    yield Remainder("TorchScript code", inner)
                elif folded(inner).startswith("extra/") and self.checkpoint.metadata:
                    yield Remainder("one of TorchScript's _extra_files", inner)
                elif folded(inner) not in _BOOKKEEPING:
                    what = "a record of the archive that holds more than the checkpoint's values"
                    yield Remainder(what, inner, open=functools.partial(self.archive.open, name))
            elif not is_litter(name):
                yield Remainder("outside the checkpoint in its zip", name, survives_remap=False)

    def finish(self) -> Checkpoint:
        checkpoint = self.checkpoint
        for folder in self._folders.values():
            folder.attach(self._unclaimed)
            checkpoint.storages += folder.storages.values()
        checkpoint.remainders += self._remainders()
        self._unclaimed = {}
        note_zip_ending(checkpoint, self.archive)
        if not self.archive.complete:
            checkpoint.problems.append(no_directory(self.archive))
        elif layout := self._layout_fault():
            message = f"This is a torch archive that was {layout}, so torch cannot read it as it is."
            checkpoint.problems.append(Problem("repacked", message))
        elif self._compressed:
            message = "The archive was zipped again with compression; mmap=True then gives wrong values, silently."
            checkpoint.problems.append(Problem("repacked", message, severity="warning"))
        return checkpoint

    @functools.cached_property
    def _compressed(self) -> bool:
        prefixes = tuple(folded(folder.prefix) for folder in self._folders.values())
        packed = (name for name, record in self.archive.records.items() if record.method)
        return any(self.archive.methods) and any(folded(name).startswith(prefixes) for name in packed)

    def _layout_fault(self) -> str:
        if self.probe.folder is not None:
            return "unpacked into a folder"
        if self.root.count("/") != 1:
            return "unpacked and zipped again " + ("inside another folder" if self.root else "without its root folder")
        if not all(name.startswith(self.root) for name in (min(self.archive.records), max(self.archive.records))):
            return "zipped again with stray files outside its root folder"
        if self.archive.methods - {0, 8}:
            return "zipped again with bzip2 or LZMA"
        return ""

    def mmap_fault(self) -> str:
        return "the zip is compressed, and torch would return wrong values silently" if self._compressed else ""

    def _order(self, run: list[str]) -> list[str]:
        """The records as they were, but with those of `run` together, and in its order."""
        members, order = set(run), list[str]()
        for name in self.archive.records:
            if name in members:
                order += run
                run = []
            elif self._belongs(name):
                order.append(name)
        return order

    def rewrite(self, editor: Editor, sink: Sink) -> None:
        from ckptscope.storage.zips.writer import ALIGNMENT, ZipWriter

        alignment = self.read(".storage_alignment") if self.has(".storage_alignment") else b"%d" % ALIGNMENT
        if not alignment.strip().isdigit() or len(alignment) > 8 or not 0 < int(alignment) <= 0x10000:
            raise damaged("its storage alignment is not a small number")
        writer = ZipWriter(sink, int(alignment))
        new_root = self.root if self.root.count("/") == 1 else "archive/"
        data = self._folders["data/"]
        # With `.format_version`, torch may compute offsets from key "0" and the declared sizes.
        held = [storage for storage in data.storages.values() if storage.holder]
        names = list(map(data.record_name, held))
        computable = (
            next(iter(data.storages), "0") == "0"
            and len(held) == len(data.storages)
            and all(self.archive.records[name].size == s.nbytes for name, s in zip(names, held, strict=True))
        )
        for name in self._order(list(dict.fromkeys(names))):
            inner, record = name[len(self.root) :], self.archive.records[name]
            old = self.checkpoint.code.get(inner)
            if name in self._pickles:
                document = self._pickles[name]
                with writer.record(new_root + inner, record.size) as target:
                    target.write_all(editor.pieces(document))
                    target.copy(Window(self.archive.open(name), document.size, record.size - document.size))
            elif (member := self.checkpoint.members.get(inner)) and member.rewrite:
                with writer.record(new_root + inner, record.size) as target:
                    member.rewrite(editor, target)
            elif old is not None and (new := editor.code(old)) != old:
                writer.add(new_root + inner, new)
            elif record.method == 8 and folded(inner).startswith("code/"):
                writer.add_copy(new_root + inner, self.archive.open_packed(name), record.crc, record)
            elif self.probe.folder is not None:
                with writer.record(new_root + inner, record.size) as target:
                    target.copy(self.archive.open(name))
            elif not computable and folded(inner) == ".format_version":
                continue
            elif (small := self.archive.read_if_small(name)) is not None:
                writer.add_small_copy(new_root + inner, small, record.crc)
            else:
                writer.add_copy(new_root + inner, self.archive.open(name), record.crc)
        if not self.has("version") and not self.has(".data/version"):
            writer.add(f"{new_root}version", b"3\n")
        writer.finish(self.archive.comment)
        sink.write(self.archive.trailing)
