"""A target of several devices, and their sizes, in the forms in which people give them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ckptscope.base.errors import UsageError
from ckptscope.base.text import listed, parse_size
from ckptscope.model.devices import gpus_of, parse_targets

# One size for all GPUs, or one each: in the target's order, or by device as in accelerate's `max_memory`.
GpuSizes = int | str | Sequence[int | str] | Mapping[int | str, int | str]


def target_text(device: object) -> str:
    """A device or a list of them, as the command line would have it."""
    return ",".join(map(str, device)) if isinstance(device, (list, tuple)) else str(device)


def _size(given: object) -> int:
    if not isinstance(given, (int, float)):
        return parse_size(str(given))
    if not 0 <= given < float("inf"):
        raise UsageError("A GPU's size cannot be negative; give it in bytes, or like 24GiB.")
    return int(given)


def _in_the_targets_order(given: Mapping[int | str, int | str], device: object) -> list[int | str]:
    sizes = {parse_targets(str(name)): size for name, size in given.items()}
    gpus = gpus_of(parse_targets(target_text(device)))
    if lacking := [gpu for gpu in gpus if gpu not in sizes]:
        raise UsageError(f"gpu_memory has no size for {listed(lacking)}; give one for each GPU.")
    return [sizes[gpu] for gpu in gpus]


def parse_gpu_sizes(given: GpuSizes | None, device: object) -> tuple[int, ...]:
    """In bytes, for the GPUs of the target `device`."""
    if given is None:
        return ()
    if isinstance(given, Mapping):
        return tuple(map(_size, _in_the_targets_order(given, device)))
    if not isinstance(given, str):
        return tuple(map(_size, given)) if isinstance(given, Sequence) else (_size(given),)
    parts = re.split(r"\s*,\s*|(?<=[a-zA-Z])\s+", given.strip().removesuffix(","))
    if len({part[-1:].isdigit() for part in parts if part}) > 1:
        # "24,16GiB" may be two sizes, or one with a decimal comma.
        raise UsageError(f"{given!r} is unclear; give each size its unit, as in 24GiB,16GiB or 7.5GiB.")
    return tuple(map(_size, parts))
