"""A trainer's folder in the window."""

import os

import pytest

from support import files
from support.training_folders import trainer_folder


@pytest.fixture
def folder(user, tmp_path):
    user.drop(path := trainer_folder(tmp_path / "checkpoint-1"))
    return path


def test_the_tree_has_the_companions_and_a_remap_saves_them_all(user, folder, tmp_path):
    assert {"weight", "optimizer.pt", "rng_state.pth"} <= {row.key for row in user.rows()}
    user.space.controls.target.setCurrentText("cpu")
    with user.saving_as(tmp_path / "copy"):
        user.window.commands["remap"].trigger()
        user.until((tmp_path / "copy").exists)
        user.settle()
    assert sorted(os.listdir(tmp_path / "copy")) == sorted(os.listdir(folder))
    assert files.tags_of(tmp_path / "copy" / "optimizer.pt") == {"cpu"}


def test_the_dialog_exports_a_hugging_face_folder(user, folder, tmp_path):
    user.window.commands["export"].trigger()
    dialog = user.dialog()
    assert not dialog.shard_size.isVisible()
    dialog.format.setCurrentIndex(dialog.format.findData("huggingface"))
    assert dialog.shard_size.isVisible()
    dialog.shard_size.setText("small")
    user.until(lambda: "not a size" in dialog.problem.text())
    dialog.shard_size.setText("250")
    user.until(dialog.names.items)
    with user.saving_as(tmp_path / "out"):
        user.click(dialog.accept_button)
        user.settle()
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", *shards, "model.safetensors.index.json"]
