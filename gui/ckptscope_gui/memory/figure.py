"""A comparison as a figure to post: what was loaded and on what, the table, and one run's picture."""

from __future__ import annotations

from PySide6.QtCore import Qt
from PySide6.QtGui import QPixmap
from PySide6.QtWidgets import QApplication, QFrame, QWidget

from ckptscope_gui.memory import wording
from ckptscope_gui.memory.board import Entry
from ckptscope_gui.memory.picture import RunPicture
from ckptscope_gui.memory.runs_table import RunsTable
from ckptscope_gui.memory.scene import Scene
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import Text, column, scaled_font

_WIDTH, _PICTURE_HEIGHT, _SHARPNESS = 1100, 340, 2


def _text(parent: QWidget, words: str, *, scale: float = 1, bold: bool = False, muted: bool = False) -> Text:
    label = Text(words, muted=muted)
    label.setFont(scaled_font(parent, scale, bold=bold))
    return label


def _heading(entry: Entry) -> str:
    comparison = entry.group.comparison
    return f"Loading {comparison.file} to {comparison.device}" if comparison.file else f"Running {entry.run.strategy}"


def _provenance(entry: Entry) -> str:
    comparison = entry.group.comparison
    if comparison.predicted:
        return "Predicted by ckptscope from the tensors' sizes. Nothing here was measured."
    return f"Measured by ckptscope on {comparison.hardware or 'hardware that was not recorded'}."


def build_figure(scene: Scene, theme: Theme) -> QWidget:
    """The figure for the scene's run and its group, laid out but not on the screen."""
    entry, comparison = scene.entry, scene.comparison
    figure = QFrame()
    figure.setObjectName("panel")
    table, picture = RunsTable(theme), RunPicture(theme)
    table.show_groups([entry.group])
    table.set_row_height(2 * table.fontMetrics().height())
    table.setFixedHeight(table.fitting_height())
    table.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    table.select(entry)
    picture.setFixedHeight(_PICTURE_HEIGHT)
    picture.show_scene(scene)
    layout = column(
        _text(figure, _heading(entry), scale=1.6, bold=True),
        _text(figure, _provenance(entry), muted=True),
        _text(figure, comparison.verdict, scale=1.1, bold=True),
        table,
        _text(figure, f"{entry.run.strategy}: {wording.title_of(entry)}", scale=1.1, bold=True),
        _text(figure, wording.lesson_of(entry)),
        picture,
        _text(figure, wording.facts_of(entry), muted=True),
    )
    layout.setContentsMargins(20, 16, 20, 14)
    layout.setSpacing(8)
    figure.setLayout(layout)
    figure.setAttribute(Qt.WidgetAttribute.WA_DontShowOnScreen)
    figure.ensurePolished()
    figure.resize(_WIDTH, layout.totalHeightForWidth(_WIDTH))
    figure.show()
    QApplication.sendPostedEvents(figure)
    return figure


def draw_figure(scene: Scene, theme: Theme) -> QPixmap:
    figure = build_figure(scene, theme)
    pixmap = QPixmap(figure.size() * _SHARPNESS)
    pixmap.setDevicePixelRatio(_SHARPNESS)
    pixmap.fill(theme.colors.surface)
    figure.render(pixmap)
    figure.close()
    figure.deleteLater()
    return pixmap
