"""What only NVIDIA's side of torch does. These run on hardware, and on tests/support/emulated_cuda."""

import importlib.util
import json
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import save_file

import ckptscope
from ckptscope.loading.catalogue import general_strategies
from support import files

pytestmark = pytest.mark.gpu


def odd_weights():
    """Sizes on both sides of the loader's pieces, in dtypes that need no kernel to copy."""
    state = OrderedDict((f"w{size}", torch.rand(size)) for size in (1, 1_048_575, 1_048_576, 7_000_001))
    return state | {"half": torch.rand(33, 5).bfloat16(), "count": torch.arange(7), "none": torch.empty(0, 3)}


@pytest.fixture
def from_gpu(tmp_path):
    return files.save(files.big_weights(3), tmp_path / "gpu.pth", "cuda:0")


@pytest.mark.parametrize("kind", ["zip", "legacy", "deflated", "safetensors"])
def test_the_loader_puts_the_saved_values_on_the_gpu(cuda, tmp_path, kind):
    state = odd_weights()
    path = files.save(state, tmp_path / "f", legacy=kind == "legacy")
    if kind == "deflated":
        path = files.zipped(tmp_path / "g", files.records(path), compression=8)
    if kind == "safetensors":
        save_file(dict(state), path := tmp_path / "f.safetensors")
    loaded = ckptscope.load(path, cuda)
    assert {str(tensor.device) for tensor in loaded.values()} == {cuda}
    files.assert_same({name: loaded[name].cpu() for name in state}, dict(state))


def test_the_loader_fills_a_model_on_the_gpu(cuda, tmp_path):
    state, model = odd_weights(), torch.nn.Module()
    for name, tensor in state.items():
        model.register_buffer(f"{name}_", torch.empty_like(tensor, device=cuda))
    ckptscope.load(files.save({f"{name}_": tensor for name, tensor in state.items()}, tmp_path / "f"), into=model)
    files.assert_same([tensor.cpu() for tensor in model.buffers()], list(state.values()))


def test_looking_starts_no_context(emulated, from_gpu):
    assert ckptscope.check(from_gpu).findings == ()
    assert all(run.fits for run in ckptscope.predict(from_gpu, device="cuda:1").runs)
    assert emulated() == set()


@pytest.mark.parametrize(
    ("visible", "free_mib"),
    [(None, [3996, 3896, 3796]), ("2,0", [3796, 3996]), ("GPU-11111111", [3896])],
)
def test_each_device_has_the_free_memory_of_its_own_gpu(emulated, monkeypatch, visible, free_mib):
    monkeypatch.setenv("EMULATED_GPUS", "3")
    monkeypatch.setenv("EMULATED_GPU_TAKEN_MIB", "100,200,300")
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = files.run_json("doctor")
    assert [device["free"] / files.MIB for device in found["devices"][1:]] == free_mib
    assert found["problems"] == []
    assert emulated() == set()


def test_without_nvml_free_memory_is_unknown(emulated, monkeypatch):
    monkeypatch.setenv("EMULATED_NVML", "0")
    found = files.run_json("doctor")
    assert [(device["free"], device["total"]) for device in found["devices"][1:]] == [(None, 4096 * files.MIB)] * 2
    assert [problem["code"] for problem in found["problems"]] == ["free-memory-unknown"]
    assert emulated() == set()


def test_no_strategy_starts_a_gpu_but_its_target(emulated, from_gpu):
    result = ckptscope.compare(from_gpu, device="cuda:1")
    assert {run.strategy for run in result.runs if run.status == "done"} == set(general_strategies()) - {"as-saved"}
    assert "would use cuda:0" in result.skipped["as-saved"]
    assert result.same_weights
    assert emulated() == {"cuda:1"}


def test_as_saved_goes_to_its_own_gpu_when_it_is_named(emulated, from_gpu):
    (run,) = ckptscope.compare(from_gpu, strategy="as-saved").runs
    assert (run.status, run.state_dict_device) == ("done", "cuda:0")
    assert emulated() == {"cuda:0"}


EVERY_WAY_TO_LOAD = """
import gc, json, sys, torch, ckptscope
from ckptscope.storage.sources import Window
path, device = sys.argv[1:]
loaded = [
    ckptscope.load(path, device),
    ckptscope.load(path, map_location={"cuda:0": device}),
    ckptscope.load(path, map_location=lambda storage, tag: storage.to(device=torch.device(device))),
]
model = torch.nn.ModuleDict({f"layer{n}": torch.nn.Linear(1024, 2048, False, device) for n in range(3)})
loaded.append(ckptscope.load(path, into=model))
places = sorted({str(tensor.device) for state in loaded for tensor in state.values()})

def fail_late(self, at, buffer, read=Window.read_into, done=[]):
    done.append(at)
    if len(done) > 5:
        raise ckptscope.CkptscopeError("the disk failed")
    return read(self, at, buffer)

Window.read_into = fail_late
try:
    ckptscope.load(path, into=model)
except ckptscope.CkptscopeError as error:
    places.append(str(error))
del loaded, model
gc.collect()
print(json.dumps([places, torch._C._cuda_hasPrimaryContext(0), torch.cuda.current_device()]))
"""


def test_loading_to_the_second_gpu_leaves_the_first_alone(cuda, from_gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    places, first_has_started, current = json.loads(files.python(EVERY_WAY_TO_LOAD, from_gpu, "cuda:1"))
    assert places == ["cuda:1", "the disk failed"]
    assert not first_has_started
    assert current == 0


def test_a_full_gpu_gives_torchs_own_error(emulated, from_gpu, monkeypatch):
    monkeypatch.setenv("EMULATED_GPU_TAKEN_MIB", "0,4066")
    done = files.run("compare", from_gpu, "--device", "cuda:1", "--strategy", "move-then-map", "--json")
    (run,) = json.loads(done.stdout)["runs"]
    assert "not expected to fit" in done.stderr
    assert run["status"] == "failed"
    assert "CUDA out of memory" in run["message"]
    assert emulated() == {"cuda:1"}


@pytest.mark.parametrize(
    ("variables", "title", "cure"),
    [
        ({"EMULATED_DRIVER": "12040"}, "the NVIDIA driver is too old", "Update the driver to 580"),
        ({"EMULATED_DRIVER": "12040", "EMULATED_NVML": "0"}, "CUDA does not start", "is too old"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES hides the GPUs", "Unset it"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named_before_a_remap(emulated, from_gpu, monkeypatch, variables, title, cure):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (found,) = files.run_json("check", from_gpu, status=1)["findings"]
    assert title in found["message"]
    assert found["advice"].index(cure) < found["advice"].index("remap")


def test_the_doctor_finds_the_predictions_true(cuda):
    found = ckptscope.doctor(measure=True)
    assert found.measured_on == cuda
    assert found.devices[1].free > 0
    assert found.problems == ()
    assert {each.strategy for each in found.measurements} == set(general_strategies())
    for each in found.measurements:
        assert each.measured.device_bytes == pytest.approx(each.predicted.device_bytes, abs=files.MIB)


@pytest.mark.parametrize("framework", ["transformers.modeling_utils", "accelerate", "lightning"])
def test_the_frameworks_import_on_the_rig(emulated, framework):
    """Its packages come before the project's, and a clash would otherwise only skip those frameworks' tests."""
    package = framework.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    assert importlib.import_module(framework).__name__ == framework
