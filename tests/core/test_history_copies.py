import os

import pytest
import torch

import ckptscope
from ckptscope.api.histories import run_copies
from ckptscope.model.repairs import Repairs
from support import runs
from support.systems import needs_links
from support.training_folders import contents, trainer_folder


def remap(folder, names, target, job=None, force=False):
    job = job or ckptscope.Job()
    return run_copies(folder, names, str(target), Repairs(to="cpu"), job, is_export=False, force=force)


def test_no_copy_replaces_a_checkpoint_of_the_run(tmp_path):
    originals = [runs.save(tmp_path, name, runs.weights_at(1), "cuda:0") for name in ("step_1.pt", "old/step_1.pt")]
    before = [path.read_bytes() for path in originals]
    with pytest.raises(ckptscope.UsageError, match="own checkpoints"):
        remap(tmp_path, ["step_1.pt"], tmp_path, force=True)
    inside, outside = remap(tmp_path, ["step_1.pt", "../step_1.pt"], tmp_path / "old", force=True)
    assert "would replace" in inside.error.message
    assert "not inside" in outside.error.message
    assert [path.read_bytes() for path in originals] == before


@needs_links
def test_no_copy_replaces_what_a_checkpoints_files_link_to(tmp_path):
    stored = trainer_folder(tmp_path / "store" / "checkpoint-1")
    (linked := tmp_path / "exp" / "checkpoint-1").mkdir(parents=True)
    for path in stored.iterdir():
        (linked / path.name).symlink_to(path)
    before = contents(stored)
    [copy] = remap(linked.parent, [linked.name], stored.parent, force=True)
    assert contents(stored) == before
    assert "would replace" in copy.error.message


def test_a_copy_that_exists_is_replaced_only_when_asked(tmp_path):
    folder = runs.diverging(tmp_path / "exp", "cuda:0")
    (tmp_path / "out").mkdir()
    (taken := tmp_path / "out/step_50.pt").write_text("mine")
    first, second = remap(folder, ["step_50.pt", "step_100.pt"], tmp_path / "out")
    assert first.error.code == "destination-exists"
    assert taken.read_text() == "mine"
    assert torch.load(second.destination)["step"] == 100
    remap(folder, ["step_50.pt"], tmp_path / "out", force=True)
    assert torch.load(taken)["step"] == 50


def test_two_exports_never_get_one_name(tmp_path):
    names = [runs.save(tmp_path / "exp", name, runs.weights_at(1)).name for name in ("a.pt", "a.ckpt")]
    repairs, target = Repairs(format="safetensors"), str(tmp_path / "out")
    first, second = run_copies(tmp_path / "exp", names, target, repairs, ckptscope.Job(), is_export=True, force=True)
    assert first.result.format == "safetensors"
    assert "a.pt" in second.error.message


def test_after_a_cancel_the_finished_copies_stay_and_are_reported(tmp_path):
    folder = runs.diverging(tmp_path / "exp", "cuda:0")
    job = ckptscope.Job(lambda event: "2 of 3" in event.label and job.token.cancel())
    copies = remap(folder, ["step_50.pt", "step_100.pt", "step_200.pt"], tmp_path / "out", job)
    assert [copy.error and copy.error.code for copy in copies] == [None, "cancelled", "cancelled"]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["step_50.pt"]


@needs_links
def test_nor_does_a_copy_to_another_spelling_of_the_runs_folder(tmp_path, monkeypatch):
    """As on macOS, where RUN opens run, or in a container that mounts a folder twice. `realpath` sees neither."""
    originals = [runs.save(tmp_path / "run", name, runs.weights_at(1), "cuda:0") for name in ("1.pt", "old/1.pt")]
    before = [path.read_bytes() for path in originals]
    (spelling := tmp_path / "spelling").symlink_to(tmp_path / "run")
    monkeypatch.setattr(os.path, "realpath", lambda path, **_: os.path.abspath(path))
    with pytest.raises(ckptscope.UsageError, match="own checkpoints"):
        remap(tmp_path / "run", ["1.pt"], spelling, force=True)
    [copy] = remap(tmp_path / "run", ["1.pt"], spelling / "old", force=True)
    assert [path.read_bytes() for path in originals] == before
    assert "would replace" in copy.error.message


def test_a_hard_link_in_another_folder_may_be_replaced(tmp_path):
    original = runs.save(tmp_path / "run", "1.pt", runs.weights_at(1), "cuda:0")
    before = original.read_bytes()
    (tmp_path / "out").mkdir()
    os.link(original, tmp_path / "out" / "1.pt")
    [copy] = remap(tmp_path / "run", ["1.pt"], tmp_path / "out", force=True)
    assert copy.error is None
    assert original.read_bytes() == before
