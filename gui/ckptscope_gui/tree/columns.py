"""Fits the tree's columns to its width."""

from __future__ import annotations

from PySide6.QtCore import QObject
from PySide6.QtWidgets import QHeaderView, QTreeView

from ckptscope.model.contents.summary import Summary
from ckptscope_gui.settings import Settings
from ckptscope_gui.tree.model import DETAIL, DEVICE, DTYPE, NAME, PARAMETERS, SHARD, SIZE

_WIDEST = {
    DEVICE: "cuda:00...",
    DTYPE: "bfloat16",
    DETAIL: "50257×768 · tied",
    PARAMETERS: "999,999",
    SIZE: "1000.0 MiB",
    SHARD: "  16 on dim 0 ",
}
_ROOM_FOR_NAMES = 150
_LEAST_NAME_WIDTH = 60
# A narrowing tree gives these up in turn.
_DISPENSABLE = (PARAMETERS, SHARD, DTYPE, DETAIL)


class Columns(QObject):
    """Name, Device and Size always show. Names take the spare room, but no less than the user gave them."""

    def __init__(self, view: QTreeView, settings: Settings) -> None:
        super().__init__(view)
        self._view, self._settings = view, settings
        width = settings.text("name_width")
        self._name_width = int(width) if width.isdecimal() and len(width) < 5 else 120
        self._is_fitting = False
        self._unwanted: set[int] = set()
        header = view.header()
        header.setStretchLastSection(False)
        for section, sample in _WIDEST.items():
            header.resizeSection(section, view.fontMetrics().horizontalAdvance(sample) + 10)
        header.restoreState(settings.state("columns"))
        header.setSectionResizeMode(QHeaderView.ResizeMode.Interactive)
        header.sectionResized.connect(self._on_resized)

    def choose(self, summary: Summary, named_devices: tuple[str, ...], *, has_plan: bool) -> None:
        """Leaves out those that this file would leave empty."""
        is_wanted = {
            SHARD: summary.is_folder,
            DEVICE: has_plan or bool(named_devices or summary.devices),
            PARAMETERS: bool(summary.parameters),
        }
        self._unwanted = {section for section, wanted in is_wanted.items() if not wanted}

    def fit(self, width: int) -> None:
        view, header = self._view, self._view.header()
        room = width - view.verticalScrollBar().sizeHint().width() - 2 * view.frameWidth()

        def spare() -> int:
            return room - (header.length() - header.sectionSize(NAME))

        self._is_fitting = True
        for section in _WIDEST:
            header.setSectionHidden(section, section in self._unwanted)
        for section in _DISPENSABLE:
            if spare() < _ROOM_FOR_NAMES:
                header.hideSection(section)
        is_narrow = header.isSectionHidden(DETAIL)
        view.setIndentation(11 if is_narrow else 14)
        header.resizeSection(NAME, max(_LEAST_NAME_WIDTH if is_narrow else self._name_width, spare()))
        self._is_fitting = False

    def _on_resized(self, section: int, _old: int, new: int) -> None:
        if section == NAME and not self._is_fitting:
            self._name_width = new

    def remember(self) -> None:
        self._settings.set("columns", self._view.header().saveState())
        self._settings.set("name_width", str(self._name_width))
