"""truncated, corrupt, repacked, missing-shard and bad-index: what is wrong with the file as a container."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckptscope.base.text import listed
from ckptscope.findings import snippets
from ckptscope.findings.model import ERROR, Finding, finding
from ckptscope.findings.subject import Subject
from ckptscope.model.integrity import damage, refused_ending
from ckptscope.model.repairs import Fix, Repairs

ORDER = 10
SALVAGE = Fix("Salvage", Repairs(salvage=True))
_FIRST_PART = re.compile(r"\.00[01]$|part[._-]?(0*[01]|aa)$", re.IGNORECASE)
_CUT = "The file is cut short"
_TITLES = {
    "truncated": _CUT,
    "corrupt": "Part of the file is damaged",
    "missing-shard": "A shard is missing",
    "bad-index": "The index does not match the shards",
    "mismatched-shard": "A rank's file does not match the others",
    "unknown-rank-count": "The number of ranks is not recorded",
    "unsaved-parameter": "Some parameters were not saved",
}
# For what a fresh copy would not cure.
_ADVICE = {
    "unknown-rank-count": "Hold the shapes against the model's, or count the ranks of the run.",
    "unsaved-parameter": "Stage 3 saves only what the optimizer has, and what is frozen. Take these from the model "
    "that the run started with.",
}


def _extra_bytes(subject: Subject) -> Iterator[Finding]:
    endings = {file.name: ending for file in subject.checkpoint.loaded_files if (ending := refused_ending(file))}
    if endings:
        name, ending = next(iter(endings.items()))
        others = f" So it is with {listed(list(endings)[1:])}." if len(endings) > 1 else ""
        yield finding(
            "corrupt",
            ERROR,
            f"{name} has {ending} after its last tensor, so safetensors refuses it.{others}",
            list(endings),
            "A copy leaves them out. If a resumed download added them, the values may be wrong too: download it again.",
            Fix("Export", Repairs()),
            title="There are extra bytes at the end",
            stops_load=True,
        )


def find(subject: Subject) -> Iterator[Finding]:
    checkpoint = subject.checkpoint
    total = len(checkpoint.tensors)
    cut = [name for name, t in checkpoint.tensors if t.missing and (t.storage is None or t.storage.nbytes)]
    problems = [(each, problem) for each in checkpoint.family() for problem in each.problems]
    salvage = SALVAGE if len(cut) < total else None
    advice, remedy = "Copy or download the file again.", ""
    if salvage:
        advice = "Copy or download the file again, or keep the whole tensors by a salvage (export --salvage)."
        remedy = "Copy or download the file again. Failing that, a salvage keeps the tensors that are whole."
    if _FIRST_PART.search(checkpoint.name):
        parts = "Its name suggests the first of several parts: fetch the others into its folder."
        advice, remedy = f"{parts} {advice}", remedy and f"{parts} {remedy}"
    # A lost rank is the cause of every cut tensor, so it is the one finding.
    has_lost_rank = checkpoint.container.has_ranks and any(each.severity == ERROR for each in checkpoint.problems)
    if cut and not has_lost_rank:
        message = f"The file is incomplete: {total - len(cut):,} of {total:,} tensors are whole. Cut: {listed(cut)}."
        yield finding("truncated", ERROR, message, cut, advice, salvage, title=_CUT, remedy=remedy, stops_load=True)
    elif not problems and not any(t.missing for _, t in checkpoint.tensors) and (found := damage(checkpoint)):
        yield finding("truncated", ERROR, found, (), advice, salvage, title=_CUT, remedy=remedy, stops_load=True)
    for owner, problem in problems:
        if problem.code == "repacked":
            if owner is checkpoint:
                yield Finding(
                    problem.code,
                    problem.severity,
                    problem.message,
                    where=checkpoint.name,
                    advice="An exported copy is a plain .pth.",
                    fix=Fix("Export", Repairs()),
                    title="The file is not packed as torch writes it",
                    snippet=snippets.plain_load(subject) if checkpoint.container.loader == "safetensors" else "",
                    stops_load=problem.severity == ERROR,
                )
        elif not (cut and problem.code == "truncated" and not problem.where):
            names_its_file = problem.where or owner.name == checkpoint.name
            fix = salvage if problem.severity == ERROR and problem.is_loss else None
            yield Finding(
                problem.code,
                problem.severity,
                problem.message if names_its_file else f"{owner.name}: {problem.message}",
                where=problem.where or owner.name,
                advice=_ADVICE.get(problem.code, advice),
                fix=fix,
                title=_TITLES.get(problem.code, "Part of the file cannot be read"),
                remedy=remedy if fix else _ADVICE.get(problem.code, "Copy or download the file again."),
                stops_load=problem.severity == ERROR,
            )
    yield from _extra_bytes(subject)
    container = checkpoint.container
    if checkpoint.name.endswith(".safetensors") and container.loader != "safetensors" and not container.is_sharded:
        message = (
            f"This is a torch file ({checkpoint.format}) named .safetensors, so torch.load hands it to "
            "the wrong reader."
        )
        yield Finding(
            "repacked",
            ERROR,
            message,
            where=checkpoint.name,
            advice="Rename it to end in .pth.",
            fix=Fix("Export", Repairs()),
            title="The file has the wrong ending",
            stops_load=True,
        )
