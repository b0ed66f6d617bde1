"""Remap and export of several checkpoints: the options, the job, and the report on each."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PySide6.QtWidgets import QCheckBox, QComboBox, QLineEdit

from ckptscope.base.errors import Cancelled, UsageError
from ckptscope.base.text import counted, format_bytes, listed, printable
from ckptscope.model.devices import USUAL_TARGETS, parse_target
from ckptscope.model.dtypes import CAST_TARGETS
from ckptscope.model.repairs import FORMATS, Repairs
from ckptscope.runs.results import Copy, RunCheckpoint
from ckptscope.service import run_requests
from ckptscope_gui.desk import Desk
from ckptscope_gui.dialogs.base import FormDialog
from ckptscope_gui.dialogs.files import choose_existing
from ckptscope_gui.dialogs.reports import TextDialog
from ckptscope_gui.dialogs.saving import remarks_of
from ckptscope_gui.run.followed import FollowedRun
from ckptscope_gui.theme import Tone
from ckptscope_gui.widgets import Text, button, named, row
from ckptscope_gui.wording import without_flags

_AS_SAVED, _UNCHANGED = "as saved", "unchanged"
_SWITCHES = {
    "drop_optimizer": "Drop the optimizer",
    "portable": "Portable: loads with default torch.load",
    "state_dict": "Turn models into state dicts",
    "salvage": "Salvage what is whole",
    "dequantize": "Dequantize",
}


def _box(choices: Sequence[str], *, editable: bool = False) -> QComboBox:
    box = QComboBox(editable=editable)
    box.addItems(list(dict.fromkeys(choices)))
    return box


class CopiesDialog(FormDialog):
    """Starts the save when it is accepted. The save is the connection's job, so it outlives the run's tab."""

    def __init__(self, desk: Desk, run: FollowedRun, chosen: Sequence[RunCheckpoint], *, is_export: bool) -> None:
        unfinished = [each.name for each in chosen if each.state == "writing"]
        chosen = [each for each in chosen if each.state != "writing"]
        title = f"{'Export' if is_export else 'Remap'} {counted(len(chosen), 'Checkpoint')}"
        super().__init__(desk, title, "Save the Copies", 620)
        self._desk, self._run, self._is_export = desk, run, is_export
        self._names = tuple(each.name for each in chosen)
        found = [device.name for device in desk.connection.machine.devices] if desk.connection.machine else []
        self.device = _box([_AS_SAVED if is_export else "cpu", "cpu", *found, *USUAL_TARGETS], editable=True)
        self.select, self.strip = QLineEdit(placeholderText="everything"), QLineEdit()
        self.dtype, self.format = _box([_UNCHANGED, *CAST_TARGETS]), _box(FORMATS)
        self.switches = {field: QCheckBox(text) for field, text in _SWITCHES.items()}
        self.folder = named(QLineEdit(f"{run.path}-{'exported' if is_export else 'remapped'}"), "Folder")
        self.force = QCheckBox("Replace copies that are already there")
        size = format_bytes(sum(each.size for each in chosen))
        if chosen:
            self.form.addRow(Text(f"{listed(self._names, 4)} ({size}). The originals stay as they are."))
        if unfinished:
            self.form.addRow(Text(f"Left out, since it may still be being written: {listed(unfinished)}.", error=True))
        self.accept_button.setEnabled(bool(chosen))
        self.add("Device", self.device)
        if is_export:
            self.add("Keep only", self.select, "A dotted name, such as state_dict or model.")
            for label, field in {"Strip prefix": self.strip, "Cast to": self.dtype, "Format": self.format}.items():
                self.add(label, field)
            for switch in self.switches.values():
                self.add("", switch)
        self.add("Folder", row(self.folder, button("Choose…", self._choose_folder)))
        self.add("", self.force)
        run.closed.connect(self.reject)

    def _choose_folder(self) -> None:
        choose_existing(self, self._desk.connection, "Save the Copies In", self._run.path, self.folder.setText, "")

    def request(self) -> run_requests.SaveCopies:
        typed, dtype = self.device.currentText().strip(), self.dtype.currentText()
        repairs = Repairs(to=None if self._is_export and typed in (_AS_SAVED, "") else parse_target(typed))
        if self._is_export:
            ticked: dict[str, Any] = {field: switch.isChecked() for field, switch in self.switches.items()}
            repairs = replace(
                repairs,
                select=self.select.text().strip(),
                strip_prefix=self.strip.text().strip(),
                dtype=None if dtype == _UNCHANGED else dtype,
                format=self.format.currentText(),
                **ticked,
            )
        if not (target := self.folder.text().strip()):
            raise UsageError("Name a folder for the copies.")
        return run_requests.SaveCopies(
            self._run.path, self._names, target, repairs, is_export=self._is_export, force=self.force.isChecked()
        )

    def commit(self) -> None:
        request, connection = self.request(), self._desk.connection
        if connection.jobs.is_running("save"):
            raise UsageError("Another save is still running; wait for it, or cancel it.")
        self._desk.message.hide()
        connection.ask("save", request, functools.partial(_report, self._desk, request.target), label="Saving")


def _lines(copy: Copy) -> list[str]:
    if copy.result is None:
        why = copy.error.message if copy.error else ""
        if copy.error and copy.error.code == "destination-exists":
            why = f"{copy.destination} already exists; choose another folder, or tick Replace."
        return [printable(f"{copy.name}: not saved. {without_flags(why)}")]
    saved = f"{copy.name}: saved as {copy.destination} ({format_bytes(copy.result.size)})."
    return [printable(saved), *(f"    {line}" for line in remarks_of(copy.result))]


def _report(desk: Desk, target: str, copies: tuple[Copy, ...]) -> None:
    outcomes: dict[str, list[str]] = collections.defaultdict(list)
    for copy in copies:
        if copy.result is None:
            outcomes["Cancelled" if copy.error and copy.error.code == Cancelled.code else "Not saved"].append(copy.name)
        elif any(remark.is_warning for remark in copy.result.remarks):
            outcomes["Saved with warnings"].append(copy.name)
        elif copy.result.changes_nothing:
            outcomes["Nothing to move in"].append(copy.name)
    saved = sum(copy.result is not None for copy in copies)
    sentences = [f"Saved {saved:,} of {counted(len(copies), 'checkpoint')} in {target}."]
    sentences += [f"{outcome}: {listed(names)}." for outcome, names in outcomes.items()]
    tone: Tone = "warning" if outcomes else "good"
    lead, each = " ".join(sentences), "\n".join(line for copy in copies for line in _lines(copy))

    def show_each() -> None:
        TextDialog(desk, "The Copies", lead, each).open()

    desk.message.say("error" if "Not saved" in outcomes else tone, lead, "Show Each…", show_each, details=each)
