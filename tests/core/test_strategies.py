import argparse
import csv
import io
import os
import runpy
import textwrap
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import ckptscope
from ckptscope.loading import reports
from ckptscope.loading.catalogue import general_strategies
from ckptscope.loading.compare import compare
from ckptscope.loading.plan import LoadPlan
from ckptscope.loading.predict import predict
from ckptscope.loading.results import DeviceInfo, LoadOptions, Machine, RunUpdate
from ckptscope.loading.steps import MAP_STYLES
from support import files, systems, troubles
from support.systems import needs_memory_figures, workers

W = 64 * files.MIB
MODEL = """
    import torch
    from torch import nn
    class Net(nn.Module):
        def __init__(self, width=4):
            super().__init__()
            self.embed, self.head = nn.Embedding(9, width), nn.Linear(width, 9)
            self.head.weight = self.embed.weight
            self.mask = torch.ones(2)
            self.register_buffer("cache", torch.ones(2), persistent=False)
"""


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return files.save(files.big_weights(), tmp_path_factory.mktemp("weights") / "w.pth")


@pytest.fixture
def own_model(tmp_path):
    """A DataParallel training checkpoint, and the spec of its model."""
    (tmp_path / "my net.py").write_text(textwrap.dedent(MODEL))
    shared = torch.arange(27.0).view(9, 3)
    state = {"module.embed.weight": shared, "module.head.weight": shared, "module.head.bias": torch.ones(9)}
    return files.save({"epoch": 1, "it's": state}, tmp_path / "it's.pth"), f"{tmp_path / 'my net.py'}:Net(width=3)"


def measure(path, *strategies, job=None, **options):
    with ckptscope.open(path) as checkpoint:
        return compare(checkpoint, LoadOptions(strategies=strategies, **options), job or ckptscope.Job())


def foresee(path, machine=None, **options):
    with ckptscope.open(path) as checkpoint:
        prediction = predict(checkpoint, LoadOptions(**options), lambda: machine, ckptscope.Job())
    return {run.strategy: run for run in prediction.runs}


@needs_memory_figures
def test_host_peaks_on_the_cpu(weights):
    result, predicted = files.run_json("compare", weights, "--device", "cpu"), foresee(weights)
    peaks = {run["strategy"]: run["peak_host_bytes"] / W for run in result["runs"]}
    assert peaks == pytest.approx({"cpu-then-move": 2, "mmap": 1, "meta-assign": 0, "stream": 1}, abs=0.08)
    assert peaks == pytest.approx({name: run.peak_host_bytes / W for name, run in predicted.items()}, abs=0.08)
    assert result["runs"][2]["peak_mapped_bytes"] >= 0.95 * W
    assert (result["recommended"] in ("mmap", "stream"), result["same_weights"]) == (True, True)
    assert [run["strategy"] for run in result["runs"] if run["file_backed"]] == ["meta-assign"]
    assert "meta-assign needs less, but stays mapped" in result["verdict"]
    assert result["verdict"].startswith("Best in plain torch: mmap.")
    assert "Saving over the file" in result["runs"][2]["code"]


def test_the_table_holds_on_a_device(weights, accelerator):
    result, device = measure(weights, device=accelerator), accelerator
    table = {
        "as-saved": ("cpu", "cpu", 0, 0),
        "map-only": (device, "cpu", 1, 1),
        "map-then-move": (device, device, 1, 2),
        "move-then-map": (device, device, 2, 2),
        "cpu-then-move": ("cpu", device, 1, 1),
        "mmap": ("cpu", device, 1, 1),
        "meta-assign": (device, device, 1, 1),
        "stream": (device, device, 1, 1),
    }
    for runs in (result.runs, foresee(weights, device=device, gpu_memory=W).values()):
        assert {
            r.strategy: (
                r.state_dict_device,
                r.model_device,
                round(r.peak_device_bytes / W, 1),
                r.host_to_device_bytes / W,
            )
            for r in runs
        } == table
    steps = result.runs[1].steps
    assert (steps[0].name, steps[3].name, steps[3].device_to_host_bytes) == ("start the device", "load_state_dict", W)
    assert result.same_weights
    assert "map-only leaves the model on the CPU" in result.verdict


@pytest.mark.parametrize("style", MAP_STYLES[1:])
def test_every_way_to_write_map_location_agrees(weights, accelerator, style):
    (run,) = measure(weights, "map-only", device=accelerator, map_location=style).runs
    assert (run.state_dict_device, run.model_device, run.host_to_device_bytes) == (accelerator, "cpu", W)


def test_running_out_of_device_memory(weights, accelerator, monkeypatch):
    monkeypatch.setenv("TWIN_CAPACITY", str(W * 3 // 2))
    if accelerator.startswith("cuda"):
        share = W * 1.5 / torch.cuda.get_device_properties(0).total_memory
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"per_process_memory_fraction:{share:.6f}")
    elif not accelerator.startswith("twin"):
        pytest.skip("this device's memory cannot be capped")
    done = files.run("compare", weights, "--device", accelerator, "--strategy", "move-then-map", "--json")
    (run,) = reports.from_json(done.stdout).runs
    assert (run.status, run.steps[-1].name) == ("failed", "torch.load")
    assert "out of memory" in run.message
    assert max(sample.allocated or 0 for sample in run.samples) >= W
    assert not accelerator.startswith("twin") or "not expected to fit" in done.stderr


@pytest.mark.parametrize("status", [pytest.param("killed", marks=systems.not_on_windows("no signals")), "cancelled"])
def test_a_stopped_run_keeps_its_curve_and_leaves_no_worker(weights, status):
    def stop(event):
        if isinstance(event, RunUpdate) and event.run.samples and event.run.status == "running":
            job.token.cancel() if status == "cancelled" else [worker.kill() for worker in workers()]

    job = ckptscope.Job(stop)
    (run,) = measure(weights, "cpu-then-move", job=job).runs
    assert (run.status, bool(run.samples), workers()) == (status, True, [])


def test_assign_splits_ties_and_leaves_buffers_on_meta(own_model):
    result = measure(own_model[0], "meta-assign", "stream", model=own_model[1])
    assert (result.runs[0].split_ties, result.runs[0].left_on_meta) == (
        (("embed.weight", "head.weight"),),
        ("cache", "mask"),
    )
    assert (result.recommended, result.same_weights) == ("stream", True)


@pytest.mark.parametrize("name", general_strategies())
def test_copied_code_runs_as_it_is(own_model, name):
    with ckptscope.open(own_model[0]) as checkpoint:
        plan = LoadPlan(checkpoint, LoadOptions(model=own_model[1]))
    code = plan.snippet(plan.candidate(name))
    assert files.python(f"{code}\nprint(model.head.weight.sum().item())") == "351.0\n"


REFUSED = {
    "call": lambda p: files.save(
        {"args": argparse.Namespace(net=files.net()), "x": troubles.Runs(f"{p}.ran")}, p, "cuda:0"
    ),
    "legacy": lambda p: files.save([torch.ones(2), {"x": troubles.Runs(f"{p}.ran")}], p, "cuda:0", legacy=True),
    "pickle": lambda p: files.dump({"w": torch.ones(2), "x": troubles.Runs(f"{p}.ran")}, p, "cuda:0"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_refused_file_runs_without_its_code(tmp_path, kind, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    result = measure(REFUSED[kind](tmp_path / "f"), "cpu-then-move", "stream")
    assert [(run.status, run.message) for run in result.runs] == [("done", "")] * 2
    assert result.same_weights
    assert "--portable" in result.runs[0].code
    assert not (tmp_path / "f.ran").exists()


def test_trust_runs_the_files_code(tmp_path):
    (run,) = measure(REFUSED["call"](tmp_path / "f"), "cpu-then-move", trust=True).runs
    assert (run.status, (tmp_path / "f.ran").exists()) == ("done", True)


def test_other_formats_use_their_own_loaders(tmp_path):
    save_file(dict(files.weights()), tmp_path / "m.safetensors")
    for path, call in (
        (tmp_path / "m.safetensors", "load_file(path)"),
        (files.traced_on_gpu(tmp_path / "traced")[0], "torch.jit.load("),
        (files.sharded(tmp_path / "shards", files.weights(), tag="cuda:0"), "for shard in shards"),
    ):
        (run,) = measure(path, "cpu-then-move").runs
        assert (run.status, run.model_device, call in run.code) == ("done", "cpu", True)


def test_mmap_says_why_it_cannot_apply(tmp_path):
    members = files.records(files.save(files.weights(), tmp_path / "a"))
    for path, words in (
        (files.save(files.weights(), tmp_path / "old", legacy=True), "before torch 1.6"),
        (files.zipped(tmp_path / "packed", members, compression=8), "wrong values"),
    ):
        (run,) = measure(path, "mmap").runs
        assert (run.status, words in run.message) == ("failed", True)


def test_repeats_cold_runs_and_reports(weights):
    result = measure(weights, "mmap", repeat=3, cold=True)
    (run,) = result.runs
    assert run.seconds == sorted(run.repeat_seconds)[1]
    assert run.cache.startswith(("cold", "unknown"))
    assert reports.from_json(reports.to_json(result)) == result
    rows = list(csv.DictReader(io.StringIO(reports.to_csv(replace(result, file="=1+1")))))
    assert (len(rows), rows[0]["file"]) == (len(run.steps), "'=1+1")


def test_a_comparison_of_version_1_opens():
    saved = (
        '{"version": 1, "file": "f", "device": "cpu", "weights": "", "weights_bytes": 4, "verdict": "v", "runs": [%s]}'
    )
    run = '{"strategy": "mmap", "title": "t", "status": "done", "samples": [{"time": 0, "private": 5}]}'
    assert reports.from_json(saved % run).runs[0].samples[0].private == 5
    for bad in (saved.replace("1", "2") % "", saved % "3", "[]"):
        with pytest.raises(ckptscope.CkptscopeError):
            reports.from_json(bad)


def test_will_it_fit(weights, no_gpu):
    runs = foresee(weights, device="cuda:0", gpu_memory=W * 3 // 2)
    assert [name for name, run in runs.items() if not run.fits] == ["move-then-map"]
    assert {run["fits"] for run in files.run_json("predict", weights, "--device", "cuda:0")["runs"]} == {None}


def test_a_users_files_cannot_shadow_the_workers_imports(own_model, tmp_path):
    for name in ("random", "queue", "torch", "ckptscope", "channel"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    result = files.run_json("compare", own_model[0], "--strategy", "mmap", "--model", own_model[1], cwd=tmp_path)
    assert result["runs"][0]["status"] == "done"


@systems.not_on_windows("the environment is laid out as on POSIX, with symbolic links")
def test_workers_run_in_a_python_without_ckptscope(weights, tmp_path):
    files.python("import sys, venv; venv.create(sys.argv[1], symlinks=True)", tmp_path / "env")
    arguments = ("compare", weights, "--strategy", "stream", "--python", tmp_path / "env")
    assert "cannot import torch" in files.run(*arguments, status=1).stderr
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    installed = os.path.dirname(os.path.dirname(torch.__file__))
    for name in os.listdir(installed):
        if not any(word in name.lower() for word in ("ckptscope", "psutil", "numpy", "click", ".pth")):
            (packages / name).symlink_to(f"{installed}/{name}")
    assert files.run_json(*arguments)["runs"][0]["status"] == "done"


def test_a_model_that_the_shards_do_not_fill_is_not_recommended(tmp_path):
    result = measure(files.sharded(tmp_path / "shards", files.weights()), "mmap", model="torch.nn:Linear(2, 2)")
    assert (result.runs[0].not_in_file, result.recommended) == (("weight", "bias"), None)


def test_assign_is_not_recommended_for_a_model_that_was_never_seen(weights):
    result = files.run_json("predict", weights, "--device", "cuda:0", "--gpu-memory", "1GiB")
    assert result["recommended"] == "stream"


def test_a_predicted_curve_reaches_its_peak(tmp_path):
    state = {"model": files.big_weights(1), "ema": files.big_weights(1)}
    for run in foresee(files.save(state, tmp_path / "f"), device="cuda:0", gpu_memory=W).values():
        assert max(sample.allocated for sample in run.samples) == run.peak_device_bytes
        assert run.strategy != "map-only" or run.peak_device_bytes == 2 * max(s.allocated_bytes for s in run.steps)


def test_copied_code_fits_wrapped_tied_and_quantized_models(own_model, tmp_path):
    (tmp_path / "more.py").write_text(
        "import torch\n"
        "wrapped = lambda: torch.nn.ModuleDict({'module': torch.nn.Linear(2, 2)})\n"
        "quantized = lambda: torch.ao.quantization.quantize_dynamic(\n"
        "    torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2)))\n"
    )
    builders = runpy.run_path(str(tmp_path / "more.py"))
    cases = {
        files.save(builders[n]().state_dict(), tmp_path / n): f"{tmp_path}/more.py:{n}"
        for n in ("wrapped", "quantized")
    }
    save_file({"embed.weight": torch.ones(9, 3), "head.bias": torch.ones(9)}, tmp_path / "tied.safetensors")
    for path, spec in (cases | {tmp_path / "tied.safetensors": own_model[1]}).items():
        (run,) = measure(path, "cpu-then-move", model=spec).runs
        assert (run.status, run.message, run.not_in_file) == ("done", "", ())


def test_mps_has_its_own_lambda_and_shares_the_hosts_memory(weights):
    runs = foresee(weights, device="mps", map_location="lambda", gpu_memory=W * 3 // 2)
    assert "storage.mps()" in runs["map-only"].code
    assert (runs["cpu-then-move"].fits, runs["stream"].fits) == (False, True)


CPU = DeviceInfo("cpu", "Host memory", None)


@pytest.mark.parametrize(
    ("machine", "target", "fits"),
    [
        (Machine((CPU,)), "cpu", False),
        (Machine((CPU,)), "cuda:0", False),
        (Machine((CPU,)), "mps", False),
        (Machine((CPU,)), "cuda:1", True),
        (Machine((CPU,), problem="no torch"), "cpu", None),
        (Machine((CPU, DeviceInfo("cuda:1", "small", 1))), "cpu", False),
        (Machine((CPU, DeviceInfo("cuda:1", "large", 10 * W))), "cpu", True),
    ],
)
def test_as_saved_fits_only_where_its_device_is(tmp_path, machine, target, fits):
    path = files.save(files.weights(), tmp_path / "f", "cuda:1")
    assert foresee(path, machine, device=target, gpu_memory=10 * W)["as-saved"].fits is fits


def test_starting_the_device_does_not_count_against_a_run(weights, accelerator):
    (run,) = measure(weights, "mmap", device=accelerator).runs
    start, *counted = run.steps
    assert run.start_seconds == start.seconds
    assert run.seconds == pytest.approx(sum(step.seconds for step in counted))
    after = [sample.private for sample in run.samples if sample.time >= start.start + start.seconds]
    assert run.peak_host_bytes == max(after) - start.private_bytes


def test_a_run_reports_each_phase_and_step(weights):
    events = []
    measure(weights, "mmap", job=ckptscope.Job(events.append))
    running = [(e.phase, e.step) for e in events if isinstance(e, RunUpdate) and e.run.status == "running"]
    steps = ["build the model", "torch.load", "load_state_dict", "model.to", "read the weights"]
    assert [each for each in dict.fromkeys(running) if each != ("stepping", "")] == [
        ("starting", ""),
        ("caching", ""),
        *(("stepping", step) for step in steps),
        ("checking", ""),
    ]


def test_leaving_a_strategy_out_lets_its_twin_run(weights):
    assert list(foresee(weights, without=("cpu-then-move", "stream"))) == ["as-saved", "mmap", "meta-assign"]
