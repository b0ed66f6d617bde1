"""Where bytes come from: files, parts of files, compressed records and URLs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ckptscope.base.errors import raise_if_exhausted
from ckptscope.storage.sources.base import ByteSource, MemorySource, Window
from ckptscope.storage.sources.local import FileSource
from ckptscope.storage.sources.places import is_same_place, lies_in

__all__ = ["ByteSource", "FileSource", "MemorySource", "Window", "is_same_place", "lies_in"]

_URL = re.compile(r"(?:\w+::)*[a-zA-Z][\w+.-]+://")


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def is_http(location: str) -> bool:
    """Only these URLs escape their names. fsspec takes the others' paths as they are."""
    return location.lower().startswith(("http://", "https://"))


def normalise(location: str | os.PathLike[str]) -> str:
    """A URL as it is, or an absolute path whose symlinks are kept: a shard's siblings lie beside its link."""
    text = os.fspath(location)
    if text.startswith("file://"):
        from urllib.request import url2pathname

        text = url2pathname(text.removeprefix("file://"))
    if is_url(text):
        return text
    text = os.path.expanduser(text)
    folder, name = os.path.split(text)
    if os.pardir in text.split(os.sep):
        # `link/..` is the parent of the link's target, which only the file system knows.
        text = os.path.join(os.path.realpath(folder), name)
    return os.path.abspath(text)


def redact(location: str) -> str:
    """A location without the password or signature that a URL may carry."""
    if not is_url(location):
        return location
    return re.sub(r"(?<=://)[^/]*@", "", location).partition("?")[0]


def base_name(location: str) -> str:
    path = redact(location)
    if is_http(location):
        from urllib.parse import unquote

        path = unquote(path)
    return os.path.basename(path.rstrip("/")) or location


def parent(location: str) -> str:
    if not is_url(location):
        return os.path.dirname(location)
    path, mark, query = location.partition("?")
    return path.rpartition("/")[0] + mark + query


def join(folder: str, name: str) -> str:
    if not is_url(folder):
        return os.path.join(folder, name)
    if is_http(folder):
        from urllib.parse import quote

        name = quote(name, errors="replace")
    path, mark, query = folder.partition("?")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def stays_inside(name: str) -> bool:
    """Whether a name from an index file keeps within the index's folder."""
    parts = re.split(r"[/\\]", name)
    return "" not in parts and ".." not in parts and ":" not in name and "\0" not in name


def open_source(location: str) -> ByteSource:
    if is_url(location):
        from ckptscope.storage.sources.remote import open_url

        return open_url(location, redact(location))
    return FileSource(location)


def keep_open(held: Iterable[ByteSource]) -> None:
    """For a checkpoint that is one file: it stays readable after a trainer renames a newer one over it."""
    files = [source for source in held if isinstance(source, FileSource)]
    # A wrapped checkpoint is two: the file, and its unpacked copy.
    if len(files) <= 2:
        for file in files:
            file.keep_open()


def list_folder(location: str) -> list[str] | None:
    """The names in a folder, or None for anything that is not one."""
    if is_url(location):
        from ckptscope.storage.sources.remote import list_url

        return list_url(location, redact(location))
    try:
        return sorted(os.listdir(location))
    except (OSError, ValueError) as error:
        raise_if_exhausted(error)
        return None
