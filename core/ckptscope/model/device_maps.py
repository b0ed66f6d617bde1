"""A `device_map`, as accelerate writes it: a device for each dotted name, which stands for all that lies under it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from ckptscope.base.errors import UsageError
from ckptscope.base.text import listed
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents import weights
from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.tensors import Storage

_PLANNING_WORDS = ("auto", "balanced", "balanced_low_0", "sequential")


class BadDeviceMap(UsageError):
    """A device map cannot be followed."""

    code = "bad-device-map"


def _entry(key: object, value: object, name_device: Callable[[int | str], str]) -> tuple[str, str]:
    if not isinstance(key, str):
        raise BadDeviceMap(f"The device map has the key {key!r}; write each as a dotted name, such as 'layers.0'.")
    text = str(value).strip().lower()
    if text == "disk":
        raise BadDeviceMap(f"The device map puts {key!r} on disk, which only accelerate can do; use 'cpu' instead.")
    if text in _PLANNING_WORDS:
        raise BadDeviceMap(
            f"{value!r} is a way to plan, not a device; take the device_map from "
            "`ckptscope predict FILE --device cuda:0,cuda:1`."
        )
    return key.strip().removesuffix("."), name_device(int(text) if text.isascii() and text.isdigit() else text)


def parse_device_map(given: object, name_device: Callable[[int | str], str]) -> dict[str, str]:
    """One spelling of each device, as `name_device` has it for an index or a name. A lone device stands for all."""
    entries = given.items() if isinstance(given, Mapping) else [("", given)]
    if not entries:
        raise BadDeviceMap("The device map is empty; write it like {'embed': 0, 'layers.0': 0, 'layers.1': 1}.")
    return dict(_entry(key, value, name_device) for key, value in entries)


def key_over(name: str, keys: Mapping[str, object]) -> str | None:
    """The longest of `keys` that `name` lies under. The empty key is over everything."""
    while name and name not in keys:
        name = name.rpartition(".")[0]
    return name if name in keys else None


def _commonest_start(names: Iterable[str]) -> list[str]:
    starts = Counter(name.partition(".")[0] for name in names if "." in name)
    return [f"{start}." for start, _ in starts.most_common(1)]


def _under(prefix: str, device_map: Mapping[str, str]) -> dict[str, str]:
    return {key.removeprefix(prefix): device for key, device in device_map.items() if key.startswith(prefix)}


def _best_reading(names: Sequence[str], readings: Iterable[tuple[str, dict[str, str]]]) -> dict[str, str]:
    """Each reading is a prefix to take off the names, and a map. The one that has a use for the most keys wins."""
    best, most = dict[str, str](), 0
    for prefix, keys in readings:
        over = {name: key_over(name.removeprefix(prefix), keys) for name in names if name.startswith(prefix)}
        if (used := len(set(over.values()) - {None})) > most:
            best, most = {name: keys[key] for name, key in over.items() if key is not None}, used
    return best


def devices_by_name(names: Sequence[str], device_map: Mapping[str, str], part: str = "") -> dict[str, str]:
    """The device of each name that the map covers.

    The keys may be whole names, or the model's own for the weights in `part`. A wrapper's prefix, or a base
    model's such as "transformer.", may be on only one side.
    """
    inside = f"{part}." if part else ""
    inside += weights.wrapper_prefix([name.removeprefix(inside) for name in names if name.startswith(inside)])
    own_names = (name.removeprefix(inside) for name in names if name.startswith(inside))
    named = {key: device for key, device in device_map.items() if key}
    found = _best_reading(names, [(prefix, named) for prefix in dict.fromkeys(["", f"{part}.", inside])])
    if not found:
        readings = [(inside, _under(start, named)) for start in _commonest_start(named)]
        found = _best_reading(names, readings + [(inside + start, named) for start in _commonest_start(own_names)])
    if named and not found:
        raise BadDeviceMap(
            f"No key of the device map ({listed(list(named))}) names a tensor, of which there are {listed(names)}; "
            "check that the map is this model's."
        )
    return dict.fromkeys(names, device_map[""]) | found if "" in device_map else found


def refuse_uncovered(names: Sequence[str], remedy: str = "add them, or the key '' for all the rest") -> None:
    if names:
        raise BadDeviceMap(f"The device map has no device for {listed(names)}; {remedy}.")


def one_device(names: Sequence[str], devices: Mapping[str, str]) -> str | None:
    """Where names that share memory go. A map that covers any of them covers all."""
    asked = {devices[name]: name for name in names if name in devices}
    if len(asked) > 1:
        parted = " and ".join(f"{name} on {device}" for device, name in list(asked.items())[:2])
        raise BadDeviceMap(f"The device map puts {parted}, but they share memory; give them one device.")
    return next(iter(asked), None)


def storage_devices(
    tensors: Sequence[NamedTensor], device_map: Mapping[str, str], part: str = "", *, may_be_partial: bool = False
) -> dict[Storage, str]:
    """The device of each storage that the map covers. Of the weights, which lie in `part`, it must cover all."""
    devices = devices_by_name([name for name, _ in tensors], device_map, part)
    users: dict[Storage, list[str]] = {}
    for name, tensor in tensors:
        for storage in tensor.storages:
            users.setdefault(storage, []).append(name)
    placed = {storage: one_device(names if storage.nbytes else names[:1], devices) for storage, names in users.items()}
    start = f"{part}." if part else ""
    if not may_be_partial and any(name.startswith(start) for name in devices):
        left = (names[0] for storage, names in users.items() if placed[storage] is None)
        refuse_uncovered([name for name in left if name.startswith(start)])
    return {storage: device for storage, device in placed.items() if device}


def in_checkpoint(
    checkpoint: Checkpoint, device_map: Mapping[str, str], *, may_be_partial: bool = False
) -> dict[Storage, str]:
    """As `storage_devices`, for a whole file and its likeliest weights."""
    if checkpoint.container.has_ranks:
        raise UsageError("A rank's file has parts of many layers; export the folder to one file, and remap that.")
    part = weights.weights_name(checkpoint)
    return storage_devices(checkpoint.tensors, device_map, part, may_be_partial=may_be_partial)
