"""What `pickle.dump` writes. Each storage is a whole legacy file inside a byte string."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptscope.base.errors import Unreadable
from ckptscope.base.parsing import parse_errors
from ckptscope.formats import _joblib
from ckptscope.formats._members import note_trailing
from ckptscope.formats._probe import Probe, is_legacy, is_pickle
from ckptscope.model.checkpoint import Checkpoint, Editor, Problem
from ckptscope.model.format import Format
from ckptscope.storage.sources import Window

if TYPE_CHECKING:
    from ckptscope.storage.sinks import Sink

ORDER = 90
FORMAT = Format(
    "pickle",
    loader="pickle",
    refusal="The file was written by pickle.dump or joblib.dump, which torch.load cannot read.",
    device_advice="Remap it: map_location cannot reach tensors that pickle.dump wrote.",
    device_copies=2,  # Each storage is a legacy file.
)


def _read_dumps(probe: Probe) -> Checkpoint:
    is_joblibs = _joblib.is_named_joblib(probe.name) and not probe.depth
    checkpoint, source, end = probe.new(_joblib.WITHOUT_ARRAYS if is_joblibs else FORMAT), probe.source, 0
    # A file may hold several dumps in a row.
    while is_pickle(source.peek(end, 1024)):
        if is_legacy(source.peek(end, 32)):
            raise Unreadable(
                f"{probe.name} is a pickle followed by a torch.save, at byte {end:,}; cut it there, "
                "and open that part.",
                "repacked",
            )
        document = probe.read_pickle(checkpoint, source, end, window=4096 if end else 1 << 20, partial=True)
        end += document.size
        if document.builder.storages:
            raise Unreadable(
                f"{probe.name} is only the index of a checkpoint, without its data; "
                "open the file or folder that it came from."
            )
        if not document.complete:
            message = "The pickle stops before its end, and whatever came after that point is gone."
            checkpoint.problems.append(Problem("truncated", message))
    trailing = Window(source, end, source.size - end)
    note_trailing(checkpoint, trailing)

    def rewrite(editor: Editor, sink: Sink) -> None:
        for document in checkpoint.documents:
            sink.write_all(editor.pieces(document))
        sink.copy(trailing)

    roots = [document.root for document in checkpoint.documents]
    checkpoint.root, checkpoint.rewrite = roots[0] if len(roots) == 1 else roots, rewrite
    return checkpoint


def read(probe: Probe) -> Checkpoint | None:
    """joblib's first array may lie anywhere in a file, and shows only by derailing a plain reading."""
    if not is_pickle(probe.head):
        return None
    try:
        with parse_errors():
            checkpoint = _read_dumps(probe)
    except Unreadable:
        if found := _joblib.read_joblib(probe):
            return found
        raise
    named = (path for document in checkpoint.documents for path in document.builder.globals)
    if any(path.startswith(_joblib.MODULE) for path in named):
        return _joblib.read_joblib(probe) or checkpoint
    return checkpoint
