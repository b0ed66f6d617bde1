"""The ranks' files that lie in a subfolder beside whole weights, as when a Trainer runs under DeepSpeed."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator

from ckptscope.base.errors import Unreadable
from ckptscope.base.jobs import Job
from ckptscope.findings.model import ERROR, WARNING, Finding, finding
from ckptscope.findings.subject import Subject
from ckptscope.formats import open_checkpoint
from ckptscope.model.checkpoint import Problem
from ckptscope.model.folders import Folder
from ckptscope.storage import sources

_TITLES = {"missing-shard": "A rank's file is missing", "mismatched-shard": "A rank's file does not match the others"}
_ADVICE = (
    "Training cannot resume from that subfolder; the weights that are shown do not depend on it. Copy it again, from "
    "every node that saved a part, or resume from an earlier checkpoint."
)


def _problems(location: str, job: Job) -> list[Problem]:
    try:
        with open_checkpoint(location, job) as ranks:
            return ranks.problems
    except Unreadable as error:
        return [Problem(error.code, str(error))]


def find(subject: Subject, folder: Folder) -> Iterator[Finding]:
    shards = [each for each in folder.companions(subject.job) if each.role == "rank shard"]
    places = sorted({posixpath.dirname(each.file) for each in shards} - {""})
    unreadable = {each.file for each in shards if each.error}  # Each has a finding already.
    # Of several steps, a run resumes from only one.
    severity = ERROR if len(places) == 1 and not subject.checkpoint.container.has_ranks else WARNING
    for place in places:
        for problem in _problems(sources.join(folder.opened_as, place), subject.job):
            if problem.code in _TITLES and f"{place}/{problem.where}" not in unreadable:
                message = f"{place}: {problem.message}"
                yield finding(problem.code, severity, message, [place], _ADVICE, title=_TITLES[problem.code])
