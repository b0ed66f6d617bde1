"""The Run menu. Its pages and dialogs are imported when they are first needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ckptscope_gui.actions import SEPARATOR, Command, Menu
from ckptscope_gui.desk import Desk
from ckptscope_gui.run.measures import MEASURES, Measure

if TYPE_CHECKING:
    from ckptscope_gui.run.page import RunPage
    from ckptscope_gui.run.visit import Visit

_Command = Command[Desk]


def _when(condition: Callable[[RunPage], object]) -> Callable[[Desk], bool]:
    """A condition on the run in front, which fails if there is none."""
    return lambda desk: desk.run_page is not None and bool(condition(desk.run_page))


def _page(desk: Desk) -> RunPage:
    assert desk.run_page
    return desk.run_page


def _visit(desk: Desk) -> Visit:
    assert desk.visit
    return desk.visit


def _choose_run(desk: Desk) -> None:
    from ckptscope_gui.dialogs.files import choose_existing

    choose_existing(desk, desk.connection, "Open a Training Run", desk.folder(), desk.runs.open, kinds="")


def _open_checkpoint(desk: Desk) -> None:
    if checkpoint := _page(desk).list.current():
        desk.runs.visit(_page(desk).run, checkpoint, lambda space: None)


def _has_tensor(page: RunPage) -> bool:
    return bool((cell := page.grid.current()) and cell.key is not None)


def _open_tensor(desk: Desk) -> None:
    if (cell := _page(desk).grid.current()) and (key := cell.key) is not None:
        desk.runs.visit(_page(desk).run, cell.checkpoint, lambda space: space.show_tensor(key))


def _has_diff(page: RunPage) -> bool:
    return bool((cell := page.grid.current()) and cell.key is not None and cell.checkpoint.previous)


def _open_diff(desk: Desk) -> None:
    """The earlier checkpoint is A, so that the diff's figures are the grid's."""
    run, cell = _page(desk).run, _page(desk).grid.current()
    if cell and (earlier := run.checkpoint(cell.checkpoint.previous)):
        desk.runs.visit(run, earlier, lambda space: space.show_diff(cell.checkpoint.location, cell.key or ""))


def _show_measure(measure: Measure) -> Command[Desk]:
    return _Command(
        f"run_show_{measure.split()[0].lower()}",
        measure,
        lambda desk: _page(desk).grid.set_measure(measure),
        enabled=_when(lambda page: True),
        checked=_when(lambda page: page.grid.measure == measure),
    )


def _save_copies(name: str, verb: str) -> Command[Desk]:
    def save(desk: Desk) -> None:
        from ckptscope_gui.run.copying import CopiesDialog

        CopiesDialog(desk, _page(desk).run, _page(desk).chosen(), is_export=verb == "Export").open()

    def wording(desk: Desk) -> tuple[str, str]:
        count = len(desk.run_page.list.selected()) if desk.run_page else 0
        tip = "Saves a copy of each checkpoint that is selected in the list, in another folder."
        return f"&{verb} {f'{count:,} Selected' if count else 'All'}…", tip

    return _Command(name, f"&{verb} All…", save, enabled=_when(lambda page: page.list.checkpoints), wording=wording)


def _step(name: str, text: str, by: int, shortcut: str) -> Command[Desk]:
    return _Command(
        name,
        text,
        lambda desk: _visit(desk).step(by),
        shortcut,
        enabled=lambda desk: bool(desk.visit and desk.visit.neighbour(by)),
    )


RUN = Menu[Desk](
    "&Run",
    [
        _Command("open_run", "&Open a Run…", _choose_run),
        SEPARATOR,
        Menu("Show in the &Grid", list(map(_show_measure, MEASURES)), enabled=_when(lambda page: True)),
        _Command(
            "run_trouble_first",
            "Trouble &First",
            lambda desk: _page(desk).grid.trouble_first.toggle(),
            enabled=_when(lambda page: True),
            checked=_when(lambda page: page.grid.trouble_first.isChecked()),
        ),
        _Command(
            "run_with_optimizer",
            "Optimi&zer Too",
            lambda desk: _page(desk).grid.with_optimizer.toggle(),
            enabled=_when(lambda page: not page.grid.with_optimizer.isHidden()),
            checked=_when(lambda page: page.grid.with_optimizer.isChecked()),
        ),
        _Command(
            "run_go_to_trouble",
            "Go to the Layer That &Blew Up",
            lambda desk: _page(desk).grid.go_to_trouble(),
            enabled=_when(lambda page: page.run.history.first_non_finite or page.run.history.largest_growth),
        ),
        SEPARATOR,
        _Command("run_open", "Open the &Checkpoint", _open_checkpoint, enabled=_when(lambda page: page.list.current())),
        _Command("run_open_tensor", "Open the Cell's &Tensor", _open_tensor, enabled=_when(_has_tensor)),
        _Command("run_open_diff", "Open the Cell's &Diff", _open_diff, enabled=_when(_has_diff)),
        SEPARATOR,
        _step("previous_checkpoint", "&Previous Checkpoint", -1, "Ctrl+PgUp"),
        _step("next_checkpoint", "&Next Checkpoint", 1, "Ctrl+PgDown"),
        _Command(
            "show_run",
            "Back to the R&un",
            lambda desk: desk.runs.bring_forward(_visit(desk).run),
            "Ctrl+0",
            enabled=lambda desk: desk.visit is not None,
        ),
        SEPARATOR,
        _save_copies("run_remap", "Remap"),
        _save_copies("run_export", "Export"),
    ],
)
