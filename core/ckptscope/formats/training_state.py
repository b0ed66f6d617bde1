"""A trainer's folder whose weights have none of the usual names, or lie in subfolders."""

from __future__ import annotations

from ckptscope.formats._probe import Probe
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.format import Format

# After every other kind of folder.
ORDER = 99
FORMAT = Format("components", no_mmap="", is_folder=True, is_sharded=True, is_flat=True, has_components=True)


def read(probe: Probe) -> Checkpoint | None:
    if probe.alone or probe.folder is None:
        return None
    from ckptscope.formats._components import read_training_state

    return read_training_state(probe, probe.folder, FORMAT)
