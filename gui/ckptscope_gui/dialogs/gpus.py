"""Which GPUs to spread the model over, how much each may hold, and in which dtype."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from PySide6.QtWidgets import QCheckBox, QGridLayout, QLineEdit, QScrollArea, QWidget

from ckptscope.base.errors import UsageError
from ckptscope.base.text import format_bytes, natural_key, parse_size, printable
from ckptscope.loading.results import DeviceInfo
from ckptscope.model.devices import gpus_of, index_of, is_accelerator, is_several, kind_of, parse_targets
from ckptscope_gui.dialogs.base import FormDialog
from ckptscope_gui.dialogs.load_options import DtypeBox
from ckptscope_gui.document import Document
from ckptscope_gui.memory.gpu_offer import DEFAULT_GPU_SIZE
from ckptscope_gui.widgets import STRETCH, Text, button, column, holder, named, row

_LEAD = (
    "The model is spread over the ticked GPUs by whole blocks, and what they cannot hold stays on the host. "
    "Give a GPU a smaller size to keep room for activations."
)
_UNITS = (("GiB", 1 << 30), ("GB", 10**9), ("MiB", 1 << 20), ("MB", 10**6), ("KiB", 1 << 10))


class GpuRow(NamedTuple):
    """`found` is None for a GPU that this machine lacks, which can only be predicted for."""

    found: DeviceInfo | None
    tick: QCheckBox
    size: QLineEdit


def _exactly(size: int) -> str:
    """A size as text that reads back as the same number of bytes."""
    return next((f"{size // unit} {name}" for name, unit in _UNITS if size % unit == 0), f"{size} B")


class GpusDialog(FormDialog):
    """Accepting hands the target to `set_target`. A GPU that is not here starts with the `assumed` size."""

    def __init__(
        self, parent: QWidget, document: Document, set_target: Callable[[str], object], assumed: int | None
    ) -> None:
        super().__init__(parent, "Several GPUs", "Plan")
        self._document, self._set_target = document, set_target
        self._assumed = DEFAULT_GPU_SIZE if assumed is None else _exactly(assumed)
        self.rows: dict[str, GpuRow] = {}
        self._grid = QGridLayout()
        self._grid.setColumnStretch(1, 1)
        self._list = named(QScrollArea(widgetResizable=True), "GPUs")
        self._list.setFrameShape(QScrollArea.Shape.NoFrame)
        self._list.setWidget(holder(column(self._grid, STRETCH)))
        self.add_button = button("Add a GPU to Predict For", self._add_another)
        self.dtype = DtypeBox(document.options.dtype)
        self.form.addRow(Text(_LEAD))
        self.form.addRow(self._list)
        self.form.addRow(row(self.add_button, STRETCH))
        self.add("Cast to", self.dtype, "Holds for every load of this file, to one GPU too.")
        self._list_gpus()
        document.closed.connect(self.reject)
        document.went_behind.connect(self.reject)

    def _list_gpus(self) -> None:
        """Those of the machine and of the target, and at least two."""
        connection = self._document.connection
        here = (
            [each.name for each in connection.machine.devices if is_accelerator(each.name)]
            if connection.machine
            else []
        )
        try:
            target = parse_targets(self._document.target)
        except UsageError:
            target = "cpu"
        ticked = gpus_of(target) if is_several(target) else here
        sizes = dict(zip(gpus_of(target), connection.habits.gpu_sizes.get(target, ()), strict=False))
        for name in sorted({*here, *ticked}, key=natural_key):
            self._add(name, sizes.get(name)).tick.setChecked(name in ticked)
        while len(self.rows) < 2:
            self._add_another(ticked=not here)

    def _add(self, name: str, size: int | None) -> GpuRow:
        machine = self._document.connection.machine
        found = machine.find(name) if machine else None
        box = named(QLineEdit("" if size is None else _exactly(size)), f"Size of {name}")
        box.setFixedWidth(self.fontMetrics().horizontalAdvance("all that is free: 1000.0 GiB") + 16)
        if found and found.free is not None:
            box.setPlaceholderText(f"all that is free: {format_bytes(found.free)}")
        elif size is None:
            box.setText(self._assumed)
        tick = named(QCheckBox(printable(name)), f"Use {name}")
        for at, part in enumerate((tick, Text(found.title if found else "not on this machine", muted=True), box)):
            self._grid.addWidget(part, len(self.rows), at)
        self.rows[name] = GpuRow(found, tick, box)
        self._list.setFixedHeight(min(len(self.rows), 8) * (box.sizeHint().height() + 8))
        return self.rows[name]

    def _add_another(self, *, ticked: bool = True) -> None:
        last = next(reversed(self.rows), None)
        name = f"{kind_of(last)}:{index_of(last) + 1}" if last and last != "mps" else "cuda:0"
        added = self._add(name, None)
        added.tick.setChecked(ticked)
        if last and self.rows[last].size.text():
            added.size.setText(self.rows[last].size.text())

    def _size_of(self, name: str) -> int:
        found, _, box = self.rows[name]
        if not box.text().strip():
            if found is None or found.free is None:
                raise UsageError(f"Give {name} a size, like 24 GiB.")
            return found.free
        size = parse_size(box.text())
        if size < 1 << 10:
            raise UsageError(f"{box.text()!r} has no unit; write it like 24 GiB or 512 MiB.")
        return size

    def commit(self) -> None:
        ticked = [name for name, each in self.rows.items() if each.tick.isChecked()]
        if not ticked:
            raise UsageError("Tick at least one GPU.")
        target = parse_targets(",".join([*ticked, "cpu"]))
        # Where no size is typed, each load asks again what is free.
        is_free = all(self.rows[name].found and not self.rows[name].size.text().strip() for name in ticked)
        self._document.connection.habits.gpu_sizes[target] = () if is_free else tuple(map(self._size_of, ticked))
        self._document.set_options(replace(self._document.options, dtype=self.dtype.chosen()))
        self._set_target(target)
