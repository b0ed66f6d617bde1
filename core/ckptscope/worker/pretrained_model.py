"""Finds the class that a config names in the worker's transformers, with no network and no untrusted code."""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from ckptscope.base.errors import CkptscopeError, raise_if_exhausted
from ckptscope.model.pretrained import CONFIG, OFFLINE, Pretrained, untrusted_code

_ANOTHER = "or choose another interpreter (--python, or Edit > Settings)"
# The release in which `torch_dtype` became `dtype`.
_DTYPE_RENAMED = (4, 56)


class Found(NamedTuple):
    """A folder's model as this transformers has it. `call` builds it with no weights. The classes have no types."""

    pretrained: Pretrained
    call: str
    model_class: Any
    config: Any


def _bar_own_code(folder: str) -> None:
    """All such code is imported through one function, whichever part of a config asked for it."""

    def refuse(*_args: object, **_options: object) -> NoReturn:
        raise untrusted_code(folder)

    modules = vars(importlib.import_module("transformers.dynamic_module_utils"))
    # With no time to answer in, transformers refuses rather than asks.
    modules.update(get_class_in_module=refuse, get_cached_module_file=refuse, TIME_OUT_REMOTE_CODE=0)


def import_transformers(pretrained: Pretrained) -> ModuleType:
    """Keeps it offline, and from the folder's code unless that is trusted, for the rest of the process."""
    os.environ.update(OFFLINE)
    try:
        transformers = importlib.import_module("transformers")
        importlib.import_module("transformers.modeling_utils")
    except Exception as error:
        raise_if_exhausted(error)
        raise CkptscopeError(
            f"{sys.executable} cannot import transformers ({error}), which builds a model from its {CONFIG}; "
            f"install it there (pip install transformers accelerate), {_ANOTHER}.",
            "no-transformers",
        ) from None
    if not pretrained.trusted:
        _bar_own_code(pretrained.folder)
    # It replaces itself in `sys.modules` as it is imported.
    return sys.modules[transformers.__name__]


def _unknown(pretrained: Pretrained, transformers: ModuleType, what: str) -> CkptscopeError:
    if pretrained.has_own_code and not pretrained.trusted:
        return untrusted_code(pretrained.folder)
    return CkptscopeError(
        f"transformers {transformers.__version__} has no {what}, which {CONFIG} names; upgrade it in "
        f"{sys.executable}, {_ANOTHER}, or name your model as file.py:Name.",
        "unknown-model",
    )


def _config(pretrained: Pretrained, transformers: ModuleType) -> Any:
    if pretrained.model_type not in transformers.CONFIG_MAPPING and not pretrained.runs_own_code:
        raise _unknown(pretrained, transformers, f"model_type {pretrained.model_type!r}")
    return transformers.AutoConfig.from_pretrained(pretrained.folder, trust_remote_code=pretrained.runs_own_code)


def _auto_classes(model_type: str) -> dict[str, str]:
    """The name of the class that each Auto class gives this type of model."""
    found = {}
    for name, auto in vars(importlib.import_module("transformers.models.auto.modeling_auto")).items():
        names = getattr(getattr(auto, "_model_mapping", None), "_model_mapping", {})
        if name.startswith("AutoModel") and isinstance(names.get(model_type), str):
            found[name] = names[model_type]
    return found


def _library_class(pretrained: Pretrained, transformers: ModuleType) -> tuple[str, Any]:
    """The model's class, after the Auto class that leads to it, or its own name if none does."""
    autos, name = _auto_classes(pretrained.model_type), pretrained.architecture
    # Classes have been respelled, as LLaMAForCausalLM was.
    name = next((known for known in autos.values() if known.lower() == name.lower()), name)
    name = name or autos.get("AutoModel", "")
    model_class = getattr(transformers, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        raise _unknown(pretrained, transformers, f"model class {name or pretrained.model_type!r}")
    leading = sorted((auto for auto in autos if autos[auto] == name), key=lambda a: (a != "AutoModelForCausalLM", a))
    return next((auto for auto in leading if hasattr(transformers, auto)), name), model_class


def _own_class(pretrained: Pretrained, transformers: ModuleType, config: Any) -> tuple[str, Any] | None:
    """The same for the folder's own code, if that has a model."""
    references = getattr(config, "auto_map", None) or {}
    autos = [name for name in references if name.startswith("AutoModel") and hasattr(transformers, name)]
    named = [name for name in autos if str(references[name]).endswith(f".{pretrained.architecture}")]
    if not autos:
        return None
    auto = (named or autos)[0]
    modules = importlib.import_module("transformers.dynamic_module_utils")
    return auto, modules.get_class_from_dynamic_module(references[auto], pretrained.folder)


def _constructor(pretrained: Pretrained) -> str:
    trust = ", trust_remote_code=True" if pretrained.runs_own_code else ""
    config = f"transformers.AutoConfig.from_pretrained(folder{trust})"
    dtype = f"{pretrained.dtype_keyword}=torch.{pretrained.dtype}"
    if pretrained.loader.startswith("AutoModel"):
        return f"transformers.{pretrained.loader}.from_config({config}, {dtype}{trust})"
    return f"transformers.{pretrained.loader}._from_config({config}, {dtype})"


def find_model(pretrained: Pretrained) -> Found:
    """Reads the config with transformers, and imports the model's class."""
    transformers = import_transformers(pretrained)
    try:
        config = _config(pretrained, transformers)
        own = _own_class(pretrained, transformers, config) if pretrained.runs_own_code else None
        loader, model_class = own or _library_class(pretrained, transformers)
    except CkptscopeError:
        raise
    except Exception as error:
        raise unbuildable(pretrained, error) from error
    release = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    keyword = "dtype" if release >= _DTYPE_RENAMED else "torch_dtype"
    has_accelerate = transformers.utils.is_accelerate_available()
    pretrained = replace(pretrained, loader=loader, dtype_keyword=keyword, has_accelerate=has_accelerate)
    return Found(pretrained, _constructor(pretrained), model_class, config)


def unbuildable(pretrained: Pretrained, error: Exception) -> CkptscopeError:
    raise_if_exhausted(error)
    if isinstance(error, CkptscopeError):
        return error
    said = " ".join(str(error).split())[:300]
    step = f"install what it needs, {_ANOTHER}" if isinstance(error, ImportError) else "mend it or download it again"
    return CkptscopeError(
        f"transformers cannot build a model from {os.path.join(pretrained.folder, CONFIG)} "
        f"({type(error).__name__}: {said}); {step}.",
        "bad-config",
    )
