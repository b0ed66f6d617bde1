"""Gives exported tensors their new storages, compacted and cast, and streams the bytes of each."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.crcs import CrcWatch
from ckptscope.model.dtypes import ITEM_BYTES, VALUES_PER_BYTE, DtypeNotKnown, UnknownDtype
from ckptscope.model.placement import Placement
from ckptscope.model.tensors import Storage, Tensor
from ckptscope.saving.results import Remarks
from ckptscope.storage.sinks import Sink
from ckptscope.storage.sources import ByteSource, Window

_MOST_INTERLEAVED, _OVERLAP_EFFORT = 64, 10_000


class Extract(NamedTuple):
    """The elements of `view`, in row-major order, as `dtype`."""

    name: str
    view: Tensor
    dtype: str

    @property
    def nbytes(self) -> int:
        return self.view.numel * ITEM_BYTES[self.dtype]

    def verbatim(self) -> ByteSource | None:
        """The source's own bytes, where they need no change."""
        view, storage = self.view, self.view.storage
        if not storage or not view.numel or storage.big_endian or view.flags:
            return None
        if self.dtype != view.dtype or not view.geometry.contiguous:
            return None
        return Window(storage.open(), view.byte_range[0], view.nbytes)

    @property
    def crc(self) -> int:
        """The source's CRC where it still holds: a fresh one would hide damage."""
        storage = self.view.storage
        return storage.crc if storage and self.nbytes == storage.nbytes and self.verbatim() else 0

    def write(self, sink: Sink, notes: Remarks, watch: CrcWatch) -> None:
        self._replace(view=watch.watched(self.view, self.name))._write(sink, notes)

    def _write(self, sink: Sink, notes: Remarks) -> None:
        if source := self.verbatim():
            sink.copy(source)
            return
        import numpy as np

        from ckptscope.base.threads import map_in_order
        from ckptscope.values.casts import cast
        from ckptscope.values.reading import Reader

        blocks = Reader(self.view).blocks()
        if self.dtype == self.view.dtype and not self.view.flags:
            for block in blocks:
                sink.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
            return
        for done in map_in_order(lambda block: cast(block, self.view, self.dtype), blocks):
            if done.overflowed:
                notes.warn(f"Overflow: some values are too large for {self.dtype}", self.name)
            if done.underflowed:
                notes.warn(f"Underflow: some values are too small for {self.dtype}, and became zero", self.name)
            sink.write(done.elements.view(np.uint8).data)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two views have an element in common. NumPy works that out from addresses alone."""
    import numpy as np

    start = np.empty(1, np.uint8)
    whole = np.lib.stride_tricks.as_strided(start, (max(first.offset, second.offset) + 1,), (1,))
    a, b = (np.lib.stride_tricks.as_strided(whole[t.offset :], t.shape, t.geometry.stride) for t in (first, second))
    try:
        return np.shares_memory(a, b, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def _apart(group: list[NamedTensor], span: int) -> list[list[NamedTensor]]:
    """Views that interleave without touching, such as two columns of a matrix, each with its equals."""
    equals: dict[Hashable, list[NamedTensor]] = {}
    for named in group:
        equals.setdefault(named.tensor.identity, []).append(named)
    views = [same[0].tensor for same in equals.values()]
    if len(views) > _MOST_INTERLEAVED or sum(view.numel for view in views) >= span:
        return [group]
    return [group] if any(itertools.starmap(_overlap, itertools.combinations(views, 2))) else list(equals.values())


def _extent(group: list[NamedTensor]) -> tuple[int, int]:
    return min(t.offset for _, t in group), max(t.offset + t.geometry.span for _, t in group)


def _clusters(tensors: list[NamedTensor]) -> list[tuple[int, int, list[NamedTensor]]]:
    """Tensors that overlap, with the first and last element of each group."""
    found: list[tuple[int, int, list[NamedTensor]]] = []
    for named in sorted(tensors, key=lambda named: named.tensor.offset):
        start, end = _extent([named])
        if found and start < found[-1][1]:
            found[-1][2].append(named)
            found[-1] = found[-1][0], max(end, found[-1][1]), found[-1][2]
        else:
            found.append((start, end, [named]))
    return [(*_extent(part), part) for start, end, group in found for part in _apart(group, end - start)]


class StoragePlan:
    """Points `tensors` at new storages. `extracts` says what goes into each."""

    def __init__(
        self,
        tensors: list[NamedTensor],
        new_dtype: Callable[[NamedTensor], str],
        compact: bool,
        placement: Placement,
        changes: Remarks,
    ) -> None:
        self.extracts: dict[Storage, Extract] = {}
        self._placement, self._changes = placement, changes
        self._kept_whole: dict[Storage, Storage] = {}
        groups: dict[tuple[Storage, str, str], list[NamedTensor]] = {}
        for named in tensors:
            tensor = named.tensor
            dtype = new_dtype(named)
            if isinstance(dtype, UnknownDtype):
                self._keep_whole(named, dtype)
            elif tensor.storage and tensor.numel:
                groups.setdefault((tensor.storage, tensor.dtype, dtype), []).append(named)
            elif not tensor.recipe or tensor.storage:
                self._pack([named], dtype)
        for (storage, _, dtype), members in groups.items():
            self._share(storage, members, dtype, compact)

    def _add(self, view: Tensor, members: list[NamedTensor], dtype: str) -> None:
        old = view.storage or Storage("", view.dtype, 0, view.device if view.encoding else None)
        extract = Extract(members[0].name, view, view.dtype if dtype in VALUES_PER_BYTE else dtype)
        tag = "cpu" if self._placement.joined_on_host(view) else self._placement.tag(old, dtype)
        storage = Storage("", dtype, extract.nbytes, tag)
        storage.present = storage.nbytes
        self.extracts[storage] = extract
        for _, tensor in members:
            tensor.storage, tensor.dtype, tensor.chunks = storage, dtype, ()
            if tensor.encoding:
                tensor.encoding, tensor.parts = None, ()
            if tensor.recipe:
                tensor.recipe = tensor.recipe[0], (storage, *tensor.recipe[1][1:])

    def _keep_whole(self, named: NamedTensor, dtype: UnknownDtype) -> None:
        """The width of an unknown dtype is not certain, so all of its storage is copied, and its view is kept."""
        tensor, old = named.tensor, named.tensor.storage
        if tensor.recipe and not old:
            return
        if dtype.library != "torch" or not old or old.big_endian or old.present < old.nbytes:
            raise DtypeNotKnown(dtype, named.name)
        if old not in self._kept_whole:
            storage = self._kept_whole[old] = Storage("", dtype, old.nbytes, self._placement.tag(old))
            storage.present = storage.nbytes
            self.extracts[storage] = Extract(named.name, Tensor("uint8", (old.nbytes,), storage=old), "uint8")
        tensor.storage = self._kept_whole[old]

    def _pack(self, members: list[NamedTensor], dtype: str) -> None:
        """Equal views become one contiguous tensor."""
        view = members[0].tensor.copy()
        view.flags = None
        self._add(view, members, dtype)
        for _, tensor in members:
            tensor.offset, tensor.geometry = 0, Tensor(dtype, view.shape).geometry

    def _share(self, storage: Storage, members: list[NamedTensor], dtype: str, compact: bool) -> None:
        old_dtype = "uint8" if dtype in VALUES_PER_BYTE else members[0].tensor.dtype
        whole = storage.nbytes // ITEM_BYTES[old_dtype]
        clusters = _clusters(members)

        def has_gaps(group: list[NamedTensor]) -> bool:
            geometry = group[0].tensor.geometry
            return geometry.numel < geometry.span and all(t.identity == group[0].tensor.identity for _, t in group)

        used = sum(group[0].tensor.numel if has_gaps(group) else end - start for start, end, group in clusters)
        is_cut = storage.present < storage.nbytes
        if not is_cut and (not compact or used >= whole or any(tensor.recipe for _, tensor in members)):
            self._add(Tensor(old_dtype, (whole,), None, 0, storage), members, dtype)
            return
        for start, end, group in clusters:
            for name, _ in group:
                self._changes.add("Compacted: only the viewed part of its storage is kept", name)
            if has_gaps(group):
                self._pack(group, dtype)
                continue
            self._add(Tensor(old_dtype, (end - start,), None, start, storage), group, dtype)
            for _, tensor in group:
                tensor.offset -= start
