"""From a Remap, Export or Fix button to a saved file."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

from ckptscope.base.errors import Cancelled, CkptscopeError, DestinationExists
from ckptscope.base.text import counted, format_bytes
from ckptscope.loading.results import Comparison
from ckptscope.model.checkpoint import SUFFIXES
from ckptscope.model.devices import is_accelerator
from ckptscope.model.repairs import Fix, Repairs
from ckptscope.saving.results import SaveResult
from ckptscope.service import requests
from ckptscope_gui.desk import Desk
from ckptscope_gui.dialogs.base import confirm
from ckptscope_gui.dialogs.files import choose_destination
from ckptscope_gui.dialogs.saving import ExportDialog, MappingDialog, PlanDialog, SaveDialog, SaveRequest, remarks_of
from ckptscope_gui.document import Document
from ckptscope_gui.theme import Tone

_SHOWN_REMARKS = 3


def _suggested_name(file: requests.Opened, request: SaveRequest) -> str:
    is_folder = file.summary.is_folder
    stem, suffix = (file.summary.name, "") if is_folder else os.path.splitext(file.summary.name)
    if isinstance(request, requests.Export) and request.repairs.format == "huggingface":
        return f"{stem}-hf"
    if isinstance(request, requests.Export):
        return f"{stem}-fixed{'.safetensors' if request.as_safetensors else '.pth'}"
    if (suffix not in SUFFIXES or suffix == ".safetensors") and not is_folder:
        stem, suffix = file.summary.name, ".pth"
    if request.device_map:
        return f"{stem}-planned{suffix}"
    targets = {request.to} if request.to else set((request.mapping or {}).values())
    return f"{stem}-{targets.pop().replace(':', '') if len(targets) == 1 else 'remapped'}{suffix}"


def _has_a_choice(devices: tuple[str, ...], target: str) -> bool:
    """One GPU and the CPU, on their way to the CPU, leave nothing to choose."""
    return len(devices) > 1 and (target != "cpu" or len(list(filter(is_accelerator, devices))) > 1)


class SaveFlow:
    """Saves a copy of one document. The save itself is the connection's job, so it outlives the document."""

    def __init__(self, desk: Desk, document: Document) -> None:
        self._desk, self._document = desk, document
        self._connection, self._message = desk.connection, desk.message

    def remap(self, target: str, ask_per_device: bool = True) -> None:
        file = self._document.file
        if file.no_remap:
            self.export(Repairs(to=target), file.no_remap)
        elif self._document.edits.current:
            self.export(Repairs(to=target), "A remap would lose your edits, so this export moves the tensors instead.")
        elif ask_per_device and _has_a_choice(file.named_devices, target):
            self._ask(MappingDialog(self._desk, self._document, target))
        else:
            request = requests.Remap(file.handle, None, target)
            previewed = functools.partial(self._previewed, request)
            self._document.ask("preview", request, previewed, label="Checking the remap")

    def remap_by_plan(self, planned: Comparison) -> None:
        """An export cannot follow a plan, so what a remap cannot do is refused."""
        assert planned.plan
        if self._document.file.no_remap:
            advice = "To load it by the plan, use Copy device_map."
            self._message.say(
                "warning", f"This file cannot be saved by a plan. {self._document.file.no_remap} {advice}"
            )
        elif self._document.edits.current:
            self._message.say("warning", "A remap would lose your edits; export them first, and remap that copy.")
        else:
            self._ask(PlanDialog(self._desk, self._document, planned.plan, planned.dtype))

    def _previewed(self, request: requests.Remap, preview: SaveResult) -> None:
        if not preview.changes_nothing:
            self._choose(request)
            return
        why = f"{preview.stayed[0]}." if preview.stayed else "The file is already there; choose another Target."
        text = f"A remap to {request.to} would change nothing. {why}"
        self._message.say("note", text, "Save a Copy Anyway…", lambda: self._choose(request))

    def export(self, repairs: Repairs, lead: str = "") -> None:
        self._ask(ExportDialog(self._desk, self._document, repairs, lead))

    def fix(self, fix: Fix) -> None:
        if fix.needs_export:
            self.export(fix.repairs)
        else:
            self.remap(fix.repairs.to or "cpu", ask_per_device=False)

    def _ask(self, dialog: SaveDialog) -> None:
        dialog.accepted.connect(lambda: self._choose(dialog.request()))
        dialog.open()

    def _choose(self, request: SaveRequest) -> None:
        if self._connection.jobs.is_running("save"):
            self._message.say("warning", "Another save is still running; wait for it, or cancel it.")
            return

        def chosen(path: str) -> None:
            self._save(replace(request, destination=path))

        file = self._document.file
        choose_destination(self._desk, self._connection, file.folder, _suggested_name(file, request), chosen)

    def _save(self, request: SaveRequest) -> None:
        def failed(error: CkptscopeError) -> None:
            if isinstance(error, Cancelled):
                self._message.say("note", "Saving was cancelled; nothing was changed.")
            elif not isinstance(error, DestinationExists):
                self._connection.jobs.report(error)
            elif self._may_replace(request.destination or ""):
                self._save(replace(request, force=True))

        if self._document.is_closed or self._document.file.handle != request.handle:
            self._message.say("warning", "Another file was opened meanwhile, so nothing was saved; open yours again.")
            return
        self._message.hide()
        self._connection.ask("save", request, functools.partial(self._saved, request), label="Saving", on_error=failed)

    def _open_at(self, path: str) -> Document | None:
        """The open document whose file is `path`."""
        for document in self._desk.workspaces:
            if os.path.normpath(path) == os.path.normpath(document.file.summary.location):
                return document
        return None

    def _may_replace(self, path: str) -> bool:
        what = (
            "is the file that you opened. Replace the original" if self._open_at(path) else "already exists. Replace it"
        )
        return confirm(self._desk, "Replace the File?", f"{path} {what}? That cannot be undone.", "Replace")

    def _saved(self, request: SaveRequest, result: SaveResult) -> None:
        path = result.destination
        if isinstance(request, requests.Export) and not self._document.is_closed:
            self._document.edits.mark_saved(request.row_edits)
        lines = [f"Saved {path} ({counted(result.tensors, 'tensor')}, {format_bytes(result.size)})."]
        if isinstance(request, requests.Export) and request.as_safetensors != path.lower().endswith(".safetensors"):
            lines.append(f"It is a {'torch' if request.as_safetensors else 'safetensors'} file, as its name says.")
        notable = [remark.line for remark in (*result.notes, *result.stayed)]
        shown = lines + notable[:_SHOWN_REMARKS]
        if len(notable) > _SHOWN_REMARKS:
            shown.append("Copy Details has the rest.")
        tone: Tone = "warning" if any(remark.is_warning for remark in result.notes) else "good"
        details = "\n".join(lines + remarks_of(result))
        say = functools.partial(self._message.say, tone, "\n".join(shown), details=details)
        if replaced := self._open_at(path):
            if replaced.may_lose_edits("Reload"):
                replaced.reload(then=say)
            else:
                say()
        else:
            say("Open the Copy", lambda: self._desk.open_checkpoint(path, then=say))
