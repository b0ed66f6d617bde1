"""The user's own code as a row of the Memory page. Nothing but Run runs it."""

import json

import pytest
import torch
from PySide6.QtCore import Qt
from safetensors.torch import save_file

import ckptscope
from ckptscope.base import system
from ckptscope.loading.results import Run, StepResult
from ckptscope.loading.script import Script, TraceFinding
from ckptscope_gui.dialogs.script import ScriptDialog
from ckptscope_gui.memory.script_columns import grouped_steps
from ckptscope_gui.memory.wording import as_on_a_terminal
from support import files

W = 16 * files.MIB
ROUND_TRIP = """\
import torch
model = torch.nn.Linear(2048, 2048, bias=False)
state = torch.load(path, map_location=device)
model.load_state_dict(state)
print("<b>loaded</b>", folder)
"""


def do(user, command):
    user.window.commands[command].trigger()
    user.settle()


def rows(page):
    return [item.text(0) for item in page.view.runs.items()]


@pytest.fixture
def marking(tmp_path):
    """A script that adds a letter to `ran` whenever it runs."""
    (tmp_path / "letters.py").write_text("LETTER = 'a'\n")
    lines = ["import pathlib, letters", "with open(pathlib.Path(__file__).with_name('ran'), 'a') as log:"]
    (tmp_path / "mark.py").write_text("\n".join([*lines, "    log.write(letters.LETTER)\n"]))
    return tmp_path / "mark.py"


def test_typed_code_stands_beside_a_strategy_with_its_findings(twin, start, tmp_path):
    user = start()
    user.drop(files.save({"weight": torch.zeros(2048, 2048)}, tmp_path / "w.pth"))
    user.space.controls.target.set_device("twin:0")
    do(user, "load")
    page = user.space.memory
    user.click(page.view.add_button)
    dialog = user.dialog()
    dialog.editor.setPlainText(ROUND_TRIP)
    user.click(dialog.accept_button)
    user.settle()

    assert [run.strategy for run in page.comparison.runs] == ["cpu-then-move", "my code"]
    assert page.comparison.recommended == "cpu-then-move"
    assert "round-trip at line" in page.view.verdict.text()
    panel = page.view.panel
    columns = {column.name: column for column in panel.scene.columns}
    assert columns["line 3"].code == "state = torch.load(path, map_location=device)"
    assert [(a.source, a.size, a.is_waste) for a in panel.scene.arrows(columns["line 4"])] == [("gpu", W, True)]
    assert "model stays here" in [chip.text for chip in panel.scene.chips(columns["line 4"])]
    curve = panel.picture.gpu.curve
    assert curve.yData.max() == W
    assert columns["line 3"].box.start <= curve.xData[curve.yData.argmax()] <= columns["line 3"].box.end
    do(user, "show_run_findings")
    card = next(card for card in panel.findings.cards if card.finding.code == "round-trip")
    assert 'map_location="cpu"' in card.code.text()
    do(user, "show_run_output")
    assert panel.output.toPlainText().strip() == f"<b>loaded</b> {tmp_path}"

    with user.saving_as(tmp_path / "saved.json"):
        do(user, "export_comparison")
    assert ckptscope.open_comparison(tmp_path / "saved.json") == page.comparison
    user.click(panel.remove_button)
    assert rows(page) == ["cpu-then-move"]
    assert "my code" not in page.comparison.verdict
    assert panel.aspect == "By step"


def test_the_code_that_is_offered_reads_each_kind_of_file(user, tmp_path):
    weights, shards = {"weight": torch.zeros(4)}, tmp_path / "shards"
    shards.mkdir()
    for folder in (tmp_path, shards):
        save_file(weights, folder / "w.safetensors")
    (shards / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"weight": "w.safetensors"}}))
    for path in (files.save(weights, tmp_path / "w.pth"), tmp_path / "w.safetensors", shards):
        user.drop(path)
        do(user, "add_code")
        user.click(user.dialog().accept_button)
        user.settle()
        run = user.space.memory.selected_run()
        assert run.status == "done", run.message
        assert run.state_dict_device == "cpu"


def test_only_run_runs_a_script_and_its_file_is_never_written(user, marking, tmp_path):
    ran, written = tmp_path / "ran", marking.read_bytes()
    user.drop(marking)
    page = user.window.desk.memory
    assert page.view.verdict.text() == "mark.py has not run."
    assert page.view.panel.code.isVisible()
    assert not ran.exists()
    user.click(page.view.panel.run_button)
    user.settle()
    assert ran.read_text() == "a"
    with user.saving_as(tmp_path / "saved.json"):
        do(user, "export_comparison")

    user.drop(files.save(files.weights(), tmp_path / "w.pth"), marking)
    page = user.space.memory
    assert rows(page) == ["mark.py", "mark.py"]
    user.click(page.view.panel.edit_button)
    dialog = user.dialog()
    dialog.editor.appendPlainText("    log.write('b')")
    user.qtbot.keyClick(dialog.name, Qt.Key.Key_Return)
    assert dialog.isVisible()
    user.click(dialog.keep_button)
    for command in ("reload", "predict", "clear_runs"):
        do(user, command)
    user.drop(tmp_path / "saved.json")
    user.click(page.view.panel.run_button)
    assert "log.write(letters.LETTER)" in user.dialog().editor.source()
    user.dialog().reject()
    user.settle()
    assert ran.read_text() == "a"

    page.view.runs.select(next(entry for entry in page.board.unrun.entries if entry.script.is_edited))
    do(user, "run_code")
    assert ran.read_text() == "aab"
    assert marking.read_bytes() == written


@pytest.mark.skipif(not system.POSIX, reason="It needs SIGKILL.")
def test_a_killed_script_keeps_its_curve_and_names_the_line(user, tmp_path):
    lines = ["import os, time", "held = b'x' * (48 << 20)", "time.sleep(0.2)", "os.kill(os.getpid(), 9)"]
    (tmp_path / "dies.py").write_text("\n".join(lines))
    with user.opening(tmp_path / "dies.py"):
        do(user, "open")
    do(user, "run_code")
    page = user.window.desk.memory
    assert page.view.verdict.text() == "dies.py was killed at line 4."
    assert [column.code for column in page.view.panel.scene.columns if column.state == "stopped"] == [lines[3]]
    assert page.view.panel.picture.host.curve.yData.max() >= 40 * files.MIB
    do(user, "remove_code")
    assert user.window.desk.start_page.isVisible()


def test_removing_a_running_script_ends_it(user, tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('begun')\ntime.sleep(600)\n")
    user.drop(tmp_path / "slow.py")
    page = user.window.desk.memory
    user.click(page.view.panel.run_button)
    user.until(lambda: "begun" in page.selected.run.output)
    user.until(lambda: [column.code for column in page.view.panel.scene.columns if column.state == "running"])
    user.click(page.view.panel.remove_button)
    assert not user.window.connection.jobs.is_running("load")


def test_code_is_kept_when_its_target_is_missing(user, tmp_path):
    user.drop(files.save(files.weights(), tmp_path / "w.pth"))
    user.space.controls.target.set_device("cuda:63")
    user.window.commands["add_code"].trigger()
    dialog = user.dialog()
    dialog.editor.setPlainText("x = 1")
    user.click(dialog.accept_button)
    user.settle()
    assert "cuda:63" in user.window.desk.message.text.text()
    assert (user.space.memory.selected.origin, user.space.memory.selected.script.source) == ("unrun", "x = 1")


def test_on_windows_the_arguments_survive_a_second_look(qtbot, monkeypatch):
    arguments = ("--from", "C:\\O'Neil\\my runs\\", "it's", "'", '{"a": 1}', "")
    monkeypatch.setattr(system, "WINDOWS", True)
    qtbot.addWidget(dialog := ScriptDialog(None, "Edit", Script("mine", "pass", arguments=arguments), ""))
    dialog.commit()
    assert dialog.script.arguments == arguments


def test_a_file_that_is_not_python_text_is_refused(user, tmp_path):
    (tmp_path / "binary.py").write_bytes(b"\x80\x02\0")
    user.drop(tmp_path / "binary.py")
    assert "not Python text" in user.window.desk.message.text.text()


def test_of_many_lines_those_with_findings_and_the_most_bytes_keep_a_column():
    def step(line):
        read = line << 20
        return StepResult(f"line {line}", "", line, 1, None, None, read, 0, 0, 0, None, None, None, None, None)

    found = TraceFinding("dict-kept", "/a.py", 3, "", "")
    run = Run("a", "", "done", steps=tuple(map(step, range(1, 21))), script=Script("a", "", "/a.py"), findings=(found,))
    assert [len(steps) for steps in grouped_steps(run)] == [2, 1, 13, 1, 1, 1, 1]


def test_output_reads_as_it_would_on_a_terminal():
    assert as_on_a_terminal("\x1b[32m10%\r100%\x1b[0m\r\ndone") == "100%\ndone"
