"""Rewrites the devices in a pickle, and nothing else.

A tag often shares its memo slot with a user's equal string, so edits are made for each use: a literal
goes wherever the wanted value differs from the slot's. Memo opcodes are never added or removed.
"""

from __future__ import annotations

import functools
import heapq
import io
import itertools
import pickle
from collections.abc import Iterator, Mapping
from typing import Protocol

from ckptscope.base.jobs import Job
from ckptscope.model.devices import index_of, kind_of
from ckptscope.model.parallel import Parallel, mark_host_bound, parallel_wrappers
from ckptscope.model.records import Device
from ckptscope.model.tensors import Storage
from ckptscope.pickles.builder import ENCODING
from ckptscope.pickles.inert import Document
from ckptscope.pickles.traced import Use, trace, use_of
from ckptscope.pickles.writer import global_opcode, integer_opcode, storage_opcodes, text_opcode

_FRAME_BYTES = 9
# An offset of 0, a shape of (0,) and a stride of (1,).
_EMPTY_VIEW = integer_opcode(0) + integer_opcode(0) + pickle.TUPLE1 + integer_opcode(1) + pickle.TUPLE1


class Decisions(Protocol):
    def tag(self, storage: Storage) -> str: ...

    def value(self, device: Device) -> str: ...

    def parallel(self, wrapper: Parallel) -> list[str]: ...


class _Editor:
    def __init__(self, document: Document, decisions: Decisions, job: Job) -> None:
        self.data, self.decisions = document.data, decisions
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

    def edit_blobs(self, blobs: Mapping[bytes, bytes]) -> None:
        for use in self.tracer.long_values if blobs else ():
            if isinstance(use.value, str) and self.data.startswith(pickle.BINSTRING, use.start):
                if (new := blobs.get(use.value.encode(**ENCODING))) is not None:
                    self.splice(use, pickle.BINSTRING + len(new).to_bytes(4, "little") + new)
            elif isinstance(use.value, str):
                # Protocol 2 has no bytes: they are latin-1 text, passed to `_codecs.encode`.
                if (new := blobs.get(use.value.encode("latin-1", "ignore"))) is not None:
                    self.splice(use, text_opcode(new.decode("latin-1")))
            elif (new := blobs.get(bytes(use.value))) is not None:
                opcode, width = (pickle.BYTEARRAY8, 8) if isinstance(use.value, bytearray) else (pickle.BINBYTES, 4)
                self.splice(use, opcode + len(new).to_bytes(width, "little") + new)

    def _lone_edits(self) -> Iterator[tuple[int, int, bytes]]:
        """In the pickle's order."""
        opcode_of = functools.cache(text_opcode)
        for key, start, end, held in self.tracer.lone_tags:
            wanted = opcode_of(self.decisions.tag(self.storages[key]))
            if isinstance(held, Use):
                held = opcode_of(str(self.wanted.get(held, held.value)))
            if wanted != held:
                yield start, end, wanted

    def result(self) -> bytes:
        for use in (*self.wanted, *self.tracer.reads):
            value = self.wanted.get(use, use.value)
            if value != (self.wanted.get(use.origin, use.value) if use.origin else use.value):
                self.splice(use, text_opcode(str(value)))
        lone_edits = self._lone_edits()
        first = list(itertools.islice(lone_edits, 1))
        if not self.splices and not first:
            return self.data
        # Frames are optional, and their lengths would be stale.
        self.splices.update((start, (start + _FRAME_BYTES, b"")) for start in self.tracer.frames)
        edits = ((start, *splice) for start, splice in sorted(self.splices.items()))
        edited, position, data = io.BytesIO(), 0, memoryview(self.data)
        for start, end, replacement in heapq.merge(edits, itertools.chain(first, lone_edits)):
            edited.write(data[position:start])
            edited.write(replacement)
            position = end
        edited.write(data[position:])
        return edited.getvalue()


def retag(document: Document, decisions: Decisions, blobs: Mapping[bytes, bytes], job: Job) -> bytes:
    """`blobs` maps each archive nested in a byte string to its remapped bytes."""
    editor = _Editor(document, decisions, job)
    editor.edit_devices()
    editor.edit_old_classes()
    editor.edit_blobs(blobs)
    return editor.result()
