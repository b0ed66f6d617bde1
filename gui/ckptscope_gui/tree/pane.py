"""The filter and the tree. Filtering, sorting and paging happen in the service."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from PySide6.QtCore import QItemSelectionModel, QModelIndex, Qt, QTimer, Signal
from PySide6.QtGui import QGuiApplication, QResizeEvent
from PySide6.QtWidgets import QAbstractItemView, QLineEdit, QTreeView, QWidget

from ckptscope.model.contents.rows import Order, Page, Row, RowPath, View
from ckptscope.service import requests
from ckptscope_gui.actions import Actions
from ckptscope_gui.document import Document
from ckptscope_gui.edits import is_a_key
from ckptscope_gui.theme import Theme
from ckptscope_gui.tree.columns import Columns
from ckptscope_gui.tree.delegate import RowDelegate
from ckptscope_gui.tree.editing import EditsLine, NameBox
from ckptscope_gui.tree.model import COLUMNS, NAME, PARAMETERS, SIZE, TreeModel
from ckptscope_gui.tree.planned import PlannedDevices
from ckptscope_gui.widgets import Text, column, named, row

_TYPING_PAUSE_MS = 150


def _address(found: Row) -> RowPath | int:
    """A row's path; or its id, from a server of release 0.1.0, which sends no paths."""
    return found.path or found.id


class _Wanted(NamedTuple):
    """The rows to select in a view."""

    paths: tuple[RowPath, ...] = ()
    keys: tuple[str, ...] = ()


def _wanting(rows: list[Row]) -> _Wanted:
    paths = tuple(found.path for found in rows if found.path)
    return _Wanted(paths, keys=tuple(found.key for found in rows if not found.path))


class TreePane(QWidget):
    """The tree of one document. What is expanded and selected is kept by path, so it survives a reload.

    `row_selected` follows the cursor. `selection_settled` gives `selected_row`, once the selection has stopped
    changing: sorting or filtering clears it and then restores it.
    """

    row_selected = Signal(object)
    selection_settled = Signal(object)

    def __init__(self, document: Document, actions: Actions, theme: Theme) -> None:
        super().__init__()
        self._document, self._theme, self._actions = document, theme, actions
        self._order = Order()
        self._expanded: set[RowPath | int] = set()
        # The selection, while a reload has left the tree empty.
        self._awaited: list[Row] = []
        self.filter = QLineEdit(placeholderText="Filter by name, dtype or device", clearButtonEnabled=True)
        self.filter.setAccessibleName("Filter")
        self._search_icon = self.filter.addAction(theme.icon("search"), QLineEdit.ActionPosition.LeadingPosition)
        self.matches = Text(muted=True, wrap=False)
        self.model, self.view = TreeModel(self), named(QTreeView(), "Tensors")
        self._set_up_view(actions)
        self._column = column(row(self.filter, self.matches), self.view)
        self.setLayout(self._column)
        self.matches.hide()

        self._typing = QTimer(self, singleShot=True, interval=_TYPING_PAUSE_MS)
        self._typing.timeout.connect(self.refresh)
        self.filter.textChanged.connect(lambda: self._typing.start())
        self._settling = QTimer(self, singleShot=True, interval=0)
        self._settling.timeout.connect(lambda: self.selection_settled.emit(self.selected_row()))
        self.view.selectionModel().selectionChanged.connect(lambda: self._settling.start())
        self.filter.returnPressed.connect(self.view.setFocus)
        document.reloaded.connect(self._on_reloaded)
        document.edits.changed.connect(self._on_edited)
        theme.changed.connect(self._paint_icon)
        self._fit_columns()
        self._show(Order(), document.file.view)

    def _paint_icon(self) -> None:
        self._search_icon.setIcon(self._theme.icon("search"))

    def _set_up_view(self, actions: Actions) -> None:
        view, header = self.view, self.view.header()
        view.setModel(self.model)
        view.setItemDelegate(RowDelegate(self.model, self._document.edits, self._theme, view))
        view.setUniformRowHeights(True)
        view.setAllColumnsShowFocus(True)
        view.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)
        view.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        actions.offer(
            view, "copy_key", "rename_key", "leave_out", "restore_keys", "use_as_weights", "expand", "collapse"
        )
        self._columns = Columns(view, self._document.connection.settings)
        header.setSectionsClickable(True)
        header.setSortIndicatorClearable(True)
        header.setSortIndicatorShown(True)
        header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        header.sortIndicatorChanged.connect(lambda: self.refresh())
        view.expanded.connect(self._on_expanded)
        view.collapsed.connect(self._on_collapsed)
        view.verticalScrollBar().valueChanged.connect(self._fetch_what_shows)
        view.selectionModel().currentRowChanged.connect(lambda index: self.row_selected.emit(self.model.row_at(index)))

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._columns.fit(self.width())
        self._fetch_what_shows()

    def remember_columns(self) -> None:
        self._columns.remember()

    def sort_by(self, section: int) -> None:
        """Sorts by a column, or with -1 as in the file. Sizes start with the largest. Again turns it round."""
        header = self.view.header()
        descends = header.sortIndicatorOrder() == Qt.SortOrder.DescendingOrder
        descends = not descends if section == header.sortIndicatorSection() else section in (PARAMETERS, SIZE)
        header.setSortIndicator(
            section, Qt.SortOrder.DescendingOrder if descends and section >= 0 else Qt.SortOrder.AscendingOrder
        )

    def current_row(self) -> Row | None:
        return self.model.row_at(self.view.currentIndex())

    def selected_rows(self) -> list[Row]:
        return [found for index in self.view.selectionModel().selectedRows() if (found := self.model.row_at(index))]

    def selected_row(self) -> Row | None:
        """The selected row; of several, the one with the cursor."""
        return next(iter(self._selection()), None)

    def selected_keys(self) -> list[str]:
        return [found.key for found in self.selected_rows()]

    def copy_keys(self) -> None:
        if keys := self.selected_keys():
            QGuiApplication.clipboard().setText("\n".join(keys))

    def _is_editable(self, found: Row | None) -> bool:
        document = self._document
        return bool(
            found and document.file.edits_keys and is_a_key(found) and not document.edits.is_left_out(found.path)
        )

    def can_rename(self) -> bool:
        return self._is_editable(self.current_row())

    def can_leave_out(self) -> bool:
        found = self.current_row()
        return bool(found and self._document.file.edits_keys and is_a_key(found))

    def can_restore(self) -> bool:
        found, edits = self.current_row(), self._document.edits
        return bool(found and (found.path in edits.current or edits.has_edits_below(found.path)))

    def start_renaming(self) -> None:
        if not (found := self.current_row()):
            return
        edits, index = self._document.edits, self.view.currentIndex().siblingAtColumn(NAME)
        self.view.scrollTo(index)
        NameBox(self.view, self.view.visualRect(index), edits.label_of(found), functools.partial(edits.rename, found))

    def leave_out(self) -> None:
        self._document.edits.leave_out(filter(self._is_editable, self.selected_rows()))

    def restore(self) -> None:
        self._document.edits.restore(self.selected_rows())

    @functools.cached_property
    def edits_line(self) -> EditsLine:
        """Made with the first edit, so that it does not delay the tree."""
        line = EditsLine(self._document.edits, self._actions)
        self._column.insertWidget(self._column.indexOf(self.view) + 1, line)
        return line

    def _on_edited(self) -> None:
        if self._document.edits.current:
            self.edits_line.refresh()
        self.view.viewport().update()

    def show_plan(self, file_map: Mapping[str, str] | None) -> None:
        """Puts each row's planned device in place of its saved one, or with None, puts that back."""
        if file_map != (self.model.planned.file_map if self.model.planned else None):
            self.model.set_plan(None if file_map is None else PlannedDevices(file_map))
            self._fit_columns()
            self.view.viewport().update()

    def focus_filter(self) -> None:
        self.filter.setFocus()
        self.filter.selectAll()

    def expand_all(self) -> None:
        self._ask_for_view(_wanting(self._selection()), expand=True)

    def collapse_all(self) -> None:
        self.view.collapseAll()
        self._expanded.clear()

    def _fit_columns(self) -> None:
        file = self._document.file
        self._columns.choose(file.summary, file.named_devices, has_plan=self.model.planned is not None)
        self._columns.fit(self.width())

    def _on_reloaded(self) -> None:
        """Empties the tree at once, since its ids are the old file's, and asks for the same paths."""
        self._awaited = self._selection()
        self._expanded = {address for address in self._expanded if isinstance(address, tuple)}
        self.model.empty()
        self.row_selected.emit(None)
        self._fit_columns()
        self.refresh()

    def _selection(self) -> list[Row]:
        """The rows to select in the next view, the current one first."""
        current = self.current_row()
        return self._awaited or sorted(self.selected_rows(), key=lambda found: found != current)

    def reveal(self, keys: tuple[str, ...]) -> None:
        """Shows and selects the rows that have these dotted names."""
        self._go_to(_Wanted(keys=keys), keys[0] if keys else "")

    def select_path(self, path: RowPath, key: str = "") -> None:
        """Shows and selects one row, or with an empty path none. `key` is its dotted name, if that is known."""
        self._go_to(_Wanted(paths=(path,)), key)

    def _go_to(self, wanted: _Wanted, key: str) -> None:
        """A row that is too far down a long list to page to is found by filtering for its `key`."""

        def ask(text: str, if_hidden: Callable[[], None] | None = None) -> None:
            self.filter.setText(text)
            self._typing.stop()
            self._ask_for_view(wanted, if_hidden=if_hidden)

        ask("", (lambda: ask(key)) if key else None)

    def refresh(self) -> None:
        """Shows the tree again, in the order and with the filter that are now set."""
        self._ask_for_view(_wanting(self._selection()))

    def _ask_for_view(self, wanted: _Wanted, expand: bool = False, if_hidden: Callable[[], None] | None = None) -> None:
        header = self.view.header()
        section, descending = header.sortIndicatorSection(), header.sortIndicatorOrder() == Qt.SortOrder.DescendingOrder
        order = Order(self.filter.text().strip(), list(COLUMNS.values())[section] if section >= 0 else "", descending)
        request = requests.ShowTree(
            self._document.file.handle,
            order,
            expanded=tuple(address for address in self._expanded if isinstance(address, int)),
            expanded_paths=tuple(address for address in self._expanded if isinstance(address, tuple)),
            reveal=wanted.keys,
            selected_paths=wanted.paths,
            rows=None if expand or order.filter else 0,
        )

        def show(view: View) -> None:
            listed = {found.id for page in view.pages for found in page.rows}
            if if_hidden and view.selected and listed.isdisjoint(view.selected):
                if_hidden()
            else:
                self._show(order, view)

        self._document.ask("tree", request, show)

    def _show(self, order: Order, view: View) -> None:
        self._order, kept = order, set(self._expanded)
        self._awaited = []
        self.model.total_bytes = view.nbytes
        self.model.empty()
        for page in view.pages:
            self.model.add_page(page)
        for page in view.pages[1:]:
            self.view.expand(self.model.index_of(page.parent))
        if order.filter:
            self._expanded = kept
        self.matches.setText(f"{view.matches:,} found" if view.matches else "Nothing matches")
        self.matches.setVisible(bool(order.filter))
        flags = QItemSelectionModel.SelectionFlag
        shown = [index for index in map(self.model.index_of, view.selected) if index.isValid()]
        for index in shown:
            self.view.selectionModel().select(index, flags.Select | flags.Rows)
        if shown:
            self.view.selectionModel().setCurrentIndex(shown[0], flags.NoUpdate)
            self.view.scrollTo(shown[0])
        else:
            self.row_selected.emit(None)
        self._settling.start()

    def _on_expanded(self, index: QModelIndex) -> None:
        if found := self.model.row_at(index):
            self._expanded.add(_address(found))
            if self.model.unfinished.get(found.id) == 0:
                self._fetch(found.id)

    def _on_collapsed(self, index: QModelIndex) -> None:
        if found := self.model.row_at(index):
            self._expanded.discard(_address(found))

    def _fetch_what_shows(self) -> None:
        for parent in [parent for parent, have in self.model.unfinished.items() if have]:
            if self.view.visualRect(self.model.placeholder_of(parent)).intersects(self.view.viewport().rect()):
                self._fetch(parent)

    def _fetch(self, parent: int) -> None:
        order, slot = self._order, f"rows {parent}"

        def add(page: Page) -> None:
            if order != self._order:
                return
            self.model.add_page(page)
            for found in page.rows:
                if found.children and _address(found) in self._expanded:
                    self.view.expand(self.model.index_of(found.id))

        document = self._document
        if not document.jobs.is_running(slot):
            document.ask(
                slot, requests.ListRows(document.file.handle, order, parent, self.model.unfinished[parent]), add
            )
