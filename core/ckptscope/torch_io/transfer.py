"""Moves a file's bytes into their final memory: in parallel on the host, through a pinned ring to a device."""

from __future__ import annotations

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import torch

from ckptscope.base import system
from ckptscope.base.threads import cores
from ckptscope.storage.sources import ByteSource
from ckptscope.torch_io.reads import OWN_PAGES_FROM as OWN_PAGES_FROM
from ckptscope.torch_io.reads import Read, read_all, whole_blocks
from ckptscope.torch_io.reads import host_bytes as host_bytes
from ckptscope.torch_io.ring import Ring

_PIECE = 8 << 20
# A disk is fastest with many reads in flight. Cached reads need a core each.
_COLD_THREADS, _MOST_WARM_THREADS = 32, 16
_SMALL_READS_A_BATCH = 64


class Transfer:
    """Collects what is to be filled; `run` then fills it all, or raises. Use it in a `with` block."""

    def __init__(self, cold: bool) -> None:
        self._cold = cold
        self._host: list[list[Read]] = []
        self._small: list[Read] = []
        self._pool = ThreadPoolExecutor(_COLD_THREADS if cold else min(cores(), _MOST_WARM_THREADS))
        self._ring = Ring(self._pool, cold=cold)

    def __enter__(self) -> Transfer:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        try:
            self._ring.close()
        finally:
            self._pool.shutdown(cancel_futures=True)

    def new(self, source: ByteSource, device: str, alignment: int = 16) -> torch.Tensor:
        """A tensor of bytes, with a storage of its own, that will hold `source`. Its elements need `alignment`."""
        local = source.descriptor()
        if device == "cpu" and source.size >= OWN_PAGES_FROM:
            # A direct read needs memory and file to agree in alignment; torch needs aligned elements.
            is_direct = self._cold and local is not None and local[1] % alignment == 0
            lead = local[1] % system.DIRECT_BLOCK if local and is_direct else 0
            with contextlib.suppress(OSError):
                # Huge pages speed up direct reads. With cached reads they lose where a hypervisor must back them first.
                pages = system.allocate_pages(whole_blocks(lead + source.size), huge=is_direct)
                self._add_host(source, pages[lead : lead + source.size], pages if is_direct else None)
                return torch.frombuffer(pages, dtype=torch.uint8, count=source.size, offset=lead)
        target = torch.empty(source.size, dtype=torch.uint8, device=device)
        self.fill(source, target)
        return target

    def fill(self, source: ByteSource, target: torch.Tensor) -> None:
        """`target` is contiguous, of the same size, and kept alive by the caller."""
        if target.is_cpu:
            self._add_host(source, host_bytes(target), None)
        elif source.size:
            self._ring.add(source, target.view(-1).view(torch.uint8))

    def _add_host(self, source: ByteSource, buffer: memoryview, blocks: memoryview | None) -> None:
        local = source.descriptor()
        if source.size < OWN_PAGES_FROM:
            self._small.append(Read(source, 0, buffer))
            return
        if not local:
            self._host.append([Read(source, 0, buffer)])
            return
        if blocks is None:
            self._host += [[Read(source, at, buffer[at : at + _PIECE])] for at in range(0, source.size, _PIECE)]
            return
        lead = local[1] % system.DIRECT_BLOCK
        for at in range(0, len(blocks), _PIECE):
            self._host.append([Read(source, at - lead, blocks[at : at + _PIECE], local[1] - lead + at)])

    def run(self) -> None:
        starts = range(0, len(self._small), _SMALL_READS_A_BATCH)
        batches = self._host + [self._small[at : at + _SMALL_READS_A_BATCH] for at in starts]
        try:
            self._ring.finish()
            for _ in self._pool.map(functools.partial(read_all, into_new_pages=True), batches):
                pass
        finally:
            self._stop()
