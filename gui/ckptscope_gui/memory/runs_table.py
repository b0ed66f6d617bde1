"""The table of runs: a row for each, with its host and GPU tracks on shared scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from PySide6.QtCore import QPointF, QRectF, QSize, Qt
from PySide6.QtGui import QColor, QPainter, QPalette, QPen, QPolygonF
from PySide6.QtWidgets import QStyledItemDelegate, QStyleOptionViewItem, QTreeWidgetItem

from ckptscope.base.text import counted, format_bytes, natural_key, shorten
from ckptscope.loading import lessons
from ckptscope.loading.catalogue import explanation
from ckptscope.loading.verdict import flaws
from ckptscope_gui.memory.board import Entry, Group
from ckptscope_gui.memory.traces import brief_bytes, brief_seconds, round_top
from ckptscope_gui.paged_model import AnyIndex
from ckptscope_gui.theme import Theme, translucent
from ckptscope_gui.widgets import Table, plain_tip, scaled_font
from ckptscope_resources.palettes import Palette

Lane = Literal["host", "gpu"]
_TRACKS: dict[int, Lane] = {1: "host", 2: "gpu"}
_NAME, _HOST_TRACK, _GPU_TRACK, _OUTCOME, _HOST, _MAPPED, _GPU, _COPIED, _MODEL = range(9)
_MOST_PEAKS_LISTED = 2
_LONGEST_NAME = 28
_BETWEEN_TRACKS = 6


class _Cell(NamedTuple):
    text: str
    is_waste: bool = False


def _is_starred(entry: Entry) -> bool:
    return sum(1 for each in entry.group.entries if not each.script) > 1 and entry is entry.group.best


def _name(entry: Entry) -> _Cell:
    run, group = entry.run, entry.group
    words = [shorten(run.strategy, _LONGEST_NAME)]
    namesakes = [other for other in group.entries if other.run.strategy == run.strategy]
    if len(namesakes) > 1:
        words.append(f"#{namesakes.index(entry) + 1}")
    if run.cache == "cold":
        words.append("(cold)")
    if _is_starred(entry):
        words.append("★")
    if run.findings:
        words.append(f"· {counted(len(run.findings), 'finding')}")
    return _Cell(" ".join(words))


def _spills(entry: Entry) -> bool:
    plan = entry.group.comparison.plan
    return plan is not None and "cpu" in plan.device_map.values()


def _outcome(entry: Entry) -> _Cell:
    run = entry.run
    if entry.origin == "waiting":
        return _Cell("waiting")
    if entry.origin == "unrun":
        return _Cell("not run")
    if entry.origin == "skipped":
        return _Cell("skipped: won't fit", is_waste=True)
    if run.status != "done":
        return _Cell("fails" if entry.is_predicted else run.status, is_waste=run.status in ("failed", "killed"))
    if entry.is_predicted and run.fits and _spills(entry):
        return _Cell("part on host")
    if entry.is_predicted:
        return _Cell({True: "fits", False: "won't fit", None: "unknown"}[run.fits], is_waste=run.fits is False)
    return _Cell(brief_seconds(run.seconds or 0))


def _peak_by_gpu(entry: Entry) -> dict[str, int]:
    """Empty unless the run has several GPUs."""
    if len(entry.gpus) < 2 or not entry.trace.points:
        return {}
    peaks = {gpu: max(point.on(gpu).gpu for point in entry.trace.points) for gpu in entry.gpus}
    return peaks | {gpu: held.peak_bytes for gpu, held in entry.run.devices.items() if held.peak_bytes}


def _gpu_peak(entry: Entry, total: int | None) -> str:
    peaks = list(_peak_by_gpu(entry).values())
    if len(peaks) > _MOST_PEAKS_LISTED:
        return f"≤ {brief_bytes(max(peaks))} each"
    return " | ".join(map(brief_bytes, peaks)) or brief_bytes(total)


def _model_place(entry: Entry) -> str:
    run, comparison = entry.run, entry.group.comparison
    if run.status != "done":
        return "–"
    return "as planned" if comparison.plan and run.is_on(comparison.device) else run.model_device or "–"


def _cells(entry: Entry) -> list[_Cell]:
    run, comparison = entry.run, entry.group.comparison
    host, mapped, gpu = run.peak_host_bytes, run.peak_mapped_bytes, run.peak_device_bytes
    if host is None and entry.trace.points:
        host = max(point.host for point in entry.trace.points)
        gpu = max(point.gpu for point in entry.trace.points)
    copied = lessons.times_copied(run, comparison)
    return [
        _name(entry),
        _Cell(""),
        _Cell(""),
        _outcome(entry),
        _Cell(brief_bytes(host)),
        _Cell(brief_bytes(mapped)),
        _Cell(_gpu_peak(entry, gpu), lessons.holds_too_much(run, comparison)),
        _Cell(f"{round(copied, 1):g}×" if copied else "–", lessons.copies_too_much(run, comparison)),
        _Cell(_model_place(entry), lessons.is_stranded(run, comparison)),
    ]


def _tip(entry: Entry) -> str:
    run = entry.run
    lines = [f"{run.strategy}: {run.title}", explanation(run.strategy), run.message, *flaws(run)]
    lines += [f"{gpu} peaks at {format_bytes(peak)}." for gpu, peak in _peak_by_gpu(entry).items()]
    if entry.is_predicted:
        lines.append("These figures are predicted, not measured.")
    return plain_tip("\n".join(filter(None, lines)))


class _TrackDelegate(QStyledItemDelegate):
    def __init__(self, table: RunsTable, theme: Theme) -> None:
        super().__init__(table)
        self._table, self._theme = table, theme

    def initStyleOption(self, option: QStyleOptionViewItem, index: AnyIndex) -> None:
        """A cell that is red stays red when its row is selected."""
        super().initStyleOption(option, index)
        palette = option.palette
        palette.setColor(QPalette.ColorRole.HighlightedText, palette.color(QPalette.ColorRole.Text))
        option.palette = palette

    def sizeHint(self, option: QStyleOptionViewItem, index: AnyIndex) -> QSize:
        return QSize(super().sizeHint(option, index).width() + 12, self._table.row_height)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: AnyIndex) -> None:
        super().paint(painter, option, index)
        entry = self._table.entry_at(index.row())
        if not entry or not entry.trace.points or index.column() not in _TRACKS:
            return
        area, lane, gpus = QRectF(option.rect).adjusted(5, 2, -8, -2), _TRACKS[index.column()], self._table.gpus
        if lane == "host" or not gpus or not entry.trace.gpus:
            self._paint_track(painter, area, entry, lane)
            return
        width = (area.width() + _BETWEEN_TRACKS) / len(gpus)
        for at, gpu in enumerate(gpus):
            if gpu in entry.gpus:
                part = QRectF(area.left() + at * width, area.top(), width - _BETWEEN_TRACKS, area.height())
                self._paint_track(painter, part, entry, lane, gpu)

    def _paint_track(self, painter: QPainter, area: QRectF, entry: Entry, lane: Lane, gpu: str | None = None) -> None:
        colors, table = self._theme.colors, self._table
        if lane == "gpu" and not entry.uses_gpu:
            return
        length = table.most_steps if entry.is_predicted else table.most_seconds
        line = [
            QPointF(
                area.left() + area.width() * point.time / length,
                area.bottom() - area.height() * (point.host if lane == "host" else point.on(gpu).gpu) / table.top_bytes,
            )
            for point in entry.trace.points
        ]
        color = QColor(colors.cpu if lane == "host" else colors.gpu)
        floor = [QPointF(line[-1].x(), area.bottom()), QPointF(line[0].x(), area.bottom())]
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(translucent(color, 35 if entry.is_predicted else 80))
        painter.drawPolygon(QPolygonF([*line, *floor]))
        painter.setPen(QPen(color, 1.3, Qt.PenStyle.DashLine if entry.is_predicted else Qt.PenStyle.SolidLine))
        painter.drawPolyline(QPolygonF(line))
        if entry.run.status in ("failed", "killed") and not entry.is_predicted:
            painter.setPen(QColor(colors.error))
            left = min(line[-1].x(), area.right() - 8)
            painter.drawText(QRectF(left, area.top(), 16, area.height()), Qt.AlignmentFlag.AlignCenter, "✕")
        painter.restore()


class RunsTable(Table):
    """With several groups, each has a heading row. A prediction's track runs over steps, having no times."""

    def __init__(self, theme: Theme) -> None:
        super().__init__("Runs", left=_OUTCOME)
        self._theme = theme
        self._rows: list[Entry | Group] = []
        self._looks: list[tuple[Entry | Group, list[_Cell], Palette]] = []
        self.top_bytes = self.most_seconds = self.most_steps = 1.0
        # The GPUs whose tracks stand side by side, once any run has several.
        self.gpus: list[str] = []
        self.row_height = self.fontMetrics().height() + 8
        self.setAlternatingRowColors(False)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setItemDelegate(_TrackDelegate(self, theme))

    def entry_at(self, row: int) -> Entry | None:
        shown = self._rows[row] if 0 <= row < len(self._rows) else None
        return shown if isinstance(shown, Entry) else None

    def select(self, entry: Entry | None) -> None:
        self.select_row(self._rows.index(entry) if entry in self._rows else -1)

    def reveal(self, group: Group) -> None:
        """Scrolls the group's heading to the top, as far as that leaves the selected row in sight."""
        if group in self._rows:
            self.scrollTo(self.model().index(self._rows.index(group), 0), self.ScrollHint.PositionAtTop)
            self.scrollTo(self.currentIndex())

    def set_row_height(self, height: int) -> None:
        if height != self.row_height:
            self.row_height = height
            self.doItemsLayout()

    def fitting_height(self) -> int:
        return self.header().sizeHint().height() + max(len(self._rows), 1) * self.row_height + 2 * self.frameWidth()

    def show_groups(self, groups: Sequence[Group], unrun: Sequence[Entry] = ()) -> None:
        """The user's code that has not run comes last."""
        entries = [entry for group in groups for entry in group.entries]
        self._rows = []
        for group in groups:
            if len(groups) > 1:
                self._rows.append(group)
            self._rows += group.entries
        self._rows += unrun
        self.top_bytes = round_top(max((entry.most_bytes for entry in entries), default=0))
        self.gpus = []
        if any(len(entry.gpus) > 1 for entry in entries):
            self.gpus = sorted({gpu for entry in entries for gpu in entry.gpus}, key=natural_key)
        self.most_seconds = max((e.trace.seconds for e in entries if not e.is_predicted), default=0) or 1
        self.most_steps = max((e.trace.seconds for e in entries if e.is_predicted), default=0) or 1
        cells = [
            _cells(row) if isinstance(row, Entry) else [_Cell(row.title)] + [_Cell("")] * _MODEL for row in self._rows
        ]
        texts = [[cell.text for cell in row] for row in cells]
        self.show_rows(self._headings(groups), texts, stretch=tuple(_TRACKS))
        has_gpu = any(entry.uses_gpu for entry in entries)
        for at in (_GPU_TRACK, _GPU, _COPIED):
            self.setColumnHidden(at, not has_gpu)
        self.setColumnHidden(_MAPPED, has_gpu)
        # During a load only one row changes, many times a second.
        looks = [(row, row_cells, self._theme.colors) for row, row_cells in zip(self._rows, cells, strict=True)]
        for at, item in enumerate(self.items()):
            if looks[at : at + 1] != self._looks[at : at + 1]:
                self._style(item, self._rows[at], cells[at])
        self._looks = looks
        self.viewport().update()

    def _headings(self, groups: Sequence[Group]) -> list[str]:
        scale = f", 0 to {brief_bytes(self.top_bytes)}" if groups else ""
        kinds = {group.comparison.predicted for group in groups}
        outcome = "Will it fit?" if kinds == {True} else "Time"
        name = f"To {groups[0].comparison.device}" if len(groups) == 1 else "Strategy"
        if not any(group.comparison.file for group in groups):
            name = "My code"
        if len(groups) == 1 and groups[0].comparison.dtype:
            name += f" as {groups[0].comparison.dtype}"
        gpus = " | ".join(self.gpus) if len(self.gpus) <= _MOST_PEAKS_LISTED else f"{self.gpus[0]} to {self.gpus[-1]}"
        return [
            name,
            f"Host{scale}",
            f"{gpus or 'GPU'}{scale}",
            outcome,
            "Host peak",
            "Mapped",
            "GPU peak",
            "Copied",
            "Model on",
        ]

    def _style(self, item: QTreeWidgetItem, row: Entry | Group, cells: list[_Cell]) -> None:
        colors, is_heading = self._theme.colors, isinstance(row, Group)
        if item.isFirstColumnSpanned() != is_heading:
            item.setFirstColumnSpanned(is_heading)
        if isinstance(row, Group):
            item.setFlags(Qt.ItemFlag.NoItemFlags)
            is_bold, color, tip = True, colors.muted, ""
        else:
            item.setFlags(Qt.ItemFlag.ItemIsEnabled | Qt.ItemFlag.ItemIsSelectable)
            is_bold, tip = _is_starred(row), _tip(row)
            color = colors.muted if row.origin in ("waiting", "skipped", "unrun") else colors.text
        item.setBackground(_NAME, QColor(colors.window if is_heading else "transparent"))
        for at, cell in enumerate(cells):
            item.setForeground(at, QColor(colors.error if cell.is_waste else color))
            item.setFont(at, scaled_font(self, 1, bold=is_bold if at == _NAME else cell.is_waste))
            item.setToolTip(at, tip)
