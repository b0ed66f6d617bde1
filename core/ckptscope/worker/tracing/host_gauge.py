"""Reads the worker's own host memory and reading, between two lines."""

from __future__ import annotations

import mmap
import re

from ckptscope.base import system
from ckptscope.worker.channel import Channel
from ckptscope.worker.trace_messages import AskHost, HostFigures

# In /proc/self/maps: a file that is mapped, and the files that any Python process maps.
_MAPPED_FILE = re.compile(rb" (/.*)")
_NOT_DATA = re.compile(
    rb"\.so(\.[\w.]+)?$|^/(dev/(?!shm/)|dev/shm/(sem\.|torch_)|memfd:|SYSV|usr/(lib|bin|share)/)|/python[\d.]*$|/slate$"
)


class HostGauge:
    """Linux tells a process in microseconds. Elsewhere the parent is asked, since it has psutil."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._has_proc = system.LINUX
        self._own_reading = 0
        self._has_mapped_data = not system.LINUX

    def _proc(self, name: str) -> list[bytes]:
        with open(f"/proc/self/{name}", "rb", buffering=0) as file:
            data = file.read(512)
        self._own_reading += len(data)
        return data.split()

    def _from_proc(self) -> HostFigures:
        before = self._own_reading
        read = int(self._proc("io")[1]) - before
        resident, shared = (int(pages) * mmap.PAGESIZE for pages in self._proc("statm")[1:3])
        return HostFigures(private=resident - shared, mapped=shared, read=read)

    def has_mapped_data(self) -> bool:
        """Whether mapped pages may be a checkpoint's. Until one is mapped, they are only libraries' code."""
        if not self._has_mapped_data:
            try:
                with open("/proc/self/maps", "rb") as file:
                    maps = file.read()
            except OSError:
                return True
            self._own_reading += len(maps)
            self._has_mapped_data = any(not _NOT_DATA.search(path) for path in set(_MAPPED_FILE.findall(maps)))
        return self._has_mapped_data

    def mapped(self) -> int | None:
        """None where it cannot be had quickly."""
        try:
            return int(self._proc("statm")[2]) * mmap.PAGESIZE if self._has_proc else None
        except (OSError, IndexError, ValueError):
            return None

    def read(self) -> HostFigures:
        if self._has_proc:
            try:
                return self._from_proc()
            except (OSError, IndexError, ValueError):
                self._has_proc = False
        self._channel.send(AskHost())
        answer = self._channel.receive()
        assert isinstance(answer, HostFigures)
        return answer
