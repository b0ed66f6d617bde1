"""Folders in which each rank of a distributed run saved its own part. Here they are only told apart, by their names."""

from __future__ import annotations

from ckptscope.formats._probe import Probe
from ckptscope.model.checkpoint import Checkpoint

# After the folders of whole weights, which some trainers save beside their ranks' files.
ORDER = 3


def read(probe: Probe) -> Checkpoint | None:
    names = probe.folder
    if probe.alone or not names or "data.pkl" in names:
        return None
    from ckptscope.formats._ranks import consolidated, dtensors, megatron, safetensors_slices, zero

    megatron.refuse(probe, names)
    for reader in (zero.read, consolidated.read, safetensors_slices.read, dtensors.read):
        if checkpoint := reader(probe, names):
            return checkpoint
    return None
