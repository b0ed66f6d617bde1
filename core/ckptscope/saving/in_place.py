"""Gives the folder that will replace another all that does not change, without copying it."""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
from collections.abc import Collection, Iterable

from ckptscope.model.folders import Listing


def _with_parents(name: str) -> list[str]:
    path = pathlib.PurePosixPath(name)
    return [str(each) for each in (path, *path.parents) if each.name]


def links_above(root: str, names: Iterable[str]) -> list[str]:
    """The links in `root` that are these files, or lead to their folders."""
    ways = {place for name in names for place in _with_parents(name)}
    return sorted(place for place in ways if os.path.islink(os.path.join(root, place)))


def _second_name(old: str, new: str) -> None:
    try:
        os.link(old, new)
    except OSError:
        shutil.copy2(old, new)
        with open(new, "rb") as copy, contextlib.suppress(OSError):
            os.fsync(copy.fileno())


def _keep(root: str, name: str, target: str) -> None:
    old, new = os.path.join(root, name), os.path.join(target, name)
    if os.path.islink(old):
        # A relative link that lay in a linked folder, as in the Hub's cache, would lead nowhere from here.
        place = os.path.dirname(os.path.normpath(old))
        leads_to = os.readlink(old) if os.path.realpath(place) == place else os.path.realpath(old)
        os.symlink(leads_to, new, os.path.isdir(old))
    elif os.path.isdir(old):
        os.mkdir(new)
        for inner in os.listdir(old):
            _keep(root, os.path.join(name, inner), target)
        shutil.copystat(old, new)
    else:
        _second_name(old, new)


def keep_in_place(root: str, target: str, listing: Listing, rewritten: Collection[str], hidden: list[str]) -> None:
    """Fills `target` with all of `root` but the `rewritten` files. A link stays one, unless it leads to them."""
    root = os.path.realpath(root)
    changed = {place for name in rewritten for place in _with_parents(name)}
    for name in (name for name in listing.folders if name in changed):
        os.makedirs(os.path.join(target, name), exist_ok=True)
    for name in (*listing.folders, *listing.files, *hidden):
        parent = name.rpartition("/")[0]
        if name not in changed and (not parent or parent in changed):
            _keep(root, name, target)
