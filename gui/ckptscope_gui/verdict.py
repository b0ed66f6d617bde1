"""The one line that says whether the open file will load, with the ways to make it."""

from __future__ import annotations

from PySide6.QtWidgets import QSizePolicy

from ckptscope.base.text import shorten
from ckptscope.findings.model import NOTE, Report
from ckptscope_gui.actions import Actions
from ckptscope_gui.banner import Strip
from ckptscope_gui.copying import CopyButton, code_font
from ckptscope_gui.document import Document
from ckptscope_gui.theme import Theme, Tone, tone_of
from ckptscope_gui.widgets import OneLine, Text, button, plain_tip, row, scaled_font
from ckptscope_gui.wording import fix_wording, without_flags

_LONGEST = 700


class VerdictBanner(Strip):
    """Follows the document's report by itself. Where room is short the cause is cut, and stays in its tool tip."""

    def __init__(self, document: Document, actions: Actions, theme: Theme) -> None:
        super().__init__(theme, "Verdict")
        self._document, self._actions = document, actions
        self.text, self.cause = Text(wrap=False), OneLine()
        self.text.setFont(scaled_font(self, 1, bold=True))
        self.copy_line = CopyButton(theme, "Copy the map_location line")
        self.copy_line.setFont(code_font(self))
        self.action = button("", self._act)
        self.offer = button("Check Against config.json", actions["check_config"].trigger)
        layout = row(self.icon, self.text, self.cause, self.copy_line, self.offer, self.action, grow=self.cause)
        layout.setContentsMargins(8, 2, 3, 2)
        layout.setSpacing(8)
        self.setLayout(layout)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        # As tall without a button as with one, so that nothing below moves when the report arrives.
        self.setMinimumHeight(self.fontMetrics().height() + 14)
        document.report_changed.connect(self._show_report)
        document.target_changed.connect(self._show_action)
        self._show_report()

    def _show_report(self) -> None:
        report = self._document.report
        if report is None:
            self._say("note", "", "Checking whether it will load here…")
        elif report.headline:
            self._say(_tone(report), f"{report.headline}.", report.cause)
        else:  # From an older server.
            self._say(_tone(report), "", report.verdict)
        self._show_line()
        self._show_offer()
        self._show_action()

    def _say(self, tone: Tone, headline: str, cause: str) -> None:
        self.text.setText(headline)
        self.text.setVisible(bool(headline))
        self.cause.setText(shorten(without_flags(cause), _LONGEST))
        self.setAccessibleDescription(f"{self.text.text()} {self.cause.text()}".strip())
        self.set_severity(tone)

    def _show_line(self) -> None:
        report = self._document.report
        line = report.map_location_line if report else ""
        self.copy_line.setVisible(bool(line))
        if line:
            # The path would not fit, and the argument is what the user lacks.
            argument = line[line.rindex("map_location=") :].removesuffix(")")
            self.copy_line.offer(line, argument, tip=f"Copy this line:\n{line}")

    def _show_offer(self) -> None:
        """A folder's own model is not built unasked, since that takes seconds and needs transformers."""
        document = self._document
        model = document.file.described_model
        self.offer.setVisible(bool(model and document.report and not document.checked.model))
        self.offer.setToolTip(plain_tip(f"Build {model} with transformers, and see whether these weights fit it."))

    def _show_action(self) -> None:
        report = self._document.report
        text, tip = "", ""
        if report and report.fix:
            text, tip = fix_wording(report.fix, self._document.target)
        elif report and report.severity != NOTE:
            text = "Show Findings"
        self.action.setText(text)
        self.action.setToolTip(plain_tip(tip))
        self.action.setVisible(bool(text))

    def _act(self) -> None:
        report = self._document.report
        self._actions["fix" if report and report.fix else "show_findings"].trigger()


def _tone(report: Report) -> Tone:
    return "good" if report.severity == NOTE else tone_of(report.severity)
