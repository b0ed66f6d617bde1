"""The page for one document: its verdict, the tree and the pages beside it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QWidget

from ckptscope.loading.results import Comparison
from ckptscope_gui.actions import Actions
from ckptscope_gui.change_watch import ChangeBanner
from ckptscope_gui.controls import Controls
from ckptscope_gui.document import Document
from ckptscope_gui.habits import PageName
from ckptscope_gui.pages import PAGES, Pages
from ckptscope_gui.tensor.badges import badge_tree
from ckptscope_gui.tensor.picking import Picking
from ckptscope_gui.tensor.scanner import Scanner
from ckptscope_gui.theme import Theme
from ckptscope_gui.tree.pane import TreePane
from ckptscope_gui.tree_splitter import TreeSplitter
from ckptscope_gui.verdict import VerdictBanner
from ckptscope_gui.widgets import column

if TYPE_CHECKING:
    from ckptscope_gui.diff.tab import DiffTab
    from ckptscope_gui.findings_tab import FindingsTab
    from ckptscope_gui.memory.tab import MemoryTab
    from ckptscope_gui.overview.page import OverviewPage
    from ckptscope_gui.tensor.tab import TensorTab

# The pages beside which the tree gives way.
_WIDE_PAGES = ("Memory", "Diff")


class Workspace(QWidget):
    """Lives as long as its document, and links the panes, which do not know of each other.

    A page is a property, which imports, builds and links it on first use.
    `changed` says that something which a command's condition may read has changed.
    """

    changed = Signal()

    def __init__(self, document: Document, actions: Actions, theme: Theme, parent: QWidget, top_row: QWidget) -> None:
        super().__init__(parent)
        self.document, self._actions, self._theme = document, actions, theme
        self.controls = Controls(document, actions, top_row)
        self.verdict = VerdictBanner(document, actions, theme)
        self.change_banner = ChangeBanner(document, theme)
        self.tree = TreePane(document, actions, theme)
        self.scanner = Scanner(document, self)
        self.scan_line = badge_tree(self.tree, self.scanner, actions, theme)
        self.tabs = Pages(
            {
                "Overview": lambda: self.overview,
                "Memory": lambda: self.memory,
                "Tensor": lambda: self.tensor,
                "Findings": lambda: self.findings,
                "Diff": lambda: self.diff,
            },
            first="Overview",
        )
        self.tree_button = actions.tool_button("toggle_tree", "Show the tree")
        self.tabs.setCornerWidget(self.tree_button, Qt.Corner.TopLeftCorner)
        # From the outside in, since a widget is styled again whenever one above it gets a new parent.
        self.splitter = TreeSplitter(document.connection.settings)
        self._column = column(self.change_banner, self.verdict, self.splitter, grow=self.splitter)
        self._column.setSpacing(4)
        self.setLayout(self._column)
        self.splitter.hold(self.tree, self.tabs)
        self.splitter.give_way(self.tabs.current in _WIDE_PAGES)
        self._link_panes()
        self._count_findings()

    def _link_panes(self) -> None:
        self.tabs.turned.connect(self._on_page_turned)
        self.tree.view.activated.connect(self._show_values)
        Picking(self.tree.view).picked.connect(self._on_row_picked)
        self.document.report_changed.connect(self._count_findings)
        for signal in (
            self.document.report_changed,
            self.document.edits.changed,
            self.tree.row_selected,
            self.scanner.changed,
            self.controls.target.currentTextChanged,
            self.splitter.changed,
            self.tabs.built,
        ):
            signal.connect(self.changed)

    @functools.cached_property
    def overview(self) -> OverviewPage:
        from ckptscope_gui.overview.page import OverviewPage

        page = self.tabs.place("Overview", OverviewPage(self.document, self._actions, self._theme))
        self.tree.selection_settled.connect(page.follow)
        page.row_chosen.connect(self.tree.select_path)
        page.tensor_activated.connect(lambda: self.show_page("Tensor"))
        page.finding_chosen.connect(self._show_finding)
        page.follow(self.tree.selected_row())
        page.changed.connect(self.changed)
        return page

    @functools.cached_property
    def memory(self) -> MemoryTab:
        from ckptscope_gui.memory.tab import MemoryTab

        page = self.tabs.place("Memory", MemoryTab(self.document, self._actions, self._theme))
        page.changed.connect(self.changed)
        page.changed.connect(self._colour_by_plan)
        return page

    def _colour_by_plan(self) -> None:
        plan = self.memory.plan
        self.tree.show_plan(plan.file_map if plan else None)

    @functools.cached_property
    def tensor(self) -> TensorTab:
        from ckptscope_gui.tensor.tab import TensorTab

        page = TensorTab(self.document, self._actions, self._theme)
        page.select(self.tree.current_row())
        page.measured.connect(self.scanner.catch_up)
        page.changed.connect(self.changed)
        self.tree.row_selected.connect(page.select)
        return self.tabs.place("Tensor", page)

    @functools.cached_property
    def findings(self) -> FindingsTab:
        from ckptscope_gui.findings_tab import FindingsTab

        page = self.tabs.place("Findings", FindingsTab(self.document, self._actions, self._theme))
        page.keys_chosen.connect(self.tree.reveal)
        page.changed.connect(self.changed)
        return page

    @functools.cached_property
    def diff(self) -> DiffTab:
        from ckptscope_gui.diff.tab import DiffTab

        page = self.tabs.place("Diff", DiffTab(self.document, self._actions, self._theme))
        page.keys_chosen.connect(self.tree.reveal)
        page.changed.connect(self.changed)
        return page

    def show_page(self, name: PageName) -> None:
        self.tabs.turn_to(name)

    def put_on_top(self, line: QWidget) -> None:
        self._column.insertWidget(0, line)

    def show_tensor(self, key: str) -> None:
        self.show_page("Tensor")
        self.tree.reveal((key,))

    def show_diff(self, other: str, key: str = "") -> None:
        """Diffs against the checkpoint at `other`, and goes to `key` there."""
        self.show_page("Diff")
        self.diff.compare_with(other, key=key)

    def focus_filter(self) -> None:
        self.splitter.show_tree()
        self.tree.focus_filter()

    def rename_key(self) -> None:
        self.splitter.show_tree()
        self.tree.start_renaming()

    def show_comparison(self, comparison: Comparison) -> None:
        """Brings a comparison forward, in place of any load that is running."""
        self.document.jobs.abandon("load")
        self.memory.show_result(comparison)
        self.show_page("Memory")

    def _on_row_picked(self) -> None:
        """A load that is being watched stays in front; Enter or a double click still shows the values."""
        if not (self.tabs.current == "Memory" and self.document.jobs.is_running("load")):
            self._show_values()

    def _show_values(self) -> None:
        if (row := self.tree.current_row()) and row.is_tensor:
            self.show_page("Tensor")

    def _show_finding(self, position: int) -> None:
        self.show_page("Findings")
        self.findings.show_finding(position)

    def _count_findings(self) -> None:
        report = self.document.report
        count = len(report.findings) if report else 0
        self.tabs.setTabText(PAGES.index("Findings"), f"Findings ({count})" if count else "Findings")

    def remember_layout(self) -> None:
        """Stores the widths, for the next workspace and the next run."""
        self.splitter.remember()
        self.tree.remember_columns()

    def _on_page_turned(self) -> None:
        self.splitter.give_way(self.tabs.current in _WIDE_PAGES)
