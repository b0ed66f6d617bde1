"""The stream that `torch.save` wrote before 1.6: five pickles, then each storage after its length."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptscope.base.errors import Unreadable, damaged
from ckptscope.base.parsing import parse_errors
from ckptscope.formats._members import note_trailing
from ckptscope.formats._probe import LEGACY_MAGIC, Probe, is_legacy
from ckptscope.model.checkpoint import Checkpoint, Editor, Problem
from ckptscope.model.dtypes import ITEM_BYTES
from ckptscope.model.format import Format
from ckptscope.model.tensors import Offsets, Storage
from ckptscope.storage.sources import Window

if TYPE_CHECKING:
    from ckptscope.storage.sinks import Sink

ORDER = 20
MAIN_PICKLE = 3
FORMAT = Format(
    "legacy",
    loader="torch",
    main_pickle=MAIN_PICKLE,
    no_mmap="the file is in the format before torch 1.6, which torch cannot map",
    device_copies=2,  # Once empty, and once filled.
)


def read_save(probe: Probe, start: int) -> tuple[Checkpoint, int]:
    """The `torch.save` call that starts at `start`, and where it ends."""
    checkpoint, source = probe.new(FORMAT), probe.source
    storages: dict[str, Storage] = {}
    position = start
    for number in range(5):
        window = 1 << 18 if number >= MAIN_PICKLE and not start else 4096
        position += len(probe.read_pickle(checkpoint, source, position, storages, window=window).data)
    magic, version, _system, checkpoint.root, keys = (document.root for document in checkpoint.documents)
    has_keys = isinstance(keys, list) and all(isinstance(key, (str, int)) for key in keys)
    if magic != LEGACY_MAGIC or version != 1001 or not has_keys:
        raise damaged("its header is not torch's")
    data_start, offsets = position, Offsets(source)
    for key in keys:
        storage = storages[str(key)]
        if not source.remote and position + 8 <= source.size:
            count = int.from_bytes(source.read(position, 8), "little")
            if count * ITEM_BYTES[storage.dtype] != storage.nbytes:
                raise damaged(f"storage {key!r} is not of the size that the pickle declares")
        offsets.place(storage, min(position + 8, source.size))
        position += 8 + storage.nbytes
    end = min(position, source.size)

    def rewrite(editor: Editor, sink: Sink) -> None:
        for document in checkpoint.documents:
            sink.write_all(editor.pieces(document) if document.builder.globals else [document.data])
        sink.copy(Window(source, data_start, end - data_start))

    checkpoint.storages, checkpoint.rewrite = list(storages.values()), rewrite
    return checkpoint, end


def _read_later_saves(probe: Probe, first: Checkpoint, end: int) -> int:
    """Adds the calls that wrote to the same open file after the first. Returns where the last one ends."""
    while is_legacy(probe.source.peek(end, 32)):
        name = f"SAVE_{len(first.members) + 2}"
        try:
            with parse_errors():
                later, end = read_save(probe, end)
        except Unreadable as error:
            message = f"A later torch.save in this file ({name}, at byte {end:,}) cannot be read. {error}"
            first.problems.append(Problem(error.code, message, name, "warning"))
            first.no_remap = message
            break
        first.members[name], first.extras[name] = later, later.root
    return end


def read(probe: Probe) -> Checkpoint | None:
    """The root is the first call's object, which is what `torch.load(path)` returns."""
    if not is_legacy(probe.head):
        return None
    checkpoint, end = read_save(probe, 0)
    end = _read_later_saves(probe, checkpoint, end)
    trailing = Window(probe.source, end, probe.source.size - end)
    note_trailing(checkpoint, trailing)
    rewrites = [save.rewrite for save in (checkpoint, *checkpoint.members.values()) if save.rewrite]

    def rewrite(editor: Editor, sink: Sink) -> None:
        for rewrite_save in rewrites:
            rewrite_save(editor, sink)
        sink.copy(trailing)

    checkpoint.rewrite = rewrite
    return checkpoint
