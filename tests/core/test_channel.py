"""The worker's side of its pipe."""

import io

from ckptscope.base import system
from ckptscope.worker import messages
from ckptscope.worker.channel import Channel


def test_a_sample_never_follows_a_message_that_is_newer(monkeypatch):
    output = io.BytesIO()
    monkeypatch.setattr(system, "take_standard_streams", lambda: (io.BytesIO(), output))
    monkeypatch.setattr(Channel, "_listen", lambda self: None)
    old, new, newest = (messages.DeviceSample({"cuda:0": messages.DeviceMemory(size, 8)}) for size in (8, 0, 4))
    channel = Channel()

    def overtaken():
        channel.send(new)
        return old

    channel.send_sample(overtaken)
    channel.send_sample(lambda: newest)
    assert output.getvalue() == b"\n" + messages.to_line(new) + b"\n" + messages.to_line(newest)
