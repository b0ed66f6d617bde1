"""What crosses between a worker and its parent: programs, failures, and each device's figures."""

import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import ckptscope
from ckptscope.base import codec
from ckptscope.base.errors import Failure, OutOfResource
from ckptscope.loading import reports
from ckptscope.loading.candidate import Candidate
from ckptscope.loading.plan import LoadPlan
from ckptscope.loading.predict import predict
from ckptscope.loading.recording import Recording
from ckptscope.loading.results import DevicePeaks, LoadOptions, Run
from ckptscope.loading.runner import run_once
from ckptscope.loading.worker_process import ask_worker
from ckptscope.steps import Effect, Step, build, load
from ckptscope.worker import messages
from support import files
from support.systems import needs_a_shell

MIB = files.MIB


@pytest.fixture
def plan(tmp_path):
    save_file({"weight": torch.ones(2, 2), "bias": torch.ones(2)}, tmp_path / "m.safetensors")
    with ckptscope.open(tmp_path / "m.safetensors") as checkpoint:
        yield LoadPlan(checkpoint, LoadOptions(model="torch.nn:Linear(2, 2)"))


def measure(plan, *steps):
    return run_once(plan, Candidate("mine", "In no catalogue", list(steps), ""), 0, ckptscope.Job())


def python_that_says(tmp_path, *lines):
    (tmp_path / "lines").write_bytes(b"".join(lines))
    (tmp_path / "python").write_text(f"#!/bin/sh\ncat '{tmp_path / 'lines'}'\n")
    (tmp_path / "python").chmod(0o755)
    return str(tmp_path / "python")


def test_declared_imports_reach_the_worker_and_the_snippet(plan):
    mine = Step("mine", "half = Fraction(1, 2)  # ckptscope.load(", imports=("from fractions import Fraction",))
    run = measure(plan, *build(plan.setting), mine, *load(plan.setting, "cpu"))
    assert (run.status, run.message) == ("done", "")
    assert "import ckptscope" not in run.code
    assert files.python(f"{run.code}\nprint(half, model.weight.sum().item())") == "1/2 4.0\n"


def test_steps_that_declare_no_imports_keep_their_names(plan):
    read = Step("read", "state = load_file(path)", (Effect("load", "cpu"),))
    fill = Step("fill", "ckptscope.load(path, into=model); torch.ones(1)")
    run = measure(plan, *build(plan.setting), read, fill)
    assert (run.status, run.message) == ("done", "")
    assert files.python(f"{run.code}\nprint(model.weight.sum().item())") == "4.0\n"


def test_a_missing_import_fails_only_that_run_and_says_what_to_install(plan):
    run = measure(plan, Step("mine", "pass", imports=("import not_installed_here",)))
    assert run.status == "failed"
    assert "`import not_installed_here`" in run.message
    assert "install" in run.message


def test_a_worker_without_safetensors_says_so_and_still_streams(plan, tmp_path, monkeypatch):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / "sitecustomize.py").write_text("import sys; sys.modules['safetensors'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hidden"), prepend=os.pathsep)
    plain, streamed = ckptscope.compare(tmp_path / "m.safetensors", device="cpu", strategies=["mmap", "stream"]).runs
    assert "`from safetensors.torch import load_file`" in plain.message
    assert "install that there" in plain.message
    assert streamed.status == "done"


def test_the_worker_imports_no_room_above_it(plan):
    rooms = "[m for m in sys.modules if m.startswith(('ckptscope.loading', 'ckptscope.strategies'))]"
    look = Step("look", f"assert not {rooms}, {rooms}", imports=("import sys",))
    run = measure(plan, *build(plan.setting), look)
    assert (run.status, run.message) == ("done", "")


def test_a_real_workers_error_keeps_its_code(plan, tmp_path):
    (tmp_path / "m.safetensors").write_bytes(b"")
    with pytest.raises(ckptscope.CkptscopeError) as here:
        ckptscope.open(tmp_path / "m.safetensors")
    with pytest.raises(type(here.value)) as there:
        measure(plan, *build(plan.setting))
    assert there.value.code == here.value.code != "failed"


@needs_a_shell
def test_a_shortage_keeps_its_type_and_code(tmp_path):
    failure = Failure.of(OutOfResource("No threads.", "out-of-threads"))
    with pytest.raises(OutOfResource, match="No threads") as caught:
        ask_worker(python_that_says(tmp_path, messages.to_line(failure)), messages.ListDevices(), ckptscope.Job())
    assert caught.value.code == "out-of-threads"


@needs_a_shell
def test_lines_that_are_no_message_are_passed_over(tmp_path):
    answer = messages.DeviceList((messages.FoundDevice("cuda:0", "GPU", None, 8),), "2.6", "python")
    noise = [b"[" * 200_000, b'{"type":' * 200_000, b"\xff\xfe", b'{"type": 1}', b'{"type": [], "fields": 1}', b""]
    python = python_that_says(tmp_path, b"\n".join(noise), messages.to_line(answer))
    assert ask_worker(python, messages.ListDevices(), ckptscope.Job()) == answer


def test_each_device_keeps_its_own_peaks_and_the_totals_are_their_sums():
    recording = Recording(Run("a", "A", "running"))
    recording.start(os.getpid())
    for first, second in [((30, 32, 30), (0, 0, 0)), ((0, 32, 30), (5, 20, 7))]:
        devices = {"cuda:0": messages.DeviceMemory(*first), "cuda:1": messages.DeviceMemory(*second)}
        ended = messages.StepEnded(messages.Block("step", ""), 1.0, None, None, 0, 0, 0, devices)
        recording.end_step(ended)
    run = recording.finish("done")
    assert run.devices == {"cuda:0": DevicePeaks(30, 32), "cuda:1": DevicePeaks(7, 20)}
    assert run.peak_device_bytes == 37
    assert run.peak_reserved_bytes == 52
    assert [step.allocated_bytes for step in run.steps] == [30, 5]
    assert [step.devices["cuda:1"].allocated for step in run.steps] == [0, 5]
    assert run.samples[-1].devices["cuda:0"].reserved == 32


def test_a_step_has_read_the_pages_that_it_mapped_and_gave_back(monkeypatch):
    mapped = iter([5, 5, 45, 15, 25, 25])
    watch = SimpleNamespace(bytes_read=lambda: 0, memory=lambda: SimpleNamespace(private=0, mapped=next(mapped)))
    monkeypatch.setattr("ckptscope.loading.recording.ProcessWatch", lambda pid: watch)
    recording = Recording(Run("a", "A", "running"))
    recording.start(os.getpid())
    recording.sample()
    for _ in range(3):
        recording.end_step(messages.StepEnded(messages.Block("step", ""), 1.0, None, None, 0, 0, 0, {}))
    assert [step.read_bytes for step in recording.run.steps] == [40, 10, 0]


def test_the_driver_is_asked_about_each_device(monkeypatch):
    monkeypatch.setattr(
        "ckptscope.loading.recording.DriverWatch",
        lambda uuids, pid: SimpleNamespace(used=lambda: {"a": 100, "b": 20}[uuids[0]]),
    )
    recording = Recording(Run("a", "A", "running"))
    recording.start(os.getpid())
    recording.watch_driver(["b", "a"], ["cuda:0", "cuda:1"])
    recording.note_devices(dict.fromkeys(["cuda:0", "cuda:1"], messages.DeviceMemory(0, 0)))
    recording.sample(ask_driver=True)
    assert [usage.driver for usage in recording.samples[-1].devices.values()] == [20, 100]
    assert recording.samples[-1].driver == 120


def test_a_measured_run_names_its_device(tmp_path, accelerator):
    path = files.save({"w": torch.ones(MIB)}, tmp_path / "w.pth")
    (run,) = files.run_json("compare", path, "--device", accelerator, "--strategy", "move-then-map")["runs"]
    assert list(run["devices"]) == [accelerator]
    own = run["devices"][accelerator]
    assert own["peak_bytes"] == run["peak_device_bytes"]
    assert own["peak_reserved_bytes"] == run["peak_reserved_bytes"]
    assert own["host_to_device_bytes"] == 8 * MIB
    assert run["samples"][-1]["devices"][accelerator]["allocated"] == run["samples"][-1]["allocated"]
    assert run["peak_device_bytes"] == pytest.approx(8 * MIB, rel=0.05)


@pytest.fixture
def predicted(tmp_path):
    """For a file with 12 MiB on one GPU and 16 MiB on another."""
    state = {"a": torch.ones(3 * MIB), "b": torch.ones(4 * MIB)}
    tags = {state["a"].data_ptr(): "cuda:0", state["b"].data_ptr(): "cuda:1"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: tags[storage.data_ptr()])
        torch.save(state, tmp_path / "two.pth")
    with ckptscope.open(tmp_path / "two.pth") as checkpoint:
        return predict(checkpoint, LoadOptions("cuda:2", gpu_memory=1 << 30), None, ckptscope.Job())


def test_a_prediction_has_figures_by_device(predicted):
    runs = {run.strategy: run for run in predicted.runs}

    def holding(mib):
        return DevicePeaks(mib * MIB, mib * MIB, mib * MIB, device_to_host_bytes=0, free_bytes=1 << 30, fits=True)

    assert runs["as-saved"].devices == {
        "cuda:0": replace(holding(12), device_to_host_bytes=12 * MIB),
        "cuda:1": replace(holding(16), device_to_host_bytes=16 * MIB),
        "cuda:2": holding(0),
    }
    assert runs["as-saved"].peak_device_bytes == 28 * MIB
    assert runs["move-then-map"].devices == {"cuda:2": holding(56)}


def test_a_comparisons_json_is_the_comparison_encoded(predicted):
    text = reports.to_json(predicted)
    assert json.loads(text) == codec.encode(predicted)
    assert text.startswith('{"kind": "ckptscope comparison"')
    assert reports.from_json(text) == predicted


def test_a_comparison_saved_without_devices_opens_whole(predicted):
    saved = codec.encode(predicted)
    for run in saved["runs"]:
        del run["devices"]
    assert reports.from_json(json.dumps(saved)).runs == tuple(replace(run, devices={}) for run in predicted.runs)
