"""Workers forked from a parent that has imported torch: they measure what a fresh process does."""

import os
import platform
import signal
import socket
import sys

import psutil
import pytest
import torch

import ckptscope
from ckptscope.loading.forked import forking
from support.systems import workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")

WEIGHTS = 64 << 20
# Each worker that builds it writes down who it is.
MODEL = """
import os, torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        with open(os.path.join(os.path.dirname(__file__), "seen"), "a") as seen:
            print(os.getpid(), os.getppid(), torch.initial_seed(), os.environ.get("MARK"), file=seen)
"""


@pytest.fixture
def run(tmp_path):
    """Compares two strategies, and returns what their workers wrote."""
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "net.pth")
    (tmp_path / "net.py").write_text(MODEL)

    def run(**options):
        strategies = ["cpu-then-move", "stream"]
        result = ckptscope.compare(tmp_path / "net.pth", model=f"{tmp_path}/net.py:Net", strategy=strategies, **options)
        assert [each.status for each in result.runs] == ["done", "done"]
        return [line.split() for line in (tmp_path / "seen").read_text().splitlines()[-2:]]

    return run


def children():
    return set(psutil.Process().children(recursive=True))


def test_each_run_has_its_own_process_and_seed_and_none_is_left(run):
    before = children()
    (pid, parent, seed, _), (next_pid, next_parent, next_seed, _) = run()
    assert parent == next_parent != str(os.getpid())
    assert pid != next_pid
    assert seed != next_seed
    assert children() <= before


def test_forked_and_fresh_runs_agree(tmp_path, monkeypatch):
    torch.save({f"w{at}": torch.rand(1 << 20) for at in range(16)}, tmp_path / "w.pth")
    strategies = ["cpu-then-move", "mmap", "stream"]
    forked = ckptscope.compare(tmp_path / "w.pth", strategy=strategies)
    monkeypatch.setenv("CKPTSCOPE_FORK", "0")
    fresh = ckptscope.compare(tmp_path / "w.pth", strategy=strategies)
    for ours, theirs in zip(forked.runs, fresh.runs, strict=True):
        assert ours.fingerprint == theirs.fingerprint != ""
        assert ours.peak_host_bytes == pytest.approx(theirs.peak_host_bytes, abs=WEIGHTS / 20)
        assert ours.peak_mapped_bytes == pytest.approx(theirs.peak_mapped_bytes, abs=WEIGHTS / 20)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc can be told to release its free pages")
@pytest.mark.parametrize("fork", ["1", "0"])
def test_memory_freed_before_the_baseline_hides_none_of_the_load(tmp_path, monkeypatch, fork):
    monkeypatch.setenv("CKPTSCOPE_FORK", fork)
    torch.save({f"w{at}": torch.rand(1 << 14) for at in range(128)}, tmp_path / "w.pth")
    (run,) = ckptscope.compare(tmp_path / "w.pth", strategy="cpu-then-move").runs
    model_and_dict = 2 * (8 << 20)
    assert run.peak_host_bytes >= 0.98 * model_and_dict


def test_a_changed_environment_reaches_the_next_worker(run, monkeypatch):
    with forking():
        first = run()
        assert run()[0][1] == first[0][1]
        monkeypatch.setenv("MARK", "new")
        assert [mark for *_, mark in run()] == ["new", "new"]


def test_an_installed_package_retires_the_parent(run, tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    with forking():
        first = run()[0][1]
        (packages / "new_package").mkdir()
        assert run()[0][1] not in (first, str(os.getpid()))


def test_a_parent_that_has_a_thread_forks_nothing(run, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    starts_thread = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    (tmp_path / "site" / "sitecustomize.py").write_text(starts_thread)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    assert {parent for _, parent, *_ in run()} == {str(os.getpid())}


def test_an_interpreter_behind_a_wrapper_is_started_fresh(run, tmp_path):
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    wrapper.chmod(0o755)
    first, second = run(python=wrapper)
    assert first[1] != second[1]


def test_a_default_socket_timeout_does_not_end_the_parent(run):
    usual = socket.getdefaulttimeout()
    socket.setdefaulttimeout(30)
    try:
        first, second = run()
    finally:
        socket.setdefaulttimeout(usual)
    assert first[1] == second[1] != str(os.getpid())


def test_a_caller_that_blocks_sigchld_still_hears_of_each_exit(run):
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    try:
        first, second = run()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)
    assert first[1] == second[1] != str(os.getpid())


def test_a_killed_parent_is_replaced(run):
    with forking():
        first = psutil.Process(int(run()[0][1]))
        first.kill()
        os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
        assert run()[0][1] not in (str(first.pid), str(os.getpid()))


@pytest.mark.parametrize("status", ["killed", "cancelled"])
def test_a_stopped_run_says_so_and_leaves_no_worker(tmp_path, status):
    torch.save({"w": torch.ones(1 << 22)}, tmp_path / "w.pth")
    token = ckptscope.CancelToken()

    def stop(update):
        if isinstance(update, ckptscope.RunUpdate) and update.run.samples and update.run.status == "running":
            token.cancel() if status == "cancelled" else [worker.kill() for worker in workers()]

    with forking():
        (stopped,) = ckptscope.compare(tmp_path / "w.pth", strategy="mmap", on_update=stop, cancel=token).runs
        assert stopped.status == status
        assert workers() == []
