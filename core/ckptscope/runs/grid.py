"""The figures of every layer in every checkpoint, as far as they are known, and what stands out among them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ckptscope.runs.members import Member
from ckptscope.runs.records import Figures, RowFacts
from ckptscope.runs.results import Growth, Layer, LayerPurpose, NonFinite

RowName = tuple[LayerPurpose, str]
PURPOSES = ("model", "EMA", "other", "optimizer")
# Less than this is ordinary training.
_NOTABLE_GROWTH = 10


def _cached(member: Member) -> Sequence[Figures | None]:
    """Those that still hold. Once the first checkpoint has been deleted, the second needs no reading."""
    record = member.record
    if member.previous is None:
        return [found and found._replace(distance=None) for found in record.figures]
    return record.figures if record.measured_from == member.previous.record.stamp else ()


def _in_order(rows: Iterable[RowName]) -> list[RowName]:
    """As the files have them, but numbered layers by number: safetensors puts layers.10 before layers.2."""
    first_seen: dict[str, int] = {}

    def place(row: RowName) -> list[tuple[int, int]]:
        steps, prefix = [(PURPOSES.index(row[0]), 0)], str(row[0])
        for part in row[1].split("."):
            is_number = part.isdecimal() and len(part) < 10
            # Numbered siblings stand together, where the first of them stood.
            at = first_seen.setdefault(f"{prefix}.{'' if is_number else part}", len(first_seen))
            steps.append((at, int(part) if is_number else 0))
            prefix = f"{prefix}.{part}"
        return steps

    return sorted(rows, key=place)


class Grid:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._rows: dict[Member, dict[RowName, RowFacts]] = {member: {} for member in members}
        self._figures: dict[Member, dict[RowName, Figures]] = {member: {} for member in members}
        for member in members:
            if member.line.state == "whole":
                rows = self._rows[member] = {(row.purpose, row.name): row for row in member.record.rows}
                pairs = zip(rows, _cached(member), strict=False)
                self._figures[member] = {row: found for row, found in pairs if found}
        self._facts = {row: facts for rows in self._rows.values() for row, facts in rows.items()}
        self._order = _in_order(self._facts)

    def has_row(self, member: Member, row: RowName) -> bool:
        return row in self._rows[member]

    def nbytes(self, member: Member, row: RowName) -> int:
        return self._rows[member][row].nbytes

    def lacking(self, member: Member) -> list[RowName]:
        return [row for row in self._rows[member] if row not in self._figures[member]]

    def unfinished(self) -> list[Member]:
        return [member for member in self._members if len(self._figures[member]) < len(self._rows[member])]

    def enter(self, member: Member, row: RowName, figures: Figures | None) -> None:
        """A checkpoint that is read only for its successor's sake keeps the figures that it has."""
        if figures:
            self._figures[member].setdefault(row, figures)

    def figures(self, member: Member) -> tuple[Figures | None, ...]:
        return tuple(map(self._figures[member].get, self._rows[member]))

    def forget(self, member: Member) -> None:
        self._figures[member] = {}

    def forget_distances(self, member: Member) -> None:
        self._figures[member] = {row: found._replace(distance=None) for row, found in self._figures[member].items()}

    def _norm_before(self, member: Member, row: RowName) -> float | None:
        before = self._figures[member.previous].get(row) if member.previous else None
        return before.norm if before else None

    def _change(self, member: Member, row: RowName, figures: Figures | None) -> float | None:
        if figures is None or figures.distance is None or (before := self._norm_before(member, row)) is None:
            return None
        if not figures.distance:
            # With no finite number left to compare, that is not the same as no change.
            return None if figures.nans or (figures.infinities and not figures.is_mask) else 0.0
        return figures.distance / before if before else math.inf

    def _layer(self, row: RowName, facts: RowFacts) -> Layer:
        cells = [self._figures[member].get(row) for member in self._members]
        with_inf = [cell for cell in cells if cell and cell.infinities]
        # A bias of zeros that is hit by -Inf looks like a mask too, but not from the start.
        is_mask = all(cell.is_mask for cell in cells if cell)
        return Layer(
            name=facts.name,
            purpose=facts.purpose,
            keys=tuple(found.key if (found := self._rows[member].get(row)) else None for member in self._members),
            norms=tuple(cell.norm if cell else None for cell in cells),
            changes=tuple(self._change(member, row, cell) for member, cell in zip(self._members, cells, strict=True)),
            nans=tuple(cell.nans if cell else None for cell in cells),
            infinities=tuple(cell.infinities if cell else None for cell in cells),
            expects_inf=bool(with_inf) and (facts.is_named_for_inf or is_mask),
        )

    def layers(self) -> tuple[Layer, ...]:
        """The weights first."""
        return tuple(self._layer(row, self._facts[row]) for row in self._order)

    def first_non_finite(self, layers: Sequence[Layer]) -> NonFinite | None:
        suspects = [layer for layer in layers if any(layer.nans) or any(layer.infinities)]
        for at, member in enumerate(self._members):
            if keys := [layer.keys[at] or "" for layer in suspects if layer.is_alarming(at)]:
                return NonFinite(member.line.name, tuple(keys))
        return None

    def largest_growth(self) -> Growth | None:
        """Only where it ends above the checkpoint's usual norm, since biases and adapters start from nothing."""
        largest = None
        for member in self._members:
            weights = {row: found.norm for row, found in self._figures[member].items() if row[0] == "model"}
            usual = sorted(weights.values())[len(weights) // 2] if weights else 0.0
            for row, norm in weights.items():
                before = self._norm_before(member, row)
                if before and norm >= usual and norm / before > (largest.factor if largest else _NOTABLE_GROWTH):
                    largest = Growth(member.line.name, self._rows[member][row].key, norm / before)
        return largest
