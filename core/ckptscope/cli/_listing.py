"""Prints what `info` finds. It needs no click, which would take a quarter of the time."""

from __future__ import annotations

import gc
import json

from ckptscope.api.describing import Info, describe_all_but_tensors, describe_tensor
from ckptscope.base import codec
from ckptscope.base.text import format_bytes, format_shape, listed, printable, shorten
from ckptscope.cli._shared import open_file, say, table_lines, warn
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import names_of, tensors_of
from ckptscope.model.tensors import Tensor


def _kinds(checkpoint: Checkpoint) -> tuple[list[Tensor], list[int]]:
    """One tensor of each kind, and each tensor's place in that list. A large file has few kinds to describe."""
    examples: list[Tensor] = []
    known: dict[object, int] = {}
    places = []
    for tensor in tensors_of(checkpoint.tensors):
        storage = tensor.storage
        kind: object = tensor
        if storage and storage.present == storage.nbytes and tensor.kind == "dense" and not tensor.stated_device:
            kind = id(tensor.geometry), tensor.dtype, storage.device, storage.nbytes, tensor.shard
        if (place := known.get(kind)) is None:
            place = known[kind] = len(examples)
            examples.append(tensor)
        places.append(place)
    return examples, places


def _json_fields(tensor: Tensor) -> str:
    """The keys that tensors of one kind have in common."""
    fields = codec.encode_fields(describe_tensor("", tensor))
    del fields["name"], fields["storage"]
    return json.dumps(fields)[1:-1]


def _print_json(checkpoint: Checkpoint, info: Info) -> None:
    """The same as encoding `ckptscope.info`'s result, and several times as fast."""
    report = codec.encode_fields(info)
    del report["tensors"]
    quoted = json.encoder.encode_basestring_ascii
    examples, places = _kinds(checkpoint)
    fields = [_json_fields(tensor) for tensor in examples]
    names = map(quoted, names_of(checkpoint.tensors))
    storages = [quoted(tensor.storage.key) if tensor.storage else "null" for tensor in tensors_of(checkpoint.tensors)]
    tensors = [
        f'{{"name": {name}, {fields[place]}, "storage": {storage}}}'
        for name, place, storage in zip(names, places, storages, strict=True)
    ]
    print(json.dumps(report)[:-1], ', "tensors": [', ", ".join(tensors), "]}", sep="")


def _cells(tensor: Tensor) -> tuple[str, ...]:
    storage = tensor.storage
    stored = f"of {format_bytes(storage.nbytes)} stored" if storage and storage.nbytes > tensor.nbytes else ""
    kind = "" if tensor.kind in ("dense", "chunked") else tensor.kind
    remark = " ".join(filter(None, (stored, kind, tensor.shard, "MISSING" if tensor.missing else "")))
    return tensor.device or "–", tensor.dtype, format_shape(tensor.shape), format_bytes(tensor.nbytes), remark


def _print_tensors(checkpoint: Checkpoint) -> None:
    examples, places = _kinds(checkpoint)
    heading, *lines = table_lines([("Device", "Dtype", "Shape", "Size", ""), *map(_cells, examples)], left=3)
    names = list(names_of(checkpoint.tensors))
    if not "".join(names).isprintable():
        names = [printable(name) for name in names]
    width = min(100, max(len("Name"), max(map(len, names))))
    rows = [f"{name.ljust(width)}  {lines[place]}" for name, place in zip(names, places, strict=True)]
    print(f"\n{'Name':{width}}  {heading}", "\n".join(rows), sep="\n")


def _print_companions(info: Info) -> None:
    rows = [("File", "Role", "Device", "Tensors", "Size")]
    for each in info.companions:
        figures = (f"{len(each.tensors):,}", format_bytes(each.file_bytes)) if each.format else ("–", "UNREADABLE")
        rows.append((each.file, each.role, listed(each.devices) or "–", *figures))
    say("", "Companions:", *(f"  {line}" for line in table_lines(rows, left=3)))
    for each in info.companions:
        if each.problem:
            warn(f"{each.file}: {each.problem}")


def _print_text(checkpoint: Checkpoint, info: Info) -> None:
    say(info)
    if info.parameters_unknown:
        say(f"The parameters cannot be counted, since {info.parameters_unknown}.")
    if checkpoint.quantized:
        from ckptscope.cli._quantized import print_quantized

        print_quantized(checkpoint, _cells)
    elif checkpoint.tensors:
        _print_tensors(checkpoint)
    if info.companions:
        _print_companions(info)
    if places := list(dict.fromkeys(info.other_devices)):
        print("\nDevices named elsewhere in the file:")
        say(*(f"  {place.device}  {place.kind}  {place.where}" for place in places))
    for name, table in info.metadata.items():
        say("", f"{name}:", *(f"  {shorten(key)}  {shorten(value, 200)}" for key, value in table.items()))
    for problem in info.problems:
        warn(f"{problem.severity}: {problem.message}")


def print_info(file: str, *, alone: bool, as_json: bool) -> None:
    gc.disable()
    checkpoint = open_file(file, None, alone)
    (_print_json if as_json else _print_text)(checkpoint, describe_all_but_tensors(checkpoint))
    gc.freeze()  # Or Python would walk all that was made since opening, just to exit.
