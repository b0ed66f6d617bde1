import shutil
import subprocess

import pytest
import torch

import ckptscope
from ckptscope.model.contents.places import named_devices
from support import files, native


def test_a_traced_model_runs_forward_afterwards(tmp_path, remap, no_gpu):
    source, model = files.traced_on_gpu(tmp_path / "f")
    with pytest.raises((RuntimeError, NotImplementedError)):
        torch.jit.load(source, map_location="cpu")(torch.ones(4))
    assert torch.equal(torch.jit.load(remap(source, "cpu"))(torch.ones(4)), model(torch.ones(4)))


def test_a_frozen_model_moves_its_constants(tmp_path, remap):
    frozen = torch.jit.freeze(torch.jit.script(torch.nn.Linear(2, 2).eval()))
    frozen.save(tmp_path / "f")
    with ckptscope.open(remap(tmp_path / "f", "cuda:0")) as copy:
        assert (named_devices(copy), len(copy.tensors)) == (["cuda:0"], 2)
    assert torch.equal(torch.jit.load(remap(tmp_path / "out.pth", "cpu"))(torch.ones(2)), frozen(torch.ones(2)))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_libtorch_fails_on_the_original_and_loads_the_copy(tmp_path, remap, no_gpu):
    probe = native.build(native.HERE / "libtorch_probe.cpp", "probe") / "probe"
    subprocess.run([probe, "save", tmp_path], check=True)
    for kind in ("module", "optimizer", "tensor", "vector", "pickle"):
        on_gpu = files.as_if_from_gpu(tmp_path / kind, tmp_path / "gpu")
        original, failed, copy = (
            subprocess.run([probe, "load", kind, path], capture_output=True, text=True)
            for path in (tmp_path / kind, on_gpu, remap(on_gpu, "cpu"))
        )
        assert (original.returncode, failed.returncode, copy.returncode) == (0, 1, 0)
        assert "CUDA" in failed.stderr or "NVIDIA" in failed.stderr
        assert copy.stdout == original.stdout


class Asks(torch.nn.Module):
    def forward(self, x, other: str = "cuda:1"):
        if x.device == torch.device("cuda:0"):
            return x.half()
        return x + torch.ones(2, device=torch.device("cuda", 0))


def test_code_that_gives_an_index_apart_or_only_asks(tmp_path, remap):
    torch.jit.script(Asks()).save(tmp_path / "f")
    files.assert_same(torch.jit.load(remap(tmp_path / "f", "cpu"))(torch.ones(2)), torch.full((2,), 2.0))
    assert "'cuda:1'" in remap.result.notes[0].text


class Packs(torch.nn.Module):
    def forward(self, x, lengths):
        return torch.nn.utils.rnn.pack_padded_sequence(x, lengths.cpu()).data + torch.ones(2)


def test_traced_code_still_brings_its_lengths_to_the_cpu(tmp_path, remap):
    torch.jit.trace(Packs(), (torch.ones(3, 2, 2), torch.tensor([3, 2]))).save(tmp_path / "f")
    with ckptscope.open(remap(tmp_path / "f", "cuda:0")) as copy:
        assert named_devices(copy) == ["cpu", "cuda:0"]
    assert "are kept" in remap.result.notes[0].text
