"""Plain forms for the standard library's and NumPy's value types, which pickle as opaque state."""

from __future__ import annotations

import contextlib
import datetime
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptscope.model.contents.entries import is_path, path_text
from ckptscope.model.numpy_values import NumpyValue
from ckptscope.model.records import Global, Instance

_PACKED_DATES: dict[str, Any] = {
    "datetime.datetime": datetime.datetime,
    "datetime.date": datetime.date,
    "datetime.time": datetime.time,
}
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_BOUNDS = ("start", "stop", "step")
_MOST_EMPTY_ROWS = 1000
# Where a container and a single value keep what they hold, since release 2.0 and before it.
_OMEGACONF_CONTENTS = ("_content", "_val", "content", "val")
_OMEGACONF_CHANGE = "omegaconf settings became plain dictionaries and lists, with any ${...} left as text"


class PlainValue(NamedTuple):
    """`change` says what happened, and `loss` what the plain value fails to say, if anything."""

    value: object
    change: str
    loss: str = ""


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


def plain_form(value: Instance) -> PlainValue | None:
    """The plain value that an object amounts to, for the types that have one."""
    each = f"Each {value.path} became"
    with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError, OverflowError):
        if value.path in _PACKED_DATES:
            return PlainValue(_date(value), f"{each} ISO 8601 text")
        if value.path == "datetime.timedelta":
            return PlainValue(datetime.timedelta(*value.args).total_seconds(), f"{each} seconds")
        if value.path == "collections.deque" and (value.appended or not any(value.args[:1])):
            loss = "a deque's maximum length" if value.args[1:] else ""
            return PlainValue(value.appended, f"{each} a list", loss)
        if value.path in ("builtins.range", "builtins.slice") and len(value.args) == 3:
            return PlainValue(dict(zip(_BOUNDS, value.args, strict=True)), f"{each} its start, stop and step")
        if value.path == "numpy.dtype" and (code := value.args[0])[0] in _NUMPY_KINDS:
            return PlainValue(f"{_NUMPY_KINDS[code[0]]}{8 * int(code[1:3])}", f"{each} its name")
        if is_path(value) and value.state is None:
            return PlainValue(path_text(value), "A path became text")
        if value.path == "builtins.getattr" and isinstance(value.args[0], Global) and isinstance(value.args[1], str):
            return PlainValue(value.args[1], "An attribute of a class, such as an enum's member, became its name")
    return None


def plain_settings(value: Instance) -> PlainValue | None:
    """What `OmegaConf.to_container` gives: the settings themselves, with each ${...} left as text."""
    holder = next((name for name in _OMEGACONF_CONTENTS if name in value.attributes), None)
    # A subclass has a path of its own, but still omegaconf's metadata.
    makers = (value.path, getattr(value.attributes.get("_metadata"), "path", ""))
    if holder is None or not any(path.startswith("omegaconf.") for path in makers):
        return None
    return PlainValue(value.attributes[holder], _OMEGACONF_CHANGE)


def _nested(items: list[object], shape: Sequence[int], fortran: bool) -> object:
    """An array's items as `tolist` would give them."""
    if not shape:
        return items[0]
    rows = shape[0]
    if len(shape) == 1 or (not items and rows > _MOST_EMPTY_ROWS):
        return items
    width = len(items) // max(rows, 1)
    parts = (items[row::rows] if fortran else items[row * width : (row + 1) * width] for row in range(rows))
    return [_nested(part, shape[1:] if items else shape[1:2], fortran) for part in parts]


def plain_array(array: NumpyValue) -> PlainValue:
    """For a NumPy scalar, or an array that no tensor can hold."""
    items = array.items()
    if items is None or array.axes or len(items) != math.prod(array.shape):
        change = "A NumPy value with no plain form became its raw bytes"
        raw = array.data if isinstance(array.data, list) else bytes(array.data)
        return PlainValue(raw, change, "a NumPy value's dtype and shape")
    # Arrays of objects are pickled in row-major order, whatever their own.
    rows = _nested(items, array.shape, array.fortran and items is not array.data)
    if array.code in ("M8", "m8"):
        return PlainValue(rows, "A NumPy date or duration became a count of its unit", "a NumPy date's unit")
    return PlainValue(rows, "A NumPy array became a list" if array.shape else "A NumPy value became a plain one")
