"""Asks an interpreter for its devices once, since that starts torch."""

from __future__ import annotations

import threading

from ckptscope.base.jobs import Job
from ckptscope.loading.results import Machine


class Machines:
    """What is known of this machine, by the interpreter that was asked. Safe from several threads."""

    def __init__(self) -> None:
        self._known: dict[str | None, Machine] = {}
        self._asking = threading.Lock()

    def get(self, python: str | None, job: Job, *, fresh: bool = False) -> Machine:
        from ckptscope.loading.forked import forget_imports
        from ckptscope.loading.machine import probe_machine

        with self._asking:
            if fresh:
                forget_imports()
            if fresh or python not in self._known:
                self._known[python] = probe_machine(python, job)
            return self._known[python]
