"""Python code with line numbers, to read or to edit. Findings and failures name these lines."""

from __future__ import annotations

from collections.abc import Mapping

from PySide6.QtCore import QRect, Qt
from PySide6.QtGui import QColor, QKeyEvent, QPainter, QPaintEvent, QResizeEvent, QTextCursor, QTextFormat
from PySide6.QtWidgets import QPlainTextEdit, QTextEdit, QWidget

from ckptscope_gui.copying import code_font
from ckptscope_gui.theme import translucent

_INDENT = "    "
_MARGIN = 6


class _Gutter(QWidget):
    def __init__(self, editor: CodeEditor) -> None:
        super().__init__(editor)
        self._editor = editor

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            self._editor.paint_numbers(painter)


class CodeEditor(QPlainTextEdit):
    """Tab moves the focus, as everywhere else, so a new line takes its indent by itself."""

    def __init__(self, name: str, *, read_only: bool = False) -> None:
        super().__init__(readOnly=read_only, tabChangesFocus=True)
        self.setAccessibleName(name)
        self.setFont(code_font(self))
        self.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self.setTabStopDistance(self.fontMetrics().horizontalAdvance(_INDENT))
        self._gutter = _Gutter(self)
        self.blockCountChanged.connect(self._fit_gutter)
        self.updateRequest.connect(lambda: self._gutter.update())
        self._fit_gutter()

    def source(self) -> str:
        """The text as it stands. `toPlainText` would turn a no-break space in a string into a plain one."""
        return self.document().toRawText().replace("\u2029", "\n")

    def mark_lines(self, colors: Mapping[int, str]) -> None:
        """Tints these lines, which are numbered from 1."""
        marks = []
        for number, color in colors.items():
            if (block := self.document().findBlockByNumber(number - 1)).isValid():
                mark = QTextEdit.ExtraSelection()
                mark.cursor = QTextCursor(block)
                mark.format.setBackground(translucent(color, 50))
                mark.format.setProperty(QTextFormat.Property.FullWidthSelection, True)
                marks.append(mark)
        self.setExtraSelections(marks)

    def go_to_line(self, number: int) -> None:
        if (block := self.document().findBlockByNumber(number - 1)).isValid():
            self.setTextCursor(QTextCursor(block))
            self.centerCursor()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() not in (Qt.Key.Key_Return, Qt.Key.Key_Enter) or self.isReadOnly():
            super().keyPressEvent(event)
        elif event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            event.ignore()
        else:
            cursor = self.textCursor()
            before = cursor.block().text()[: cursor.positionInBlock()]
            indent = before[: len(before) - len(before.lstrip())]
            if before.rstrip().endswith(":"):
                indent += _INDENT
            self.insertPlainText(f"\n{indent}")
            self.ensureCursorVisible()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit_gutter()

    def _fit_gutter(self) -> None:
        width = self.fontMetrics().horizontalAdvance(str(max(self.blockCount(), 10))) + 2 * _MARGIN
        self.setViewportMargins(width, 0, 0, 0)
        inside = self.contentsRect()
        self._gutter.setGeometry(inside.left(), inside.top(), width, inside.height())

    def paint_numbers(self, painter: QPainter) -> None:
        painter.fillRect(self._gutter.rect(), self.palette().alternateBase())
        painter.setFont(self.font())
        painter.setPen(QColor(self.palette().placeholderText().color()))
        block = self.firstVisibleBlock()
        while block.isValid():
            box = self.blockBoundingGeometry(block).translated(self.contentOffset()).toRect()
            if box.top() > self.height():
                break
            area = QRect(0, box.top(), self._gutter.width() - _MARGIN, self.fontMetrics().height())
            painter.drawText(area, Qt.AlignmentFlag.AlignRight, str(block.blockNumber() + 1))
            block = block.next()
