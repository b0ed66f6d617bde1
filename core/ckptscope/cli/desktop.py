from __future__ import annotations

import click

from ckptscope.cli._options import json_option
from ckptscope.cli._shared import print_json, say


@click.command()
@click.argument("action", type=click.Choice(["install", "remove"]))
@json_option
def command(action: str, as_json: bool) -> None:
    """Install or remove the menu entry, icon and file types, for this user."""
    # `--help` imports every command, and a bare checkout has only the core on its path, not the icons.
    from ckptscope.cli._desktop_entry import set_installed

    files = set_installed(action == "install")
    if as_json:
        print_json({"action": action, "files": files})
    else:
        say(
            *[f"{'Wrote' if action == 'install' else 'Removed'} {file}" for file in files] or ["Nothing was installed."]
        )
