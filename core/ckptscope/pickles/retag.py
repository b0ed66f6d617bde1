"""Rewrites the devices in a pickle, and nothing else.

A tag often shares its memo slot with a user's equal string, so edits are made for each use: a literal
goes wherever the wanted value differs from the slot's. Memo opcodes are never added or removed.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import Protocol

from ckptscope.base.jobs import Job
from ckptscope.model.devices import index_of, kind_of
from ckptscope.model.parallel import Parallel, mark_host_bound, parallel_wrappers
from ckptscope.model.records import Device
from ckptscope.model.tensors import Storage
from ckptscope.pickles.builder import ENCODING
from ckptscope.pickles.inert import Document
from ckptscope.pickles.skeleton import Cut, Piece
from ckptscope.pickles.traced import Use, trace, use_of
from ckptscope.pickles.writer import global_opcode, integer_opcode, storage_opcodes, text_opcode

_FRAME_BYTES = 9
# An offset of 0, a shape of (0,) and a stride of (1,).
_EMPTY_VIEW = integer_opcode(0) + integer_opcode(0) + pickle.TUPLE1 + integer_opcode(1) + pickle.TUPLE1
_PIECE_BYTES = 64 << 10

Rewriter = Callable[[], bytearray]
# Where a part starts and ends, and what replaces it.
_Edit = tuple[int, int, Piece]


class Decisions(Protocol):
    def tag(self, storage: Storage) -> str: ...

    def value(self, device: Device) -> str: ...

    def parallel(self, wrapper: Parallel) -> list[str]: ...


class _Editor:
    def __init__(
        self, document: Document, decisions: Decisions, rewriter_of: Callable[[bytes], Rewriter | None], job: Job
    ) -> None:
        self.skeleton, self.data = document.skeleton, document.skeleton.data
        self.decisions, self.rewriter_of = decisions, rewriter_of
        self.storages = document.builder.storages
        self.tracer = trace(document, job)
        mark_host_bound(self.tracer.builder)
        self.wanted: dict[Use, str] = {}
        self.splices: dict[int, tuple[int, bytes]] = {}

    def splice(self, use: Use, replacement: bytes) -> None:
        self.splices[use.start] = use.end, replacement

    def remove_item(self, number: object, follower: bytes, replacement: bytes) -> None:
        """Drops an integer, and adjusts the opcode after it if that one counted on it."""
        use = use_of(number)
        self.splice(use, b"")
        after = use.end
        if self.data.startswith(pickle.FRAME, after):
            after += _FRAME_BYTES
        if self.data.startswith(follower, after):
            self.splices[after] = after + 1, replacement

    def edit_devices(self) -> None:
        for key, use in self.tracer.tags:
            self.wanted[use] = self.decisions.tag(self.storages[key])
        for device in self.tracer.builder.devices:
            if (target := self.decisions.value(device)) != device.text:
                self.wanted[use_of(device.args[0])] = target
                if len(device.args) == 2:
                    self.remove_item(device.args[1], pickle.TUPLE2, pickle.TUPLE1)
        for wrapper in parallel_wrappers(self.tracer.builder):
            if (targets := self.decisions.parallel(wrapper)) != wrapper.devices:
                self.edit_parallel(wrapper, targets)

    def edit_parallel(self, wrapper: Parallel, targets: list[str]) -> None:
        if wrapper.kind_text:
            self.wanted[use_of(wrapper.kind_text)] = kind_of(targets[0]) if targets else "cpu"
        indices = [index_of(target) for target in targets if target != "cpu"]
        for number, index in zip(wrapper.ids, indices, strict=False):
            self.splice(use_of(number), integer_opcode(index))
        for number in wrapper.ids[len(indices) :]:
            self.remove_item(number, pickle.APPEND, b"")
        if wrapper.ids and indices and wrapper.output is not None:
            output = self.decisions.value(Device(f"{wrapper.kind}:{wrapper.output:d}"))
            self.splice(use_of(wrapper.output), integer_opcode(indices[0] if output == "cpu" else index_of(output)))

    def edit_old_classes(self) -> None:
        """`torch.cuda.FloatTensor()` fails without CUDA, and `torch.FloatTensor()` takes only CPU data."""
        for path, use in self.tracer.old_classes:
            made = [tensor for by, tensor in self.tracer.builder.constructed if by == path]
            placed = [(tensor, tensor.storage) for tensor in made if tensor.storage]
            off_cpu = any(self.decisions.tag(storage) != "cpu" for _, storage in placed)
            if not made and kind_of(self.decisions.value(Device("cuda:0"))) == "cuda":
                continue
            if use.value != path:
                self.wanted[use] = "torch"
            elif off_cpu and len(placed) == len(made):
                # Start from an empty tensor on the storage's own device; the BUILD that follows fills it.
                self.splice(use, global_opcode("torch._utils._rebuild_tensor"))
                for tensor, storage in placed:
                    end = self.tracer.constructor_ends[tensor]
                    saved = storage_opcodes(storage, self.decisions.tag(storage), legacy=True)
                    self.splices[end - 2] = end, pickle.MARK + saved + _EMPTY_VIEW + pickle.TUPLE + pickle.REDUCE
            elif ".cuda." in path:
                self.splice(use, global_opcode(path.replace(".cuda.", ".")))

    def edit_blobs(self) -> None:
        for use in self.tracer.long_values:
            if isinstance(use.value, str) and self.data.startswith(pickle.BINSTRING, use.start):
                if rewrite := self.rewriter_of(use.value.encode(**ENCODING)):
                    new = rewrite()
                    self.splice(use, pickle.BINSTRING + len(new).to_bytes(4, "little") + new)
            elif not isinstance(use.value, int):
                data = use.value.encode("latin-1", "ignore") if isinstance(use.value, str) else bytes(use.value)
                if rewrite := self.rewriter_of(data):
                    self.splice(use, b"".join(_in_the_form_of(use.value, rewrite())))

    def _rewriter_of_cut(self, cut: Cut) -> Rewriter | None:
        archive = cut.archive()
        return self.rewriter_of(archive) if archive else None

    def _cut_edits(self) -> Iterator[_Edit]:
        """Puts each long string back. An archive is rewritten only when its turn comes."""
        for cut in self.skeleton.cuts:
            rewrite = self._rewriter_of_cut(cut)
            head, *rest = _in_the_form_of(cut.value, rewrite()) if rewrite else (cut.head, cut.stored())
            yield cut.position, cut.position + 1, head
            yield from ((cut.position + 1, cut.position + 1, piece) for piece in rest)

    def _lone_edits(self) -> Iterator[_Edit]:
        """In the pickle's order."""
        opcode_of = functools.cache(text_opcode)
        for key, start, end, held in self.tracer.lone_tags:
            wanted = opcode_of(self.decisions.tag(self.storages[key]))
            if isinstance(held, Use):
                held = opcode_of(str(self.wanted.get(held, held.value)))
            if wanted != held:
                yield start, end, wanted

    def result(self) -> Iterator[Piece]:
        for use in (*self.wanted, *self.tracer.reads):
            value = self.wanted.get(use, use.value)
            if value != (self.wanted.get(use.origin, use.value) if use.origin else use.value):
                self.splice(use, text_opcode(str(value)))
        lone_edits = self._lone_edits()
        first = list(itertools.islice(lone_edits, 1))
        if not (self.splices or first or any(map(self._rewriter_of_cut, self.skeleton.cuts))):
            yield from self.skeleton.pieces()
            return
        # Frames are optional, and their lengths would be stale.
        self.splices.update((start, (start + _FRAME_BYTES, b"")) for start in self.tracer.frames)
        edits = ((start, *splice) for start, splice in sorted(self.splices.items()))
        in_order = heapq.merge(self._cut_edits(), edits, itertools.chain(first, lone_edits), key=operator.itemgetter(0))
        # What it built holds a copy of each array that protocol 2 stores as text.
        self.tracer.forget_values()
        gathered, position, data = bytearray(), 0, memoryview(self.data)
        for start, end, replacement in in_order:
            gathered += data[position:start]
            position = end
            if len(gathered) + len(replacement) < _PIECE_BYTES:
                gathered += replacement
            else:
                yield from (gathered, replacement)
                gathered = bytearray()
        yield from (gathered, data[position:])


def _in_the_form_of(old: object, new: bytes | bytearray) -> list[Piece]:
    """The instruction that pushes `new` as a value of the same type as `old`."""
    if isinstance(old, str):
        # Protocol 2 has no bytes: they are latin-1 text, passed to `_codecs.encode`.
        return [text_opcode(new.decode("latin-1"))]
    opcode, width = (pickle.BYTEARRAY8, 8) if isinstance(old, bytearray) else (pickle.BINBYTES, 4)
    return [opcode + len(new).to_bytes(width, "little"), new]


def retag(
    document: Document, decisions: Decisions, rewriter_of: Callable[[bytes], Rewriter | None], job: Job
) -> Iterator[Piece]:
    """The new pickle, in pieces. `rewriter_of` knows which byte strings are archives, and how to remap those."""
    editor = _Editor(document, decisions, rewriter_of, job)
    editor.edit_devices()
    editor.edit_old_classes()
    editor.edit_blobs()
    return editor.result()
