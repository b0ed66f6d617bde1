"""Finds and opens what lies beside a folder's weights."""

from __future__ import annotations

import functools
import os
import posixpath
import re

from ckptscope.base.errors import Cancelled, CkptscopeError, Pointer, raise_if_exhausted
from ckptscope.base.jobs import Job
from ckptscope.base.parsing import collector_paused, parse_errors
from ckptscope.base.text import natural_key
from ckptscope.formats._probe import Probe
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.folder_names import SAVED_SUFFIXES, has_training_state, role_of
from ckptscope.model.folders import Companion, Folder, Listing
from ckptscope.storage import sources
from ckptscope.storage.sources import MemorySource
from ckptscope.storage.sources.descriptors import burst_of_reads

_DISTRIBUTED_INDEX = ".metadata"
_OF_A_RUN = re.compile(r"(tmp-)?checkpoint[-_s].*")


def _names_in(location: str, name: str) -> list[str] | None:
    if sources.is_url(location) and "." in name:
        return None  # Asking a server about every file would take a request each.
    return sources.list_folder(location)


def _is_apart(name: str, names: list[str]) -> bool:
    """A tool's own folder, such as .git, or another checkpoint of the same run."""
    return name.startswith(".") or bool(_OF_A_RUN.fullmatch(name)) or has_training_state(names)


def list_whole(location: str, names: list[str]) -> Listing:
    listing = Listing([], [], [])

    def visit(place: str, held: list[str], above: tuple[str, ...]) -> None:
        for name in sorted(held, key=natural_key):
            path = posixpath.join(place, name)
            inner = sources.join(location, path)
            if (inside := _names_in(inner, name)) is None:
                listing.files.append(path)
            # A link may lead back to a folder above it.
            elif _is_apart(name, inside) or any(sources.lies_in(each, inner) for each in above):
                listing.apart.append(path)
            else:
                listing.folders.append(path)
                visit(path, inside, (*above, inner))

    visit("", names, (location,))
    return listing


def open_part(location: str, job: Job) -> Checkpoint:
    """A file or subfolder by itself, whatever lies beside it."""
    names = _names_in(location, sources.base_name(location))
    source = sources.open_source(location) if names is None else MemorySource(b"")
    try:
        with collector_paused(), parse_errors(), burst_of_reads():
            checkpoint = Probe(location, source, job, folder=names, alone=names is None).identify()
            checkpoint.index  # noqa: B018  (walk now, so that a limit is met while opening)
    except BaseException:
        source.close()
        raise
    return checkpoint


def _saved_states(location: str, listing: Listing, weights: set[str]) -> list[str]:
    """A folder of torch.distributed.checkpoint is one state."""
    found = []
    for path in listing.files:
        place, name = posixpath.split(path)
        if _where(location, path) in weights:
            continue
        if name.endswith(SAVED_SUFFIXES):
            found.append(path)
        elif place and name == _DISTRIBUTED_INDEX and _where(location, place) not in weights:
            found.append(place)
    return found


def _where(location: str, path: str) -> str:
    return os.path.normpath(sources.redact(sources.join(location, path)))


def _open_companions(location: str, paths: list[str], with_weights: list[str], job: Job) -> list[Companion]:
    companions = []
    for path in paths:
        role = role_of(path, with_weights)
        try:
            companions.append(Companion(path, role, open_part(sources.join(location, path), job)))
        except Cancelled:
            raise
        except CkptscopeError as error:
            raise_if_exhausted(error)
            # Other tools end their files' names in .bin too.
            if role != "other" or error.code != "not-a-checkpoint" or isinstance(error, Pointer):
                companions.append(Companion(path, role, None, error))
    return companions


def attach_folder(checkpoint: Checkpoint, location: str, names: list[str], components: list[str]) -> Folder:
    """Makes `checkpoint` stand for the whole of the folder that its weights came from."""
    listing = list_whole(location, names)
    own = (*checkpoint.files, *(each.location for each in (checkpoint, *checkpoint.members.values())))
    weights = {os.path.normpath(file) for file in own}
    # A shard that cannot be read is reported as that.
    weights |= {_where(location, problem.where) for problem in checkpoint.problems if problem.where}
    paths = _saved_states(location, listing, weights)
    folder = Folder(
        location,
        listing,
        list_again=lambda: list_whole(location, sources.list_folder(location) or []),
        open_companions=functools.partial(_open_companions, location, paths, ["", *components]),
    )
    folder.components = components
    others = (path for path in (*listing.files, *listing.apart) if _where(location, path) not in weights)
    checkpoint.companions = {path: sources.join(location, path) for path in others}
    checkpoint.folder = folder
    return folder


def attach_training_state(checkpoint: Checkpoint, location: str, names: list[str] | None) -> None:
    """`location` is what was opened, and `names` is None if that was a shard or an index."""
    if names is None:
        location = sources.parent(location)
        names = sources.list_folder(location) or []
    # Each rank may have saved its optimizer too, under any name.
    has_more_of_the_ranks = checkpoint.container.has_ranks and any(
        name.endswith(SAVED_SUFFIXES) and name not in checkpoint.members for name in names
    )
    if has_training_state(names) or has_more_of_the_ranks:
        attach_folder(checkpoint, location, names, [])
