"""A tab for each open file or run, which also says whether the file is busy, edited or changed on disk."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from PySide6.QtCore import QSize, Qt, Signal
from PySide6.QtGui import QIcon, QMouseEvent
from PySide6.QtWidgets import QTabBar, QToolButton, QWidget

from ckptscope.base.text import printable
from ckptscope_gui.actions import Actions
from ckptscope_gui.document import Document
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import STRETCH, named, plain_tip, row

if TYPE_CHECKING:
    from ckptscope_gui.run.followed import FollowedRun

Tabbed: TypeAlias = "Document | FollowedRun"
_WIDEST_TAB = 260
_NARROWEST_TAB = 130


def distinct_names(documents: Sequence[Tabbed]) -> list[str]:
    """Each file's name. Where two are the same, the nearest folders that tell them apart come first."""
    names = [document.name for document in documents]
    folders = [re.split(r"[/\\]", document.path.rstrip("/\\"))[-2::-1] for document in documents]
    titles = []
    for at, name in enumerate(names):
        rivals = [folders[other] for other in range(len(names)) if other != at and names[other] == name]
        telling: list[str] = []
        for depth, folder in enumerate(folders[at]):
            alike = [rival for rival in rivals if rival[depth : depth + 1] == [folder]]
            if len(alike) < len(rivals):
                telling.insert(0, folder)
            rivals = alike
        titles.append("/".join([*telling, name]))
    # One folder may hold two sets of shards, and URLs may differ only in what is not shown.
    counts = [titles[: at + 1].count(title) for at, title in enumerate(titles)]
    return [f"{title} ({count})" if count > 1 else title for title, count in zip(titles, counts, strict=True)]


class _Bar(QTabBar):
    def tabSizeHint(self, index: int) -> QSize:
        return super().tabSizeHint(index).boundedTo(QSize(_WIDEST_TAB, _WIDEST_TAB))

    def minimumTabSizeHint(self, index: int) -> QSize:
        """With many files the bar scrolls, and names stay readable."""
        return self.tabSizeHint(index).boundedTo(QSize(_NARROWEST_TAB, _NARROWEST_TAB))

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        at = self.tabAt(event.position().toPoint())
        if event.button() == Qt.MouseButton.MiddleButton and at >= 0:
            self.tabCloseRequested.emit(at)
        else:
            super().mouseReleaseEvent(event)


class FileTabs(QWidget):
    """`chosen` carries the document whose tab has come forward."""

    chosen = Signal(object)

    def __init__(self, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self._actions, self._theme = actions, theme
        self.documents: list[Tabbed] = []
        self._marks: dict[Tabbed, str] = {}
        self.bar = named(_Bar(), "Open files")
        self.bar.setObjectName("files")
        self.bar.setMovable(True)
        self.bar.setDrawBase(False)
        self.bar.setExpanding(False)
        self.bar.setIconSize(QSize(14, 14))
        self.bar.setElideMode(Qt.TextElideMode.ElideMiddle)
        self.bar.setSelectionBehaviorOnRemove(QTabBar.SelectionBehavior.SelectPreviousTab)
        self.setLayout(layout := row(self.bar, STRETCH))
        self._row = layout
        layout.setSpacing(2)
        self.bar.currentChanged.connect(self._on_current_changed)
        self.bar.tabMoved.connect(lambda old, new: self.documents.insert(new, self.documents.pop(old)))
        self.bar.tabCloseRequested.connect(lambda at: self.documents[at].ask_to_close())
        theme.changed.connect(self._paint_icons)

    @functools.cached_property
    def open_button(self) -> QToolButton:
        """Made with the first tab: the commands come after the desk that they work on."""
        self._row.insertWidget(1, made := self._actions.tool_button("open", "Open another file"))
        return made

    def add(self, document: Tabbed) -> None:
        self.open_button.show()
        self.documents.append(document)
        # Without a parent, older PySide deletes it when this returns, although the bar still uses it.
        close = QToolButton(self.bar, autoRaise=True)
        close.setFixedSize(18, 18)
        close.setIconSize(QSize(12, 12))
        close.setIcon(self._theme.icon("close", self._theme.colors.muted))
        close.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        close.clicked.connect(document.ask_to_close)
        self.bar.setTabButton(self.bar.addTab(""), QTabBar.ButtonPosition.RightSide, close)
        if isinstance(document, Document):
            document.disk_changed.connect(self.show_states)
            document.edits.changed.connect(self.show_states)
            document.reloaded.connect(self._name_tabs)
        self._name_tabs()

    def remove(self, document: Tabbed) -> None:
        at = self.documents.index(document)
        del self.documents[at]
        self._marks.pop(document, None)
        self.bar.removeTab(at)
        self._name_tabs()

    def select(self, document: Tabbed) -> None:
        self.bar.setCurrentIndex(self.documents.index(document))

    def step(self, by: int) -> None:
        """Goes to a neighbouring tab, and round from the last to the first."""
        self.bar.setCurrentIndex((self.bar.currentIndex() + by) % self.bar.count())

    def show_states(self) -> None:
        for at, document in enumerate(self.documents):
            mark, state = _state_of(document)
            self.bar.setTabToolTip(at, plain_tip(f"{printable(document.path)}\n{state}".strip()))
            self.bar.setAccessibleTabName(at, f"{self.bar.tabText(at)} {state}".strip())
            if self._marks.get(document) != mark:
                self._marks[document] = mark
                self.bar.setTabIcon(at, self._icon(mark))

    def _icon(self, mark: str) -> QIcon:
        """There is always one, so that a tab keeps its width as jobs come and go."""
        colors = self._theme.colors
        return self._theme.icon(
            mark, {"busy": colors.accent, "edited": colors.accent, "warning": colors.warning}.get(mark, colors.muted)
        )

    def _name_tabs(self) -> None:
        for at, name in enumerate(distinct_names(self.documents)):
            self.bar.setTabText(at, printable(name).replace("&", "&&"))
            if close := self.bar.tabButton(at, QTabBar.ButtonPosition.RightSide):
                named(close, f"Close {printable(self.documents[at].name)}")
        self.show_states()

    def _on_current_changed(self, at: int) -> None:
        if at >= 0:
            self.chosen.emit(self.documents[at])

    def _paint_icons(self) -> None:
        for close in self.bar.findChildren(QToolButton):
            if close.autoRaise():
                close.setIcon(self._theme.icon("close", self._theme.colors.muted))
        self._marks.clear()
        self.show_states()


def _state_of(document: Tabbed) -> tuple[str, str]:
    """The name of a tab's icon, and the same in words."""
    if progress := document.runner.progress([document.jobs]):
        return "busy", f"{progress.label}…"
    return document.mark()
