"""What another checkpoint, B, adds to, removes from and changes in this one, A."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QSplitter, QStackedWidget

from ckptscope.base.errors import Cancelled, CkptscopeError
from ckptscope.storage import sources
from ckptscope_gui.actions import Actions
from ckptscope_gui.diff.pane import DiffPane
from ckptscope_gui.diff.source import DiffSource, open_diff
from ckptscope_gui.document import Document
from ckptscope_gui.plotting import when_plots_are_ready
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import EmptyPane, OneLine, Text, column, holder, plain_tip, row, scaled_font

if TYPE_CHECKING:
    from ckptscope_gui.diff.detail import DiffDetail

_INVITATION = "See which keys another checkpoint adds, removes or changes. Choose one, or drop it here."
_MOST_NOTES = 2


class DiffTab(QStackedWidget):
    """`detail` is built when a tensor is first selected, and shows only while one is."""

    keys_chosen = Signal(object)
    changed = Signal()

    def __init__(self, document: Document, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self._document, self._theme = document, theme
        self._source: DiffSource | None = None
        self._location, self._renames = "", tuple[str, ...]()
        self.detail: DiffDetail | None = None
        self.empty = EmptyPane(_INVITATION, actions.button("diff"))
        self.summary, self.files, self.notes = Text(), OneLine(muted=True), Text(muted=True)
        self.summary.setFont(scaled_font(self, 1, bold=True))
        self.tree = DiffPane(document.jobs, theme)
        self._splitter = QSplitter(Qt.Orientation.Vertical, childrenCollapsible=False, handleWidth=8)
        self._splitter.addWidget(self.tree)
        words = column(self.summary, self.files)
        words.setSpacing(0)
        self.suggestion, self.align_button = OneLine(), actions.button("align_diff", "Line Them Up")
        self._offer = holder(row(self.suggestion, self.align_button, grow=self.suggestion))
        top = row(words, actions.button("diff"), grow=words)
        layout = column(top, self.notes, self._offer, self._splitter, grow=self._splitter)
        layout.setContentsMargins(0, 6, 0, 0)
        self.addWidget(self.empty)
        self.addWidget(holder(layout))
        self.tree.row_selected.connect(self._show_detail)
        self.tree.view.clicked.connect(self._choose_key)
        self.tree.view.activated.connect(self._choose_key)
        document.reloaded.connect(self._clear)

    @property
    def suggested_renames(self) -> tuple[str, ...]:
        return self._source.opened.suggested_renames if self._source else ()

    @property
    def other(self) -> str:
        """The location of B, while a diff is shown."""
        return self._location if self._source else ""

    def align(self) -> None:
        """Diffs again, after the renames that the last diff suggested."""
        self.compare_with(self._location, (*self._renames, *self.suggested_renames))

    def compare_with(self, location: str, renames: tuple[str, ...] = (), key: str = "") -> None:
        """Diffs the document against the one at `location`, and selects `key`. If that fails, the last diff stays."""
        document, name = self._document, sources.base_name(location)
        self.empty.reason.setText(f"Diffing against {name}…")
        document.jobs.start(
            "diff",
            functools.partial(open_diff, document.service, document.file.handle, location, renames),
            functools.partial(self._show, location, renames, key),
            label=f"Diffing against {name}",
            on_error=self._failed,
            on_dropped=functools.partial(_release, document),
        )

    def _failed(self, error: CkptscopeError) -> None:
        self.empty.reason.setText(
            f"The diff was cancelled. {_INVITATION}" if isinstance(error, Cancelled) else _INVITATION
        )
        self._document.jobs.report(error)

    def _replace_source(self, source: DiffSource | None) -> None:
        if self._source:
            _release(self._document, self._source)
        self._source = source
        self.tree.show_diff(source)
        self.suggestion.setText(f"Suggested: {'   '.join(self.suggested_renames)}")
        self._offer.setVisible(bool(self.suggested_renames))
        self.changed.emit()

    def _clear(self) -> None:
        self._replace_source(None)
        self.empty.reason.setText(_INVITATION)
        self.setCurrentIndex(0)

    def _show(self, location: str, renames: tuple[str, ...], key: str, source: DiffSource) -> None:
        self._location, self._renames = location, renames
        self._replace_source(source)
        if key:
            self.tree.reveal(key)
        notes = source.opened.notes
        self.summary.setText(source.opened.summary)
        self.files.setText("A is {}, B is {}".format(*_told_apart(self._document.location, location)))
        more = [f"Point here for {len(notes) - _MOST_NOTES} more."] if len(notes) > _MOST_NOTES else []
        self.notes.setText(" ".join([*notes[:_MOST_NOTES], *more]))
        self.notes.setToolTip(plain_tip("\n".join(notes)))
        self.notes.setVisible(bool(notes))
        self.setCurrentIndex(1)

    def _choose_key(self) -> None:
        if selected := self.tree.current_row():
            self.keys_chosen.emit((selected.key,))

    def _show_detail(self) -> None:
        selected = self.tree.current_row()
        if not (self._source and selected and selected.has_values):
            if self.detail:
                self.detail.clear()
                self.detail.hide()
        elif self.detail is None:
            when_plots_are_ready(self._document.jobs, "diff plots", self._build_detail)
        else:
            self.detail.show_row(self._source.opened.id, selected)
            if self.detail.isHidden():
                self.detail.show()
                self.tree.view.scrollTo(self.tree.view.currentIndex())

    def _build_detail(self) -> None:
        from ckptscope_gui.diff.detail import DiffDetail

        self.detail = DiffDetail(self._document, self._theme)
        self._splitter.addWidget(self.detail)
        self._splitter.setSizes([5000, 5000])
        self.detail.hide()
        self._show_detail()


def _release(document: Document, source: DiffSource) -> None:
    """A closed document starts no job, and needs none: its diffs are closed with its file."""
    document.jobs.start(f"close diff {source.opened.id}", source.close)


def _told_apart(first: str, second: str) -> tuple[str, str]:
    """The names of two files, with their folders if they have one name."""
    if sources.base_name(first) != sources.base_name(second):
        return sources.base_name(first), sources.base_name(second)
    a, b = (f"{sources.base_name(sources.parent(each))}/{sources.base_name(each)}" for each in (first, second))
    return a, b
