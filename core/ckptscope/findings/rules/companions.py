"""Findings about the files beside a folder's weights, and missing-companion and missing-component."""

from __future__ import annotations

from collections.abc import Iterator

from ckptscope.findings.model import Finding
from ckptscope.findings.subject import Subject

ORDER = 90


def find(subject: Subject) -> Iterator[Finding]:
    if folder := subject.checkpoint.folder:
        from ckptscope.findings import companion_states, folder_contents, rank_folders

        yield from companion_states.find(subject, folder)
        yield from rank_folders.find(subject, folder)
        yield from folder_contents.find(folder)
