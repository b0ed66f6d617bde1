from __future__ import annotations

import os

import click


@click.command()
def command() -> None:
    """Answer a window's requests on standard input and output. "Connect to host" runs this over ssh."""
    from ckptscope.service.server import Server

    Server().serve()
    os._exit(0)  # A thread is still blocked on standard input.
