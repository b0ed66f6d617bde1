"""A folder of rank shards in the window."""

import contextlib

import pytest
import torch
from PySide6.QtCore import Qt

from ckptscope.base.jobs import Job
from ckptscope.service import requests
from ckptscope_gui.overview.colouring import totals
from support import rank_files
from support.driving import ThroughJson

WEIGHTS = {"weight": torch.arange(60.0).reshape(6, 10), "bias": torch.ones(6)}


@pytest.fixture
def step(tmp_path):
    return rank_files.zero(tmp_path / "run", [WEIGHTS], stage=3, ranks=2)


def test_the_tree_has_whole_tensors_and_an_export_merges_them(user, step, tmp_path):
    user.drop(step.parent)
    rows = {row.key: row for row in user.rows()}
    assert {key: row.detail for key, row in rows.items()} == {"weight": "6×10", "bias": "6"}
    tree = user.space.tree
    place = tree.view.visualRect(tree.model.index_of(rows["weight"].id)).center()
    user.qtbot.mouseClick(tree.view.viewport(), Qt.MouseButton.LeftButton, pos=place)
    user.until(lambda: user.space.tabs.current == "Tensor")
    user.settle()
    assert user.space.tensor.figures["mean"].text() == "29.5"

    user.window.commands["export"].trigger()
    dialog = user.dialog()
    user.until(dialog.names.items)
    with user.saving_as(tmp_path / "merged.pth"):
        user.click(dialog.accept_button)
        user.settle()
    rank_files.assert_same_weights(torch.load(tmp_path / "merged.pth"), WEIGHTS)


@pytest.mark.parametrize(
    ("tag", "expected"), [("cpu", [("cpu", 264)]), ("cuda:{}", [("several devices", 240), ("cuda:1", 24)])]
)
def test_the_overview_has_the_devices_that_the_ranks_saved_on(tmp_path, tag, expected):
    step = rank_files.zero(tmp_path / "run", [WEIGHTS], stage=2, ranks=2, tag=tag)
    with contextlib.closing(ThroughJson()) as service:
        file = service.call(requests.Open(str(step)), Job())
        overview = service.call(requests.ShowOverview(file.handle), Job())
    assert totals(overview.tiles[0].shares, "device") == expected
