"""Checkpoints inside gzip, bzip2, xz or an ordinary tar."""

from __future__ import annotations

from ckptscope.checkpoint import Checkpoint
from ckptscope.formats._members import CODECS, bundled, may_be_checkpoint, open_member, unwrapped
from ckptscope.formats._probe import Probe
from ckptscope.formats._tar import tar_members
from ckptscope.sources.compressed import inflate, spool

ORDER = 70


def read(probe: Probe) -> Checkpoint | None:
    if codec := CODECS.get(probe.head[:3]):
        if not may_be_checkpoint(next(inflate(probe.source, codec), b"")):
            return None
        return unwrapped(
            probe, probe.open_inner(spool(inflate(probe.source, codec), probe.source.size, probe.job)), codec
        )
    sources = tar_members(probe) or {}
    members = {name: member for name, source in sources.items() if (member := open_member(probe, source))}
    if not members:
        return None
    if len(sources) == 1:
        return unwrapped(probe, next(iter(members.values())), "a tar")
    checkpoint = bundled(probe, members)
    checkpoint.no_remap = "A tar of several files cannot be remapped; unpack it and remap the checkpoints in it."
    return checkpoint
