"""Makes one benchmark input: `python inputs.py PATH`, where the file's name says which."""

import os
import pickle
import sys
from collections import OrderedDict
from unittest import mock

import numpy as np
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


def save_for_peer(count: int, path: str, suffix: str) -> None:
    """The same values in each loader's format."""
    torch.manual_seed(0)
    state = large(count)
    if suffix == "pth":
        torch.save(state, path)
        return
    state = {name: tensor.clone() for name, tensor in state.items()}
    if suffix == "safetensors":
        # Half of such files have their data at 8 modulo 16, which is the harder case for a direct read.
        for padding in ("", "8 bytes."):
            save_file(state, path, metadata={"padding": padding})
            with open(path, "rb") as file:
                if int.from_bytes(file.read(8), "little") % 16 == 0:
                    break
    elif suffix == "tensors":
        from tensorizer import TensorSerializer

        serializer = TensorSerializer(path)
        serializer.write_state_dict(state)
        serializer.close()
    else:
        from flashpack import pack_to_file

        pack_to_file(state, path, target_dtype=None)


def weights(dtype: torch.dtype = torch.bfloat16) -> dict[str, torch.Tensor]:
    """1 GB of bfloat16, spread as trained weights are, and then cast."""
    torch.manual_seed(0)
    return {f"layers.{n}.weight": (torch.randn(2500, 2500) / 50).bfloat16().to(dtype) for n in range(80)}


def extremes() -> dict[str, torch.Tensor]:
    """1 GB of bfloat16, most of which is too small or too large for float16's normal range."""
    values = (2.0 ** torch.empty(6_250_000).uniform_(-40, 15.9)).bfloat16()
    return {f"layers.{n}.weight": values.roll(n) for n in range(80)}


def dump(value: object, path: str) -> None:
    with open(path, "wb") as file, mock.patch("torch.serialization.location_tag", lambda _storage: "cuda:0"):
        pickle.dump(value, file)


def arrays() -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in large(32).items()}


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
        "20gb.pth": lambda: torch.save(large(1600), partial),
        "1gb-bfloat16.pth": lambda: torch.save(weights(), partial),
        "1gb-float16.pth": lambda: torch.save(weights(torch.float16), partial),
        "1gb-extremes.pth": lambda: torch.save(extremes(), partial),
        "20k-dicts.pth": lambda: torch.save([{"id": n, "box": torch.ones(4)} for n in range(20_000)], partial),
        "tensors.pkl": lambda: dump({name: tensor.clone() for name, tensor in large(32).items()}, partial),
        "arrays.pkl": lambda: dump(arrays(), partial),
        "arrays.pth": lambda: torch.save(arrays(), partial),
        "250mb.pth": lambda: torch.save(large(20), partial),
        "one-tensor.pth": lambda: torch.save({"weight": torch.rand(25_000, 20_000)}, partial),
        "2gb-zero2": lambda: zero_inputs.save(partial, stage=2),
        "2gb-zero3": lambda: zero_inputs.save(partial, stage=3),
        "100k.pth": lambda: save_as_from_gpu(many(100_000), partial),
        "1m.pth": lambda: save_as_from_gpu(many(1_000_000), partial),
        "run-20x500mb": lambda: training_run(partial, 20, 40),
        "gpt2.pth": lambda: torch.save(gpt2(partial), partial),
    }
    size, _, suffix = os.path.basename(path).partition(".")
    if count := {"2gb": 160, "25mb": 2}.get(size):
        save_for_peer(count, partial, suffix)
    else:
        makers[os.path.basename(path)]()
    os.rename(partial, path)
    os.sync()


if __name__ == "__main__":
    make(sys.argv[1])
