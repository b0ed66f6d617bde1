"""Plain forms for the standard library's and NumPy's value types, which pickle as opaque state."""

from __future__ import annotations

import contextlib
import datetime
import math
from collections.abc import Sequence
from typing import Any

from ckptscope.pickles.records import Instance

_PACKED_DATES: dict[str, Any] = {
    "datetime.datetime": datetime.datetime,
    "datetime.date": datetime.date,
    "datetime.time": datetime.time,
}
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_BOUNDS = ("start", "stop", "step")


def _date(value: Instance) -> str:
    zone = value.args[1] if len(value.args) > 1 else None
    is_fixed = isinstance(zone, Instance) and zone.path == "datetime.timezone"
    packed = value.args[0].encode("utf-8", "surrogateescape") if isinstance(value.args[0], str) else value.args[0]
    moment = _PACKED_DATES[value.path](bytes(packed[:10]))
    if zone and is_fixed:
        moment = moment.replace(tzinfo=datetime.timezone(datetime.timedelta(*zone.args[0].args)))
    elif isinstance(zone, Instance):
        # Its offset would need the zone's rules, so its name goes after the time, as RFC 9557 has it.
        return f"{moment.isoformat()}[{next((arg for arg in zone.args if isinstance(arg, str)), zone.path)}]"
    return str(moment.isoformat())


def plain_form(value: Instance) -> tuple[Any, str] | None:
    """The plain value and what to call it, for the types that have one."""
    with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError, OverflowError):
        if value.path in _PACKED_DATES:
            return _date(value), "ISO 8601 text"
        if value.path == "datetime.timedelta":
            return datetime.timedelta(*value.args).total_seconds(), "seconds"
        if value.path == "collections.deque" and (value.appended or not any(value.args[:1])):
            return value.appended, "a list"
        if value.path in ("builtins.range", "builtins.slice") and len(value.args) == 3:
            return dict(zip(_BOUNDS, value.args, strict=True)), "its start, stop and step"
        if value.path == "numpy.dtype" and (code := value.args[0])[0] in _NUMPY_KINDS:
            return f"{_NUMPY_KINDS[code[0]]}{8 * int(code[1:3])}", "its name"
    return None


def nested(items: list[Any], shape: Sequence[int], fortran: bool) -> list[Any]:
    """An array's items as `tolist` would give them."""
    if len(shape) < 2 or not items or len(items) != math.prod(shape):
        return items
    rows, width = shape[0], len(items) // shape[0]
    parts = (items[row::rows] if fortran else items[row * width : (row + 1) * width] for row in range(rows))
    return [nested(part, shape[1:], fortran) for part in parts]
