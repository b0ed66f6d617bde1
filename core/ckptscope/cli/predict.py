from __future__ import annotations

from typing import Any

import click

import ckptscope
from ckptscope.cli._loading import load_options, print_comparison
from ckptscope.cli._options import config_trust_option
from ckptscope.cli._shared import open_file, progress_bar


@click.command()
@load_options
@config_trust_option
def command(file: str, steps: bool, alone: bool, as_json: bool, **options: Any) -> None:
    """Work out each strategy's peak memory from the index alone. Needs no GPU."""
    with progress_bar() as progress:
        prediction = ckptscope.predict(open_file(file, progress, alone), progress=progress, **options)
    print_comparison(prediction, steps, as_json)
