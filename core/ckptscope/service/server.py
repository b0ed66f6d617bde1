"""Answers requests on standard input and output, each on a thread of its own."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
from typing import Any

import ckptscope
from ckptscope import codec, discovery
from ckptscope.jobs import Job
from ckptscope.service import wire
from ckptscope.service.launch import PROTOCOL_VERSION, SILENCE_SECONDS
from ckptscope.service.local import LocalService

_WIND_DOWN_SECONDS = 10


class Server:
    def __init__(self) -> None:
        # Whatever else writes to standard output must not land among the messages.
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._service = LocalService()
        self._writing = threading.Lock()
        self._running: dict[Any, tuple[Job, threading.Thread]] = {}
        self._heard: float | None = None
        self._stop = threading.Event()

    def _send(self, **fields: Any) -> None:
        with self._writing, contextlib.suppress(OSError):
            self._output.write(wire.line(**fields))
            self._output.flush()

    def _answer(self, number: Any, request: dict[str, Any], job: Job) -> None:
        try:
            self._send(id=number, result=codec.encode(self._service.call(wire.read_request(request), job)))
        except Exception as error:
            self._send(id=number, error=wire.write_error(error))
        finally:
            self._running.pop(number, None)

    def _receive(self, message: dict[str, Any]) -> None:
        if "ping" in message or self._heard:
            self._heard = time.monotonic()
        if running := self._running.get(message.get("cancel")):
            running[0].token.cancel()
        if "request" in message:
            number = message["id"]
            job = Job(lambda event: self._send(id=number, event=wire.tagged(event)))
            thread = threading.Thread(target=self._answer, args=(number, message["request"], job), daemon=True)
            self._running[number] = job, thread
            thread.start()

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for line in sys.stdin.buffer:
                try:
                    self._receive(json.loads(line))
                except (ValueError, TypeError, KeyError, AttributeError):
                    self._send(id=None, error={"type": "UsageError", "message": "Send one JSON object a line."})
        self._stop.set()

    def serve(self) -> None:
        """Returns when the input ends, or a client that sends pings falls silent, with every job stopped."""
        for name in ("SIGHUP", "SIGTERM", "SIGINT"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: self._stop.set())
        self._send(ckptscope=ckptscope.__version__, protocol=PROTOCOL_VERSION)
        threading.Thread(target=self._listen, daemon=True).start()
        discovery.modules("ckptscope.formats")  # While the window is still starting.
        while not self._stop.wait(1):
            if self._heard and time.monotonic() - self._heard > SILENCE_SECONDS:
                break
        running, deadline = list(self._running.values()), time.monotonic() + _WIND_DOWN_SECONDS
        for job, _ in running:
            job.token.cancel()
        for _, thread in running:
            thread.join(max(0.0, deadline - time.monotonic()))
