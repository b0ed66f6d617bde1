from __future__ import annotations

import importlib

import click

from ckptscope.cli._shared import LOCATION, python_option
from ckptscope.errors import CkptscopeError


@click.command()
@click.argument("file", type=LOCATION, required=False)
@python_option
def command(file: str | None, python: str | None) -> int:
    """Open the window. This is also what `ckptscope [FILE]` does."""
    try:
        # By name: the core never depends on the window.
        app = importlib.import_module("ckptscope_gui.app")
        return int(app.main(file, python))
    except ImportError as error:
        raise CkptscopeError(
            f"The window cannot start ({error}); run `python3 packaging/bootstrap.py app` to see to "
            "Qt's libraries, or use "
            "the commands in `ckptscope --help`."
        ) from None
