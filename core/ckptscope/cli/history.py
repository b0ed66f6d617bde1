from __future__ import annotations

import sys
import time
from collections.abc import Callable

import click

import ckptscope
from ckptscope.api.histories import run_history
from ckptscope.api.opening import new_job
from ckptscope.base.jobs import Job
from ckptscope.base.text import counted, format_bytes, listed, shorten
from ckptscope.cli import _shared as shared
from ckptscope.cli._options import LOCATION, json_option
from ckptscope.runs import wording
from ckptscope.runs.cache import Cache
from ckptscope.runs.candidates import folder_state, run_folder
from ckptscope.runs.results import History, Layer

_MOST_SCALARS, _MOST_ROWS, _MOST_COLUMNS = 4, 20, 10
_WATCH_SECONDS = 2
# A smaller run is read in a moment, so its list waits for the values.
_SLOW_BYTES = 256 << 20
_CELLS: dict[str, Callable[[Layer, int], str]] = {
    "norm": lambda layer, at: wording.number_text(layer.norms[at]),
    "change": lambda layer, at: wording.change_text(layer.changes[at]),
}
_CAPTIONS = {"norm": "Norm of each layer", "change": "Change of each layer since the checkpoint before"}


def _verdicts(history: History) -> list[str]:
    return list(map(wording.verdict_text, history.checkpoints, wording.alarm_counts(history)))


def _print_list(history: History) -> None:
    scalars, verdicts = wording.scalar_columns(history, _MOST_SCALARS), _verdicts(history)
    rows = [["#", "Checkpoint", "Verdict", "Step", "Epoch", *scalars, "Size", "Devices"]]
    for number, each in enumerate(history.checkpoints, 1):
        name = f"{each.name} ({listed(each.aliases)})" if each.aliases else each.name
        numbers = map(wording.number_text, (each.step, each.epoch, *map(each.scalars.get, scalars)))
        devices = listed(each.devices, 2) or "–"
        rows.append([str(number), name, verdicts[number - 1], *numbers, format_bytes(each.size), devices])
    shared.say(*shared.table_lines(rows, left=3))
    for each in history.checkpoints:
        if each.state == "damaged":
            shared.say(f"{each.name}: {each.detail}")
    if history.skipped:
        shared.say(f"Not checkpoints of the run: {listed([each.name for each in history.skipped], 5)}.")
    sys.stdout.flush()


def _urgency(layer: Layer) -> tuple[int, float]:
    """The earliest NaN first, and then the largest change."""
    count = len(layer.norms)
    first_alarm = next((at for at in range(count) if layer.is_alarming(at)), count)
    return first_alarm, -max((change for change in layer.changes if change and change < float("inf")), default=0.0)


def _columns(history: History, everything: bool) -> range:
    """Those that lead up to the trouble, or else the last."""
    names = [each.name for each in history.checkpoints]
    if everything:
        return range(len(names))
    trouble = history.first_non_finite or history.largest_growth
    end = max(names.index(trouble.checkpoint) + 3, _MOST_COLUMNS) if trouble else len(names)
    return range(min(end, len(names)))[-_MOST_COLUMNS:]


def _print_grid(history: History, measure: str, everything: bool) -> None:
    layers, columns = list(history.layers), _columns(history, everything)
    if not everything:
        worth = [each for each in layers if each.purpose == "model" or _urgency(each)[0] < len(each.norms)] or layers
        chosen = sorted(worth, key=lambda layer: (layer.purpose != "model", _urgency(layer)))[:_MOST_ROWS]
        shown = set(map(id, chosen))
        layers = [layer for layer in layers if id(layer) in shown]
    rows = [["Layer", *(f"#{at + 1}" for at in columns)]]
    for layer in layers:
        cells = (
            wording.non_finite_text(layer, at) if layer.is_alarming(at) else _CELLS[measure](layer, at)
            for at in columns
        )
        rows.append([shorten(layer.name, 100), *cells])
    shared.say("", f"{_CAPTIONS[measure]}:", *shared.table_lines(rows))
    if len(layers) < len(history.layers) or len(columns) < len(history.checkpoints):
        whole = f"{counted(len(history.layers), 'tensor')} in {counted(len(history.checkpoints), 'checkpoint')}"
        shared.say(f"This is the part that stands out; --all shows all {whole}.")


class _Printer:
    """Prints a large run's list before its values are read, and again if they change a verdict."""

    def __init__(self, measure: str, everything: bool, as_json: bool) -> None:
        self._measure, self._everything, self._as_json = measure, everything, as_json
        self._listed: list[str] | None = None

    def update(self, history: History) -> None:
        if history.layers and self._listed is None and sum(each.size for each in history.checkpoints) > _SLOW_BYTES:
            self._listed = _verdicts(history)
            _print_list(history)

    def finish(self, history: History) -> None:
        if self._as_json:
            shared.print_json(history)
        else:
            if self._listed != _verdicts(history):
                if self._listed is not None:
                    shared.say("", "With the values read:")
                _print_list(history)
            if history.layers:
                _print_grid(history, self._measure, self._everything)
            shared.say("", *wording.conclusion(history))
        sys.stdout.flush()


def _watch(folder: str, printer: _Printer, *, values: bool, cache: bool) -> None:
    """Until it is interrupted."""
    known, state, shown = Cache(on_disk=cache), "", None
    while True:
        if (now := folder_state(run_folder(folder), Job())) != state:
            with shared.progress_bar() as progress:
                state, found = now, run_history(folder, known, new_job(progress, None), values=values)
            # One that is being written grows all the time, which is no news.
            news = [each.name if each.state == "writing" else each for each in found.checkpoints]
            if news != shown:
                shown = news
                printer.finish(found)
        time.sleep(_WATCH_SECONDS)


@click.command()
@click.argument("folder", type=LOCATION)
@click.option(
    "--measure", type=click.Choice(list(_CELLS), case_sensitive=False), default="norm", help="What the grid shows."
)
@click.option("--all", "everything", is_flag=True, help="Print the whole grid, and not only what stands out.")
@click.option("--values/--no-values", default=True, help="Read the tensors for the grid (default), or only list.")
@click.option("--cache/--no-cache", default=True, help="Keep the figures in your cache folder (default).")
@click.option("--watch", is_flag=True, help="Keep running, and print again when a checkpoint comes or goes.")
@json_option
def command(folder: str, measure: str, everything: bool, values: bool, cache: bool, watch: bool, as_json: bool) -> None:
    """List a run's checkpoints in training order, and show which layer blew up, and when."""
    printer = _Printer(measure, everything, as_json)
    if watch:
        _watch(folder, printer, values=values, cache=cache)
        return
    with shared.progress_bar() as progress:
        on_update = None if as_json else printer.update
        found = ckptscope.history(folder, values=values, cache=cache, on_update=on_update, progress=progress)
    printer.finish(found)
