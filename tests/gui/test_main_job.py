import pytest
import torch
from PySide6.QtCore import Qt
from PySide6.QtGui import QGuiApplication, QImage
from PySide6.QtTest import QAbstractItemModelTester
from PySide6.QtWidgets import QMessageBox

from support import files
from support.systems import workers

W = 64 * files.MIB


@pytest.fixture
def on_gpu(tmp_path):
    return files.save({"state_dict": files.big_weights(), "epoch": 1}, tmp_path / "gpu.pth", "cuda:0")


@pytest.mark.parametrize("in_process", [False, True], ids=["own process", "through JSON"])
def test_from_a_drop_to_a_saved_file(start, on_gpu, tmp_path, in_process, no_gpu):
    user = start(in_process)
    user.drop(on_gpu)
    window, space = user.window, user.space
    tester = QAbstractItemModelTester(space.tree.model, QAbstractItemModelTester.FailureReportingMode.Warning)
    window.commands["reload"].trigger()
    user.settle()
    assert window.windowTitle().startswith("gpu.pth")
    assert [(row.key, row.device, row.nbytes) for row in user.rows()] == [("state_dict", "cuda:0", W), ("epoch", "", 0)]
    assert "Plain torch.load fails here" in space.verdict.text.text()

    user.click(space.controls.load_button)
    user.settle()
    picture = space.memory.view.panel.picture
    assert picture.host.curve.yData.max() == pytest.approx(2 * W, rel=0.1)
    user.until(lambda: window.connection.machine)
    assert "No GPU" in space.memory.view.panel.offer.reason.text()

    user.click(space.controls.compare_button)
    user.settle()
    names = [entry.run.strategy for entry in space.memory.board.entries]
    assert names == ["cpu-then-move", "as-saved", "cpu-then-move", "mmap", "meta-assign", "stream"]
    space.memory.view.runs.select_row(4)
    window.commands["copy_code"].trigger()
    assert "assign=True" in QGuiApplication.clipboard().text()
    user.click(space.memory.view.copy_button)
    assert "mmap=True" in QGuiApplication.clipboard().text()
    assert "assign=True" not in QGuiApplication.clipboard().text()

    with user.saving_as(tmp_path / "cpu.pth"):
        user.click(space.controls.remap_button)
        user.settle()
    files.assert_same(torch.load(tmp_path / "cpu.pth")["state_dict"], files.big_weights())
    assert (window.desk.message.severity, tester.model()) == ("good", space.tree.model)


def test_the_main_job_from_the_keyboard(user, qtbot, on_gpu, tmp_path):
    control = Qt.KeyboardModifier.ControlModifier
    with user.opening(on_gpu):
        qtbot.keyClick(user.window, "o", control)
    user.settle()
    qtbot.keyClick(user.window.focusWidget(), Qt.Key.Key_Down)
    qtbot.keyClick(user.window.focusWidget(), "c", control)
    assert QGuiApplication.clipboard().text().startswith("state_dict")
    qtbot.keyClick(user.window.focusWidget(), "t", control)
    qtbot.keyClicks(user.window.focusWidget(), "xpu:1")
    assert user.space.controls.remap_button.text() == "Remap to GPU and Save…"
    with user.saving_as(tmp_path / "out.pth"):
        qtbot.keyClick(user.window.focusWidget(), "s", control)
        user.settle()
    assert files.tags_of(tmp_path / "out.pth") == {"xpu:1"}


def test_the_sample(user):
    user.click(user.window.desk.start_page.sample_button)
    user.settle()
    summary = user.document.file.summary
    assert (summary.devices, summary.tensor_bytes > 256 * files.MIB) == (("cuda:0",), True)
    assert torch.load(summary.location, "cpu", mmap=True)["state_dict"]["head.weight"].std() == pytest.approx(
        0.02, rel=0.01
    )


def test_the_gpu_curve_moves(accelerator, start, on_gpu):
    user = start()
    user.drop(on_gpu)
    user.until(lambda: user.window.connection.machine)
    target = user.space.controls.target
    target.setCurrentIndex(target.findData(accelerator))
    assert "free" in target.currentText()
    user.click(user.space.controls.load_button)
    user.settle()
    allocated = user.space.memory.view.panel.picture.gpu.curve.yData
    assert (allocated.min(), allocated.max()) == pytest.approx((0, W), abs=files.MIB)


def test_an_absent_gpu_is_predicted_and_a_comparison_reopens(user, on_gpu, tmp_path):
    user.drop(on_gpu)
    user.space.controls.target.set_device("cuda:7")
    user.click(user.space.controls.compare_button)
    user.settle()
    predicted = user.space.memory.comparison
    assert user.space.memory.view.verdict.text().startswith("Predicted")
    for name in ("c.json", "c.csv", "c.png"):
        with user.saving_as(tmp_path / name):
            user.window.commands["export_comparison"].trigger()
        user.settle()
    assert (tmp_path / "c.csv").read_text().startswith("file,device,predicted")
    assert QImage(str(tmp_path / "c.png")).width() > 400
    user.window.commands["close"].trigger()
    user.drop(tmp_path / "c.json")
    assert user.window.desk.memory.comparison == predicted
    assert user.window.desk.memory.isVisible()


def test_a_run_that_will_not_fit_waits_to_be_confirmed(twin, start, on_gpu, monkeypatch):
    monkeypatch.setenv("TWIN_CAPACITY", str(W // 2))
    user = start()
    user.drop(on_gpu)
    user.space.controls.target.set_device("twin:0")
    user.click(user.space.controls.load_button)
    user.settle()
    assert "not expected to fit" in user.window.desk.message.text.text()
    user.click(user.window.desk.message.action)
    user.settle()
    assert "out of memory" in user.space.memory.view.verdict.text()
    scene = user.space.memory.view.panel.scene
    assert [column.name for column in scene.columns if column.state == "stopped"] == ["model.to"]
    assert scene.gpu_lanes[0].capacity == W // 2


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_stopping_a_load_ends_its_worker(user, on_gpu, how):
    user.drop(on_gpu)
    user.until(lambda: user.window.connection.machine)
    user.click(user.space.controls.compare_button)
    user.until(lambda: user.space.memory.selected and user.space.memory.selected.origin == "measured")
    if how == "cancel":
        user.click(user.window.status.cancel_button)
        user.settle()
        assert user.space.memory.comparison.runs[-1].status == "cancelled"
    else:
        user.window.close()
    assert workers() == []


@pytest.mark.parametrize("answer", ["Replace", "Cancel"])
def test_replacing_the_original_is_asked_first(user, on_gpu, monkeypatch, answer):
    def click(box):
        assert "the file that you opened" in box.text()
        next(button for button in box.buttons() if answer in button.text()).click()

    monkeypatch.setattr(QMessageBox, "exec", click)
    user.drop(on_gpu)
    with user.saving_as(on_gpu):
        user.click(user.space.verdict.action)
        user.settle()
    device = "cpu" if answer == "Replace" else "cuda:0"
    assert (files.tags_of(on_gpu), user.document.file.summary.devices) == ({device}, (device,))


def test_several_devices_are_mapped_in_a_table(user, tmp_path):
    user.drop(files.save({"a": torch.ones(1), "b": torch.ones(2)}, tmp_path / "f", lambda s: f"cuda:{s.nbytes() // 4}"))
    user.click(user.space.controls.remap_button)
    dialog = user.dialog()
    dialog.targets["cuda:2"].setCurrentText("gpu")
    user.until(lambda: "did you mean cuda:0" in dialog.problem.text())
    dialog.targets["cuda:2"].setCurrentText("cuda:0")
    user.until(lambda: "cuda:2 -> cuda:0" in dialog.remarks.toPlainText())
    with user.saving_as(tmp_path / "out"):
        user.click(dialog.accept_button)
        user.settle()
    assert files.load_with_tags(tmp_path / "out")[1] == ["cpu", "cuda:0"]
