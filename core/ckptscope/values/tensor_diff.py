"""What differs between two tensors, apart from their classes and attributes."""

from __future__ import annotations

from ckptscope.base.jobs import Job
from ckptscope.base.text import counted, format_shape
from ckptscope.model.dtypes import DtypeNotKnown, UnknownDtype
from ckptscope.model.layouts import CannotDecode
from ckptscope.model.tensors import Tensor
from ckptscope.values.diff_entries import MISSING_DATA, NOT_COMPARED
from ckptscope.values.gaps import Gaps, measure, same_parts
from ckptscope.values.overlap import TooRepetitive
from ckptscope.values.results import Change
from ckptscope.values.same_bytes import have_same_bytes
from ckptscope.values.sparse import Unsortable, is_sparse


def _layout(tensor: Tensor) -> str:
    return tensor.kind if is_sparse(tensor) or tensor.kind in ("nested", "jagged") else ""


def describe_tensor(tensor: Tensor) -> str:
    scheme = tensor.layout.scheme if tensor.encoding else ""
    dtype = f"{scheme} as {tensor.dtype}" if scheme else tensor.dtype
    return " ".join(filter(None, (tensor.device, _layout(tensor), dtype, format_shape(tensor.shape))))


def _settings(tensor: Tensor) -> list[object]:
    """The numbers that give stored values their meaning: a scale, a zero point, an axis."""
    match tensor.kind, tensor.recipe:
        case "quantized", (_, (_, _, _, _, [*scheme], *_)):
            return [repr(item) for item in scheme if isinstance(item, (int, float))]
        case "jagged", (_, ({"_ragged_idx": int() as ragged_axis},)):
            return [ragged_axis]
    return []


def _remarks(gaps: Gaps) -> list[str]:
    remarks = []
    if gaps.to_nan:
        remarks.append(f"{counted(gaps.to_nan, 'value')} became NaN")
    if gaps.from_nan:
        remarks.append(f"{counted(gaps.from_nan, 'value')} stopped being NaN")
    if gaps.to_inf:
        remarks.append(f"{counted(gaps.to_inf, 'value')} became Inf")
    if gaps.from_inf:
        remarks.append(f"{counted(gaps.from_inf, 'value')} stopped being Inf")
    if gaps.zeros_differ_in_sign and gaps.largest is None:
        remarks.append("zeros differ in sign")
    return remarks


def _are_whole_and_alike(a: Tensor, b: Tensor) -> bool:
    """Whether each is the whole of its storage, in the same arrangement, so that no width need be assumed."""
    if not a.storage or not b.storage or a.storage.big_endian != b.storage.big_endian:
        return False
    is_alike = (a.dtype, a.geometry, a.flags) == (b.dtype, b.geometry, b.flags)
    return is_alike and a.byte_range == b.byte_range == (0, a.storage.nbytes) == (0, b.storage.nbytes)


def _bytes_differ(a: Tensor, b: Tensor, job: Job) -> bool:
    gaps = measure(a.as_bytes(), b.as_bytes(), job)
    return gaps is None or gaps.differs


def _compare_data(a: Tensor, b: Tensor, job: Job) -> tuple[Gaps, list[str]]:
    """The figures, and a remark on each difference that they do not show."""
    if isinstance(a.dtype, UnknownDtype) and _are_whole_and_alike(a, b):
        differs = _bytes_differ(a, b, job)
        return Gaps(), [f"the bytes differ; ckptscope cannot read {a.dtype} values"] if differs else []
    if a.encoding and a.layout.obstacle and a.layout.scheme == b.layout.scheme:
        return Gaps(), [] if same_parts(a, b, job) else [f"the bytes differ; {a.layout.scheme} cannot be decoded"]
    gaps = measure(a, b, job)
    if gaps is None:
        return Gaps(), ["the values are packed differently"]
    remarks = _remarks(gaps)
    if a.kind == b.kind and not is_sparse(a):
        if a.kind == "quantized":
            if _settings(a) != _settings(b) or not same_parts(a, b, job):
                remarks.append("the scales, zero points or axis differ")
        elif a.parts and a.layout.family == "composite":
            cuts = [tensor.copy() for tensor in (a, b)]
            for tensor in cuts:
                tensor.parts = tensor.parts[1:]  # The first holds the values.
            if _settings(a) != _settings(b) or not same_parts(cuts[0], cuts[1], job):
                remarks.append("the values are divided up differently")
    return gaps, remarks


def compare_tensors(a: Tensor, b: Tensor, job: Job, *, weigh_equal: bool = True) -> tuple[Change, Gaps]:
    """A change with no name, whose `what` is empty for equal tensors; and the account behind its figures.

    Without `weigh_equal`, the account of equal tensors may be empty, which is much faster.
    """
    what = ["device"] if a.device and b.device and a.device != b.device else []
    what += [aspect for aspect in ("dtype", "shape") if getattr(a, aspect) != getattr(b, aspect)]
    if _layout(a) != _layout(b):
        what.append("layout")
    gaps, remarks = Gaps(), list[str]()
    has_data = [not tensor.missing and bool(tensor.pieces) for tensor in (a, b)]
    if a.shape == b.shape and all(has_data):
        try:
            if weigh_equal or isinstance(a.dtype, UnknownDtype) or not have_same_bytes(a, b, job):
                gaps, remarks = _compare_data(a, b, job)
        except (TooRepetitive, Unsortable, DtypeNotKnown, CannotDecode) as refusal:
            what.append(NOT_COMPARED)
            remarks = [str(refusal)]
        else:
            if gaps.differs or remarks:
                what.append("value")
    elif a.missing or b.missing or (a.shape == b.shape and any(has_data) and a.numel):
        what.append(MISSING_DATA)
    change = Change(
        name="",
        what=tuple(what),
        before=describe_tensor(a),
        after=describe_tensor(b),
        largest_difference=gaps.largest,
        relative_difference=gaps.relative,
        to_nan=gaps.to_nan,
        from_nan=gaps.from_nan,
        to_inf=gaps.to_inf,
        from_inf=gaps.from_inf,
        note="; ".join(remarks),
    )
    return change, gaps
