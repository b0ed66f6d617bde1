"""What the dialogs share: a form with OK and Cancel, a place for an error, and a yes-or-no question."""

from __future__ import annotations

import itertools

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QFormLayout, QLayout, QMessageBox, QWidget

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.text import printable
from ckptscope_gui.widgets import STRETCH, OneLine, Text, button, column, row


class FormDialog(QDialog):
    """Subclasses fill `form`, and may override `commit`, whose error keeps the dialog open."""

    def __init__(self, parent: QWidget, title: str, accept: str = "OK", width: int = 560) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.form, self.problem = QFormLayout(), Text(error=True)
        self.form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        self.accept_button = button(accept, self._try_to_accept, primary=True)
        self.accept_button.setDefault(True)
        self.buttons = row(STRETCH, button("Cancel", self.reject), self.accept_button)
        self.body = column(self.form, self.problem, self.buttons)
        self.body.setContentsMargins(16, 16, 16, 12)
        self.body.setSpacing(10)
        self.setLayout(self.body)
        self.setMinimumWidth(width)
        self.problem.hide()

    def add(self, label: str, field: QWidget | QLayout, hint: str = "") -> None:
        if isinstance(field, QWidget) and label:
            field.setAccessibleName(label)
        if hint:
            field = column(field, OneLine(hint, muted=True))
            field.setSpacing(2)
        self.form.addRow(label, field)

    def open(self) -> None:
        """Tab follows the layout from top to bottom, whatever the order in which the widgets were made."""
        self.body.activate()
        stops = [
            w for w in self.findChildren(QWidget) if w.parent() is self and w.focusPolicy() & Qt.FocusPolicy.TabFocus
        ]
        stops.sort(key=lambda widget: (widget.geometry().center().y() // 16, widget.x()))
        for first, second in itertools.pairwise(stops):
            QWidget.setTabOrder(first, second)
        (self.focusWidget() or stops[0]).setFocus()
        super().open()

    def complain(self, error: CkptscopeError | None) -> None:
        self.problem.setText(str(error or ""))
        self.problem.setVisible(error is not None)

    def commit(self) -> None:
        """Called when the user accepts."""

    def _try_to_accept(self) -> None:
        try:
            self.commit()
        except CkptscopeError as error:
            self.complain(error)
        else:
            self.accept()


def confirm(parent: QWidget | None, title: str, question: str, yes: str) -> bool:
    box = QMessageBox(QMessageBox.Icon.Warning, title, printable(question), QMessageBox.StandardButton.Cancel, parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    agree = box.addButton(yes, QMessageBox.ButtonRole.DestructiveRole)
    box.setDefaultButton(QMessageBox.StandardButton.Cancel)
    box.exec()
    box.deleteLater()
    return box.clickedButton() is agree
