"""Builds the user's model without memory or a GPU, and lists what it would and would not save."""

from __future__ import annotations

import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ckptscope.errors import CkptscopeError
from ckptscope.model_spec import ModelSpec
from ckptscope.worker.observation import held_tensors
from ckptscope.worker.user_model import import_builder

_MOVES = ("cuda", "xpu", "to", "cpu")
_READS: dict[str, Any] = {"item": 0, "__float__": 0.0, "__int__": 0, "__index__": 0, "__bool__": False}
# Constructors read these back, as in a schedule of drop rates, and they are small.
_KEPT_REAL = ("linspace", "logspace")
_TO_THE_CPU = re.compile(r"""\.cpu\(\)|\.to\((device=)?(torch\.device\()?["']cpu["']\)""")
_COMPUTED_FROM = ("_orig", "_g", "_v")


class _Origin(NamedTuple):
    """The line that turned a parameter into a plain tensor. `latent` if it does so only on a GPU."""

    tensor: torch.Tensor
    place: str
    line: str
    latent: bool


class _NoMemory(TorchFunctionMode):
    """Keeps every tensor on meta, while making a move behave as it would on a machine with a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[int, _Origin] = {}

    def _note(self, result: torch.Tensor, latent: bool) -> None:
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__", "").startswith(("ckptscope.", "torch.utils._device", "torch.overrides")):
            frame = frame.f_back
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        by_torch = frame.f_globals.get("__name__", "").startswith("torch.")
        names_cpu = _TO_THE_CPU.search(line)
        if not by_torch and not (latent and names_cpu):
            self.origins[id(result)] = _Origin(result, f"{frame.f_code.co_filename}:{frame.f_lineno}", line, latent)

    def _move(self, name: str, tensor: torch.Tensor, args: Any, kwargs: Any) -> torch.Tensor:
        device, dtype = (name, None) if name != "to" else torch._C._nn._parse_to(*args, **kwargs)[:2]
        leaves_cpu = device is not None and str(device).partition(":")[0] not in ("cpu", "meta")
        result = tensor.to(dtype) if dtype else tensor
        result = result.to("meta").clone() if leaves_cpu else result
        if isinstance(tensor, torch.nn.Parameter) and (result is not tensor or device is not None):
            self._note(result, latent=result is tensor)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if first is not None and name in _MOVES:
            kwargs.pop("copy", None)
            return self._move(name, first, args[1:], kwargs)
        if first is not None and first.is_meta and name in _READS:
            return _READS[name]
        if name in _KEPT_REAL or kwargs.get("device") is not None:
            kwargs["device"] = "cpu" if name in _KEPT_REAL else "meta"
        elif any(isinstance(a, torch.Tensor) and a.is_meta for a in args) and name not in ("__set__", "__get__"):
            args = [a.to("meta") if isinstance(a, torch.Tensor) and not a.is_meta else a for a in args]
        result = func(*args, **kwargs)
        if (
            isinstance(first, torch.nn.Parameter)
            and name in ("half", "double", "bfloat16", "float")
            and result is not first
        ):
            self._note(result, latent=False)
        return result


def _unregistered(model: torch.nn.Module, origins: dict[int, _Origin]) -> Iterator[dict[str, Any]]:
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    for path, module in model.named_modules():
        held = held_tensors(module)
        for attribute, tensor in [*held, *module.named_parameters(recurse=False)]:
            origin = origins.get(id(tensor))
            is_latent = bool(origin and origin.latent and attribute in module._parameters)
            is_computed = any(attribute + suffix in module._parameters for suffix in _COMPUTED_FROM)
            if is_latent or not (id(tensor) in registered or is_computed):
                yield {
                    "name": f"{path}.{attribute}".lstrip("."),
                    "attribute": attribute,
                    "cause": "latent"
                    if is_latent
                    else "moved"
                    if origin
                    else "container"
                    if "[" in attribute
                    else "plain",
                    "trainable": tensor.requires_grad,
                    "place": origin.place if origin else "",
                    "line": origin.line if origin else "",
                }


def main(request: dict[str, Any], _channel: object) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    spec, mode = ModelSpec(*request["model"]), _NoMemory()
    with mode:
        builder = import_builder(spec)
    try:
        with torch.device("meta"), mode:
            model = eval(spec.call, {spec.name: builder})
    except Exception as error:
        raise CkptscopeError(
            f"{spec.call} failed ({type(error).__name__}: {error}); give it the arguments that it needs, as in "
            "net.py:Net(3), or name a function that builds it."
        ) from error
    if not isinstance(model, torch.nn.Module):
        raise CkptscopeError(f"{spec.call} returned a {type(model).__name__}; name something that builds an nn.Module.")
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, torch.Tensor)}
    shapes = {k: None if torch.nn.parameter.is_lazy(v) else list(v.shape) for k, v in state.items()}
    return {"shapes": shapes, "unregistered": list(_unregistered(model, mode.origins))}
