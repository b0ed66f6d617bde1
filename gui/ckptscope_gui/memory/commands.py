"""The commands of the Memory page, for the window's menus."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from PySide6.QtGui import QGuiApplication

from ckptscope.loading.catalogue import all_strategies, explanation
from ckptscope.loading.results import DevicePlan, Run
from ckptscope_gui import handlers
from ckptscope_gui.actions import Command, Menu
from ckptscope_gui.desk import Desk
from ckptscope_gui.habits import ASPECTS, SCRIPT_ASPECTS, Aspect
from ckptscope_gui.memory.compare_menu import tick_command
from ckptscope_gui.widgets import plain_tip

if TYPE_CHECKING:
    from ckptscope_gui.memory.board import Entry
    from ckptscope_gui.memory.tab import MemoryTab

_Command = Command[Desk]


def _on_page(act: Callable[[MemoryTab], object]) -> Callable[[Desk], object]:
    return lambda desk: desk.memory and act(desk.memory)


def _has_selection(desk: Desk) -> bool:
    return bool(desk.memory and desk.memory.selected)


def _has_runs(desk: Desk) -> bool:
    return bool(desk.memory and desk.memory.board.groups)


def _selected_script(desk: Desk) -> Entry | None:
    entry = desk.memory.selected if desk.memory else None
    return entry if entry and entry.script else None


def _script_is_idle(desk: Desk) -> bool:
    entry = _selected_script(desk)
    return entry is not None and not entry.is_pending


def _copy(name: str, text: str, shortcut: str, pick: Callable[[MemoryTab], Run | None]) -> Command[Desk]:
    def run_of(desk: Desk) -> Run | None:
        run = pick(desk.memory) if desk.memory else None
        return run if run and run.code else None

    def copy(desk: Desk) -> None:
        if run := run_of(desk):
            QGuiApplication.clipboard().setText(run.code)

    def wording(desk: Desk) -> tuple[str, str]:
        run = run_of(desk)
        return text, plain_tip(f"Copy the code of {run.strategy}" if run else "There is no such run yet")

    return _Command(name, text, copy, shortcut, enabled=lambda desk: run_of(desk) is not None, wording=wording)


def _plan_of(desk: Desk) -> DevicePlan | None:
    return desk.memory.comparison.plan if desk.memory and desk.memory.comparison else None


def _copy_device_map(desk: Desk) -> None:
    if plan := _plan_of(desk):
        entries = "".join(f"    {name!r}: {device!r},\n" for name, device in plan.device_map.items())
        QGuiApplication.clipboard().setText(f"device_map = {{\n{entries}}}\n")


def _pin_wording(desk: Desk) -> tuple[str, str]:
    if desk.memory and desk.memory.pinned and desk.memory.pinned is desk.memory.selected:
        return "Un&pin", "Stop showing this run behind the others"
    return "&Pin", "Show this run in grey behind whichever run you select next"


def _tick(strategy: str, title: str) -> Command[Desk]:
    def toggle(desk: Desk) -> None:
        desk.connection.habits.unticked ^= {strategy}

    text = f"{strategy}\t{title}".replace("&", "&&")
    return _Command(
        tick_command(strategy),
        text,
        toggle,
        checked=lambda desk: strategy not in desk.connection.habits.unticked,
        wording=lambda _: (text, plain_tip(explanation(strategy))),
    )


def _show_aspect(aspect: Aspect) -> Command[Desk]:
    return _Command(
        f"show_run_{aspect.lower().replace(' ', '_')}",
        aspect,
        _on_page(lambda page: page.view.panel.show_aspect(aspect)),
        enabled=lambda desk: aspect not in SCRIPT_ASPECTS or _selected_script(desk) is not None,
        checked=lambda desk: bool(desk.memory and desk.memory.aspect == aspect),
    )


COPY_CODE = _copy("copy_code", "Copy the Run's &Code", "Ctrl+Shift+C", lambda page: page.selected_run())
COPY_BEST_CODE = _copy("copy_best_code", "Copy &Best Code", "", lambda page: page.best_run())
COPY_DEVICE_MAP = _Command(
    "copy_device_map", "Copy device_&map", _copy_device_map, enabled=lambda desk: _plan_of(desk) is not None
)
STRATEGIES = Menu[Desk](
    "&Strategies to Compare", [_tick(name, module.TITLE) for name, module in all_strategies().items()]
)
PREDICT_FOR_SIZE = _Command(
    "predict_for_size", "Predict for a &GPU", handlers.predict_for_size, enabled=lambda desk: desk.current is not None
)
SHOW_RUN = Menu[Desk]("S&how the Run", [_show_aspect(aspect) for aspect in ASPECTS], _has_selection, exclusive=True)
PIN_RUN = _Command(
    "pin_run", "&Pin", _on_page(lambda page: page.toggle_pin()), enabled=_has_selection, wording=_pin_wording
)
CLEAR_RUNS = _Command("clear_runs", "Clear the &Runs", _on_page(lambda page: page.clear()), enabled=_has_runs)
MY_CODE = (
    _Command(
        "add_code", "&Add My Code…", handlers.add_code, "Ctrl+Shift+A", enabled=lambda desk: desk.current is not None
    ),
    _Command("run_code", "R&un My Code", handlers.run_code, enabled=_script_is_idle),
    _Command("edit_code", "&Edit My Code…", handlers.edit_code, enabled=_script_is_idle),
    _Command(
        "remove_code",
        "Remove M&y Code's Row",
        handlers.remove_code,
        enabled=lambda desk: _selected_script(desk) is not None,
    ),
)
