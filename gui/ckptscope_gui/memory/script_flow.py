"""Adding, editing and running the user's own code. Only `run` runs any, and only a Run button calls it."""

from __future__ import annotations

from ckptscope.base.errors import Cancelled, CkptscopeError, UsageError
from ckptscope.loading.forecast import Forecast
from ckptscope.loading.results import Comparison, LoadOptions, RunUpdate
from ckptscope.loading.script import Script, free_name
from ckptscope.loading.tracing.results import ScriptOutput
from ckptscope.service import requests
from ckptscope_gui.desk import Desk
from ckptscope_gui.dialogs.script import ScriptDialog
from ckptscope_gui.memory.board import Entry

_WITH_TORCH = "import torch\n\nstate = torch.load(path, map_location=device)\n"
_WITH_SAFETENSORS = "from safetensors.torch import load_file\n\nstate = load_file(path, device=device)\n"
_WITH_OURS = "import ckptscope\n\nstate = ckptscope.load(path, device=device)\n"
_FILLING = "# model = YourModel()\n# model.load_state_dict(state)\n"
# Left as a comment, since a config can make from_pretrained fetch and run code.
_PRETRAINED = """
# Or, in place of all that:
# from transformers import AutoModel
# model = AutoModel.from_pretrained(folder).to(device)
"""


def _first_lines(file: requests.Opened) -> str:
    """Code that reads this kind of file. On any other, torch.load would advise weights_only=False."""
    name = file.summary.location.lower()
    if file.summary.is_folder or name.endswith((".json", ".gguf")):
        reading = _WITH_OURS
    else:
        reading = _WITH_SAFETENSORS if name.endswith(".safetensors") else _WITH_TORCH
    return reading + _FILLING + (_PRETRAINED if file.described_model else "")


class ScriptFlow:
    """Works on the Memory page in front, which with no file open stands alone."""

    def __init__(self, desk: Desk) -> None:
        self._desk, self._space = desk, desk.current
        self._caller = self._space.document if self._space else desk.connection
        self._first_lines = _first_lines(self._space.document.file) if self._space else _WITH_TORCH + _FILLING

    def add_typed(self) -> None:
        """Starts from the code that was typed last, so that it can be tried on another file."""
        source = self._desk.connection.habits.typed_code or self._first_lines
        taken = self._desk.memory.board.script_names if self._desk.memory else ()
        self._edit("Add My Code", Script(free_name("my code", taken), source), None)

    def edit(self, entry: Entry) -> None:
        if entry.script:
            self._edit(f"Edit {entry.script.name}", entry.script, entry)

    def run_row(self, entry: Entry) -> None:
        """Code out of a saved comparison may be anyone's, so it is shown first."""
        if entry.group.is_saved:
            self.edit(entry)
        elif entry.script:
            self.run(entry.script, entry)

    def _lead(self, script: Script, entry: Entry | None) -> str:
        host = self._desk.connection.host or "this machine"
        sentences = [f"Run executes this code on {host}, as Python would."]
        if self._space:
            file, target = self._space.document.file.summary, self._space.controls.target.typed().partition(",")[0]
            places = f"path is {file.name}, folder is where that lies"
            if file.is_folder:
                places = f"folder is {file.name}, path leads to its weights"
            sentences.insert(0, f"In it, {places}, and device is “{target}”.")
        if entry and entry.group.is_saved:
            sentences.append("It came with a saved comparison, so read it first.")
        if script.path:
            sentences.append(f"Changes stay in this window: {script.path} is never written.")
        return " ".join(sentences)

    def _edit(self, title: str, script: Script, entry: Entry | None) -> None:
        def accepted() -> None:
            if not dialog.script.path and dialog.script.source.strip() != self._first_lines.strip():
                self._desk.connection.habits.typed_code = dialog.script.source
            # The file or the host that the dialog spoke of may have gone meanwhile.
            if dialog.wants_run and self._desk.current is self._space and self._desk.connection.service is service:
                self.run(dialog.script, entry)
            elif not entry or dialog.script != entry.script:
                self._desk.show_memory().add_script(dialog.script, instead_of=entry)

        service = self._desk.connection.service
        dialog = ScriptDialog(self._desk, title, script, self._lead(script, entry))
        dialog.accepted.connect(accepted)
        dialog.open()

    def _request(self, script: Script) -> requests.RunScript:
        if space := self._space:
            options = space.document.options_for(space.controls.target.device())
            return requests.RunScript(space.document.file.handle, script, options)
        return requests.RunScript(None, script, LoadOptions(python=self._desk.connection.python))

    def run(self, script: Script, entry: Entry | None) -> None:
        """Until the run begins the code has a row that is not run, so that no failure loses it."""
        tab = self._desk.show_memory()
        draft = tab.add_script(script, instead_of=entry)
        try:
            request = self._request(draft.script or script)
        except UsageError as error:
            self._caller.jobs.report(error)
            return

        def hear(event: object) -> None:
            if isinstance(event, RunUpdate):
                tab.update_run(event)
            elif isinstance(event, ScriptOutput):
                tab.add_output(event)
            elif isinstance(event, Forecast):
                tab.expect_script(event.prediction, request.options.model, draft)

        def finished(comparison: Comparison) -> None:
            tab.finish_loading(comparison)

        def failed(error: CkptscopeError) -> None:
            if isinstance(error, Cancelled):
                tab.finish_loading()
            else:
                tab.fail_loading()
                self._caller.jobs.report(error)

        self._desk.message.hide()
        tab.start_loading(draft)
        self._caller.ask("load", request, finished, label=f"Running {script.name}", on_event=hear, on_error=failed)
