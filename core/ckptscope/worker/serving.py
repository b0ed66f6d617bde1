"""A worker's life: it answers one request, and exits."""

from __future__ import annotations

import importlib
import os
import sys
import warnings

from ckptscope.base import system
from ckptscope.base.errors import CkptscopeError, raise_if_exhausted
from ckptscope.base.resources import guarded
from ckptscope.worker.channel import Channel
from ckptscope.worker.failures import failure_of
from ckptscope.worker.messages import InspectModel, ListDevices, Measure, Reply, Request
from ckptscope.worker.trace_messages import TraceScript


def _import_torch() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch = importlib.import_module("torch")
        except ImportError as error:
            raise_if_exhausted(error)
            raise CkptscopeError(
                f"{sys.executable} cannot import torch ({error}); install it there, or choose another "
                "interpreter (--python, or Edit > Settings)."
            ) from None
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 6):
        raise CkptscopeError(f"torch {torch.__version__} is too old to load files safely; use 2.6 or newer.")


def _answer(request: Request, channel: Channel) -> Reply:
    """Each job is imported late, since it needs a torch that is known to work."""
    if isinstance(request, ListDevices):
        from ckptscope.worker.device_list import list_devices

        return list_devices()
    if isinstance(request, InspectModel):
        from ckptscope.worker.model_check import inspect_model

        return inspect_model(request.spec, request.states)
    assert isinstance(request, Measure)
    from ckptscope.worker.measured_run import measure

    return measure(request, channel)


def _trace(request: TraceScript, channel: Channel) -> int:
    """Outside `guarded`, since the script must have Python's usual limits."""
    from ckptscope.worker.tracing.script_run import run_script

    try:
        if request.variables:
            _import_torch()
        return run_script(request, channel)
    except Exception as error:
        channel.send(failure_of(error))
        return 1


def serve() -> None:
    channel = Channel()
    system.die_with_parent()
    system.lead_tree()
    request = channel.receive()
    if isinstance(request, TraceScript):
        sys.exit(_trace(request, channel))
    try:
        with guarded():
            _import_torch()
            channel.send(_answer(request, channel))
    except BaseException as error:
        channel.send(failure_of(error))
    os._exit(0)
