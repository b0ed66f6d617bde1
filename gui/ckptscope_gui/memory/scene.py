"""All that the picture of one run shows, worked out before anything is drawn."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ckptscope.loading.lessons import is_stranded
from ckptscope.loading.results import StepResult
from ckptscope.loading.steps import START_DEVICE
from ckptscope.model.devices import is_accelerator
from ckptscope_gui.memory.board import Entry
from ckptscope_gui.memory.columns import Axis, Column, Ruler, columns_of
from ckptscope_gui.memory.traces import MAPPED_NOISE_BYTES, Point, brief_bytes, round_top

Place = Literal["disk", "host", "gpu"]
# A capacity further above the curves than this would flatten them, so it is drawn off the scale.
_ROOM_FOR_CAPACITY = 3
# Any line of a script may read a little, as when torch imports a part of itself.
_READ_NOISE_BYTES = 1 << 20


class Arrow(NamedTuple):
    """Bytes that a step moved. `words` follow the size, or the one `word` where there is less room."""

    source: Place
    target: Place
    size: int
    words: str
    word: str
    is_waste: bool = False
    # The GPUs at its end, where each has a lane.
    gpus: tuple[str, ...] = ()


class Chip(NamedTuple):
    """Where the model or the dict is after a step."""

    place: Place
    text: str
    tone: Literal["plain", "empty", "waste"] = "plain"
    gpu: str | None = None


class GpuLane(NamedTuple):
    """The lane of one GPU, or with no `device`, the only lane. `capacity` is the room that it had."""

    device: str | None
    capacity: int | None


class Scene:
    """`ghost` is the pinned run, which is drawn behind on the same scales: by step, as its peaks alone."""

    def __init__(self, entry: Entry, ghost: Entry | None, axis: Axis) -> None:
        self.entry, self.comparison = entry, entry.group.comparison
        self.ghost = None if ghost is entry else ghost
        drawn = [entry, self.ghost] if self.ghost else [entry]
        # A prediction has no times.
        self.axis: Axis = "step" if any(each.is_predicted for each in drawn) else axis
        seconds = max(each.trace.seconds for each in drawn)
        self.columns = columns_of(entry)
        self.ruler = Ruler(self.columns, self.axis, seconds)
        self.has_gpu = self.comparison.uses_gpu or any(each.trace.uses_gpu for each in drawn)
        self.gpu_lanes = [GpuLane(None, self.comparison.device_free_bytes)]
        if len(entry.gpus) > 1:
            self.gpu_lanes = [GpuLane(device, entry.room_on(device)) for device in entry.gpus]
        most = max(each.most_bytes for each in (*entry.group.entries, *drawn))
        near = [
            lane.capacity for lane in self.gpu_lanes if lane.capacity and lane.capacity <= _ROOM_FOR_CAPACITY * most
        ]
        self.top_bytes = round_top(max([most, *near]) * 1.05)

    def capacity_label(self, lane: GpuLane) -> str:
        device = lane.device or next(iter(self.comparison.gpus), self.comparison.device)
        room = f"{brief_bytes(lane.capacity)} free on {device}"
        if self.comparison.plan:
            room = f"{device} may hold {brief_bytes(lane.capacity)}"
        elif self.comparison.predicted:
            room = f"{device} holds {brief_bytes(lane.capacity)}"
        return room if (lane.capacity or 0) <= self.top_bytes else f"↑ {room}"

    def fullest_lane(self, points: Sequence[Point]) -> GpuLane:
        """The GPU that came nearest to its capacity in these moments, or went furthest over it."""

        def share(lane: GpuLane) -> float:
            return max((point.on(lane.device).reserved for point in points), default=0) / (lane.capacity or math.inf)

        return max(self.gpu_lanes, key=share)

    def _gpus_holding(self, step: StepResult | None) -> dict[str, int]:
        """The bytes in each named lane after a step, without the lanes that are empty."""
        named = {lane.device for lane in self.gpu_lanes}
        usages = step.devices.items() if step else ()
        return {device: usage.allocated for device, usage in usages if usage.allocated and device in named}

    @property
    def stop_label(self) -> str:
        """What is written at the mark in the column where the run stopped."""
        if self.entry.is_predicted:
            return "would fail here" if self.entry.run.status == "failed" else "would run out here"
        return f"{self.entry.run.status} here"

    def _read_from_the_file(self, step: StepResult, earlier: Sequence[StepResult]) -> int:
        """A step that does not name the file reads it only by touching mapped pages."""
        if self.entry.script:
            return step.read_bytes if step.read_bytes >= _READ_NOISE_BYTES else 0
        if self.entry.is_predicted or re.search(r"\((path|shard)\b", step.code):
            return step.read_bytes
        if step.name == START_DEVICE.name:
            return 0
        touched = (step.mapped_bytes or 0) - ((earlier[-1].mapped_bytes or 0) if earlier else 0)
        return touched if touched >= max(MAPPED_NOISE_BYTES, self.comparison.weights_bytes // 10) else 0

    def arrows(self, column: Column) -> list[Arrow]:
        if not (step := column.result):
            return []
        earlier = [each.result for each in self.columns[: self.columns.index(column)] if each.result]
        arrows = []
        if read := self._read_from_the_file(step, earlier):
            arrows.append(Arrow("disk", "host", read, "read", "read"))
        if step.host_to_device_bytes:
            # A script may be sending something else this time, such as an optimizer's state.
            again = not self.entry.script and any(each.host_to_device_bytes for each in earlier)
            before = self._gpus_holding(earlier[-1] if earlier else None)
            grew = tuple(gpu for gpu, size in self._gpus_holding(step).items() if size > before.get(gpu, 0))
            words, word = ("to the GPU again", "again") if again else ("to the GPU", "sent")
            if len(grew) > 1:
                words = words.replace("GPU", "GPUs")
            arrows.append(Arrow("host", "gpu", step.host_to_device_bytes, words, word, is_waste=again, gpus=grew))
        if step.device_to_host_bytes:
            holders = tuple(self._gpus_holding(earlier[-1] if earlier else step))
            size = step.device_to_host_bytes
            is_waste = not self.entry.script or bool(column.findings)
            arrows.append(Arrow("gpu", "host", size, "back to the host", "back", is_waste=is_waste, gpus=holders))
        return arrows

    def _chips_on(self, device: str | None, step: StepResult, chip: Chip) -> list[Chip]:
        """A copy of `chip` for each lane that `device` stands for."""
        if device is None:
            return []
        if device != "mixed":
            return [chip._replace(place="gpu", gpu=device) if is_accelerator(device) else chip]
        on_gpus = [chip._replace(place="gpu", gpu=gpu) for gpu in self._gpus_holding(step)]
        planned = set(self.entry.run.device_map.values())
        # With several GPUs in use, "mixed" does not say that any part is on the host.
        if len(on_gpus) > 1 and "cpu" not in planned:
            return on_gpus
        return [chip, *(on_gpus or [chip._replace(place="gpu")])]

    def chips(self, column: Column) -> list[Chip]:
        if not (step := column.result) or column.is_aside or column.state == "stopped":
            return []
        is_last = column is [each for each in self.columns if not each.is_aside][-1]
        if step.model_device == "meta":
            chips = [Chip("host", "model on meta: no data", "empty")]
        elif "model-on-host" in column.findings or (is_last and is_stranded(self.entry.run, self.comparison)):
            chips = self._chips_on(step.model_device, step, Chip("host", "model stays here", "waste"))
        else:
            chips = self._chips_on(step.model_device, step, Chip("host", "model"))
        return chips + self._chips_on(step.state_dict_device, step, Chip("host", "state"))
