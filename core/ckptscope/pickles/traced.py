"""Reads a pickle again, noting where each use of a string, integer or byte string lies."""

from __future__ import annotations

import contextlib
import functools
import pickle
import re
from collections.abc import Callable

from ckptscope.base.errors import damaged
from ckptscope.base.jobs import Job
from ckptscope.model.records import Global
from ckptscope.model.tensors import Tensor
from ckptscope.pickles import patterns
from ckptscope.pickles.inert import Document
from ckptscope.pickles.lenient import LenientUnpickler
from ckptscope.pickles.opcodes import named
from ckptscope.pickles.rebuild import OLD_TENSOR_CLASS
from ckptscope.pickles.screen import SHORTEST_ARCHIVE, WORTH_COMPILING_PATTERNS


class Use:
    """One opcode that pushes a value. `origin` is the use that filled the memo slot which it reads."""

    __slots__ = ("end", "origin", "start", "value")

    def __init__(self, start: int, end: int, value: str | int | bytes | bytearray, origin: Use | None) -> None:
        self.start, self.end, self.value, self.origin = start, end, value, origin


# The tag of a tensor that nothing else in the pickle refers to: its storage's key, its start and end, and either
# the literal that lies there or the use whose memo slot it reads. There may be a million, so it is a plain tuple.
LoneTag = tuple[str, int, int, bytes | Use]


class Text(str):
    __slots__ = ("use",)
    use: Use


class Number(int):
    use: Use


def use_of(value: object) -> Use:
    """Where a string or integer of a traced reading lies."""
    if not isinstance(value, (Text, Number)):
        raise damaged("a device is described by something that its pickle computes")
    return value.use


def _slot(instruction: bytes) -> int:
    return int.from_bytes(instruction[1:], "little")


def _literal(instruction: bytes) -> str:
    return instruction[5:].decode("utf-8", "surrogatepass")


class Tracer(LenientUnpickler):
    """After `load`, its lists hold the uses that a remap may have to edit."""

    memo: dict[int, object]
    dispatch = dict(LenientUnpickler.dispatch)  # noqa: RUF012

    def __init__(self, document: Document, job: Job, skip_tensors: bool) -> None:
        self._job, self._data = job, document.skeleton.data
        self._match_tensor = patterns.captured_tensor().match if skip_tensors else None
        self._skips_entries = skip_tensors and len(self._data) > WORTH_COMPILING_PATTERNS
        self._skipped_tensor = Tensor("float32", (0,))
        builder = document.make_builder()
        builder.storages = dict(builder.storages)
        super().__init__(self._data, builder, document.complete, document.skeleton.values())
        self.tags: list[tuple[str, Use]] = []
        self.lone_tags: list[LoneTag] = []
        self.reads: list[Use] = []
        self.long_values: list[Use] = []
        self.frames: list[int] = []
        self.old_classes: list[tuple[str, Use]] = []
        self.constructor_ends: dict[Tensor, int] = {}
        self._construct = builder.construct
        builder.construct = self._note_construction  # type: ignore[method-assign]

    def forget_values(self) -> None:
        """Lets go of the objects that the pickle made. The uses stay."""
        self.memo.clear()
        self.builder.instances.clear()

    def _note_construction(self, path: str, *args: object) -> Tensor:
        tensor = self._construct(path, *args)
        self.constructor_ends[tensor] = self.file.tell()
        return tensor

    def persistent_load(self, saved: object) -> object:
        self._job.check()
        found = self.builder.persistent_load(saved)
        if type(saved) is tuple and saved[0] == "storage":
            self.tags.append((str(saved[2]), saved[3].use))
        return found

    def _traced_text(self, value: str, start: int, end: int) -> Text:
        traced = Text(value)
        if type(value) is Text:
            traced.use = Use(start, end, value.use.value, value.use)
            self.reads.append(traced.use)
        else:
            traced.use = Use(start, end, value, None)
            if len(value) > SHORTEST_ARCHIVE:
                self.long_values.append(traced.use)
        return traced

    def _trace(self, start: int) -> None:
        value = self.stack[-1]
        if type(value) is int:
            traced = self.stack[-1] = Number(value)
            traced.use = Use(start, self.file.tell(), value, None)
        elif type(value) is str or (type(value) is Text and value != "storage"):
            self.stack[-1] = self._traced_text(value, start, self.file.tell())

    def _text_in(self, found: re.Match[bytes], group: int) -> Text:
        literal, put, get = found.group(group, group + 1, group + 2)
        if get:
            remembered = self.memo[_slot(get)]
            if not isinstance(remembered, str):
                raise TypeError("a storage's key or tag is not text")
            return self._traced_text(remembered, *found.span(group + 2))
        text = self.memo[_slot(put)] = self._traced_text(_literal(literal), *found.span(group))
        return text

    def _skip_tensor(self) -> bool:
        """Passes over a plain tensor, if one starts here, noting only its strings."""
        found = self._match_tensor and self._match_tensor(self._data, self.file.tell() - 1)
        if not found or not self._rebuilds_plain_tensor(found[1]):
            return False
        self._job.check()
        key, tag = self._text_in(found, 2), self._text_in(found, 5)
        self.tags.append((str(key.use.value), tag.use))
        *parts, whole = found.groups()[7:]
        for put in filter(None, parts):
            self.memo.pop(_slot(put), None)
        self.memo[_slot(whole)] = self._skipped_tensor
        self.stack.append(self._skipped_tensor)
        self.file.seek(found.end())
        return True

    @functools.cached_property
    def _maybe_read(self) -> set[bytes]:
        return patterns.puts_that_may_be_read(self._data)

    def _skip_entries(self) -> bool:
        """Passes over keys with plain tensors, for as long as nothing can read the memo slots that they fill."""
        if not self._skips_entries:
            return False
        match, position = patterns.captured_entry(SHORTEST_ARCHIVE).match, self.file.tell() - 1
        start, rebuilds = position, None
        while found := match(self._data, position):
            groups = found.groups()
            name, _, function, key, _, _, tag, _, tag_get = groups[:9]
            if function != rebuilds and not self._rebuilds_plain_tensor(function):
                break
            remembered = self.memo.get(_slot(tag_get)) if tag_get else None
            if not key or not (tag or isinstance(remembered, Text)) or not self._maybe_read.isdisjoint(groups):
                break
            held = remembered.use if isinstance(remembered, Text) else tag
            self.lone_tags.append((_literal(key), *found.span(7 if tag else 9), held))
            self.stack += _literal(name), self._skipped_tensor
            position, rebuilds = found.end(), function
        if position == start:
            return False
        self._job.check()
        self.file.seek(position)
        return True

    def _rebuilds_plain_tensor(self, get: bytes) -> bool:
        return getattr(self.memo.get(_slot(get)), "path", "") == "torch._utils._rebuild_tensor_v2"

    def _trace_bytes(self, start: int) -> None:
        value = self.stack[-1]
        if isinstance(value, (bytes, bytearray)) and len(value) > SHORTEST_ARCHIVE:
            self.long_values.append(Use(start, self.file.tell(), value, None))

    def _trace_global(self, start: int) -> None:
        found = self.stack[-1]
        if isinstance(found, Global) and OLD_TENSOR_CLASS.fullmatch(found.path):
            self.old_classes.append((found.path, Use(start, self.file.tell(), found.path, None)))

    def _trace_stack_global(self) -> None:
        name, module = self.stack.pop(), self.stack.pop()
        found = self.find_class(str(module), str(name))
        self.stack.append(found)
        if OLD_TENSOR_CLASS.fullmatch(found.path):
            self.old_classes.append((found.path, use_of(module)))

    def _trace_frame(self, start: int) -> None:
        self.frames.append(start)


def _then(opcodes: bytes, note: Callable[[Tracer, int], None]) -> None:
    for opcode in opcodes:

        def traced(self: Tracer, load: Callable[[Tracer], None] = Tracer.dispatch[opcode]) -> None:
            start = self.file.tell() - 1
            load(self)
            note(self, start)

        Tracer.dispatch[opcode] = traced


def _unless(opcodes: bytes, skip: Callable[[Tracer], bool]) -> None:
    for opcode in opcodes:

        def read(self: Tracer, load: Callable[[Tracer], None] = Tracer.dispatch[opcode]) -> None:
            if not skip(self):
                load(self)

        Tracer.dispatch[opcode] = read


_then(named("BININT1 BININT2 BININT INT LONG LONG1"), Tracer._trace)
_then(named("STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8"), Tracer._trace)
_then(named("GET BINGET LONG_BINGET DUP"), Tracer._trace)
_unless(named("BINGET LONG_BINGET"), Tracer._skip_tensor)
_unless(pickle.BINUNICODE, Tracer._skip_entries)
_then(named("BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8"), Tracer._trace_bytes)
_then(pickle.GLOBAL, Tracer._trace_global)
_then(pickle.FRAME, Tracer._trace_frame)
Tracer.dispatch[pickle.STACK_GLOBAL[0]] = Tracer._trace_stack_global


def trace(document: Document, job: Job) -> Tracer:
    # Old tensor classes are edited by way of their tensors, so those have to be real.
    if not document.builder.constructed:
        # The pickle has been read once already, so an error means that it reads a part that was skipped.
        with contextlib.suppress(pickle.UnpicklingError, KeyError, TypeError):
            tracer = Tracer(document, job, skip_tensors=True)
            tracer.load()
            return tracer
    tracer = Tracer(document, job, skip_tensors=False)
    tracer.load()
    return tracer
