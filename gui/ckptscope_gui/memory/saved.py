"""Saving a comparison as JSON, CSV or a picture, and reading a saved one."""

from __future__ import annotations

import os
from collections.abc import Callable

from PySide6.QtCore import QBuffer, QIODevice
from PySide6.QtWidgets import QFileDialog, QWidget

from ckptscope.api.saved import open_comparison
from ckptscope.base.jobs import Job
from ckptscope.loading import reports
from ckptscope.loading.results import Comparison
from ckptscope.saving.atomic import atomic_file
from ckptscope_gui.jobs import Jobs
from ckptscope_gui.memory.scene import Scene
from ckptscope_gui.memory.tab import MemoryTab
from ckptscope_gui.theme import Theme

_JSON = "Saved comparison (*.json)"
_FORMATS = {_JSON: ".json", "Table (*.csv)": ".csv", "Picture (*.png)": ".png"}


def choose_comparison(parent: QWidget) -> str:
    """The path that the user picks, or an empty one."""
    return QFileDialog.getOpenFileName(parent, "Open a Saved Comparison", "", _JSON)[0]


def read_comparison(path: str, jobs: Jobs, show: Callable[[Comparison], object]) -> None:
    jobs.start("saved comparison", lambda _: open_comparison(path), show, label="Opening the comparison")


def save_comparison(tab: MemoryTab, jobs: Jobs, on_saved: Callable[[str], object]) -> None:
    """Asks for a name, and saves what the tab shows in the format that the name says."""
    if not (comparison := tab.comparison):
        return
    # Now, since the tab may be gone when the dialog returns.
    scene, theme = tab.view.panel.scene, tab.theme
    assert scene
    suggestion = f"{os.path.splitext(comparison.file)[0] or 'script'}-comparison.json"
    path, chosen = QFileDialog.getSaveFileName(tab.window(), "Save the Comparison", suggestion, ";;".join(_FORMATS))
    if not path:
        return
    # The dialog has confirmed replacing the name that it returned, and no other.
    confirmed = path.lower().endswith(tuple(_FORMATS.values()))
    if not confirmed:
        path += _FORMATS.get(chosen, ".json")
    data = _encoded(comparison, scene, theme, path.lower())

    def write(job: Job) -> None:
        with atomic_file(path, len(data), confirmed, job) as pending:
            pending.sink.write(data)
            pending.synced().close()

    jobs.start("report", write, lambda _: on_saved(path))


def _encoded(comparison: Comparison, scene: Scene, theme: Theme, name: str) -> bytes:
    if name.endswith(".png"):
        from ckptscope_gui.memory.figure import draw_figure

        buffer = QBuffer()
        buffer.open(QIODevice.OpenModeFlag.WriteOnly)
        draw_figure(scene, theme).save(buffer, "PNG")
        return bytes(buffer.data().data())
    text = reports.to_csv(comparison) if name.endswith(".csv") else reports.to_json(comparison)
    return text.encode(errors="replace")
