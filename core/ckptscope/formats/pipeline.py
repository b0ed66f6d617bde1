"""A diffusers pipeline: `model_index.json`, and a subfolder for each component."""

from __future__ import annotations

from ckptscope.formats._probe import Probe
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.format import Format

ORDER = 0
FORMAT = Format("pipeline", no_mmap="", is_folder=True, is_sharded=True, is_flat=True, has_components=True)


def read(probe: Probe) -> Checkpoint | None:
    names = [probe.name] if probe.folder is None else probe.folder
    if probe.alone or "model_index.json" not in names:
        return None
    from ckptscope.formats._components import read_pipeline

    return read_pipeline(probe, FORMAT)
