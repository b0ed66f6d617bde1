from __future__ import annotations

import functools
import gc
import json
from typing import Any

import click

from ckptscope import codec
from ckptscope.checkpoint import Checkpoint
from ckptscope.cli._shared import LOCATION, alone_option, json_option, open_file, print_table, say, warn
from ckptscope.contents.places import other_places
from ckptscope.contents.summary import summarise
from ckptscope.jobs import Job
from ckptscope.tensors import Tensor
from ckptscope.text import format_bytes, format_shape


def _entry(name: str, tensor: Tensor) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": name,
        "dtype": tensor.dtype,
        "shape": tensor.shape,
        "device": tensor.device,
        "nbytes": tensor.nbytes,
    }
    if storage := tensor.storage:
        entry["storage"], entry["storage_bytes"] = storage.key, storage.nbytes
    if tensor.kind != "dense":
        entry["kind"] = tensor.kind
    if tensor.missing:
        entry["missing"] = True
    if tensor.shard:
        entry["shard"] = tensor.shard
    if tensor.chunks:
        entry["chunks"] = [{"offsets": chunk.offsets, "sizes": chunk.sizes} for chunk in tensor.chunks]
    return entry


def _print_json(checkpoint: Checkpoint) -> None:
    report = {
        **codec.encode(summarise(checkpoint)),
        "other_devices": [place._asdict() for place in other_places(checkpoint)],
        "problems": [problem._asdict() for problem in checkpoint.problems],
        "tensors": [_entry(name, tensor) for name, tensor in checkpoint.tensors],
    }
    print(json.dumps(report, check_circular=False))


def _print_text(checkpoint: Checkpoint) -> None:
    shape_text, size_text = functools.cache(format_shape), functools.cache(format_bytes)

    def remark(tensor: Tensor) -> str:
        is_view = tensor.storage and tensor.storage.nbytes > tensor.nbytes
        stored = f"of {size_text(tensor.storage.nbytes)} stored" if tensor.storage and is_view else ""
        kind = "" if tensor.kind in ("dense", "chunked") else tensor.kind
        return " ".join(filter(None, (stored, kind, tensor.shard, "MISSING" * tensor.missing)))

    say(summarise(checkpoint))
    if checkpoint.tensors:
        rows = (
            (n, t.device or "–", t.dtype, shape_text(t.shape), size_text(t.nbytes), remark(t))
            for n, t in checkpoint.tensors
        )
        print()
        print_table(("Name", "Device", "Dtype", "Shape", "Size", ""), rows, left=4)
    if places := list(dict.fromkeys(other_places(checkpoint))):
        print("\nDevices named elsewhere in the file:")
        say(*(f"  {place.device}  {place.kind}  {place.where}" for place in places))


@click.command()
@click.argument("file", type=LOCATION)
@alone_option
@json_option
def command(file: str, alone: bool, as_json: bool) -> None:
    """List every tensor's saved device, dtype, shape and size."""
    gc.disable()
    checkpoint = open_file(file, Job(), alone)
    (_print_json if as_json else _print_text)(checkpoint)
    for problem in () if as_json else checkpoint.problems:
        warn(f"{problem.severity}: {problem.message}")
