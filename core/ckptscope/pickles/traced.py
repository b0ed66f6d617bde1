"""Reads a pickle again, noting where each use of a string, integer or byte string lies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ckptscope.jobs import Job
from ckptscope.pickles.inert import Document
from ckptscope.pickles.lenient import LenientUnpickler
from ckptscope.pickles.rebuild import OLD_TENSOR_CLASS
from ckptscope.pickles.screen import SHORTEST_ARCHIVE
from ckptscope.tensors import Tensor


class Use:
    """One opcode that pushes a value. `origin` is the use that filled the memo slot which it reads."""

    __slots__ = ("end", "origin", "start", "value")

    def __init__(self, start: int, end: int, value: Any, origin: Use | None) -> None:
        self.start, self.end, self.value, self.origin = start, end, value, origin


class Text(str):
    use: Use


class Number(int):
    use: Use


class Tracer(LenientUnpickler):
    """After `load`, its lists hold the uses that a remap may have to edit."""

    dispatch = dict(LenientUnpickler.dispatch)  # noqa: RUF012

    def __init__(self, document: Document, job: Job) -> None:
        self._job = job
        builder: Any = document.make_builder()
        builder.storages = dict(builder.storages)
        super().__init__(document.data, builder)
        self.tags: list[tuple[str, Use]] = []
        self.reads: list[Use] = []
        self.long_values: list[Use] = []
        self.frames: list[int] = []
        self.old_classes: list[tuple[str, Use]] = []
        self.constructor_ends: dict[Tensor, int] = {}
        self._construct, builder.construct = builder.construct, self._note_construction

    def _note_construction(self, path: str, *args: Any) -> Tensor:
        tensor: Tensor = self._construct(path, *args)
        self.constructor_ends[tensor] = self.file.tell()
        return tensor

    def persistent_load(self, saved: Any) -> Any:
        self._job.check()
        found = self.builder.persistent_load(saved)
        if type(saved) is tuple and saved[0] == "storage":
            self.tags.append((str(saved[2]), saved[3].use))
        return found

    def _trace(self, start: int) -> None:
        value = self.stack[-1]
        kind = type(value)
        traced: Text | Number
        if kind is int:
            traced = self.stack[-1] = Number(value)
            traced.use = Use(start, self.file.tell(), value, None)
        elif kind is Text:
            if value.use.value != "storage":
                traced = self.stack[-1] = Text(value)
                traced.use = Use(start, self.file.tell(), value.use.value, value.use)
                self.reads.append(traced.use)
        elif kind is str:
            traced = self.stack[-1] = Text(value)
            traced.use = Use(start, self.file.tell(), value, None)
            if len(value) > SHORTEST_ARCHIVE:
                self.long_values.append(traced.use)

    def _trace_bytes(self, start: int) -> None:
        if len(self.stack[-1]) > SHORTEST_ARCHIVE:
            self.long_values.append(Use(start, self.file.tell(), self.stack[-1], None))

    def _trace_global(self, start: int) -> None:
        if OLD_TENSOR_CLASS.fullmatch(path := self.stack[-1].path):
            self.old_classes.append((path, Use(start, self.file.tell(), path, None)))

    def _trace_stack_global(self) -> None:
        name, module = self.stack.pop(), self.stack.pop()
        self.stack.append(self.find_class(str(module), str(name)))
        if OLD_TENSOR_CLASS.fullmatch(path := self.stack[-1].path):
            self.old_classes.append((path, module.use))

    def _trace_frame(self, start: int) -> None:
        self.frames.append(start)


def _then(opcodes: bytes, note: Callable[[Tracer, int], None]) -> None:
    for opcode in opcodes:

        def traced(self: Any, load: Any = Tracer.dispatch[opcode]) -> None:
            start = self.file.tell() - 1
            load(self)
            note(self, start)

        Tracer.dispatch[opcode] = traced


_then(b"KMJIL\x8aSTUVX\x8c\x8dghj2", Tracer._trace)
_then(b"BC\x8e\x96", Tracer._trace_bytes)
_then(b"c", Tracer._trace_global)
_then(b"\x95", Tracer._trace_frame)
Tracer.dispatch[0x93] = Tracer._trace_stack_global  # type: ignore[assignment]
