"""Command lines as this system's shells write them: those that we print, and those that a user types."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from ckptscope.base import system
from ckptscope.base.system import STOP_PARSING
from ckptscope.base.text import printable

_BARE = re.compile(r"--[a-z][a-z-]*|[\w./\\][\w./\\:+-]*")
_CURLY_QUOTES = re.compile("[\u201c\u201d\u201e]")
# What PowerShell reads otherwise than cmd.exe does, even between double quotes.
_READ_DIFFERENTLY = re.compile(r'[$`"\u201c\u201d\u201e]|\\\Z|\A\Z')
# An apostrophe quotes only around a whole word, since a user's name may have one.
_TYPED_WORD = re.compile(r"""'([^']*)'(?!\S)|(?:[^\s"]|"[^"]*")+""")


def _double_quoted(text: str) -> str:
    # Backslashes are special only before a quote. A doubled quote, unlike \", keeps cmd.exe inside the string.
    escaped = re.sub(r'(\\+)(?="|\Z)', r"\1\1", text).replace('"', '""')
    return f'"{escaped}"'


def _windows_word(word: str) -> str:
    if _BARE.fullmatch(word):
        return word
    # cmd.exe expands %NAME% even between quotes. With each sign outside them, a quote is in the name and spoils it.
    return "%".join(_double_quoted(part) if part else "" for part in word.split("%")) or '""'


def _windows_line(arguments: Sequence[str]) -> str:
    # A line break would start a second command.
    words = [printable(word) for word in arguments]
    if any("|" in word or "&" in word for word in words):
        # To PowerShell a curly quote ends the string, which would expose these.
        words = [_CURLY_QUOTES.sub(lambda quote: ascii(quote[0])[1:-1], word) for word in words]
    line = " ".join(map(_windows_word, words))
    if any("%" in word or (_READ_DIFFERENTLY.search(word) and not _BARE.fullmatch(word)) for word in words):
        return f"{STOP_PARSING} {line}"
    return line


def ckptscope_command(arguments: Sequence[str]) -> str:
    """A line to paste into a shell of this machine; on Windows, into cmd.exe or PowerShell alike."""
    return f"ckptscope {_windows_line(arguments) if system.WINDOWS else shlex.join(arguments)}"


def _typed_on_windows(word: str) -> str:
    if '"' in word:
        return f"'{word}'"
    return word if re.fullmatch(r"[^\s']\S*", word) else f'"{word}"'


def join_command(words: Sequence[str]) -> str:
    """The text for a field, from words that `split_command` gave. It splits into them again."""
    return " ".join(map(_typed_on_windows, words)) if system.WINDOWS else shlex.join(words)


def split_command(text: str) -> list[str]:
    """The words of a command that the user typed. Raises ValueError for an open quote."""
    if os.path.isabs(text.strip()) and os.path.isfile(text.strip()):
        return [text.strip()]  # A program's path, which may have spaces.
    if not system.WINDOWS:
        return shlex.split(text)
    if _TYPED_WORD.sub("", text).strip():
        raise ValueError("No closing quotation")
    return [word[0].replace('"', "") if word[1] is None else word[1] for word in _TYPED_WORD.finditer(text)]
