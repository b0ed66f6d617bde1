"""The tree that the window shows: grouped by container and dotted name, then filtered, sorted and paged."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from ckptscope.base.text import format_bytes, format_shape, natural_key, printable, shorten
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.rows import Order, Page, Row, RowPath, View
from ckptscope.model.contents.tree_nodes import Builder, Node, Totals, add_up

if TYPE_CHECKING:
    from _typeshed import SupportsRichComparison

    from ckptscope.model.quantized.weight import Weight

__all__ = ["PAGE_ROWS", "Node", "Order", "Page", "Row", "RowPath", "Tree", "View"]

PAGE_ROWS = 250
_VIEW_ROWS = 600
_MOST_SELECTED = 50


class _Matches(NamedTuple):
    """The ids of the nodes that a filter shows, how many leaves match, and the totals of those alone."""

    shown: set[int]
    leaves: int
    totals: Totals


class Tree:
    """Answers for the rows of one open file. A node's id is its place in `nodes`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        built = Builder(checkpoint)
        self.nodes, self._tied = built.nodes, built.tied
        self._census = checkpoint.census
        self._tensor_count = sum(len(each.tensors) for each in checkpoint.with_companions())
        self._matching = functools.lru_cache(2)(self._match)
        self._children = functools.lru_cache(64)(self._ordered_children)
        self._steps = functools.lru_cache(64)(self._children_by_step)

    def _match(self, text: str) -> _Matches:
        shown: set[int] = set()
        found = [(n, _searched(n)) for n in self.nodes if n.tensor or not n.children]
        for word in text.lower().split():
            found = [pair for pair in found if word in pair[1]]
        for leaf, _ in found:
            node: Node | None = leaf
            while node and node.id not in shown:
                shown.add(node.id)
                node = node.parent
        matching = {leaf for leaf, _ in found}
        ties = (
            list(matching.intersection(leaves)) for leaves in self._tied.values() if not matching.isdisjoint(leaves)
        )
        return _Matches(shown, len(found), add_up(self.nodes, ties, self._census.counts))

    def _figures(self, node: Node, order: Order) -> tuple[int, int]:
        """The parameters and bytes under a node that the filter shows."""
        if not order.filter.strip():
            return node.parameters, node.nbytes
        totals = self._matching(order.filter).totals
        return totals.parameters[node.id], totals.nbytes[node.id]

    def _ordered_children(self, parent: int, order: Order) -> list[Node]:
        children = self.nodes[parent].children
        if order.filter.strip():
            shown = self._matching(order.filter).shown
            children = [child for child in children if child.id in shown]
        keys: dict[str, Callable[[Node], SupportsRichComparison]] = {
            "detail": lambda node: node.values.shape if node.values else (),
            "parameters": lambda node: self._figures(node, order)[0],
            "nbytes": lambda node: self._figures(node, order)[1],
        }
        if order.sort:
            key = keys.get(order.sort, lambda node: natural_key(getattr(node, order.sort)))
            children = sorted(children, key=key, reverse=order.descending)
        return children

    def _row(self, node: Node, order: Order) -> Row:
        detail, tips = node.detail, [shorten(node.key, 300)]
        parameters, nbytes = self._figures(node, order)
        if nbytes != node.nbytes:
            tips.append(f"The filter shows {format_bytes(nbytes)} of {format_bytes(node.nbytes)}")
        owner = ""
        if node.owner:
            basis = "" if node.owner.is_stated else ", going by order and shape"
            tips.append(f"State of {shorten(node.owner.name, 300)}{basis}")
            if node.parent and node.parent.owner is not node.owner:
                owner = node.owner.name
        if weight := node.weight:
            detail = self._describe_weight(node, weight, tips)
        elif tensor := node.tensor:
            marks: list[str] = [] if tensor.kind in ("dense", "chunked") else [tensor.kind]
            if others := [other.key for other in self._tied[tensor.identity][:6] if other is not node]:
                marks.append("tied")
                tips.append(f"Tied to {', '.join(others)}")
            if tensor.storage and tensor.storage.nbytes > tensor.nbytes:
                marks.append("view")
                tips.append(f"Uses {format_bytes(tensor.nbytes)} of a storage of {format_bytes(tensor.storage.nbytes)}")
            if node.missing:
                marks.append("missing")
                tips.append("The file lacks this tensor's data")
            detail = " · ".join([format_shape(tensor.shape), *marks])
            tips.append(f"{tensor.dtype}, {format_shape(tensor.shape)}")
            tips += [
                f"At {list(c.offsets)}: {format_shape(c.sizes)}" for c in tensor.chunks[:8] if len(tensor.chunks) > 1
            ]
        elif detail:
            tips.append(shorten(detail, 300))
        return Row(
            id=node.id,
            label=printable(shorten(_label(node), 200)),
            key=node.key,
            is_tensor=bool(node.values),
            children=len(node.children),
            device=printable(shorten(node.device, 40)),
            dtype=node.dtype,
            detail=printable(shorten(detail, 200)),
            parameters=parameters,
            nbytes=nbytes,
            shard=printable(node.shard),
            missing=node.missing,
            tip="\n".join(map(printable, tips)),
            path=node.path,
            owner=printable(shorten(owner, 200)),
            # A filter may hide the earlier rows, and then this one stands for the bytes.
            is_twin=node.is_twin and not order.filter.strip(),
            scheme=printable(shorten(weight.label, 200)) if weight else "",
        )

    def _describe_weight(self, node: Node, weight: Weight, tips: list[str]) -> str:
        """Gives the detail of a quantized weight's row, and adds to its `tips`."""
        shape, marks = format_shape(weight.tensor.shape), []
        tips.append(f"{shape}, as {shorten(weight.label, 200)}")
        if weight.scheme.obstacle:
            tips.append(f"It cannot be decoded, since {shorten(weight.scheme.obstacle, 300)}")
        rows = (row if row.weight else row.whole for row in self._tied[weight.codes.identity][:6])
        if others := [row.key for row in rows if row is not node]:
            marks.append("tied")
            tips.append(f"Tied to {', '.join(others)}")
        if node.missing:
            marks.append("missing")
            tips.append("The file lacks some of this weight's data")
        return " · ".join([shape, *marks])

    def _children_by_step(self, parent: int) -> dict[str, Node]:
        return {child.step: child for child in self.nodes[parent].children}

    def find(self, path: RowPath) -> Node | None:
        """The node at `path`, or None if the file has nothing there."""
        node = self.nodes[0]
        for step in path:
            if (child := self._steps(node.id).get(step)) is None:
                return None
            node = child
        return node

    def _find_all(self, paths: Iterable[RowPath]) -> list[Node]:
        return [node for path in paths if (node := self.find(path)) and node.parent]

    def page(self, parent: int, order: Order, offset: int = 0, count: int = PAGE_ROWS) -> Page:
        children = self._children(parent, order)
        rows = tuple(self._row(child, order) for child in children[offset : offset + count])
        return Page(parent, offset, len(children), rows)

    def view(
        self,
        order: Order,
        expanded: tuple[int, ...],
        reveal: tuple[str, ...],
        rows: int | None,
        *,
        expanded_paths: tuple[RowPath, ...] = (),
        selected_paths: tuple[RowPath, ...] = (),
    ) -> View:
        """Opens the expanded rows, the parents of the selected, and then whole levels up to about `rows` rows.

        `reveal` selects rows by their dotted names. Paths that the file lacks are left out.
        """
        selected = self._find_all(selected_paths[:_MOST_SELECTED])
        if keys := set(reveal):
            named = (node for node in self.nodes if node.key in keys and node.parent)
            # Packed codes often have the name of their weight.
            selected += [node for node in named if node.whole is node or node.whole.key != node.key]
        del selected[_MOST_SELECTED:]
        opened = [node.id for node in self._find_all(expanded_paths)]
        needed = dict.fromkeys((0, *expanded, *opened), PAGE_ROWS)
        for node in selected:
            while node.parent:
                siblings = self._children(node.parent.id, order)
                place = siblings.index(node) if node in siblings[: 4 * PAGE_ROWS] else 0
                needed[node.parent.id] = max(needed.get(node.parent.id, PAGE_ROWS), place + 1)
                node = node.parent
        budget = _VIEW_ROWS if rows is None else min(rows, _VIEW_ROWS)
        pages: list[Page] = []
        level, used = [0], 0
        while level:
            if rows is not None and not order.filter.strip():
                # A quantized weight reads as one tensor until it is opened.
                level = [parent for parent in level if parent in needed or not self.nodes[parent].weight]
            opens_all = used + sum(min(PAGE_ROWS, len(self._children(p, order))) for p in level) <= budget
            first = len(pages)
            for parent in level:
                if used < 4 * PAGE_ROWS and (parent in needed or opens_all or (rows is None and used < budget)):
                    pages.append(self.page(parent, order, 0, needed.get(parent, PAGE_ROWS)))
                    used += len(pages[-1].rows)
            level = [row.id for page in pages[first:] for row in page.rows if row.children]
        matches = self._matching(order.filter).leaves if order.filter.strip() else self._tensor_count
        return View(tuple(pages), tuple(node.id for node in selected), matches, self._figures(self.nodes[0], order)[1])


def _label(node: Node) -> str:
    """Under a quantized `weight`, its `weight.absmax` is `absmax`."""
    return node.label if node.whole is node else node.label.removeprefix(f"{node.whole.label}.")


def _searched(node: Node) -> str:
    """The text in which a filter's words are looked for."""
    text = f"{node.key} {node.dtype} {node.device} {node.owner.name if node.owner else ''}"
    if (whole := node.whole) is not node:
        text += f" {whole.key} {whole.dtype}"
    return text.lower()
