"""A user's model, named as `file.py:Name` or `package.module:Name`, with optional literal arguments.

`auto` names the model that the config.json beside a checkpoint describes.
"""

from __future__ import annotations

import ast
import os
import re
from typing import TYPE_CHECKING, NamedTuple

from ckptscope.base.errors import CkptscopeError, UsageError
from ckptscope.model.pretrained import Pretrained, read_pretrained

if TYPE_CHECKING:
    from ckptscope.model.checkpoint import Checkpoint

AUTO = "auto"
_SPEC = re.compile(r"(.+?\.py|[\w.]+):([^\W\d][\w.]*)\s*(\(.*\))?", re.DOTALL)


class ModelSpec(NamedTuple):
    """`file` is empty for an installed module. `call` is the expression that builds the model.

    A `pretrained` model has a `call` only once a worker has found its class. That call reads the variable `folder`.
    """

    module: str
    file: str
    folder: str
    name: str
    call: str
    pretrained: Pretrained | None = None

    def import_lines(self) -> list[str]:
        """The lines that bring `name` into a script, after `import sys`."""
        lines = [f"sys.path.insert(0, {self.folder!r})"]
        if all(part.isidentifier() for part in self.module.split(".")):
            return [*lines, f"from {self.module} import {self.name}"]
        return [*lines, f"{self.name} = __import__('runpy').run_path({self.file!r})[{self.name!r}]"]


def is_auto(text: str | None) -> bool:
    return (text or "").strip().lower() == AUTO


def pretrained_spec(pretrained: Pretrained) -> ModelSpec:
    return ModelSpec("transformers", "", pretrained.folder, "transformers", "", pretrained)


def spec_for(text: str, checkpoint: Checkpoint, *, trust: bool, dtype: str = "") -> ModelSpec:
    """The model that a user named for this checkpoint. `trust` and `dtype` matter only to `auto`."""
    if is_auto(text):
        return pretrained_spec(read_pretrained(checkpoint, trust=trust, dtype=dtype))
    return parse_spec(text)


def parse_spec(text: str) -> ModelSpec:
    """Finds the model that a user typed, without importing anything."""
    match = _SPEC.fullmatch(text.strip())
    try:
        call = ast.parse(match[2] + (match[3] or "()"), mode="eval").body if match else None
        if not match or not isinstance(call, ast.Call) or ast.unparse(call.func) != match[2]:
            raise ValueError
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            ast.literal_eval(argument)
    except (ValueError, SyntaxError, TypeError):
        raise UsageError(
            f"{text!r} names no model; write file.py:Name or package.module:Name, with literal arguments "
            "if any, as in net.py:Net(3); or auto, for a folder with a config.json."
        ) from None
    where, name = match[1], match[2].partition(".")[0]
    if not where.endswith(".py"):
        local = os.path.abspath(f"{where}.py")
        return ModelSpec(where, local if os.path.isfile(local) else "", os.getcwd(), name, ast.unparse(call))
    file = os.path.abspath(os.path.expanduser(where))
    if not os.path.isfile(file):
        raise CkptscopeError(f"There is no file at {file}; check the model's path.")
    folder, parts = os.path.dirname(file), [os.path.basename(file).removesuffix(".py")]
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder).isidentifier():
        folder, package = os.path.split(folder)
        parts.insert(0, package)
    return ModelSpec(".".join(parts), file, folder, name, ast.unparse(call))
