"""What a load or a comparison reports, live and at the end. None always means unknown."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ckptscope.base.codec import RARE
from ckptscope.loading.script import Script, TraceFinding
from ckptscope.model.devices import gpus_of, is_several, kind_of

COMPARISON_VERSION = 1
COMPARISON_KIND = "ckptscope comparison"

Status = Literal["running", "done", "failed", "cancelled", "killed"]
# What a running worker is doing: starting Python, readying the page cache, a step, or checking the weights.
Phase = Literal["starting", "caching", "stepping", "checking"]


@dataclass(frozen=True)
class LoadOptions:
    """What to load, where to, and how to measure it.

    No `strategies` means each that differs for this device, but for those in `without`.
    No `select` means the likeliest weights.

    `device` may list several, as "cuda:0,cuda:1", or "cuda:0,cpu" for one GPU that spills to the host.
    `gpu_sizes` has the bytes of each of those GPUs, or one size for all, and binds a measured run too.
    `gpu_memory` is a size for each that only predictions assume. `dtype` is what the model is cast to.
    """

    device: str = "cpu"
    strategies: tuple[str, ...] = ()
    model: str | None = None
    select: str | None = None
    # As the user gave it. A plan checks that it is a `MapStyle`.
    map_location: str = "string"
    trust: bool = False
    cold: bool = False
    repeat: int = 1
    gpu_memory: int | None = None
    python: str | None = None
    without: tuple[str, ...] = ()
    gpu_sizes: tuple[int, ...] = ()
    dtype: str | None = None


@dataclass(frozen=True)
class DeviceUsage:
    """What one device holds at a moment: in tensors, in the allocator's blocks, and by the driver's count."""

    allocated: int | None = None
    reserved: int | None = None
    driver: int | None = None


@dataclass(frozen=True)
class Sample:
    """A point on a run's curves. Host figures are above the baseline. The GPUs' are the sums of `devices`."""

    time: float
    private: int
    mapped: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    driver: int | None = None
    devices: dict[str, DeviceUsage] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class StepResult:
    """One step of a run. Bytes moved are its own; memory is as it left it."""

    name: str
    code: str
    start: float
    seconds: float
    state_dict_device: str | None
    model_device: str | None
    read_bytes: int
    host_to_device_bytes: int
    device_to_host_bytes: int
    private_bytes: int
    mapped_bytes: int | None
    pinned_bytes: int | None
    allocated_bytes: int | None
    reserved_bytes: int | None
    driver_bytes: int | None
    devices: dict[str, DeviceUsage] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class DevicePeaks:
    """The most that a run held on one device: in tensors, and in the allocator's blocks; and what crossed to it.

    `fits` holds the blocks against `free_bytes`, the room that the device had or was assumed to have.
    """

    peak_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    host_to_device_bytes: int | None = None
    device_to_host_bytes: int | None = None
    free_bytes: int | None = None
    fits: bool | None = None


@dataclass(frozen=True)
class DeviceShare:
    """What a plan gives one device: the tensors, what the allocator reserves for them, and the room that it had."""

    weights_bytes: int
    reserved_bytes: int
    size_bytes: int | None
    blocks: int


@dataclass(frozen=True)
class DevicePlan:
    """A model spread over devices by whole blocks.

    `device_map` goes by the model's names, as accelerate and `from_pretrained` take it. `file_map` says the same
    by the file's full dotted names, for `remap`. In both, a key stands for all that lies under it.
    `shares` has each GPU, and then "cpu" if anything is left there.
    """

    device_map: dict[str, str] = field(hash=False)
    file_map: dict[str, str] = field(hash=False)
    shares: dict[str, DeviceShare] = field(hash=False)


@dataclass(frozen=True)
class Run:
    """One strategy's load, measured or predicted. With repeats, it is the one of median time.

    Starting the device is in `steps` and `samples`, and in the `start_` figures, but not in `seconds` or the
    host's peaks: it costs every strategy the same.
    """

    strategy: str
    title: str
    status: Status
    code: str = ""
    message: str = ""
    details: str = ""
    seconds: float | None = None
    repeat_seconds: tuple[float, ...] = ()
    peak_host_bytes: int | None = None
    peak_mapped_bytes: int | None = None
    peak_device_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    host_to_device_bytes: int | None = None
    device_to_host_bytes: int | None = None
    state_dict_device: str | None = None
    model_device: str | None = None
    cache: str = ""
    torch: str = ""
    fingerprint: str = ""
    split_ties: tuple[tuple[str, ...], ...] = ()
    left_on_meta: tuple[str, ...] = ()
    not_in_file: tuple[str, ...] = ()
    assigns: bool = False
    file_backed: bool = False
    fits: bool | None = None
    steps: tuple[StepResult, ...] = ()
    samples: tuple[Sample, ...] = ()
    # Each accelerator's own peaks, by name. The peaks above are of all together.
    devices: dict[str, DevicePeaks] = field(default_factory=dict, hash=False)
    start_seconds: float | None = None
    start_host_bytes: int | None = None
    start_mapped_bytes: int | None = None
    needs_ckptscope: bool = False
    # Where the run is to put each part of the model. With one target, that is {"": target}.
    device_map: dict[str, str] = field(default_factory=dict, hash=False)
    # The tensors that a run over several devices left elsewhere than its map says.
    misplaced: tuple[str, ...] = ()
    needs_transformers: bool = False
    # The rest is only for the user's own code. `last_step` names the line at which it failed or was stopped, and
    # `output` is the end of what it printed.
    script: Script | None = field(default=None, metadata=RARE)
    findings: tuple[TraceFinding, ...] = ()
    last_step: str = field(default="", metadata=RARE)
    notes: tuple[str, ...] = field(default=(), metadata=RARE)
    output: str = field(default="", metadata=RARE)

    @property
    def needs(self) -> str:
        """The package that does the loading, if that is not torch."""
        if self.needs_transformers:
            return "transformers"
        return "ckptscope" if self.needs_ckptscope else ""

    def is_on(self, target: str) -> bool:
        """Whether the model ended on `target`; or, where that lists several devices, as the map says."""
        if is_several(target):
            return bool(self.device_map) and self.model_device is not None and not self.misplaced
        return self.model_device == target

    @property
    def used_gpus(self) -> tuple[str, ...]:
        """The accelerators on which it held anything."""
        return tuple(name for name, peaks in self.devices.items() if peaks.peak_bytes)


@dataclass(frozen=True)
class Comparison:
    """The runs of one file to one target, and which to use. Encoded, it is the `--json` output.

    `skipped` gives the reason for each strategy that was left out. A prediction has no times.
    `recommended` is the best of all, and `recommended_plain` the best that needs only torch.
    `device_free_bytes` is the room that the target had, or was assumed to have; that of several is summed.
    `plan` is there when `device` lists several. `advice` says what would fit, when the GPUs cannot hold the model;
    `verdict` ends with those sentences. With a `dtype`, `weights_bytes` is the size after the cast.
    """

    kind: str = field(default=COMPARISON_KIND, kw_only=True)
    file: str
    device: str
    weights: str
    weights_bytes: int
    runs: tuple[Run, ...]
    verdict: str
    recommended: str | None = None
    same_weights: bool | None = None
    skipped: dict[str, str] | None = None
    notes: tuple[str, ...] = ()
    predicted: bool = False
    version: int = COMPARISON_VERSION
    recommended_plain: str | None = None
    device_free_bytes: int | None = None
    hardware: str = ""
    dtype: str | None = None
    plan: DevicePlan | None = None
    advice: tuple[str, ...] = ()

    @property
    def gpus(self) -> tuple[str, ...]:
        """The accelerators that `device` names."""
        return gpus_of(self.device)

    @property
    def uses_gpu(self) -> bool:
        return self.device != "cpu" or any(run.peak_device_bytes for run in self.runs)


@dataclass(frozen=True)
class RunUpdate:
    """An event: the run at `position` so far. While it is running, `run.samples` holds only the new ones.

    `step` names the step that is running, in the `stepping` phase.
    """

    position: int
    run: Run
    restarted: bool = False
    phase: Phase = "starting"
    step: str = ""


@dataclass(frozen=True)
class DeviceInfo:
    """A device that a model can be loaded to, with its memory in bytes."""

    name: str
    title: str
    free: int | None
    total: int | None = None


@dataclass(frozen=True)
class MachineProblem:
    """Something that keeps this machine from being used in full. `title` names it in a few words.

    `hides_gpu` says that there is an NVIDIA GPU, which torch cannot use until this is cured.
    """

    code: str
    title: str
    message: str
    cure: str
    hides_gpu: bool = False


@dataclass(frozen=True)
class Machine:
    """A worker's devices, CPU first. `problem` says why torch could not be asked for others.

    `build` is what torch was built for, as "CUDA 13.0", and `driver` describes NVIDIA's, if there is one.
    """

    devices: tuple[DeviceInfo, ...]
    torch: str = ""
    python: str = ""
    problem: str = ""
    python_version: str = ""
    build: str = ""
    driver: str = ""
    problems: tuple[MachineProblem, ...] = ()
    # The names of this torch's dtypes, or none if it could not be asked.
    dtypes: tuple[str, ...] = ()

    def why_no(self, device: str) -> MachineProblem | None:
        """What keeps torch from a CUDA device, where it sees none at all."""
        if kind_of(device) != "cuda" or any(kind_of(found.name) == "cuda" for found in self.devices):
            return None
        return next(iter(self.problems), None)

    def find(self, name: str) -> DeviceInfo | None:
        return next((device for device in self.devices if device.name == name), None)
