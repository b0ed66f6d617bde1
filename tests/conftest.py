import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import native

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
# The frameworks that write our test files must report to nobody.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_IMPLICIT_TOKEN="1", DO_NOT_TRACK="1")
# On a GPU, from_pretrained would otherwise download kernels.
os.environ["USE_HUB_KERNELS"] = "0"
if paths := os.environ.get("PYTHONPATH"):
    # A bare checkout runs with PYTHONPATH=core, and some children start in other folders.
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    """No test touches the user's settings, cache or desktop."""
    home = tmp_path_factory.mktemp("home")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"XDG_{name}_HOME", str(home / name.lower()))
    monkeypatch.delenv("CKPTSCOPE_PYTHON", raising=False)


@pytest.fixture
def twin(monkeypatch):
    """Child processes gain the devices twin:0 and twin:1. Returns the folder that does that."""
    if reason := native.why_no_second_device():
        pytest.skip(reason)
    folder = native.second_device_path()
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


@pytest.fixture(params=["twin", pytest.param("hardware", marks=pytest.mark.gpu)])
def accelerator(request):
    """A device for child processes: the twin, and under the `gpu` marker a real one."""
    if request.param == "twin":
        request.getfixturevalue("twin")
        return "twin:0"
    if not torch.accelerator.is_available():
        pytest.skip("no accelerator")
    kind = torch.accelerator.current_accelerator().type
    return kind if kind == "mps" else f"{kind}:0"


@pytest.fixture
def cuda():
    """An NVIDIA GPU, real or emulated. A test that uses it needs the `gpu` marker."""
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return "cuda:0"


@pytest.fixture
def emulated(tmp_path, monkeypatch):
    """Only on emulated CUDA, which a test sizes for its children with the variables in emulated_cuda/run.py.

    Returns a function that gives the devices on which any child has started a context.
    """
    if "EMULATED_CUDA" not in os.environ:
        pytest.skip("needs tests/support/emulated_cuda/run.py")
    log = tmp_path / "contexts.log"
    log.touch()
    monkeypatch.setenv("EMULATED_GPU_LOG", str(log))
    return lambda: {line.split()[-1] for line in log.read_text().splitlines()}


@pytest.fixture
def no_gpu():
    if torch.accelerator.is_available():
        pytest.skip("needs a machine without an accelerator")
