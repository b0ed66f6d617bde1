"""What a trace is asked, and what it reports. None always means unknown."""

from __future__ import annotations

from dataclasses import dataclass, field

from ckptscope.loading.results import DevicePeaks, Sample, Status
from ckptscope.loading.script import SNIPPET as SNIPPET
from ckptscope.loading.script import TraceFinding as TraceFinding


@dataclass(frozen=True)
class TraceOptions:
    """The code to trace: the file `script` with its `args`, or `text`, which with both stands in for that file.

    With a `path`, the code starts as a strategy does: `path`, `folder`, `device` and `torch` are defined, the device
    has been started, and `files` are in the page cache or, if `cold`, out of it.
    """

    script: str = ""
    args: tuple[str, ...] = ()
    text: str | None = None
    path: str | None = None
    device: str = "cpu"
    files: tuple[str, ...] = ()
    cold: bool = False
    to_end: bool = False
    python: str | None = None


@dataclass(frozen=True)
class LineDevice:
    """What a line added to one device's memory, the most that was held while it ran, and what it left."""

    change_bytes: int
    peak_bytes: int
    allocated_bytes: int
    reserved_bytes: int | None = None


@dataclass(frozen=True)
class TraceStep:
    """One statement of the user's, over all the times that it ran, without the user's functions that it called.

    `start` and `end` are on the clock of the trace's samples. `private_bytes` and `mapped_bytes` are the host
    memory that it left, and `host_change_bytes` is what it added.
    """

    file: str
    line: int
    code: str
    function: str = ""
    seconds: float = 0.0
    start: float = 0.0
    end: float = 0.0
    read_bytes: int = 0
    host_to_device_bytes: int = 0
    device_to_host_bytes: int = 0
    host_change_bytes: int = 0
    peak_host_bytes: int = 0
    private_bytes: int = 0
    mapped_bytes: int | None = None
    devices: dict[str, LineDevice] = field(default_factory=dict, hash=False)
    state_dict_device: str | None = None
    model_device: str | None = None


@dataclass(frozen=True)
class TracedModel:
    """A model that the script had: its class's name, and its bytes on each device when it was last seen."""

    name: str
    devices: dict[str, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Trace:
    """What each line of a script cost, and its mistakes. Encoded, it is the `--json` output.

    `steps` has the lines that cost something, in order, and `folded_lines` counts the rest. Imports are in
    `imports` and the `import_` figures alone: not in `seconds`, the peaks or the samples.
    `file` and `line` are where the script was stopped, failed or was killed, and `message` says which.
    """

    script: str
    status: Status
    args: tuple[str, ...] = ()
    message: str = ""
    details: str = ""
    file: str | None = None
    line: int | None = None
    stopped_at_forward: bool = False
    exit_code: int | None = None
    seconds: float = 0.0
    peak_host_bytes: int | None = None
    peak_mapped_bytes: int | None = None
    peak_device_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    host_to_device_bytes: int = 0
    device_to_host_bytes: int = 0
    devices: dict[str, DevicePeaks] = field(default_factory=dict, hash=False)
    steps: tuple[TraceStep, ...] = ()
    folded_lines: int = 0
    imports: tuple[TraceStep, ...] = ()
    import_seconds: float = 0.0
    import_host_bytes: int = 0
    findings: tuple[TraceFinding, ...] = ()
    models: tuple[TracedModel, ...] = ()
    notes: tuple[str, ...] = ()
    samples: tuple[Sample, ...] = ()
    torch: str = ""
    cache: str = ""
    # Only where the device was started before the code, as for a strategy.
    start_seconds: float | None = None
    start_host_bytes: int | None = None


@dataclass(frozen=True)
class ScriptOutput:
    """An event: what the script at `position` has printed, to either stream, since the last one."""

    text: str
    position: int = 0
