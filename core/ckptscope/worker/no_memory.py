"""Modes under which a model's constructor runs with no memory and no GPU."""

from __future__ import annotations

import linecache
import math
import re
import sys
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_MOVES = ("cuda", "xpu", "to", "cpu")
_READS: dict[str, Any] = {"item": 0, "__float__": 0.0, "__int__": 0, "__index__": 0}
_READS |= dict.fromkeys(("__bool__", "allclose", "equal"), False)
# Constructors read these back, as in a schedule of drop rates, so small ones are real.
_KEPT_REAL = ("linspace", "logspace", "arange", "tensor", "as_tensor")
_SMALL = 1 << 16
_OLD_CLASS = re.compile(r"torch\.cuda\.(\w+Tensor)")
_TO_THE_CPU = re.compile(r"""\.cpu\(\)|\.to\((device=)?(torch\.device\()?["']cpu["']\)""")


class Origin(NamedTuple):
    """The line that turned a parameter into a plain tensor. `latent` if it does so only on a GPU."""

    tensor: torch.Tensor
    place: str
    line: str
    latent: bool


class _GpuClass:
    """Stands in for `torch.cuda.FloatTensor` and its kin."""

    def __init__(self, cpu_class: Any) -> None:
        self._cpu_class, self.dtype = cpu_class, cpu_class.dtype

    def __call__(self, *args: Any, **_options: Any) -> Any:
        return self._cpu_class(*args)


def _dtype_of_gpu_class(kind: Any = None) -> torch.dtype | None:
    if isinstance(kind, str) and (named := _OLD_CLASS.fullmatch(kind)):
        kind = getattr(torch.cuda, named[1], None)
    return kind.dtype if isinstance(kind, _GpuClass) else None


def pretend_to_have_a_gpu() -> None:
    for name in [
        name for name in vars(torch.cuda) if name.endswith("Tensor") and hasattr(getattr(torch, name, None), "dtype")
    ]:
        if name != "Tensor":
            setattr(torch.cuda, name, _GpuClass(getattr(torch, name)))
    vars(torch.cuda).update(current_device=lambda: 0, set_device=lambda _device: None)


class OldConstructorsOnMeta(TorchDispatchMode):
    """`torch.Tensor(rows, columns)` ignores the default device, and no function mode sees it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_large = func is torch.ops.aten.empty.memory_format and math.prod(args[0]) > _SMALL
        return func(*args, **{**(kwargs or {}), **({"device": torch.device("meta")} if is_large else {})})


class NoMemory(TorchFunctionMode):
    """Keeps every tensor on meta, while making a move behave as it would on a machine with a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[int, Origin] = {}
        self.made_up_values = False

    def _note(self, result: torch.Tensor, latent: bool) -> None:
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__", "").startswith(("ckptscope.", "torch.utils._device", "torch.overrides")):
            frame = frame.f_back
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        by_torch = frame.f_globals.get("__name__", "").startswith("torch.")
        names_cpu = _TO_THE_CPU.search(line)
        if not by_torch and not (latent and names_cpu):
            self.origins[id(result)] = Origin(result, f"{frame.f_code.co_filename}:{frame.f_lineno}", line, latent)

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
        if first is not None and name == "type" and (dtype := _dtype_of_gpu_class(*args[1:2])):
            return self._move("to", first, ("cuda", dtype), {})
        if first is not None and first.is_meta and name in (*_READS, "tolist", "numpy"):
            self.made_up_values = True
            return _READS[name] if name in _READS else func(torch.zeros(first.shape, dtype=first.dtype, device="cpu"))
        if name in _KEPT_REAL:
            on_meta = func(*args, **{**kwargs, "device": "meta"})
            has_values = not any(isinstance(a, torch.Tensor) and a.is_meta for a in tree_leaves(args))
            return func(*args, **{**kwargs, "device": "cpu"}) if has_values and on_meta.numel() <= _SMALL else on_meta
        if name == "__set__" and len(args) == 2 and all(isinstance(a, torch.Tensor) for a in args):
            # `p.data = t` needs both on one kind of device.
            args = [
                args[0],
                args[1] if args[0].is_meta == args[1].is_meta else torch.empty_like(args[1], device=args[0].device),
            ]
        if kwargs.get("device") is not None:
            kwargs["device"] = "meta"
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
