import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import native

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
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
def no_gpu():
    if torch.accelerator.is_available():
        pytest.skip("needs a machine without an accelerator")
