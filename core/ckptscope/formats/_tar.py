"""The members of an uncompressed tar."""

from __future__ import annotations

from ckptscope import limits
from ckptscope.errors import cut_short, damaged
from ckptscope.formats._probe import Probe
from ckptscope.sources import ByteSource, Window
from ckptscope.sources.base import SourceFile


def tar_members(probe: Probe) -> dict[str, ByteSource] | None:
    """None if the file is no tar. The last member is short if the file is."""
    if probe.head[257:262] != b"ustar":
        return None
    import tarfile

    members: dict[str, ByteSource] = {}
    try:
        with tarfile.open(fileobj=SourceFile(probe.source), mode="r:") as tar:
            position = -1
            for count, member in enumerate(tar):
                if member.name in members or member.offset <= position or member.size < 0 or count > limits.RECORDS:
                    raise damaged("its tar repeats a member")
                position = member.offset
                if member.isreg() and not member.issparse():
                    size = min(member.size, probe.source.size - member.offset_data)
                    members[member.name] = Window(probe.source, member.offset_data, size)
    except tarfile.TarError as error:
        if not members:
            raise cut_short(f"its tar cannot be read: {error}") from None
    return members
