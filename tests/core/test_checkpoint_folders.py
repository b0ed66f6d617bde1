"""A trainer's folder is opened, checked and remapped as one thing."""

import argparse
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import ckptscope
from ckptscope.errors import CkptscopeError
from ckptscope.model.contents.tree import Tree
from support import files, rank_files, runs, troubles
from support.systems import needs_links, not_on_windows
from support.training_folders import contents, trainer_folder


@pytest.fixture
def folder(tmp_path):
    return trainer_folder(tmp_path / "checkpoint-1")


def codes(path, **options):
    return {(found.code, found.severity) for found in ckptscope.check(path, on="cpu", **options).findings}


def cut(path):
    path.write_bytes(path.read_bytes()[:-200])


def test_the_weights_keep_their_names_and_the_companions_are_listed(folder):
    info = files.run_json("info", folder)
    assert sorted(tensor["name"] for tensor in info["tensors"]) == ["bias", "weight"]
    assert info["parameters"] == 15
    roles = {each["file"]: each["role"] for each in info["companions"]}
    assert roles == {"optimizer.pt": "optimizer", "rng_state.pth": "RNG", "scheduler.pt": "scheduler"}


def test_one_file_of_the_folder_opens_alone(folder):
    assert not ckptscope.info(folder / "model.safetensors").companions
    assert not ckptscope.info(folder / "optimizer.pt").companions


def test_the_tree_has_the_companions(folder):
    with ckptscope.open(folder) as checkpoint:
        tensors = {node.key for node in Tree(checkpoint).nodes if node.tensor}
    assert {"weight", "optimizer.pt.state.0.exp_avg", "rng_state.pth.cpu"} <= tensors


def test_check_names_the_file_that_cannot_load_and_a_remap_cures_it(folder, tmp_path):
    report = ckptscope.check(folder, on="cpu")
    [found] = report.findings
    assert (found.code, found.companion) == ("device-missing", "optimizer.pt")
    assert f"remap {folder} fixed --to cpu" in report.fix_command
    ckptscope.remap(folder, tmp_path / "fixed", "cpu", verify=True)
    assert not codes(tmp_path / "fixed")


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin", "adapter_model.bin", "mine.pt"])
def test_a_remap_rewrites_what_names_a_device_and_copies_the_rest(tmp_path, weights):
    folder, copy = trainer_folder(tmp_path / "checkpoint-1", weights=weights), tmp_path / "copy"
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer" / "vocab.txt").write_text("a")
    before = contents(folder)
    ckptscope.remap(folder, copy, "cpu")
    assert contents(folder) == before
    rewritten = {name for name, data in before.items() if contents(copy)[name] != data}
    assert rewritten == {"optimizer.pt", weights} - {"model.safetensors"}
    for name in rewritten:
        files.assert_same(torch.load(copy / name), torch.load(folder / name, "cpu"))


def test_rng_state_stays_on_the_cpu(folder, tmp_path):
    ckptscope.remap(folder, tmp_path / "copy", "cuda:1")
    assert "cuda:1" in files.tags_of(tmp_path / "copy" / "optimizer.pt")
    assert files.tags_of(tmp_path / "copy" / "rng_state.pth") == {"cpu"}


def test_a_remap_in_place_keeps_every_other_file(folder):
    (folder / ".git").mkdir()
    (folder / ".git" / "HEAD").write_text("main")
    before = contents(folder)
    ckptscope.remap(folder, folder, map={"cuda:0": "cpu"}, force=True)
    after = contents(folder)
    assert {name for name in {*before, *after} if before.get(name) != after.get(name)} == {"optimizer.pt"}
    assert os.listdir(folder.parent) == [folder.name]


@needs_links
def test_a_remap_in_place_keeps_links_working_and_what_they_lead_to_unchanged(folder, tmp_path):
    cache = tmp_path / "cache"
    (cache / "blobs").mkdir(parents=True)
    (cache / "blobs" / "text").write_text("{}")
    files.save(files.weights(), cache / "blobs" / "weights", "cuda:0")
    for name in ("tokenizer", "ema", ".cache"):
        (place := cache / "snapshots" / "1" / name).mkdir(parents=True)
        (place / "config.json").symlink_to("../../../blobs/text")
        (folder / name).symlink_to(place, target_is_directory=True)
    (folder / "ema" / "pytorch_model.bin").symlink_to("../../../blobs/weights")
    (folder / "notes.json").symlink_to("config.json")
    before = contents(cache)

    result = ckptscope.remap(folder, folder, "cpu", force=True)

    assert contents(cache) == before
    assert {path.name for path in folder.iterdir() if path.is_symlink()} == {"tokenizer", ".cache", "notes.json"}
    assert os.readlink(folder / "notes.json") == "config.json"
    for name in ("tokenizer", "ema", ".cache"):
        assert (folder / name / "config.json").read_text() == "{}"
    assert files.tags_of(folder / "ema" / "pytorch_model.bin") == {"cpu"}
    assert ("ema", "ema/pytorch_model.bin") in [remark.keys for remark in result.remarks]


@not_on_windows("a folder that a process is in cannot be replaced")
def test_a_remap_in_place_from_inside_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    ckptscope.remap(".", ".", "cpu", force=True)
    assert files.tags_of("optimizer.pt") == {"cpu"}
    assert "cd " not in files.run("remap", ".", "../copy", "--to", "cuda:0").stdout
    assert 'cd "$PWD"' in files.run("remap", ".", ".", "--to", "cuda:0", "--force").stdout


INTERRUPTED = """
import signal, sys
from ckptscope import cli
from ckptscope.saving import folder_remap

number, copy = getattr(signal, sys.argv.pop()), folder_remap.copy_file
signal.signal(number, signal.SIG_IGN if sys.argv.pop() == "nohup" else signal.SIG_DFL)
folder_remap.copy_file = lambda *arguments: (copy(*arguments), signal.raise_signal(number))
cli.main()
"""


@not_on_windows("Windows has no such signals")
@pytest.mark.parametrize(("name", "start"), [("SIGTERM", ""), ("SIGHUP", ""), ("SIGHUP", "nohup")])
def test_a_signal_leaves_no_half_written_folder(folder, tmp_path, name, start):
    command = ["remap", folder, tmp_path / "copy", "--to", "cpu"]
    subprocess.run([sys.executable, "-c", INTERRUPTED, *command, start, name], capture_output=True, check=False)
    assert sorted(os.listdir(tmp_path)) == ([folder.name, "copy"] if start else [folder.name])


def test_a_folder_that_holds_other_checkpoints_is_never_replaced(folder):
    trainer_folder(folder / "checkpoint-2")
    before = contents(folder)
    with pytest.raises(CkptscopeError, match="would lose"):
        ckptscope.remap(folder, folder, "cpu", force=True)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["copy", "checkpoint-1"])
def test_a_failed_remap_leaves_nothing(folder, tmp_path, name):
    before = contents(tmp_path)
    with mock.patch("ckptscope.saving.retagging.retag", side_effect=OSError(28, "full")), pytest.raises(CkptscopeError):
        ckptscope.remap(folder, tmp_path / name, "cpu", force=True)
    assert contents(tmp_path) == before
    assert os.listdir(tmp_path) == [folder.name]


def test_a_cut_optimizer_is_found_and_stops_a_remap_but_not_an_export(folder, tmp_path):
    cut(folder / "optimizer.pt")
    assert ("truncated", "error") in codes(folder)
    with pytest.raises(CkptscopeError, match=r"optimizer\.pt is not whole"):
        ckptscope.remap(folder, tmp_path / "copy", "cpu")
    assert ckptscope.export(folder, tmp_path / "weights.pth").tensors == 2


def test_a_companion_that_would_run_code_is_found(tmp_path):
    folder = trainer_folder(tmp_path / "checkpoint-1", "cpu")
    torch.save(troubles.Runs(str(tmp_path / "ran")), folder / "training_args.bin")
    assert ("dangerous-call", "error") in codes(folder)
    assert not (tmp_path / "ran").exists()


def test_a_scheduler_that_the_safe_loader_refuses(tmp_path):
    folder = trainer_folder(tmp_path / "checkpoint-1", "cpu")
    torch.save(argparse.Namespace(), folder / "training_args.bin")
    assert not codes(folder)
    torch.save({"options": argparse.Namespace()}, folder / "scheduler.pt")
    assert codes(folder) == {("weights-only", "error")}


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt"])
def test_half_of_the_state_is_missing(tmp_path, name):
    folder = trainer_folder(tmp_path / "checkpoint-1", "cpu")
    (folder / name).unlink()
    assert codes(folder) == {("missing-companion", "warning")}


def test_the_trainers_state_is_cut(tmp_path):
    folder = trainer_folder(tmp_path / "checkpoint-1", "cpu")
    (folder / "trainer_state.json").write_text('{"global_step":')
    assert codes(folder) == {("corrupt", "error")}


def test_a_runs_list_has_the_devices_of_the_companions(folder):
    for path in (*folder.iterdir(), folder):
        runs.aged(path)
    [listed] = ckptscope.history(folder.parent).checkpoints
    assert listed.devices == ("cpu", "cuda:0")
    assert listed.needs == ("cuda:0",)


def test_the_devices_of_a_trainers_ranks_are_checked_and_listed(tmp_path):
    folder = tmp_path / "run" / "checkpoint-1"
    rank_files.zero(folder, [{"w": torch.ones(4, 4)}], 2, 2, tag="cuda:{}")
    (folder / "trainer_state.json").write_text('{"global_step": 1}')
    [found] = ckptscope.check(folder, on="cuda:0").findings
    assert (found.code, found.companion) == ("device-missing", f"global_step1/{rank_files.optimizer_file(1)}")
    [listed] = ckptscope.history(runs.aged(folder.parent)).checkpoints
    assert listed.devices == ("cuda:0", "cuda:1")
    assert listed.needs == ("cuda:0", "cuda:1")
    assert f"remap {folder} fixed --to cpu" in ckptscope.check(folder, on="cpu").fix_command
    ckptscope.remap(folder, tmp_path / "fixed", "cpu")
    assert not codes(tmp_path / "fixed")
