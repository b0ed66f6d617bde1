"""Which tensors of a file hold NaN or Inf. What any reader learns is kept, so a scan can stop and go on."""

from __future__ import annotations

from collections.abc import Iterable

from ckptscope.base.errors import Cancelled, CkptscopeError
from ckptscope.base.jobs import Job
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.tree import Node, Tree
from ckptscope.model.tensors import Tensor
from ckptscope.values.results import Scan

_CHEAP_BYTES = 256 << 20
_MOST_KEYS = 50


def is_remote(checkpoint: Checkpoint) -> bool:
    return any(source.remote for each in checkpoint.family() for source in each.sources)


def is_cheap(checkpoint: Checkpoint) -> bool:
    """Whether it may be read through unasked. A compressed file counts as what it unpacks to."""
    size = sum(max(each.size, each.tensor_bytes) for each in checkpoint.with_companions())
    return not is_remote(checkpoint) and size < _CHEAP_BYTES


def may_hold_nan(tensor: Tensor) -> bool:
    """A wrapper's numbers are those of the tensors inside it, which have rows of their own."""
    is_floating = "float" in tensor.dtype or "complex" in tensor.dtype
    return is_floating and tensor.kind != "wrapper" and tensor.numel > 0 and bool(tensor.pieces)


def read_through(checkpoint: Checkpoint, job: Job) -> None:
    """Counts in each tensor that has not been counted. One that cannot be read stays unknown."""
    from ckptscope.values.statistics import count_non_finite

    known = checkpoint.non_finite
    tensors = (t for each in checkpoint.with_companions(job) for _, t in each.tensors if t not in each.opaque)
    unread = {t.identity: t for t in tensors if may_hold_nan(t) and t.identity not in known}
    job.begin("Looking for NaN and Inf", sum(tensor.nbytes for tensor in unread.values()))
    checkpoint.check_unchanged()
    for identity, tensor in unread.items():
        try:
            known[identity] = count_non_finite(tensor, job)
        except Cancelled:
            raise
        except CkptscopeError:
            checkpoint.check_unchanged()
    checkpoint.check_unchanged()


def _with_ancestors(leaves: Iterable[Node]) -> tuple[int, ...]:
    rows: set[int] = set()
    for leaf in leaves:
        node = leaf
        while node.parent and node.id not in rows:
            rows.add(node.id)
            node = node.parent
    return tuple(rows)


def known_so_far(checkpoint: Checkpoint, tree: Tree) -> Scan:
    with_nan, with_inf, read, unread = list[Node](), list[Node](), 0, 0
    for node in tree.nodes:
        if node.tensor is None or not may_hold_nan(node.tensor):
            continue
        if node.tensor in checkpoint.opaque:
            unread += bool(node.tensor.encoding)
            continue
        counts = checkpoint.non_finite.get(node.tensor.identity)
        if counts is None:
            unread += 1
            continue
        read += 1
        nans, infinities = counts
        if nans:
            with_nan.append(node)
        if infinities:
            with_inf.append(node)
    return Scan(
        read=read,
        unread=unread,
        with_nan=len(with_nan),
        with_inf=len(with_inf),
        nan_rows=_with_ancestors(with_nan),
        inf_rows=_with_ancestors(with_inf),
        keys=tuple(dict.fromkeys(node.key for node in (with_nan + with_inf)[:_MOST_KEYS])),
    )
