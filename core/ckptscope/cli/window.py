from __future__ import annotations

import click

from ckptscope.cli import open_window
from ckptscope.cli._shared import LOCATION, python_option


@click.command()
@click.argument("file", type=LOCATION, required=False)
@python_option
def command(file: str | None, python: str | None) -> int:
    """Open the window. This is also what `ckptscope [FILE]` does."""
    return open_window(file, python)
