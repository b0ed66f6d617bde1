from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import ckptscope
from ckptscope.base.text import listed
from ckptscope.cli import _shared as shared
from ckptscope.cli._options import (
    LOCATION,
    alone_option,
    config_trust_option,
    json_option,
    model_option,
    python_option,
    select_option,
)
from ckptscope.findings.model import ERROR, Report

if TYPE_CHECKING:
    from ckptscope.api.several import Reports


def _print_report(report: Report) -> None:
    # The rest of the verdict repeats the first finding.
    shared.say(report.verdict.partition(". ")[0].rstrip(".") + "." if report.findings else report.verdict)
    for found in report.findings:
        shared.say("", f"{found.severity} [{found.code}] {found.message}")
        if found.advice:
            shared.say(f"  {found.advice}")
    if report.fix_command:
        but = f" all but {listed(report.unfixed)}" if report.unfixed else ""
        shared.say("", f"To fix{but}: {report.fix_command}")


def _print_several(reports: Reports) -> None:
    for report in reports.files:
        shared.say(f"== {report.file}")
        _print_report(report)
        shared.say("")
    shared.say(reports.verdict)


@click.command()
@click.argument("files", metavar="FILE...", type=LOCATION, nargs=-1, required=True)
@click.option("--on", metavar="DEVICE", help="Ask about a machine with this device; cpu means no GPU.")
@click.option("--verify", is_flag=True, help="Read every byte, for CRC failures, NaN and Inf.")
@click.option("--against", metavar="FILE", type=LOCATION, help="Match the keys against another checkpoint.")
@model_option
@config_trust_option
@select_option
@python_option
@alone_option
@json_option
def command(files: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Say whether each FILE will load, and why not. Exits with 1 if there is an error."""
    result: Report | Reports
    with shared.progress_bar() as progress:
        if len(files) == 1:
            result = ckptscope.check(files[0], progress=progress, **options)
        else:
            result = ckptscope.check(files, progress=progress, **options)
    if as_json:
        shared.print_json(result)
    elif isinstance(result, Report):
        _print_report(result)
    else:
        _print_several(result)
    return 1 if result.severity == ERROR else 0
