"""GGUF, llama.cpp's format: a header of settings and tensors, then blocks of quantized values."""

from __future__ import annotations

from ckptscope.formats._probe import Probe
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.format import Format

ORDER = 9
FORMAT = Format(
    "GGUF",
    no_remap="GGUF records no devices, so there is nothing to remap: llama.cpp places it as it loads. "
    "You can export its weights, decoded, as a .pth on a chosen device.",
    no_mmap="torch cannot read GGUF",
    is_flat=True,
    records_devices=False,
)


def read(probe: Probe) -> Checkpoint | None:
    if probe.head[:4] != b"GGUF":
        return None
    from ckptscope.formats._gguf.reader import read_model

    return read_model(probe, FORMAT)
