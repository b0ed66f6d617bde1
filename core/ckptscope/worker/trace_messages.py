"""What a worker and its parent say to each other about a traced script. Like `messages`, it needs no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ckptscope.base.errors import Failure

MistakeCode = Literal["round-trip", "model-on-host", "double-copy", "dict-kept", "other-device"]
# What a module's unregistered attribute holds: a parameter that was moved or cast, or one of the others.
Holding = Literal["moved", "trainable", "constant", "modules", "parameters", "tensors"]


@dataclass(frozen=True)
class TraceScript:
    """Asks for a script to be run, which ends with `ScriptEnded`.

    `text` stands in for the file's contents, and `slate` names the file that both sides map. With `variables`,
    the script starts as a strategy does: with those names, with torch imported, and with `device` started.
    """

    file: str
    text: str | None
    arguments: tuple[str, ...]
    variables: dict[str, str]
    to_end: bool
    slate: str


@dataclass(frozen=True)
class AskHost:
    """Asks the parent for `HostFigures`, on a system where the worker cannot read its own."""


@dataclass(frozen=True)
class HostFigures:
    """A process's memory, and all that it has read so far, in bytes."""

    private: int
    mapped: int | None
    read: int


@dataclass(frozen=True)
class ScriptBegan:
    """The baseline has been taken. Starting the device before that cost `start_seconds`."""

    pid: int
    start_seconds: float | None = None
    start_host_bytes: int | None = None


@dataclass(frozen=True)
class TorchImported:
    version: str


@dataclass(frozen=True)
class Statement:
    """A statement of the user's, sent when it is first reached. Other messages name it by `number`."""

    number: int
    file: str
    line: int
    code: str
    function: str


@dataclass(frozen=True)
class DeviceCost:
    """What a statement added to one device, the most that was there meanwhile, and what it left there."""

    change: int
    peak: int
    allocated: int
    reserved: int | None


@dataclass(frozen=True)
class Cost:
    """All that a statement has cost so far, or all that the imports under it have.

    `is_notable` marks one that read a checkpoint or filled a model, however small.
    """

    statement: int
    is_import: bool = False
    is_notable: bool = False
    start: float = 0.0
    end: float = 0.0
    seconds: float = 0.0
    read: int = 0
    to_device: int = 0
    to_host: int = 0
    host_change: int = 0
    host_peak: int = 0
    private: int = 0
    mapped: int | None = None
    devices: dict[str, DeviceCost] = field(default_factory=dict)
    state_dict_device: str | None = None
    model_device: str | None = None


@dataclass(frozen=True)
class Costs:
    """The costs that have changed, at `time` on the script's clock, and the memory that is held then."""

    costs: tuple[Cost, ...]
    time: float
    private: int
    mapped: int | None
    allocated: dict[str, int]
    reserved: dict[str, int | None]


@dataclass(frozen=True)
class Mistake:
    """Something that happened to `size` bytes of a checkpoint, which the statement `landed` put on `device`.

    `used` is the statement that took them from there. `model` is the class that they were for, which is on
    `model_devices`, and which took the checkpoint's own tensors if `is_assigned`.
    """

    code: MistakeCode
    size: int
    device: str
    landed: int
    used: int | None = None
    model: str = ""
    model_devices: tuple[str, ...] = ()
    is_assigned: bool = False


@dataclass(frozen=True)
class LooseTensor:
    """An attribute, set by `statement` on modules of the class `owner`, whose tensors `state_dict()` misses."""

    statement: int
    owner: str
    attribute: str
    holding: Holding
    size: int
    is_dict: bool = False


@dataclass(frozen=True)
class SeenModel:
    """A model that the script had, with its bytes on each device."""

    name: str
    devices: dict[str, int]


@dataclass(frozen=True)
class Observations:
    """What became of the script's checkpoints and models. Each replaces the last."""

    mistakes: tuple[Mistake, ...] = ()
    loose: tuple[LooseTensor, ...] = ()
    models: tuple[SeenModel, ...] = ()
    has_loaded: bool = False


@dataclass(frozen=True)
class ScriptEnded:
    """How the script ended, and at which statement. `gaps` says what could not be watched."""

    at_forward: bool = False
    statement: int | None = None
    exit_code: int | None = None
    failure: Failure | None = None
    gaps: tuple[str, ...] = ()


TraceRequest = TraceScript | HostFigures
TraceReply = AskHost | ScriptBegan | TorchImported | Statement | Costs | Observations | ScriptEnded
