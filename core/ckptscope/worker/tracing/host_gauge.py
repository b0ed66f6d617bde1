"""Reads the worker's own host memory and reading, between two lines."""

from __future__ import annotations

import mmap

from ckptscope.base import system
from ckptscope.worker.channel import Channel
from ckptscope.worker.trace_messages import AskHost, HostFigures


class HostGauge:
    """Linux tells a process in microseconds. Elsewhere the parent is asked, since it has psutil."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._has_proc = system.LINUX
        self._own_reading = 0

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
