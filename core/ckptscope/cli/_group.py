"""The group that holds the commands."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

import click

import ckptscope
from ckptscope.base import discovery, system
from ckptscope.base.errors import Cancelled, UsageError
from ckptscope.cli._failures import report_failure
from ckptscope.cli._wildcards import expanded

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


_COMMANDS = "ckptscope.cli"


class _Commands(click.Group):
    """Imports only the command that is run. Anything that is not a command is for the window."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return discovery.module_names(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{_COMMANDS}.{cmd_name}").command
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        return super().shell_complete(ctx, incomplete) or [CompletionItem(incomplete, type="file")]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = (*self.list_commands(ctx), "--help", "-h", "--version")
        if not ctx.resilient_parsing and (not args or args[0] not in own):
            is_bare_word = args and args[0].isalpha() and not os.path.exists(args[0])
            args = args if is_bare_word else ["window", *args]
        # A traced script's arguments are its own.
        if system.WINDOWS and args and args[0] != "trace" and (command := self.get_command(ctx, args[0])):
            options = [option for option in command.params if isinstance(option, click.Option) and not option.is_flag]
            args = expanded(args, {name for option in options for name in option.opts})
        return super().parse_args(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ckptscope.__version__, message="ckptscope %(version)s")
def cli() -> None:
    """See what is in a PyTorch checkpoint, move it to any device, and watch what loading it costs.

    `ckptscope [FILE]...` opens the window, with a tab each. FILE may be a file, a folder of shards or a URL.
    """


def run_command() -> int:
    try:
        # click's own expansion would also take a key's $, % and brackets for the shell's.
        return int(cli.main(prog_name="ckptscope", standalone_mode=False, windows_expand_args=False) or 0)
    except click.ClickException as error:
        report_failure(UsageError(error.format_message()))
        error.show()
        return error.exit_code
    except click.Abort:
        raise Cancelled from None
