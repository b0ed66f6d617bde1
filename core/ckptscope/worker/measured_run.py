"""Runs a program, pausing after each step for the parent to take its sample."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import sys
import time
import warnings

import torch

import ckptscope
from ckptscope.base import system
from ckptscope.base.errors import CkptscopeError, Failure, raise_if_exhausted
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.contents.key_edits import renamed
from ckptscope.model.contents.weights import loadable, select
from ckptscope.torch_io import entry, fast_load, fill  # noqa: F401 (imported before the baseline, not by the load)
from ckptscope.torch_io.accelerators import available
from ckptscope.torch_io.copying import require_dtypes
from ckptscope.worker import observation, weight_values
from ckptscope.worker.channel import Channel
from ckptscope.worker.copy_counter import CopyCounter
from ckptscope.worker.device_watch import DeviceWatch
from ckptscope.worker.failures import failure_of
from ckptscope.worker.load_guard import install_guard
from ckptscope.worker.messages import (
    Block,
    Measure,
    Measured,
    Ready,
    RunFailed,
    RunFinished,
    StepBegan,
    StepEnded,
    Weights,
)
from ckptscope.worker.pretrained_run import PretrainedWatch
from ckptscope.worker.stand_in_model import build_stand_in
from ckptscope.worker.user_model import import_builder


def _model_tensors_in(checkpoint: Checkpoint, weights: Weights) -> list[NamedTensor]:
    """The file's weights, under the names that the model has for them."""
    selection = select(checkpoint, weights.select, enter_models=False)
    return [
        named._replace(name=renamed(named.name.removeprefix(weights.wrapper), weights.renames))
        for named in loadable(selection.tensors())
    ]


def _step_failure(step: Block, error: Exception) -> Failure:
    failure, what = failure_of(error), "Failed"
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        failure, what = failure._replace(code="out-of-memory"), "Ran out of memory"
    return failure._replace(message=f"{what} in the step '{step.name}'. {failure.message}")


class _Run:
    def __init__(self, request: Measure, channel: Channel) -> None:
        self._request, self._channel = request, channel
        watched = set(request.devices)
        if request.devices_if_present:
            watched |= set(request.devices_if_present) & set(available())
        self._watch = DeviceWatch(watched, channel)
        self._checkpoint = ckptscope.open(request.weights.path, alone=request.weights.alone)
        self._tensors = _model_tensors_in(self._checkpoint, request.weights)
        require_dtypes(self._tensors)
        self._names: dict[str, object] = {
            **request.program.variables,
            "YourModel": functools.partial(build_stand_in, self._tensors),
            "read_weights": weight_values.read_weights,
            "start_device": self._watch.start,
        }
        self._copies = CopyCounter()
        self._pretrained: PretrainedWatch | None = None

    def _counting(self) -> contextlib.AbstractContextManager[object]:
        """Counting slows each operation, and without a device there is nothing to count."""
        return self._copies if self._watch.devices else contextlib.nullcontext()

    def _warm_up(self) -> None:
        """Pays torch's costs of first use, which are not the load's."""
        buffer = io.BytesIO()
        torch.save(torch.nn.Linear(512, 512).state_dict(), buffer)
        with self._counting():
            model = torch.nn.Linear(512, 512)
            model.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
            weight_values.read_weights(model)
            with torch.device("meta"):
                if self._request.model or self._request.pretrained:
                    # An initialiser's first call on meta imports torch._dynamo.
                    torch.nn.Embedding(1, 1)
                else:
                    torch.empty(1)

    def _run_imports(self) -> Failure | None:
        if pretrained := self._request.pretrained:
            try:
                self._pretrained = PretrainedWatch(pretrained, self._copies if self._watch.devices else None)
            except CkptscopeError as error:
                raise_if_exhausted(error)
                return failure_of(error)
        for line in self._request.program.imports:
            try:
                exec(line, self._names)
            except ImportError as error:
                raise_if_exhausted(error)
                message = (
                    f"{sys.executable} cannot run `{line}` ({error}); install that there, or choose "
                    "another interpreter (--python, or Edit > Settings)."
                )
                return failure_of(CkptscopeError(message))
        return None

    def _run_step(self, step: Block) -> Failure | None:
        code = compile(step.code, f"<{step.name}>", "exec")
        raised: Exception | None = None
        self._channel.send(StepBegan(step))
        start = time.perf_counter()
        try:
            with self._counting():
                exec(code, self._names)
            self._watch.synchronize()
        except Exception as error:
            # Kept until the sample is taken, with the memory that its frames hold.
            raised = error
        ended = StepEnded(
            step,
            seconds=time.perf_counter() - start,
            state_dict_device=observation.where(self._names.get("state")),
            model_device=observation.where(observation.model_tensors(self._names.get("model"))),
            to_device=self._copies.to_device,
            to_host=self._copies.to_host,
            pinned=self._watch.pinned(),
            devices=self._copies.entered_in(self._watch.memory(with_peak=True)),
        )
        self._channel.pause(ended)
        return None if raised is None else _step_failure(step, raised)

    def _run_steps(self) -> RunFinished | RunFailed:
        program = self._request.program
        steps = (program.device_start, *program.steps) if self._watch.devices else program.steps
        ties_as_built = None
        for step in steps:
            if failure := self._run_step(step):
                return RunFailed(failure)
            if ties_as_built is None and "model" in self._names:
                ties_as_built = observation.tied_names(self._names["model"])
        self._watch.stop()
        self._channel.pause(Measured())
        return self._examine(self._names.get("model"), ties_as_built or ())

    def _examine(self, model: object, ties: tuple[tuple[str, ...], ...]) -> RunFinished:
        if not isinstance(model, torch.nn.Module):
            raise CkptscopeError("The steps left no nn.Module in `model`; check what builds it.")
        in_file = {name for name, _ in self._tensors}
        device_map = self._request.program.variables.get("device_map")
        result = RunFinished(
            fingerprint=weight_values.fingerprint(model, in_file),
            split_ties=observation.split_ties(model, ties),
            left_on_meta=observation.left_on_meta(model),
            not_in_file=() if self._request.strict else observation.never_loaded(model, in_file),
            misplaced=observation.misplaced(model, device_map) if isinstance(device_map, dict) else (),
        )
        if self._pretrained:
            return self._pretrained.corrected(result, model, () if self._request.model else self._tensors)
        return result

    def run(self) -> RunFinished | RunFailed:
        request = self._request
        self._warm_up()
        if failure := self._run_imports():
            return RunFailed(failure)
        if request.model:
            self._names[request.model.name] = import_builder(request.model)
        install_guard(request.guard, request.weights.path)
        self._copies.to_device = self._copies.to_host = 0
        gc.collect()
        # Or the load would reuse freed megabytes unseen, and more of them in a forked worker than in a fresh one.
        system.release_free_memory()
        self._channel.pause(Ready(pid=os.getpid(), torch=str(torch.__version__)))
        return self._run_steps()


def measure(request: Measure, channel: Channel) -> RunFinished | RunFailed:
    """Runs the request's program, telling `channel` of each step."""
    warnings.simplefilter("ignore")
    return _Run(request, channel).run()
