"""Whether a file has all of its data."""

from __future__ import annotations

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.text import counted, listed
from ckptscope.model.checkpoint import TRAILING, Checkpoint


def damage(checkpoint: Checkpoint) -> str:
    """What is wrong with a file that has lost data; empty for a whole one."""
    if missing := [name for name, tensor in checkpoint.tensors if tensor.missing]:
        lack = f"The file lacks the data of {counted(len(missing), 'tensor')} ({listed(missing)})."
        causes = (problem.message for problem in checkpoint.problems if problem.severity == "error")
        return f"{next(causes, '')} {lack}".strip() if checkpoint.container.has_ranks else lack
    for each in checkpoint.family():
        for problem in each.problems:
            if problem.code != "repacked" and problem.severity == "error":
                return problem.message
        if any(storage.present < storage.nbytes for storage in each.storages):
            return "A storage is shorter than the file declares."
    return ""


def refused_ending(file: Checkpoint) -> str:
    """The bytes after a safetensors file's last tensor, in words. They cost no data, but its library refuses them."""
    if file.container.loader != "safetensors" or file.is_wrapped:
        return ""
    return next((remainder.name for remainder in file.remainders if remainder.what == TRAILING), "")


def require_whole(checkpoint: Checkpoint) -> None:
    checkpoint.check_unchanged()
    if found := damage(checkpoint):
        advice = "Get a fresh copy, or keep what is whole with `ckptscope export --salvage`."
        raise CkptscopeError(f"{found} {advice}", "truncated")


def require_loadable(checkpoint: Checkpoint) -> None:
    """Raises unless it is whole, and torch has a dtype for each of its weights."""
    require_whole(checkpoint)
    if checkpoint.needs_decoding:
        raise CkptscopeError(
            f"torch cannot hold the {checkpoint.format} blocks of {checkpoint.name}; "
            "load a copy made with `ckptscope export --dequantize`.",
            "needs-dequantize",
        )
