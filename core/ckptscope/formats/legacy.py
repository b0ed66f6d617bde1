"""The stream that `torch.save` wrote before 1.6: five pickles, then each storage after its length."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptscope.checkpoint import Checkpoint, Editor
from ckptscope.dtypes import ITEM_BYTES
from ckptscope.errors import damaged
from ckptscope.formats._probe import Probe, is_legacy
from ckptscope.sources import Window
from ckptscope.tensors import Offsets, Storage

if TYPE_CHECKING:
    from ckptscope.sinks import Sink

ORDER = 20
MAIN_PICKLE = 3


def read(probe: Probe) -> Checkpoint | None:
    if not is_legacy(probe.head):
        return None
    checkpoint, source = probe.new("legacy"), probe.source
    storages: dict[str, Storage] = {}
    position = 0
    for number in range(5):
        window = 1 << 18 if number >= MAIN_PICKLE else 4096
        position += len(probe.read_pickle(checkpoint, source, position, storages, window=window).data)
    _magic, version, _system, checkpoint.root, keys = (document.root for document in checkpoint.documents)
    if version != 1001 or not isinstance(keys, list) or not all(isinstance(key, (str, int)) for key in keys):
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

    if position < source.size and is_legacy(source.peek(position, 32)):
        checkpoint.no_remap = (
            "The file holds several torch.save calls in a row, of which only the first is shown; "
            "load them in turn with map_location, and save each to its own file."
        )

    def rewrite(editor: Editor, sink: Sink) -> None:
        for document in checkpoint.documents:
            builder = document.builder
            sink.write(editor.pickle(document) if builder.globals else document.data)
        sink.copy(Window(source, data_start, source.size - data_start))

    checkpoint.storages, checkpoint.rewrite = list(storages.values()), rewrite
    checkpoint.no_mmap = "the file is in the format before torch 1.6, which torch cannot map"
    return checkpoint
