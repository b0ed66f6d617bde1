"""Makes one benchmark input: `python inputs.py PATH`, where the file's name says which."""

import os
import sys
from collections import OrderedDict
from unittest import mock

import torch
from safetensors.torch import save_file

import ckptscope
import zero_inputs

GPT2 = "https://huggingface.co/openai-community/gpt2/resolve/main/model.safetensors"


def large(count: int) -> OrderedDict[str, torch.Tensor]:
    """12.5 MB a tensor. One buffer is viewed through many storages, so 20 GB needs no memory."""
    values = torch.rand(3_125_000 + count).numpy()
    return OrderedDict((f"layers.{n}.weight", torch.from_numpy(values[n : n + 3_125_000])) for n in range(count))


def many(count: int) -> OrderedDict[str, torch.Tensor]:
    names = (f"layers.{n // 1000}.experts.{n % 1000}.weight" for n in range(count))
    return OrderedDict((name, torch.full((4, 4), 1.0)) for name in names)


def save_as_from_gpu(state: object, path: str) -> None:
    """torch makes a GPU's tag anew for each tensor, so such a pickle is longer and slower to read."""
    with mock.patch("torch.serialization.location_tag", lambda _storage, index=0: f"cuda:{index}"):
        torch.save(state, path)


def gpt2(scratch: str) -> dict[str, torch.Tensor]:
    """As `GPT2LMHeadModel.state_dict()` has it: no attention masks, and the head tied to the embedding."""
    ckptscope.export(GPT2, scratch, force=True)
    state = {f"transformer.{k}": v for k, v in torch.load(scratch).items() if not k.endswith(".attn.bias")}
    return state | {"lm_head.weight": state["transformer.wte.weight"]}


def training_run(folder: str, checkpoints: int, tensors: int) -> None:
    os.makedirs(folder, exist_ok=True)
    for step in range(1000, 1000 * checkpoints + 1, 1000):
        save_as_from_gpu({"model": large(tensors), "step": step, "loss": 1000 / step}, f"{folder}/step_{step}.pt")


def make(path: str) -> None:
    partial = f"{path}.partial"
    makers = {
        "2gb.pth": lambda: torch.save(large(160), partial),
        "20gb.pth": lambda: torch.save(large(1600), partial),
        "2gb.safetensors": lambda: save_file({k: v.clone() for k, v in large(160).items()}, partial),
        "one-tensor.pth": lambda: torch.save({"weight": torch.rand(25_000, 20_000)}, partial),
        "2gb-zero2": lambda: zero_inputs.save(partial, stage=2),
        "2gb-zero3": lambda: zero_inputs.save(partial, stage=3),
        "100k.pth": lambda: save_as_from_gpu(many(100_000), partial),
        "1m.pth": lambda: save_as_from_gpu(many(1_000_000), partial),
        "run-20x500mb": lambda: training_run(partial, 20, 40),
        "gpt2.pth": lambda: torch.save(gpt2(partial), partial),
    }
    makers[os.path.basename(path)]()
    os.rename(partial, path)
    os.sync()


if __name__ == "__main__":
    make(sys.argv[1])
