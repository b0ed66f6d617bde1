"""Imports the user's model."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys

from ckptscope.base.errors import CkptscopeError
from ckptscope.model.model_spec import ModelSpec
from ckptscope.worker.pretrained_model import import_transformers


def search_also(*folders: str) -> None:
    """After the standard library, which a user's `random.py` must not shadow, and before installed packages."""
    installed = (at for at, entry in enumerate(sys.path) if entry.endswith(("site-packages", "dist-packages")))
    at = next(installed, len(sys.path))
    sys.path[at:at] = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    importlib.invalidate_caches()


def import_builder(spec: ModelSpec) -> object:
    """The class or function that `spec` names."""
    if spec.pretrained:
        # Nothing may be imported from the folder, or from beside the user, who may be in it.
        return import_transformers(spec.pretrained)
    search_also(spec.folder, *filter(None, [os.path.dirname(spec.file)]), os.getcwd())
    sys.argv[1:] = []
    try:
        if spec.file and "." not in spec.module:
            taken = spec.module in sys.modules or spec.module in sys.stdlib_module_names
            found = importlib.util.spec_from_file_location(f"user_{spec.module}" if taken else spec.module, spec.file)
            assert found and found.loader
            module = sys.modules[found.name] = importlib.util.module_from_spec(found)
            found.loader.exec_module(module)
        else:
            module = importlib.import_module(spec.module)
    except (Exception, SystemExit) as error:
        raise CkptscopeError(
            f"Importing {spec.module} failed ({type(error).__name__}: {error}); mend that, or choose the "
            "interpreter that has its packages (--python, or Edit > Settings)."
        ) from error
    if not hasattr(module, spec.name):
        raise CkptscopeError(f"{spec.module} has no {spec.name}; check the name after the colon.")
    # A model pickled by a script names its classes as `__main__`'s.
    for name, value in vars(module).items():
        if isinstance(value, type):
            vars(sys.modules["__main__"]).setdefault(name, value)
    return getattr(module, spec.name)
