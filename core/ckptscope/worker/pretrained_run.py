"""Watches a measured from_pretrained: what it reports, and the copies that its threads make."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.pretrained import Pretrained
from ckptscope.worker.copy_counter import CopyCounter
from ckptscope.worker.messages import RunFinished
from ckptscope.worker.observation import model_tensors
from ckptscope.worker.pretrained_model import find_model

# What from_pretrained would import on its first call. Not every release has each.
_IMPORTED_LATE = ("accelerate", "safetensors.torch", "transformers.core_model_loading")


def _count_in_threads(counter: CopyCounter) -> None:
    """transformers 5 copies on a pool of threads, which a mode of the main thread does not see."""

    class CountingPool(ThreadPoolExecutor):
        def submit(self, call: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
            def counted() -> object:
                with counter.on_this_thread():
                    return call(*args, **options)

            return super().submit(counted)

    if module := sys.modules.get("transformers.core_model_loading"):
        vars(module)["ThreadPoolExecutor"] = CountingPool


class PretrainedWatch:
    """Made before the baseline, since it imports the model's class. Raises if this interpreter cannot build that."""

    def __init__(self, pretrained: Pretrained, counter: CopyCounter | None) -> None:
        self._found = find_model(pretrained)
        # None until from_pretrained has run.
        self._missing: tuple[str, ...] | None = None
        for name in _IMPORTED_LATE:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        if counter:
            _count_in_threads(counter)
        self._hear_the_report()

    def _hear_the_report(self) -> None:
        """It only logs the weights that it made up, unless it is asked for a report."""
        base = sys.modules["transformers"].PreTrainedModel
        real = base.from_pretrained.__func__

        def from_pretrained(cls: type, /, *args: object, **options: object) -> object:
            if "dtype" in options:
                options[self._found.pretrained.dtype_keyword] = options.pop("dtype")
            model, report = real(cls, *args, **{**options, "output_loading_info": True})
            self._missing = tuple(sorted(report["missing_keys"]))
            return (model, report) if options.get("output_loading_info") else model

        base.from_pretrained = classmethod(from_pretrained)

    def _is_comparable(self, model: torch.nn.Module, as_others_hold: Sequence[NamedTensor]) -> bool:
        """A checksum says nothing where from_pretrained rightly chose other names or dtypes than the other runs."""
        tensors, dtype = model_tensors(model), getattr(torch, self._found.pretrained.dtype)
        if any(parameter.is_meta or parameter.dtype != dtype for parameter in model.parameters()):
            return False
        return all(name in tensors and f"torch.{t.dtype}" == str(tensors[name].dtype) for name, t in as_others_hold)

    def corrected(self, result: RunFinished, model: torch.nn.Module, stand_in: Sequence[NamedTensor]) -> RunFinished:
        """`result` by transformers' own account. `stand_in` has the other runs' tensors, if they had no real model."""
        if self._missing is None:
            return result
        # accelerate keeps a block that was left on the host in a hook, and lends it to a GPU for each call.
        hooks = ((path, getattr(module, "_hf_hook", None)) for path, module in model.named_modules())
        offloaded = tuple(f"{path}." for path, hook in hooks if getattr(hook, "offload", False))
        misplaced = [name for name in result.misplaced if not name.startswith(offloaded)]
        if hasattr(model, "_hf_hook"):
            # It also moves the tensors that are in no submodule, to whichever of the GPUs it picks.
            misplaced = [name for name in misplaced if "." in name]
        return replace(
            result,
            fingerprint=result.fingerprint if self._is_comparable(model, stand_in) else "",
            left_on_meta=tuple(name for name in result.left_on_meta if not name.startswith(offloaded)),
            misplaced=tuple(misplaced),
            not_in_file=self._missing,
        )
