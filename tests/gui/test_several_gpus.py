"""A plan over several GPUs in the window: the dialog, the bars, the lanes, the tree, and saving by it."""

import pytest
import torch
from PySide6.QtGui import QGuiApplication

import ckptscope
from ckptscope_gui.tree.model import DEVICE
from support import files

BLOCK = 16 * files.MIB


@pytest.fixture
def four_blocks(tmp_path):
    weights = {f"layers.{at}.weight": torch.zeros(2048, 2048) for at in range(4)}
    return files.save({"model": weights, "extra": torch.ones(3)}, tmp_path / "blocks.pth")


def plan_for(user, size, dtype="as saved"):
    user.window.commands["choose_gpus"].trigger()
    dialog = user.dialog()
    for row in dialog.rows.values():
        row.size.setText(size)
    dialog.dtype.setCurrentText(dtype)
    user.click(dialog.accept_button)
    user.settle()
    return dialog


def devices_in_tree(user, parent=0):
    model, found = user.space.tree.model, {}
    for row in user.rows(parent):
        found[row.key] = model.index_of(row.id).siblingAtColumn(DEVICE).data()
        found |= devices_in_tree(user, row.id)
    return found


def test_a_plan_is_drawn_copied_and_saved_without_a_gpu(user, four_blocks, tmp_path, no_gpu):
    user.drop(four_blocks)
    refused = plan_for(user, "24")
    assert "has no unit" in refused.problem.text()
    refused.reject()
    plan_for(user, "40 MiB")
    page = user.space.memory
    assert user.space.controls.target.device() == "cuda:0,cuda:1"
    assert [bar.accessibleName() for bar in page.view.plan.bars] == [
        "cuda:0: 32 MiB of 40 MiB · 2 blocks",
        "cuda:1: 32 MiB of 40 MiB · 2 blocks",
    ]
    shown = devices_in_tree(user)
    assert [shown[f"model.layers.{at}.weight"] for at in range(4)] == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]
    assert (shown["model"], shown["extra"]) == ("split", "")

    user.click(page.view.plan.copy_button)
    names = {}
    exec(QGuiApplication.clipboard().text(), names)
    assert names["device_map"] == page.comparison.plan.device_map

    user.click(user.space.controls.remap_button)
    with user.saving_as(tmp_path / "planned.pth"):
        user.click(user.dialog().accept_button)
    user.settle()
    with ckptscope.open(tmp_path / "planned.pth") as copy:
        assert [tensor.device for _, tensor in copy.tensors] == ["cuda:0", "cuda:0", "cuda:1", "cuda:1", "cpu"]

    user.click(page.view.clear_button)
    assert set(devices_in_tree(user).values()) == {"cpu"}


def test_when_it_does_not_fit_the_advice_can_be_followed(user, four_blocks, no_gpu):
    user.drop(four_blocks)
    plan_for(user, "24 MiB")
    panel = user.space.memory.view.plan
    assert [bar.share.device for bar in panel.bars] == ["cuda:0", "cuda:1", "cpu"]
    assert "In bfloat16 the weights take 32.0 MiB, and would fit" in panel.advice.text()
    assert "--" not in panel.advice.text()
    table = user.space.memory.view.runs
    assert table.currentItem().text(3) == "part on host"
    plan_for(user, "24 MiB", "bfloat16")
    assert [(bar.share.device, bar.share.weights) for bar in panel.bars] == [("cuda:0", BLOCK), ("cuda:1", BLOCK)]
    assert table.currentItem().text(3) == "fits"


def test_a_second_gpu_starts_with_the_size_that_one_was_too_small_with(user, four_blocks, no_gpu):
    user.drop(four_blocks)
    page = user.space.memory
    page.gpu_size = "40 MiB"
    user.window.commands["predict_for_size"].trigger()
    user.settle()
    assert "2 GPUs of 40.0 MiB" in page.view.plan.advice.text()
    user.click(page.view.plan.change_button)
    user.click(user.dialog().accept_button)
    user.settle()
    assert [bar.share.fill for bar in page.view.plan.bars] == ["32 MiB of 40 MiB"] * 2


def test_each_gpu_has_its_own_measured_curve(twin, start, four_blocks):
    user = start()
    user.drop(four_blocks)
    user.space.controls.target.set_device("twin:0, twin:1")
    user.click(user.space.controls.load_button)
    user.settle()
    view = user.space.memory.view
    assert [lane.device for lane in view.panel.scene.gpu_lanes] == ["twin:0", "twin:1"]
    assert [lane.curve.yData.max() for lane in view.panel.picture.gpus] == [2 * BLOCK, 2 * BLOCK]
    row = view.runs.items()[0]
    assert (row.text(6), row.text(8)) == ("32 MiB | 32 MiB", "as planned")
    assert not user.window.grab().isNull()
