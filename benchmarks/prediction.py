"""Holds predicted peaks against measured ones, and times a load with and without sampling. Prints rows as JSON."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch

import ckptscope
from ckptscope.loading.compare import compare
from ckptscope.loading.plan import LoadPlan
from ckptscope.loading.predict import predict
from ckptscope.loading.results import LoadOptions
from ckptscope.loading.runner import SAMPLE_SECONDS, run_once


def worst_error(checkpoint, device: str, figure: str, label: str) -> list[str]:
    options = LoadOptions(device, gpu_memory=1 << 40)
    measured, predicted = (
        compare(checkpoint, options, ckptscope.Job()),
        predict(checkpoint, options, None, ckptscope.Job()),
    )
    errors = {
        real.strategy: abs(getattr(real, figure) - getattr(guess, figure)) / measured.weights_bytes
        for real, guess in zip(measured.runs, predicted.runs, strict=True)
    }
    return [
        f"predicted {label}, GPT-2",
        f"{len(errors)} strategies",
        "measured",
        f"at worst {max(errors.values()):.1%} of the weights",
    ]


def sampling_cost(checkpoint, pairs: int) -> list[str]:
    plan = LoadPlan(checkpoint, LoadOptions(strategies=("cpu-then-move",)))
    runs = {SAMPLE_SECONDS: [], 3600: []}
    for pair in range(pairs):
        for interval in sorted(runs, reverse=bool(pair % 2)):
            before = time.process_time()
            seconds = run_once(plan, plan.candidates[0], 0, ckptscope.Job(), interval).seconds
            runs[interval].append((seconds, time.process_time() - before))
    (sampled, busy), (bare, idle) = (map(statistics.median, zip(*each, strict=True)) for each in runs.values())
    # The load's time is noisy. The sampler's own processor time is the most that it can take from the load.
    cost = f"{sampled / bare - 1:+.1%}; the sampler uses {(busy - idle) / sampled:.1%} of one core"
    return ["sampling a load, GPT-2", f"{sampled:.3f} s", f"unsampled: {bare:.3f} s", cost]


def device() -> tuple[str, str]:
    if torch.accelerator.is_available():
        return f"{torch.accelerator.current_accelerator().type}:0", "GPU peak"
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.native import second_device_path

    os.environ["PYTHONPATH"] = str(second_device_path())
    return "twin:0", "device peak (on the tests' stand-in device, not a GPU)"


if __name__ == "__main__":
    with ckptscope.open(sys.argv[1]) as opened:
        rows = [worst_error(opened, "cpu", "peak_host_bytes", "host peak"), sampling_cost(opened, int(sys.argv[2]))]
        name, label = device()
        print(json.dumps([*rows, worst_error(opened, name, "peak_device_bytes", label)]))
