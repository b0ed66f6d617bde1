"""A trace as a `Run`, to stand in a row beside the strategies."""

from __future__ import annotations

import os

from ckptscope.loading.results import DeviceUsage, Run, StepResult
from ckptscope.loading.script import place_of as place_of
from ckptscope.loading.tracing.results import SNIPPET, Trace, TraceStep


def _step_result(step: TraceStep, script: str) -> StepResult:
    devices = step.devices.values()
    return StepResult(
        name=place_of(step.file, step.line, script),
        code=step.code,
        # A statement that calls the user's own functions starts before them, but does its own work after.
        start=max(0.0, step.end - step.seconds),
        seconds=step.seconds,
        state_dict_device=step.state_dict_device,
        model_device=step.model_device,
        read_bytes=step.read_bytes,
        host_to_device_bytes=step.host_to_device_bytes,
        device_to_host_bytes=step.device_to_host_bytes,
        private_bytes=step.private_bytes,
        mapped_bytes=step.mapped_bytes,
        pinned_bytes=None,
        allocated_bytes=sum(device.allocated_bytes for device in devices),
        reserved_bytes=sum(device.reserved_bytes or 0 for device in devices),
        driver_bytes=None,
        devices={name: DeviceUsage(each.allocated_bytes, each.reserved_bytes) for name, each in step.devices.items()},
    )


def as_run(trace: Trace, name: str = "") -> Run:
    """`name` takes the place of a strategy's, and is by default the script's."""
    name = name or ("my-code" if trace.script == SNIPPET else os.path.basename(trace.script))
    latest_first = sorted(trace.steps, key=lambda step: step.end, reverse=True)
    return Run(
        strategy=name,
        title="My code" if trace.script == SNIPPET else os.path.basename(trace.script),
        status=trace.status,
        code="\n".join(step.code for step in trace.steps),
        message="" if trace.status == "done" else trace.message,
        details=trace.details,
        seconds=trace.seconds if trace.status == "done" else None,
        peak_host_bytes=trace.peak_host_bytes,
        peak_mapped_bytes=trace.peak_mapped_bytes,
        peak_device_bytes=trace.peak_device_bytes,
        peak_reserved_bytes=trace.peak_reserved_bytes,
        host_to_device_bytes=trace.host_to_device_bytes,
        device_to_host_bytes=trace.device_to_host_bytes,
        state_dict_device=next((step.state_dict_device for step in latest_first if step.state_dict_device), None),
        model_device=next((step.model_device for step in latest_first if step.model_device), None),
        cache=trace.cache,
        torch=trace.torch,
        steps=tuple(_step_result(step, trace.script) for step in sorted(trace.steps, key=lambda step: step.end)),
        samples=trace.samples,
        devices=trace.devices,
        start_seconds=trace.start_seconds,
        start_host_bytes=trace.start_host_bytes,
    )
