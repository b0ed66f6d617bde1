"""The warnings that remap and export share, and the rule that a copy in doubt spares its source."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from ckptscope.base.errors import Cancelled, CkptscopeError, Failure, UsageError
from ckptscope.base.jobs import Job
from ckptscope.model.checkpoint import SUFFIXES, Checkpoint
from ckptscope.model.crcs import failed_records
from ckptscope.model.placement import Placement
from ckptscope.model.repairs import FORMATS
from ckptscope.saving.results import Remark, Remarks
from ckptscope.storage import sources

_OTHER_FORMATS = {
    **dict.fromkeys((".gguf", ".ggml"), "GGUF"),
    **dict.fromkeys((".onnx", ".ort"), "ONNX"),
    **dict.fromkeys((".h5", ".hdf5", ".keras", ".pb", ".tflite"), "a TensorFlow or Keras model"),
    **dict.fromkeys((".npy", ".npz"), "NumPy's format"),
    **dict.fromkeys((".engine", ".plan", ".trt"), "a TensorRT engine"),
    **dict.fromkeys((".mlmodel", ".mlpackage"), "a Core ML model"),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst"), "compressed"),
    **dict.fromkeys((".safetensor", ".sft"), "safetensors (whose files end in .safetensors)"),
    ".msgpack": "Flax's format",
    ".pte": "an ExecuTorch program",
    ".json": "JSON",
}


def chosen_format(asked: str | None, destination: str, *, as_safetensors: bool) -> str:
    """The format that was `asked` for, or else the one that the name suggests. With no name, `as_safetensors` does."""
    is_so_named = destination.lower().endswith(".safetensors")
    if asked is None:
        return "safetensors" if is_so_named or (as_safetensors and not destination) else "torch"
    if asked not in FORMATS:
        raise UsageError(f"Cannot write the format {asked!r}; choose one of {', '.join(FORMATS)}.")
    if asked == "huggingface" and destination.lower().endswith(SUFFIXES) and not os.path.isdir(destination):
        raise UsageError(f"The copy is a folder, and {destination} is a file's name; give a new folder's name.")
    if is_so_named and asked not in ("safetensors", "huggingface"):
        raise UsageError(f"Loaders would take a {asked} file of this name for safetensors; end its name in .pth.")
    return asked


def warn_of_a_misleading_name(destination: str, notes: Remarks, also: tuple[str, ...] = ()) -> None:
    """A name converts nothing. `also` lists suffixes of torch's own that this kind of copy does not live up to."""
    suffix = os.path.splitext(destination)[1].lower()
    if what := _OTHER_FORMATS.get(suffix, "a program" if suffix in also else ""):
        notes.warn(f"The name ends in {suffix}, but the copy is a torch checkpoint, and not {what}")


def warn_of_failed_records(checkpoint: Checkpoint, notes: Remarks, job: Job) -> None:
    # These get a fresh CRC. A pickle that someone patched by hand fails too, so this is no refusal.
    for name in failed_records(checkpoint, job):
        notes.warn("Failed its CRC in the source, so the copy may hold damage that no longer shows", name)


def _is_at_stake(source: str, destination: str) -> bool:
    """The destination may be the source under another spelling, a folder above it, or a file of its folder."""
    with contextlib.suppress(OSError):
        if os.path.samefile(source, destination):
            return True
    is_inside = os.path.isfile(destination) and sources.lies_in(destination, source)
    return is_inside or sources.lies_in(source, destination)


def spare_the_original(checkpoint: Checkpoint, destination: str, notes: Remarks) -> None:
    """A copy that is in doubt, or that lost something unasked, never replaces its source."""
    doubts = [remark for remark in notes.frozen() if remark.is_warning]
    files = (*checkpoint.files, *checkpoint.companions.values())
    if doubts and any(_is_at_stake(file, destination) for file in files):
        raise CkptscopeError(f"{doubts[0]}. The original was kept; save the copy under another name.")


def refusal_of(rehearsal: Callable[[], None]) -> Failure | None:
    """The error that would stop a save. A dry run reports it beside its preview, and does not fail."""
    try:
        rehearsal()
    except Cancelled:
        raise
    except CkptscopeError as error:
        return Failure.of(error)
    return None


def what_stays(checkpoint: Checkpoint, placement: Placement) -> tuple[Remark, ...]:
    stayed = Remarks()
    for file in (checkpoint, *placement.rank_files) if placement.targets - {"cpu"} else ():
        for name, tensor in file.tensors:
            for why in filter(None, (placement.joined_on_host(tensor), *map(placement.held_back, tensor.storages))):
                stayed.add(f"Kept on the CPU, because {why}", name)
    return stayed.frozen()
