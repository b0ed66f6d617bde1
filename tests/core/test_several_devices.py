"""Loads that are spread over two devices: the twin's, and under the `gpu` marker CUDA's."""

import json

import pytest
import torch
from safetensors.torch import save_file

import ckptscope
from support import files, language_models
from support.files import MIB
from support.language_models import Tied

MODEL = f"{language_models.__file__}:Tied"


@pytest.fixture
def pair(accelerator):
    kind = accelerator.partition(":")[0]
    if kind != "twin" and torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    return f"{kind}:0", f"{kind}:1"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """28 MiB of weights, in a training checkpoint."""
    state = {f"module.{name}": tensor for name, tensor in Tied().state_dict().items()}
    whole = {"state_dict": state, "mean": torch.ones(2), "rng_state": torch.get_rng_state()}
    return files.save(whole, tmp_path_factory.mktemp("tied") / "tied.pth", "cuda:7")


def assert_as_predicted(measured, predicted):
    for run, foreseen in zip(measured.runs, predicted.runs, strict=True):
        assert run.status == "done", run.message
        assert run.device_map == foreseen.device_map
        assert list(run.devices) == list(foreseen.devices)
        for name, peaks in run.devices.items():
            for figure in ("peak_bytes", "host_to_device_bytes"):
                wanted = getattr(foreseen.devices[name], figure)
                assert getattr(peaks, figure) == pytest.approx(wanted, abs=0.002 * measured.weights_bytes)


def test_a_plan_that_spills_is_measured_as_it_was_predicted(tied, pair):
    options = {"device": pair, "gpu_memory": "24MiB,12MiB", "strategy": ["mmap", "stream"], "model": MODEL}
    forecasts = []
    measured = ckptscope.compare(tied, on_update=forecasts.append, **options)
    assert_as_predicted(measured, forecasts[0].prediction)
    assert list(measured.plan.shares) == [*pair, "cpu"]
    assert measured.same_weights
    assert measured.recommended
    assert "on the host" in measured.verdict
    for run in measured.runs:
        assert run.is_on(measured.device)
        assert not run.split_ties
        assert not run.left_on_meta
        assert [peaks.fits for peaks in run.devices.values()] == [True, True]
        assert run.steps[-1].devices[pair[1]].allocated == 12 * MIB


def test_a_cast_model_never_takes_its_full_size_on_the_device(tied, accelerator):
    options = {"device": accelerator, "dtype": torch.bfloat16, "strategy": ["mmap", "stream"]}
    measured = ckptscope.compare(tied, **options)
    assert_as_predicted(measured, ckptscope.predict(tied, gpu_memory="1GiB", **options))
    assert [run.peak_device_bytes // MIB for run in measured.runs] == [14, 14]
    assert measured.same_weights


EVERY_FORM = """
import json, runpy, sys, torch, ckptscope
path, models, first, second = sys.argv[1:]
saved = torch.load(path, map_location="cpu")["state_dict"]

def places(state):
    assert all(torch.equal(state[name].cpu(), saved["module." + name.removeprefix("module.")]) for name in state)
    return {name.removeprefix("module."): str(tensor.device) for name, tensor in state.items()}

device_map = {"embed": 0, "layers": torch.device(second), "layers.1": first, "norm": "cpu", "head": "0"}
whole = ckptscope.load(path, device_map=device_map)
with ckptscope.empty_weights():
    model = runpy.run_path(models)["Tied"]()
ckptscope.load(path, select="state_dict.module", into=model, device_map=device_map)
print(json.dumps({
    "whole": places(whole["state_dict"]),
    "rest": [str(whole[name].device) for name in ("mean", "rng_state")],
    "selected": places(ckptscope.load(path, select="state_dict", device_map=device_map)),
    "model": places(model.state_dict()),
    "tied": model.head.weight is model.embed.weight,
    "table": model.table.tolist(),
    "one": [str(ckptscope.load(path, device_map=one)["mean"].device) for one in (1, {"": 1}, second)],
}))
"""


def test_the_loader_follows_a_map_in_each_of_accelerates_forms(tied, pair):
    found = json.loads(files.python(EVERY_FORM, tied, language_models.__file__, *pair))
    assert found["whole"] == found["selected"] == found["model"]
    assert found["whole"]["head.weight"] == found["whole"]["layers.1.mlp.weight"] == pair[0]
    assert found["whole"]["layers.10.mlp.weight"] == pair[1]
    assert found["whole"]["norm.bias"] == "cpu"
    assert found["rest"] == ["cpu", "cpu"]
    assert found["tied"]
    assert found["table"] == [0, 1, 2, 3]
    assert found["one"] == [pair[1]] * 3


def test_a_map_that_cannot_be_followed_leaves_the_model_as_it_was(tmp_path):
    path, model = files.save(Tied(2, 4).state_dict(), tmp_path / "f.pth"), Tied(2, 4)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for device_map, cause in [
        ({"embed": "cpu", "layers": "cpu"}, "no device for norm.weight"),
        ({"": "cpu", "head": "cuda:9"}, "share memory"),
        ({"": "cpu", "norm": "cuda:9"}, "has no cuda:9"),
        ({"": "meta"}, "meta holds no data"),
    ]:
        with pytest.raises(ckptscope.CkptscopeError, match=cause):
            ckptscope.load(path, into=model, device_map=device_map)
    files.assert_same(dict(model.state_dict()), before)
    with pytest.raises(ckptscope.UsageError, match="give no device"):
        ckptscope.load(path, "cpu", device_map="cpu")


def test_a_model_on_meta_is_filled_and_what_stays_empty_is_named(tmp_path):
    state = Tied(2, 4).state_dict()
    save_file(
        {name: tensor for name, tensor in state.items() if name != "head.weight"}, path := tmp_path / "f.safetensors"
    )
    with torch.device("meta"):
        model = Tied(2, 4)
    with pytest.warns(UserWarning, match="table stayed on meta"):
        ckptscope.load(path, into=model, device_map="cpu")
    files.assert_same(dict(model.state_dict()), dict(state))
    assert model.head.weight is model.embed.weight
    assert model.embed.weight.requires_grad


@pytest.mark.gpu
def test_a_plan_starts_only_the_gpus_that_it_names(emulated, monkeypatch, tied):
    monkeypatch.setenv("EMULATED_GPUS", "3")
    result = ckptscope.compare(tied, device="cuda:2,cuda:1", strategy=["mmap", "stream"])
    assert [run.used_gpus for run in result.runs] == [("cuda:1", "cuda:2")] * 2
    assert result.plan.device_map["embed"] == "cuda:2"
    assert emulated() == {"cuda:1", "cuda:2"}
