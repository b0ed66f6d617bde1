"""Every command of the window, each declared once: its menu, text, callback and condition.

The conditions are asked again whenever the desk says that it has changed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from ckptscope.base.errors import UsageError
from ckptscope.base.text import printable
from ckptscope.model.devices import is_several
from ckptscope.storage.sources import redact
from ckptscope_gui import handlers
from ckptscope_gui.actions import SEPARATOR, Command, Menu
from ckptscope_gui.desk import Desk
from ckptscope_gui.diff.columns import COLUMNS as DIFF_COLUMNS
from ckptscope_gui.habits import PageName
from ckptscope_gui.memory import commands as memory
from ckptscope_gui.overview.colouring import COLOURINGS, Colouring
from ckptscope_gui.pages import PAGES
from ckptscope_gui.run.commands import RUN
from ckptscope_gui.theme import MODES, Mode
from ckptscope_gui.tree.model import COLUMNS, SHARD
from ckptscope_gui.wording import remap_words
from ckptscope_gui.workspace import Workspace

_Command, _Menu = Command[Desk], Menu[Desk]
# On macOS Qt's Ctrl is the Command key, and Command+Tab belongs to the system.
_CONTROL = "Meta" if sys.platform == "darwin" else "Ctrl"


def _has_file(desk: Desk) -> bool:
    return desk.current is not None


def _has_several_files(desk: Desk) -> bool:
    return len(desk.files.documents) > 1


def _reload(desk: Desk) -> None:
    if desk.run_page:
        desk.run_page.run.resume()
    else:
        desk.workspace.document.ask_to_reload()


def _filter(desk: Desk) -> None:
    if desk.run_page:
        desk.run_page.grid.filter.setFocus()
    else:
        desk.workspace.focus_filter()


def _has_tab(desk: Desk) -> bool:
    return bool(desk.current or desk.run_page)


def _when(condition: Callable[[Workspace], object]) -> Callable[[Desk], bool]:
    """A condition on the current workspace, which fails if there is none."""
    return lambda desk: desk.current is not None and bool(condition(desk.current))


def _row_holds_tensors(space: Workspace) -> bool:
    row = space.tree.current_row()
    return bool(row and row.children and row.dtype)


def _finding_has_code(space: Workspace) -> bool:
    return space.tabs.is_built("Findings") and bool(space.findings.selected_code())


def _has_runs(desk: Desk) -> bool:
    return bool(desk.memory and desk.memory.comparison and desk.memory.comparison.runs)


def _remap_wording(desk: Desk) -> tuple[str, str] | None:
    if desk.current is None:
        return None
    try:
        device = desk.current.controls.target.device()
    except UsageError:
        return None
    if is_several(device):
        return "Remap by Plan and &Save…", f"Save a copy whose blocks load on {device}, as planned. Needs no GPU."
    tip = f"Save a copy whose tensors load on {device}. Needs no GPU."
    if desk.current.document.file.named_devices == (device,):
        tip = f"Everything in this file is already on {device}. Choose another target to move it."
    return f"{remap_words(device)} and &Save…", tip


def _open_recent(location: str) -> Command[Desk]:
    return _Command(location, printable(location).replace("&", "&&"), lambda desk: desk.open_location(location))


def _diff_with(location: str) -> Command[Desk]:
    def run(desk: Desk) -> None:
        desk.workspace.show_page("Diff")
        desk.workspace.diff.compare_with(location)

    return _Command(location, printable(redact(location)).replace("&", "&&"), run)


def _diffs_with_open_files(desk: Desk) -> list[Command[Desk]]:
    return [_diff_with(document.location) for document, space in desk.workspaces.items() if space is not desk.current]


def _show_page(number: int, page: PageName) -> Command[Desk]:
    def show(desk: Desk) -> None:
        desk.workspace.show_page(page)

    return _Command(f"show_{page.lower()}", f"&{page}", show, f"Ctrl+{number}", enabled=_has_file)


def _sort_by(section: int, heading: str) -> Command[Desk]:
    name = f"sort_by_{heading.lower().replace(' ', '_')}"
    return _Command(name, heading, lambda desk: desk.workspace.tree.sort_by(section), enabled=_has_file)


def _colour_by(colouring: Colouring) -> Command[Desk]:
    def colour(desk: Desk) -> None:
        desk.workspace.show_page("Overview")
        desk.workspace.overview.set_colouring(colouring)

    return _Command(f"colour_by_{colouring}", colouring.title(), colour, enabled=_has_file)


def _sort_diff_by(section: int, heading: str) -> Command[Desk]:
    name = f"sort_diff_by_{heading.lower()}"
    return _Command(name, heading, lambda desk: desk.workspace.diff.tree.sort_by(section), enabled=_has_file)


def _use_theme(mode: Mode) -> Command[Desk]:
    return _Command(
        f"theme_{mode}",
        f"&{mode.title()}",
        lambda desk: handlers.set_theme(desk, mode),
        checked=lambda desk: desk.theme.mode == mode,
    )


_FILE = _Menu(
    "&File",
    [
        _Command("open", "&Open…", handlers.open_file, "Ctrl+O", icon="plus"),
        _Command("open_folder", "Open &Folder…", handlers.open_folder, "Ctrl+Shift+O"),
        _Command("open_url", "Open &URL…", handlers.open_url, "Ctrl+U"),
        _Menu(
            "Open &Recent",
            listed=lambda desk: [_open_recent(each) for each in desk.recent()],
            enabled=lambda desk: bool(desk.recent()),
        ),
        _Command("sample", "&Try a Sample", Desk.open_sample),
        _Command("reload", "Re&load", _reload, "F5", enabled=_has_tab),
        SEPARATOR,
        _Command("connect_host", "Connect to &Host…", handlers.connect_host, "Ctrl+K", icon="server"),
        _Command(
            "disconnect_host",
            "&Disconnect",
            handlers.disconnect_host,
            enabled=lambda desk: bool(desk.connection.host),
        ),
        SEPARATOR,
        _Command(
            "remap",
            "Remap to CPU and &Save…",
            handlers.remap,
            "Ctrl+S",
            enabled=_has_file,
            wording=_remap_wording,
        ),
        _Command("export", "Repair and &Export…", handlers.export, "Ctrl+E", enabled=_has_file),
        SEPARATOR,
        _Command("close", "&Close", Desk.close_current, "Ctrl+W"),
        _Command("quit", "&Quit", handlers.quit_window, "Ctrl+Q"),
    ],
)

_EDIT = _Menu(
    "&Edit",
    [
        _Command(
            "undo",
            "&Undo",
            lambda desk: desk.workspace.document.edits.undo(),
            "Ctrl+Z",
            enabled=_when(lambda space: space.document.edits.can_undo),
        ),
        _Command(
            "redo",
            "&Redo",
            lambda desk: desk.workspace.document.edits.redo(),
            "Ctrl+Shift+Z",
            enabled=_when(lambda space: space.document.edits.can_redo),
        ),
        SEPARATOR,
        _Command(
            "rename_key",
            "Re&name the Key",
            lambda desk: desk.workspace.rename_key(),
            "F2",
            enabled=_when(lambda space: space.tree.can_rename()),
            local=True,
        ),
        _Command(
            "leave_out",
            "&Leave Out of the Copy",
            lambda desk: desk.workspace.tree.leave_out(),
            "Del",
            enabled=_when(lambda space: space.tree.can_leave_out()),
            local=True,
        ),
        _Command(
            "restore_keys",
            "Res&tore the Key",
            lambda desk: desk.workspace.tree.restore(),
            enabled=_when(lambda space: space.tree.can_restore()),
        ),
        SEPARATOR,
        # Local to the tree, so that Ctrl+C elsewhere copies what is selected there.
        _Command(
            "copy_key",
            "Copy &Key",
            lambda desk: desk.workspace.tree.copy_keys(),
            "Ctrl+C",
            enabled=_when(lambda space: space.tree.current_row()),
            local=True,
        ),
        memory.COPY_CODE,
        memory.COPY_BEST_CODE,
        memory.COPY_DEVICE_MAP,
        _Command("filter", "&Filter", _filter, "Ctrl+F", enabled=_has_tab),
        _Command("cancel", "Cancel the &Job", Desk.cancel_job, "Esc", enabled=lambda desk: desk.progress() is not None),
        SEPARATOR,
        _Command("settings", "&Settings…", handlers.edit_settings, "Ctrl+,"),
    ],
)

_VIEW = _Menu(
    "&View",
    [
        *(_show_page(number, page) for number, page in enumerate(PAGES, 1)),
        SEPARATOR,
        _Command(
            "next_file", "&Next File", lambda desk: desk.files.step(1), f"{_CONTROL}+Tab", enabled=_has_several_files
        ),
        _Command(
            "previous_file",
            "&Previous File",
            lambda desk: desk.files.step(-1),
            f"{_CONTROL}+Shift+Tab",
            enabled=_has_several_files,
        ),
        SEPARATOR,
        _Command(
            "toggle_tree",
            "Show the T&ree",
            lambda desk: desk.workspace.splitter.show_tree(not desk.workspace.splitter.shows_tree()),
            "Ctrl+B",
            icon="tree",
            enabled=_has_file,
            checked=_when(lambda space: space.splitter.shows_tree()),
        ),
        _Command(
            "expand", "&Expand the Tree", lambda desk: desk.workspace.tree.expand_all(), "Ctrl+]", enabled=_has_file
        ),
        _Command(
            "collapse",
            "&Collapse the Tree",
            lambda desk: desk.workspace.tree.collapse_all(),
            "Ctrl+[",
            enabled=_has_file,
        ),
        _Menu(
            "&Sort By",
            [_sort_by(at, heading) for at, heading in enumerate(["File Order", *list(COLUMNS)[:SHARD]], -1)],
            enabled=_has_file,
        ),
        _Menu("Co&lour the Overview By", [_colour_by(colouring) for colouring in COLOURINGS], enabled=_has_file),
        _Command(
            "overview_up",
            "&Up a Level in the Overview",
            lambda desk: desk.workspace.overview.go_up(),
            "Alt+Up",
            enabled=_when(lambda space: space.tabs.is_built("Overview") and space.overview.scope),
        ),
        _Menu(
            "Sort the Diff B&y",
            [_sort_diff_by(at, heading) for at, (heading, _) in enumerate(DIFF_COLUMNS) if heading],
            enabled=_when(lambda space: space.tabs.current == "Diff"),
        ),
        SEPARATOR,
        _Menu("T&heme", [_use_theme(mode) for mode in MODES], exclusive=True),
    ],
)

_LOAD = _Menu(
    "&Load",
    [
        _Command("load", "&Load", handlers.load, "Ctrl+L", enabled=_has_file),
        _Command("compare", "&Compare", handlers.compare, "Ctrl+Shift+L", enabled=_has_file),
        memory.STRATEGIES,
        _Command("predict", "&Predict: Will It Fit?", handlers.predict, "Ctrl+P", enabled=_has_file),
        memory.PREDICT_FOR_SIZE,
        _Command(
            "choose_target",
            "Choose the &Target",
            lambda desk: desk.workspace.controls.focus_target(),
            "Ctrl+T",
            enabled=_has_file,
        ),
        _Command("choose_gpus", "Se&veral GPUs…", handlers.choose_gpus, "Ctrl+G", enabled=_has_file),
        _Command(
            "use_as_weights",
            "Use the Selected Row as the &Weights",
            handlers.use_as_weights,
            enabled=_when(_row_holds_tensors),
        ),
        _Command(
            "load_options", "&Options…", handlers.edit_load_options, "Ctrl+Shift+,", icon="options", enabled=_has_file
        ),
        SEPARATOR,
        *memory.MY_CODE,
        SEPARATOR,
        memory.SHOW_RUN,
        memory.PIN_RUN,
        memory.CLEAR_RUNS,
        SEPARATOR,
        _Command("open_comparison", "Open a Saved Co&mparison…", handlers.open_comparison),
        _Command(
            "export_comparison",
            "&Save as JSON, CSV or PNG…",
            handlers.export_comparison,
            "Ctrl+Shift+S",
            enabled=_has_runs,
        ),
    ],
)

_CHECK = _Menu(
    "&Check",
    [
        _Command(
            "fix",
            "&Fix and Save…",
            handlers.fix,
            "Ctrl+R",
            enabled=_when(lambda space: space.document.report and space.document.report.fix),
        ),
        _Command(
            "fix_finding",
            "Fix the &Selected Finding…",
            handlers.fix_finding,
            enabled=_when(lambda space: space.tabs.is_built("Findings") and space.findings.selected_fix()),
        ),
        _Command(
            "copy_finding_code",
            "Copy the Selected Finding's C&ode",
            handlers.copy_finding_code,
            enabled=_when(_finding_has_code),
        ),
        _Command(
            "copy_map_location",
            "Copy the map_location &Line",
            lambda desk: desk.workspace.verdict.copy_line.copy(),
            enabled=_when(lambda space: space.document.report and space.document.report.map_location_line),
        ),
        _Command("verify", "&Verify the Data", handlers.verify, enabled=_has_file),
        _Command("choose_model", "Check Against My &Model…", handlers.choose_model, "Ctrl+M", enabled=_has_file),
        _Command(
            "check_config",
            "Check Against config.&json",
            handlers.check_config,
            enabled=_when(lambda space: space.document.file.described_model),
        ),
        _Command("against", "Check Keys Against a &File…", handlers.check_against, enabled=_has_file),
        _Command(
            "cpu_only",
            "Assume a &CPU-Only Machine",
            handlers.toggle_cpu_only,
            checked=lambda desk: desk.connection.habits.check_on == "cpu",
        ),
        SEPARATOR,
        _Command(
            "scan",
            "Scan for &NaN and Inf",
            lambda desk: desk.workspace.scanner.scan_everything(),
            enabled=_when(lambda space: space.scanner.has_more_to_read),
        ),
        _Command(
            "reveal_alarms",
            "Select the &Tensors with NaN or Inf",
            handlers.reveal_alarms,
            enabled=_when(lambda space: space.scanner.found and space.scanner.found.keys),
        ),
        _Command(
            "go_to_alarm",
            "&Go to the Tensor's First NaN or Inf",
            lambda desk: desk.workspace.tensor.go_to_alarm(),
            enabled=_when(lambda space: space.tabs.is_built("Tensor") and space.tensor.around_alarm),
        ),
        _Command(
            "measure_tensor",
            "&Read All of the Tensor",
            lambda desk: desk.workspace.tensor.measure(),
            enabled=_when(lambda space: space.tabs.is_built("Tensor") and space.tensor.can_measure),
        ),
        SEPARATOR,
        _Command("diff", "&Diff Against…", handlers.diff, "Ctrl+D", enabled=_has_file),
        _Command(
            "align_diff",
            "Line &Up the Diff's Renamed Keys",
            lambda desk: desk.workspace.diff.align(),
            enabled=_when(lambda space: space.tabs.is_built("Diff") and space.diff.suggested_renames),
        ),
        _Menu(
            "Diff Against an &Open File", listed=_diffs_with_open_files, enabled=lambda desk: len(desk.workspaces) > 1
        ),
    ],
)

_HELP = _Menu(
    "&Help",
    [
        _Command("doctor", "&Check This Machine…", handlers.check_machine),
        _Command("about", "&About ckptscope", handlers.about),
    ],
)

MENUS = (_FILE, _EDIT, _VIEW, _LOAD, _CHECK, RUN, _HELP)
