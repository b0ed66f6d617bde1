"""`ckptscope.load`: checks what the caller asks for, and passes it to the loader that does it."""

from __future__ import annotations

import codecs
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ckptscope.base.errors import UsageError
from ckptscope.base.resources import guarded

if TYPE_CHECKING:
    import torch

    from ckptscope.torch_io.destinations import MapLocation, ModelMap
    from ckptscope.torch_io.opening import Loadable


def _the_file(path: Loadable | None, f: Loadable | None) -> Loadable:
    file = f if path is None else path
    if file is None or (path is not None and f is not None):
        raise UsageError("Give one file to load: as the first argument, or as f=.")
    return file


def _refuse_code(weights_only: bool | None, pickle_module: object) -> None:
    if pickle_module is not None or not (weights_only is None or weights_only):
        asked = "weights_only=False" if pickle_module is None else "pickle_module="
        raise UsageError(
            f"{asked} would run the file's code, which ckptscope.load never does. Load only the weights with "
            "select=, or allow the classes that you trust with torch.serialization.safe_globals."
        )


def _check_encoding(encoding: str) -> None:
    try:
        if encoding != "bytes":
            codecs.lookup(encoding)
    except (LookupError, TypeError):
        raise UsageError(f"{encoding!r} is not an encoding; give one such as 'utf-8' or 'latin1'.") from None


def empty_weights() -> AbstractContextManager[None]:
    """A block in which models are built with their parameters on meta, for `load(into=, device_map=)` to fill.

    Unlike under `torch.device("meta")`, buffers keep their values, which matters for those that no file saves.
    It applies to every thread.

    Example:
        >>> with ckptscope.empty_weights():
        ...     model = Net()
        >>> ckptscope.load("model.pth", into=model, device_map={"embed": 0, "layers": 1})
    """
    from ckptscope.torch_io.placing import parameters_on_meta

    return parameters_on_meta()


@guarded()
def load(
    path: Loadable | None = None,
    device: MapLocation | None = None,
    *,
    map_location: MapLocation | None = None,
    device_map: ModelMap | None = None,
    select: str | None = None,
    into: torch.nn.Module | None = None,
    prefix: str = "",
    strict: bool = True,
    verify: bool = False,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    encoding: str = "utf-8",
    pickle_module: None = None,
    f: Loadable | None = None,
) -> Any:
    """Loads a checkpoint as `torch.load(..., weights_only=True)` does, but faster, and never runs its code.

    Args:
        path: A file, a sharded or distributed folder, a URL, or an open binary file that can seek.
            An open file is read from its position, left after the save that was read, and never closed.
        device: One device for everything but what only works on the CPU, such as RNG state and an
            optimizer's step counts. A dict, a function or "meta" here is taken as `map_location`.
        map_location: As in `torch.load`: a device, a dict from saved devices to new ones, or a function
            of a storage and its saved device. It moves RNG state and step counts too. "meta" reads no data.
        device_map: As in accelerate: a device for each module or tensor, by its dotted name, with "" for the rest.
            A number is that GPU. What is no part of the weights goes to the CPU, unless the map covers it.
        select: The dotted name of a subtree, or a prefix of keys, which is removed. Nothing else is read.
        into: A model to fill in place, on the devices where it is. With `device_map` it is put on those
            devices first, and may have been built under `empty_weights()`.
        prefix: With `into`, the part of the file (or of `select`) that holds the model's keys.
        strict: With `into`, whether a missing or unexpected tensor is an error.
        verify: Whether to check the CRCs first, where the file has any.
        weights_only: True or None. Classes allowed with `torch.serialization.safe_globals` are built.
        mmap: Whether to map CPU tensors rather than read them, where the file is a local zip.
        encoding: That of the strings in a file from Python 2. `select` always reads them as UTF-8.
        pickle_module: Only None, since any other would run code.
        f: torch's name for `path`.

    Returns:
        What was saved, or its selected part. Storages of 1 MiB or more on the CPU cannot be resized.
        With `into`, the model's state dict, with the attributes `missing_keys` and `unexpected_keys`.

    Raises:
        CkptscopeError: The file is damaged, needs a class that is not allowed or a device that is
            missing, or does not fit the model. Its subclass `UsageError` is for a wrong argument.

    Example:
        >>> weights = ckptscope.load("training.pth", map_location="cpu", select="state_dict")
        >>> ckptscope.load("training.pth", select="state_dict", into=model, strict=False).missing_keys
        ['head.weight', 'head.bias']
    """
    # Late, so that `from ckptscope import *` needs no torch.
    import torch

    from ckptscope.torch_io import fast_load, fill
    from ckptscope.torch_io.destinations import Destination, device_map_of

    file = _the_file(path, f)
    _refuse_code(weights_only, pickle_module)
    _check_encoding(encoding)
    if not isinstance(select, str | None):
        raise UsageError("select= takes one dotted name, such as 'state_dict' or 'optimizer.state'.")
    if device_map is not None and (device is not None or map_location is not None):
        raise UsageError("device_map says where everything goes; give no device or map_location with it.")
    devices = None if device_map is None else device_map_of(device_map)
    if into is not None:
        if device is not None or map_location is not None or not isinstance(into, torch.nn.Module):
            raise UsageError(
                "into= takes an nn.Module and fills it where it is; move it first, and pass no device or map_location."
            )
        return fill.fill(
            file, into, select=select or "", prefix=prefix, strict=strict, verify=verify, device_map=devices
        )
    if prefix or not strict:
        raise UsageError("prefix= and strict= say how to fill a model; give one with into=, or use select=.")
    destination = Destination(device_map=devices) if devices else Destination.of(device, map_location)
    options = fast_load.Options(destination, select=select or "", verify=verify, mmap=bool(mmap), encoding=encoding)
    return fast_load.load(file, options)
