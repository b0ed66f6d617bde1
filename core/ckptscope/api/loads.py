"""`compare` and `predict`: what each way of loading a checkpoint costs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace

from ckptscope.api.gpu_sizes import GpuSizes, parse_gpu_sizes, target_text
from ckptscope.api.machines import Machines
from ckptscope.api.opening import (
    OnProgress,
    Path,
    Source,
    check_selection,
    new_job,
    opened,
    optional_model,
    optional_path,
    optional_text,
)
from ckptscope.api.scripts import read_scripts, with_scripts
from ckptscope.base.errors import CkptscopeError, DeviceMissing
from ckptscope.base.jobs import CancelToken, Job
from ckptscope.base.resources import guarded
from ckptscope.base.text import listed
from ckptscope.loading import compare as measuring
from ckptscope.loading import predict as predicting
from ckptscope.loading.fit import given_sizes, held_against, less_a_context
from ckptscope.loading.forecast import Forecast
from ckptscope.loading.forked import forking
from ckptscope.loading.machine import describe_hardware
from ckptscope.loading.results import Comparison, DeviceInfo, LoadOptions, Machine, RunUpdate
from ckptscope.loading.script import Script
from ckptscope.loading.steps import MapStyle
from ckptscope.loading.tracing.results import ScriptOutput
from ckptscope.loading.verdict import judged
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.devices import gpus_of, is_several, parse_targets
from ckptscope.model.model_spec import AUTO
from ckptscope.model.pretrained import described_model

Strategies = str | Iterable[str]


def _with_implied_model(checkpoint: Checkpoint, options: LoadOptions) -> LoadOptions:
    """from_pretrained takes a plan only by the names of the config's model, so asking for both asks for that."""
    is_implied = not options.model and "from-pretrained" in options.strategies and is_several(options.device)
    return replace(options, model=AUTO) if is_implied and described_model(checkpoint) else options


def run_predict(checkpoint: Checkpoint, options: LoadOptions, machines: Machines, job: Job) -> Comparison:
    options = _with_implied_model(checkpoint, options)
    check_selection(checkpoint, options.select)
    return predicting.predict(checkpoint, options, lambda: machines.get(options.python, job), job)


def _find_gpu(device: str, machine: Machine) -> DeviceInfo | None:
    """Raises if this machine lacks it."""
    # If torch could not be asked, the first run says why.
    if not machine.problem and not machine.find(device):
        present = ", ".join(found.name for found in machine.devices)
        choices = f"choose one of {present}, or use `ckptscope predict`"
        obstacle = machine.why_no(device)
        if obstacle and obstacle.hides_gpu:
            raise DeviceMissing(f"{device} cannot be used. {obstacle.message} {obstacle.cure} Until then, {choices}.")
        why = f" {obstacle.message} {obstacle.cure}" if obstacle else ""
        raise DeviceMissing(f"This machine has no {device}; {choices}.{why}")
    return machine.find(device)


def _within_what_is_free(options: LoadOptions, present: dict[str, DeviceInfo | None]) -> LoadOptions:
    """A size that was given only for predictions says nothing of the GPU that is here. Any other may be too large."""
    options = replace(options, gpu_memory=None)
    sizes = given_sizes(options)
    for name, gpu in present.items():
        if sizes and gpu and gpu.free is not None:
            sizes[name] = min(sizes[name], less_a_context(gpu.free) if is_several(options.device) else gpu.free)
    return replace(options, gpu_sizes=tuple(sizes.values()))


def _kept_to_the_target(prediction: Comparison, machine: Callable[[], Machine]) -> Comparison:
    """Without the runs that would start another of this machine's GPUs, where someone else may be working."""
    strays = {}
    for run in prediction.runs:
        if others := [name for name in run.devices if name not in prediction.gpus and machine().find(name)]:
            strays[run.strategy] = f"It would use {listed(others)}, which is not the target; run it by itself."
    kept = tuple(run for run in prediction.runs if run.strategy not in strays)
    if not strays or not kept:
        return prediction
    return judged(replace(prediction, runs=kept, skipped={**(prediction.skipped or {}), **strays}), model_seen=False)


def _on_this_machine(options: LoadOptions, machines: Machines, job: Job) -> tuple[LoadOptions, str]:
    """The options for the GPUs that are here, and the hardware in words. Raises if one is missing."""
    options = replace(options, device=parse_targets(options.device))
    present = {gpu: _find_gpu(gpu, machines.get(options.python, job)) for gpu in gpus_of(options.device)}
    return _within_what_is_free(options, present), describe_hardware(*present.values())


def run_script(
    checkpoint: Checkpoint | None, script: Script, options: LoadOptions, machines: Machines, job: Job
) -> Comparison:
    """Measures one script alone, in the setting that the strategies would have. Emits that first, as a `Forecast`."""
    options, hardware = _on_this_machine(options, machines, job)
    setting = Comparison(checkpoint.name if checkpoint else "", options.device, "", 0, (), "")
    if checkpoint:
        # The user's code may well load a file that no strategy can.
        with contextlib.suppress(CkptscopeError):
            setting = run_predict(checkpoint, options, machines, job)
    job.check()
    setting = replace(setting, runs=(), predicted=False, skipped=None, notes=(), hardware=hardware)
    job.emit(Forecast(setting))
    return with_scripts(setting, [script], checkpoint, options, job)


def run_compare(
    checkpoint: Checkpoint, options: LoadOptions, machines: Machines, job: Job, *, skip_unfit: bool = False
) -> Comparison:
    """Looks for the device, emits a `Forecast`, and measures. If every strategy is skipped, gives the prediction."""
    options, hardware = _on_this_machine(_with_implied_model(checkpoint, options), machines, job)
    sizes = given_sizes(options)
    prediction = run_predict(checkpoint, options, machines, job)
    if prediction.plan:
        # The runs must follow the plan that was predicted.
        rooms = (share.size_bytes for share in prediction.plan.shares.values())
        options = replace(options, gpu_sizes=tuple(room for room in rooms if room is not None))
    if not options.strategies:
        prediction = _kept_to_the_target(prediction, lambda: machines.get(options.python, job))
        options = replace(options, strategies=tuple(run.strategy for run in prediction.runs))
    forecast = Forecast(replace(prediction, hardware=hardware))
    job.emit(forecast)
    skipped = prediction.skipped or {}
    if skip_unfit and forecast.unfit:
        unfit = {run.strategy: f"It is not expected to fit. {run.message}" for run in forecast.unfit}
        fitting = tuple(run.strategy for run in prediction.runs if run.strategy not in unfit)
        if not fitting:
            return forecast.prediction
        options, skipped = replace(options, strategies=fitting), {**skipped, **unfit}
    measured = measuring.compare(checkpoint, options, job)
    predicted = {run.strategy: run for run in prediction.runs}
    whole = replace(
        measured,
        runs=tuple(held_against(run, predicted[run.strategy], sizes) for run in measured.runs),
        skipped=skipped,
        device_free_bytes=prediction.device_free_bytes,
        hardware=hardware,
        advice=prediction.advice,
    )
    # Only now does the verdict know that the other strategies were left out for a reason.
    return judged(whole, model_seen=bool(options.model))


def _names(*given: Strategies) -> tuple[str, ...]:
    return tuple(name for names in given for name in ([names] if isinstance(names, str) else names or ()))


@guarded()
def compare(
    path: Source,
    *,
    device: object = "cpu",
    strategy: Strategies = (),
    strategies: Strategies = (),
    gpu_memory: GpuSizes | None = None,
    dtype: object = None,
    model: str | None = None,
    script: Path | Iterable[Path] | None = None,
    select: str | None = None,
    map_location: MapStyle = "string",
    cold: bool = False,
    repeat: int = 1,
    trust: bool = False,
    skip_unfit: bool = False,
    python: Path | None = None,
    alone: bool = False,
    progress: OnProgress | None = None,
    on_update: Callable[[Forecast | RunUpdate], object] | None = None,
    cancel: CancelToken | None = None,
) -> Comparison:
    """Loads a checkpoint with each strategy in a fresh process, and measures it, as `ckptscope compare` does.

    Args:
        path: A local file or folder of shards, or an open checkpoint.
        device: Where the model should end up: a string or a `torch.device`. Several, as "cuda:0,cuda:1" or a
            list, get a plan that spreads the model over them, and leaves on the host what they cannot hold.
        gpu_memory: The most to use of each GPU, in bytes or as "24GiB,16GiB"; or one size for all.
        dtype: Cast the model to this: a name or a `torch.dtype`.
        strategy: A strategy's name, or several; `strategies` is the same. By default, each that differs.
        model: Your model, named as "net.py:Net(3)". By default it is built from the file's names and shapes.
            "auto" is the model of the folder's config.json, built by transformers.
        script: Your own loading script, or several. Each runs once, with `path`, `folder` and `device` defined, and
            gets a row after the strategies, with its `findings` and `output`. It is never the one recommended.
        select: The subtree that holds the weights.
        map_location: How the code writes `map_location`: "string", "device", "dict" or "lambda".
        cold: Evict the file from the page cache before each run.
        repeat: Runs of each strategy; the one of median time is kept.
        trust: Let the file import its classes and run its code.
        skip_unfit: Leave out the strategies that are predicted not to fit.
        python: The interpreter, with torch, that the loads run in.
        alone: Open a shard without the rest of its set.
        on_update: Hears the `Forecast`, and then a `RunUpdate` several times a second.

    Returns:
        A `Comparison`. A strategy that fails is a run with a `message`, not an exception.

    Example:
        print(ckptscope.compare("model.pth", device="cuda:0").verdict)
    """
    options = LoadOptions(
        device=target_text(device),
        gpu_sizes=parse_gpu_sizes(gpu_memory, device),
        dtype=optional_text(dtype),
        strategies=_names(strategy, strategies),
        model=optional_model(model),
        select=select,
        map_location=map_location,
        trust=trust,
        cold=cold,
        repeat=repeat,
        python=optional_path(python),
    )

    def tell(event: object) -> None:
        if on_update and isinstance(event, (Forecast, RunUpdate)):
            on_update(event)
        elif isinstance(event, ScriptOutput):
            print(event.text, end="", file=sys.stderr, flush=True)

    job = new_job(progress, cancel, tell)
    scripts = read_scripts(script)
    with opened(path, job, alone=alone) as checkpoint, forking():
        comparison = run_compare(checkpoint, options, Machines(), job, skip_unfit=skip_unfit)
        return with_scripts(comparison, scripts, checkpoint, options, job) if scripts else comparison


@guarded()
def predict(
    path: Source,
    *,
    device: object = "cpu",
    strategy: Strategies = (),
    strategies: Strategies = (),
    gpu_memory: GpuSizes | None = None,
    dtype: object = None,
    model: str | None = None,
    select: str | None = None,
    trust: bool = False,
    python: Path | None = None,
    alone: bool = False,
    progress: OnProgress | None = None,
    cancel: CancelToken | None = None,
) -> Comparison:
    """Works out each strategy's peak memory from the index alone, as `ckptscope predict` does. It needs no GPU.

    Args:
        path: A file, a folder of shards, a URL, or an open checkpoint.
        gpu_memory: Each GPU's size, in bytes or as "24GiB,16GiB"; or one size for all. By default, what is free here.
        trust: Let model="auto" run the code that the config names.
        device, dtype, strategy, model, select, python, alone: As for `compare`.

    Returns:
        A `Comparison` with no times. Each run's `fits` is None if the GPU's size is unknown.

    Example:
        for run in ckptscope.predict("model.pth", device="cuda:0", gpu_memory="24GiB").runs:
            print(run.strategy, run.fits)
    """
    options = LoadOptions(
        device=target_text(device),
        strategies=_names(strategy, strategies),
        model=optional_model(model),
        select=select,
        gpu_sizes=parse_gpu_sizes(gpu_memory, device),
        dtype=optional_text(dtype),
        trust=trust,
        python=optional_path(python),
    )
    job = new_job(progress, cancel)
    with opened(path, job, alone=alone) as checkpoint, forking():
        return run_predict(checkpoint, options, Machines(), job)
