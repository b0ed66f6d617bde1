from __future__ import annotations

import json
import pathlib
from typing import Any

import click

import ckptscope
from ckptscope.base.errors import UsageError
from ckptscope.cli._options import LOCATION, alone_option, force_option, json_option
from ckptscope.cli._saving import print_saved
from ckptscope.cli._shared import open_file, progress_bar

_MAP_FORMS = (
    'give JSON such as {"embed": 0, "layers": 1}, a file of that, '
    "or a file from `predict --device cuda:0,cuda:1 --json`"
)


def _mapping(pairs: tuple[str, ...]) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in pairs:
        old, _, new = pair.lower().replace(" ", "").partition("=")
        if not old or not new or mapping.setdefault(old, new) != new:
            raise UsageError(f"--map {pair} is unclear; give each device once, as in --map cuda:3=cuda:0.")
    return mapping


def _device_map(given: str) -> dict[str, object]:
    """From JSON, or a file of it. Of a saved prediction or comparison, that is its plan."""
    try:
        found = json.loads(given if given.lstrip().startswith("{") else pathlib.Path(given).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"--device-map cannot be read ({error}); {_MAP_FORMS}.", "bad-device-map") from None
    if isinstance(found, dict) and "runs" in found:
        plan = found.get("plan")
        found = plan.get("file_map") if isinstance(plan, dict) else None
    if not isinstance(found, dict):
        raise UsageError(f"--device-map holds no map or plan; {_MAP_FORMS}.", "bad-device-map")
    return found


@click.command()
@click.argument("src", type=LOCATION)
@click.argument("dst", type=LOCATION)
@click.option(
    "--to",
    metavar="DEVICE",
    help="The device for everything that --map does not name. Several, as cuda:0,cuda:1, share the weights.",
)
@click.option("--gpu-memory", metavar="SIZES", help="With several devices, each one's size, or one for all.")
@click.option(
    "--device-map", metavar="JSON", help="A device for each module, as in accelerate; or a file of that, or of a plan."
)
@click.option("--map", "pairs", metavar="OLD=NEW", multiple=True, help="Move one device; may be repeated.")
@click.option("--verify", is_flag=True, help="Read the data again, and compare it with the source.")
@click.option("--dry-run", is_flag=True, help="Say what would change, and write nothing.")
@force_option
@alone_option
@json_option
def command(src: str, dst: str, pairs: tuple[str, ...], alone: bool, as_json: bool, **options: Any) -> None:
    """Copy SRC to DST with new devices. Needs no GPU, and changes nothing else."""
    mapping = _mapping(pairs)
    if options["device_map"] is not None:
        options["device_map"] = _device_map(options["device_map"])
    with progress_bar() as progress:
        result = ckptscope.remap(open_file(src, progress, alone), dst, map=mapping, progress=progress, **options)
    print_saved(result, as_json)
