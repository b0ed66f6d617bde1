"""The worker's side of its pipe."""

from __future__ import annotations

import json
import os
import queue
import threading
import traceback
from collections.abc import Callable

from ckptscope.base import codec, system
from ckptscope.worker.messages import REQUESTS, Reply, Request, to_line


class Channel:
    """Takes standard input and output for itself, so that the user's code can print or read freely."""

    def __init__(self) -> None:
        self._input, self._output = system.take_standard_streams()
        self._lock = threading.RLock()  # A traced finalizer or signal handler may send in the middle of a send.
        self._sent = 0
        self._inbox: queue.SimpleQueue[Request] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            for line in self._input:
                if request := codec.untagged(REQUESTS, json.loads(line)):
                    self._inbox.put(request)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)  # The parent has gone, or cannot be understood.

    def send(self, message: Reply) -> None:
        line = b"\n" + to_line(message)
        with self._lock:
            self._sent += 1
            self._output.write(line)
            self._output.flush()

    def send_sample(self, take: Callable[[], Reply]) -> None:
        """Drops a sample that another message has overtaken, which would put old figures after new ones."""
        before, sample = self._sent, take()
        with self._lock:
            if self._sent == before:
                self.send(sample)

    def receive(self) -> Request:
        return self._inbox.get()

    def pause(self, message: Reply) -> None:
        """Sends `message`, and holds still until the parent has taken its sample."""
        self.send(message)
        self.receive()
