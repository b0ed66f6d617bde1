"""The curve of a trace, which two processes sample."""

import contextlib

from ckptscope.loading.tracing.record import TraceRecord
from ckptscope.worker.messages import DeviceMemory
from ckptscope.worker.tracing.slate import Slate


def test_memory_that_a_short_line_frees_drops_at_that_line(tmp_path):
    with contextlib.closing(Slate.create(str(tmp_path / "slate"))) as shared:
        record = TraceRecord(shared)
        record.note_devices({"cuda:0": DeviceMemory(200, 200)})
        record._add_sample(1.0, 0, None)
        record._add_sample(3.0, 7, None)
        # The worker's word on the line that ended at 2 s comes late.
        record.note_devices({"cuda:0": DeviceMemory(100, 200)})
        record._add_sample(2.0, 5, None)
    curve = [(sample.time, sample.private, sample.allocated) for sample in record.samples]
    assert curve == [(1.0, 0, 200), (2.0, 5, 100), (3.0, 7, 100)]
