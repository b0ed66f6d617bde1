"""What the longer commands do. Each imports its dialog when it is used, so that the window opens sooner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from PySide6.QtGui import QGuiApplication

from ckptscope.base.errors import UsageError
from ckptscope.model.devices import is_several
from ckptscope.model.repairs import Repairs
from ckptscope_gui.desk import Desk
from ckptscope_gui.theme import Mode

if TYPE_CHECKING:
    from ckptscope_gui.memory.flow import LoadFlow
    from ckptscope_gui.memory.script_flow import ScriptFlow
    from ckptscope_gui.save_flow import SaveFlow


def _choose_file(desk: Desk, title: str, chosen: Callable[[str], object]) -> None:
    from ckptscope_gui.dialogs.files import choose_existing

    choose_existing(desk, desk.connection, title, desk.folder(), chosen)


def open_file(desk: Desk) -> None:
    from ckptscope_gui.dialogs.files import choose_several

    choose_several(desk, desk.connection, "Open Checkpoints", desk.folder(), desk.open_locations)


def open_folder(desk: Desk) -> None:
    from ckptscope_gui.dialogs.files import choose_existing

    choose_existing(desk, desk.connection, "Open a Folder", desk.folder(), desk.open_location, kinds="")


def open_url(desk: Desk) -> None:
    from ckptscope_gui.dialogs.places import UrlDialog

    UrlDialog(desk, desk.open_location).open()


def connect_host(desk: Desk) -> None:
    from ckptscope_gui.dialogs.places import ConnectDialog

    if desk.may_lose_edits("Connect"):
        ConnectDialog(desk, desk.connection, on_ready=lambda: open_file(desk)).open()


def disconnect_host(desk: Desk) -> None:
    if desk.may_lose_edits("Disconnect"):
        desk.connection.disconnect_host()


def quit_window(desk: Desk) -> None:
    if desk.may_close():
        desk.window().close()


def edit_settings(desk: Desk) -> None:
    from ckptscope_gui.dialogs.places import SettingsDialog

    SettingsDialog(desk, desk.connection).open()


def set_theme(desk: Desk, mode: Mode) -> None:
    desk.connection.settings.set("theme", mode)
    desk.theme.set_mode(mode)


def check_machine(desk: Desk) -> None:
    from ckptscope_gui.dialogs.doctor import DoctorDialog

    DoctorDialog(desk, desk.connection).open()


def about(desk: Desk) -> None:
    from ckptscope_gui.dialogs import reports

    reports.about(desk, desk.connection).open()


def _saving(desk: Desk) -> SaveFlow:
    from ckptscope_gui.save_flow import SaveFlow

    return SaveFlow(desk, desk.workspace.document)


def remap(desk: Desk) -> None:
    try:
        target = desk.workspace.controls.target.device()
    except UsageError as error:
        desk.workspace.document.jobs.report(error)
        return
    saving = _saving(desk)
    if is_several(target):
        _loading(desk).with_plan(target, lambda planned: saving.remap_by_plan(planned))
    else:
        saving.remap(target)


def export(desk: Desk) -> None:
    _saving(desk).export(Repairs())


def fix(desk: Desk) -> None:
    if (report := desk.workspace.document.report) and report.fix:
        _saving(desk).fix(report.fix)


def fix_finding(desk: Desk) -> None:
    if chosen := desk.workspace.findings.selected_fix():
        _saving(desk).fix(chosen)


def copy_finding_code(desk: Desk) -> None:
    QGuiApplication.clipboard().setText(desk.workspace.findings.selected_code())


def _loading(desk: Desk) -> LoadFlow:
    from ckptscope_gui.memory.flow import LoadFlow

    return LoadFlow(desk.workspace, desk.message)


def load(desk: Desk) -> None:
    _loading(desk).load()


def compare(desk: Desk) -> None:
    _loading(desk).compare()


def predict(desk: Desk) -> None:
    _loading(desk).predict()


def predict_for_size(desk: Desk) -> None:
    _loading(desk).predict_for_size()


def _scripting(desk: Desk) -> ScriptFlow:
    from ckptscope_gui.memory.script_flow import ScriptFlow

    return ScriptFlow(desk)


def add_code(desk: Desk) -> None:
    _scripting(desk).add_typed()


def edit_code(desk: Desk) -> None:
    if desk.memory and desk.memory.selected:
        _scripting(desk).edit(desk.memory.selected)


def run_code(desk: Desk) -> None:
    if desk.memory and desk.memory.selected:
        _scripting(desk).run_row(desk.memory.selected)


def remove_code(desk: Desk) -> None:
    if desk.memory:
        desk.memory.remove_selected()
        desk.drop_empty_page()


def choose_gpus(desk: Desk) -> None:
    from ckptscope_gui.dialogs.gpus import GpusDialog

    flow, space = _loading(desk), desk.workspace
    assumed = space.memory.assumed_gpu_bytes or space.document.options.gpu_memory
    dialog = GpusDialog(desk, space.document, space.controls.target.set_device, assumed)
    dialog.accepted.connect(lambda: flow.predict())
    dialog.open()


def use_as_weights(desk: Desk) -> None:
    document = desk.workspace.document
    if row := desk.workspace.tree.current_row():
        document.set_options(replace(document.options, select=row.key))
        desk.message.say("note", f"Loads and key checks now use the weights under {row.key}.")


def edit_load_options(desk: Desk) -> None:
    from ckptscope_gui.dialogs.load_options import LoadOptionsDialog

    LoadOptionsDialog(desk, desk.workspace.document).open()


def open_comparison(desk: Desk) -> None:
    from ckptscope_gui.memory import saved

    if path := saved.choose_comparison(desk):
        desk.open_comparison(path)


def export_comparison(desk: Desk) -> None:
    from ckptscope_gui.memory import saved

    if desk.memory:
        saved.save_comparison(desk.memory, desk.connection.jobs, lambda path: desk.message.say("good", f"Saved {path}"))


def verify(desk: Desk) -> None:
    document = desk.workspace.document
    desk.workspace.show_page("Findings")
    document.check(replace(document.checks, verify=True))


def choose_model(desk: Desk) -> None:
    from ckptscope_gui.dialogs.load_options import ModelDialog

    desk.workspace.show_page("Findings")
    ModelDialog(desk, desk.workspace.document).open()


def check_config(desk: Desk) -> None:
    """Makes the folder's own model the one for checks and for loads."""
    from ckptscope.model.model_spec import AUTO

    document = desk.workspace.document
    desk.workspace.show_page("Findings")
    if document.options.model == AUTO:
        document.check(replace(document.checks, against=None))
    else:
        document.set_options(replace(document.options, model=AUTO))


def check_against(desk: Desk) -> None:
    space, document = desk.workspace, desk.workspace.document

    def chosen(other: str) -> None:
        if not document.is_closed:
            space.show_page("Findings")
            document.check(replace(document.checks, against=other))

    _choose_file(desk, "Check Keys Against", chosen)


def toggle_cpu_only(desk: Desk) -> None:
    habits = desk.connection.habits
    habits.check_on = None if habits.check_on else "cpu"
    for document in desk.workspaces:
        document.check(replace(document.checks, on=habits.check_on))


def reveal_alarms(desk: Desk) -> None:
    if found := desk.workspace.scanner.found:
        desk.workspace.tree.reveal(found.keys)


def diff(desk: Desk) -> None:
    space = desk.workspace

    def chosen(other: str) -> None:
        if not space.document.is_closed:
            space.show_page("Diff")
            space.diff.compare_with(other)

    _choose_file(desk, "Diff Against", chosen)
