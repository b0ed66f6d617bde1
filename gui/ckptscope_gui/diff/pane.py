"""The filter and the tree of a diff. Filtering, sorting and paging happen at its source."""

from __future__ import annotations

import functools

from PySide6.QtCore import QEvent, QModelIndex, QObject, QSignalBlocker, Qt, QTimer, Signal
from PySide6.QtWidgets import QAbstractItemView, QCheckBox, QLineEdit, QTreeView, QWidget

from ckptscope.values.diff_rows import DiffOrder, DiffPage, DiffRow, DiffView
from ckptscope_gui.diff.columns import BAR, CHANGE, COLUMNS, LARGEST, NAME, RELATIVE
from ckptscope_gui.diff.model import DiffDelegate, DiffModel
from ckptscope_gui.diff.source import DiffSource
from ckptscope_gui.jobs import Jobs
from ckptscope_gui.paged_model import AnyIndex
from ckptscope_gui.tensor.badges import BadgeDelegate
from ckptscope_gui.theme import Theme
from ckptscope_gui.widgets import Text, column, named, row

_TYPING_PAUSE_MS = 150


class DiffPane(QWidget):
    """`row_selected` carries a `DiffRow`, or None. What is expanded and selected survives sorting."""

    row_selected = Signal(object)

    def __init__(self, jobs: Jobs, theme: Theme) -> None:
        super().__init__()
        self._jobs = jobs
        self._source: DiffSource | None = None
        self._order = DiffOrder()
        self._expanded: set[int] = set()
        self._sorted_by, self._descending = -1, False
        self.filter = QLineEdit(placeholderText="Filter by name or change", clearButtonEnabled=True)
        self.filter.setAccessibleName("Filter the diff")
        self.with_same = named(QCheckBox("Unchanged too"), "Also list the tensors that are the same")
        self.matches = Text(muted=True, wrap=False)
        self.model, self.view = DiffModel(self), named(QTreeView(), "Differences")
        self._set_up_view(theme)
        self.setLayout(column(row(self.filter, self.matches, self.with_same), self.view))
        self._typing = QTimer(self, singleShot=True, interval=_TYPING_PAUSE_MS)
        self._typing.timeout.connect(self._refresh)
        self.filter.textChanged.connect(lambda: self._typing.start())
        self.filter.returnPressed.connect(self.view.setFocus)
        self.with_same.toggled.connect(lambda: self._refresh())

    def _set_up_view(self, theme: Theme) -> None:
        view, header = self.view, self.view.header()
        view.setModel(self.model)
        view.setItemDelegate(DiffDelegate(self.model, theme, self))
        BadgeDelegate(view, self._badges_at, theme)
        view.setUniformRowHeights(True)
        view.setAllColumnsShowFocus(True)
        view.setIndentation(14)
        view.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)
        view.viewport().installEventFilter(self)
        header.setStretchLastSection(False)
        header.setSectionsMovable(False)
        header.setSectionsClickable(True)
        header.setSortIndicatorShown(True)
        header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        header.sectionClicked.connect(self.sort_by)
        view.expanded.connect(self._on_expanded)
        view.collapsed.connect(self._on_collapsed)
        view.verticalScrollBar().valueChanged.connect(self._fetch_what_shows)
        view.selectionModel().currentRowChanged.connect(lambda: self.row_selected.emit(self.current_row()))

    def _badges_at(self, index: AnyIndex) -> list[str]:
        found = self.model.row_at(index)
        gains = {"NaN": found.gains_nan, "Inf": found.gains_inf} if found else {}
        return [badge for badge, is_gained in gains.items() if is_gained]

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self._fit_columns()
            self._fetch_what_shows()
        return False

    def _fit_columns(self) -> None:
        header, room = self.view.header(), self.view.viewport().width()
        figure = self.fontMetrics().horizontalAdvance("0.000999%") + 10
        bar = max(room // 7, figure)
        rest = max(room - 2 * figure - bar, 200)
        name = rest * 45 // 100
        for section, width in {NAME: name, CHANGE: rest - name, RELATIVE: figure, BAR: bar, LARGEST: figure}.items():
            header.resizeSection(section, width)

    def show_diff(self, source: DiffSource | None) -> None:
        self._jobs.abandon("diff rows")
        self._source = source
        self._expanded.clear()
        self.model.empty()
        self.model.set_scale(source.opened.scale if source else None)
        self.matches.hide()
        self.row_selected.emit(None)
        self._refresh()

    def current_row(self) -> DiffRow | None:
        return self.model.row_at(self.view.currentIndex())

    def current_key(self) -> str:
        """That of the selected tensor, if one is."""
        return found.key if (found := self.current_row()) and not found.children else ""

    def reveal(self, key: str) -> None:
        """Filters for a key, whether or not it has changed, and selects it."""
        self.filter.setText(key)
        self._typing.stop()
        self.with_same.setChecked(True)
        self._refresh(key)

    def sort_by(self, section: int) -> None:
        """Figures start with the largest. Again turns the order round, and a third time restores the file's."""
        starts_descending = section >= RELATIVE
        if section != self._sorted_by:
            descending = starts_descending
        elif self._descending == starts_descending:
            descending = not starts_descending
        else:
            section, descending = -1, False
        self._sorted_by, self._descending = section, descending
        direction = Qt.SortOrder.DescendingOrder if descending else Qt.SortOrder.AscendingOrder
        self.view.header().setSortIndicator(section, direction)
        self._refresh()

    def _refresh(self, key: str = "") -> None:
        if self._source is None:
            return
        order = DiffOrder(
            filter=self.filter.text().strip(),
            sort=COLUMNS[self._sorted_by][1] if self._sorted_by >= 0 else "file",
            descending=self._descending,
            with_same=self.with_same.isChecked(),
        )
        # Other rows call for other groups to be open.
        keeps_rows = self.model.rowCount() > 0 and order.filter == self._order.filter
        work = functools.partial(self._source.view, order, tuple(self._expanded) if keeps_rows else None)
        self._jobs.start("diff rows", work, lambda view: self._show(order, view, key))

    def _show(self, order: DiffOrder, view: DiffView, key: str) -> None:
        """Selects `key`, or else the row that was selected."""
        wanted = (found for page in view.pages for found in page.rows if key and found.key == key)
        selected, self._order = next(wanted, self.current_row()), order
        self._expanded.clear()
        # Quietly, so that the values of a row that stays selected are not read again.
        with QSignalBlocker(self):
            self.model.empty()
            for page in view.pages:
                self.model.add_page(page)
            for page in view.pages[1:]:
                self.view.expand(self.model.index_of(page.parent))
            self.view.setCurrentIndex(self.model.index_of(selected.id) if selected else QModelIndex())
        self.row_selected.emit(self.current_row())
        self.matches.setText(f"{view.matches:,} found" if view.matches else "Nothing matches")
        self.matches.setVisible(bool(order.filter))

    def _on_expanded(self, index: QModelIndex) -> None:
        if found := self.model.row_at(index):
            self._expanded.add(found.id)
            if self.model.unfinished.get(found.id) == 0:
                self._fetch(found.id)

    def _on_collapsed(self, index: QModelIndex) -> None:
        if found := self.model.row_at(index):
            self._expanded.discard(found.id)

    def _fetch_what_shows(self) -> None:
        for parent in [parent for parent, have in self.model.unfinished.items() if have]:
            if self.view.visualRect(self.model.placeholder_of(parent)).intersects(self.view.viewport().rect()):
                self._fetch(parent)

    def _fetch(self, parent: int) -> None:
        source, order = self._source, self._order

        def add(page: DiffPage) -> None:
            if source is self._source and order == self._order:
                self.model.add_page(page)

        if source:
            work = functools.partial(source.page, parent, order, self.model.unfinished[parent])
            self._jobs.start(f"diff rows {parent}", work, add)
