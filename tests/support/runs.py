"""Training runs for the tests."""

import os
import time

import torch
from torch import nn

from support import files


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))


def weights_at(step):
    generator = torch.Generator().manual_seed(step)
    return {name: t + 0.01 * torch.randn(t.shape, generator=generator) for name, t in model().state_dict().items()}


def aged(path, seconds=3600):
    """Makes a file, or a folder and all in it, look finished."""
    then = time.time() - seconds
    for each in (path, *path.rglob("*")):
        os.utime(each, (then, then))
    return path


def save(folder, name, value, tag="cpu", age=3600):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    files.save(value, folder / name, tag)
    return aged(folder / name, age)


def diverging(folder, tag="cpu"):
    """Steps 50 to 1000. The last layer's norm jumps at 200, and it holds NaN at 400, as every layer does at 1000."""
    for step in (1000, 50, 400, 200, 100):
        weights = weights_at(step)
        if step >= 200:
            weights["2.weight"] *= 500
        if step == 400:
            weights["2.weight"][1, 3] = float("nan")
        if step == 1000:
            weights = {name: tensor * float("nan") for name, tensor in weights.items()}
        save(folder, f"step_{step}.pt", {"model": weights, "step": step, "loss": 100 / step}, tag)
    return folder
