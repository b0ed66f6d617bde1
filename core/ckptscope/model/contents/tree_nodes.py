"""Builds the nodes of the tree, grouped by container and dotted name, and totals them."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from ckptscope.base.text import counted
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.entries import describe, entries, label
from ckptscope.model.contents.index import LONE_TENSOR, dotted
from ckptscope.model.contents.optimizer_names import Owner, state_owners
from ckptscope.model.contents.rows import WEIGHT, RowPath
from ckptscope.model.contents.weights import find_parts
from ckptscope.model.records import Device, Instance
from ckptscope.model.tensors import Tensor

if TYPE_CHECKING:
    from ckptscope.model.folders import Companion
    from ckptscope.model.quantized.weight import Weight

_MOST_PLAIN_CHILDREN = 2000
_MOST_GROUP_LEVELS = 16
MIXED = "mixed"
# The kind of a row that stands for another file of the folder.
COMPANION = "companion"


class Node:
    """A row to be. `owner` is the parameter of an optimizer's state, on its entry and on all that is in it.

    `is_twin` where each of its tensors is also in an earlier row. The row of a quantized `weight` has the tensors
    that store it as its children.
    """

    __slots__ = (
        *("children", "detail", "device", "dtype", "id", "key", "kind", "label"),
        *("is_twin", "missing", "nbytes", "owner", "parameters", "parent", "shard", "tensor", "weight"),
    )

    def __init__(self, number: int, parent: Node | None, text: str, key: str, kind: str) -> None:
        self.id, self.parent, self.label, self.key = number, parent, text, key
        self.kind = kind
        self.children: list[Node] = []
        self.tensor: Tensor | None = None
        self.weight: Weight | None = None
        self.detail = self.device = self.dtype = self.shard = ""
        self.parameters = self.nbytes = 0
        self.missing = self.is_twin = False
        self.owner: Owner | None = parent.owner if parent else None

    @property
    def values(self) -> Tensor | None:
        """What the row shows: a quantized weight is decoded."""
        return self.weight.tensor if self.weight else self.tensor

    @property
    def whole(self) -> Node:
        """The quantized weight that this is a part of, or else this node."""
        return self.parent if self.parent and self.parent.weight else self

    @property
    def step(self) -> str:
        """What tells this node from its siblings."""
        return f"{self.kind}:{self.label}"

    @property
    def path(self) -> RowPath:
        steps, node = [], self
        while node.parent:
            steps.append(node.step)
            node = node.parent
        return tuple(reversed(steps))


def _merge(first: str, second: str) -> str:
    return first or second if not first or not second or first == second else MIXED


class Totals(NamedTuple):
    """What lies under each node, by its id."""

    parameters: list[int]
    nbytes: list[int]


def add_up(nodes: list[Node], ties: Iterable[list[Node]], counts: dict[Tensor, int]) -> Totals:
    """Each of `ties` is the rows of one tensor, which counts once under any node."""
    parameters, nbytes = [0] * len(nodes), [0] * len(nodes)
    shared = []
    for leaves in ties:
        if len(leaves) > 1:
            shared.append(leaves)
        elif leaves and (tensor := leaves[0].tensor):
            parameters[leaves[0].id], nbytes[leaves[0].id] = counts.get(tensor, 0), _size(tensor)
    for node in reversed(nodes):
        if parent := node.parent:
            parameters[parent.id] += parameters[node.id]
            nbytes[parent.id] += nbytes[node.id]
    for leaves in shared:
        tensors = {leaf: leaf.tensor for leaf in leaves if leaf.tensor}
        _add_above(leaves, nbytes, _size(tensors[leaves[0]]))
        if of_model := {leaf: counts[tensor] for leaf, tensor in tensors.items() if tensor in counts}:
            _add_above(of_model, parameters, max(of_model.values()))
    return Totals(parameters, nbytes)


def _size(tensor: Tensor) -> int:
    """A wrapper's bytes are those of the rows inside it."""
    return 0 if tensor.kind == "wrapper" else tensor.nbytes


def _add_above(nodes: Iterable[Node | None], sums: list[int], amount: int) -> None:
    """Adds once to each of these nodes and their ancestors."""
    reached: set[int] = set()
    for node in nodes:
        while node and node.id not in reached:
            reached.add(node.id)
            sums[node.id] += amount
            node = node.parent


class Builder:
    """`nodes` has the root first and each parent before its children. `tied` has each tensor's rows."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._read_from(checkpoint)
        self._roles: dict[str, str] = {part.name: part.role for part in find_parts(checkpoint)}
        self.nodes = [Node(0, None, "", "", "root")]
        self.tied: dict[object, list[Node]] = {}
        self._expanded: set[int] = set()
        root = self._index.look_inside(checkpoint.root)
        if entries(root) is None or isinstance(root, Tensor):
            name = LONE_TENSOR if isinstance(root, Tensor) else "value"
            self._add(self.nodes[0], name, name, root, "root")
        else:
            self._fill(self.nodes[0], root)
        for name, value in checkpoint.extras.items():
            self._add(self.nodes[0], name, name, value, "extra")
        for name, table in checkpoint.metadata.items():
            node = self._new(self.nodes[0], name, name, "metadata")
            node.detail = "metadata"
            self._fill(node, table)
        if checkpoint.folder:
            self._add_companions(checkpoint.folder.companions())
        self._total(checkpoint.census.counts)

    def _read_from(self, checkpoint: Checkpoint) -> None:
        self._owners = state_owners(checkpoint.index, checkpoint.census)
        self._index = checkpoint.index
        self._whole_weights = {weight.codes: weight for weight in checkpoint.quantized if weight.is_one_entry}
        self._weights_in: dict[int, dict[object, Weight]] = {}
        for weight in checkpoint.quantized:
            if not weight.is_one_entry:
                self._weights_in.setdefault(id(weight.table), {}).update(dict.fromkeys(weight.stored, weight))

    def _add_companions(self, companions: list[Companion]) -> None:
        """Each has a row under its file's name, inside one for its subfolder."""
        subfolders = {"": self.nodes[0]}
        for companion in companions:
            place, _, name = companion.file.rpartition("/")
            if place not in subfolders:
                subfolders[place] = self._new(self.nodes[0], f"{place}/", f"{place}/", COMPANION)
            parent = subfolders[place]
            if companion.checkpoint is None:
                node = self._new(parent, name, companion.file, COMPANION)
                node.detail, node.missing = f"cannot be read · {companion.error}", True
                continue
            self._read_from(companion.checkpoint)
            self._roles = {companion.file: companion.role}
            self._add(parent, name, companion.file, companion.checkpoint.root, COMPANION)

    def _new(self, parent: Node, text: str, key: str, kind: str) -> Node:
        node = Node(len(self.nodes), parent, text, key, kind)
        self.nodes.append(node)
        parent.children.append(node)
        return node

    def _add(self, parent: Node, text: str, key: str, value: object, kind: str) -> None:
        node, value = self._new(parent, text, key, kind), self._index.look_inside(value)
        if isinstance(value, Tensor):
            node.tensor, node.device, node.dtype, node.shard = (value, value.device or "", value.dtype, value.shard)
            node.missing = value.missing
            if weight := self._whole_weights.get(value):
                node.weight, node.dtype = weight, weight.scheme.name
            self.tied.setdefault(value.identity, []).append(node)
        elif isinstance(value, Device):
            node.device = value.text
        first_name = self._index.name_of(value)
        if parent.kind == "metadata" and isinstance(value, list) and not _is_short(value):
            node.detail = describe(value)
            self._fill(node, value)
        elif first_name is None or not value or (isinstance(value, (list, tuple)) and _is_short(value)):
            node.detail = "" if node.tensor else describe(value)
        elif id(value) in self._expanded:
            node.detail = f"same as {first_name or 'the whole file'}"
        else:
            class_name = value.path.rpartition(".")[2] if isinstance(value, Instance) else ""
            node.detail = " · ".join(filter(None, (self._roles.get(key), class_name)))
            node.owner = self._owners.get(id(value), node.owner)
            self._fill(node, value)

    def _fill(self, node: Node, container: object) -> None:
        self._expanded.add(id(container))
        groups: dict[str, Node] = {}
        seen: collections.Counter[tuple[str, str]] = collections.Counter()
        weights, weight_rows = self._weights_in.get(id(container)), set[str]()
        plain = 0
        for position, (key, child) in enumerate(entries(container) or ()):
            if child is None or isinstance(child, (int, float, str)):
                plain += 1
                if plain > _MOST_PLAIN_CHILDREN:
                    continue
            text = label(key, position)
            kind = "str" if isinstance(key, str) else type(key).__name__
            if kind != "str" or not isinstance(container, dict):
                # An object may have an attribute and an item of one name, and odd keys may print alike.
                seen[kind, text] += 1
                if seen[kind, text] > 1:
                    kind = f"{kind} {seen[kind, text]}"
            if weights and (weight := weights.get(key)):
                if weight.key not in weight_rows:
                    weight_rows.add(weight.key)
                    self._add_weight(node, weight, groups)
                continue
            parent, start = node, 0
            if isinstance(child, Tensor) and isinstance(key, str):
                parent, start = self._group_for(node, text, groups)
            self._add(parent, text[start:], dotted(node.key, text), child, kind)
        if plain > _MOST_PLAIN_CHILDREN:
            rest = self._new(node, "…", node.key, "rest")
            rest.detail = f"{counted(plain - _MOST_PLAIN_CHILDREN, 'more value')}, not listed"

    def _group_for(self, node: Node, name: str, groups: dict[str, Node]) -> tuple[Node, int]:
        """The row that a dotted name goes under, and where the rest of the name starts."""
        parent, start = node, 0
        for _ in range(_MOST_GROUP_LEVELS):
            end = name.find(".", start + 1, len(name) - 1)
            if end < 0:
                break
            if (group := groups.get(name[:end])) is None:
                group = groups[name[:end]] = self._new(parent, name[start:end], dotted(node.key, name[:end]), "group")
            parent, start = group, end + 1
        return parent, start

    def _add_weight(self, node: Node, weight: Weight, groups: dict[str, Node]) -> None:
        parent, start = self._group_for(node, weight.key, groups)
        row = self._new(parent, weight.key[start:], dotted(node.key, weight.key), WEIGHT)
        row.weight, row.dtype, row.shard = weight, weight.scheme.name, weight.codes.shard
        for key, tensor in weight.stored.items():
            self._add(row, key[start:], dotted(node.key, key), tensor, "str")

    def _total(self, counts: dict[Tensor, int]) -> None:
        totals = add_up(self.nodes, self.tied.values(), counts)
        for node, parameters, nbytes in zip(self.nodes, totals.parameters, totals.nbytes, strict=True):
            node.parameters, node.nbytes = parameters, nbytes
        self._mark_twins()
        for child in reversed(self.nodes):
            if (parent := child.parent) and child.dtype:
                parent.missing |= child.missing
                if not parent.tensor:
                    parent.device = _merge(parent.device, child.device)
                    if not parent.weight:
                        parent.dtype = _merge(parent.dtype, child.dtype)

    def _mark_twins(self) -> None:
        twins = [leaf for leaves in self.tied.values() if len(leaves) > 1 for leaf in leaves[1:]]
        for leaf in twins:
            leaf.is_twin = True
        for node in reversed(self.nodes[1:]) if twins else ():
            if node.nbytes and not node.tensor:
                node.is_twin = all(child.is_twin for child in node.children if child.nbytes)


def _is_short(items: list[object] | tuple[object, ...]) -> bool:
    return len(items) <= 8 and all(item is None or isinstance(item, (int, float, str)) for item in items)
