"""Where the bytes under one row of the tree go, in an answer whose size does not grow with the file's."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Iterable

from ckptscope.base.jobs import Job
from ckptscope.base.text import format_shape, printable, shorten
from ckptscope.model.contents.census import Census
from ckptscope.model.contents.footprints import footprints, unused_bytes
from ckptscope.model.contents.tiles import SEVERAL_DEVICES, Large, Overview, Share, Tile
from ckptscope.model.contents.tree_nodes import Node
from ckptscope.model.tensors import Tensor

MOST_TILES = 800
_LARGEST = 20
# A tile smaller than this part of the whole would be a speck.
_LEAST_PART = 1500


_Kind = tuple[str, str, str]
_Sums = collections.Counter[_Kind]


def _shown(text: str) -> str:
    return printable(shorten(text, 200))


def _descendants(top: Node) -> list[Node]:
    """In the file's order, each after its parent."""
    found, stack = [], [top]
    while stack:
        found.append(node := stack.pop())
        stack += reversed(node.children)
    return found


def _device_of_ranks(tensor: Tensor) -> str:
    """A merged tensor is on no device, but its parts were saved on some."""
    devices = {chunk.storage.device or "" for chunk in tensor.chunks if chunk.storage}
    return SEVERAL_DEVICES if len(devices) > 1 else "".join(devices)


class _Weighing:
    """The bytes under each node of one group, with those that tensors share counted once."""

    def __init__(self, top: Node, census: Census, job: Job) -> None:
        nodes = _descendants(top)
        leaves = [(node, node.tensor) for node in nodes if node.tensor]
        roles = [census.purpose(node.key, tensor) for node, tensor in leaves]
        job.check()
        # What the model shares with anything else is the model's.
        order = sorted(range(len(leaves)), key=lambda place: roles[place] != "model")
        self.tensors = [leaves[place][1] for place in order]
        self.sizes = footprints(self.tensors)
        job.check()
        self.own: dict[Node, tuple[_Kind, int]] = {}
        for place, size in zip(order, self.sizes, strict=True):
            if size:
                node = leaves[place][0]
                self.own[node] = (
                    (node.device or _device_of_ranks(leaves[place][1]), node.whole.dtype, roles[place]),
                    size,
                )
        self._groups: dict[Node, _Sums] = {}
        self.nbytes: dict[Node, int] = {}
        for node in reversed(nodes):
            if node.children:
                self._groups[node] = sums = self.sums(node.children)
                if node in self.own:
                    kind, size = self.own[node]
                    sums[kind] += size
                self.nbytes[node] = sums.total()
            elif node in self.own:
                self.nbytes[node] = self.own[node][1]

    def sums(self, nodes: Iterable[Node]) -> _Sums:
        found = _Sums()
        for node in nodes:
            if node.children:
                found.update(self._groups[node])
            elif own := self.own.get(node):
                found[own[0]] += own[1]
        return found

    def members(self, node: Node) -> list[Node]:
        """The children that have bytes. A tensor with bytes of its own is shown whole, and so is a quantized weight."""
        return [] if node in self.own or node.weight else [child for child in node.children if self.nbytes.get(child)]

    def shares(self, nodes: Iterable[Node]) -> tuple[Share, ...]:
        return tuple(
            Share(_shown(device), dtype, role, nbytes)
            for (device, dtype, role), nbytes in self.sums(nodes).most_common()
        )


def _label(node: Node) -> str:
    if node.owner and node.parent and node.parent.owner is not node.owner:
        return node.owner.name
    return node.label


def _tiles(top: Node, weighing: _Weighing) -> list[Tile]:
    """Divides the largest tiles first, until there are enough."""
    tiles: list[Tile] = []
    undivided: list[tuple[int, int, Node]] = []
    whole = weighing.nbytes.get(top, 0)

    def add(node: Node, parent: int) -> None:
        labels = [_label(node)]
        while parent >= 0 and len(members := weighing.members(node)) == 1:
            node = members[0]
            labels.append(_label(node))
        nbytes, is_tensor = weighing.nbytes[node], node.values is not None
        heapq.heappush(undivided, (-nbytes, len(tiles), node))
        shares = weighing.shares([node])
        tiles.append(Tile(parent, _shown(".".join(labels)), node.key, node.path, nbytes, shares, is_tensor))

    if whole:
        add(top, -1)
    while undivided:
        _, place, node = heapq.heappop(undivided)
        members = sorted(weighing.members(node), key=weighing.nbytes.__getitem__, reverse=True)
        large = [member for member in members if weighing.nbytes[member] * _LEAST_PART >= whole]
        room = MOST_TILES - len(tiles) - 1
        if room > 0 and 3 * tiles[place].nbytes >= whole:
            # Too large to leave blank, so it shows as many members as its part of the room allows.
            del large[room * tiles[place].nbytes // whole :]
        elif not 0 < len(large) <= room:
            continue
        if len(members) == len(large) + 1:
            large = members
        for member in large:
            add(member, place)
        if small := members[len(large) :]:
            label = f"{len(small):,} more" if large else f"{len(small):,} small parts"
            nbytes = sum(weighing.nbytes[member] for member in small)
            tiles.append(Tile(place, label, node.key, node.path, nbytes, weighing.shares(small), merged=len(small)))
    return tiles


def _large(node: Node, top: Node, nbytes: int) -> Large:
    assert node.values
    name = node.key.removeprefix(f"{top.key}.") if top.key else node.key
    if node.owner:
        name = f"{node.label} of {node.owner.name}"
    return Large(_shown(name), node.key, node.path, format_shape(node.values.shape), nbytes)


def survey(top: Node, census: Census, job: Job) -> Overview:
    """The overview of everything under `top`."""
    weighing = _Weighing(top, census, job)
    sizes = collections.Counter[Node]()
    for node, (_, nbytes) in weighing.own.items():
        sizes[node if node is top else node.whole] += nbytes
    return Overview(
        key=_shown(top.key),
        path=top.path,
        tensors=len(weighing.tensors),
        parameters=top.parameters if top.parent and census.parameters is not None else census.parameters,
        unused_bytes=0 if top.parent else unused_bytes(weighing.tensors, weighing.sizes),
        tiles=tuple(_tiles(top, weighing)),
        largest=tuple(_large(node, top, nbytes) for node, nbytes in sizes.most_common(_LARGEST)),
    )
