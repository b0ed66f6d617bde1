"""All that a worker and its parent say to each other. Both sides import this, so it needs no torch."""

from __future__ import annotations

import json
import typing
from dataclasses import dataclass
from typing import Literal

from ckptscope.base import codec
from ckptscope.base.errors import Failure
from ckptscope.model.contents.key_edits import Rename
from ckptscope.model.contents.key_fit import Fit, Wanted
from ckptscope.model.contents.saved_state import SavedState
from ckptscope.model.dtypes import ITEM_BYTES
from ckptscope.model.model_spec import ModelSpec
from ckptscope.model.pretrained import Pretrained, PretrainedFit
from ckptscope.worker.trace_messages import TraceReply, TraceRequest

# What stands between the loader and any code in the file.
Guard = Literal[
    "weights-only",
    "stand-ins",
    "stand-ins-in-pickle",
    "checked-script",
    "trusted",
    "trusted-script",
]
# Why `state_dict()` misses a tensor. `latent` is `moved`, but only on a machine with a GPU.
Cause = Literal["moved", "latent", "container", "plain"]


@dataclass(frozen=True)
class ListDevices:
    """Asks for a `DeviceList`."""


@dataclass(frozen=True)
class FoundDevice:
    """`has_kernels` is False for a GPU that this build of torch has no code for."""

    name: str
    title: str
    free: int | None
    total: int | None
    uuid: str | None = None
    has_kernels: bool = True


@dataclass(frozen=True)
class DeviceList:
    """The accelerators that this torch, in this interpreter, can use.

    `built_for` is the kind of accelerator that torch was built for, if any, and `toolkit` is its version.
    `complaint` is what torch said as it looked, and `visible` is CUDA_VISIBLE_DEVICES as the worker has it.
    """

    devices: tuple[FoundDevice, ...]
    torch: str
    python: str
    python_version: str = ""
    built_for: str = ""
    toolkit: str = ""
    complaint: str = ""
    visible: str | None = None
    dtypes: tuple[str, ...] = ()


@dataclass(frozen=True)
class InspectModel:
    """Asks for a `BuiltModel`, into which the best fitting of `states` is loaded."""

    spec: ModelSpec
    states: tuple[SavedState, ...]


@dataclass(frozen=True)
class UnregisteredTensor:
    """A tensor that a model holds but never saves. `place` and `line` show the cause, if known."""

    name: str
    attribute: str
    cause: Cause
    trainable: bool
    place: str = ""
    line: str = ""


@dataclass(frozen=True)
class Parameter:
    """One of `model.parameters()`. A lazy one has no shape."""

    name: str
    shape: tuple[int, ...] | None
    trainable: bool


@dataclass(frozen=True)
class ModelTensor:
    """A parameter or a buffer, with each of its names. `floats` counts its elements, if a cast would change them."""

    names: tuple[str, ...]
    nbytes: int
    floats: int

    def bytes_as(self, dtype: str) -> int:
        """Its size after `model.to(dtype)`. An empty `dtype` is no cast."""
        return self.floats * ITEM_BYTES[dtype] if dtype and self.floats else self.nbytes


@dataclass(frozen=True)
class ModelMemory:
    """The bytes of each tensor, in the order in which they are `built`, and in which `Module.to` has them `moved`.

    `ties` are those that `assign=True` would split, and `never_saved` is what it would leave on meta.
    `tensors` are its parameters and then its buffers, and `whole` the modules that it says must stay on one device.
    """

    built: tuple[int, ...]
    moved: tuple[int, ...]
    ties: tuple[tuple[str, ...], ...]
    never_saved: tuple[str, ...]
    tensors: tuple[ModelTensor, ...] = ()
    whole: tuple[str, ...] = ()


@dataclass(frozen=True)
class BuiltModel:
    """What the user's model would save, and what its `load_state_dict` makes of the file."""

    wanted: Wanted
    fit: Fit
    memory: ModelMemory
    parameters: tuple[Parameter, ...]
    unregistered: tuple[UnregisteredTensor, ...]
    # The constructor read a tensor's value, and was given zero.
    made_up_values: bool
    # For a config's model: the spec with its call filled in, and what from_pretrained does, if it reads this file.
    spec: ModelSpec | None = None
    pretrained_fit: PretrainedFit | None = None


@dataclass(frozen=True)
class Block:
    """Lines of Python that are run and measured as one step."""

    name: str
    code: str


@dataclass(frozen=True)
class Program:
    """The code to measure. Its imports run before the baseline, and its steps leave a `model`."""

    imports: tuple[str, ...]
    variables: dict[str, str | tuple[str, ...] | dict[str, str]]
    steps: tuple[Block, ...]
    # Runs first, but only if there is a device to watch.
    device_start: Block


@dataclass(frozen=True)
class Weights:
    """Where the model's tensors are in a file: under `select`, less `wrapper` on each name, and then renamed."""

    path: str
    alone: bool
    select: str
    wrapper: str
    renames: tuple[Rename, ...] = ()


@dataclass(frozen=True)
class Measure:
    """Asks for a run, which ends with `RunFinished` or `RunFailed`."""

    program: Program
    weights: Weights
    # None stands for a model that is made from the weights' own names and shapes.
    model: ModelSpec | None
    guard: Guard
    # Whether the program itself fails on a parameter that the file lacks.
    strict: bool
    devices: tuple[str, ...]
    # Watched too, but no error if this machine lacks them.
    devices_if_present: tuple[str, ...]
    # The folder's model, if the program builds it through transformers.
    pretrained: Pretrained | None = None


@dataclass(frozen=True)
class Proceed:
    """Answers `Ready`, `StepEnded` and `Measured`, after which the worker holds still."""


@dataclass(frozen=True)
class Ready:
    """The worker is prepared, so its memory now is the baseline."""

    pid: int
    torch: str


@dataclass(frozen=True)
class DevicesStarted:
    """The driver can now be asked about the GPUs with these UUIDs. `names` are torch's for them, in that order."""

    uuids: tuple[str, ...]
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class DeviceMemory:
    """One device's allocator, in bytes. None where the backend cannot say. A step's end adds the copies so far."""

    allocated: int | None
    reserved: int | None
    peak_allocated: int | None = None
    to_device: int | None = None
    to_host: int | None = None


@dataclass(frozen=True)
class DeviceSample:
    """The watched devices, by name, in the middle of a step."""

    devices: dict[str, DeviceMemory]


@dataclass(frozen=True)
class StepBegan:
    step: Block


@dataclass(frozen=True)
class StepEnded:
    """How a step left things, even if it failed. Bytes copied count from the start of the run."""

    step: Block
    seconds: float
    state_dict_device: str | None
    model_device: str | None
    to_device: int
    to_host: int
    pinned: int | None
    devices: dict[str, DeviceMemory]


@dataclass(frozen=True)
class Measured:
    """The last step is over. Memory used from here on is not the load's."""


@dataclass(frozen=True)
class RunFinished:
    """What the loaded model turned out to be."""

    fingerprint: str
    split_ties: tuple[tuple[str, ...], ...]
    left_on_meta: tuple[str, ...]
    not_in_file: tuple[str, ...]
    misplaced: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunFailed:
    """This program raised, though another may work. A bare `Failure` is the worker's own."""

    failure: Failure


Request = ListDevices | InspectModel | Measure | Proceed | TraceRequest
RunEvent = Ready | DevicesStarted | DeviceSample | StepBegan | StepEnded | Measured
Reply = DeviceList | BuiltModel | RunEvent | RunFinished | RunFailed | Failure | TraceReply

REQUESTS: tuple[type[Request], ...] = typing.get_args(Request)
REPLIES: tuple[type[Reply], ...] = typing.get_args(Reply)
# Tells our lines from whatever else an interpreter prints as it starts.
LINE_START = b'{"type"'


def to_line(message: Request | Reply) -> bytes:
    return json.dumps(codec.tagged(message)).encode() + b"\n"
