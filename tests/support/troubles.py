"""One small file for each failure that people report, with the finding that it must get."""

import argparse
import gzip
import io
import os
import pathlib
import zipfile

import numpy as np
import torch
from safetensors.torch import save as safetensors_bytes

from support import files


class Runs:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        # cmd.exe has no touch, so a test that nothing ran could never fail there.
        return os.system, (f'echo ran > "{self.marker}"',)


def truncated(path):
    state = {name: torch.full((1000,), float(at)) for at, name in enumerate("abcd")}
    data = files.to_bytes(state)
    return files.write(path, data[: data.index(files.raw(state["c"])) + 100])


def bitflip(path):
    data = bytearray(files.to_bytes(files.weights()))
    data[data.index(files.raw(files.weights()["0.weight"])) + 5] ^= 1
    return files.write(path, data)


def flat_zip(path, compression=zipfile.ZIP_STORED):
    members = files.records(io.BytesIO(files.to_bytes(files.weights())))
    return files.zipped(path, {name.partition("/")[2]: data for name, data in sorted(members.items())}, compression)


def unpacked(path):
    zipfile.ZipFile(flat_zip(io.BytesIO())).extractall(path)
    return path


def tied(path):
    shared = torch.rand(100, 10)
    return files.save({"embed.weight": shared, "head.weight": shared.detach()}, path)


def with_extras(path):
    extras = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.5), "mean": np.arange(3.0)}
    return files.save({"state_dict": files.weights(), **extras}, path)


# Name: (finding, severity, maker).
CASES = {
    "cuda": ("device-missing", "error", lambda p: files.save(files.weights(), p, "cuda:3")),
    "npu": ("device-missing", "error", lambda p: files.save(files.weights(), p, "npu:0")),
    "legacy": ("device-missing", "error", lambda p: files.save(files.weights(), p, "cuda:0", legacy=True)),
    "device value": (
        "device-missing",
        "error",
        lambda p: files.save({"w": torch.ones(1), "on": torch.device("cuda:0")}, p),
    ),
    "pickle.dump": ("device-missing", "error", lambda p: files.dump(files.weights(), p, "cuda:0")),
    "baked": ("baked-device", "error", lambda p: files.traced_on_gpu(p)[0]),
    "training": ("nested-weights", "note", lambda p: files.save(files.training_checkpoint(), p)),
    "prefixed": (
        "wrapper-prefix",
        "warning",
        lambda p: files.save(files.training_checkpoint("module._orig_mod.")["state_dict"], p),
    ),
    "namespace": ("weights-only", "error", with_extras),
    "protocol 4": ("weights-only", "error", lambda p: files.save(files.weights(), p, pickle_protocol=4)),
    "whole model": ("weights-only", "error", lambda p: files.save(files.net(), p)),
    "tar": ("weights-only", "error", lambda p: files.ancient_tar(p, "cpu")),
    "path": ("foreign-path", "warning", lambda p: files.save({"w": torch.ones(1), "log": pathlib.Path("/a/b")}, p)),
    "os.system": ("dangerous-call", "error", lambda p: files.save({"w": torch.ones(1), "x": Runs(f"{p}.ran")}, p)),
    "view": ("oversized-storage", "warning", lambda p: files.save({"w": torch.rand(250_000)[5:15]}, p)),
    "tied": ("tied-weights", "note", tied),
    "zero3": ("empty-weights", "error", lambda p: files.save({"a.weight": torch.ones(0), "a.bias": torch.ones(0)}, p)),
    "meta": ("empty-weights", "error", lambda p: files.save({"w": torch.ones(3, device="meta")}, p)),
    "truncated": ("truncated", "error", truncated),
    "bitflip": ("corrupt", "error", bitflip),
    "nan": ("non-finite", "error", lambda p: files.save({"w": torch.tensor([1, torch.nan]).bfloat16()}, p)),
    "safetensors": ("repacked", "error", lambda p: files.write(p, safetensors_bytes(dict(files.weights())))),
    "zip in zip": (
        "repacked",
        "error",
        lambda p: files.zipped(p, {"m.pth": files.to_bytes(files.weights())}, zipfile.ZIP_DEFLATED),
    ),
    "gzip": ("repacked", "error", lambda p: files.write(p, gzip.compress(files.to_bytes(files.weights())))),
    "flat zip": ("repacked", "error", flat_zip),
    "unpacked": ("repacked", "error", unpacked),
}
WITHOUT_FIX = ("training", "tied", "zero3", "meta", "nan")
