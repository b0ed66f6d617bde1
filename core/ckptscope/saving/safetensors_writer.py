"""Lays out and writes a safetensors file, one tensor at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping

from ckptscope.base.errors import CkptscopeError
from ckptscope.formats.safetensors import METADATA
from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.contents.weights import ties
from ckptscope.model.crcs import CrcWatch
from ckptscope.model.dtypes import SAFETENSORS_NAME, UnknownDtype, bytes_of
from ckptscope.saving.extracts import Extract
from ckptscope.saving.results import Remarks
from ckptscope.storage.sinks import Sink

TIES_ARE_COPIED = "safetensors has no ties, so each of these tied names has its own copy"


class SafetensorsLayout:
    """`metadata` is the source's `__metadata__`, if it has any."""

    def __init__(
        self,
        tensors: list[NamedTensor],
        new_dtype: Callable[[NamedTensor], str],
        changes: Remarks,
        metadata: Mapping[str, object],
    ) -> None:
        wanted = [Extract(named.name, named.tensor, new_dtype(named)) for named in tensors]
        # Widest first, so that every tensor is aligned.
        wanted.sort(key=lambda extract: -bytes_of(extract.dtype, 1))
        self._extracts: list[Extract] = []
        header: dict[str, object] = {METADATA: {"format": "pt", **metadata}}
        position = 0
        for extract in wanted:
            name, tensor, dtype = extract
            saved_as = SAFETENSORS_NAME.get(dtype)
            if isinstance(dtype, UnknownDtype) and dtype.library == "safetensors" and tensor.storage:
                saved_as, extract = dtype, Extract(name, tensor.as_bytes(), "uint8")
            if tensor.recipe or saved_as is None:
                what = tensor.kind if tensor.recipe else dtype
                raise CkptscopeError(f"safetensors cannot hold {name}, a {what} tensor; save a .pth instead.")
            if name in header or not name.isprintable():
                raise CkptscopeError(f"{name!r} cannot be a name in safetensors, or is taken; save a .pth instead.")
            if tensor.subclass is not None and getattr(tensor.subclass, "path", "") != "torch.Tensor":
                changes.add("A tensor subclass became a plain tensor", name)
            shape = [*tensor.shape[:-1], 2 * sum(tensor.shape[-1:])] if saved_as == "F4" else tensor.shape
            offsets = [position, position := position + extract.nbytes]
            header[name] = {"dtype": saved_as, "shape": shape, "data_offsets": offsets}
            self._extracts.append(extract)
        for names in ties(tensors):
            for name in names:
                changes.add(TIES_ARE_COPIED, name)
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.size = len(self._header) + position

    def write(self, sink: Sink, notes: Remarks, watch: CrcWatch) -> None:
        sink.write(self._header)
        for extract in self._extracts:
            extract.write(sink, notes, watch)
