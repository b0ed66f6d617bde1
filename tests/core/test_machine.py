"""What is made of a machine's torch and driver, with NVML mocked; test_cuda.py has the real calls."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import ckptscope
from ckptscope.loading import machine, machine_problems
from ckptscope.loading.memory.driver import Driver, Gpu, read_driver
from ckptscope.torch_io import accelerators, transfer
from ckptscope.worker.device_list import list_devices, runs_on
from ckptscope.worker.messages import DeviceList, FoundDevice
from support import files
from support.systems import needs_memory_figures

CPU_BUILD = DeviceList((), torch="2.13.0+cpu", python="python")
CUDA_BUILD = DeviceList((), torch="2.13.0+cu130", python="python", built_for="cuda", toolkit="13.0")
DRIVER = Driver("580.1", (13, 0), (Gpu("GPU-aaa", "RTX 4090", 7),))
FOUND = FoundDevice("cuda:0", "RTX 4090", None, 9, uuid="aaa")


@pytest.fixture(autouse=True)
def pci(tmp_path, monkeypatch):
    """An empty bus, on Linux."""
    (tmp_path / "pci").mkdir()
    monkeypatch.setattr(machine_problems, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(machine_problems, "sys", SimpleNamespace(platform="linux"))
    return tmp_path / "pci"


def divided_card():
    """NVML with a whole card, and one in MIG mode whose second slot is empty."""
    instances = {0: "MIG-ccc", 2: "MIG-ddd"}
    free = {"GPU-aaa": 1, "GPU-bbb": 80, "MIG-ccc": 10, "MIG-ddd": 20}
    return SimpleNamespace(
        nvmlInit=bool,
        nvmlShutdown=bool,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=["GPU-bbb", "GPU-aaa"].__getitem__,
        nvmlDeviceGetUUID=str,
        nvmlDeviceGetMigMode={"GPU-bbb": [1, 1]}.__getitem__,
        nvmlDeviceGetMaxMigDeviceCount=lambda card: 3,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda card, index: instances[index],
        nvmlDeviceGetGpuInstanceId={"MIG-ccc": 1, "MIG-ddd": 5}.get,
        nvmlDeviceGetComputeInstanceId=lambda instance: 0,
        nvmlDeviceGetMemoryInfo=lambda handle: SimpleNamespace(free=free[handle]),
    )


@pytest.mark.parametrize(
    ("uuid", "visible", "free"),
    [
        ("AAA", None, 1),
        ("ddd", None, 20),
        ("bbb", "MIG-cc", 10),
        ("bbb", "MIG-GPU-bbb/5/0", 20),
        ("bbb", "0", None),
        ("eee", None, None),
    ],
)
def test_a_mig_instance_never_gets_its_cards_figure(monkeypatch, uuid, visible, free):
    monkeypatch.setitem(sys.modules, "pynvml", divided_card())
    assert read_driver().free_on(uuid, visible) == free


@pytest.mark.parametrize(
    ("answer", "driver", "expected"),
    [
        (CPU_BUILD, DRIVER, [("cpu-only-torch", True)]),
        (CPU_BUILD, Driver(), [("cpu-only-torch", False)]),
        (replace(CPU_BUILD, built_for="mps"), Driver(), []),
        (CUDA_BUILD, Driver(), []),
        (CUDA_BUILD, replace(DRIVER, cuda=(12, 8)), [("driver-too-old", True)]),
        (CUDA_BUILD, Driver(needs_restart=True), [("driver-mismatch", True)]),
        (replace(CUDA_BUILD, visible="-1"), DRIVER, [("gpus-hidden", True)]),
        (replace(CUDA_BUILD, toolkit="13.2", complaint="Error 802"), DRIVER, [("cuda-failed", True)]),
        (replace(CUDA_BUILD, devices=(FOUND,)), DRIVER, []),
        (replace(CUDA_BUILD, devices=(FOUND,)), Driver(), [("free-memory-unknown", False)]),
        (replace(CUDA_BUILD, devices=(replace(FOUND, has_kernels=False),)), DRIVER, [("gpu-unsupported", False)]),
    ],
)
def test_problems(answer, driver, expected):
    assert [(each.code, each.hides_gpu) for each in machine.describe_machine(answer, driver).problems] == expected


def test_a_card_with_no_driver_is_found_on_the_bus(pci):
    (pci / "0000-01").mkdir()
    (pci / "0000-01" / "vendor").write_text("0x10de\n")
    (pci / "0000-01" / "class").write_text("0x030200\n")
    assert [each.code for each in machine.describe_machine(CUDA_BUILD, Driver()).problems] == ["no-driver"]


@pytest.mark.parametrize(
    ("capability", "runs"), [((7, 0), False), ((8, 9), True), ((9, 0), False), ((10, 3), True), ((13, 0), True)]
)
def test_which_gpus_a_build_has_kernels_for(capability, runs):
    assert runs_on(["sm_75", "sm_86", "sm_100", "compute_120"], *capability) is runs


def pretend(monkeypatch, answer, driver):
    monkeypatch.setattr(machine, "ask_worker", lambda *_: answer)
    monkeypatch.setattr(machine, "read_driver", lambda: driver)


def test_an_owner_is_told_to_mend_torch_before_remapping(tmp_path, monkeypatch):
    pretend(monkeypatch, CPU_BUILD, DRIVER)
    path = files.save(files.weights(), tmp_path / "f", "cuda:0")
    report = ckptscope.check(path)
    (found,) = report.findings
    assert found.message.endswith("saved on cuda:0, but torch is a CPU-only build.")
    assert found.advice.index("RTX 4090") < found.advice.index("CUDA 13.x or older") < found.advice.index("remap")
    assert "pip uninstall torch" in report.cause
    with pytest.raises(ckptscope.DeviceMissing, match=r"cuda:0 cannot be used.*CPU-only build.*pip uninstall"):
        ckptscope.compare(path, device="cuda:0")


@pytest.mark.parametrize(("tag", "on"), [("mps", None), ("cuda:0", "cpu")])
def test_a_cuda_build_is_not_advised_where_it_would_not_help(tmp_path, monkeypatch, tag, on):
    pretend(monkeypatch, CPU_BUILD, DRIVER)
    (found,) = ckptscope.check(files.save(files.weights(), tmp_path / "f", tag), on=on).findings
    assert found.advice.startswith("Remap it")


def test_with_free_memory_unknown_only_what_exceeds_the_card_is_judged(tmp_path, monkeypatch):
    pretend(monkeypatch, replace(CUDA_BUILD, devices=(replace(FOUND, total=40 * files.MIB),)), Driver())
    path = files.save(files.big_weights(2, 16), tmp_path / "f")
    runs = ckptscope.predict(path, device="cuda:0", strategies=["stream", "move-then-map"]).runs
    assert [run.fits for run in runs] == [None, False]


@needs_memory_figures
def test_the_doctor_measures_against_predictions():
    found = files.run_json("doctor", "--measure", "--device", "cpu")
    assert found["torch"] == torch.__version__
    assert found["devices"][0]["name"] == "cpu"
    assert [each["status"] for each in found["measurements"]] == ["done"] * 4
    for each in found["measurements"]:
        assert each["measured"]["host_bytes"] == pytest.approx(each["predicted"]["host_bytes"], abs=8 * files.MIB)


def test_the_doctor_reports_a_bad_interpreter(tmp_path):
    text = files.run("doctor", "--measure", "--python", tmp_path / "absent").stdout
    assert "torch: not available" in text
    assert "[no-torch] Cannot start" in text


@pytest.fixture
def cpu_build_of_2_6(monkeypatch):
    def refuse():
        raise RuntimeError("Cannot access accelerator device when none is available.")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", refuse)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)


def test_a_cpu_build_of_torch_2_6_is_named(cpu_build_of_2_6):
    (problem,) = machine_problems.find_problems(list_devices(), DRIVER)
    assert problem.code == "cpu-only-torch"


def test_with_torch_2_6_a_numbered_gpu_is_called_missing(cpu_build_of_2_6, tmp_path):
    with pytest.raises(ckptscope.DeviceMissing, match="no cuda:0"):
        ckptscope.load(files.save(files.weights(), tmp_path / "f"), device_map={"": 0})


def test_nothing_is_pinned_for_mps(monkeypatch):
    asked, empty = [], torch.empty
    monkeypatch.setattr(accelerators, "available", lambda: ["mps"])
    monkeypatch.setattr(torch, "empty", lambda size, **options: asked.append(options) or empty(size))
    accelerators.Accelerator("mps").staging_buffer(8)
    assert asked == [{"dtype": torch.uint8, "device": "cpu"}]


def test_mps_is_waited_for_by_its_own_call(monkeypatch):
    waits = []
    monkeypatch.setattr(accelerators, "available", lambda: ["mps"])
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append("mps"))
    accelerators.Accelerator("mps").synchronize()
    assert waits == ["mps"]


@pytest.mark.parametrize("tensor", [torch.empty(4, device="meta"), torch.zeros(1).expand(4)])
def test_only_whole_host_memory_is_read_into(tensor):
    with pytest.raises(ckptscope.CkptscopeError):
        transfer.host_bytes(tensor)
