"""Every action, and its place in the menus."""

from __future__ import annotations

from PySide6.QtCore import Qt
from PySide6.QtGui import QAction, QActionGroup, QKeySequence
from PySide6.QtWidgets import QMainWindow, QMenu

from ckptscope_gui.theme import MODES, Theme


class Actions:
    def __init__(self, window: QMainWindow, theme: Theme) -> None:
        self._theme = theme
        self.every: list[QAction] = []
        self._icons: dict[QAction, str] = {}
        bar = window.menuBar()
        file, edit, view, load, check, help_menu = map(
            bar.addMenu, ("&File", "&Edit", "&View", "&Load", "&Check", "&Help")
        )
        add = self._add

        self.open = add(file, "&Open…", "Ctrl+O", "open")
        self.open_folder = add(file, "Open &Folder…", "Ctrl+Shift+O")
        self.open_url = add(file, "Open &URL…", "Ctrl+U")
        self.recent = file.addMenu("Open &Recent")
        self.sample = add(file, "&Try a Sample")
        self.reload = add(file, "Re&load", "F5")
        file.addSeparator()
        self.connect_host = add(file, "Connect to &Host…", "Ctrl+K", "server")
        self.disconnect_host = add(file, "&Disconnect")
        file.addSeparator()
        self.remap = add(file, "Remap to CPU and &Save…", "Ctrl+S", "save")
        self.export = add(file, "Repair and &Export…", "Ctrl+E")
        file.addSeparator()
        self.close = add(file, "&Close", "Ctrl+W")
        self.quit = add(file, "&Quit", "Ctrl+Q")

        self.copy_key = add(edit, "Copy &Key", "Ctrl+C")
        # Only in the tree, so that Ctrl+C elsewhere copies what is selected there.
        self.copy_key.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)
        self.copy_code = add(edit, "Copy &Code", "Ctrl+Shift+C", "copy")
        self.filter = add(edit, "&Filter", "Ctrl+F")
        self.cancel = add(edit, "Cancel the &Job", "Esc")
        edit.addSeparator()
        self.settings = add(edit, "&Settings…", "Ctrl+,")

        self.tabs = [
            add(view, f"&{name}", f"Ctrl+{at}") for at, name in enumerate(("Memory", "Tensor", "Findings", "Diff"), 1)
        ]
        view.addSeparator()
        self.expand = add(view, "&Expand the Tree", "Ctrl+]")
        self.collapse = add(view, "&Collapse the Tree", "Ctrl+[")
        self.sort = view.addMenu("&Sort By")
        view.addSeparator()
        themes, group = view.addMenu("T&heme"), QActionGroup(window)
        self.themes = {mode: group.addAction(add(themes, f"&{mode.title()}")) for mode in MODES}
        for mode, action in self.themes.items():
            action.setCheckable(True)
            action.setChecked(mode == theme.mode)

        self.load = add(load, "&Load", "Ctrl+L", "load")
        self.compare = add(load, "&Compare", "Ctrl+Shift+L", "compare")
        self.predict = add(load, "&Predict: Will It Fit?", "Ctrl+P")
        self.choose_target = add(load, "Choose the &Target", "Ctrl+T")
        self.use_as_weights = add(load, "Use the Selected Row as the &Weights")
        self.load_options = add(load, "&Options…", "Ctrl+Shift+,", "options")
        load.addSeparator()
        self.open_comparison = add(load, "Open a Saved Co&mparison…")
        self.export_comparison = add(load, "&Save as JSON, CSV or PNG…", "Ctrl+Shift+S")

        self.fix = add(check, "&Fix and Save…", "Ctrl+R")
        self.verify = add(check, "&Verify the Data")
        self.choose_model = add(check, "Check Against My &Model…", "Ctrl+M")
        self.against = add(check, "Check Keys Against a &File…")
        self.cpu_only = add(check, "Assume a &CPU-Only Machine")
        self.cpu_only.setCheckable(True)
        check.addSeparator()
        self.diff = add(check, "Compare &With…", "Ctrl+D")

        self.about = add(help_menu, "&About ckptscope")
        self.needing_a_file = [
            *self.tabs,
            self.sort.menuAction(),
            self.reload,
            self.remap,
            self.export,
            self.filter,
            self.expand,
            self.collapse,
            self.load,
            self.compare,
            self.predict,
            self.choose_target,
            self.load_options,
            self.verify,
            self.choose_model,
            self.against,
            self.diff,
        ]
        theme.changed.connect(self._paint_icons)

    def _add(self, menu: QMenu, text: str, shortcut: str = "", icon: str = "") -> QAction:
        action = menu.addAction(text)
        self.every.append(action)
        action.setShortcut(QKeySequence(shortcut))
        action.setIconVisibleInMenu(False)
        if icon:
            self._icons[action] = icon
        return action

    def _paint_icons(self) -> None:
        for action, name in self._icons.items():
            action.setIcon(self._theme.icon(name))
