"""What differs between two checkpoints."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from ckptscope.checkpoint import Checkpoint
from ckptscope.contents.entries import describe
from ckptscope.contents.index import dotted
from ckptscope.contents.weights import find_parts, select, weights_name, wrapper_prefix
from ckptscope.jobs import Job
from ckptscope.pickles import numpy_values
from ckptscope.pickles.records import Instance
from ckptscope.tensors import Tensor
from ckptscope.text import counted, format_shape
from ckptscope.values.reading import BLOCK_ELEMENTS, Reader, as_numbers, boxes, viewable
from ckptscope.values.results import Change, Diff

_COMPILED = "._orig_mod."


def _by_name(checkpoint: Checkpoint, notes: list[str]) -> dict[str, Any]:
    """Every leaf, under its name without wrapper prefixes."""
    found, seen = dict[str, Any](), Counter[str]()
    for name, value in (*checkpoint.tensors, *checkpoint.index.plain_values()):
        seen[name] += 1  # The keys `1` and `"1"`, say, have one dotted name.
        found[name if seen[name] == 1 else f"{name} ({seen[name]})"] = value
    notes += [f"{checkpoint.name}: {p.message}" for p in checkpoint.problems if p.code != "repacked"]
    for part in find_parts(checkpoint):
        start = dotted(part.name, "")
        if prefix := wrapper_prefix([name[len(start) :] for name, _ in checkpoint.tensors if name.startswith(start)]):
            notes.append(f"The prefix {prefix!r} in {checkpoint.name} was ignored.")
            found = {
                start + name[len(start + prefix) :] if name.startswith(start + prefix) else name: value
                for name, value in found.items()
            }
    if any(_COMPILED in name for name in found):
        bare = {name.replace(_COMPILED, "."): value for name, value in found.items()}
        if len(bare) == len(found):
            notes.append(f"torch.compile's {_COMPILED[1:]!r} in {checkpoint.name} was ignored.")
            return bare
    return found


def _weights_by_name(checkpoint: Checkpoint, notes: list[str]) -> dict[str, Any]:
    name = weights_name(checkpoint)
    tensors = select(checkpoint, name).tensors()
    prefix = wrapper_prefix([key for key, _ in tensors])
    if name:
        notes.append(f"Only the weights under {name!r} in {checkpoint.name} were compared.")
    return {key.removeprefix(prefix): tensor for key, tensor in tensors}


@np.errstate(all="ignore")
def _value_difference(first: Tensor, second: Tensor, job: Job) -> tuple[float, float] | None:
    """None for equal values. NaNs in the same places are equal."""
    readers, differs = (Reader(first), Reader(second)), False
    largest = distance = length = 0.0
    for box in boxes(first.shape, BLOCK_ELEMENTS // 2):
        a, b = (as_numbers(reader.read(box), reader.tensor).reshape(-1) for reader in readers)
        job.advance(a.size)
        if a.size != b.size:
            return np.inf, np.inf
        wide = np.complex128 if np.iscomplexobj(a) or np.iscomplexobj(b) else np.float64
        unequal = (a != b) & ~((a != a) & (b != b))
        if unequal.any():
            gaps = np.abs(a[unequal].astype(wide) - b[unequal].astype(wide))
            if a.dtype == b.dtype and a.dtype.kind in "iu":  # float64 cannot tell large neighbours apart.
                gaps = (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64))[unequal].astype(float)
            gaps[np.isnan(gaps)] = np.inf
            differs, largest, distance = (
                True,
                max(largest, float(gaps.max())),
                distance + float(np.square(gaps).sum()),
            )
        length += float(np.square(np.abs(a[np.isfinite(a)].astype(wide))).sum())
    return (largest, (distance / length) ** 0.5 if length else np.inf) if differs else None


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return " ".join(filter(None, (value.device, value.dtype, format_shape(value.shape))))
    return describe(value)


def _comparable(value: Any) -> Any:
    if array := numpy_values.parse(value):
        return array.code, array.shape, array.data
    if isinstance(value, Instance):
        return value.path, [describe(arg) if not isinstance(arg, (str, bytes)) else arg for arg in value.args]
    return value if isinstance(value, (str, bytes, bytearray, int)) else describe(value)


def _compare_tensors(name: str, a: Tensor, b: Tensor, job: Job) -> Change | None:
    what = [aspect for aspect in ("dtype", "shape") if getattr(a, aspect) != getattr(b, aspect)]
    if a.device and b.device and a.device != b.device:
        what.insert(0, "device")
    gaps: list[tuple[float, float]] = []
    has_data = [not t.missing and bool(t.pieces) for t in (a, b)]
    if a.shape == b.shape and all(has_data):
        pieces = [
            [viewable(t)[0], *(part for _, part in t.parts if t.storage or part is not viewable(t)[0])] for t in (a, b)
        ]
        if [t.shape for t in pieces[0]] != [t.shape for t in pieces[1]]:
            what.append("value")
        else:
            gaps = [gap for x, y in zip(*pieces, strict=True) if (gap := _value_difference(x, y, job))]
    elif a.missing or b.missing or (a.shape == b.shape and any(has_data) and a.numel):
        what.append("missing data")
    if gaps or (a.kind == b.kind == "quantized" and _scales(a) != _scales(b)):
        what.append("value")
    largest, relative = max(gaps) if gaps else (None, None)
    return Change(name, tuple(what), _describe(a), _describe(b), largest, relative) if what else None


def _scales(quantized: Tensor) -> list[Any]:
    return [item for item in quantized.recipe[1][4] if isinstance(item, (int, float))] if quantized.recipe else []


def diff(first: Checkpoint, second: Checkpoint, job: Job) -> Diff:
    notes: list[str] = []
    a, b = _by_name(first, notes), _by_name(second, notes)
    if not any(isinstance(a[name], Tensor) and a[name].numel > 1 for name in a.keys() & b.keys()):
        # A training checkpoint against the bare weights, say.
        weights = _weights_by_name(first, notes), _weights_by_name(second, notes)
        if (weights[0].keys() & weights[1].keys()) and weights_name(first) != weights_name(second):
            a, b = weights
        else:
            notes = [note for note in notes if not note.startswith("Only")]
    common = [name for name in a if name in b]
    job.begin("Comparing values", sum(a[name].numel for name in common if isinstance(a[name], Tensor)))
    changed: list[Change] = []
    for name in common:
        if isinstance(a[name], Tensor) and isinstance(b[name], Tensor):
            changed += filter(None, [_compare_tensors(name, a[name], b[name], job)])
        elif _comparable(a[name]) != _comparable(b[name]):
            changed.append(Change(name, ("value",), _describe(a[name]), _describe(b[name])))
    added, removed = tuple(n for n in b if n not in a), tuple(n for n in a if n not in b)
    same = len(common) - len(changed)
    summary = f"{len(added):,} added, {len(removed):,} removed, {len(changed):,} changed, {same:,} the same."
    if not (added or removed or changed):
        summary = f"No difference in {counted(same, 'key')}."
    first.check_unchanged()
    second.check_unchanged()
    return Diff(summary, added, removed, tuple(changed), same, tuple(dict.fromkeys(notes)))
