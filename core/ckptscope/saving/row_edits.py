"""Applies the edits that were made in the window's tree. They go by structural path, so they come before all else."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.jobs import Job
from ckptscope.base.text import counted
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.entries import REGISTRIES, entries, is_module
from ckptscope.model.contents.rows import WEIGHT, RowEdit
from ckptscope.model.contents.weights import is_model
from ckptscope.model.records import Instance
from ckptscope.model.tensors import Tensor
from ckptscope.saving.key_editor import Entry, KeyEditor, is_container
from ckptscope.saving.ledger import Ledger, Reason

_DROPPED = Reason("Left out in the tree", is_asked=True)
_UNSAVED_BUFFERS = "_non_persistent_buffers_set"


class EditedRows(NamedTuple):
    """`source_names` has the file's own name for each tensor that has a new one.

    If the edits `reach_a_model`, it must be saved as its state dict: its class knows only the old names.
    """

    checkpoint: Checkpoint
    source_names: dict[str, str]
    dropped: tuple[str, ...] = ()
    reach_a_model: bool = False
    # Is given the tensors that the copy keeps. It may refuse them, or add to the ledger.
    settle: Callable[[set[Tensor], Ledger], None] | None = None

    def enter_in(self, ledger: Ledger) -> None:
        for name in self.dropped:
            ledger.leave_out(_DROPPED, name)
        for name in self.source_names.values():
            ledger.change(f"Renamed in the tree ({counted(len(self.source_names), 'key')})", name)


@dataclass
class _Row:
    """A row that is edited, or lies on the way to one."""

    edit: RowEdit | None = None
    below: dict[str, _Row] = field(default_factory=dict)

    @property
    def is_dropped(self) -> bool:
        return self.edit is not None and self.edit.label is None

    def edits(self) -> Iterator[RowEdit]:
        if self.edit:
            yield self.edit
        for row in self.below.values():
            yield from row.edits()


def _rows_of(entry: Entry, kind: str, top: _Row) -> Iterator[tuple[str, _Row | None]]:
    """The labels that the tree makes of a key, each with its row if edits lie there. The last is the entry's own."""
    row, start, text = top, 0, entry.text
    while isinstance(entry.value, Tensor) and kind == "str" and f"str:{text[start:]}" not in row.below:
        end = text.find(".", start + 1, len(text) - 1)
        if end < 0 or (group := row.below.get(f"group:{text[start:end]}")) is None:
            break
        yield text[start:end], group
        row, start = group, end + 1
    yield text[start:], row.below.get(f"{kind}:{text[start:]}")


class _Walk:
    def __init__(self, job: Job) -> None:
        self.editor = KeyEditor(job)
        self.reached: set[RowEdit] = set()
        self.dropped: list[str] = []
        self.reaches_a_model = False

    def run(self, root: object, top: _Row) -> object:
        return self._inside(self.editor.top(root), top).value

    def _inside(self, parent: Entry, row: _Row) -> Entry:
        if is_model(parent.value):
            return parent._replace(value=self._model(parent, parent.value, row))
        if not is_container(parent.value):
            return parent
        seen = collections.Counter[str]()
        outcomes = []
        for entry in self.editor.entries(parent):
            kind = "str" if isinstance(entry.key, str) else type(entry.key).__name__
            seen[step := f"{kind}:{entry.text}"] += 1
            rows = list(_rows_of(entry, kind if seen[step] == 1 else f"{kind} {seen[step]}", row))
            outcomes.append((entry, self._edited(parent, entry, rows)))
        return self.editor.rebuilt(parent, outcomes)

    def _edited(self, parent: Entry, entry: Entry, rows: list[tuple[str, _Row | None]]) -> Entry | None:
        labels = []
        for label, row in rows:
            if row and row.edit:
                if row.is_dropped:
                    if row.edit not in self.reached:  # A group is met once for each of its keys.
                        self.reached.update(row.edits())
                    self.dropped.append(entry.source)
                    return None
                self.reached.add(row.edit)
            labels.append(row.edit.label if row and row.edit else label)
        # A group with no name gives its keys to the level above.
        text = ".".join([*filter(None, labels[:-1]), labels[-1] or ""])
        if text != entry.text and not isinstance(parent.value, dict):
            raise CkptscopeError(f"{entry.name} is a position in a list, which has no name to change.")
        own_row = rows[-1][1]
        return (self._inside(entry, own_row) if own_row and own_row.below else entry).renamed(text)

    def _model(self, parent: Entry, model: Instance, row: _Row) -> Instance:
        """A likeness of `model`, good only for taking its state dict."""
        self.reaches_a_model = True
        likeness = Instance(model.callee, model.args, [], model.kwargs)
        if not is_module(model):
            likeness.state = self._inside(parent._replace(value=model.state), row).value
            return likeness
        # One table, so that a parameter cannot take the name of a buffer or a layer.
        attributes = model.attributes
        unsaved = [name for _, name in entries(attributes.get(_UNSAVED_BUFFERS)) or ()]
        hidden = {key: value for key, value in attributes["_buffers"].items() if key in unsaved}
        registered = (pair for name in REGISTRIES for pair in attributes[name].items())
        saved = {key: value for key, value in registered if key not in hidden and value is not None}
        table = self._inside(parent._replace(value=saved), row).value
        likeness.state = {**attributes, "_parameters": table, "_buffers": hidden, "_modules": {}}
        return likeness


def _of_stored_keys(checkpoint: Checkpoint, edits: Iterable[RowEdit]) -> Iterator[RowEdit]:
    """The row of a quantized weight is no key, so edits in it and of it go to the keys that store it."""
    for edit in edits:
        path = tuple(step for step in edit.path if not step.startswith(f"{WEIGHT}:"))
        if not edit.path or path[-1:] == edit.path[-1:]:
            yield RowEdit(path, edit.label)
            continue
        labels = [step.partition(":")[2] for step in edit.path]
        name = ".".join(labels)
        if edit.label is not None:
            raise CkptscopeError(
                f"{name} is quantized, and its library finds its tensors by their names; rename its layer instead."
            )
        weight = next((each for each in checkpoint.quantized if each.name == name), None)
        if weight is None:
            yield edit
        else:
            start = len(weight.key) - len(labels[-1])
            yield from (RowEdit((*path, f"str:{key[start:]}"), None) for key in weight.stored)


def apply_row_edits(checkpoint: Checkpoint, edits: Iterable[RowEdit], job: Job) -> EditedRows:
    """Raises if an edit makes two keys one, or is of a row that is no key."""
    top = _Row()
    # Drops come last, so that leaving out a whole weight overrides a new name for one of its tensors.
    for edit in sorted(_of_stored_keys(checkpoint, edits), key=lambda edit: edit.label is None):
        kind, _, file = edit.path[0].partition(":") if edit.path else ("", "", "")
        if kind == "companion":
            raise CkptscopeError(
                f"{file} is no part of the weights, which are all that an export saves; open it alone."
            )
        row = top
        for step in edit.path:
            row = row.below.setdefault(step, _Row())
        row.edit = edit
    if not top.below:
        return EditedRows(checkpoint, {})
    walk = _Walk(job)
    root = walk.run(checkpoint.root, top)
    for edit in top.edits():
        if edit not in walk.reached:
            name = ".".join(step.partition(":")[2] for step in edit.path)
            raise CkptscopeError(
                f"{name} cannot be edited by itself, being no key of a dictionary or a model's state dict. "
                "Edit the row that holds it, or save a portable copy and edit that."
            )
    return EditedRows(
        checkpoint.with_root(root), walk.editor.source_names(root), tuple(walk.dropped), walk.reaches_a_model
    )
