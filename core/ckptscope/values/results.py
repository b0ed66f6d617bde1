"""What looking at values reports. Kept apart so that naming these types does not import NumPy."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Statistics:
    """Taken over the finite values; the first four are None if there are none."""

    minimum: float | None
    maximum: float | None
    mean: float | None
    deviation: float | None
    count: int
    zeros: int
    nans: int
    infinities: int
    histogram: tuple[int, ...]
    note: str


@dataclass(frozen=True)
class Slice:
    """`heatmap` samples the whole slice evenly; `values` is its top left corner, exactly."""

    expression: str
    heatmap: tuple[tuple[float, ...], ...]
    extent: tuple[int, ...]
    values: tuple[tuple[str, ...], ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]


@dataclass(frozen=True)
class Change:
    """`what` holds any of device, dtype, shape and value. The relative difference is |b - a| / |a|."""

    name: str
    what: tuple[str, ...]
    before: str
    after: str
    largest_difference: float | None = None
    relative_difference: float | None = None

    @property
    def detail(self) -> str:
        parts = [f"{self.before} -> {self.after}"] * (self.before != self.after)
        if self.largest_difference is not None:
            parts.append(f"largest difference {self.largest_difference:.3g}, relative {self.relative_difference:.3g}")
        return "; ".join(parts) or self.before


@dataclass(frozen=True)
class Diff:
    summary: str
    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: tuple[Change, ...]
    unchanged: int
    notes: tuple[str, ...] = ()
