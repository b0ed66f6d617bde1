"""The grid's figures, held against torch, and the cache that keeps them."""

import collections
import math
import os
from pathlib import Path

import pytest
import torch

import ckptscope
from ckptscope.base import system
from ckptscope.storage.sources import FileSource
from support import runs
from support.systems import ON_WINDOWS

NAN, INF = float("nan"), float("inf")


@pytest.fixture
def bytes_read(monkeypatch):
    """Of tensors' data, by file name."""
    if ON_WINDOWS:
        pytest.skip("there the index is read through the same call")
    counts, read_into = collections.Counter(), FileSource.read_into

    def counting(source, offset, buffer):
        counts[os.path.basename(source.path)] += len(buffer)
        read_into(source, offset, buffer)

    monkeypatch.setattr(FileSource, "read_into", counting)
    return counts


def layer(history, name):
    return next(each for each in history.layers if each.name == name)


MAKERS = {
    "several blocks": lambda: torch.randn(700, 500),
    "bfloat16": lambda: torch.randn(30, 7).bfloat16(),
    "float16 near its limit": lambda: (torch.rand(50) * 6e4).half(),
    "squares overflow": lambda: torch.randn(50) * 1e30,
    "squares vanish": lambda: torch.randn(50) * 1e-30,
    "transposed": lambda: torch.randn(9, 4).T,
    "expanded": lambda: torch.randn(3, 1).expand(3, 100_000),
    "overlapping": lambda: torch.randn(2000).unfold(0, 1000, 1),
    "complex": lambda: torch.randn(20, dtype=torch.complex64),
    "one number": lambda: torch.randn(()),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_norms_and_changes_are_torchs(tmp_path, make):
    torch.manual_seed(0)
    tensors = [make() for _ in range(3)]
    for step, tensor in enumerate(tensors):
        runs.save(tmp_path, f"step_{step}.pt", {"fc.weight": tensor})
    (found,) = ckptscope.history(tmp_path).layers
    wide = [tensor.to(torch.complex128) for tensor in tensors]
    assert found.norms == pytest.approx([tensor.norm().item() for tensor in wide], rel=1e-5, abs=0)
    changes = [((wide[at] - wide[at - 1]).norm() / wide[at - 1].norm()).item() for at in (1, 2)]
    assert found.changes[1:] == pytest.approx(changes, rel=1e-5)


def test_a_change_that_keeps_the_norm_is_seen(tmp_path):
    for step, values in enumerate(([3.0, 4.0], [4.0, 3.0], [4.0, 3.0], [1.0, 2.0, 3.0])):
        runs.save(tmp_path, f"step_{step}.pt", {"w": torch.tensor(values)})
    assert ckptscope.history(tmp_path).layers[0].changes == pytest.approx([None, math.sqrt(2) / 5, 0, None])


def test_the_layer_that_blew_up(tmp_path):
    found = ckptscope.history(runs.diverging(tmp_path))
    assert found.first_non_finite == ckptscope.NonFinite("step_400.pt", ("model.2.weight",))
    assert (found.largest_growth.checkpoint, found.largest_growth.key) == ("step_200.pt", "model.2.weight")
    assert layer(found, "2.weight").nans == (0, 0, 0, 1, 16)
    assert layer(found, "2.weight").changes[-1] is None


def test_a_layer_is_one_row_however_it_is_wrapped(tmp_path):
    wrapped = {f"module.{name}": tensor for name, tensor in runs.weights_at(1).items()}
    runs.save(tmp_path, "step_1.pt", {"state_dict": wrapped})
    runs.save(tmp_path, "step_2.pt", runs.weights_at(1))
    found = layer(ckptscope.history(tmp_path), "0.weight")
    assert found.keys == ("state_dict.module.0.weight", "0.weight")
    assert found.changes == (None, 0)


def test_masks_and_best_scores_raise_no_alarm_but_an_optimizer_does(tmp_path):
    optimizer = torch.optim.Adam((net := runs.model()).parameters())
    net(torch.ones(4)).sum().backward()
    optimizer.step()
    weights = net.state_dict() | {"attn.bias": torch.full((4, 4), -INF).triu(1), "observer.min_val": torch.tensor(INF)}
    held = {"model": weights, "optimizer": optimizer.state_dict(), "lowest": torch.tensor(INF)}
    runs.save(tmp_path, "step_1.pt", held)
    assert ckptscope.history(tmp_path).first_non_finite is None
    held["optimizer"]["state"][0]["exp_avg_sq"][0, 0] = INF
    runs.save(tmp_path, "step_2.pt", held)
    assert ckptscope.history(tmp_path).first_non_finite.keys == ("optimizer.state.0.exp_avg_sq",)


def test_each_file_is_read_once_and_a_new_one_needs_only_its_predecessor(tmp_path, bytes_read):
    for step in range(4):
        runs.save(tmp_path, f"step_{step}.pt", {"w": torch.rand(1000)})
    first = ckptscope.history(tmp_path)
    assert bytes_read == {f"step_{step}.pt": 4000 for step in range(4)}
    bytes_read.clear()
    assert ckptscope.history(tmp_path) == first
    (tmp_path / "step_0.pt").unlink()
    assert ckptscope.history(tmp_path).layers[0].changes == (None, *first.layers[0].changes[2:])
    assert not bytes_read
    runs.save(tmp_path, "step_4.pt", {"w": torch.rand(1000)})
    found = ckptscope.history(tmp_path)
    assert bytes_read == {"step_3.pt": 4000, "step_4.pt": 4000}
    assert found == ckptscope.history(tmp_path, cache=False)
    assert len(os.listdir(tmp_path)) == 4


def test_changes_stay_exact_across_batches_and_deletions(tmp_path, monkeypatch):
    whole = ckptscope.history(runs.diverging(tmp_path), cache=False)
    monkeypatch.setattr("ckptscope.runs.measuring._MOST_CHECKPOINTS", 2)
    assert ckptscope.history(tmp_path) == whole
    (tmp_path / "step_100.pt").unlink()
    assert ckptscope.history(tmp_path) == ckptscope.history(tmp_path, cache=False)


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps no time of the last change")
def test_a_file_overwritten_with_its_size_and_time_kept_is_read_again(tmp_path):
    path = runs.save(tmp_path, "last.pt", {"w": torch.ones(8)})
    before = path.stat()
    assert ckptscope.history(tmp_path).first_non_finite is None
    torch.save({"w": torch.full((8,), NAN)}, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ckptscope.history(tmp_path).first_non_finite.keys == ("w",)


def test_a_corrupt_or_unwritable_cache_is_harmless(tmp_path, monkeypatch):
    expected = ckptscope.history(run := runs.diverging(tmp_path / "run"))
    records = list(Path(system.cache_folder(), "runs").iterdir())
    assert len(records) == 5
    for at, record in enumerate(records):
        data = record.read_bytes()
        record.write_bytes(data[: at * 40] + b"\xff\0" + data[at * 40 + 2 :] if at else b"")
    assert ckptscope.history(run) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(run / "step_50.pt"))
    assert ckptscope.history(run) == expected


def test_a_file_that_changes_while_it_is_read_gives_no_figures(tmp_path):
    runs.diverging(tmp_path)

    def overwrite(progress):
        if progress.label == "Reading the values" and progress.done and not overwritten:
            overwritten.append(runs.save(tmp_path, "step_100.pt", {"model": runs.weights_at(7), "step": 100}, age=9))

    overwritten = []
    found = ckptscope.history(tmp_path, progress=overwrite)
    assert found.unread == ("step_100.pt",)
    assert layer(found, "0.weight").changes[1:3] == (None, None)
    assert ckptscope.history(tmp_path) == ckptscope.history(tmp_path, cache=False)


def test_it_fills_in_and_goes_on_after_a_cancel(tmp_path, monkeypatch, bytes_read):
    monkeypatch.setattr("ckptscope.runs.reading._UPDATE_SECONDS", 0)
    monkeypatch.setattr("ckptscope.runs.reading._UPDATE_SHARE", INF)
    runs.save(tmp_path, "step_1.pt", {"a.weight": torch.ones(100), "b.weight": torch.ones(9)})
    token = ckptscope.CancelToken()

    def stop_after_a_row(so_far):
        if so_far.layers and so_far.layers[0].norms[0]:
            assert so_far.layers[1].norms == (None,)
            token.cancel()

    with pytest.raises(ckptscope.Cancelled):
        ckptscope.history(tmp_path, on_update=stop_after_a_row, cancel=token)
    bytes_read.clear()
    assert [each.norms for each in ckptscope.history(tmp_path).layers] == [(10,), (3,)]
    assert bytes_read.total() == 36
