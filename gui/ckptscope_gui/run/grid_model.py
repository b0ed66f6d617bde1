"""The cells of the grid: a row for each layer, and a column for each checkpoint."""

from __future__ import annotations

from collections.abc import Sequence

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QObject, Qt
from PySide6.QtGui import QColor

from ckptscope.base.text import printable
from ckptscope.runs import wording
from ckptscope.runs.results import Layer, RunCheckpoint
from ckptscope_gui.paged_model import AnyIndex
from ckptscope_gui.run import heat
from ckptscope_gui.run.measures import Measure
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import plain_tip

_Role = Qt.ItemDataRole
_ROOT = QModelIndex()


def column_labels(checkpoints: Sequence[RunCheckpoint]) -> tuple[str, list[str]]:
    """What heads the columns, and each heading: the step, or the epoch, or else the number in the list."""
    steps, epochs = [each.step for each in checkpoints], [each.epoch for each in checkpoints]
    for word, values in (("Step", steps), ("Epoch", epochs)):
        if 2 * len(set(values) - {None}) >= len(values):
            return word, [f"#{at}" if n is None else wording.number_text(n) for at, n in enumerate(values, 1)]
    return "Checkpoint", [f"#{at + 1}" for at in range(len(checkpoints))]


class GridModel(QAbstractTableModel):
    def __init__(self, theme: Theme, parent: QObject) -> None:
        super().__init__(parent)
        self._theme = theme
        self.layers: Sequence[Layer] = ()
        self.checkpoints: Sequence[RunCheckpoint] = ()
        self.measure: Measure = "Norm"
        self.axis, self.labels = column_labels(())
        self.heat = heat.heat_of((), 0, self.measure)
        self._colours = heat.colours(self.heat, theme.colors)

    def show(self, layers: Sequence[Layer], checkpoints: Sequence[RunCheckpoint], measure: Measure) -> None:
        """Resets the model only if its size changes, since figures come several times a second."""
        is_resized = (len(layers), len(checkpoints)) != self.heat.shape
        if is_resized:
            self.beginResetModel()
        self.layers, self.checkpoints, self.measure = layers, checkpoints, measure
        self.axis, self.labels = column_labels(checkpoints)
        self.heat = heat.heat_of(layers, len(checkpoints), measure)
        self._colours = heat.colours(self.heat, self._theme.colors)
        if is_resized:
            self.endResetModel()
        elif self.heat.size:
            self.dataChanged.emit(self.index(0, 0), self.index(len(layers) - 1, len(checkpoints) - 1))
            self.headerDataChanged.emit(Qt.Orientation.Vertical, 0, len(layers) - 1)
            self.headerDataChanged.emit(Qt.Orientation.Horizontal, 0, len(checkpoints) - 1)

    def rowCount(self, parent: AnyIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.layers)

    def columnCount(self, parent: AnyIndex = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.checkpoints)

    def find(self, layer: Layer, checkpoint: str) -> QModelIndex:
        """By names, so that it also finds the cell of an earlier reading."""
        same = (at for at, each in enumerate(self.layers) if (each.name, each.purpose) == (layer.name, layer.purpose))
        columns = (at for at, each in enumerate(self.checkpoints) if each.name == checkpoint)
        return self.index(next(same, -1), next(columns, -1))

    def text(self, row: int, at: int) -> str:
        layer = self.layers[row]
        if (norm := layer.norms[at]) is None:
            return ""
        if self.measure == "NaN and Inf":
            return wording.non_finite_text(layer, at) or "0"
        if layer.is_alarming(at):
            return "NaN" if layer.nans[at] else "Inf"
        if self.measure == "Change":
            return wording.change_text(layer.changes[at])
        return wording.number_text(norm, digits=3 if 0.1 <= norm < 1e5 else 2)

    def colour(self, row: int, at: int) -> QColor:
        red, green, blue = self._colours[row, at].tolist()
        return QColor(red, green, blue)

    def description(self, row: int, at: int) -> str:
        """All that is known of a cell, in one line."""
        layer, checkpoint = self.layers[row], self.checkpoints[at]
        if checkpoint.state != "whole":
            facts = [checkpoint.verdict]
        elif layer.keys[at] is None:
            facts = ["it has no such tensor"]
        elif layer.norms[at] is None:
            facts = ["not read"]
        else:
            odd = wording.non_finite_text(layer, at)
            facts = [odd, f"norm {wording.number_text(layer.norms[at])}{' without those' if odd else ''}"]
            if layer.changes[at] is not None:
                facts.append(f"changed {wording.change_text(layer.changes[at])} since {checkpoint.previous}")
        return printable(f"{layer.name} in {checkpoint.name}: {'; '.join(filter(None, facts))}")

    def data(self, index: AnyIndex, role: int = _Role.DisplayRole) -> object:
        if role == _Role.DisplayRole:
            return self.text(index.row(), index.column())
        if role == _Role.ToolTipRole:
            return plain_tip(self.description(index.row(), index.column()))
        return self.description(index.row(), index.column()) if role == _Role.AccessibleTextRole else None

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole) -> object:
        if role not in (_Role.DisplayRole, _Role.ToolTipRole):
            return None
        if orientation == Qt.Orientation.Vertical:
            name = printable(self.layers[section].name)
            return name if role == _Role.DisplayRole else plain_tip(name)
        if role == _Role.DisplayRole:
            return self.labels[section]
        each = self.checkpoints[section]
        loss = "" if each.loss is None else f"\n{printable(each.loss_name)} {wording.number_text(each.loss)}"
        return plain_tip(printable(each.name) + loss)
