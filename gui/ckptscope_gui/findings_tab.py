"""Every finding as a card, a page of them at a time."""

from __future__ import annotations

import functools

from PySide6.QtCore import QCoreApplication, QEvent, Qt, QTimer, Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFrame, QScrollArea, QStackedWidget, QWidget

from ckptscope.findings.model import Finding
from ckptscope.model.model_spec import is_auto
from ckptscope.model.repairs import Fix
from ckptscope_gui.actions import Actions
from ckptscope_gui.document import Document
from ckptscope_gui.finding_card import FindingCard
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import STRETCH, EmptyPane, OneLine, Text, button, column, holder, named, row

CARDS_A_PAGE = 10
# Styling a card takes some milliseconds, so a page's cards are shown over several turns of the event loop.
_CARDS_A_TURN = 3


class FindingsTab(QWidget):
    """`cards` are those of the page in view. They are built when the tab is first seen with a report."""

    keys_chosen = Signal(object)
    changed = Signal()

    def __init__(self, document: Document, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self._document, self._actions, self._theme = document, actions, theme
        self.cards: list[FindingCard] = []
        # Positions in the report: of the selected finding, and of the first card, if there are cards.
        self._selected = 0
        self._first: int | None = None
        self._scope = OneLine(muted=True)
        self.scroll_area = named(QScrollArea(widgetResizable=True), "Findings")
        self.scroll_area.setFrameShape(QFrame.Shape.NoFrame)
        self.scroll_area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.scroll_area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self._stack = column(STRETCH)
        self._stack.setSpacing(8)
        self._stack.setContentsMargins(0, 0, 3, 0)
        self._page = holder(self._stack)
        self.scroll_area.setWidget(self._page)
        self._next_turn = QTimer(self, singleShot=True, interval=1)
        self._next_turn.timeout.connect(self._show_more_cards)
        self.range = Text(muted=True, wrap=False)
        self.previous_button = button("Previous", lambda: self._turn_page(-1))
        self.next_button = button("Next", lambda: self._turn_page(1))
        self._pager = holder(row(STRETCH, self.range, self.previous_button, self.next_button))
        self._empty, self._pages = EmptyPane(""), QStackedWidget()
        self._pages.addWidget(self._empty)
        self._pages.addWidget(self.scroll_area)
        more = row(self._scope, actions.button("verify"), actions.button("choose_model"), grow=self._scope)
        self.setLayout(layout := column(more, self._pages, self._pager, grow=self._pages))
        layout.setContentsMargins(0, 6, 0, 0)
        document.report_changed.connect(self._show_report)
        document.target_changed.connect(self._follow_target)
        self._show_report()

    @property
    def _findings(self) -> tuple[Finding, ...]:
        return self._document.report.findings if self._document.report else ()

    def selected(self) -> Finding | None:
        return self._findings[self._selected] if self._selected < len(self._findings) else None

    def selected_fix(self) -> Fix | None:
        found = self.selected()
        return found.fix if found else None

    def selected_code(self) -> str:
        found = self.selected()
        return found.snippet if found else ""

    def show_finding(self, position: int) -> None:
        """Selects the report's finding at `position`, and brings its card into view."""
        if not 0 <= position < len(self._findings):
            return
        self._select(position)
        card = self.cards[position % CARDS_A_PAGE]
        while card.isHidden():
            self._show_more_cards()
        card.setFocus()
        # The page must first grow to hold it: one round for the cards, one for the scroll area.
        for _ in range(2):
            QCoreApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)
        self.scroll_area.ensureVisible(0, card.y() + card.height(), 0, 0)
        self.scroll_area.ensureVisible(0, card.y(), 0, 0)

    def showEvent(self, event: QShowEvent) -> None:
        self._select(self._selected)

    def _show_report(self) -> None:
        report, checks = self._document.report, self._document.checked
        scope = "The index and every byte were read" if checks.verify else "Only the index was read"
        if against := checks.against or checks.model:
            named = "the model of config.json" if is_auto(checks.model) else against
            scope += f", and the keys were compared with {named}"
        self._scope.setText(f"{scope}." if report else "")
        self._empty.reason.setText(report.verdict if report else "Checking…")
        self._pages.setCurrentWidget(self.scroll_area if self._findings else self._empty)
        self._pager.setVisible(len(self._findings) > CARDS_A_PAGE)
        self._drop_page()
        self._selected = 0
        if self.isVisible():
            self._select(0)
        self.changed.emit()

    def _drop_page(self) -> None:
        """The cards are deleted later, since one may be handling the key that turned the page."""
        dropped, self.cards, self._first = self.cards, [], None
        for card in dropped:
            card.hide()
            card.deleteLater()

    def _show_more_cards(self) -> None:
        waiting = [card for card in self.cards if card.isHidden()]
        for card in waiting[:_CARDS_A_TURN]:
            card.show()
        if len(waiting) > _CARDS_A_TURN:
            self._next_turn.start()

    def _select(self, position: int) -> None:
        if not self._findings:
            return
        first = position - position % CARDS_A_PAGE
        if first != self._first:
            self._build_page(first)
        was_selected, self._selected = self._selected, position
        for at, card in enumerate(self.cards, first):
            card.set_selected(at == position)
        if position != was_selected:
            self.changed.emit()

    def _build_page(self, first: int) -> None:
        self._drop_page()
        self._first = first
        shown = self._findings[first : first + CARDS_A_PAGE]
        self.cards = [FindingCard(found, self._theme, self._page) for found in shown]
        for position, card in enumerate(self.cards, first):
            card.touched.connect(functools.partial(self._touch, card, position))
            card.opened.connect(self._reveal)
            card.fix_asked.connect(self._actions["fix_finding"].trigger)
            card.stepped.connect(self._step)
            card.hide()
            self._stack.insertWidget(self._stack.count() - 1, card)
        self._follow_target()
        self._show_more_cards()
        self.scroll_area.verticalScrollBar().setValue(0)
        last, total = first + len(shown), len(self._findings)
        self.range.setText(f"{first + 1:,} to {last:,} of {total:,}")
        self.previous_button.setEnabled(first > 0)
        self.next_button.setEnabled(last < total)

    def _touch(self, card: FindingCard, position: int) -> None:
        # The focus passes through the cards of a page that is being dropped.
        if card in self.cards:
            self._select(position)

    def _turn_page(self, pages: int) -> None:
        self._select((self._selected // CARDS_A_PAGE + pages) * CARDS_A_PAGE)

    def _step(self, cards: int) -> None:
        self.show_finding(self._selected + cards)

    def _follow_target(self) -> None:
        for card in self.cards:
            card.follow_target(self._document.target)

    def _reveal(self) -> None:
        if (found := self.selected()) and found.keys:
            self.keys_chosen.emit(found.keys)
