"""What a folder lacks as a whole, or has in a form that its framework cannot read."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator

from ckptscope.base import limits
from ckptscope.base.errors import AccessRefused, Unreadable
from ckptscope.base.text import listed
from ckptscope.findings.model import ERROR, WARNING, Finding, finding
from ckptscope.model.folder_names import TRAINER_STATE
from ckptscope.model.folders import Folder
from ckptscope.storage import sources

_OPTIMIZER, _SCHEDULER = "optimizer.pt", "scheduler.pt"
_ADVICE = "The save or the copy may have been interrupted. Copy the folder again, or resume from an earlier one."


def _missing(files: list[str], consequence: str) -> Finding:
    message = f"The folder lacks {listed(files)}, so {consequence}."
    return finding("missing-companion", WARNING, message, files, _ADVICE, title="Part of the training state is missing")


def _gaps(folder: Folder) -> Iterator[Finding]:
    """The Trainer resumes without these, and says little or nothing."""
    files = set(folder.listing.files)
    if TRAINER_STATE in files and _OPTIMIZER in files and _SCHEDULER not in files:
        yield _missing([_SCHEDULER], f"the Trainer ignores {_OPTIMIZER} too, and resumes with a new optimizer")
    # DeepSpeed, FSDP and XLA keep the optimizer in subfolders or under other names.
    may_have_optimizer = folder.listing.folders or any("optimizer" in name for name in files)
    if TRAINER_STATE in files and _SCHEDULER in files and not may_have_optimizer:
        yield _missing([_OPTIMIZER], "the Trainer resumes with a new optimizer and schedule")
    ranks = {int(match[1]) for name in files if (match := re.fullmatch(r"rng_state_(\d{1,5})\.pth", name))}
    # Where each node saves to its own disk, a folder has a run of ranks that need not start at 0.
    if ranks and (absent := sorted(set(range(min(ranks), max(ranks))) - ranks)):
        yield _missing([f"rng_state_{rank}.pth" for rank in absent], "a resumed run draws other random numbers")


def _unreadable_state(folder: Folder) -> Iterator[Finding]:
    if TRAINER_STATE not in folder.listing.files:
        return
    try:
        with contextlib.closing(sources.open_source(sources.join(folder.opened_as, TRAINER_STATE))) as source:
            if source.size <= limits.METADATA_BYTES:
                json.loads(source.read(0, source.size))
    except (ValueError, RecursionError, Unreadable, AccessRefused) as error:
        message = f"{TRAINER_STATE} cannot be read as JSON ({error}), so the Trainer cannot resume."
        yield finding("corrupt", ERROR, message, [TRAINER_STATE], _ADVICE, title=f"{TRAINER_STATE} is damaged")


def find(folder: Folder) -> Iterator[Finding]:
    for problem in folder.problems:
        yield finding(
            problem.code,
            problem.severity,
            problem.message,
            [problem.where],
            "Download it, or give from_pretrained that component yourself.",
            title="A component is missing",
            stops_load=True,
        )
    yield from _unreadable_state(folder)
    yield from _gaps(folder)
