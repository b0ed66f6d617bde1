"""Lists the devices that this interpreter's torch can use, without starting a context on any."""

from __future__ import annotations

import os
import platform
import re
import sys
import warnings

import torch

from ckptscope.torch_io.accelerators import Accelerator, available, built_kind
from ckptscope.worker.messages import DeviceList, FoundDevice


def _build() -> tuple[str, str]:
    """The kind of accelerator that torch was built for, and its toolkit's version."""
    # ROCm's devices are called cuda too.
    if torch.version.hip:
        return "rocm", torch.version.hip
    if torch.version.cuda:
        return "cuda", torch.version.cuda
    return built_kind(), ""


def runs_on(architectures: list[str], major: int, minor: int) -> bool:
    """Machine code (sm_86) serves later GPUs of its own generation, and PTX (compute_86) serves all later ones."""
    for architecture in architectures:
        if match := re.match(r"(sm|compute)_(\d+)(\d)", architecture):
            built = int(match[2]), int(match[3])
            if built <= (major, minor) and (match[1] == "compute" or built[0] == major):
                return True
    return not architectures


def _describe(accelerator: Accelerator, built_for: str) -> FoundDevice:
    free, total = accelerator.free_and_total()
    has_kernels = True
    if built_for == "cuda" and total is not None:
        has_kernels = runs_on(torch.cuda.get_arch_list(), *torch.cuda.get_device_capability(accelerator.index))
    return FoundDevice(
        accelerator.name, accelerator.title(), free=free, total=total, uuid=accelerator.uuid(), has_kernels=has_kernels
    )


def list_devices() -> DeviceList:
    # A warning is all that torch gives when a driver is there but will not start.
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        names = available()
    complaint = "" if names or not said else str(said[0].message).partition(" (Triggered internally")[0]
    built_for, toolkit = _build()
    return DeviceList(
        tuple(_describe(Accelerator(name), built_for) for name in names),
        torch=str(torch.__version__),
        python=sys.executable,
        python_version=platform.python_version(),
        built_for=built_for,
        toolkit=toolkit,
        complaint=complaint,
        visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
        dtypes=tuple(name for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
    )
