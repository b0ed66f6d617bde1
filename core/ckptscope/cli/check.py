from __future__ import annotations

from typing import Any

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


@click.command()
@click.argument("file", type=LOCATION)
@click.option("--on", metavar="DEVICE", help="Ask about a machine with this device; cpu means no GPU.")
@click.option("--verify", is_flag=True, help="Read every byte, for CRC failures, NaN and Inf.")
@click.option("--against", metavar="FILE", type=LOCATION, help="Match the keys against another checkpoint.")
@model_option
@config_trust_option
@select_option
@python_option
@alone_option
@json_option
def command(file: str, as_json: bool, **options: Any) -> int:
    """Say whether FILE will load, and why not. Exits with 1 if there is an error."""
    with shared.progress_bar() as progress:
        report = ckptscope.check(file, progress=progress, **options)
    if as_json:
        shared.print_json(report)
    else:
        _print_report(report)
    return 1 if report.severity == ERROR else 0
