"""A zip that was unpacked into a folder."""

from __future__ import annotations

import contextlib
import os
import stat

from ckptscope.errors import changed
from ckptscope.sources import ByteSource, FileSource
from ckptscope.zips.reader import Archive, Record


def _sizes_and_times(folder: str) -> dict[str, tuple[int, int]]:
    found = {}
    for place, _, names in os.walk(folder):
        for path in sorted(os.path.join(place, name) for name in names):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    found[os.path.relpath(path, folder).replace(os.sep, "/")] = status.st_size, status.st_mtime_ns
    return found


class _Listing(ByteSource):
    """Has no bytes of its own, but knows whether the folder's have changed."""

    size = 0

    def __init__(self, folder: str) -> None:
        self._folder, self.files = folder, _sizes_and_times(folder)

    def check_unchanged(self) -> None:
        if not self.files.items() <= _sizes_and_times(self._folder).items():
            raise changed(self._folder)


class FolderArchive(Archive):
    def __init__(self, folder: str) -> None:
        self._folder, listing = folder, _Listing(folder)
        super().__init__(listing, {name: Record(0, size, size, 0, 0) for name, (size, _) in listing.files.items()})

    def open_packed(self, name: str) -> ByteSource:
        return FileSource(os.path.join(self._folder, name))
