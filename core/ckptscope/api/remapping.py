"""`remap`: a copy for another device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from ckptscope.api.gpu_sizes import GpuSizes, parse_gpu_sizes, target_text
from ckptscope.api.opening import OnProgress, Path, Source, check_destination, new_job, opened
from ckptscope.base.errors import UsageError
from ckptscope.base.jobs import CancelToken, Job
from ckptscope.base.resources import guarded
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.devices import is_several, parse_targets
from ckptscope.saving.remap import remap as run_remap
from ckptscope.saving.results import SaveResult

__all__ = ["remap", "run_remap"]

# A string, or a `torch.device`.
Device = TypeVar("Device")


def _planned_map(checkpoint: Checkpoint, target: str, sizes: tuple[int, ...], job: Job) -> dict[str, str]:
    """By the file's names. This machine's GPUs play no part, since the copy may be for another."""
    from ckptscope.loading.plan import LoadPlan
    from ckptscope.loading.results import LoadOptions

    options = LoadOptions(target, strategies=("stream",), gpu_sizes=sizes)
    plan = LoadPlan(checkpoint, options, job, implies_model=False).device_plan
    assert plan
    return plan.file_map


@guarded()
def remap(
    src: Source,
    dst: Path | None,
    to: object = None,
    *,
    map: Mapping[Device, object] | None = None,
    device_map: Mapping[str, object] | None = None,
    gpu_memory: GpuSizes | None = None,
    force: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    alone: bool = False,
    progress: OnProgress | None = None,
    cancel: CancelToken | None = None,
) -> SaveResult:
    """Copies a checkpoint with new devices, as `ckptscope remap` does. It needs no GPU, and changes nothing else.

    Args:
        src: A file, a folder of shards, a URL, or an open checkpoint.
        dst: The new file, or the new folder for shards.
        to: The device for everything that `map` does not name: a string or a `torch.device`.
            Several, as "cuda:0,cuda:1", spread the weights as `predict` plans it, and put all else on the CPU.
        map: A new device for each of some old ones, as in {"cuda:3": "cuda:0"}.
        device_map: A device for each module or tensor, by its dotted name, as in accelerate. It overrides both.
        gpu_memory: With several devices in `to`, the size of each, or one for all. By default they count as alike.
        force: Replace `dst` if it exists.
        verify: Read the copy's data again, and compare it with the source.
        dry_run: Say what would change, and write nothing. If `dst` would be refused, the result's `refusal` says why.
        alone: Open a shard without the rest of its set.

    Returns:
        A `SaveResult`, with what moved and what had to stay.

    Example:
        ckptscope.remap("gpu.pth", "cpu.pth", to="cpu")
    """
    if map is not None and not isinstance(map, Mapping):
        raise UsageError("Give map= as a dictionary, such as {'cuda:3': 'cuda:0'}.")
    check_destination(dst, dry_run=dry_run)
    job = new_job(progress, cancel)
    mapping = {str(old): str(new) for old, new in (map or {}).items()}
    target = None if to is None else target_text(to)
    if target and is_several(target):
        target = parse_targets(target)
    is_planned = is_several(target or "")
    if is_planned and device_map is not None:
        raise UsageError("A device map already spreads the weights; give --to one device, for the rest, or none.")
    if gpu_memory is not None and not is_planned:
        raise UsageError("The GPUs' sizes are for a plan; give several devices, as in --to cuda:0,cuda:1.")
    with opened(src, job, alone=alone) as checkpoint:
        if target and is_planned:
            device_map, target = _planned_map(checkpoint, target, parse_gpu_sizes(gpu_memory, target), job), "cpu"
        return run_remap(
            checkpoint, dst, target, mapping, job, force=force, verify=verify, dry_run=dry_run, device_map=device_map
        )
