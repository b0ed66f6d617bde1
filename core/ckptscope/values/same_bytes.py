"""The short cut for tensors that are stored alike: equal bytes need no arithmetic."""

from __future__ import annotations

from ckptscope.base.jobs import Job
from ckptscope.base.threads import map_in_order
from ckptscope.model.tensors import Tensor
from ckptscope.storage.sources import ByteSource, Window

# A thread is handed a stretch, and compares it in pieces that stay in the processor's cache.
_STRETCH, _PIECE = 4 << 20, 256 << 10


def _local_bytes(tensor: Tensor) -> ByteSource | None:
    """None unless they are in a file on this machine, where reading them twice costs little."""
    if tensor.kind != "dense" or not tensor.storage or tensor.geometry.span != tensor.numel:
        return None
    source = Window(tensor.storage.open(), tensor.byte_range[0], tensor.nbytes)
    return source if source.descriptor() else None


def have_same_bytes(a: Tensor, b: Tensor, job: Job) -> bool:
    """True only if the two are equal. It stops at the first difference, and declines what is not plainly stored."""
    if (a.dtype, a.geometry, a.flags) != (b.dtype, b.geometry, b.flags) or not a.storage or not b.storage:
        return False
    if a.storage.big_endian != b.storage.big_endian:
        return False
    first, second = _local_bytes(a), _local_bytes(b)
    if first is None or second is None:
        return False

    def is_same_from(start: int) -> bool:
        end = min(start + _STRETCH, first.size)
        ours, theirs = bytearray(min(_PIECE, end - start)), bytearray(min(_PIECE, end - start))
        for at in range(start, end, _PIECE):
            # A short last piece leaves the ends of the buffers as they were, which is equal.
            first.read_into(at, memoryview(ours)[: end - at])
            second.read_into(at, memoryview(theirs)[: end - at])
            if ours != theirs:
                return False
        return True

    for is_same in map_in_order(is_same_from, range(0, first.size, _STRETCH)):
        job.check()
        if not is_same:
            return False
    job.advance(a.numel)
    return True
