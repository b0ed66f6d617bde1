"""The devices of the machine that the workers run on."""

from __future__ import annotations

import os
import platform

import psutil

from ckptscope.base.errors import Cancelled, CkptscopeError, OutOfResource
from ckptscope.base.jobs import Job
from ckptscope.base.text import counted, format_bytes
from ckptscope.loading.machine_problems import find_problems
from ckptscope.loading.memory.driver import Driver, read_driver
from ckptscope.loading.memory.host import free_host_memory
from ckptscope.loading.results import DeviceInfo, Machine
from ckptscope.loading.worker_process import ask_worker
from ckptscope.worker.messages import DeviceList, FoundDevice, ListDevices

_TOOLKITS = {"": "CPU only", "cuda": "CUDA", "rocm": "ROCm", "mps": "MPS", "xpu": "XPU"}


def _cpu() -> DeviceInfo:
    return DeviceInfo("cpu", "Host memory", free_host_memory())


def _accelerator(found: FoundDevice, answer: DeviceList, driver: Driver) -> DeviceInfo:
    free = found.free
    if free is None and found.uuid:
        free = driver.free_on(found.uuid, answer.visible)
    return DeviceInfo(found.name, found.title, free=free, total=found.total)


def describe_machine(answer: DeviceList, driver: Driver) -> Machine:
    """What torch sees, with what only the driver can say."""
    accelerators = [_accelerator(found, answer, driver) for found in answer.devices]
    return Machine(
        (_cpu(), *accelerators),
        torch=answer.torch,
        python=answer.python,
        python_version=answer.python_version,
        build=f"{_TOOLKITS.get(answer.built_for, answer.built_for)} {answer.toolkit}".strip(),
        driver=driver.description,
        problems=tuple(find_problems(answer, driver)),
        dtypes=answer.dtypes,
    )


def probe_machine(python: str | None, job: Job) -> Machine:
    """Asks a worker in `python` for its devices, and starts none. If it cannot say, the result has the reason."""
    job.begin("Looking for devices")
    try:
        answer = ask_worker(python, ListDevices(), job)
    except (Cancelled, OutOfResource):
        raise
    except CkptscopeError as error:
        return Machine((_cpu(),), problem=str(error), driver=read_driver().description)
    return describe_machine(answer, read_driver())


def describe_hardware(*targets: DeviceInfo | None) -> str:
    """What a run was measured on, for someone who reads its figures elsewhere. It names no host or user."""
    host = [
        f"{platform.system()} {platform.machine()}",
        counted(os.cpu_count() or 1, "CPU core"),
        f"{format_bytes(psutil.virtual_memory().total)} of RAM",
    ]
    gpus = [f"{gpu.title} with {format_bytes(gpu.total)}" if gpu.total else gpu.title for gpu in targets if gpu]
    return ", ".join([*gpus, *host])
