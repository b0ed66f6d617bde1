"""A finding, and what a rule is given to look at."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ckptscope.checkpoint import Checkpoint
from ckptscope.contents.index import NamedTensor
from ckptscope.contents.weights import Part, find_parts, select, weights_name
from ckptscope.jobs import Job
from ckptscope.loading.results import Machine
from ckptscope.saving.repairs import Fix

ERROR, WARNING, NOTE = "error", "warning", "note"
_MOST_KEYS = 1000


@dataclass(frozen=True)
class Finding:
    """`where` is the first key, file or class concerned; `keys` lists up to a thousand."""

    code: str
    severity: str
    message: str
    where: str = ""
    keys: tuple[str, ...] = ()
    advice: str = ""
    fix: Fix | None = None


def finding(
    code: str, severity: str, message: str, keys: Sequence[str] = (), advice: str = "", fix: Fix | None = None
) -> Finding:
    return Finding(code, severity, message, keys[0] if keys else "", tuple(keys[:_MOST_KEYS]), advice, fix)


@dataclass(frozen=True)
class CheckOptions:
    """`on` asks about a machine with that device and no later one; by default, about this machine."""

    on: str | None = None
    verify: bool = False
    model: str | None = None
    against: str | None = None
    select: str | None = None
    python: str | None = None


@dataclass(frozen=True)
class Report:
    """`fix` combines the fixes of the errors and warnings. `severity` is that of the worst finding."""

    verdict: str
    severity: str
    findings: tuple[Finding, ...]
    fix: Fix | None = None


class Subject:
    def __init__(self, checkpoint: Checkpoint, options: CheckOptions, machine: Callable[[], Machine], job: Job) -> None:
        self.checkpoint, self.options, self.job = checkpoint, options, job
        self._find_machine = machine

    @functools.cached_property
    def machine(self) -> Machine:
        return self._find_machine()

    @functools.cached_property
    def parts(self) -> list[Part]:
        return find_parts(self.checkpoint)

    @functools.cached_property
    def weights_name(self) -> str:
        return weights_name(self.checkpoint) if self.options.select is None else self.options.select

    @functools.cached_property
    def weights(self) -> list[NamedTensor]:
        return select(self.checkpoint, self.weights_name, enter_models=False).tensors()

    @functools.cached_property
    def built_model(self) -> dict[str, Any] | None:
        """What a worker saw when it built the user's model."""
        if not self.options.model:
            return None
        from ckptscope.loading.worker_process import ask_worker
        from ckptscope.model_spec import parse_spec

        request = {"job": "model", "model": parse_spec(self.options.model)}
        self.job.begin("Building the model")
        return ask_worker(self.options.python, request, self.job)
