"""The two save dialogs, each with a live preview: devices one by one, and repairs."""

from __future__ import annotations

from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QCheckBox, QComboBox, QGridLayout, QLineEdit, QWidget

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.text import counted, format_bytes, listed, printable
from ckptscope.loading.results import DevicePlan
from ckptscope.model.devices import USUAL_TARGETS, parse_target
from ckptscope.model.dtypes import CAST_TARGETS
from ckptscope.model.repairs import DEFAULT_SHARD_SIZE, Repairs
from ckptscope.saving.results import SaveResult
from ckptscope.service import requests
from ckptscope_gui.dialogs.base import FormDialog
from ckptscope_gui.dialogs.patterns import PatternBox
from ckptscope_gui.document import Document
from ckptscope_gui.widgets import Table, Text, scaled_font, text_view
from ckptscope_gui.wording import without_flags

SaveRequest = requests.Remap | requests.Export
_AS_SAVED, _UNCHANGED = "as saved", "unchanged"
_FORMATS = {
    "torch": ".pth",
    "safetensors": ".safetensors",
    "huggingface": "Hugging Face folder",
    "legacy": ".pth for torch before 1.6",
}
# A file's name can ask for these, so the name that is chosen after the dialog decides between them.
_BY_NAME = ("torch", "safetensors")
_LEFT_OUT, _MOST_DROPS_LISTED = "(left out)", 100
# On a lower screen, such as 1080 pixels at a scale of 2, the preview gives up lines so that the buttons show.
_ROOMY_SCREEN = 720


def remarks_of(result: SaveResult) -> list[str]:
    lines = (*map(str, result.moves), *(remark.line for remark in result.remarks))
    return [printable(without_flags(line)) for line in lines]


class SaveDialog(FormDialog):
    """`request` gives what to save, without a destination: as it is, that asks for a preview."""

    def __init__(self, parent: QWidget, document: Document, title: str) -> None:
        super().__init__(parent, title, "Save…", 760)
        self._document, self.file = document, document.file
        self.totals = Text("Working out the copy…")
        self.totals.setFont(scaled_font(self, 1, bold=True))
        self.remarks = text_view("What will change")
        self.is_roomy = self.screen().availableGeometry().height() >= _ROOMY_SCREEN
        lines = 8 if self.is_roomy else 4
        self.remarks.setFixedHeight(lines * self.fontMetrics().height())
        self.body.insertWidget(1, self.totals)
        self.body.insertWidget(2, self.remarks)
        self._pause = QTimer(self, singleShot=True, interval=120)
        self._pause.timeout.connect(self._ask_for_preview)
        self._pause.start()
        self.finished.connect(self._stop_previews)
        document.reloaded.connect(self.reject)
        document.closed.connect(self.reject)
        self.accept_button.setFocus()

    def request(self) -> SaveRequest:
        raise NotImplementedError

    def changed(self) -> None:
        self._pause.start()

    def _stop_previews(self) -> None:
        self._pause.stop()
        self._document.jobs.abandon("preview")

    def _ask_for_preview(self) -> None:
        try:
            self._document.ask("preview", self.request(), self.show_preview, on_error=self.refuse)
        except CkptscopeError as error:
            self._document.jobs.abandon("preview")
            self.refuse(error)

    def refuse(self, error: CkptscopeError) -> None:
        self.complain(error)
        self.totals.setText("These options cannot be saved.")
        self.remarks.clear()
        self.accept_button.setEnabled(False)

    def show_preview(self, result: SaveResult) -> None:
        before = self.file.summary
        self.complain(None)
        self.accept_button.setEnabled(True)
        self.totals.setText(
            f"{counted(before.tensor_count, 'tensor')}, {format_bytes(before.file_bytes)}  →  "
            f"{counted(result.tensors, 'tensor')}, about {format_bytes(result.size)}"
        )
        if result.changes_nothing:
            self.totals.setText("This remap would change nothing.")
        self.remarks.setPlainText("\n".join(f"• {line}" for line in remarks_of(result)) or "Nothing else changes.")

    def commit(self) -> None:
        self.request()

    def device_box(self, choices: list[str], current: str) -> QComboBox:
        box, machine = QComboBox(editable=True), self._document.connection.machine
        found = [device.name for device in machine.devices] if machine else []
        box.addItems(list(dict.fromkeys([*choices, "cpu", *found, *USUAL_TARGETS])))
        box.setCurrentText(current)
        box.currentTextChanged.connect(self.changed)
        return box


class MappingDialog(SaveDialog):
    def __init__(self, parent: QWidget, document: Document, target: str) -> None:
        super().__init__(parent, document, "Remap Device by Device")
        self.form.addRow(Text("This file names several devices. Choose where each should go."))
        self.form.addRow(Text("Saved on", muted=True), Text("Goes to", muted=True))
        self.targets = {device: self.device_box([device], target) for device in self.file.named_devices}
        for device, box in self.targets.items():
            self.add(printable(device).replace("&", "&&").replace("<", "‹"), box)

    def request(self) -> SaveRequest:
        mapping = {old: parse_target(box.currentText()) for old, box in self.targets.items()}
        return requests.Remap(self.file.handle, None, None, mapping)


class PlanDialog(SaveDialog):
    def __init__(self, parent: QWidget, document: Document, plan: DevicePlan, dtype: str | None) -> None:
        super().__init__(parent, document, "Remap by the Plan")
        self._plan = plan
        self.form.addRow(Text(f"torch.load will put the copy's weights on {listed(list(plan.shares), 9)}, as planned."))
        if dtype:
            warning = f"The plan is for {dtype}, and a remap casts nothing: as they are saved, the weights may not fit."
            self.form.addRow(Text(warning, error=True))
        self.rest = self.device_box([_AS_SAVED], "cpu")
        self.add("The rest goes to", self.rest, "All that is not the model's, such as an optimizer's state.")

    def request(self) -> SaveRequest:
        rest = None if self.rest.currentText() == _AS_SAVED else parse_target(self.rest.currentText())
        return requests.Remap(self.file.handle, None, rest, device_map=self._plan.file_map)


class ExportDialog(SaveDialog):
    def __init__(self, parent: QWidget, document: Document, repairs: Repairs, lead: str = "") -> None:
        super().__init__(parent, document, "Repair and Export")
        self._tie = repairs.tie
        self.patterns = PatternBox(repairs.key_edits)
        self.patterns.textChanged.connect(self.changed)
        self.device = self.device_box([_AS_SAVED], repairs.to or _AS_SAVED)
        self.select = QComboBox(editable=True)
        self.select.addItems(["", *self.file.parts])
        self.select.setCurrentText(repairs.select)
        if editor := self.select.lineEdit():
            editor.setPlaceholderText("everything")
        self.strip, self.prefix = (
            QLineEdit(repairs.strip_prefix),
            QLineEdit(repairs.add_prefix),
        )
        self.dtype, self.format = QComboBox(), QComboBox()
        self.dtype.addItems([_UNCHANGED, *CAST_TARGETS])
        self.dtype.setCurrentText(repairs.dtype or _UNCHANGED)
        for name, text in _FORMATS.items():
            if name in _BY_NAME or self.file.edits_keys:
                self.format.addItem(text, name)
        self.format.setCurrentIndex(max(self.format.findData(repairs.format), 0))
        self.shard_size = QLineEdit(repairs.max_shard_size or "", placeholderText=DEFAULT_SHARD_SIZE)
        self._shard_label = Text("Largest shard", wrap=False)
        self.switches = {
            field: QCheckBox(text)
            for field, text in {
                "portable": "Portable: loads with default torch.load",
                "state_dict": "Turn models into state dicts",
                "drop_optimizer": "Drop the optimizer",
                "compact": "Compact views",
                "salvage": "Salvage what is whole",
            }.items()
        }
        if self.file.summary.schemes or repairs.dequantize:
            self.switches["dequantize"] = QCheckBox("Dequantize: decode into plain weights")
        self.names = Table("Keys before and after", left=2)
        self._lay_out(lead)
        self._offer_shard_size()
        self.format.currentIndexChanged.connect(self._offer_shard_size)
        for box in (self.select, self.dtype, self.format):
            box.currentTextChanged.connect(self.changed)
        for line in (self.strip, self.prefix, self.shard_size):
            line.textChanged.connect(self.changed)
        for field, switch in self.switches.items():
            switch.setChecked(getattr(repairs, field))
            switch.toggled.connect(self.changed)

    def _lay_out(self, lead: str) -> None:
        if summary := self._document.edits.summary:
            lead = f"{lead} With your edits in the tree: {summary}.".strip()
        if lead:
            self.form.addRow(Text(lead))
        grid = QGridLayout()
        fields = {"Device": self.device, "Keep only": self.select, "Strip prefix": self.strip}
        fields |= {"Add prefix": self.prefix, "Cast to": self.dtype, "Format": self.format}
        for at, (label, field) in enumerate(fields.items()):
            field.setAccessibleName(label)
            grid.addWidget(Text(label, wrap=False), at // 2, at % 2 * 2)
            grid.addWidget(field, at // 2, at % 2 * 2 + 1)
            grid.setColumnStretch(at % 2 * 2 + 1, 1)
        shard_row = len(fields) // 2
        self.shard_size.setAccessibleName("Largest shard")
        grid.addWidget(self._shard_label, shard_row, 2)
        grid.addWidget(self.shard_size, shard_row, 3)
        patterns_row = shard_row + 1
        if self.file.edits_keys:
            grid.addWidget(Text("Patterns", wrap=False), patterns_row, 0)
            grid.addWidget(self.patterns, patterns_row, 1, 1, 3)
        for at, switch in enumerate(self.switches.values(), 2 * (patterns_row + 1)):
            grid.addWidget(switch, at // 2, at % 2 * 2, 1, 2)
        grid.setHorizontalSpacing(12)
        self.form.addRow(grid)
        self.body.insertWidget(2, self.names, 1)
        self.names.setMinimumHeight(150 if self.is_roomy else 90)
        self.names.setTextElideMode(Qt.TextElideMode.ElideMiddle)

    def _offer_shard_size(self) -> None:
        for widget in (self._shard_label, self.shard_size):
            widget.setVisible(self.format.currentData() == "huggingface")

    def request(self) -> SaveRequest:
        device, dtype = self.device.currentText().strip(), self.dtype.currentText()
        format = self.format.currentData()
        repairs = Repairs(
            to=None if device in (_AS_SAVED, "") else parse_target(device),
            select=self.select.currentText().strip(),
            strip_prefix=self.strip.text().strip(),
            add_prefix=self.prefix.text().strip(),
            dtype=None if dtype == _UNCHANGED else dtype,
            rename=self.patterns.edits(),
            drop=(),
            tie=self._tie,
            format=None if format in _BY_NAME else format,
            max_shard_size=(self.shard_size.text().strip() or None) if format == "huggingface" else None,
            **{field: switch.isChecked() for field, switch in self.switches.items()},
        )
        return requests.Export(
            self.file.handle,
            None,
            repairs,
            as_safetensors=format == "safetensors",
            row_edits=self._document.edits.for_request(),
        )

    def refuse(self, error: CkptscopeError) -> None:
        super().refuse(error)
        self.names.clear()

    def show_preview(self, result: SaveResult) -> None:
        super().show_preview(result)
        dropped = [(edit.key, _LEFT_OUT) for edit in self._document.edits.current.values() if edit.label is None]
        rows = [*dropped[:_MOST_DROPS_LISTED], *result.renamed]
        self.names.show_rows(("Key now", "Key in the copy"), rows, stretch=(0, 1))
