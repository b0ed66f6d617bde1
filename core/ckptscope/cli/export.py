from __future__ import annotations

from typing import Any

import click

import ckptscope
from ckptscope.cli._options import LOCATION, alone_option, force_option, json_option
from ckptscope.cli._saving import print_saved
from ckptscope.cli._shared import open_file, progress_bar
from ckptscope.model.repairs import DEFAULT_SHARD_SIZE, FORMATS

_EDIT_ORDER = "ckptscope.edit_order"


class _KeepsOrder(click.Command):
    """click gathers each option's values apart, but --rename and --drop apply as they were mixed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        ctx.meta[_EDIT_ORDER] = [option.name for option in given if option.name in ("rename", "drop")]
        return super().parse_args(ctx, args)


@click.command(cls=_KeepsOrder)
@click.argument("src", type=LOCATION)
@click.argument("dst", type=LOCATION)
@click.option("--portable", is_flag=True, help="Make a copy that default torch.load accepts; implies --to cpu.")
@click.option("--select", metavar="KEY", default="", help="Keep only this subtree.")
@click.option("--drop-optimizer", is_flag=True, help="Leave out optimizer state.")
@click.option("--state-dict", is_flag=True, help="Turn each pickled model into exactly its state dict.")
@click.option("--strip-prefix", metavar="P", default="", help="Remove P from the start of keys.")
@click.option("--add-prefix", metavar="P", default="", help="Put P before the weights' keys.")
@click.option(
    "--rename", metavar="REGEX=NEW", multiple=True, help="Replace REGEX in keys; NEW may use \\1. Repeatable."
)
@click.option("--drop", metavar="REGEX", multiple=True, help="Leave out the keys that match. In order with --rename.")
@click.option("--tie", metavar="NEW=KEY", multiple=True, help="Add the key NEW for the tensor of KEY. Repeatable.")
@click.option("--dequantize", is_flag=True, help="Decode quantized weights, under the plain model's names.")
@click.option("--dtype", metavar="D", help="Cast floating-point tensors, to float16 for example.")
@click.option("--to", metavar="DEVICE", help="The device to save on.")
@click.option(
    "--format",
    type=click.Choice(FORMATS),
    help="legacy is for torch before 1.6; huggingface is a folder for from_pretrained. Default: by DST's name.",
)
@click.option("--max-shard-size", metavar="SIZE", help=f"For --format huggingface. Default: {DEFAULT_SHARD_SIZE}.")
@click.option("--compact/--no-compact", default=True, help="Keep only the viewed part of each storage (default).")
@click.option("--salvage", is_flag=True, help="Keep the whole tensors of a damaged file.")
@click.option("--dry-run", is_flag=True, help="Say what would change, and write nothing.")
@force_option
@alone_option
@json_option
def command(src: str, dst: str, alone: bool, as_json: bool, **options: Any) -> None:
    """Write a repaired copy: a .pth, safetensors if DST ends in .safetensors, or a Hugging Face folder."""
    given = {"rename": iter(options.pop("rename")), "drop": ((pattern, None) for pattern in options.pop("drop"))}
    options["rename"] = [next(given[name]) for name in click.get_current_context().meta[_EDIT_ORDER]]
    with progress_bar() as progress:
        result = ckptscope.export(open_file(src, progress, alone), dst, progress=progress, **options)
    print_saved(result, as_json)
