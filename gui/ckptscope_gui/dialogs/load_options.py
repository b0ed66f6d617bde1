"""The model, the weights, and how runs are made."""

from __future__ import annotations

from dataclasses import replace

from PySide6.QtWidgets import QCheckBox, QComboBox, QLineEdit, QSpinBox, QWidget

from ckptscope.base.text import parse_size
from ckptscope.loading.results import LoadOptions
from ckptscope.loading.steps import MAP_STYLES
from ckptscope.model.model_spec import AUTO, is_auto, parse_spec
from ckptscope_gui.dialogs.base import FormDialog, confirm
from ckptscope_gui.dialogs.files import choose_existing
from ckptscope_gui.document import Document
from ckptscope_gui.widgets import button, row

_TRUST = (
    "A checkpoint can run any code on the machine when it is loaded with weights_only=False, and so can "
    "a config.json that names code of its own. "
    "Trust this one only if you know who made it."
)
_AS_SAVED = "as saved"


class DtypeBox(QComboBox):
    """The dtype that a load casts the weights to."""

    def __init__(self, dtype: str | None) -> None:
        super().__init__()
        self.addItems([_AS_SAVED, "float32", "bfloat16", "float16"])
        self.setCurrentText(dtype or _AS_SAVED)

    def chosen(self) -> str | None:
        return None if self.currentText() == _AS_SAVED else self.currentText()


class ModelDialog(FormDialog):
    def __init__(self, parent: QWidget, document: Document, title: str = "Check Against My Model") -> None:
        super().__init__(parent, title, width=640)
        self._document, file, options = document, document.file, document.options
        self.model = QLineEdit(options.model or "", placeholderText="net.py:Net(3) or package.module:build")
        self.model.setAccessibleName("Model")
        hint = "Your class or function, which is imported and called in a worker."
        self.use_config = button("Use config.json", lambda: self.model.setText(AUTO))
        if file.described_model:
            hint = f"Your class or function; or {AUTO}, for the {file.described_model} of config.json."
        self.add("Model", row(self.model, self.use_config, button("Browse…", self._browse)), hint)
        self.use_config.setVisible(bool(file.described_model))
        self.weights = QComboBox(editable=True)
        self.weights.addItems(["", *file.parts])
        self._found = file.weights
        self.weights.setCurrentText(self._found if options.select is None else options.select)
        self.add("Weights", self.weights, "The key that holds the weights. Empty means the whole file.")
        # These choices, and above all trust, are about one file.
        document.reloaded.connect(self.reject)
        document.closed.connect(self.reject)
        document.went_behind.connect(self.reject)

    def _browse(self) -> None:
        def chosen(path: str) -> None:
            self.model.setText(f"{path}:")
            self.model.setFocus()

        connection, folder = self._document.connection, self._document.file.folder
        choose_existing(self, connection, "Choose the Model's File", folder, chosen, "Python (*.py)")

    def choices(self) -> LoadOptions:
        select = self.weights.currentText().strip()
        return replace(
            self._document.options,
            model=self.model.text().strip() or None,
            select=None if select == self._found else select,
        )

    def commit(self) -> None:
        if (spec := self.model.text().strip()) and not is_auto(spec) and not self._document.connection.host:
            parse_spec(spec)
        self._document.set_options(self.choices())


class LoadOptionsDialog(ModelDialog):
    def __init__(self, parent: QWidget, document: Document) -> None:
        super().__init__(parent, document, "Load Options")
        options = document.options
        self.map_location, self.cache = QComboBox(), QComboBox()
        self.map_location.addItems(MAP_STYLES)
        self.map_location.setCurrentText(options.map_location)
        self.cache.addItems(["Warm: the file is already in memory", "Cold: evict this file before each run"])
        self.cache.setCurrentIndex(1 if options.cold else 0)
        self.repeat = QSpinBox(minimum=1, maximum=50, value=options.repeat)
        size = "" if options.gpu_memory is None else f"{options.gpu_memory / (1 << 30):g} GiB"
        self.gpu_memory = QLineEdit(size, placeholderText="For predictions, such as 24 GiB")
        self.trust = QCheckBox("Trust this file: import its classes and run its code")
        self.trust.setChecked(options.trust)
        self.trust.clicked.connect(self._confirm_trust)
        self.dtype = DtypeBox(options.dtype)
        self.add("Cast to", self.dtype)
        self.add("map_location as", self.map_location)
        self.add("Page cache", self.cache)
        self.add("Repeats", self.repeat)
        self.add("GPU size", self.gpu_memory)
        self.add("", self.trust)

    def _confirm_trust(self) -> None:
        self.trust.setChecked(
            self.trust.isChecked() and confirm(self, "Run the File's Code?", _TRUST, "Trust This File")
        )

    def choices(self) -> LoadOptions:
        return replace(
            super().choices(),
            dtype=self.dtype.chosen(),
            map_location=self.map_location.currentText(),
            cold=self.cache.currentIndex() == 1,
            repeat=self.repeat.value(),
            gpu_memory=parse_size(self.gpu_memory.text()) if self.gpu_memory.text().strip() else None,
            trust=self.trust.isChecked(),
        )
