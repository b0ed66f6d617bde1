import re
from pathlib import Path

import pytest
import torch
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QAbstractButton, QLabel

from ckptscope.loading.results import Run, Sample
from ckptscope_gui.memory.figure import build_figure
from ckptscope_gui.memory.traces import brief_bytes, round_top, trace_of
from support import files

W = 64 * files.MIB


@pytest.fixture
def on_gpu(tmp_path):
    return files.save(files.big_weights(), tmp_path / "gpu.pth", "cuda:0")


def names(page):
    return [item.text(0) for item in page.view.runs.items()]


def select(page, strategy):
    page.view.runs.select(page.selected.group.newest(strategy))
    return page.view.panel.scene


def tick_only(user, *strategies):
    button = user.space.controls.strategies_button
    menu = button.menu()
    menu.popup(button.mapToGlobal(QPoint()))
    for action in menu.actions():
        if action.isCheckable() and action.isChecked() != (action.text().split("\t")[0] in strategies):
            user.qtbot.mouseClick(menu, Qt.MouseButton.LeftButton, pos=menu.actionGeometry(action).center())
            assert menu.isVisible()
    menu.close()


def run(user, command, target=None):
    if target:
        user.space.controls.target.set_device(target)
    user.window.commands[command].trigger()
    user.settle()
    return user.space.memory


def test_map_only_explains_itself_while_an_unfit_strategy_is_skipped(twin, start, on_gpu, monkeypatch):
    monkeypatch.setenv("TWIN_CAPACITY", str(W * 3 // 2))
    user = start()
    user.drop(on_gpu)
    tick_only(user, "map-only", "move-then-map", "mmap", "stream")
    said, page = [], user.space.memory
    page.changed.connect(lambda: said.append(page.view.verdict.text()))
    run(user, "compare", "twin:0")

    assert said[0] == "Getting ready…"
    assert "2 of 3 · mmap · Starting Python" in said
    assert any(re.fullmatch(r"1 of 3 · map-only · .+ · host .+ · GPU 64.0 MiB", line) for line in said)
    assert names(page) == ["map-only", "move-then-map", "mmap ★", "stream"]
    assert page.view.runs.items()[1].text(3) == "skipped: won't fit"
    assert page.view.verdict.text() == "Best in plain torch, of those tried: mmap."
    assert "needs ckptscope" in page.view.reasons.text()
    assert "map-only leaves the model on the CPU" in page.view.reasons.text()
    assert page.selected_run().strategy == "mmap"

    scene = select(page, "map-only")
    _start, _build, load, fill, _use = scene.columns
    assert load.code == 'state = torch.load(path, map_location="twin:0")'
    assert [(arrow.source, arrow.target) for arrow in scene.arrows(load)] == [("disk", "host"), ("host", "gpu")]
    assert [(a.source, a.target, a.size, a.is_waste) for a in scene.arrows(fill)] == [("gpu", "host", W, True)]
    assert [(chip.place, chip.text) for chip in scene.chips(fill)] == [("host", "model stays here"), ("gpu", "state")]
    assert "the weights come back" in page.view.panel.lesson.text()
    gpu = page.view.panel.picture.gpu.curve
    assert load.box.start <= gpu.xData[gpu.yData.argmax()] <= load.box.end

    user.click(page.view.panel.pin_button)
    select(page, "stream")
    assert page.view.panel.picture.gpu.ghost.yData.max() == W
    assert page.view.panel.scene.axis == "time"
    user.window.commands["show_run_by_step"].trigger()
    assert list(page.view.panel.picture.gpu.ghost.yData) == [W, W]
    user.window.commands["show_run_numbers"].trigger()
    assert [item.text(0) for item in page.view.panel.steps.items()][-2] == "ckptscope.load"


def test_runs_accumulate_by_target_until_they_are_cleared(user, tmp_path):
    user.drop(files.save(torch.nn.Linear(4, 5).state_dict(), tmp_path / "tiny.pth"))
    run(user, "load")
    run(user, "load")
    user.space.controls.strategy.setCurrentText("mmap")
    page = run(user, "load")
    assert page.view.verdict.text() == "At 100 B, the weights are too small for the choice to matter."
    assert [each.strategy for each in page.comparison.runs] == ["cpu-then-move", "cpu-then-move", "mmap"]
    run(user, "load", "cuda:7")
    shown = [name.removesuffix(" ★") for name in names(page)]
    assert shown == ["To cpu", "cpu-then-move #1", "cpu-then-move #2", "mmap", "Predicted for cuda:7", "mmap"]
    run(user, "reload")
    assert names(page)[0] == "To cpu · before the file was reloaded"
    user.click(page.view.clear_button)
    assert page.comparison is None
    assert not page.view.isVisible()


def test_a_new_load_keeps_the_one_that_it_interrupts(user, on_gpu):
    user.drop(on_gpu)
    user.window.commands["compare"].trigger()
    page = user.space.memory
    user.until(lambda: page.selected and page.selected.origin == "measured")
    run(user, "load")
    assert [(each.strategy, each.status) for each in page.comparison.runs] == [
        ("as-saved", "cancelled"),
        ("cpu-then-move", "done"),
    ]


def test_the_gpu_lane_offers_a_prediction_for_a_size(user, qtbot, on_gpu, no_gpu):
    user.drop(on_gpu)
    page = run(user, "load")
    panel = page.view.panel
    panel.offer.size_box.setCurrentText("lots")
    user.click(panel.offer.button)
    assert "is not a size" in user.window.desk.message.text.text()
    panel.offer.size_box.setCurrentText("96 MiB")
    user.click(panel.offer.button)
    user.settle()
    assert page.view.verdict.text().startswith("Predicted, not measured.")
    assert page.selected_run().strategy == "cpu-then-move"
    assert panel.picture.gpu.canvas.isVisible()
    scene = select(page, "move-then-map")
    assert scene.capacity_label(scene.gpu_lanes[0]) == "cuda:0 holds 96 MiB"
    assert [column.name for column in scene.columns if column.state == "stopped"] == ["torch.load"]

    panel.size_box.setEditText("1 GiB")
    qtbot.keyClick(panel.size_box.lineEdit(), Qt.Key.Key_Return)
    user.settle()
    assert page.selected_run().strategy == "move-then-map"
    assert page.selected_run().fits
    assert len(page.board.groups) == 2
    assert user.document.options.gpu_memory is None

    run(user, "load", "cuda:0")
    assert len(page.comparison.runs) == 8
    assert page.comparison.device_free_bytes == 1 << 30


def test_with_nothing_ticked_compare_says_so(user, on_gpu):
    user.drop(on_gpu)
    tick_only(user)
    page = run(user, "compare")
    assert "tick at least one" in user.window.desk.message.text.text()
    assert not page.is_loading


def test_the_figure_has_a_title_and_hardware_and_no_buttons(user, tmp_path):
    user.drop(files.save(files.weights(), tmp_path / "<b>odd.pth"))
    page = run(user, "load")
    figure = build_figure(page.view.panel.scene, user.window.theme)
    user.qtbot.addWidget(figure)
    labels = figure.findChildren(QLabel)
    assert labels[0].text() == "Loading <b>odd.pth to cpu"
    assert {label.textFormat() for label in labels} == {Qt.TextFormat.PlainText}
    assert "CPU core" in labels[1].text()
    assert [button for button in figure.findChildren(QAbstractButton) if button.isVisibleTo(figure)] == []
    with user.saving_as(tmp_path / "figure.png"):
        run(user, "export_comparison")
    assert QImage(str(tmp_path / "figure.png")).size() == figure.size() * 2


@pytest.mark.parametrize("name", ["comparison-1.json", "prediction-1.json"])
def test_every_run_of_a_released_comparison_is_drawn(user, name):
    user.drop(Path(__file__).parents[1] / "released" / name)
    page = user.window.desk.memory
    assert len(names(page)) == len(page.comparison.runs)
    for saved in page.comparison.runs:
        scene = select(page, saved.strategy)
        assert [column.name for column in scene.columns] == [step.name for step in saved.steps]
        assert max(page.view.panel.picture.host.curve.yData, default=None) == saved.peak_host_bytes
        assert not user.window.grab().isNull()


@pytest.mark.parametrize(
    ("size", "label"),
    [(0, "2 B"), (100, "100 B"), (900, "1 KiB"), (625 << 20, "800 MiB"), (900 << 20, "1 GiB"), (13 << 30, "15 GiB")],
)
def test_a_scale_ends_on_a_round_figure_in_the_files_unit(size, label):
    assert brief_bytes(round_top(size)) == label


def test_a_long_curve_is_thinned_without_losing_a_peak():
    samples = [Sample(time=at, private=0, allocated=0) for at in range(10_000)]
    samples[4321], samples[4322] = Sample(4321, private=7, allocated=0), Sample(4322, private=0, allocated=9)
    points = trace_of(Run("a", "a", "done", samples=tuple(samples))).points
    assert len(points) < 1000
    assert max(point.host for point in points) == 7
    assert max(point.gpu for point in points) == 9
