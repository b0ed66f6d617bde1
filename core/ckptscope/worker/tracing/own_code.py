"""Tells the user's own files from libraries, and finds the statement that each of their lines belongs to."""

from __future__ import annotations

import ast
import linecache
import os
import sysconfig
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

import ckptscope

_INSTALLED = {"site-packages", "dist-packages"}
# These are libraries even in a checkout of their own. The last two hold code that came with a model.
_LIBRARIES = set(
    "torch torchvision safetensors transformers accelerate diffusers peft timm lightning lightning_fabric "
    "pytorch_lightning deepspeed transformers_modules diffusers_modules".split()
)
_LONGEST_CODE = 2000


class Source(NamedTuple):
    """A whole statement, or the heading of one that has a block."""

    line: int
    code: str
    is_import: bool


def _real(path: str) -> PurePath:
    return PurePath(os.path.realpath(path))


class OwnFiles:
    """The user's files are the script, and whatever it imports that is not installed."""

    def __init__(self, script: str) -> None:
        self._script = script
        self._folder = _real(script).parent
        self._ours = _real(ckptscope.__file__).parent
        self._standard = [_real(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")]

    def has(self, file: str, module: str) -> bool:
        if file == self._script:
            return True
        if not os.path.isfile(file):
            return False
        path = _real(file)
        if path.parent == self._folder:
            return True
        if _INSTALLED.intersection(path.parts) or module.partition(".")[0] in _LIBRARIES:
            return False
        return not any(path.is_relative_to(folder) for folder in (self._ours, *self._standard))


def _spans(tree: ast.AST) -> Iterator[tuple[ast.stmt, int]]:
    """Each statement with its last line, not counting its block. Outer ones come first."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.stmt):
            continue
        if isinstance(node, ast.Match):
            yield node, node.subject.end_lineno or node.lineno
        elif block := getattr(node, "body", None):
            yield node, max(node.lineno, block[0].lineno - 1)
        else:
            yield node, node.end_lineno or node.lineno


class Statements:
    """One file's statements, by line."""

    def __init__(self, file: str) -> None:
        self._lines = linecache.getlines(file)
        self._spans: dict[int, tuple[ast.stmt, int]] = {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse("".join(self._lines))
        except (SyntaxError, ValueError, RecursionError):
            return
        for node, last in _spans(tree):
            self._spans.update(dict.fromkeys(range(node.lineno, last + 1), (node, last)))

    def at(self, line: int) -> Source:
        node, last = self._spans.get(line, (None, line))
        first = node.lineno if node else line
        lines = self._lines[first - 1 : last]
        while len(lines) > 1 and lines[-1].lstrip()[:1] in ("", "#"):
            lines.pop()
        code = textwrap.dedent("".join(lines)).strip()[:_LONGEST_CODE]
        # A line such as `import torch; torch.load(path)` is more than an import.
        return Source(first, code, is_import=isinstance(node, (ast.Import, ast.ImportFrom)) and ";" not in code)
