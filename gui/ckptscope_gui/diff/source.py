"""Where the rows of a diff come from. Every method blocks, so call it in a job."""

from __future__ import annotations

import contextlib
from typing import Protocol

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.jobs import Job
from ckptscope.service import diff_requests, requests
from ckptscope.values.diff_entries import listed_in
from ckptscope.values.diff_rows import DiffOrder, DiffPage, DiffView, OpenedDiff
from ckptscope.values.diff_tree import DiffTree


class DiffSource(Protocol):
    opened: OpenedDiff

    def view(self, order: DiffOrder, expanded: tuple[int, ...] | None, job: Job) -> DiffView: ...

    def page(self, parent: int, order: DiffOrder, offset: int, job: Job) -> DiffPage: ...

    def close(self, job: Job) -> None: ...


class _InService:
    def __init__(self, service: requests.Service, opened: OpenedDiff) -> None:
        self._service, self.opened = service, opened

    def view(self, order: DiffOrder, expanded: tuple[int, ...] | None, job: Job) -> DiffView:
        return self._service.call(diff_requests.ShowDiff(self.opened.id, order, expanded), job)

    def page(self, parent: int, order: DiffOrder, offset: int, job: Job) -> DiffPage:
        return self._service.call(diff_requests.ListDiffRows(self.opened.id, order, parent, offset), job)

    def close(self, job: Job) -> None:
        with contextlib.suppress(CkptscopeError):
            self._service.call(diff_requests.CloseDiff(self.opened.id), job)


class _InWindow:
    """For a server of release 0.1.0, which sends the list of differences whole, and no values."""

    def __init__(self, service: requests.Service, handle: int, other: str, job: Job) -> None:
        found = service.call(requests.CompareFiles(handle, other), job)
        self._tree = DiffTree(listed_in(found))
        notes = (*found.notes, "Upgrade ckptscope on the server to see values and each module's relative change.")
        self.opened = OpenedDiff(0, found.summary, notes, self._tree.scale())

    def view(self, order: DiffOrder, expanded: tuple[int, ...] | None, job: Job) -> DiffView:
        return self._tree.view(order, expanded)

    def page(self, parent: int, order: DiffOrder, offset: int, job: Job) -> DiffPage:
        return self._tree.page(parent, order, offset)

    def close(self, job: Job) -> None:
        """The server kept nothing."""


def open_diff(service: requests.Service, handle: int, other: str, renames: tuple[str, ...], job: Job) -> DiffSource:
    try:
        return _InService(service, service.call(diff_requests.OpenDiff(handle, other, renames), job))
    except CkptscopeError as error:
        if error.code != "unknown-request":
            raise
    return _InWindow(service, handle, other, job)
