"""Holds each state beside a folder's weights to the rules that matter for the way its framework loads it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckptscope.base.text import listed
from ckptscope.findings.model import ERROR, WARNING, Finding
from ckptscope.findings.rules import container, danger, data, devices, weights_only, zero_filled
from ckptscope.findings.subject import Subject
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.refusals import refused_classes, refused_protocol, unpickled_documents
from ckptscope.model.folders import UNREAD_ROLES, Companion, CompanionRole, Folder

# Both frameworks load these with weights_only=True. A custom state or DeepSpeed's files, they unpickle freely.
_LOADED_SAFELY: tuple[CompanionRole, ...] = ("optimizer", "scheduler", "gradient scaler", "RNG", "model")
# They allow what NumPy's RNG state is made of: the Trainer for its RNG files, and accelerate for all.
_OF_NUMPY_RNG = {
    *("numpy.ndarray", "numpy.dtype"),
    *("numpy._core.multiarray._reconstruct", "numpy.core.multiarray._reconstruct"),
}
_FRESH_COPY = "Copy the file again, or resume from an earlier checkpoint. The weights do not depend on it."
_DANGER = "Do not resume from this folder, or unpickle that file. An export has the weights and none of the calls."
_REFUSED = (
    "Its framework loads it with weights_only=True, so resuming stops there. If you trust it, allow the classes with "
    "torch.serialization.add_safe_globals before you resume."
)
_MAPPED = (
    "Remap the folder, which rewrites every file in it. The Trainer and accelerate load an optimizer or a model with "
    "map_location themselves; other code must pass it."
)
_MOST_KEYS = 1000


def _needs_only_numpy_rng(state: Checkpoint) -> bool:
    instances = (each for document in unpickled_documents(state) for each in document.builder.instances)
    dtypes_fit = all(each.args[:1] == ("u4",) for each in instances if each.path == "numpy.dtype")
    return dtypes_fit and refused_protocol(state) is None and set(refused_classes(state)) <= _OF_NUMPY_RNG


def _refusals(subject: Subject, companion: Companion) -> Iterator[Finding]:
    is_trainers = companion.file.endswith(".pt")
    if companion.role not in _LOADED_SAFELY or (not is_trainers and _needs_only_numpy_rng(subject.checkpoint)):
        return
    # A library whose tensors were trained has been imported by then.
    yield from (found for found in weights_only.find(subject) if found.code == "weights-only")


def _advised(found: Finding, advice: str) -> Finding:
    """Without the file's own fix, since an export of the folder has only the weights."""
    return replace(found, advice=advice, remedy="", fix=None, snippet="")


def _devices(subject: Subject) -> Iterator[Finding]:
    for found in devices.find(subject):
        advice = f"{devices.unusable_gpu(subject)} {_MAPPED}".strip() if found.stops_load else found.advice
        yield replace(found, advice=advice, snippet="")


def _of_state(subject: Subject, companion: Companion) -> Iterator[Finding]:
    yield from (_advised(found, _DANGER) for found in danger.find(subject))
    for found in (*container.find(subject), *zero_filled.find(subject)):
        yield _advised(found, _FRESH_COPY)
    for found in data.find(subject):
        yield _advised(found, _FRESH_COPY) if found.fix else found
    yield from (_advised(found, _REFUSED) for found in _refusals(subject, companion))
    # The arguments name the device that was trained on, and nothing loads them.
    if companion.role != "training arguments":
        yield from _devices(subject)


def _of_companion(subject: Subject, companion: Companion) -> Iterator[Finding]:
    if companion.checkpoint:
        yield from _of_state(subject.about(companion.checkpoint), companion)
    elif error := companion.error:
        yield Finding(error.code, ERROR, str(error), advice=_FRESH_COPY, title="It cannot be read", stops_load=True)


def _named(alike: list[tuple[Companion, Finding]]) -> Finding:
    """One finding for the files, such as each rank's, that have the same trouble."""
    companion, found = alike[0]
    files = [each.file for each, _ in alike]
    message = found.message if found.message.startswith(f"{companion.file} ") else f"{companion.file}: {found.message}"
    if files[1:]:
        message += f" The same kind of trouble is in {listed(files[1:])}."
    if companion.role in UNREAD_ROLES and found.severity == ERROR and found.code != "dangerous-call":
        found = replace(found, severity=WARNING, stops_load=False)
    inside = [f"{each.file}.{key}" for each, theirs in alike for key in theirs.keys]
    return replace(
        found,
        message=message,
        where=companion.file,
        keys=tuple([*files, *inside][:_MOST_KEYS]),
        title=f"{companion.file}: {found.heading[0].lower()}{found.heading[1:]}",
        companion=companion.file,
    )


def _of_files(subject: Subject, folder: Folder) -> Iterator[tuple[Companion, Finding]]:
    # The merged weights are on the CPU, but a resumed run reads the ranks' own files.
    for file, rank in subject.checkpoint.members.items() if subject.checkpoint.container.has_ranks else ():
        yield from ((Companion(file, "rank shard", rank), found) for found in _devices(subject.about(rank)))
    for companion in folder.companions(subject.job):
        yield from ((companion, found) for found in _of_companion(subject, companion))


def find(subject: Subject, folder: Folder) -> Iterator[Finding]:
    groups: dict[tuple[str, ...], list[tuple[Companion, Finding]]] = {}
    for companion, found in _of_files(subject, folder):
        groups.setdefault((companion.role, found.code, found.severity, found.title), []).append((companion, found))
    return map(_named, groups.values())
