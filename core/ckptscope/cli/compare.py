from __future__ import annotations

from typing import Any

import click

import ckptscope
from ckptscope.cli._loading import load_options, print_comparison
from ckptscope.cli._options import LOCATION
from ckptscope.cli._shared import open_file, progress_bar, warn
from ckptscope.loading.forecast import Forecast
from ckptscope.loading.reports import to_csv
from ckptscope.loading.steps import MAP_STYLES


def _warn_of_unfit(event: object) -> None:
    for run in event.unfit if isinstance(event, Forecast) else ():
        warn(f"warning: {run.strategy} is not expected to fit. {run.message}")


@click.command()
@load_options
@click.option("--map-location", type=click.Choice(MAP_STYLES), default="string", help="How map_location is written.")
@click.option(
    "--script",
    multiple=True,
    type=LOCATION,
    metavar="SCRIPT.py",
    help="Run your own code too, with `path`, `folder` and `device` defined. May be repeated.",
)
@click.option("--cold", is_flag=True, help="Evict this file from the page cache before each run.")
@click.option("--repeat", type=click.IntRange(1), default=1, help="Runs of each strategy; the median is shown.")
@click.option("--trust", is_flag=True, help="Let the file import its classes and run its code.")
@click.option("--skip-unfit", is_flag=True, help="Leave out the strategies that are predicted not to fit.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, a row a step.")
def command(file: str, steps: bool, alone: bool, as_json: bool, as_csv: bool, **options: Any) -> None:
    """Load FILE with each strategy in a fresh worker, and measure time and memory."""
    with progress_bar() as progress:
        checkpoint = open_file(file, progress, alone)
        comparison = ckptscope.compare(checkpoint, progress=progress, on_update=_warn_of_unfit, **options)
    if as_csv:
        print(to_csv(comparison), end="")
    else:
        print_comparison(comparison, steps, as_json)
