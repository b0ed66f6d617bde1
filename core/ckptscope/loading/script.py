"""The user's own loading code, as it stands beside the strategies: a file, or lines that were typed."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass

from ckptscope.base.errors import CkptscopeError, Severity, UsageError, reason

# A script is shown, sent and saved whole.
_MOST_BYTES = 1 << 20
_MOST_OUTPUT = 100_000
# What stands for the file's name, for code that was given as text.
SNIPPET = "<my code>"


@dataclass(frozen=True)
class Script:
    """Code to trace. `name` labels its row.

    `path` is its file, on the machine where it runs, and is empty for typed code. That file is read again for each
    run, unless `is_edited` says that `source` stands in for it. The file itself is never written.
    """

    name: str
    source: str
    path: str = ""
    is_edited: bool = False
    arguments: tuple[str, ...] = ()
    # Go on past the first forward pass.
    to_the_end: bool = False

    @property
    def title(self) -> str:
        return "Your code, edited here" if self.is_edited else "Your code"


@dataclass(frozen=True)
class TraceFinding:
    """A mistake that the script made. `advice` says what to change, and ends with the corrected code.

    `bytes` is how much it concerns, and `corrected` is that code alone.
    """

    code: str
    file: str
    line: int
    message: str
    advice: str
    corrected: str = ""
    bytes: int = 0
    title: str = ""
    severity: Severity = "warning"


def place_of(file: str, line: int, script: str) -> str:
    """A line's name in a sentence: "line 7" in the script itself, and "net.py:7" elsewhere."""
    return f"line {line}" if file == script else f"{os.path.basename(file)}:{line}"


def kept_output(output: str) -> str:
    """The end of what a script printed, as much as a row keeps."""
    return output if len(output) <= _MOST_OUTPUT else "…" + output[1 - _MOST_OUTPUT :]


def is_script(location: str) -> bool:
    """Whether a file that was named or dropped is taken for code, and not for a checkpoint."""
    return location.lower().endswith(".py") and "://" not in location and not os.path.isdir(location)


def read_script(path: str) -> Script:
    """Reads a script's text as Python would decode it. Nothing is run."""
    from importlib.util import decode_source

    path = os.path.abspath(os.path.expanduser(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a file; give a Python script, such as load.py.", "bad-script")
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise CkptscopeError(f"Cannot read {path} ({reason(error)}); check the path.", "bad-script") from None
    if len(data) > _MOST_BYTES or b"\0" in data:
        raise UsageError(f"{path} is not Python text of up to 1 MiB; give the script that loads it.", "bad-script")
    try:
        return Script(os.path.basename(path), decode_source(data), path)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise UsageError(f"Python cannot decode {path} ({error}); save it as UTF-8.", "bad-script") from None


def free_name(name: str, taken: Collection[str]) -> str:
    """`name`, with a number if another row has it."""
    number, free = 1, name
    while free in taken:
        number += 1
        free = f"{name} ({number})"
    return free
