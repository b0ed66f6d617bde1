import shutil

import numpy as np
import pytest
import torch
from PySide6.QtCore import QItemSelectionModel, Qt

import ckptscope
from ckptscope.base.errors import Cancelled
from ckptscope.runs.results import Layer
from ckptscope_gui.run import heat
from support import files, runs, training_folders


@pytest.fixture
def user(start):
    driver = start(in_process=True)
    driver.window._device_search.stop()
    driver.window.commands["cpu_only"].trigger()
    return driver


@pytest.fixture
def folder(tmp_path):
    return runs.diverging(tmp_path / "exp")


def opened(user, folder):
    user.drop(folder)
    user.until(lambda: user.window.desk.run_page.run.history.values_read)
    return user.window.desk.run_page


def column(page, heading):
    at = [page.list.headerItem().text(n).strip() for n in range(page.list.columnCount())].index(heading)
    return [item.text(at).strip() for item in page.list.items()]


def click_cell(user, page, layer, checkpoint):
    view = page.grid.view
    index = view.cells.find(next(each for each in view.cells.layers if each.name == layer), checkpoint)
    user.qtbot.mouseClick(view.viewport(), Qt.MouseButton.LeftButton, pos=view.visualRect(index).center())
    user.settle()


def select(page, *rows):
    flags = QItemSelectionModel.SelectionFlag
    for at in rows:
        page.list.selectionModel().select(page.list.model().index(at, 0), flags.Select | flags.Rows)


def look_again(user, page):
    user.settle()
    page.run.look()
    user.settle()


def test_a_dropped_run_says_which_layer_blew_up_and_when(start, folder):
    page = opened(user := start(), folder)
    assert user.window.windowTitle() == "exp – ckptscope"
    assert column(page, "Step") == ["50", "100", "200", "400", "1,000"]
    assert column(page, "loss") == ["2", "1", "0.5", "0.25", "0.1"]
    assert column(page, "Verdict") == ["OK"] * 3 + ["NaN or Inf in 1 tensor", "NaN or Inf in 6 tensors"]
    assert page.answer.text.text().startswith("First NaN or Inf: step_400.pt, in model.2.weight.")
    cell, cells = page.grid.current(), page.grid.view.cells
    assert (cell.layer.name, cell.checkpoint.name) == ("2.weight", "step_400.pt")
    row, norm = page.grid.view.currentIndex().row(), runs.weights_at(50)["2.weight"].norm()
    assert cells.text(row, 0) == f"{norm:.3g}"
    assert cells.text(row, 3) == "NaN"
    assert cells.heat[row].tolist() == [0, 0, 1, heat.ALARM, heat.ALARM]
    user.window.commands["run_show_nan"].trigger()
    assert [cells.text(row, at) for at in range(5)] == ["0", "0", "0", "1 NaN", "16 NaN"]
    user.window.commands["run_trouble_first"].trigger()
    assert cells.layers[0].name == "2.weight"
    page.grid.filter.setText("1. bias")
    assert [layer.name for layer in cells.layers] == ["1.bias"]
    assert user.window.minimumSizeHint().width() <= 900
    assert user.window.minimumSizeHint().height() <= 500


def test_when_nan_is_everywhere_at_once_the_layer_that_had_grown_is_named(user, folder):
    (folder / "step_400.pt").unlink()
    page = opened(user, folder)
    assert page.answer.text.text().startswith("The norm of model.2.weight grew")
    assert page.grid.current().key == "model.2.weight"
    assert page.grid.current().checkpoint.step == 200


@pytest.mark.parametrize("name", ["checkpoint-1/model.pt", "epoch_1.pth", "version_0/checkpoints/epoch=0-step=9.ckpt"])
def test_a_run_that_has_only_just_begun_opens_as_one(user, tmp_path, name):
    runs.save(tmp_path / "exp", name, runs.weights_at(1))
    assert column(opened(user, tmp_path / "exp"), "Verdict") == ["OK"]


def test_a_click_opens_the_tensor_and_next_keeps_the_tree_as_it_is(user, folder):
    page, desk = opened(user, folder), user.window.desk
    click_cell(user, page, "2.weight", "step_200.pt")
    space = user.space
    assert space.tabs.current == "Tensor"
    assert space.tree.current_row().key == "model.2.weight"
    first_layer = user.rows(user.rows()[0].id)[0]
    space.tree.view.collapse(space.tree.model.index_of(first_layer.id))
    user.click(desk.visit.next_button)
    user.settle()
    assert user.space is space
    assert desk.files.bar.tabText(1) == "step_400.pt"
    assert "4 of 5 in exp · step 400" in desk.visit.place.text()
    assert space.tree.current_row().key == "model.2.weight"
    layers = user.rows(user.rows()[0].id)
    assert [space.tree.view.isExpanded(space.tree.model.index_of(row.id)) for row in layers] == [False, True, True]

    user.click(desk.visit.run_button)
    click_cell(user, page, "0.bias", "step_50.pt")
    assert list(desk.workspaces.values()) == [space]
    assert space.document.name == "step_50.pt"
    assert space.tree.current_row().key == "model.0.bias"
    assert not desk.visit.previous_button.isEnabled()
    assert desk.recent() == [str(folder)]


def test_a_click_on_a_change_opens_that_diff_which_next_moves_along(user, folder):
    page = opened(user, folder)
    user.window.commands["run_show_change"].trigger()
    click_cell(user, page, "2.weight", "step_200.pt")
    diff, change = user.space.diff, page.grid.current().layer.changes[2]
    assert user.space.tabs.current == "Diff"
    assert diff.files.text() == "A is step_100.pt, B is step_200.pt"
    assert diff.tree.current_row().key == "model.2.weight"
    assert diff.tree.current_row().relative == pytest.approx(change, rel=1e-4)
    user.window.commands["next_checkpoint"].trigger()
    user.settle()
    assert diff.files.text() == "A is step_200.pt, B is step_400.pt"
    assert diff.tree.current_row().gains_nan


def test_a_tab_with_unsaved_edits_is_not_reused(user, folder):
    page = opened(user, folder)
    click_cell(user, page, "2.weight", "step_200.pt")
    edited = user.document
    user.space.tree.leave_out()
    user.window.commands["show_run"].trigger()
    click_cell(user, page, "2.weight", "step_400.pt")
    assert user.document is not edited
    assert edited.edits.are_unsaved
    page.run.close()
    assert user.window.desk.visit is None
    assert not user.window.commands["next_checkpoint"].isEnabled()


def test_checkpoints_come_and_go_while_training_runs(user, tmp_path):
    desk = user.window.desk
    (folder := tmp_path / "exp").mkdir()
    desk.runs.open(str(folder))
    user.settle()
    page = desk.run_page
    assert "No checkpoint" in page.grid.empty.reason.text()
    for step in (1, 2, 3):
        runs.save(folder, f"step_{step}.pt", runs.weights_at(step))
    user.until(lambda: len(page.run.history.checkpoints) == 3 and page.run.history.values_read)
    select(page, 1)
    click_cell(user, page, "0.bias", "step_2.pt")
    whole = (folder / "step_3.pt").read_bytes()
    (folder / "step_4.pt").write_bytes(whole[:900])
    (folder / "step_1.pt").unlink()
    look_again(user, page)
    assert column(page, "Verdict") == ["OK", "OK", "Incomplete: being written?"]
    assert [each.name for each in page.list.selected()] == ["step_2.pt"]
    assert page.grid.current().checkpoint.name == "step_2.pt"
    (folder / "step_4.pt").write_bytes(whole)
    (folder / "step_2.pt").unlink()
    look_again(user, page)
    assert page.run.history.layers[0].changes == (None, 0.0)
    assert desk.visit.neighbour(1).name == "step_3.pt"
    assert desk.visit.neighbour(-1) is None
    shutil.rmtree(folder)
    look_again(user, page)
    assert "There is no folder" in page.answer.text.text()


def test_the_grid_fills_in_and_goes_on_after_a_cancel(user, folder, monkeypatch):
    from ckptscope.runs import measuring, reading

    calls, measure = [], measuring.measure_series

    def cancelled_midway(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise Cancelled
        return measure(*arguments)

    monkeypatch.setattr(reading._Updates, "send_if_due", reading._Updates.send)
    monkeypatch.setattr(measuring, "measure_series", cancelled_midway)
    user.drop(folder)
    page = user.window.desk.run_page
    assert [bool(page.grid.view.cells.text(row, 0)) for row in range(6)] == [True] * 2 + [False] * 4
    assert "so far" in page.answer.text.text()
    assert "cancelled" in page.answer.text.text()
    user.click(page.answer.action)
    user.settle()
    assert page.grid.current().key == "model.2.weight"
    assert len(calls) == 7


def test_a_selection_is_remapped_past_a_bad_file(user, tmp_path):
    folder = runs.diverging(tmp_path / "exp", "cuda:0")
    (bad := folder / "step_100.pt").write_bytes(bad.read_bytes()[:900])
    runs.aged(bad)
    select(page := opened(user, folder), 0, 1, 2)
    assert page.controls.remap_button.text() == "Remap 3 Selected…"
    user.click(page.controls.remap_button)
    user.click(user.dialog().accept_button)
    user.settle()
    copies = sorted((tmp_path / "exp-remapped").iterdir())
    assert [torch.load(path)["step"] for path in copies] == [200, 50]
    message = user.window.desk.message
    assert message.text.text().startswith("Saved 2 of 3 checkpoints")
    user.click(message.action)
    assert "step_100.pt: not saved." in user.dialog().text.toPlainText()


def test_the_whole_run_is_exported_but_for_one_being_written(user, folder, tmp_path):
    (folder / "step_2000.pt").write_bytes(b"PK\3\4")
    user.click(opened(user, folder).controls.export_button)
    dialog = user.dialog()
    dialog.select.setText("model")
    dialog.dtype.setCurrentText("float16")
    dialog.format.setCurrentText("safetensors")
    user.click(dialog.accept_button)
    user.settle()
    assert user.window.desk.message.text.text().startswith("Saved 5 of 5")
    with ckptscope.open(tmp_path / "exp-exported" / "step_50.safetensors") as copy:
        assert (copy["0.bias"].numpy() == runs.weights_at(50)["0.bias"].half().numpy()).all()


def test_a_run_is_told_from_a_checkpoints_folder(user, tmp_path):
    from safetensors.torch import save_file

    desk = user.window.desk
    for name in ("out/checkpoint-5", "out/checkpoint-10", "out"):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        save_file(runs.weights_at(1), tmp_path / name / "model.safetensors")
    files.sharded(tmp_path / "shards", files.weights())
    (tmp_path / "empty").mkdir()
    user.drop(tmp_path / "out", tmp_path / "shards", tmp_path / "out/checkpoint-5", tmp_path / "empty")
    assert column(desk.run_page, "Checkpoint") == ["checkpoint-5", "checkpoint-10", "model.safetensors"]
    assert len(desk.workspaces) == 2
    assert "empty" in desk.message.text.text()
    user.drop(tmp_path / "out")
    assert len(desk.runs.pages) == 1
    for _ in range(3):
        user.window.commands["close"].trigger()
    assert desk.start_page.isVisible()


def test_trainer_folders_open_at_their_optimizer_and_are_remapped_whole(user, tmp_path):
    for step in (1, 2):
        training_folders.trainer_folder(tmp_path / f"exp/checkpoint-{step}")
    page = opened(user, tmp_path / "exp")
    assert len(page.grid.view.cells.layers) == 2
    user.window.commands["run_with_optimizer"].trigger()
    click_cell(user, page, "optimizer.pt.state.1.exp_avg", "checkpoint-1")
    user.window.commands["next_checkpoint"].trigger()
    user.settle()
    assert user.document.name == "checkpoint-2"
    assert user.space.tree.current_row().key == "optimizer.pt.state.1.exp_avg"
    user.window.commands["show_run"].trigger()
    user.click(page.controls.remap_button)
    user.click(user.dialog().accept_button)
    user.settle()
    assert len(torch.load(tmp_path / "exp-remapped/checkpoint-2/optimizer.pt")["state"]) == 2


def layer(norms, nans=None, infinities=None, expects_inf=False):
    none, zeros = (None,) * len(norms), (0,) * len(norms)
    return Layer(str(norms), "model", none, norms, none, nans or zeros, infinities or zeros, expects_inf)


def test_zeros_at_the_start_and_masks_are_no_trouble():
    layers = [layer((0, 1, 0)), layer((0, 0, 0), infinities=(1, 1, 1), expects_inf=True), layer((None, 1, 100))]
    np.testing.assert_equal(heat.heat_of(layers, 3, "Norm"), [[0, 0, -1], [0, 0, 0], [np.nan, 0, 1]])


def test_where_nan_is_everywhere_at_once_the_layer_that_had_grown_leads():
    layers = [layer((1, growth, 0), nans=(0, 0, 5)) for growth in (1, 90, 5)]
    assert [each.norms[1] for each in heat.by_trouble(layers, 3)] == [90, 5, 1]


def test_one_bad_cell_among_thousands_shows_in_the_small_picture():
    cells = np.zeros((5000, 3))
    cells[1234, 1], cells[1235, 1], cells[4999, 2] = heat.ALARM, np.nan, -1
    assert np.argwhere(heat.squeezed(cells, 100)).tolist() == [[24, 1], [99, 2]]
