"""A folder's rank files, opened as the members of one checkpoint, with an account of those that are lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from ckptscope.base.errors import AccessRefused, Pointer, Severity, Unreadable
from ckptscope.base.parsing import parse_errors
from ckptscope.base.text import listed
from ckptscope.formats._probe import Probe
from ckptscope.model.checkpoint import Checkpoint, Problem, Remainder
from ckptscope.model.format import Format
from ckptscope.storage import sources


def unmergeable(probe: Probe, what: str, why: str, step: str) -> Unreadable:
    return Unreadable(
        f"{probe.name} is {what}, which cannot be merged with certainty: {why}. {step}, or open one of its files "
        "by itself.",
        "unmergeable",
    )


def table(value: object) -> dict[object, object]:
    """A dictionary as it is, and an empty one for anything else."""
    return value if isinstance(value, dict) else {}


def odd_ones(by_rank: Mapping[int, Hashable], likeliest: Hashable = None) -> tuple[Hashable, list[int]]:
    """What most ranks have, and the ranks that differ. A tie goes to `likeliest`, or else to the first rank."""
    counts = Counter(by_rank.values())
    usual = max(counts, key=lambda value: (counts[value], value == likeliest), default=None)
    return usual, [rank for rank, value in by_rank.items() if value != usual]


class RankSet:
    """Files go by their paths in the folder. If the `with` block raises, they are closed."""

    def __init__(self, probe: Probe, format: Format) -> None:
        self.probe = probe
        self.checkpoint = Checkpoint(format, probe.location, probe.source)
        self.checkpoint.size, self.checkpoint.files = 0, []

    def __enter__(self) -> RankSet:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self.checkpoint.close()

    def location_of(self, file: str) -> str:
        location = self.probe.location
        for part in file.split("/"):
            location = sources.join(location, part)
        return location

    def open(self, file: str, rank: int) -> Checkpoint | None:
        """None for a file that cannot be read, which is then reported."""
        location = self.location_of(file)
        try:
            with parse_errors():
                member = self.probe.open_inner(sources.open_source(location), location)
        except (Unreadable, AccessRefused) as error:
            message = f"The file of rank {rank}, {file}, cannot be read. {error}"
            is_loss = not isinstance(error, Pointer)
            self.checkpoint.problems.append(Problem("missing-shard", message, file, is_loss=is_loss))
            return None
        self.checkpoint.members[file] = member
        self.checkpoint.files += member.files
        self.checkpoint.size += member.size
        if any(storage.present < storage.nbytes for storage in member.storages):
            self.report("truncated", f"The file of rank {rank}, {file}, is cut short.", file)
        return member

    def report(self, code: str, message: str, file: str, severity: Severity = "error") -> None:
        self.checkpoint.problems.append(Problem(code, message, file, severity))

    def report_absent(self, files: Mapping[int, str], *, remark: str = "", severity: Severity = "error") -> None:
        """`files` has the name that each absent rank's file would have."""
        if not files:
            return
        ranks, names = listed([str(rank) for rank in files], 8), list(files.values())
        start = f"The file of rank {ranks} is" if len(files) == 1 else f"The files of ranks {ranks} are"
        self.report("missing-shard", f"{start} missing: {listed(names)}. {remark}".strip(), names[0], severity)

    def report_stranger(self, file: str, rank: int, evidence: str) -> None:
        message = f"The file of rank {rank}, {file}, is not from the same save as the others: {evidence}."
        self.report("mismatched-shard", message, file)

    def leave_out(self, what: str, names: Iterable[str], *, of_optimizer: bool = False) -> None:
        """For what the files hold beside the merged values."""
        self.checkpoint.remainders += [Remainder(what, name, of_optimizer=of_optimizer) for name in names]

    def finish(self, root: object, paths: Iterable[str]) -> Checkpoint:
        """`paths` is all that the folder holds."""
        checkpoint = self.checkpoint
        checkpoint.root = root
        checkpoint.companions = {path: self.location_of(path) for path in paths if path not in checkpoint.members}
        return checkpoint
