"""Every place at which a checkpoint records a device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ckptscope.base.text import natural_key
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.parallel import parallel_wrappers


class Place(NamedTuple):
    """Somewhere that a file names a device. `other_places` lists all but the tensors."""

    kind: Literal["tensor", "value", "generator", "device_ids", "class", "code"]
    device: str
    where: str


def other_places(checkpoint: Checkpoint) -> Iterator[Place]:
    names = {id(device): name for name, device in reversed(checkpoint.index.devices)}
    for each in checkpoint.family():
        for document in each.documents:
            builder = document.builder
            for device in builder.devices:
                yield Place("generator" if device.of_generator else "value", device.text, names.get(id(device), ""))
            for wrapper in parallel_wrappers(builder):
                owner = checkpoint.index.name_of(wrapper.owner) or ""
                yield from (Place("device_ids", device, owner) for device in wrapper.devices)
            for path in {path for path, tensor in builder.constructed if ".cuda." in path}:
                yield Place("class", "cuda", path)
        for name, source in each.code.items():
            from ckptscope.model.contents.script_code import code_literals  # Few files have code.

            yield from (Place("code", device, name) for device in code_literals(source))


def storage_tags(checkpoint: Checkpoint) -> Counter[str]:
    """The number of storages on each device."""
    return Counter(s.device for each in checkpoint.family() for s in each.storages if s.device)


def named_devices(*files: Checkpoint) -> list[str]:
    """Every device that the files name anywhere."""
    found = {device for file in files for device in storage_tags(file)}
    found |= {place.device for file in files for place in other_places(file) if place.kind != "class"}
    return sorted(found - {"meta"}, key=natural_key)
