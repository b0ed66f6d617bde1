from __future__ import annotations

import click
from click.shell_completion import get_completion_class

from ckptscope.cli._group import cli


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def command(shell: str) -> None:
    """Print the script that gives SHELL tab completion."""
    completer = get_completion_class(shell)
    assert completer
    print(completer(cli, {}, "ckptscope", "_CKPTSCOPE_COMPLETE").source())
