"""One walk over a checkpoint, which gives a dotted name to everything of interest."""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from ckptscope.base import limits
from ckptscope.base.errors import over_limit
from ckptscope.model.contents.entries import entries, label, objects_in_key
from ckptscope.model.devices import looks_like_accelerator
from ckptscope.model.records import Device, Global, Instance
from ckptscope.model.tensors import Storage, Tensor

LONE_TENSOR = "tensor"
_NUMBERS = {int, float, bool, type(None)}


class NamedTensor(NamedTuple):
    name: str
    tensor: Tensor

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def device(self) -> str | None:
        return self.tensor.device

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes


# Over a million tensors, these two are several times as fast as a loop that unpacks each pair.
def names_of(tensors: Iterable[NamedTensor]) -> Iterator[str]:
    return map(operator.itemgetter(0), tensors)


def tensors_of(tensors: Iterable[NamedTensor]) -> Iterator[Tensor]:
    return map(operator.itemgetter(1), tensors)


def dotted(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def lies_under(name: str, parents: Container[str]) -> bool:
    """Whether a dotted name is one of `parents`, or names something inside one."""
    while name and name not in parents:
        name = name.rpartition(".")[0]
    return name in parents


class Index:
    """A container that is reached twice is listed under its first name only; a tensor, under each."""

    def __init__(self, root: object, extras: dict[str, object], blobs: dict[bytes, object]) -> None:
        self._blobs = blobs
        self.tensors: list[NamedTensor] = []
        self.devices: list[tuple[str, Device]] = []
        self.device_like_strings: list[tuple[str, str]] = []
        self.device_keys: dict[str, list[object]] = {}
        self.capturable: list[str] = []
        self.class_uses: dict[str, list[str]] = {}
        self._containers: dict[int, tuple[str, object]] = {}
        self._characters = 0
        self._visit("", root, 0)
        for name, value in extras.items():
            self._visit(name, value, 0)

    def look_inside(self, value: object) -> object:
        """An embedded checkpoint's contents for its bytes, and a tensor for a bare storage."""
        if self._blobs:
            for _ in range(limits.CONTAINERS_DEEP):
                if isinstance(value, Instance) and value.path == "builtins.bytearray" and value.args:
                    value = self._blobs.get(value.args[0], value) if type(value.args[0]) is bytes else value
                elif isinstance(value, (bytes, bytearray)):
                    value = self._blobs.get(bytes(value), value)
        return value.as_tensor() if isinstance(value, Storage) else value

    @functools.cached_property
    def dtypes(self) -> set[str]:
        return {tensor.dtype for tensor in tensors_of(self.tensors)}

    def name_of(self, container: object) -> str | None:
        found = self._containers.get(id(container))
        return found and found[0]

    def containers(self) -> Iterator[object]:
        return (container for _, container in self._containers.values())

    @property
    def is_flat(self) -> bool:
        """Whether the file is one dictionary of tensors under string keys, and no more."""
        if len(self._containers) != 1:
            return False
        ((name, root),) = self._containers.values()
        return not name and isinstance(root, dict) and len(root) == len(self.tensors) and set(map(type, root)) == {str}

    def named_containers(self) -> Iterator[tuple[str, object]]:
        """Each one comes before everything that it holds."""
        return iter(self._containers.values())

    def _note_classes(self, name: str, value: object) -> None:
        used = [value]
        if isinstance(value, Instance):
            used += [value.callee, *value.args[:8], *(value.state[:8] if isinstance(value.state, tuple) else ())]
        elif isinstance(value, Tensor):
            used = [value.subclass]
        for path in {item.path for item in used if isinstance(item, (Global, Instance))}:
            self.class_uses.setdefault(path, []).append(name)

    def _spend(self, characters: int) -> None:
        self._characters += characters
        if self._characters > limits.NAME_CHARACTERS:
            raise over_limit(f"its names add up to more than {limits.NAME_CHARACTERS:,} characters")

    def _visit(self, name: str, value: object, depth: int) -> None:
        value = self.look_inside(value)
        self._spend(len(name))
        if isinstance(value, str):
            if looks_like_accelerator(value):
                self.device_like_strings.append((name, value))
            return
        if isinstance(value, Device):
            self.devices.append((name, value))
        elif isinstance(value, Tensor):
            self.tensors.append(NamedTensor(name if depth else name or LONE_TENSOR, value))
        if id(value) in self._containers:
            return
        if isinstance(value, (Global, Instance, Tensor)):
            self._note_classes(name, value)
        children = entries(value)
        if children is None:
            return
        if depth >= limits.NESTING:
            raise over_limit(f"it nests more than {limits.NESTING} levels deep")
        self._containers[id(value)] = name, value
        prefix = f"{name}." if name else ""
        for position, (key, child) in enumerate(children):
            if type(child) is Tensor and type(key) is str and ":" not in key and not (child.subclass or child.state):
                if prefix:
                    self._spend(len(key := prefix + key))
                self.tensors.append(tuple.__new__(NamedTensor, (key, child)))  # Twice as fast as calling the class.
                continue
            objects = () if isinstance(key, (str, int)) else objects_in_key(key)
            if objects:
                if any(isinstance(part, Device) for part in objects):
                    self.device_keys.setdefault(name, []).append(key)
                self._visit(f"{prefix}{label(key, position)} (key)", key, depth + 1)
            elif isinstance(key, str) and looks_like_accelerator(key):
                self.device_like_strings.append((prefix + key, key))
            elif child is True and key == "capturable":
                self.capturable.append(name)
            if type(child) not in _NUMBERS:
                self._visit(prefix + label(key, position), child, depth + 1)
