"""Where each of DeepSpeed's parameters lies in the ranks' flat vectors."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from ckptscope.base.errors import damaged
from ckptscope.formats._ranks.joining import Run, Shape
from ckptscope.model.tensors import Tensor

# The shapes of one optimizer group's parameters, in the order in which they were flattened.
Group = dict[str, Shape]
Vectors = Mapping[int, Sequence[Tensor]]


def share(elements: int, ranks: int) -> int:
    """How many elements each rank has, padding included."""
    return -(-elements // ranks)


class SplitGroups:
    """Stages 1 and 2: a group's parameters lie end to end, and the whole is cut into one part for each rank.

    `gaps` has, for each group, the padding after each parameter.
    """

    def __init__(self, groups: list[Group], gaps: list[list[int]] | None, ranks: int, vectors: Vectors) -> None:
        self._ranks = ranks
        self._places: dict[str, tuple[int, int, int]] = {}
        self._totals: list[int] = []
        for number, group in enumerate(groups):
            end = 0
            for (name, shape), gap in zip(group.items(), gaps[number] if gaps else [0] * len(group), strict=True):
                if gap < 0:
                    raise damaged("a parameter's padding is negative")
                self._places[name] = number, end, end + math.prod(shape)
                end += math.prod(shape) + gap
            self._totals.append(end)
        self._shares = [self._share_of(number, vectors.get(0, ())) for number in range(len(groups))]

    def _share_of(self, number: int, first_rank: Sequence[Tensor]) -> int:
        """A group is padded to a multiple of twice the ranks; early releases padded it to one of the ranks."""
        total = self._totals[number]
        if number < len(first_rank) and first_rank[number].numel == share(total, self._ranks):
            return share(total, self._ranks)
        return 2 * share(total, 2 * self._ranks)

    def fits(self, rank: int, vectors: Sequence[Tensor]) -> bool:
        """The padding at a group's end may have been saved or not."""
        return len(vectors) == len(self._totals) and all(
            min(each, total - rank * each) <= vector.numel <= each
            for vector, total, each in zip(vectors, self._totals, self._shares, strict=True)
        )

    def runs(self, name: str, vectors: Vectors) -> Iterator[Run]:
        number, start, stop = self._places[name]
        while start < stop:
            rank, offset = divmod(start, self._shares[number])
            length = min(stop - start, self._shares[number] - offset)
            yield Run(rank, vectors[rank][number] if rank in vectors else None, offset, length)
            start += length


class SplitParameters:
    """Stage 3: every rank has an equal share of every parameter, and its vectors count as one."""

    def __init__(self, groups: list[Group], ranks: int, vectors: Vectors) -> None:
        self._ranks, self._total = ranks, 0
        self._places: dict[str, tuple[int, int]] = {}
        for group in groups:
            for name, shape in group.items():
                self._places[name] = self._total, math.prod(shape)
                self._total += share(math.prod(shape), ranks)
        self._starts = {
            rank: list(itertools.accumulate((vector.numel for vector in held), initial=0))
            for rank, held in vectors.items()
        }

    def fits(self, rank: int, vectors: Sequence[Tensor]) -> bool:
        return self._starts[rank][-1] == self._total

    def runs(self, name: str, vectors: Vectors) -> Iterator[Run]:
        offset, elements = self._places[name]
        for rank, length in shares(elements, self._ranks):
            if rank not in vectors:
                yield Run(rank, None, 0, length)
                continue
            start, stop, starts = offset, offset + length, self._starts[rank]
            while start < stop:
                number = bisect.bisect(starts, start) - 1
                end = min(stop, starts[number + 1])
                yield Run(rank, vectors[rank][number], start - starts[number], end - start)
                start = end


def shares(elements: int, ranks: int) -> Iterator[tuple[int, int]]:
    """In stage 3, each rank that has more than padding of a parameter, and how many of its elements."""
    each = share(elements, ranks)
    for rank, start in enumerate(range(0, elements, each or 1)):
        yield rank, min(each, elements - start)
