"""`doctor`: what this machine offers, what is wrong with it, and whether predictions hold on it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from dataclasses import replace

import ckptscope
from ckptscope.api.machines import Machines
from ckptscope.api.opening import OnProgress, Path, new_job, opened, optional_path, optional_text
from ckptscope.base.errors import CkptscopeError, UsageError
from ckptscope.base.jobs import CancelToken, Job
from ckptscope.base.resources import guarded
from ckptscope.loading.diagnosis import Diagnosis, Measurement, Peaks
from ckptscope.loading.forked import forking
from ckptscope.loading.interpreters import interpreter
from ckptscope.loading.machine import describe_hardware
from ckptscope.loading.results import LoadOptions, Machine, MachineProblem

# 66 MiB, in sizes that reach each of the caching allocator's pools and leave blocks part used.
_SHAPES = ((3001, 777), (777,), (513, 513), (9000, 1025), (1,), (2049, 1024), (5000, 700))


def _diagnosis(machine: Machine, python: str | None) -> Diagnosis:
    problems, asked = machine.problems, machine.python
    if machine.problem:
        problems = (MachineProblem("no-torch", "torch cannot be used", machine.problem, cure=""),)
        with contextlib.suppress(CkptscopeError):
            asked = interpreter(python)
    return Diagnosis(
        ckptscope=ckptscope.__version__,
        system=describe_hardware(None),
        python=asked,
        python_version=machine.python_version,
        torch=machine.torch or None,
        build=machine.build,
        driver=machine.driver or None,
        devices=machine.devices,
        problems=problems,
    )


def _measured(diagnosis: Diagnosis, options: LoadOptions, machines: Machines, job: Job) -> Diagnosis:
    from ckptscope.api.loads import run_compare, run_predict
    from ckptscope.saving.sample import write_random_weights

    with tempfile.TemporaryDirectory(prefix="ckptscope-doctor-") as folder:
        path = os.path.join(folder, "generated.pth")
        shapes = {f"layer{n}.weight": shape for n, shape in enumerate(_SHAPES)}
        write_random_weights(path, shapes, "cpu", job)
        with opened(path, job, alone=False) as checkpoint:
            comparison = run_compare(checkpoint, options, machines, job)
            job.check()
            predicted = {run.strategy: run for run in run_predict(checkpoint, options, machines, job).runs}
    measurements = tuple(
        Measurement(
            run.strategy, run.status, run.seconds, Peaks.of(run), Peaks.of(predicted[run.strategy]), run.message
        )
        for run in comparison.runs
    )
    problems = list(diagnosis.problems)
    cure = "Please report it, with all of this text."
    if failed := [each.strategy for each in measurements if each.status != "done"]:
        problems.append(MachineProblem("load-failed", "a load failed", f"{', '.join(failed)} did not finish.", cure))
    if comparison.same_weights is False:
        message = "The strategies ended with different weights."
        problems.append(MachineProblem("weights-differ", "loads disagree", message, cure))
    return replace(
        diagnosis,
        problems=tuple(problems),
        measured_on=comparison.device,
        weights_bytes=comparison.weights_bytes,
        measurements=measurements,
    )


def run_doctor(python: str | None, machines: Machines, job: Job, *, measure: bool, device: str | None) -> Diagnosis:
    """Looks at the machine anew, since its owner may just have mended it."""
    if device is not None and not measure:
        raise UsageError("A device is only needed for measuring; ask for that too, or leave it out.")
    machine = machines.get(python, job, fresh=True)
    diagnosis = _diagnosis(machine, python)
    if not measure or machine.problem:
        return diagnosis
    first_gpu = next((found.name for found in machine.devices if found.name != "cpu"), "cpu")
    return _measured(diagnosis, LoadOptions(device=device or first_gpu, python=python), machines, job)


@guarded()
def doctor(
    *,
    measure: bool = False,
    device: object = None,
    python: Path | None = None,
    progress: OnProgress | None = None,
    cancel: CancelToken | None = None,
) -> Diagnosis:
    """Lists the interpreter, torch build, driver, devices and problems, as `ckptscope doctor` does.

    Args:
        measure: Also run each strategy on a small generated file. Only this uses a GPU.
        device: Where to measure. By default the first GPU, or else the CPU.
        python: The interpreter, with torch, to look at.

    Returns:
        A `Diagnosis`. Whatever is wrong, even a missing torch, is in its `problems`.

    Example:
        for problem in ckptscope.doctor().problems:
            print(problem.message, problem.cure)
    """
    job = new_job(progress, cancel)
    with forking():
        return run_doctor(optional_path(python), Machines(), job, measure=measure, device=optional_text(device))
