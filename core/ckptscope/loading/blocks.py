"""Cuts a model into the blocks that a plan keeps whole, in the order in which the model has them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ckptscope.base.text import natural_key
from ckptscope.model.contents.index import dotted
from ckptscope.worker.messages import ModelTensor

# A numbered module that holds more of the model than this is a wrapper around it, not one of its layers.
_NEARLY_ALL = 0.9
# Where names of each kind usually come among their siblings. Any other lies at 0, with the layers.
_USUAL_PLACES = [
    (re.compile(pattern), place)
    for pattern, place in {
        r"embed|^(wte|wpe|shared|stem|conv_in|input|tok)|_token$": -2,
        r"^(encoder|down|vis)": -1,
        r"^(decoder|up)": 1,
        r"^(final_|conv_)?(layer_?)?norm(_f|_out)?$|^ln_f$": 2,
        r"head$|^(classifier|cls|fc|out|output|conv_out|pooler|proj_out|score)$": 3,
    }.items()
]


class Block(NamedTuple):
    """Modules that must share a device, being one or tied together; and their tensors, by position."""

    keys: tuple[str, ...]
    tensors: tuple[int, ...]


class _Node:
    """A module or a tensor, with every tensor that lies under it."""

    def __init__(self) -> None:
        self.children: dict[str, _Node] = {}
        self.tensors: set[int] = set()
        self.is_tensor = False

    def numbered(self) -> set[str]:
        """The children that are one of a series: `3`, or `layer3` beside a `layer4`."""
        modules = (name for name, child in self.children.items() if name[-1:].isdigit() and not child.is_tensor)
        stems = {name: name.rstrip("0123456789") for name in modules}
        counts = Counter(stems.values())
        return {name for name, stem in stems.items() if not stem or counts[stem] > 1}

    def holds_a_series(self) -> bool:
        return bool(self.numbered()) or any(child.holds_a_series() for child in self.children.values())


def _usual_place(name: str) -> tuple[int, str]:
    if name == "embed_out":
        return _usual_place("head")
    return next((place for pattern, place in _USUAL_PLACES if pattern.search(name.lower())), 0), natural_key(name)


class Cutter:
    """`order` has the names as the model does, or is empty where a file has sorted them and that order is lost.

    `whole` names the modules that the model itself says cannot be split.
    """

    def __init__(self, tensors: Sequence[ModelTensor], order: Sequence[str], whole: Collection[str] = ()) -> None:
        self._whole, self._is_ordered = set(whole), bool(order)
        self._root = _Node()
        positions = {name: at for at, tensor in enumerate(tensors) for name in tensor.names}
        for name in dict.fromkeys([*filter(positions.__contains__, order), *positions]):
            node = self._root
            for part in name.split("."):
                node = node.children.get(part) or node.children.setdefault(part, _Node())
                node.tensors.add(positions[name])
            node.is_tensor = True

    def _in_order(self, node: _Node) -> list[str]:
        names = list(node.children)
        if self._is_ordered and not all(map(str.isdigit, names)):
            return names
        return sorted(names, key=_usual_place)

    def _pieces(
        self, node: _Node, path: str, sizes: Sequence[int], room: int | None, nearly_all: float
    ) -> Iterator[tuple[str, _Node]]:
        """A layer of a series stays whole. Anything else is opened if it holds a series, or is too large."""
        numbered = node.numbered()
        for name in self._in_order(node):
            child, key = node.children[name], dotted(path, name)
            size = sum(sizes[at] for at in child.tensors)
            if child.is_tensor or key in self._whole or all(inner.is_tensor for inner in child.children.values()):
                is_opened = False
            elif name in numbered:
                is_stage = not name.isdigit() and all(map(str.isdigit, child.children))
                is_opened = is_stage or (size > nearly_all and child.holds_a_series())
            else:
                is_opened = child.holds_a_series() or size > nearly_all or (room is not None and size > room)
            if is_opened:
                yield from self._pieces(child, key, sizes, room, nearly_all)
            else:
                yield key, child

    def blocks(self, sizes: Sequence[int], room: int | None) -> list[Block]:
        """For tensors of these `sizes`, and a largest GPU of `room`. Tied modules count where the first comes."""
        pieces = list(self._pieces(self._root, "", sizes, room, _NEARLY_ALL * sum(sizes)))
        leaders = list(range(len(pieces)))

        def leader(at: int) -> int:
            while leaders[at] != at:
                at = leaders[at]
            return at

        first_with: dict[int, int] = {}
        for at, (_, node) in enumerate(pieces):
            for other in {first_with.setdefault(tensor, at) for tensor in node.tensors}:
                earlier, later = sorted((leader(at), leader(other)))
                leaders[later] = earlier
        groups: dict[int, dict[str, _Node]] = {}
        for at, (key, node) in enumerate(pieces):
            groups.setdefault(leader(at), {})[key] = node
        return [
            Block(tuple(group), tuple({tensor for node in group.values() for tensor in node.tensors}))
            for group in groups.values()
        ]
