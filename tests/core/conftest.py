import pytest
import torch

import ckptscope


@pytest.fixture
def remap(tmp_path):
    def run(source, to=None, **options):
        run.result = ckptscope.remap(source, tmp_path / "out.pth", to, force=True, verify=True, **options)
        return tmp_path / "out.pth"

    return run


@pytest.fixture
def strict_offsets(monkeypatch):
    """torch computes each storage's offset, and fails if the zip disagrees."""
    monkeypatch.setenv("TORCH_SERIALIZATION_DEBUG", "1")
    if torch.__version__ < "2.7":
        yield
        return
    from torch.utils.serialization import config

    with config.patch({"load.calculate_storage_offsets": True}):
        yield
