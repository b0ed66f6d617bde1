"""corrupt and non-finite, which `--verify` finds by reading every byte."""

from __future__ import annotations

from collections.abc import Iterator

from ckptscope.base.text import counted, listed
from ckptscope.findings.model import ERROR, WARNING, Finding, finding
from ckptscope.findings.rules.container import SALVAGE
from ckptscope.findings.subject import Subject
from ckptscope.model.dtypes import UnknownDtype

ORDER = 50
# A quantization observer's, until it has seen data.
_START_AT_INF = ("min_val", "max_val")


def find(subject: Subject) -> Iterator[Finding]:
    if not subject.options.verify:
        return
    from ckptscope.values.overlap import TooRepetitive
    from ckptscope.values.statistics import count_non_finite

    checkpoint, job = subject.checkpoint, subject.job
    storages, records = subject.failed_crcs
    if damaged := [name for name, tensor in checkpoint.tensors if not storages.isdisjoint(tensor.pieces)] + records:
        message = f"The bytes of {listed(damaged, 6)} do not match their CRC, and torch would not notice."
        yield finding(
            "corrupt",
            ERROR,
            message,
            damaged,
            "Get a fresh copy; a salvage keeps the rest.",
            SALVAGE,
            title="Some bytes are damaged",
        )
    readable = {
        tensor.identity: (name, tensor)
        for name, tensor in reversed(checkpoint.tensors)
        if "float" in tensor.dtype or "complex" in tensor.dtype
        if not isinstance(tensor.dtype, UnknownDtype) and tensor not in checkpoint.opaque
        if tensor.pieces and not tensor.missing and storages.isdisjoint(tensor.pieces)
    }
    job.begin("Looking for NaN and Inf", sum(tensor.nbytes for _, tensor in readable.values()))
    counts: dict[str, tuple[int, int]] = {}
    unread: list[str] = []
    for name, tensor in reversed(readable.values()):
        try:
            counts[name] = checkpoint.non_finite[tensor.identity] = count_non_finite(tensor, job)
        except TooRepetitive:
            unread.append(name)
    if unread:
        message = f"Views that overlap themselves too often were not searched for NaN and Inf: {listed(unread, 6)}."
        advice = "Look at slices of them, or save what they are views of."
        yield finding("non-finite", WARNING, message, unread, advice, title="Some tensors were not searched for NaN")
    with_nan = [name for name, (nans, _) in counts.items() if nans]
    with_inf = [
        name
        for name, (nans, infinities) in counts.items()
        if infinities and not nans and not name.endswith(_START_AT_INF)
    ]
    if with_nan:
        message = f"There is NaN in {counted(len(with_nan), 'tensor')}: {listed(with_nan, 6)}."
        advice = "Training probably diverged; go back to an earlier checkpoint."
        yield finding("non-finite", ERROR, message, with_nan, advice, title="Some values are NaN")
    if with_inf:
        message = f"There is Inf in {counted(len(with_inf), 'tensor')}: {listed(with_inf, 6)}."
        advice = "That is normal in a mask or a best score, but not in weights."
        yield finding("non-finite", WARNING, message, with_inf, advice, title="Some values are infinite")
