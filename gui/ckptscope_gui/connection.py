"""Where the window works: a service on this machine or a host, with its interpreter and devices."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from PySide6.QtCore import QObject, Signal

from ckptscope.base.errors import CkptscopeError, Disconnected
from ckptscope.base.jobs import Job
from ckptscope.loading.results import Machine
from ckptscope.service import requests
from ckptscope.service.client import ProcessService
from ckptscope.service.launch import launch_local
from ckptscope.service.requests import Opened, Service
from ckptscope.storage import sources
from ckptscope_gui.caller import Caller
from ckptscope_gui.habits import Habits
from ckptscope_gui.jobs import Jobs, OnError, Runner
from ckptscope_gui.settings import Settings


class Connection(Caller):
    """Its jobs are those that belong to no open file: opening one, finding devices, and a save.

    `host` is empty on this machine. `machine` is None until the devices have been found.
    """

    host_changed = Signal()
    machine_changed = Signal()
    python_changed = Signal()
    closing = Signal()
    _lost = Signal(object, str)

    def __init__(self, service: Service, settings: Settings, python: str | None, parent: QObject) -> None:
        super().__init__(service, Runner(parent), parent)
        self.settings, self.habits = settings, Habits()
        self.host = ""
        self.machine: Machine | None = None
        self._python = python
        self._local = self._watched(service)
        # Apart from `jobs`, so that a change of host does not stop a file from being released.
        self._chores = Jobs(self.runner, self.failed.emit)
        self._lost.connect(self._on_lost)

    @property
    def python(self) -> str | None:
        """The interpreter for workers, or None for the service's own, which a server always uses."""
        if self.host:
            return None
        return self._python or self.settings.text("python") or None

    def _watched(self, service: Service) -> Service:
        if isinstance(service, ProcessService):
            service.on_lost = functools.partial(self._lost.emit, service)
        return service

    def open_file(
        self,
        owner: Caller,
        location: str,
        on_opened: Callable[[Opened], object],
        *,
        slot: str = "open",
        on_error: OnError | None = None,
        is_recent: bool = True,
        unless_run: bool = False,
    ) -> None:
        """Opens a file as one of `owner`'s jobs. `on_opened` must see that it is released.

        `is_recent` puts it among the recent files.
        """

        def opened(file: Opened) -> None:
            if is_recent and not self.host:
                self.settings.remember(file.reopen)
            on_opened(file)

        label = f"Opening {sources.base_name(location)}"
        release = functools.partial(self.release, owner.service)
        request = requests.Open(location, unless_run)
        owner.ask(slot, request, opened, label=label, on_error=on_error, on_dropped=release)

    def release(self, service: Service, file: Opened) -> None:
        """Closes a file in the service that opened it, unless that service has ended."""

        def close(job: Job) -> None:
            with contextlib.suppress(CkptscopeError):
                service.call(requests.Close(file.handle), job)

        if service in (self.service, self._local):
            self._chores.start(f"close {id(service)} {file.handle}", close)

    def find_devices(self) -> None:
        self.ask("devices", requests.ListDevices(self.python, fresh=False), self._set_machine)

    def _set_machine(self, machine: Machine | None) -> None:
        self.machine = machine
        self.machine_changed.emit()

    def set_python(self, python: str) -> None:
        if python == (self.python or ""):
            return
        self._python = None
        self.settings.set("python", python)
        self.ask("devices", requests.ListDevices(self.python, fresh=True), self._python_answered)
        self.python_changed.emit()

    def _python_answered(self, machine: Machine) -> None:
        self._set_machine(machine)
        if machine.problem:
            self.jobs.report(CkptscopeError(machine.problem))

    def connect_to(self, remote: ProcessService, on_ready: Callable[[], object]) -> None:
        """Moves to `remote` once it answers, which closes every document."""

        def greet(job: Job) -> None:
            try:
                remote.call(requests.ListFolder("~"), job)
                job.check()
            except CkptscopeError:
                remote.close()
                raise

        def ready(_: None) -> None:
            self._switch(self._watched(remote), remote.host)
            on_ready()

        self.jobs.start("connect", greet, ready, label=f"Connecting to {remote.host}")

    def disconnect_host(self) -> None:
        self._switch(self._local, "")

    def _switch(self, service: Service, host: str) -> None:
        old, was_saving = self.service, self.jobs.is_running("save")
        self.jobs.abandon_all()
        self.service, self.host = service, host
        self._set_machine(None)
        self.host_changed.emit()
        if old is not self._local:
            self._chores.start(f"hang up {id(old)}", lambda _: old.close())
        if was_saving:
            self.jobs.report(CkptscopeError("Changing the host stopped a save, so nothing was changed; save again."))
        self.find_devices()

    def _on_lost(self, service: Service, message: str) -> None:
        if service is self._local:
            self._local = self._watched(ProcessService(launch_local()))
        if service is self.service:
            self._switch(self._local, "")
            self.jobs.report(Disconnected(message))

    def close(self) -> None:
        """Ends every job and process, as the window closes."""
        self.closing.emit()
        self.jobs.close()
        self._chores.close()
        for service in {self.service, self._local}:
            service.close()
        self.runner.wait()
