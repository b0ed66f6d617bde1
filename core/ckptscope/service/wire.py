"""The JSON lines that carry requests, events, results and errors between a window and a service."""

from __future__ import annotations

import json

from ckptscope.base import codec, errors
from ckptscope.base.codec import Json, tagged
from ckptscope.base.jobs import Progress
from ckptscope.service.requests import Request

__all__ = ["line", "read_error", "read_event", "read_request", "tagged", "write_error"]


def line(**fields: object) -> bytes:
    return json.dumps(fields, allow_nan=False).encode() + b"\n"


def read_request(data: object) -> Request[object]:
    from ckptscope.service import diff_requests, later_requests, run_requests  # noqa: F401  Found as subclasses.

    try:
        request = codec.untagged(Request.__subclasses__(), data)
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        raise errors.UsageError(f"The request is malformed ({error}); give its type and its fields.") from None
    if request is None:
        name = data["type"] if isinstance(data, dict) else ""
        raise errors.CkptscopeError(f"The server does not know {name!r}; upgrade ckptscope there.", "unknown-request")
    return request


def read_event(data: object) -> object | None:
    """None for an event of a later release."""
    if progress := codec.untagged([Progress], data):
        return progress
    # Late, since a window has shown its first tree before any of these can come.
    from ckptscope.loading.forecast import Forecast
    from ckptscope.loading.results import RunUpdate
    from ckptscope.loading.tracing.results import ScriptOutput
    from ckptscope.runs.results import History

    kinds: list[type[object]] = [RunUpdate, Forecast, ScriptOutput, History]
    return codec.untagged(kinds, data)


def write_error(error: Exception) -> dict[str, Json]:
    return codec.encode_fields(errors.Failure.of(error))


def read_error(data: object) -> errors.CkptscopeError:
    return codec.decode(errors.Failure, data).error()
