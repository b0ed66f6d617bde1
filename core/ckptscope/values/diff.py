"""What differs between two checkpoints."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace

from ckptscope.base.jobs import Job
from ckptscope.base.text import counted, listed
from ckptscope.model.checkpoint import Checkpoint, Problem
from ckptscope.model.contents.weights import find_parts, select, weights_name, wrapper_prefix
from ckptscope.model.tensors import Tensor
from ckptscope.values.diff_entries import MISSING_DATA, NOT_COMPARED, Entry
from ckptscope.values.diff_renames import suggest_renames
from ckptscope.values.gaps import Gaps
from ckptscope.values.pairing import ROOT, Pair, Pairing
from ckptscope.values.results import Change, Diff
from ckptscope.values.sides import Side
from ckptscope.values.sparse import is_sparse
from ckptscope.values.tensor_diff import compare_tensors

_Known = dict[Hashable, tuple[Change, Gaps]]


def _problems(checkpoint: Checkpoint) -> list[Problem]:
    return [problem for each in checkpoint.family() for problem in each.problems if problem.code != "repacked"]


def _is_incomplete(checkpoint: Checkpoint) -> bool:
    return any(problem.severity == "error" for problem in _problems(checkpoint))


def _weights(side: Side) -> tuple[object, set[str]]:
    """The part of a file that holds the model's weights, and their names."""
    selection = select(side.checkpoint, weights_name(side.checkpoint))
    tensors = dict(selection.tensors())
    value = selection.value
    is_state_dict = isinstance(value, dict) and all(isinstance(item, Tensor) for item in value.values())
    weights = value if is_state_dict and not selection.prefix else tensors
    if prefix := wrapper_prefix(list(tensors)):
        side.ignore_prefix(weights, prefix)
    return weights, {name.removeprefix(prefix) for name in tensors}


def _pair_weights(first: Side, second: Side, job: Job) -> Pairing | None:
    """For a training checkpoint against the bare weights, say."""
    names = [weights_name(side.checkpoint) for side in (first, second)]
    models = [sum(part.role == "model" for part in find_parts(side.checkpoint)) for side in (first, second)]
    # Where each file has several models, comparing one pair would say too little.
    if names[0] == names[1] or min(models) > 1:
        return None
    (a, keys_of_a), (b, keys_of_b) = _weights(first), _weights(second)
    if keys_of_a.isdisjoint(keys_of_b):
        return None
    pairing = Pairing(first, second, job)
    for name, side in zip(names, (first, second), strict=True):
        if name:
            pairing.notes.append(f"Only the weights under {name!r} in {side.checkpoint.name} were compared.")
    pairing.walk(a, b, by_name=True)
    return pairing


def _pair(first: Side, second: Side, job: Job) -> tuple[Pairing, bool]:
    """The pairing, and whether it covers only the weights."""
    pairing = Pairing(first, second, job)
    is_flat = any(side.checkpoint.container.is_flat for side in (first, second))
    pairing.walk(first.checkpoint.root, second.checkpoint.root, by_name=is_flat)
    paired = (result.a.source for result in pairing.results if isinstance(result, Pair))
    shares_weights = any(isinstance(tensor, Tensor) and tensor.numel > 1 for tensor in paired)
    if pairing.added and pairing.removed and not shares_weights and (weights := _pair_weights(first, second, job)):
        return weights, True
    pairing.walk_beside_roots()
    return pairing, False


def _data_identity(tensor: Tensor) -> Hashable:
    is_plain = tensor.kind == "dense" and not tensor.flags and not tensor.stated_device
    return tensor.identity if is_plain else tensor


def _norms(a: Tensor, b: Tensor, gaps: Gaps) -> tuple[float, float] | None:
    """Only floats count towards a group's change: one step counter would outweigh all of its weights."""
    are_floats = all("float" in each.dtype or "complex" in each.dtype for each in (a, b))
    return (gaps.distance, gaps.length) if are_floats and not is_sparse(a) and not is_sparse(b) else None


def _tensor_entry(pair: Pair, known: _Known, job: Job, *, weigh_equal: bool) -> Entry:
    """`known` keeps tied tensors from being read once for each name."""
    a, b = pair.a.tensor, pair.b.tensor
    assert a is not None
    assert b is not None
    identity = _data_identity(a), _data_identity(b)
    if identity not in known:
        known[identity] = compare_tensors(a, b, job, weigh_equal=weigh_equal)
    change, gaps = known[identity]
    what, remarks = list(change.what), [change.note] if change.note else []
    are_tensors = isinstance(pair.a.source, Tensor) and isinstance(pair.b.source, Tensor)
    if not (pair.by_name and are_tensors):
        if pair.a.kind != pair.b.kind:
            what.append("type")
            remarks.append(f"{pair.a.kind} -> {pair.b.kind}")
        if a.requires_grad != b.requires_grad:
            what.append("requires_grad")
            remarks.append(f"requires_grad {a.requires_grad} -> {b.requires_grad}")
    name, note, norms = pair.name or ROOT, "; ".join(remarks), _norms(a, b, gaps)
    if not what:
        return Entry(name, "same", "same", a=a, b=b, norms=norms)
    change = replace(change, name=name, what=tuple(what), before=pair.a.text, after=pair.b.text, note=note)
    return Entry.of(change)._replace(a=a, b=b, norms=norms)


def _paired(pairing: Pairing, job: Job, *, weigh_equal: bool) -> Iterator[Entry]:
    """The changes, and the tensors that are the same, in the first file's order."""
    tensors = (result.a.tensor for result in pairing.results if isinstance(result, Pair))
    job.begin("Diffing values", sum(min(t.numel, t.geometry.span) for t in tensors if t))
    known: _Known = {}
    for result in pairing.results:
        if not isinstance(result, Pair):
            yield Entry.of(result)
        elif (entry := _tensor_entry(result, known, job, weigh_equal=weigh_equal)).change or not result.quiet:
            yield entry


def _unpaired(pairing: Pairing, first: Side, second: Side) -> Iterator[Entry]:
    """The keys that only one file has. They may lie in a part that the other is missing."""
    unsure = "may lie in the part that {} is missing"
    is_unsure = _is_incomplete(second.checkpoint)
    for name, node in zip(pairing.removed, pairing.only_in[first], strict=True):
        if is_unsure:
            yield Entry(name, "unknown", unsure.format("B"), a=node.tensor)
        else:
            yield Entry(name, "removed", f"removed: {node.text}", a=node.tensor)
    is_unsure = _is_incomplete(first.checkpoint)
    for name, node in zip(pairing.added, pairing.only_in[second], strict=True):
        if is_unsure:
            yield Entry(name, "unknown", unsure.format("A"), b=node.tensor)
        else:
            yield Entry(name, "added", f"added: {node.text}", b=node.tensor)


def _repeat_notes(pairing: Pairing, changed: list[Change]) -> list[str]:
    """Says where else a difference applies that is listed under a shared container's first name."""
    if not pairing.repeats:
        return []
    touched: set[str] = set()
    for name in (*pairing.added, *pairing.removed, *(change.name for change in changed)):
        while name and name not in touched:
            touched.add(name)
            name = name.rpartition(".")[0]
    repeats = [f"{later} (as {first})" for later, first in pairing.repeats.items() if first in touched]
    return [f"These are the same objects as others, and differ likewise: {listed(repeats, 6)}."] if repeats else []


def _summary(found: Diff, *, is_complete: bool, only_weights: bool) -> str:
    unread = sum(1 for change in found.changed if set(change.what) <= {MISSING_DATA, NOT_COMPARED})
    if found.added or found.removed or len(found.changed) > unread:
        text = (
            f"{len(found.added):,} added, {len(found.removed):,} removed, "
            f"{len(found.changed) - unread:,} changed, {found.unchanged:,} the same."
        )
    elif unread or not is_complete:
        text = f"{counted(found.unchanged, 'key')} the same."
    else:
        text = f"No difference in {counted(found.unchanged, 'key')}."
    if unread or found.unknown:
        text += f" {counted(unread + len(found.unknown), 'key')} could not be compared."
    if only_weights:
        text += " Only the weights were compared."
    return text if is_complete else f"{text} A file is incomplete, so more may differ."


def _suggestion(pairing: Pairing, first: Side, second: Side) -> tuple[list[str], list[str]]:
    """Renames that would pair more tensors, and a note that says so."""
    only_a, only_b = ({node.tensor for node in pairing.only_in[side] if node.tensor} for side in (first, second))
    renames, gained = suggest_renames(first.checkpoint, second.checkpoint, only_a) if only_a and only_b else ([], 0)
    if not renames:
        return [], []
    return renames, [f"By names and shapes, {counted(gained, 'tensor')} may only have been renamed."]


def diff(first: Checkpoint, second: Checkpoint, job: Job) -> Diff:
    """The keys that `second` adds to, removes from and changes in `first`, by dotted name."""
    return diff_in_detail(first, second, job, weigh_equal=False)[0]


def diff_in_detail(
    first: Checkpoint, second: Checkpoint, job: Job, *, weigh_equal: bool = True
) -> tuple[Diff, Iterator[Entry]]:
    """The diff, and an entry for each of its keys and for each tensor that is the same.

    `weigh_equal` gives those their norms too, which a group's relative change needs.
    """
    sides = Side(first, job), Side(second, job)
    pairing, only_weights = _pair(*sides, job)
    paired = list(_paired(pairing, job, weigh_equal=weigh_equal))
    changed = [entry.change for entry in paired if entry.change]
    added, removed, unknown = pairing.added, pairing.removed, list[str]()
    notes = [f"{each.name}: {problem.message}" for each in (first, second) for problem in _problems(each)]
    notes += [*sides[0].notes, *sides[1].notes, *pairing.notes, *_repeat_notes(pairing, changed)]
    renames, hints = _suggestion(pairing, *sides)
    notes += hints
    if _is_incomplete(first):
        added, unknown = [], added
    if _is_incomplete(second):
        removed, unknown = [], unknown + removed
    first.check_unchanged()
    second.check_unchanged()
    found = Diff(
        summary="",
        added=tuple(added),
        removed=tuple(removed),
        changed=tuple(changed),
        unchanged=pairing.same + len(paired) - len(changed),
        notes=tuple(dict.fromkeys(notes)),
        unknown=tuple(unknown),
        suggested_renames=tuple(renames),
    )
    is_complete = not (_is_incomplete(first) or _is_incomplete(second))
    found = replace(
        found,
        summary=_summary(found, is_complete=is_complete, only_weights=only_weights),
        differs=bool(added or removed or changed or unknown or only_weights) or not is_complete,
    )
    return found, itertools.chain(paired, _unpaired(pairing, *sides))
