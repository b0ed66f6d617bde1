"""Works out each strategy's memory, step by step, from the index alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ckptscope.base.jobs import Job
from ckptscope.base.parsing import collector_paused
from ckptscope.base.text import format_bytes
from ckptscope.loading.advice import ON_TOP, what_would_fit
from ckptscope.loading.allocator import Usage
from ckptscope.loading.candidate import Candidate
from ckptscope.loading.fit import Room, given_sizes
from ckptscope.loading.memory.host import free_host_memory, largest_mapping
from ckptscope.loading.plan import LoadPlan
from ckptscope.loading.results import (
    Comparison,
    DevicePeaks,
    DeviceUsage,
    LoadOptions,
    Machine,
    Run,
    Sample,
    StepResult,
)
from ckptscope.loading.simulation import Simulation, StepCost
from ckptscope.loading.sizes import Sizes
from ckptscope.loading.steps import READ_WEIGHTS, Effect, Step
from ckptscope.loading.verdict import flaws, judged
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.devices import gpus_of, is_several, parse_targets


def _by_device(usage: Mapping[str, Usage], gpus: Sequence[str]) -> dict[str, DeviceUsage]:
    """As in a measured run, the target's `gpus` are listed even if nothing reaches them."""
    every = dict.fromkeys(gpus, Usage(0, 0)) | dict(usage)
    return {name: DeviceUsage(held.allocated, held.reserved) for name, held in sorted(every.items())}


def _step_result(step: Step, number: int, cost: StepCost, after: Simulation, gpus: Sequence[str]) -> StepResult:
    """A prediction has no times, so each step is given one unit."""
    return StepResult(
        name=step.name,
        code=step.code,
        start=number,
        seconds=1,
        state_dict_device=after.state_on,
        model_device=after.model_on,
        read_bytes=cost.read,
        host_to_device_bytes=cost.to_device,
        device_to_host_bytes=cost.to_host,
        private_bytes=after.private,
        mapped_bytes=after.touched,
        pinned_bytes=None,
        allocated_bytes=after.allocated,
        reserved_bytes=after.reserved,
        driver_bytes=None,
        devices=_by_device(after.usage, gpus),
    )


def _step_samples(number: int, cost: StepCost, after: Simulation, gpus: Sequence[str]) -> list[Sample]:
    """The end of a step, after its peak if that was higher."""
    end = Sample(
        time=number + 1,
        private=after.private,
        mapped=after.touched,
        allocated=after.allocated,
        reserved=after.reserved,
        devices=_by_device(after.usage, gpus),
    )
    if (
        cost.peak_private <= after.private
        and cost.peak_mapped <= after.touched
        and cost.peak_allocated <= after.allocated
        and cost.peak_reserved <= after.reserved
    ):
        return [end]
    peak = Sample(
        time=number + 0.5,
        private=cost.peak_private,
        mapped=cost.peak_mapped,
        allocated=cost.peak_allocated,
        reserved=cost.peak_reserved,
        devices=_by_device(cost.device_peaks, gpus),
    )
    return [peak, end]


def _device_peaks(simulation: Simulation, gpus: Sequence[str]) -> dict[str, DevicePeaks]:
    return {
        name: DevicePeaks(
            peak_bytes=peak.allocated,
            peak_reserved_bytes=peak.reserved,
            host_to_device_bytes=simulation.sent[name],
            device_to_host_bytes=simulation.fetched[name],
        )
        for name, peak in _by_device(simulation.device_peaks, gpus).items()
    }


def _too_large_to_map(plan: LoadPlan, candidate: Candidate) -> str:
    """Why the strategy's mapping of the file would be refused, if it would."""
    if not any(effect.mapped for effect in candidate.effects) or (limit := largest_mapping()) is None:
        return ""
    checkpoint = plan.checkpoint
    largest = max(each.size for each in (checkpoint.members.values() if plan.setting.shards else [checkpoint]))
    if largest <= limit:
        return ""
    return f"It maps a file of {format_bytes(largest)}, and this machine's RAM and swap allow {format_bytes(limit)}."


def _predict_run(plan: LoadPlan, candidate: Candidate, sizes: Sizes, room: Room) -> Run:
    if candidate.obstacle:
        return plan.new_run(candidate, "failed")
    if plan.match.misfit:
        return plan.new_run(candidate._replace(obstacle=plan.match.misfit), "failed")
    by_transformers = candidate.does("pretrained")
    if by_transformers and plan.pretrained.failure:
        return replace(plan.new_run(candidate, "failed"), message=plan.pretrained.failure)
    if refusal := _too_large_to_map(plan, candidate):
        return replace(plan.new_run(candidate, "failed"), message=refusal, fits=False)
    simulation, gpus = Simulation(sizes, room.free_on), gpus_of(plan.setting.device)
    steps: list[StepResult] = []
    samples = [Sample(time=0, private=0, mapped=0, allocated=0, reserved=0, devices=_by_device({}, gpus))]
    for number, step in enumerate([*candidate.steps, READ_WEIGHTS]):
        cost = simulation.read_weights() if step is READ_WEIGHTS else simulation.step(step.effects)
        steps.append(_step_result(step, number, cost, simulation, gpus))
        samples += _step_samples(number, cost, simulation, gpus)
    return replace(
        plan.new_run(candidate, "done"),
        peak_host_bytes=max(sample.private for sample in samples),
        peak_mapped_bytes=max(sample.mapped or 0 for sample in samples),
        peak_device_bytes=max(sample.allocated or 0 for sample in samples),
        peak_reserved_bytes=max(sample.reserved or 0 for sample in samples),
        devices=_device_peaks(simulation, gpus),
        host_to_device_bytes=sum(step.host_to_device_bytes for step in steps),
        device_to_host_bytes=sum(step.device_to_host_bytes for step in steps),
        state_dict_device=next((s.state_dict_device for s in reversed(steps) if s.state_dict_device), None),
        model_device=simulation.model_on,
        split_ties=sizes.ties if candidate.assigns and plan.setting.loader != "jit" else (),
        left_on_meta=sizes.never_saved if Effect("build", "meta") in candidate.effects else (),
        not_in_file=plan.pretrained.missing if by_transformers else (),
        steps=tuple(steps),
        samples=tuple(samples),
    )


def _advice(plan: LoadPlan, runs: Sequence[Run], room: Room) -> tuple[str, ...]:
    """What would fit, if the target's GPUs cannot hold the model."""
    device, dtype = plan.setting.device, plan.setting.dtype
    if plan.device_plan:
        is_short = "cpu" in plan.device_plan.shares
    else:
        arrived = [run.devices.get(device) for run in runs if run.status == "done" and run.is_on(device)]
        is_short = bool(arrived) and all(peaks and peaks.fits is False for peaks in arrived)
    sizes = room.to_plan_in() if is_short else {}
    return what_would_fit(plan.layout.spreader, sizes, dtype, may_spill=is_several(device)) if sizes else ()


def predict(checkpoint: Checkpoint, options: LoadOptions, machine: Callable[[], Machine], job: Job) -> Comparison:
    """Each strategy's memory, and whether it fits, without loading anything.

    `machine` is called only to learn of a GPU that `options` does not describe.
    """
    device = parse_targets(options.device)
    room = Room(device, sizes=given_sizes(options), host_free=free_host_memory(), machine=machine)
    if is_several(device):
        options = replace(options, gpu_sizes=tuple(room.to_plan_in().values()))
    plan = LoadPlan(checkpoint, options, job)
    sizes, runs = Sizes(plan), []
    for candidate in plan.candidates:
        job.check()
        with collector_paused():
            predicted = _predict_run(plan, candidate, sizes, room)
        runs.append(room.judge(predicted))
    free = [room.free_on(gpu) for gpu in gpus_of(device)]
    device_free = None if not free or None in free else sum(filter(None, free))
    advice = _advice(plan, runs, room)
    notes = [f"{run.strategy}: {flaw}" for run in runs for flaw in flaws(run)]
    if len(free) > 1 and device_free is None:
        notes.append("The GPUs are taken to be alike. To see what fits, give their sizes.")
    elif free and device_free is None:
        notes.append("To see what fits, give the GPU's size.")
    if plan.device_plan and not advice:
        notes.append(ON_TOP)
    if device != "cpu":
        notes.append("The GPU's context, often several hundred MiB on both the GPU and the host, is not included.")
    comparison = Comparison(
        file=checkpoint.name,
        device=device,
        weights=plan.setting.select,
        weights_bytes=plan.weights_bytes,
        runs=tuple(runs),
        verdict="",
        skipped=plan.skipped,
        notes=(*notes, *plan.notes()),
        predicted=True,
        device_free_bytes=device_free,
        dtype=plan.setting.dtype or None,
        plan=plan.device_plan,
        advice=advice,
    )
    return judged(comparison, model_seen=False)
