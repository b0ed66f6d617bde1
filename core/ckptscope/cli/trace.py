from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import signal
import textwrap
from collections.abc import Iterator

import click

import ckptscope
from ckptscope.base.jobs import CancelToken
from ckptscope.base.text import counted, printable
from ckptscope.cli._options import LOCATION, json_option, python_option
from ckptscope.cli._shared import print_json, say, table_lines, warn
from ckptscope.loading.tracing import text
from ckptscope.loading.tracing.results import Trace, TraceFinding

_NARROWEST_CODE, _WIDEST_CODE = 32, 72
_WIDEST_PROSE = 100


@contextlib.contextmanager
def _cancel_on_interrupt() -> Iterator[CancelToken]:
    """Ctrl+C stops the script, and what was measured is still shown."""
    token = CancelToken()
    usual = {number: signal.signal(number, lambda *_: token.cancel()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield token
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def _print_lines(trace: Trace, width: int) -> None:
    columns = text.figure_columns(trace)
    flagged = {(finding.file, finding.line) for finding in trace.findings}

    def table(code_width: int) -> list[str]:
        rows = [["", "Line", "Code", *columns]]
        for step in trace.steps:
            mark = "!" if (step.file, step.line) in flagged else ""
            place, code = text.line_name(trace, step.file, step.line), text.one_line(step.code, code_width)
            rows.append([mark, place, code, *(cell(step) for cell, _, _ in columns.values())])
        rows.append(["", "", "Total", *(total for _, total, _ in columns.values())])
        rows.append(["", "", "Peak", *(peak for _, _, peak in columns.values())])
        return table_lines(rows, left=3)

    spare = width - max(map(len, table(_NARROWEST_CODE)))
    say(*table(min(_WIDEST_CODE, _NARROWEST_CODE + max(0, spare))))


def _print_prose(prose: str, width: int, indent: str = "") -> None:
    lines = textwrap.wrap(
        printable(prose), width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    say(*lines)


def _print_findings(findings: list[TraceFinding], width: int) -> None:
    """These share their advice, so it is given once."""
    for finding in findings:
        place = f"{os.path.basename(finding.file)}:{finding.line}"
        say("")
        click.secho(printable(f"! {place}: {finding.title} [{finding.code}]"), bold=True)
        _print_prose(finding.message, width, "  ")
    _print_prose(findings[0].advice.partition("\n")[0], width, "  ")
    for line in findings[0].corrected.expandtabs(4).splitlines():
        click.secho(f"      {printable(line)}", fg="green")


def _print_trace(trace: Trace) -> None:
    width = shutil.get_terminal_size((120, 24)).columns
    prose_width = min(width, _WIDEST_PROSE)
    _print_prose(f"{os.path.basename(trace.script)}: {trace.message}", prose_width)
    if trace.steps:
        say("")
        _print_lines(trace, width)
    say("")
    for aside in text.asides(trace):
        _print_prose(aside, prose_width)
    for _, findings in itertools.groupby(trace.findings, key=lambda finding: finding.advice):
        _print_findings(list(findings), prose_width)
    say("", f"{counted(len(trace.findings), 'finding')}." if trace.findings else "No findings.")


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=LOCATION, metavar="SCRIPT.py")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("--to-end", is_flag=True, help="Go on past the first forward pass.")
@python_option
@json_option
def command(script: str, args: tuple[str, ...], to_end: bool, python: str | None, as_json: bool) -> int:
    """Run your own script, and show what each line cost and where the weights went.

    Options go before SCRIPT.py; all that follows is the script's. It runs up to its first forward pass, and what
    it prints goes to standard error. The exit status is the script's.
    """
    if ours := [word for word in args if word in ("--json", "--to-end", "--python")]:
        warn(f"note: {ours[0]} goes to the script. For ckptscope to take it, put it before {script}.")
    with _cancel_on_interrupt() as cancel:
        trace = ckptscope.trace(script, args, to_end=to_end, python=python, cancel=cancel)
    if as_json:
        print_json(trace)
    else:
        _print_trace(trace)
    return 0 if trace.status == "done" else trace.exit_code or 1
