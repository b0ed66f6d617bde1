"""Reads parts of a file into host memory, past the page cache where that was asked for and can be done."""

from __future__ import annotations

import ctypes
import os
from typing import NamedTuple

import torch

from ckptscope.base import system
from ckptscope.base.errors import CkptscopeError
from ckptscope.storage.sources import ByteSource
from ckptscope.storage.sources.descriptors import burst_of_reads

# From this size, a tensor is worth pages of its own and a direct read.
OWN_PAGES_FROM = 1 << 20


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which the caller keeps alive."""
    if not tensor.is_cpu:
        raise CkptscopeError(f"A tensor on {tensor.device} has no bytes in host memory; move it to the CPU first.")
    if not tensor.is_contiguous():
        raise CkptscopeError("This tensor's bytes are not in one piece; make it contiguous first.")
    size = tensor.numel() * tensor.element_size()
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B") if size else memoryview(b"")


def whole_blocks(size: int) -> int:
    """`size`, rounded up to what a direct read can fetch."""
    return size + -size % system.DIRECT_BLOCK


class Read(NamedTuple):
    """`direct` is the offset in the file from which `buffer` can be read as whole blocks.

    The first block may begin before `source` does, and `offset` is then negative.
    """

    source: ByteSource
    offset: int
    buffer: memoryview
    direct: int | None = None


def _read_direct(source: ByteSource, position: int, blocks: memoryview) -> int:
    """Reads past the page cache, and returns how many bytes came: none where the system will not."""
    with source.held():
        local = source.descriptor()
        fd = system.open_direct(local[0]) if local else None
    if fd is None:
        return 0
    try:
        return system.read_into(fd, position, blocks)
    except OSError:
        return 0
    finally:
        os.close(fd)


@burst_of_reads()
def read_all(reads: list[Read], *, into_new_pages: bool) -> None:
    for source, offset, buffer, direct in reads:
        if direct is not None:
            start, end = max(0, -offset), min(len(buffer), source.size - offset)
            if _read_direct(source, direct, buffer) >= end:
                continue
            offset, buffer = offset + start, buffer[start:end]
        if into_new_pages and len(buffer) >= OWN_PAGES_FROM:
            system.prefault(buffer)
        if len(buffer):
            source.read_into(offset, buffer)
