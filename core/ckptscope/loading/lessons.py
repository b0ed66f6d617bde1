"""What a run wasted, and the one sentence that it teaches. Both go by its figures, not by its name."""

from __future__ import annotations

from ckptscope.base.text import listed
from ckptscope.loading.catalogue import explanation
from ckptscope.loading.results import Comparison, Run
from ckptscope.loading.verdict import SMALL_WEIGHTS_BYTES, place_name

# Nearer two copies than one. A tied weight is copied once for each of its names, which stays below this.
_TWICE = 1.75


def times_copied(run: Run, comparison: Comparison) -> float | None:
    """How often the weights' worth of bytes crossed between host and GPU, in either direction."""
    if run.host_to_device_bytes is None or not comparison.weights_bytes:
        return None
    return (run.host_to_device_bytes + (run.device_to_host_bytes or 0)) / comparison.weights_bytes


def _has_finding(run: Run, *codes: str) -> bool:
    """A script may load any file to any device, so only its findings say what was waste."""
    return any(finding.code in codes for finding in run.findings)


def copies_too_much(run: Run, comparison: Comparison) -> bool:
    if run.script:
        return _has_finding(run, "round-trip")
    return bool(run.device_to_host_bytes) or (times_copied(run, comparison) or 0) >= _TWICE


def holds_too_much(run: Run, comparison: Comparison) -> bool:
    """Whether the GPU held about twice the weights, or more. Tiny tensors are all rounding, so they never do."""
    if run.script:
        return _has_finding(run, "double-copy", "dict-kept")
    weights = comparison.weights_bytes
    return weights >= SMALL_WEIGHTS_BYTES and (run.peak_device_bytes or 0) >= _TWICE * weights


def is_stranded(run: Run, comparison: Comparison) -> bool:
    """Whether the load ended well, with the model somewhere other than the target."""
    if run.script:
        return _has_finding(run, "model-on-host")
    return run.status == "done" and not run.is_on(comparison.device)


def lesson(run: Run, comparison: Comparison) -> str:
    """Why the run failed, or what it wasted, or else how its strategy works."""
    if run.message:
        return run.message
    if run.status == "cancelled":
        return "Cancelled."
    if run.misplaced:
        return f"It leaves {listed(run.misplaced)} elsewhere than the plan says."
    if is_stranded(run, comparison):
        stays = f"the model stays on {place_name(run.model_device)}"
        if run.device_to_host_bytes:
            return f"load_state_dict copies into the model where it already is, so the weights come back and {stays}."
        return f"Nothing moves the model, and load_state_dict never does, so {stays}."
    if run.status == "done" and run.device_to_host_bytes:
        if comparison.device == "cpu":
            return "The weights go to the GPU that they were saved on, only to be copied back into the model."
        return "The weights go to the GPU, come back into the CPU model, and go again: three trips where one would do."
    return explanation(run.strategy)
