"""The selected run: its name, what it teaches, and its picture, numbers, code or notes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from PySide6.QtCore import QSignalBlocker, Qt, Signal
from PySide6.QtGui import QResizeEvent, QTextCursor
from PySide6.QtWidgets import QFrame, QStackedWidget, QTabBar

from ckptscope.base.text import shorten
from ckptscope.loading.reports import step_columns
from ckptscope_gui.actions import Actions
from ckptscope_gui.code_editor import CodeEditor
from ckptscope_gui.copying import code_font
from ckptscope_gui.habits import ASPECTS, SCRIPT_ASPECTS, Aspect
from ckptscope_gui.jobs import Jobs
from ckptscope_gui.memory import wording
from ckptscope_gui.memory.board import Entry
from ckptscope_gui.memory.gpu_offer import GpuOffer, SizeBox
from ckptscope_gui.memory.scene import Scene
from ckptscope_gui.memory.script_columns import findings_by_step, line_of
from ckptscope_gui.memory.script_findings import ScriptFindings
from ckptscope_gui.memory.traces import Point
from ckptscope_gui.plotting import when_plots_are_ready
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import OneLine, Table, Text, column, holder, named, plain_tip, row, scaled_font, text_view

if TYPE_CHECKING:
    from ckptscope_gui.memory.picture import RunPicture

# In a lower panel, the curves need the line more.
_LINES_FOR_FACTS = 19


class RunPanel(QFrame):
    """`prediction_asked` carries a GPU's size, as the user gave it."""

    prediction_asked = Signal(str)
    changed = Signal()

    def __init__(self, jobs: Jobs, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self.setObjectName("panel")
        self._theme = theme
        self._entry: Entry | None = None
        self._ghost: Entry | None = None
        self._can_predict = False
        self.scene: Scene | None = None
        self.picture: RunPicture | None = None
        self.name, self.title, self.lesson = Text(wrap=False), OneLine(muted=True), Text()
        self.name.setFont(scaled_font(self, 1.1, bold=True))
        self.facts = OneLine(muted=True)
        self.aspects = named(QTabBar(drawBase=False, expanding=False, usesScrollButtons=False), "Show the run")
        for aspect in ASPECTS:
            self.aspects.addTab(aspect)
        self.pin_button = actions.button("pin_run")
        self.pin_button.setFlat(True)
        self.offer, self.size_box = GpuOffer(theme), SizeBox()
        self.sizer = holder(row(Text("GPU size", muted=True, wrap=False), self.size_box))
        self.steps, self.code, self.notes = Table("Steps"), CodeEditor("Code", read_only=True), text_view("Notes")
        self.findings, self.output = ScriptFindings(theme), text_view("Output")
        self.output.setFont(code_font(self))
        self.output.setPlaceholderText("It has printed nothing.")
        self._output_shown = ""
        self.run_button, self.edit_button = actions.button("run_code", "Run"), actions.button("edit_code", "Edit…")
        self.remove_button = actions.button("remove_code", "Remove")
        for each in (self.run_button, self.edit_button, self.remove_button):
            each.setStyleSheet("padding: 2px 10px;")
        self.run_button.setProperty("primary", True)
        self._script_buttons = holder(row(self.run_button, self.edit_button, self.remove_button))
        self._drawing = column(self.offer)
        self._pages = QStackedWidget()
        for page in (holder(self._drawing), self.steps, self.code, self.findings, self.output, self.notes):
            self._pages.addWidget(page)
        heading = row(self.name, self.title, self._script_buttons, self.pin_button, self.aspects, grow=self.title)
        heading.setSpacing(8)
        footer = row(self.facts, self.sizer, grow=self.facts)
        footer.setAlignment(self.sizer, Qt.AlignmentFlag.AlignRight)
        self.setLayout(layout := column(heading, self.lesson, self._pages, footer, grow=self._pages))
        layout.setContentsMargins(8, 2, 8, 4)
        layout.setSpacing(4)
        self.aspects.currentChanged.connect(self._refresh)
        self.aspects.currentChanged.connect(self.changed)
        self.offer.asked.connect(self.prediction_asked)
        self.size_box.chosen.connect(self.prediction_asked)
        when_plots_are_ready(jobs, "plots", self._add_picture)

    @property
    def aspect(self) -> Aspect:
        return ASPECTS[self.aspects.currentIndex()]

    def show_aspect(self, aspect: Aspect) -> None:
        self.aspects.setCurrentIndex(ASPECTS.index(aspect))

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.facts.setVisible(self.height() >= _LINES_FOR_FACTS * self.fontMetrics().height())

    def _add_picture(self) -> None:
        from ckptscope_gui.memory.picture import RunPicture

        self.picture = RunPicture(self._theme)
        self.picture.pointed.connect(self._read_out)
        self._drawing.insertWidget(0, self.picture, 1)
        self._refresh()

    def _read_out(self, point: Point | None) -> None:
        if entry := self._entry:
            self.facts.setText(wording.readout(entry, point) if point else wording.facts_of(entry))

    def show_run(self, entry: Entry | None, ghost: Entry | None, *, can_predict: bool) -> None:
        self._entry, self._ghost, self._can_predict = entry, ghost, can_predict
        self._refresh()

    def _refresh(self) -> None:
        entry = self._entry
        self._offer_aspects(entry)
        self.scene = Scene(entry, self._ghost, "time" if self.aspect == "By time" else "step") if entry else None
        if self.picture:
            self.picture.show_scene(self.scene)
        self.name.setText(entry.run.strategy if entry else "")
        self.title.setText(wording.title_of(entry) if entry else "")
        self.lesson.setText(_first_lines(wording.lesson_of(entry)) if entry else "")
        self.lesson.setVisible(bool(self.lesson.text()) or not (entry and entry.origin == "unrun"))
        self.facts.setText(wording.facts_of(entry) if entry else "")
        self.offer.setVisible(self._can_predict and self.scene is not None and not self.scene.has_gpu)
        has_size = entry is not None and entry.origin == "predicted" and len(entry.group.comparison.gpus) == 1
        self.sizer.setVisible(self._can_predict and has_size)
        if entry:
            self.size_box.show_size(entry.group.comparison.device_free_bytes)
            has_times = not any(each and each.is_predicted for each in (entry, self._ghost))
            self.aspects.setTabToolTip(ASPECTS.index("By time"), "" if has_times else "A prediction has no times.")
            self._show_page(entry)

    def _offer_aspects(self, entry: Entry | None) -> None:
        """Only the user's code has findings and output, and until it has run there is nothing but the code."""
        is_script, is_unrun = bool(entry and entry.script), bool(entry and entry.origin == "unrun")
        count = len(entry.run.findings) if entry else 0
        with QSignalBlocker(self.aspects):
            if not is_script and self.aspect in SCRIPT_ASPECTS:
                self.aspects.setCurrentIndex(0)
            for at in map(ASPECTS.index, SCRIPT_ASPECTS):
                if self.aspects.isTabVisible(at) != is_script:
                    self.aspects.setTabVisible(at, is_script)
        self.aspects.setTabText(ASPECTS.index("Findings"), f"Findings ({count})" if count else "Findings")
        self._script_buttons.setVisible(is_script)
        self.aspects.setVisible(not is_unrun)
        self.pin_button.setVisible(not is_unrun)

    def _show_page(self, entry: Entry) -> None:
        if self.aspect == "Code" or entry.origin == "unrun":
            self._show_code(entry)
            self._pages.setCurrentWidget(self.code)
        elif self.aspect == "Numbers":
            self._show_steps(entry)
            self._pages.setCurrentWidget(self.steps)
        elif self.aspect == "Findings":
            self.findings.show_run(entry.run)
            self._pages.setCurrentWidget(self.findings)
        elif self.aspect == "Output":
            self._show_output(entry.run.output)
            self._pages.setCurrentWidget(self.output)
        elif self.aspect == "Notes":
            if self.notes.toPlainText() != (notes := wording.notes_of(entry)):
                self.notes.setPlainText(notes)
            self._pages.setCurrentWidget(self.notes)
        else:
            self._pages.setCurrentIndex(0)

    def _show_code(self, entry: Entry) -> None:
        run = entry.run
        marked = ["" if run.status == "done" else run.last_step, *findings_by_step(run)]
        lines = [number for name in marked if (number := line_of(run, name))]
        if self.code.source() != run.code:
            self.code.setPlainText(run.code)
            self.code.go_to_line(lines[0] if lines else 1)
        self.code.mark_lines(dict.fromkeys(lines, self._theme.colors.error))

    def _show_output(self, output: str) -> None:
        """Follows the end, unless the user has scrolled up."""
        if output == self._output_shown:
            return
        self._output_shown, bar = output, self.output.verticalScrollBar()
        place = None if bar.value() == bar.maximum() else bar.value()
        self.output.setPlainText(wording.as_on_a_terminal(output))
        if place is None:
            self.output.moveCursor(QTextCursor.MoveOperation.End)
        bar.setValue(bar.maximum() if place is None else place)

    def _show_steps(self, entry: Entry) -> None:
        columns, steps = (
            step_columns(entry.is_predicted, entry.uses_gpu, entry.gpus if len(entry.gpus) > 1 else ()),
            entry.run.steps,
        )
        if entry.script:
            columns = {"Step": columns["Step"], "Code": lambda step: shorten(" ".join(step.code.split()), 48)} | columns
        self.steps.left = 2 if entry.script else 1
        self.steps.show_rows(list(columns), [[text(step) for text in columns.values()] for step in steps], stretch=())
        for item, step in zip(self.steps.items(), steps, strict=True):
            item.setToolTip(0, plain_tip(step.code))


def _first_lines(text: str) -> str:
    """torch's own messages run long. The whole of one is under Notes."""
    return shorten(" ".join(text.split()), 260)
