"""What `joblib.dump` writes: a plain pickle, but for NumPy arrays, whose bytes interrupt its instructions.

It is read as a pickle in which a persistent id stands for each array's bytes. A remap puts the bytes back.
"""

from __future__ import annotations

import os
import pickle
from typing import TYPE_CHECKING

from ckptscope.base import limits
from ckptscope.base.errors import Unreadable, damaged, over_limit
from ckptscope.formats._members import note_trailing
from ckptscope.formats._probe import Probe
from ckptscope.model.checkpoint import Checkpoint, Editor
from ckptscope.model.documents import Document
from ckptscope.model.format import Format
from ckptscope.model.records import Instance, make_global
from ckptscope.storage.sources import MemorySource, Window

if TYPE_CHECKING:
    from ckptscope.pickles.joblib_arrays import RawArray
    from ckptscope.storage.sinks import Sink

MODULE = "joblib.numpy_pickle"
FORMAT = Format(
    "joblib",
    loader="pickle",
    refusal="The file was written by joblib.dump, which torch.load cannot read.",
    own_loader="joblib.load",
    device_advice="Remap it: joblib.load has no map_location.",
    device_copies=2,  # Each storage is a legacy file.
)
# With no array in it, only its name or its compression tells it from any other pickle.
WITHOUT_ARRAYS = FORMAT._replace(name="pickle")
_NUMBER_BYTES = 8
# With the array's wrapper below them on the stack, these ask for the persistent id (wrapper, label).
_ASK = pickle.TUPLE2 + pickle.BINPERSID


def is_named_joblib(name: str) -> bool:
    return not {"joblib", "jbl"}.isdisjoint(name.lower().split(".")[1:])


class _Arrays:
    """The raw arrays of one file, and the instructions that stand for them."""

    def __init__(self, probe: Probe, checkpoint: Checkpoint, arrays: list[RawArray]) -> None:
        self._probe, self._checkpoint, self._arrays = probe, checkpoint, arrays
        # Random, so that no file can hold it.
        token = os.urandom(16)
        self._mark = pickle.SHORT_BINBYTES + bytes([len(token) + _NUMBER_BYTES]) + token
        self._values: dict[int, object] = {}
        self._pickles: dict[int, Document] = {}
        self._reconstruct = make_global("numpy.core.multiarray", "_reconstruct")

    def taken_out_of(self, data: bytes, end: int) -> bytes:
        pieces, position = [], 0
        for number, array in enumerate(self._arrays):
            pieces += [data[position : array.start], self._mark, number.to_bytes(_NUMBER_BYTES, "little"), _ASK]
            position = array.end
        return b"".join([*pieces, data[position:end]])

    def _source_of(self, array: RawArray) -> Window:
        return Window(self._probe.source, array.data_start, array.end - array.data_start)

    def _value(self, number: int, wrapper: Instance) -> object:
        """The array, as NumPy itself would have pickled it."""
        source, fields = self._source_of(self._arrays[number]), wrapper.attributes
        if self._arrays[number].is_pickled:
            document = self._pickles[number] = self._probe.read_pickle(self._checkpoint, source, window=source.size)
            return document.root
        array = Instance(self._reconstruct, (fields["subclass"], (0,), b"b"), [])
        array.state = 1, fields["shape"], fields["dtype"], fields["order"] == "F", source.read(0, source.size)
        return array

    def resolve(self, saved: object) -> object:
        wrapper, label = saved if isinstance(saved, tuple) and len(saved) == 2 else (None, None)
        if not isinstance(wrapper, Instance) or not isinstance(label, bytes) or not label.startswith(self._mark[2:]):
            raise damaged("its joblib pickle has a persistent id")
        number = int.from_bytes(label[-_NUMBER_BYTES:], "little")
        if number not in self._values:
            self._values[number] = self._value(number, wrapper)
        return self._values[number]

    def put_back(self, edited: bytes, editor: Editor, sink: Sink) -> None:
        """Aligns each array anew, so that `mmap_mode` works on the copy."""
        origin = sink.position
        first, *rest = edited.split(self._mark)
        sink.write(first)
        for number, (array, piece) in enumerate(zip(self._arrays, rest, strict=True)):
            sink.write(array.padding_at(sink.position - origin))
            if array.is_pickled:
                sink.write(editor.pickle(self._pickles[number]))
            else:
                sink.copy(self._source_of(array))
            sink.write(piece[_NUMBER_BYTES + len(_ASK) :])


def read_joblib(probe: Probe) -> Checkpoint | None:
    """None for a pickle with no raw array in it."""
    from ckptscope.pickles.joblib_arrays import find_arrays

    source = probe.source
    data = source.peek(0, limits.PICKLE_BYTES)
    if MODULE.encode() not in data:
        return None
    if source.size > limits.PICKLE_BYTES:
        raise over_limit(f"a pickle is larger than {limits.PICKLE_BYTES:,} bytes")
    if b"_load_from_bytes" not in data:
        raise Unreadable(
            f"{probe.name} is not a PyTorch checkpoint: it is a joblib file with no tensors; "
            "open it with joblib if you trust it."
        )
    found, end = find_arrays(data)
    if not found:
        return None
    checkpoint = probe.new(FORMAT)
    arrays = _Arrays(probe, checkpoint, found)
    plain = MemorySource(arrays.taken_out_of(data, end))
    del data
    document = probe.read_pickle(checkpoint, plain, resolve=arrays.resolve, window=plain.size)
    trailing = Window(source, end, source.size - end)
    note_trailing(checkpoint, trailing)

    def rewrite(editor: Editor, sink: Sink) -> None:
        arrays.put_back(editor.pickle(document), editor, sink)
        sink.copy(trailing)

    checkpoint.root, checkpoint.rewrite = document.root, rewrite
    return checkpoint
