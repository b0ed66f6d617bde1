"""The selected run: its name, what it teaches, and its picture, numbers, code or notes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QFontDatabase, QResizeEvent
from PySide6.QtWidgets import QFrame, QStackedWidget, QTabBar

from ckptscope.base.text import shorten
from ckptscope.loading.reports import step_columns
from ckptscope_gui.actions import Actions
from ckptscope_gui.habits import ASPECTS, Aspect
from ckptscope_gui.jobs import Jobs
from ckptscope_gui.memory import wording
from ckptscope_gui.memory.board import Entry
from ckptscope_gui.memory.gpu_offer import GpuOffer, SizeBox
from ckptscope_gui.memory.scene import Scene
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
        self.steps, self.code, self.notes = Table("Steps"), text_view("Code"), text_view("Notes")
        self.code.setFont(QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont))
        self._drawing = column(self.offer)
        self._pages = QStackedWidget()
        for page in (holder(self._drawing), self.steps, self.code, self.notes):
            self._pages.addWidget(page)
        heading = row(self.name, self.title, self.pin_button, self.aspects, grow=self.title)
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
        self.scene = Scene(entry, self._ghost, "time" if self.aspect == "By time" else "step") if entry else None
        if self.picture:
            self.picture.show_scene(self.scene)
        self.name.setText(entry.run.strategy if entry else "")
        self.title.setText(wording.title_of(entry) if entry else "")
        self.lesson.setText(_first_lines(wording.lesson_of(entry)) if entry else "")
        self.facts.setText(wording.facts_of(entry) if entry else "")
        self.offer.setVisible(self._can_predict and self.scene is not None and not self.scene.has_gpu)
        has_size = entry is not None and entry.origin == "predicted" and len(entry.group.comparison.gpus) == 1
        self.sizer.setVisible(self._can_predict and has_size)
        if entry:
            self.size_box.show_size(entry.group.comparison.device_free_bytes)
            has_times = not any(each and each.is_predicted for each in (entry, self._ghost))
            self.aspects.setTabToolTip(ASPECTS.index("By time"), "" if has_times else "A prediction has no times.")
            self._show_page(entry)

    def _show_page(self, entry: Entry) -> None:
        if self.aspect == "Numbers":
            self._show_steps(entry)
            self._pages.setCurrentWidget(self.steps)
        elif self.aspect in ("Code", "Notes"):
            editor, text = (
                (self.code, entry.run.code) if self.aspect == "Code" else (self.notes, wording.notes_of(entry))
            )
            if editor.toPlainText() != text:
                editor.setPlainText(text)
            self._pages.setCurrentWidget(editor)
        else:
            self._pages.setCurrentIndex(0)

    def _show_steps(self, entry: Entry) -> None:
        columns, steps = step_columns(entry.is_predicted, entry.group.comparison.uses_gpu), entry.run.steps
        self.steps.show_rows(list(columns), [[text(step) for text in columns.values()] for step in steps], stretch=())
        for item, step in zip(self.steps.items(), steps, strict=True):
            item.setToolTip(0, plain_tip(step.code))


def _first_lines(text: str) -> str:
    """torch's own messages run long. The whole of one is under Notes."""
    return shorten(" ".join(text.split()), 260)
