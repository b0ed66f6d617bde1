"""Prints the result of a remap or an export."""

from __future__ import annotations

import os

from ckptscope.base.text import counted, format_bytes
from ckptscope.cli._shared import print_json, say, warn
from ckptscope.saving.results import SaveResult
from ckptscope.storage.sources import lies_in


def _replaced_the_shells_folder(destination: str) -> bool:
    try:
        return bool(destination) and lies_in(os.getcwd(), destination)
    except OSError:
        return False


def print_saved(result: SaveResult, as_json: bool) -> None:
    if result.refusal:
        warn(f"Without --dry-run this would fail: {result.refusal.message}")
    if as_json:
        print_json(result)
        return
    start = f"Saved {result.destination}" if result.destination else "Nothing was written. The copy would be about"
    say(f"{start}: {counted(result.tensors, 'tensor')}, {format_bytes(result.size)}")
    if result.changes_nothing:
        say("  This remap changes nothing: no device in the file moves.")
    renames = [] if result.destination else [f"{old} -> {new}" for old, new in result.renamed[:10] if old != new]
    for line in (*renames, *result.moves, *(remark.line for remark in result.remarks)):
        say(f"  {line}")
    if _replaced_the_shells_folder(result.destination):
        say('  Your shell is still in the folder that was replaced, which now looks empty; run cd "$PWD".')
