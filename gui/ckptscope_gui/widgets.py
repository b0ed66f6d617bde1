"""Small shared widgets. Text from a file is always shown as plain text."""

from __future__ import annotations

import html
from collections.abc import Callable, Sequence
from typing import TypeVar

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QAction, QFont, QPainter, QPaintEvent
from PySide6.QtWidgets import (
    QBoxLayout,
    QHBoxLayout,
    QHeaderView,
    QLabel,
    QLayout,
    QPlainTextEdit,
    QPushButton,
    QSizePolicy,
    QToolButton,
    QTreeWidget,
    QTreeWidgetItem,
    QVBoxLayout,
    QWidget,
)

from ckptscope.base.text import printable

RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
STRETCH = None
W = TypeVar("W", bound=QWidget)


def named(widget: W, name: str) -> W:
    """Gives a control the name that a screen reader says."""
    widget.setAccessibleName(name)
    return widget


def plain_tip(text: str) -> str:
    """Qt guesses whether a tool tip is HTML, so it is made HTML on purpose."""
    return "<qt>" + html.escape(text).replace("\n", "<br>") + "</qt>" if text else ""


def scaled_font(widget: QWidget, scale: float, bold: bool = False) -> QFont:
    font = widget.font()
    font.setPointSizeF(font.pointSizeF() * scale)
    font.setBold(bold)
    return font


class Text(QLabel):
    def __init__(self, text: str = "", *, muted: bool = False, wrap: bool = True, error: bool = False) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.setWordWrap(wrap)
        self.setProperty("muted", muted)
        self.setProperty("error", error)
        self.setText(text)

    def setText(self, text: str) -> None:
        super().setText("\n".join(map(printable, text.split("\n"))))

    def minimumSizeHint(self) -> QSize:
        """One long word, such as a path, must not widen the window."""
        hint = super().minimumSizeHint()
        return QSize(min(hint.width(), 120), hint.height()) if self.wordWrap() else hint


class OneLine(Text):
    """Shortened to fit, with the whole text as its tool tip."""

    def __init__(self, text: str = "", *, muted: bool = False) -> None:
        super().__init__(text, muted=muted, wrap=False)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def setText(self, text: str) -> None:
        super().setText(printable(text))
        self.setToolTip(plain_tip(printable(text)))

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            text = self.fontMetrics().elidedText(self.text(), Qt.TextElideMode.ElideRight, self.width())
            painter.drawText(self.rect(), int(self.alignment()), text)


def button(text: str, on_click: Callable[[], object], *, primary: bool = False) -> QPushButton:
    made = QPushButton(text)
    made.setProperty("primary", primary)
    made.setAutoDefault(False)
    made.clicked.connect(lambda: on_click())
    return made


class ActionButton(QPushButton):
    """A button that follows a menu entry, with a `text` of its own if one is given."""

    def __init__(self, action: QAction, text: str = "") -> None:
        super().__init__()
        self._action, self._text = action, text
        self.setAutoDefault(False)
        self.clicked.connect(action.trigger)
        # A method, so that Qt disconnects it when the button goes; the action lives longer.
        action.changed.connect(self._follow)
        self._follow()

    def _follow(self) -> None:
        self.setText(self._text or self._action.text().replace("&", ""))
        self.setEnabled(self._action.isEnabled())
        self.setToolTip(self._action.toolTip())
        self.setIcon(self._action.icon())


class ActionIcon(QToolButton):
    """An icon that follows a menu entry. PySide's `setDefaultAction` would end the action with the button."""

    def __init__(self, action: QAction) -> None:
        super().__init__(autoRaise=True)
        self._action = action
        self.clicked.connect(action.trigger)
        action.changed.connect(self._follow)
        self._follow()

    def _follow(self) -> None:
        self.setEnabled(self._action.isEnabled())
        self.setToolTip(self._action.toolTip())
        self.setIcon(self._action.icon())


def _fill(layout: QBoxLayout, items: Sequence[QWidget | QLayout | None], grow: QWidget | QLayout | None) -> None:
    layout.setContentsMargins(0, 0, 0, 0)
    for item in items:
        if item is STRETCH:
            layout.addStretch(1)
        elif isinstance(item, QLayout):
            layout.addLayout(item, int(item is grow))
        else:
            layout.addWidget(item, int(item is grow))


def text_view(name: str, text: str = "") -> QPlainTextEdit:
    return named(QPlainTextEdit(text, readOnly=True, tabChangesFocus=True), name)


def row(*items: QWidget | QLayout | None, grow: QWidget | QLayout | None = None) -> QHBoxLayout:
    _fill(layout := QHBoxLayout(), items, grow)
    return layout


def column(*items: QWidget | QLayout | None, grow: QWidget | QLayout | None = None) -> QVBoxLayout:
    _fill(layout := QVBoxLayout(), items, grow)
    return layout


def holder(layout: QLayout) -> QWidget:
    widget = QWidget()
    widget.setLayout(layout)
    return widget


class EmptyPane(QWidget):
    """A reason, and what can be done about it."""

    def __init__(self, reason: str, *actions: QPushButton) -> None:
        super().__init__()
        self.reason = Text(reason, muted=True)
        self.reason.setAlignment(Qt.AlignmentFlag.AlignCenter)
        layout = column(STRETCH, self.reason, *([row(STRETCH, *actions, STRETCH)] if actions else []), STRETCH)
        layout.setContentsMargins(48, 0, 48, 0)
        layout.setSpacing(14)
        self.setLayout(layout)


class Table(QTreeWidget):
    """Read-only rows of text. The first `left` columns are aligned left, and the rest right."""

    def __init__(self, name: str, left: int = 1) -> None:
        super().__init__()
        self.left = left
        self.setAccessibleName(name)
        self.setRootIsDecorated(False)
        self.setUniformRowHeights(True)
        self.setAlternatingRowColors(True)
        self.setAllColumnsShowFocus(True)
        self.header().setStretchLastSection(False)
        self.header().setSectionsMovable(False)

    def show_rows(self, headings: Sequence[str], rows: Sequence[Sequence[str]], stretch: Sequence[int] = (0,)) -> None:
        """Keeps the selection, since rows are updated in place. The `stretch` columns share the spare width."""
        self.setColumnCount(len(headings))
        self.setHeaderLabels(list(headings))
        while self.topLevelItemCount() > len(rows):
            self.takeTopLevelItem(len(rows))
        self.addTopLevelItems([QTreeWidgetItem() for _ in range(len(rows) - self.topLevelItemCount())])
        for item, cells in zip([self.headerItem(), *self.items()], [headings, *rows], strict=True):
            for at, cell in enumerate(cells):
                item.setText(at, printable(cell))
                item.setTextAlignment(at, RIGHT if at >= self.left else Qt.AlignmentFlag.AlignVCenter)
        mode = QHeaderView.ResizeMode
        for at in range(len(headings)):
            self.header().setSectionResizeMode(at, mode.Stretch if at in stretch else mode.ResizeToContents)

    def items(self) -> list[QTreeWidgetItem]:
        return [item for at in range(self.topLevelItemCount()) if (item := self.topLevelItem(at))]

    def current_row(self) -> int:
        return self.currentIndex().row()

    def select_row(self, at: int) -> None:
        self.setCurrentIndex(self.model().index(at, 0))

    def fitting_height(self) -> int:
        rows = max(self.topLevelItemCount(), 1) * max(self.sizeHintForRow(0), self.fontMetrics().height())
        return self.header().sizeHint().height() + rows + 2 * self.frameWidth() + 2
