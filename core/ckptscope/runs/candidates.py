"""Finds what may be a run's checkpoints, by names alone, and tells whether one has changed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptscope.base.errors import CkptscopeError, UsageError, raise_if_exhausted, reason
from ckptscope.base.jobs import Job
from ckptscope.base.text import natural_key
from ckptscope.model.checkpoint import SUFFIXES
from ckptscope.storage import sources

# As in logs/lightning_logs/version_0/checkpoints.
_DEEPEST = 4
_MOST_ENTRIES = 200_000
# An incomplete checkpoint that has been still for this long is damaged, and no longer being written.
SETTLE_SECONDS = 60

_NOT_CHECKPOINTS = re.compile(
    r"\.(txt|log|out|err|md|csv|tsv|jsonl?|ya?ml|toml|ini|cfg|py[ci]?|ipynb|sh|png|jpe?g|gif|svg|pdf|html?|mp4|wav"
    r"|np[yz]|arrow|parquet|lock|wandb|onnx|h5|distcp|tmp|temp|part|partial|incomplete|crdownload)$|tfevents|^latest$"
)
_OTHER_FOLDERS = ("wandb", "__pycache__", "node_modules", "site-packages", "venv")
_INDEX = re.compile(r"\.index(\.\w+)?\.json$")
_SHARD = re.compile(r"-\d+-of-\d+\.")
_OF_A_FOLDER_CHECKPOINT = re.compile(
    r"(trainer_state\.json|model_index\.json|\.metadata|data\.pkl|consolidated\.00\.pth|.*_(model|optim)_states\.pt"
    r"|shard-\d+-model-.*\.safetensors"
    r"|(diffusion_pytorch_|adapter_)?model\.safetensors|(diffusion_pytorch|pytorch|adapter)_model\.bin)$"
)
_ONE_SAVE = re.compile(r"(?i)(checkpoint|ckpt|step|iter(ation)?|epoch)s?[-_=]?\d+|\.ckpt$")
_OF_A_RANK = re.compile(r"rank[-_]?\d+|^latest$")


class Candidate(NamedTuple):
    """`name` is the path inside the run's folder, with forward slashes. `aliases` are the names of links to it."""

    name: str
    path: str
    is_folder: bool
    aliases: tuple[str, ...] = ()


class Stamp(NamedTuple):
    """The state of some files. Two with one `digest` have the same contents."""

    digest: str
    size: int
    modified: float

    @property
    def is_recent(self) -> bool:
        # A file server's clock may be ahead of ours.
        return abs(time.time() - self.modified) < SETTLE_SECONDS


def run_folder(location: str | os.PathLike[str]) -> str:
    """The folder as an absolute path. Raises unless it can be listed."""
    folder = sources.normalise(location)
    if sources.is_url(folder):
        raise UsageError("A run is read from a folder, not a URL; run this on the machine that has it.", "not-a-run")
    try:
        os.scandir(folder).close()
    except NotADirectoryError:
        message = f"{folder} is a file; give the folder that holds the run's checkpoints."
        raise UsageError(message, "not-a-run") from None
    except (FileNotFoundError, ValueError):
        raise CkptscopeError(f"There is no folder at {folder}; check the path.", "not-a-run") from None
    except OSError as error:
        raise_if_exhausted(error)
        raise CkptscopeError(f"Cannot list {folder} ({reason(error)}); check its rights.", "not-a-run") from None
    return folder


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """Nothing for a folder that a trainer has just deleted."""
    try:
        with os.scandir(folder) as listing:
            return sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise_if_exhausted(error)
        return []


def _is_one_checkpoint(name: str, inside: list[os.DirEntry[str]]) -> bool:
    has_parts = any(_OF_A_FOLDER_CHECKPOINT.match(entry.name) or _INDEX.search(entry.name) for entry in inside)
    if _ONE_SAVE.search(name):
        return has_parts or any(_OF_A_RANK.search(entry.name) for entry in inside)
    # A Trainer leaves its final model beside its checkpoints.
    return has_parts and not any(_ONE_SAVE.search(entry.name) and os.path.isdir(entry) for entry in inside)


class _Search:
    def __init__(self, root: str, job: Job) -> None:
        self._root, self._job = root, job
        self._entered = {os.path.realpath(root)}
        self._seen = 0

    def walk(self, prefix: str, entries: list[os.DirEntry[str]]) -> Iterator[Candidate]:
        self._job.check()
        self._seen += len(entries)
        if self._seen > _MOST_ENTRIES:
            message = f"{self._root} holds over {_MOST_ENTRIES:,} files; give the folder that has the checkpoints."
            raise CkptscopeError(message, "not-a-run")
        has_index = any(_INDEX.search(entry.name) for entry in entries)
        # Links last, so that a folder is found under its own name.
        for entry in sorted(entries, key=os.path.islink):
            if entry.name.startswith((".", "tmp-checkpoint-")):
                continue
            if os.path.isdir(entry):
                yield from self._folder(prefix + entry.name, entry)
            elif _may_be_a_checkpoint(entry, has_index):
                yield Candidate(prefix + entry.name, entry.path, is_folder=False)

    def _folder(self, name: str, entry: os.DirEntry[str]) -> Iterator[Candidate]:
        if entry.name in _OTHER_FOLDERS:
            return
        inside, itself = _entries(entry.path), Candidate(name, entry.path, is_folder=True)
        if _is_one_checkpoint(entry.name, inside):
            yield itself
            return
        real = os.path.realpath(entry)
        if real in self._entered or sources.lies_in(self._root, real) or name.count("/") >= _DEEPEST:
            return
        self._entered.add(real)
        found = list(self.walk(f"{name}/", inside))
        # A save that has only begun has nothing to know it by but its name.
        is_begun = _ONE_SAVE.match(entry.name) and all(other.name.endswith(".json") for other in inside)
        yield from [itself] if is_begun and not found else found


def _may_be_a_checkpoint(entry: os.DirEntry[str], has_index: bool) -> bool:
    if _INDEX.search(entry.name):
        return True
    if _NOT_CHECKPOINTS.search(entry.name.lower()) or (has_index and _SHARD.search(entry.name)):
        return False
    return os.path.isfile(entry) or not os.path.exists(entry)


def find_candidates(folder: str, job: Job) -> list[Candidate]:
    """A link to another candidate becomes its alias."""
    by_target: dict[str, Candidate] = {}
    found = _Search(folder, job).walk("", _entries(folder))
    for candidate in sorted(found, key=lambda each: (os.path.islink(each.path), natural_key(each.name))):
        target = os.path.realpath(candidate.path)
        if first := by_target.get(target):
            by_target[target] = first._replace(aliases=(*first.aliases, candidate.name))
        else:
            by_target[target] = candidate
    return list(by_target.values())


def _with_contents(path: str, depth: int = 3) -> Iterator[str]:
    yield path
    if depth and os.path.isdir(path):
        for entry in _entries(path):
            yield from _with_contents(entry.path, depth - 1)


def with_links_inside(candidates: Iterable[Candidate]) -> list[str]:
    """Where the checkpoints' bytes lie: a folder's files may be links to another disk."""
    return [
        path for each in candidates for path in _with_contents(each.path) if path == each.path or os.path.islink(path)
    ]


def stamp_of(paths: Iterable[str]) -> Stamp:
    """Covers what is inside a folder too. The time of a file's last change of status shows a forged `mtime`."""
    digest, size, modified = hashlib.sha256(), 0, 0.0
    for path in sorted({inner for outer in paths for inner in _with_contents(outer)}):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            modified = max(modified, status.st_mtime)
            if not os.path.isdir(path):
                size += status.st_size
                version = (path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                digest.update(ascii(version).encode())
    return Stamp(digest.hexdigest()[:32], size, modified)


def folder_state(folder: str, job: Job) -> str:
    """Differs whenever reading the run again may give something else. It opens no file."""
    stamps = [(candidate, stamp_of([candidate.path])) for candidate in find_candidates(folder, job)]
    facts = [(candidate, stamp.digest, stamp.is_recent) for candidate, stamp in stamps]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def holds_several_saves(location: str) -> bool:
    """Whether a folder is plainly a run, even if it would also open as the final model that lies beside its saves."""
    folder = sources.normalise(location)
    if sources.is_url(folder) or not os.path.isdir(folder):
        return False
    return sum(bool(_ONE_SAVE.search(entry.name)) and os.path.isdir(entry) for entry in _entries(folder)) > 1


def may_be_a_run(location: str, job: Job) -> bool:
    """For a folder that does not open as a checkpoint. One file alone in it must be named like a save."""
    folder = sources.normalise(location)
    if sources.is_url(folder) or not os.path.isdir(folder):
        return False
    if _is_one_checkpoint(os.path.basename(folder), _entries(folder)):
        return False
    found = [each for each in find_candidates(folder, job) if each.is_folder or each.name.endswith(SUFFIXES)]
    return len(found) > 1 or any(_ONE_SAVE.search(each.name) for each in found)
