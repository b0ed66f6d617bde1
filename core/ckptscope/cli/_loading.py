"""The options and the output that `compare` and `predict` share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import click

from ckptscope.base.text import format_bytes, format_seconds, printable
from ckptscope.cli import _shared as shared
from ckptscope.cli._options import (
    GPU_MEMORY_HELP,
    LOCATION,
    alone_option,
    json_option,
    model_option,
    python_option,
    select_option,
)
from ckptscope.loading import reports
from ckptscope.loading.catalogue import all_strategies
from ckptscope.loading.results import Comparison, Run
from ckptscope.loading.script_verdict import place_in

Command = TypeVar("Command", bound=Callable[..., object])


def load_options(function: Command) -> Command:
    decorators: list[Callable[[Command], Command]] = [
        click.argument("file", type=LOCATION),
        click.option(
            "--device",
            default="cpu",
            show_default=True,
            help="Where the model should end up. Several, as cuda:0,cuda:1, get a plan.",
        ),
        click.option("--gpu-memory", metavar="SIZES", help=GPU_MEMORY_HELP),
        click.option("--dtype", metavar="D", help="Cast the model, to bfloat16 for example."),
        click.option(
            "--strategy",
            "strategies",
            multiple=True,
            type=click.Choice(list(all_strategies())),
            help="May be repeated. By default, each that differs for this device.",
        ),
        click.option("--steps", is_flag=True, help="Print each strategy's steps too."),
        *(model_option, select_option, python_option, alone_option, json_option),
    ]
    for decorator in reversed(decorators):
        function = decorator(function)
    return function


def _left_out(comparison: Comparison) -> list[str]:
    """A line for each strategy that was skipped. Under a plan, many share one reason, and so one line."""
    skipped = comparison.skipped or {}
    if not comparison.plan:
        return [f"{name}: left out. {why}" for name, why in skipped.items()]
    reasons = dict.fromkeys(skipped.values())
    return [f"{', '.join(name for name in skipped if skipped[name] == why)}: left out. {why}" for why in reasons]


def _print_findings(run: Run) -> None:
    if run.notes:
        shared.say("", *(f"{run.strategy}: {note}" for note in run.notes))
    for finding in run.findings:
        shared.say("", f"{run.strategy}, {place_in(run, finding)}: {finding.code}")
        shared.say(*(f"  {line}" for line in (finding.message, *finding.advice.splitlines())))


def print_comparison(comparison: Comparison, steps: bool, as_json: bool) -> None:
    if as_json:
        shared.print_json(comparison)
        return
    runs = comparison.runs
    shape = comparison.predicted, comparison.uses_gpu, reports.several_gpus(runs)
    caches = sorted({reports.cache_in_words(run) for run in runs if run.cache})
    facts = [
        comparison.file,
        f"{format_bytes(comparison.weights_bytes)} of weights"
        + (f" in {comparison.dtype}" if comparison.dtype else ""),
        f"to {comparison.device}",
        *caches,
    ]
    shared.say(" · ".join(facts), "")
    if comparison.plan:
        shared.print_table(reports.PLAN_HEADINGS, reports.plan_rows(comparison.plan))
        shared.say("")
    columns = reports.run_columns(*shape)
    shared.print_table(list(columns), ([text(run) for text in columns.values()] for run in runs))
    for run in runs if steps else ():
        step_columns = reports.step_columns(*shape)
        shared.say("", run.strategy)
        shared.print_table(list(step_columns), ([text(step) for text in step_columns.values()] for step in run.steps))
    remarks = [f"{run.strategy}: {run.message}" for run in runs if run.message]
    remarks += _left_out(comparison)
    if starts := [run for run in runs if run.start_seconds is not None]:
        cost = (
            f"{format_seconds(starts[0].start_seconds)} and {format_bytes(starts[0].start_host_bytes)} of host memory"
        )
        remarks.append(f"Starting the device took {cost} more, which the table leaves out.")
    unsaid = [
        line
        for line in (*remarks, *comparison.notes)
        if line.partition(": ")[2] not in comparison.verdict or ": " not in line
    ]
    if unsaid:
        shared.say("", *unsaid)
    for run in runs:
        _print_findings(run)
    shared.say("", comparison.verdict.removesuffix(" ".join(comparison.advice)).rstrip(), *comparison.advice)
    chosen = comparison.recommended_plain or comparison.recommended
    if best := next((run for run in runs if run.strategy == chosen), None):
        print("\n" + "\n".join(f"    {printable(line)}".rstrip() for line in best.code.splitlines()))
