"""Typing or editing the user's own loading code."""

from __future__ import annotations

from dataclasses import replace

from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QCheckBox, QLineEdit, QWidget

from ckptscope.base.errors import UsageError
from ckptscope.base.shell import join_command, split_command
from ckptscope.loading.script import Script
from ckptscope_gui.code_editor import CodeEditor
from ckptscope_gui.dialogs.base import FormDialog, confirm
from ckptscope_gui.widgets import Text, button

_LINES = 15


class ScriptDialog(FormDialog):
    """Once accepted, `script` is what was typed, and `wants_run` says whether Run was the button."""

    def __init__(self, parent: QWidget, title: str, script: Script, lead: str) -> None:
        super().__init__(parent, title, "Run", 760)
        self.script, self.wants_run = script, True
        self.editor = CodeEditor("Your code")
        self.editor.setPlainText(script.source)
        self._untouched = self.editor.source()
        lines = min(_LINES, self.screen().availableGeometry().height() // (3 * self.fontMetrics().height()))
        self.editor.setMinimumHeight(lines * self.editor.fontMetrics().height())
        self.name = QLineEdit(script.name)
        self.arguments = QLineEdit(join_command(script.arguments), placeholderText="As after python script.py")
        self.to_the_end = QCheckBox("Run to the end, instead of stopping at the first forward pass")
        self.to_the_end.setChecked(script.to_the_end)
        self.body.insertWidget(0, Text(lead))
        self.body.insertWidget(1, self.editor, 1)
        self.add("Name", self.name)
        self.add("Arguments", self.arguments)
        self.add("", self.to_the_end)
        self.keep_button = button("Keep Without Running", self._keep)
        self.buttons.insertWidget(self.buttons.indexOf(self.accept_button), self.keep_button)
        # Enter in a field must not run code.
        self.accept_button.setDefault(False)
        self.accept_button.setToolTip("Ctrl+Enter")
        QShortcut(QKeySequence("Ctrl+Return"), self).activated.connect(self.accept_button.click)
        self.editor.setFocus()

    def _keep(self) -> None:
        self.wants_run = False
        self.accept_button.click()
        # Still open, if it was refused.
        self.wants_run = self.isVisible()

    def reject(self) -> None:
        is_typed_in = self.editor.source() != self._untouched
        if not is_typed_in or confirm(self, "Lose Your Code?", "Close, and lose what you typed?", "Close"):
            super().reject()

    def commit(self) -> None:
        source, before = self.editor.source(), self.script
        if not source.strip():
            raise UsageError("Type the lines that load your model.")
        try:
            arguments = tuple(split_command(self.arguments.text()))
        except ValueError as error:
            raise UsageError(f"The arguments cannot be split into words ({error}); check the quotes.") from None
        is_changed = source != self._untouched
        self.script = replace(
            before,
            name=self.name.text().strip() or before.name,
            source=source if is_changed else before.source,
            is_edited=bool(before.path) and (before.is_edited or is_changed),
            arguments=arguments,
            to_the_end=self.to_the_end.isChecked(),
        )
