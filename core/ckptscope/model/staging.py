"""The size of the ring of pinned buffers through which a load reaches a device. A prediction asks for it too."""

from __future__ import annotations

from ckptscope.base.threads import cores

SLOT_BYTES = 4 << 20
_FEWEST_SLOTS, _MOST_SLOTS, _SLOTS_A_CORE = 4, 64, 4
# Pinning takes about half a second a GB, so a larger ring pays only for a large load.
_LOADED_BYTES_A_SLOT = 128 << 20


def ring_slots(loaded_bytes: int) -> int:
    """How many buffers a load of this size may pin."""
    return max(_FEWEST_SLOTS, min(loaded_bytes // _LOADED_BYTES_A_SLOT, _SLOTS_A_CORE * cores(), _MOST_SLOTS))
