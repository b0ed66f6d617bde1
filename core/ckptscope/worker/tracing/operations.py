"""Hears of each operation that torch runs on a thread, and picks out the copies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ATEN = torch.ops.aten
# Under `inference_mode`, `to` arrives whole instead of as the copy that it makes.
_MAKE_A_COPY = {id(packet) for packet in (_ATEN._to_copy, _ATEN.to, _ATEN.clone, _ATEN.type_as)}
_COPY_INTO = _ATEN.copy_.default
# All that shows of `torch.tensor(data, device=...)`.
_FROM_DATA = _ATEN.lift_fresh.default


class Listener(Protocol):
    """`source` is None for data that was not a tensor. No tensor on meta is passed on."""

    def operating(self) -> None: ...
    def made(self, tensor: torch.Tensor) -> None: ...
    def copied(self, source: torch.Tensor | None, result: torch.Tensor, *, in_place: bool) -> None: ...


def bytes_of(tensor: torch.Tensor) -> int:
    if tensor.is_sparse:
        with torch._C._DisableTorchDispatch():
            return bytes_of(tensor._values()) + bytes_of(tensor._indices())
    return tensor.numel() * tensor.element_size()


class Operations(TorchDispatchMode):
    """Passes every operation through unchanged, and keeps no tensor."""

    supports_higher_order_operators = True

    def __init__(self, listener: Listener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first operation would import torch._dynamo, which takes seconds."""
        return False

    def enter(self) -> None:
        """For this thread alone: a `with` block also sets flags that all threads share."""
        torch._C._push_on_torch_dispatch_stack(self)

    def leave(self) -> None:
        if torch._C._len_torch_dispatch_stack():
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        listener = self._listener
        listener.operating()
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor) or result.is_meta:
            return result
        if not result.is_cpu:
            listener.made(result)
        if func is _FROM_DATA:
            listener.copied(None, result, in_place=False)
        elif func is _COPY_INTO or id(getattr(func, "overloadpacket", None)) in _MAKE_A_COPY:
            source = args[1] if func is _COPY_INTO else args[0]
            if isinstance(source, torch.Tensor) and source is not result and not source.is_meta:
                listener.copied(source, result, in_place=func is _COPY_INTO)
        return result
