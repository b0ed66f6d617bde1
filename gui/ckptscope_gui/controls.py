"""The controls of the main job: target, strategy, and the buttons that load and remap."""

from __future__ import annotations

from PySide6.QtCore import QSignalBlocker, Signal
from PySide6.QtWidgets import QComboBox, QLayout, QWidget

from ckptscope.base.text import format_bytes, printable
from ckptscope.model.devices import USUAL_TARGETS, canonical, gpus_of, kind_of, parse_targets
from ckptscope_gui.actions import Actions
from ckptscope_gui.document import Document
from ckptscope_gui.memory.compare_menu import strategies_button
from ckptscope_gui.strategy_box import StrategyBox
from ckptscope_gui.widgets import STRETCH, Text, row

_SEPARATOR = " · "
_SEVERAL = "Several GPUs…"
_SPACING = 6
# A box's padding and arrow.
_BOX_CHROME = 40


class TargetBox(QComboBox):
    """The devices that were found, those that the file names, and whatever is typed."""

    several_asked = Signal()

    def __init__(self, document: Document) -> None:
        super().__init__(editable=True)
        self.setAccessibleName("Target device")
        self._document, self._is_brief = document, False
        self.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
        self.setCompleter(None)  # type: ignore[arg-type]
        self.setToolTip("Choose or type any device, even one that this machine lacks, or several: cuda:0,cuda:1.")
        self.activated.connect(self._on_activated)
        self.setEditText(document.connection.habits.target)
        self.refresh()
        document.connection.machine_changed.connect(self.refresh)
        document.reloaded.connect(self.refresh)
        self.currentTextChanged.connect(self._tell_document)
        self._tell_document()

    def _on_activated(self, at: int) -> None:
        if device := self.itemData(at):
            self.set_device(device)
        else:
            self.set_device(self._document.target)
            self.several_asked.emit()

    def _tell_document(self) -> None:
        if self.currentText() != _SEVERAL:
            self._document.set_target(self.typed())

    def typed(self) -> str:
        """The device's name as it stands, without the words that describe it."""
        return self.currentText().partition(_SEPARATOR)[0]

    def device(self) -> str:
        """The chosen device, or several joined by commas. Raises UsageError for a typo."""
        return parse_targets(self.typed())

    def set_device(self, device: str) -> None:
        if (at := self.findData(device)) >= 0:
            self.setCurrentIndex(at)
        self.setEditText(self._fitted(self.itemText(at)) if at >= 0 else device)
        if editor := self.lineEdit():
            editor.setCursorPosition(0)

    def _fitted(self, text: str) -> str:
        """Leaves out the words that do not fit whole: the device's title first, and then its free memory."""
        words, room = text.split(_SEPARATOR), self.width_needed(brief=self._is_brief) - _BOX_CHROME
        while len(words) > 1 and self.fontMetrics().horizontalAdvance(_SEPARATOR.join(words)) > room:
            del words[1]
        return _SEPARATOR.join(words)

    def set_brief(self, brief: bool) -> None:
        """A brief box leaves the words that describe a device to its list."""
        self.setFixedWidth(self.width_needed(brief=brief))
        if brief != self._is_brief:
            self._is_brief = brief
            self.refresh()

    def width_needed(self, *, brief: bool) -> int:
        samples = (
            ["cuda:0,cuda:1" if "," in self.typed() else "cuda:00"]
            if brief
            else ["cuda:0 · not on this machine", "cuda:0 · torch cannot use it"]
        )
        return max(map(self.fontMetrics().horizontalAdvance, samples)) + _BOX_CHROME

    def refresh(self) -> None:
        machine, file = self._document.connection.machine, self._document.file
        typed = self.typed() or "cpu"
        entries = {"cpu": ["cpu"]}
        for device in machine.devices if machine else ():
            words = entries[device.name] = [device.name]
            if device.name != "cpu":
                words.append(device.title)
            if device.free is not None:
                words.append(f"{format_bytes(device.free)} free")
        gpus = gpus_of(",".join(entries))
        if len(alike := [gpu for gpu in gpus if kind_of(gpu) == kind_of(gpus[0])]) > 1:
            entries[",".join(alike)] = [",".join(alike), f"over {len(alike)} GPUs"]
        for name in (*map(canonical, file.named_devices[:16]), *USUAL_TARGETS):
            if machine is None:
                entries.setdefault(name, [name])
            elif (problem := machine.why_no(name)) and problem.hides_gpu:
                entries.setdefault(name, [name, "torch cannot use it"])
            else:
                entries.setdefault(name, [name, "not on this machine"])
        # The device stays the same, so nobody need hear of the texts that the box passes through.
        with QSignalBlocker(self):
            self.clear()
            for name, words in entries.items():
                self.addItem(printable(_SEPARATOR.join(words)), name)
            self.addItem(_SEVERAL)
            self.set_device(typed)

    def showPopup(self) -> None:
        self.view().setMinimumWidth(self.view().sizeHintForColumn(0) + 24)
        super().showPopup()


class Controls(QWidget):
    """Belongs to one workspace, but is shown in the window's top row."""

    def __init__(self, document: Document, actions: Actions, parent: QWidget) -> None:
        super().__init__(parent)
        self._habits = document.connection.habits
        self.target, self.strategy = TargetBox(document), StrategyBox(document)
        self.load_button, self.compare_button = actions.button("load"), actions.button("compare")
        self.strategies_button = strategies_button(actions)
        self.options_button = actions.tool_button("load_options", "Load options")
        self.remap_button = actions.button("remap")
        self.remap_button.setProperty("primary", True)
        self._captions = Text("Target", muted=True, wrap=False), Text(" Strategy", muted=True, wrap=False)
        self._parts = (
            self._captions[0],
            self.target,
            self._captions[1],
            self.strategy,
            self.load_button,
            self.compare_button,
            self.strategies_button,
            self.options_button,
            self.remap_button,
        )
        self.setLayout(layout := row(*self._parts[:-1], STRETCH, self.remap_button))
        layout.setSpacing(_SPACING)
        layout.setSizeConstraint(QLayout.SizeConstraint.SetNoConstraint)
        self.target.currentTextChanged.connect(self._note_target)
        self.target.several_asked.connect(actions["choose_gpus"].trigger)

    def width_needed(self, *, brief: bool) -> int:
        widths = {part: part.sizeHint().width() for part in self._parts if not brief or part not in self._captions}
        widths[self.target] = self.target.width_needed(brief=brief)
        return sum(widths.values()) + _SPACING * (len(widths) - 1)

    def set_brief(self, brief: bool) -> None:
        self.target.set_brief(brief)
        for caption in self._captions:
            caption.setVisible(not brief)

    def focus_target(self) -> None:
        self.target.setFocus()
        if editor := self.target.lineEdit():
            editor.selectAll()

    def _note_target(self) -> None:
        self._habits.target = self.target.typed()
