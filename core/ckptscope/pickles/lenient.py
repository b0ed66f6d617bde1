"""The slow unpickler, for what the C one cannot do: classes made by calls, and pickles cut short."""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import ClassVar

from ckptscope.base.errors import cut_short
from ckptscope.model.records import Global, Instance
from ckptscope.pickles.builder import ENCODING, Builder


class _Strict(io.BytesIO):
    """Never returns less than was asked for, so that half a value is not taken for a whole one."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(min(size or 0, 1 << 62))
        if len(data) != size:
            raise EOFError
        return data


class LenientUnpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Callable[..., None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[object]
    metastack: list[list[object]]

    def __init__(self, data: bytes, builder: Builder, complete: bool, buffers: Iterable[object] = ()) -> None:
        self.file, self.builder = io.BytesIO(data) if complete else _Strict(data), builder
        super().__init__(self.file, buffers=buffers, **ENCODING)

    def load(self) -> object:
        """Frames are skipped, so this reads the file directly, which is twice as fast."""
        read = self.read = self.file.read
        self.readline, self.readinto = self.file.readline, self.file.readinto
        self.metastack, self.stack, self.proto = [], [], 0
        self.append, dispatch = self.stack.append, self.dispatch
        while (opcode := read(1)) != pickle.STOP:
            dispatch[opcode[0]](self)
        return self.stack.pop()

    def find_class(self, module: str, name: str) -> Global:
        return self.builder.find_class(module, name)

    def persistent_load(self, saved: object) -> object:
        return self.builder.persistent_load(saved)

    def _skip_frame(self) -> None:
        self.file.read(8)

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self.file.read(int.from_bytes(self.file.read(8), "little"))))

    def _new_object(self, kwargs: object = None) -> None:
        args, cls = self.stack.pop(), self.stack.pop()
        kwargs = kwargs or {}
        if not isinstance(args, (tuple, list)) or not isinstance(kwargs, dict):
            raise TypeError("an object's arguments are of the wrong type")
        if isinstance(cls, Global):
            self.stack.append(cls.__new__(cls, *args, **kwargs))  # type: ignore[arg-type]
        else:
            self.stack.append(Instance(cls, tuple(args), self.builder.instances, dict(kwargs)))

    def _new_object_with_keywords(self) -> None:
        self._new_object(self.stack.pop())

    dispatch[pickle.FRAME[0]] = _skip_frame
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray
    dispatch[pickle.NEWOBJ[0]] = _new_object
    dispatch[pickle.NEWOBJ_EX[0]] = _new_object_with_keywords

    def salvage(self) -> object:
        """Closes the dictionaries and lists that were open where the data ends, keeping whole items."""
        try:
            return self.load()
        except (EOFError, pickle.UnpicklingError, struct.error, ValueError):
            frames = [*self.metastack, self.stack]
        while len(frames) > 1:
            items = frames.pop()
            owner = frames[-1][-1] if frames[-1] else None
            if isinstance(owner, dict):
                pairs = zip(items[::2], items[1::2], strict=False)
                owner.update((k, v) for k, v in pairs if isinstance(k, (str, int)) and not isinstance(v, Global))
            elif isinstance(owner, list):
                owner.extend(item for item in items if not isinstance(item, (Global, bytes)))
        first = frames[0]
        if len(first) > 2 and isinstance(first[0], dict) and isinstance(first[1], str):
            first[0][first[1]] = first[2]  # A dictionary of one item has no mark.
        if not first or not isinstance(first[0], (dict, list)) or not first[0]:
            raise cut_short("it ends before its first whole value")
        return first[0]
