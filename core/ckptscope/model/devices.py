"""Device names: recognising them, and checking the ones that a user types."""

from __future__ import annotations

import re

from ckptscope.base.errors import UsageError

_NAME = re.compile(r"([a-z][a-z_]*)(?::([0-9]{1,3}))?")
TAGGABLE = ("cuda", "cpu", "mps", "xpu", "hpu", "npu", "mtia", "musa", "mlu", "gcu", "privateuseone")
USUAL_TARGETS = ("cuda:0", "cuda:1", "mps", "xpu:0")
_OTHER_WORDS = {
    **dict.fromkeys(("gpu", "gpus", "rocm", "hip", "nvidia", "amd", "device", "dev", "accelerator"), "cuda"),
    **dict.fromkeys(("metal", "apple", "mac"), "mps"),
    **dict.fromkeys(("host", "ram"), "cpu"),
    "intel": "xpu",
}
_UNTAGGABLE = {
    "meta": "meta tensors hold no data",
    "xla": "torch has no storage tag for XLA",
    "ipu": "torch has no storage tag for IPUs",
    "maia": "torch has no storage tag for MAIA",
    "lazy": "torch has no storage tag for lazy tensors",
}


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def index_of(device: str) -> int:
    index = device.partition(":")[2]
    return int(index) if index.isascii() and index.isdigit() and len(index) < 10 else 0


def canonical(device: str) -> str:
    """One spelling for each device: `cuda` is `cuda:0`, and `mps:0` is `mps`."""
    kind = kind_of(device)
    return kind if kind in ("cpu", "mps", "meta") else f"{kind}:{index_of(device)}"


def is_accelerator(device: str | None) -> bool:
    return device is not None and kind_of(device) not in ("cpu", "meta")


def looks_like_accelerator(text: str) -> bool:
    return len(text) < 20 and kind_of(text) in TAGGABLE and is_accelerator(text) and bool(_NAME.fullmatch(text))


def parse_target(text: str) -> str:
    """The tag to write for what a user typed. Raises rather than let a typo into a file."""
    from difflib import get_close_matches

    match = _NAME.fullmatch(text.strip().lower())
    if not match or int(match[2] or 0) > 127:
        raise UsageError(f"{text!r} is not a device; write it like cpu, cuda:0 or mps.")
    kind = match[1]
    if kind in _UNTAGGABLE:
        raise UsageError(f"{text!r} cannot be a target, since {_UNTAGGABLE[kind]}; use cpu instead.")
    if kind not in TAGGABLE:
        near = [_OTHER_WORDS[kind]] if kind in _OTHER_WORDS else get_close_matches(kind, TAGGABLE, 1)
        if near:
            meant = canonical(f"{near[0]}:{match[2] or 0}")
            raise UsageError(f"torch has no device called {text!r}; did you mean {meant}?")
        if match[2] is None:
            raise UsageError(
                f"{text!r} is not a known device; use cpu, cuda:0 or mps, or give a backend of "
                f"your own with its index, like {kind}:0."
            )
    return canonical(match[0])


def is_several(target: str) -> bool:
    """Whether a target lists devices to spread a model over."""
    return "," in target


def gpus_of(target: str) -> tuple[str, ...]:
    """The accelerators in a target that `parse_targets` gave."""
    return tuple(filter(is_accelerator, target.split(",")))


def parse_targets(text: str) -> str:
    """One device, or several joined by commas, in one spelling. A bare number is that CUDA device.

    The host takes what several GPUs cannot hold, so "cpu" is kept only after a lone GPU.
    """
    words = [word for word in re.split(r"[,\s]+", re.sub(r"\s*:\s*", ":", text)) if word] or [text]
    devices = [parse_target(f"cuda:{word}" if re.fullmatch("[0-9]+", word) else word) for word in words]
    if twice := [device for at, device in enumerate(devices) if device in devices[:at]]:
        raise UsageError(f"{text!r} names {twice[0]} twice; give each device once, as in cuda:0,cuda:1.")
    gpus = list(filter(is_accelerator, devices))
    if len({kind_of(gpu) for gpu in gpus}) > 1:
        raise UsageError(
            f"{text!r} mixes kinds of GPU, and torch uses one kind at a time; write it like cuda:0,cuda:1."
        )
    if len(gpus) > 1:
        return ",".join(gpus)
    return ",".join(sorted(devices, key=lambda device: device == "cpu"))
