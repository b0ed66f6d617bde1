"""What a save reports, and the checks that remap and export share."""

from __future__ import annotations

from dataclasses import dataclass

from ckptscope import sources
from ckptscope.checkpoint import Checkpoint
from ckptscope.errors import CkptscopeError
from ckptscope.jobs import Job
from ckptscope.saving.crcs import failed_records
from ckptscope.saving.placement import Placement
from ckptscope.text import counted, format_bytes, listed


@dataclass(frozen=True)
class Move:
    """`places` counts what is not a storage: values, literals in code, and `device_ids`."""

    old: str
    new: str
    storages: int
    nbytes: int
    places: int

    def __str__(self) -> str:
        parts = [f"{counted(self.storages, 'storage')} ({format_bytes(self.nbytes)})"] * bool(self.storages)
        parts += [counted(self.places, "other place")] * bool(self.places)
        route = f"{self.old}, unchanged" if self.old == self.new else f"{self.old} -> {self.new}"
        return f"{route}: {', '.join(parts)}"


@dataclass(frozen=True)
class Remark:
    """One thing to know about some keys: why they stayed, or how they changed."""

    text: str
    keys: tuple[str, ...] = ()
    is_warning: bool = False

    def __str__(self) -> str:
        return f"{self.text}: {listed(self.keys, 4)}" if self.keys else self.text


@dataclass(frozen=True)
class SaveResult:
    """For a preview, `destination` is empty and `size` is an estimate."""

    destination: str
    format: str
    size: int
    tensors: int
    moves: tuple[Move, ...] = ()
    stayed: tuple[Remark, ...] = ()
    changes: tuple[Remark, ...] = ()
    notes: tuple[Remark, ...] = ()
    # The first names, each with what it was before.
    renamed: tuple[tuple[str, ...], ...] = ()


class Remarks:
    """Gathers keys under the text that applies to them."""

    def __init__(self) -> None:
        self._keys: dict[str, dict[str, None]] = {}
        self._warnings: set[str] = set()

    def add(self, text: str, key: str = "") -> None:
        keys = self._keys.setdefault(text, {})
        if key:
            keys[key] = None

    def warn(self, text: str, key: str = "") -> None:
        """For something that the copy has lost, or may have wrong."""
        self.add(text, key)
        self._warnings.add(text)

    def frozen(self) -> tuple[Remark, ...]:
        remarks = (Remark(text, tuple(keys), text in self._warnings) for text, keys in self._keys.items())
        return tuple(sorted(remarks, key=lambda remark: not remark.is_warning))


def warn_of_losses(checkpoint: Checkpoint, notes: Remarks, job: Job) -> None:
    for name in (name for each in checkpoint.family() for name in each.strays):
        notes.warn("Left out, being outside the checkpoint in its zip", name)
    # These get a fresh CRC. A pickle that someone patched by hand fails too, so this is no refusal.
    for name in failed_records(checkpoint, job):
        notes.warn("Failed its CRC in the source, so the copy may hold damage that no longer shows", name)


def spare_the_original(checkpoint: Checkpoint, destination: str, notes: Remarks) -> None:
    """A copy that is in doubt never replaces the only good one."""
    doubts = [remark for remark in notes.frozen() if remark.is_warning]
    if doubts and any(sources.lies_in(file, destination) for file in checkpoint.files):
        raise CkptscopeError(f"{doubts[0]}. The original was kept; save the copy under another name.")


def what_stays(checkpoint: Checkpoint, placement: Placement) -> tuple[Remark, ...]:
    stayed = Remarks()
    for name, tensor in checkpoint.tensors if placement.targets - {"cpu"} else ():
        for storage in tensor.storages:
            if why := placement.held_back(storage):
                stayed.add(f"Kept on the CPU, because {why}", name)
    return stayed.frozen()


def damage(checkpoint: Checkpoint) -> str:
    """What is wrong with a file that has lost data; empty for a whole one."""
    if missing := [name for name, tensor in checkpoint.tensors if tensor.missing]:
        return f"The file lacks the data of {counted(len(missing), 'tensor')} ({listed(missing)})."
    for each in checkpoint.family():
        for problem in each.problems:
            if problem.code != "repacked" and problem.severity == "error":
                return problem.message
        if any(storage.present < storage.nbytes for storage in each.storages):
            return "A storage is shorter than the file declares."
    return ""


def require_whole(checkpoint: Checkpoint) -> None:
    checkpoint.check_unchanged()
    if found := damage(checkpoint):
        raise CkptscopeError(f"{found} Get a fresh copy, or keep what is whole with `ckptscope export --salvage`.")
