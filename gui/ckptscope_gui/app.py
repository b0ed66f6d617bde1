"""Starts the application."""

from __future__ import annotations

import gc
import os
import signal
import sys
from collections.abc import Sequence

from ckptscope.base import system
from ckptscope.base.errors import CkptscopeError
from ckptscope.service.launch import launch_local


def main(locations: Sequence[str], python: str | None) -> int:
    if system.LINUX and not any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")):
        raise CkptscopeError(
            "There is no display for the window; use the commands in `ckptscope --help`, or connect to this "
            "machine from a window elsewhere (File > Connect to Host)."
        )
    # First, so that the service starts while Qt is being imported.
    launched = launch_local()
    gc.disable()  # The window collects by itself, on the GUI thread.

    # Before Qt, whose import hook slows every later import.
    from ckptscope.service.client import ProcessService
    from ckptscope.service.requests import Open

    service = ProcessService(launched)
    # The first file is read meanwhile too, unless it may be a saved comparison or a script.
    if locations and not locations[0].lower().endswith((".json", ".py")):
        service.send_ahead(Open(locations[0], unless_run=True))

    from ckptscope_gui.application import Application
    from ckptscope_gui.window import MainWindow

    app = Application()
    window = MainWindow(service, python=python)
    app.file_sent.connect(lambda location: window.drops.open_from_here([location]))
    sys.excepthook = window.show_unexpected
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: app.exit(1))
    window.desk.open_locations(locations)
    window.show()
    status = app.exec()
    window.close()
    return status
