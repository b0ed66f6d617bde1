"""`checkpoint["fc.weight"]`: one tensor of an open checkpoint, whose values are read only when asked for."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Protocol

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.jobs import CancelToken, Job, Progress
from ckptscope.base.resources import guarded
from ckptscope.model.dtypes import bytes_of
from ckptscope.model.indexing import BasicIndex, Selection
from ckptscope.model.tensors import Tensor

if TYPE_CHECKING:
    from numpy import ndarray
    from numpy.typing import DTypeLike

    from ckptscope.values.results import Statistics

_SUGGESTED = 3
# Comparing spellings is slow, so among very many names only those nearest in the alphabet are tried.
_MOST_COMPARED = 4000


class UnknownTensor(CkptscopeError, KeyError):
    """No tensor of a checkpoint has the name that was asked for."""

    code = "unknown-tensor"

    def __str__(self) -> str:
        # KeyError's own would put the message in quotes.
        return Exception.__str__(self)


class AmbiguousName(CkptscopeError):
    """Several tensors or subtrees have one dotted name, as in `{"a.b": x, "a": {"b": y}}`."""

    code = "ambiguous-name"


def _near_names(name: str, names: Collection[str]) -> list[str]:
    import bisect
    import difflib

    if related := [other for other in names if other.endswith(f".{name}") or other.startswith(f"{name}.")]:
        return related[:_SUGGESTED]
    ordered = sorted(names)
    start = max(0, min(bisect.bisect(ordered, name) - _MOST_COMPARED // 2, len(ordered) - _MOST_COMPARED))
    return difflib.get_close_matches(name, ordered[start : start + _MOST_COMPARED], _SUGGESTED)


def unknown_tensor(name: object, names: Collection[str]) -> UnknownTensor:
    if not isinstance(name, str):
        return UnknownTensor(f"Tensors go by dotted names, not {name!r}; `checkpoint.tensors` lists them.")
    if near := _near_names(name, names):
        return UnknownTensor(f"No tensor is named {name!r}; did you mean {' or '.join(map(repr, near))}?")
    return UnknownTensor(f"No tensor is named {name!r}; `checkpoint.tensors` lists those that there are.")


class Owner(Protocol):
    """The checkpoint, as far as a view needs it."""

    def check_open(self) -> None: ...

    def check_current(self, tensor: Tensor) -> None: ...


class TensorView:
    """A tensor in a file, or a slice of one. Indexing it reads nothing; `numpy` and `statistics` do.

    >>> with ckptscope.open("model.pth") as checkpoint:
    ...     corner = checkpoint["fc.weight"][:4, ::2].numpy()
    """

    # Python would otherwise iterate by indexing with 0, 1, 2 and so on.
    __iter__ = None

    def __init__(self, owner: Owner, name: str, tensor: Tensor, selection: Selection | None = None) -> None:
        self.name = name
        self._owner, self._tensor = owner, tensor
        self._selection = selection or Selection.whole(tensor.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._selection.shape

    @property
    def dtype(self) -> str:
        """torch's name for the dtype that was saved, such as "bfloat16"."""
        return self._tensor.dtype

    @property
    def scheme(self) -> str:
        """How a quantized weight is stored, such as "NF4"; its `dtype` is then that of the decoded values."""
        return self._tensor.layout.scheme

    @property
    def device(self) -> str | None:
        """Where it was saved from, or None in a format that records no devices."""
        return self._tensor.device

    @property
    def nbytes(self) -> int:
        """A whole tensor's stored size. A slice counts its elements, at the width of `dtype`."""
        elements = math.prod(self.shape)
        return self._tensor.nbytes if elements == self._tensor.numel else bytes_of(self.dtype, elements)

    def __getitem__(self, index: BasicIndex) -> TensorView:
        return TensorView(self._owner, self.name, self._tensor, self._selection.narrowed(index))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        self._owner.check_open()
        with guarded():
            try:
                yield
            except CkptscopeError:
                # A file that changed is the real cause of whatever then went wrong.
                self._owner.check_current(self._tensor)
                raise
            self._owner.check_current(self._tensor)

    def numpy(self, index: BasicIndex = ...) -> ndarray:
        """Reads the values, or those that `index` selects, into a new array.

        `index` is made of integers, slices, `...` and `None`. bfloat16 and float8 come as the types of
        `ml_dtypes`, a sparse tensor comes dense, and one of torch's quantized dtypes as float32. complex32
        is widened to complex64, and float4 to float32 with a last axis of two.
        """
        from ckptscope.values import selected

        selection = self._selection.narrowed(index)
        with self._reading():
            return selected.values(self._tensor, selection)

    def statistics(
        self, *, progress: Callable[[Progress], None] | None = None, cancel: CancelToken | None = None
    ) -> Statistics:
        """The range, mean, deviation and histogram of the values that `numpy` gives, read a block at a time."""
        from ckptscope.values import selected

        with self._reading():
            return selected.statistics(self._tensor, self._selection, Job(progress, cancel))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> ndarray:
        if copy is False:
            raise ValueError("A tensor in a file has to be read into a new array; leave out copy=False.")
        values = self.numpy()
        return values if dtype is None else values.astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"<TensorView {self.name!r}: {self.dtype} {list(self.shape)}>"
