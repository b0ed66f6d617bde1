"""State dicts of DTensors, as FSDP2 gives them, that each rank saved with torch.save."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from ckptscope.base.errors import Unreadable
from ckptscope.base.parsing import parse_errors
from ckptscope.base.text import listed, shorten
from ckptscope.formats._probe import Probe
from ckptscope.formats._ranks.joining import Part, Shape, are_equal, count_in, from_one_rank, from_parts, is_plain
from ckptscope.formats._ranks.placements import Placed, Uncertain, class_name, is_dtensor, mesh_of, place
from ckptscope.formats._ranks.rank_set import RankSet, odd_ones, unmergeable
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.entries import label
from ckptscope.model.contents.index import Index, dotted
from ckptscope.model.dtypes import is_floating
from ckptscope.model.format import Format
from ckptscope.model.records import Ordered, Size
from ckptscope.model.tensors import Tensor
from ckptscope.storage import sources

FORMAT = Format("dtensor-ranks", is_folder=True, is_flat=True, has_ranks=True)
_SAVED = (".pt", ".pth", ".bin", ".ckpt", ".tar")
# The number after a word for a rank, or else the last in the name.
_NAMED_RANK = re.compile(r"(.*(?:rank|shard|part|gpu|proc)[._-]?)(\d{1,6})(?!\d)(.*)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(.*?)(\d{1,6})((?:[_-]of[_-]\d+)?\D*)")
_NOT_WEIGHTS = re.compile(r"(?<![a-z])(opt|extra|rng|random|sched|data|scaler|ema(?![a-z]))", re.IGNORECASE)
_STEP_KEY = re.compile(r"(^|[._])(steps?|epoch|iter|iteration)$")
_WHAT = "a set of DTensor files"
_STEP = "Save it with torch.distributed.checkpoint"


class _Series(NamedTuple):
    """Files whose names differ in one number."""

    before: str
    after: str

    def file(self, number: int, like: dict[int, str]) -> str:
        digits = min(len(name) for name in like.values()) - len(self.before + self.after)
        return f"{self.before}{number:0{digits}d}{self.after}"

    @property
    def says_rank(self) -> bool:
        return "rank" in self.before.lower()


def _all_series(names: list[str]) -> dict[_Series, dict[int, str]]:
    found: dict[_Series, dict[int, str]] = {}
    for name in names:
        match = _NAMED_RANK.fullmatch(name) or _LAST_NUMBER.fullmatch(name)
        if match and any(name.endswith(suffix) or f"{suffix}." in name for suffix in _SAVED):
            found.setdefault(_Series(match[1], match[3]), {})[int(match[2])] = name
    return {series: dict(sorted(files.items())) for series, files in found.items()}


def _tensors_of_each(probe: Probe, files: dict[int, str]) -> Iterator[tuple[int, list[Tensor]]]:
    for number, name in files.items():
        location = sources.join(probe.location, name)
        try:
            with parse_errors(), probe.open_inner(sources.open_source(location), location) as file:
                tensors = [tensor for _, tensor in file.tensors]
        except Unreadable:
            continue
        if tensors:
            yield number, tensors


def _stated_rank(tensors: Iterable[Tensor]) -> int | None:
    with contextlib.suppress(Uncertain):
        return next((mesh_of(tensor).rank for tensor in tensors if is_dtensor(tensor)), None)
    return None


def _number_of_rank_zero(probe: Probe, series: _Series, files: dict[int, str]) -> int | None:
    """0 or 1 for files of DTensors that are numbered by rank, and None for any others, such as a run's epochs."""
    shifts = []
    for number, tensors in itertools.islice(_tensors_of_each(probe, files), 1 if series.says_rank else 2):
        if series.says_rank and any(class_name(tensor) == "ShardedTensor" for tensor in tensors):
            raise unmergeable(probe, "a set of FSDP's ShardedTensor files", "only DTensors are joined", _STEP)
        if not any(map(is_dtensor, tensors)):
            return None
        rank = _stated_rank(tensors)
        shifts.append(None if rank is None else number - rank)
    if series.says_rank and shifts:
        return 1 if shifts == [1] and 0 not in files else 0
    return shifts[0] if shifts in ([0], [0, 0], [1, 1]) else None


class _Merge:
    """Files are keyed by rank. Whatever is no DTensor comes from the first of them."""

    def __init__(self, files: RankSet, series: _Series, paths: dict[int, str], first_number: int) -> None:
        self._files, self._series, self._numbered = files, series, paths
        self._first_number = first_number
        self._paths = {number - self._first_number: path for number, path in paths.items()}
        opened = {rank: files.open(path, rank) for rank, path in self._paths.items()}
        self._members = {rank: member for rank, member in opened.items() if member}
        self._set_strangers_aside()
        self._expected: set[int] = set()
        self._merged: dict[Hashable, Tensor] = {}
        self._own: list[str] = []
        self._differing: dict[int, list[str]] = {}
        # Those whose boxes the usable files do not cover.
        self._incomplete: list[str] = []

    def _refusal(self, why: str) -> Unreadable:
        return unmergeable(self._files.probe, _WHAT, why, _STEP)

    def _set_aside(self, rank: int, evidence: str) -> None:
        self._files.report_stranger(self._paths[rank], rank, evidence)
        del self._members[rank]

    def _set_strangers_aside(self) -> None:
        stated = {rank: _stated_rank(t for _, t in member.tensors) for rank, member in self._members.items()}
        for rank, other in stated.items():
            if other is not None and other != rank and stated.get(other) == other:
                self._set_aside(rank, f"it was saved by rank {other}")
        outlines = {
            rank: frozenset((name, t.dtype, t.shape) for name, t in member.tensors if is_dtensor(t))
            for rank, member in self._members.items()
        }
        _, odd = odd_ones(outlines)
        if odd and 2 * len(odd) >= len(outlines):
            raise self._refusal("its ranks hold different tensors, as the stages of a pipeline or two models do")
        for rank in odd:
            self._set_aside(rank, "it has other tensors")
        steps = {rank: _steps(member.root) for rank, member in self._members.items()}
        usual, odd = odd_ones(steps)
        for rank in odd:
            assert isinstance(usual, frozenset)
            own = listed([f"{name} is {count}" for name, count in sorted(steps[rank] - usual)], 1)
            self._set_aside(rank, f"its {own}" if own else "it has no step")

    def _places(self, name: str, held: dict[int, Tensor]) -> dict[int, Placed]:
        try:
            places = {rank: placed for rank, tensor in held.items() if (placed := place(tensor))}
        except Uncertain as error:
            raise self._refusal(f"{shorten(name)} {error}") from None
        if len({placed.mesh.shape for placed in places.values()}) > 1:
            raise self._refusal(f"its ranks have different device meshes for {shorten(name)}")
        for mesh in {id(placed.mesh.ranks): placed.mesh for placed in places.values()}.values():
            self._expected.update(mesh.ranks)
        return places

    def _dtensor(self, name: str, held: dict[int, Tensor]) -> Tensor:
        first, places = next(iter(held.values())), self._places(name, held)
        boxes: dict[Shape, tuple[int, Placed]] = {}
        for rank, placed in sorted(places.items(), key=lambda pair: pair[1].local.missing):
            if not placed.local.numel:
                continue
            _, kept = boxes.setdefault(placed.offsets, (rank, placed))
            if kept is placed:
                continue
            is_equal = are_equal(kept.local, placed.local)
            if kept.local.shape != placed.local.shape:
                raise self._refusal(f"its ranks split {shorten(name)} in different ways")
            if kept.mesh.coordinate == placed.mesh.coordinate and not is_equal and not placed.local.missing:
                # Nothing says that these are copies: each group of ranks may have experts or layers of its own.
                raise self._refusal(f"several device meshes have a {shorten(name)}, and its values may differ")
            if is_equal is False:
                self._differing.setdefault(rank, []).append(name)
        parts = [Part(rank, placed.local, placed.offsets) for rank, placed in boxes.values()]
        if sum(math.prod(placed.local.shape) for _, placed in boxes.values()) != first.numel:
            self._incomplete.append(name)
        tied = tuple(placed.local.identity for _, placed in boxes.values()), first.shape, bool(parts) or name
        return self._merged.setdefault(tied, from_parts(first.dtype, first.shape, parts))

    def _plain(self, name: str, held: dict[int, object]) -> object:
        rank, first = next(iter(held.items()))
        others = list(held.values())[1:]
        if isinstance(first, Tensor):
            if not all(isinstance(other, Tensor) and are_equal(first, other) for other in others):
                self._own.append(name)
            return self._merged.setdefault(first.identity, from_one_rank(rank, first))
        if any(is_dtensor(tensor) for _, tensor in Index(first, {}, {}).tensors):
            raise self._refusal(f"{shorten(name) or 'each file'} is an object with DTensors inside, not a state dict")
        if not isinstance(first, (str, bytes, int, float, Size, type(None))) or any(first != each for each in others):
            self._own.append(name)
        return first

    def _refuse_own_weights(self, name: str, tables: dict[int, dict[object, object]]) -> None:
        """Plain tensors among DTensors may be each rank's own experts or slices, for which the first cannot stand."""
        first, *others = tables.values()
        if not any(map(is_dtensor, first.values())):
            return
        for key in dict.fromkeys(key for each in tables.values() for key in each):
            held = [value for each in tables.values() if isinstance(value := each.get(key), Tensor)]
            if not held or not is_plain(held[0]) or not is_floating(held[0].dtype):
                continue
            whole_name = dotted(name, label(key, 0))
            # Statistics, such as a BatchNorm's, are vectors, and differ from rank to rank in any run.
            if len(held[0].shape) < 2 and not whole_name.endswith(("weight", "bias")):
                continue
            if len(held) <= len(others):
                raise self._refusal(f"only some ranks have {shorten(whole_name)}, which is no DTensor")
            if any(are_equal(held[0], other) is False for other in held[1:]):
                raise self._refusal(f"{shorten(whole_name)} is no DTensor, and differs between ranks")

    def _value(self, name: str, held: dict[int, object]) -> object:
        self._files.probe.job.check()
        first = next(iter(held.values()))
        if is_dtensor(first):
            return self._dtensor(name, {rank: each for rank, each in held.items() if isinstance(each, Tensor)})
        if isinstance(first, dict):
            tables = {rank: each for rank, each in held.items() if isinstance(each, dict)}
            self._refuse_own_weights(name, tables)
            merged: dict[object, object] = Ordered() if isinstance(first, Ordered) else {}
            for at, key in enumerate(first):
                values = {rank: each[key] for rank, each in tables.items() if key in each}
                merged[key] = self._value(dotted(name, label(key, at)), values)
            extra = {key: None for each in tables.values() for key in each if key not in first}
            self._own += [dotted(name, label(key, 0)) for key in extra]
            if isinstance(first, Ordered) and isinstance(merged, Ordered):
                merged.state = first.state
            return merged
        if type(first) in (list, tuple) and isinstance(first, (list, tuple)):
            rows = {r: each for r, each in held.items() if isinstance(each, (list, tuple)) and len(each) == len(first)}
            if len(rows) < len(held):
                self._own.append(name)
            columns = ({rank: row[at] for rank, row in rows.items()} for at in range(len(first)))
            return type(first)(self._value(dotted(name, str(at)), column) for at, column in enumerate(columns))
        return self._plain(name, held)

    def _report(self) -> None:
        files, first_rank = self._files, next(iter(self._members))
        ranks = sorted(self._expected - self._paths.keys()) if self._paths.keys() <= self._expected else []
        absent = {rank: self._series.file(rank + self._first_number, self._numbered) for rank in ranks}
        if self._incomplete:
            files.report_absent(absent)
        else:
            files.report_absent(absent, remark="Other ranks have the same tensors.", severity="warning")
        if self._incomplete and not files.checkpoint.problems:
            message = f"No file has some parts of {listed(self._incomplete)}, so a rank's file is missing."
            files.report("missing-shard", message, files.probe.name)
        for rank, names in self._differing.items():
            message = (
                f"Rank {rank} ({self._paths[rank]}) differs from an earlier rank in {listed(names)}, which they should "
                "share, so the two may be from different saves. The earlier rank's are used."
            )
            files.report("mismatched-shard", message, self._paths[rank], "warning")
            files.leave_out("one rank's own version of a shared tensor", (f"{self._paths[rank]}: {n}" for n in names))
        files.leave_out(f"the other ranks' own version of what is taken from rank {first_rank}", self._own)

    def root(self) -> object:
        root = self._value("", {rank: member.root for rank, member in self._members.items()})
        self._report()
        return root


def _steps(value: object, name: str = "", depth: int = 3) -> frozenset[tuple[str, int]]:
    """The counters near the top of a file, in which the ranks of one save agree."""
    if isinstance(value, dict) and depth:
        inner = (_steps(item, dotted(name, label(key, 0)), depth - 1) for key, item in value.items())
        return frozenset().union(*inner)
    count = count_in(value) if _STEP_KEY.search(name) else None
    return frozenset() if count is None else frozenset([(name, count)])


def read(probe: Probe, names: list[str]) -> Checkpoint | None:
    found = _all_series(names)
    candidates = [series for series in found if not _NOT_WEIGHTS.search(series.before + series.after)]
    firsts = {series: _number_of_rank_zero(probe, series, found[series]) for series in candidates}
    sets = {series: first for series, first in firsts.items() if first is not None}
    if not sets:
        return None
    if len(sets) > 1:
        why = f"it has several sets of them ({listed([f'{series.before}*{series.after}' for series in sets])})"
        raise unmergeable(probe, "a folder of DTensor files", why, "Give each set a folder of its own")
    with RankSet(probe, FORMAT) as files:
        ((series, first),) = sets.items()
        root = _Merge(files, series, found[series], first).root()
        return files.finish(root, names)
