"""What is said of the page cache: for any size of file, and to a user who may only read it."""

import os
import sys
import types

import psutil
import pytest
import torch

import ckptscope
from ckptscope.base import system
from ckptscope.base.jobs import Job
from ckptscope.loading import runner
from support import files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is cached")

# It opens the file first, since that user may not enter pytest's folders.
AS_A_READER = """
import os, sys
from ckptscope.base import page_cache, system
from ckptscope.base.jobs import Job
from ckptscope.loading.runner import prepare_cache

path = f"/proc/self/fd/{os.open(sys.argv[1], os.O_RDONLY)}"
os.setgid(65534)
os.setuid(65534)
assert not os.access(path, os.W_OK)
print(prepare_cache([path], Job(), cold=True), [system.is_cached(path) for _ in range(3)])
print(prepare_cache([path], Job(), cold=False), system.is_cached(path), system.is_cached(path, share=0.999))
"""


@pytest.fixture
def evicted(tmp_path):
    path = files.write(tmp_path / "data", os.urandom(8 * files.MIB))
    if not system.evict(str(path)):
        pytest.skip("this file system cannot drop a file from its cache")
    return path


def test_the_share_is_counted(evicted):
    assert system.is_cached(str(evicted)) is False
    with evicted.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        file.read(2 * files.MIB)
    assert system.is_cached(str(evicted), share=0.2) is True
    assert system.is_cached(str(evicted), share=0.5) is False


def test_a_user_who_cannot_write_the_file(evicted):
    if os.geteuid():
        pytest.skip("only root can make a file that another user owns")
    evicted.chmod(0o644)
    cold, warm = files.python(AS_A_READER, evicted).splitlines()
    assert cold == "cold [False, False, False]"
    assert warm == "warm True None"


def test_a_file_that_cannot_be_mapped_is_unknown():
    assert system.is_cached("/sys/kernel/mm/transparent_hugepage/enabled") is None


@pytest.mark.parametrize("mmap", [False, True])
def test_a_file_larger_than_the_memory(tmp_path, mmap):
    size = psutil.virtual_memory().total + psutil.swap_memory().total + (1 << 30)
    with torch.serialization.skip_data():  # The file is a hole, and takes no disk.
        state = {f"w{n}": torch.empty(1 << 30, dtype=torch.uint8) for n in range(size >> 30)}
        torch.save({"small": torch.empty(4), **state}, tmp_path / "huge.pth")
    assert system.is_cached(str(tmp_path / "huge.pth")) is False
    loaded = ckptscope.load(tmp_path / "huge.pth", device="cpu", select="small", mmap=mmap)
    assert loaded.tolist() == [0, 0, 0, 0]


def test_a_run_is_warm_only_if_the_file_is(evicted, monkeypatch):
    paths = [str(evicted)]
    with monkeypatch.context() as patch:
        patch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=files.MIB))
        assert runner.prepare_cache(paths, Job(), cold=False).startswith("unknown")
    with monkeypatch.context() as patch:
        patch.setattr(system, "is_cached", lambda path, share: False)
        assert runner.prepare_cache(paths, Job(), cold=False).startswith("unknown")
    assert runner.prepare_cache(paths, Job(), cold=False) == "warm"


def test_a_run_is_not_cold_where_that_cannot_be_told(evicted, monkeypatch):
    monkeypatch.setattr(system, "is_cached", lambda path, share: None)
    assert runner.prepare_cache([str(evicted)], Job(), cold=True).startswith("unknown")
