import shlex
import sys

import psutil
import pytest
import torch
from PySide6.QtCore import Qt

from support import files, servers
from support.systems import is_worker


@pytest.fixture
def ssh(tmp_path):
    with servers.ssh_server(tmp_path / "ssh") as command:
        yield command


def connect(user, ssh, command):
    user.window.commands["connect_host"].trigger()
    dialog = user.dialog()
    for field, text in ((dialog.host, "box"), (dialog.command, command), (dialog.ssh, ssh)):
        field.setText(text)
    user.click(dialog.accept_button)


def browse(user, folder, name):
    browser = user.dialog()
    user.settle()
    browser.folder.setText(str(folder))
    user.qtbot.keyClick(browser.folder, Qt.Key.Key_Return)
    user.settle()
    assert "gpu.pth" in [item.text(0) for item in browser.table.items()]
    browser.name.setText(name)
    user.click(browser.accept_button)
    user.settle()


def on_the_server(mark):
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        if (process.info["environ"] or {}).get("TEST_SERVER") == mark and process.info["status"] != "zombie":
            found.append(process)
    return found


def test_working_on_a_server_until_the_connection_is_cut(user, ssh, twin, tmp_path):
    original = files.save(files.big_weights(), tmp_path / "gpu.pth", "cuda:0").read_bytes()
    serve = shlex.join(
        ["env", f"PYTHONPATH={twin}", f"TEST_SERVER={tmp_path}", sys.executable, "-m", "ckptscope", "serve"]
    )
    connect(user, ssh, f"echo Welcome; {serve}")
    browse(user, tmp_path, "gpu.pth")
    assert user.window.windowTitle() == "gpu.pth – box – ckptscope"
    assert (len(user.rows()), user.document.report.findings[0].code) == (8, "device-missing")

    user.space.controls.target.set_device("twin:1")
    target = user.space.controls.target
    assert "Twin test device 1" in target.itemText(target.currentIndex())
    user.click(user.space.controls.load_button)
    user.settle()
    assert user.space.memory.view.panel.picture.gpu.curve.yData.max() == pytest.approx(64 << 20, rel=0.02)

    user.click(user.space.verdict.action)
    browse(user, tmp_path, "cpu.pth")
    files.assert_same(torch.load(tmp_path / "cpu.pth"), files.big_weights())

    user.click(user.space.controls.compare_button)
    user.until(lambda: any(map(is_worker, on_the_server(str(tmp_path)))))
    next(child for child in psutil.Process().children() if child.name() == "ssh").kill()
    user.until(
        lambda: "connection to box was lost" in user.window.desk.message.text.text() and not user.window.connection.host
    )
    user.until(lambda: not on_the_server(str(tmp_path)))
    assert (tmp_path / "gpu.pth").read_bytes() == original


def test_a_host_without_ckptscope_gets_the_install_line(user, ssh):
    connect(user, ssh, "no-such-program serve")
    user.settle()
    assert "pip install" in user.window.desk.message.text.text()
    assert user.window.connection.host == ""


def test_a_script_on_the_server_and_one_from_here_both_run_there(user, ssh, tmp_path):
    files.save(files.weights(), tmp_path / "gpu.pth")
    (tmp_path / "where.py").write_text("import os\nprint(os.environ['TEST_SERVER'])\n")
    connect(user, ssh, shlex.join(["env", "TEST_SERVER=there", sys.executable, "-m", "ckptscope", "serve"]))
    browse(user, tmp_path, "where.py")
    user.drop(tmp_path / "where.py")
    page = user.window.desk.memory
    assert [entry.script.path for entry in page.board.entries] == [str(tmp_path / "where.py"), ""]
    for entry in page.board.entries:
        page.view.runs.select(entry)
        user.click(page.view.panel.run_button)
        user.settle()
    assert [run.output for run in page.comparison.runs] == ["there\n", "there\n"]
