"""The checkpoint behind "Try a sample": a small transformer, saved as if from a GPU."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping

import numpy as np

from ckptscope.base import system
from ckptscope.base.jobs import Job
from ckptscope.model.crcs import CrcWatch
from ckptscope.model.records import Ordered
from ckptscope.model.tensors import Offsets, Storage, Tensor
from ckptscope.saving.atomic import atomic_file
from ckptscope.saving.extracts import Extract
from ckptscope.saving.results import Remarks
from ckptscope.saving.torch_writer import TorchLayout
from ckptscope.storage.sources import MemorySource

_WIDTH, _LAYERS, _WORDS = 768, 10, 8192


def _shapes() -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"embedding.weight": (_WORDS, _WIDTH)}
    linears = {"attention.qkv": (3, 1), "attention.out": (1, 1), "mlp.up": (4, 1), "mlp.down": (1, 4)}
    for layer in range(_LAYERS):
        shapes[f"blocks.{layer}.norm.weight"] = (_WIDTH,)
        for name, (outputs, inputs) in linears.items():
            shapes[f"blocks.{layer}.{name}.weight"] = (outputs * _WIDTH, inputs * _WIDTH)
            shapes[f"blocks.{layer}.{name}.bias"] = (outputs * _WIDTH,)
    return {**shapes, "head.weight": (_WORDS, _WIDTH)}


def write_random_weights(path: str, shapes: Mapping[str, tuple[int, ...]], device: str, job: Job) -> None:
    """A training checkpoint of float32 weights of these shapes, as if saved from `device`."""
    count = max(map(math.prod, shapes.values())) + len(shapes)
    noise = np.random.default_rng(0).standard_normal(count, np.float32) * np.float32(0.02)
    pool = Storage("", "float32", noise.nbytes, "cpu")
    Offsets(MemorySource(noise.tobytes())).place(pool, 0)
    weights, extracts = Ordered(), {}
    for number, (name, shape) in enumerate(shapes.items()):
        extract = Extract(name, Tensor("float32", shape, None, number, pool), "float32")
        storage = Storage("", "float32", extract.nbytes, device)
        weights[name], extracts[storage] = Tensor("float32", shape, None, 0, storage), extract
    layout = TorchLayout({"state_dict": weights, "epoch": 12, "best_loss": 2.31}, extracts)
    with atomic_file(path, layout.size, True, job) as pending:
        job.begin("Writing the sample", layout.size)
        layout.write(pending.sink, Remarks(), CrcWatch())
        pending.synced().close()


def make_sample(job: Job) -> str:
    """Writes about 320 MiB to the user's cache folder, and returns the path."""
    folder = system.cache_folder()
    path = os.path.join(folder, "sample-cuda.pth")
    if not os.path.exists(path):
        os.makedirs(folder, exist_ok=True)
        write_random_weights(path, _shapes(), "cuda:0", job)
    return path
