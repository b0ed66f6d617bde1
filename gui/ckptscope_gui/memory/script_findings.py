"""The findings on the user's code, each with its line and the corrected code."""

from __future__ import annotations

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame, QScrollArea

from ckptscope.findings.model import Finding
from ckptscope.loading.results import Run
from ckptscope.loading.script import TraceFinding
from ckptscope.loading.script_verdict import place_in
from ckptscope_gui.finding_card import FindingCard
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import STRETCH, Text, column, holder


def _for_a_card(run: Run, found: TraceFinding) -> Finding:
    """A card shows the corrected code apart, so the advice leaves it out."""
    code = {line.strip() for line in found.corrected.splitlines()}
    advice = " ".join(line for line in found.advice.splitlines() if line.strip() not in code)
    title = f"{place_in(run, found)}: {found.title or found.code}"
    return Finding(found.code, found.severity, found.message, advice=advice, title=title, snippet=found.corrected)


class ScriptFindings(QScrollArea):
    def __init__(self, theme: Theme) -> None:
        super().__init__(widgetResizable=True)
        self.setAccessibleName("Findings on my code")
        self._theme = theme
        self._shown: tuple[TraceFinding, ...] = ()
        self.cards: list[FindingCard] = []
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self._none = Text(muted=True)
        self._stack = column(self._none, STRETCH)
        self._page = holder(self._stack)
        self.setWidget(self._page)
        self._page.setAutoFillBackground(False)
        self.viewport().setAutoFillBackground(False)

    def show_run(self, run: Run) -> None:
        self._none.setText("No mistake was seen." if run.status == "done" else "There are none so far.")
        self._none.setVisible(not run.findings)
        if run.findings == self._shown:
            return
        self._shown = run.findings
        for card in self.cards:
            card.hide()
            card.deleteLater()
        self.cards = [FindingCard(_for_a_card(run, found), self._theme, self._page) for found in run.findings]
        for at, card in enumerate(self.cards):
            self._stack.insertWidget(at, card)
