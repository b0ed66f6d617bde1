"""The rows of the checkpoint's tree that have been fetched so far."""

from __future__ import annotations

import re

from PySide6.QtCore import QModelIndex, QObject, Qt
from PySide6.QtGui import QStandardItem

from ckptscope.base.text import format_bytes, format_count
from ckptscope.model.contents.rows import Page, Row
from ckptscope_gui.paged_model import PagedModel
from ckptscope_gui.tree.planned import PlannedDevices
from ckptscope_gui.widgets import RIGHT, plain_tip

# Each heading, and the field of a row that it sorts by.
COLUMNS = {
    "Name": "label",
    "Device": "device",
    "Dtype": "dtype",
    "Shape or value": "detail",
    "Params": "parameters",
    "Size": "nbytes",
    "Shard": "shard",
}
NAME, DEVICE, DTYPE, DETAIL, PARAMETERS, SIZE, SHARD = range(len(COLUMNS))


class TreeModel(PagedModel[Row]):
    def __init__(self, parent: QObject) -> None:
        super().__init__(list(COLUMNS), parent)
        for section in (PARAMETERS, SIZE, SHARD):
            self.setHeaderData(section, Qt.Orientation.Horizontal, RIGHT, Qt.ItemDataRole.TextAlignmentRole)
        for section in (PARAMETERS, SIZE):
            first = Qt.SortOrder.DescendingOrder.value
            self.setHeaderData(section, Qt.Orientation.Horizontal, first, Qt.ItemDataRole.InitialSortOrderRole)
        self.total_bytes = 0
        self.planned: PlannedDevices | None = None

    def set_plan(self, planned: PlannedDevices | None) -> None:
        self.planned = planned
        self.setHeaderData(DEVICE, Qt.Orientation.Horizontal, "Planned" if planned else "Device")
        parents = [QModelIndex()]
        while parents:
            parent = parents.pop()
            for index in (self.index(at, NAME, parent) for at in range(self.rowCount(parent))):
                if row := self.row_at(index):
                    self._show_device(self.itemFromIndex(index.siblingAtColumn(DEVICE)), row)
                    parents.append(index)

    def devices_of(self, row: Row) -> tuple[str, ...]:
        """Where the row is planned to go while there is a plan, and otherwise where it was saved."""
        if self.planned:
            return self.planned.of(row)
        return (row.device,) if row.device else ()

    def _show_device(self, cell: QStandardItem, row: Row) -> None:
        devices, tip = self.devices_of(row), ""
        cell.setText("split" if len(devices) > 1 else "".join(devices))
        if self.planned and row.dtype:
            tip = f"Planned for {', '.join(devices)}." if devices else "Not part of the plan."
            tip += f" Saved on {row.device}." if row.device else ""
        cell.setToolTip(plain_tip(tip))

    def add_page(self, page: Page) -> None:
        self.add_rows(page.parent, page.offset, page.rows, page.total)

    def _cells(self, row: Row) -> list[QStandardItem]:
        name = f"{row.label} · {row.owner}" if row.owner else row.label
        parameters = format_count(row.parameters) if row.parameters else ""
        texts = (name, row.device, row.dtype, row.detail, parameters, _size(row), _brief(row.shard))
        cells = [QStandardItem(text) for text in texts]
        if self.planned:
            self._show_device(cells[DEVICE], row)
        cells[NAME].setToolTip(tip := plain_tip(row.tip))
        cells[DETAIL].setToolTip(tip)
        if row.is_twin:
            cells[SIZE].setToolTip(plain_tip(f"{format_bytes(row.nbytes)}, shared with an earlier row"))
        cells[SHARD].setToolTip(plain_tip(row.shard))
        cells[SHARD].setTextAlignment(RIGHT)
        cells[PARAMETERS].setTextAlignment(RIGHT)
        cells[SIZE].setTextAlignment(RIGHT)
        return cells


def _size(row: Row) -> str:
    if not row.dtype:
        return ""
    return "tied" if row.is_twin else format_bytes(row.nbytes)


def _brief(shard: str) -> str:
    numbered = re.search(r"-0*(\d+)-of-0*(\d+)", shard)
    return f"{numbered[1]} of {numbered[2]}" if numbered else shard.replace("parts along", "on")
