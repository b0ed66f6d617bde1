"""Commands that are printed, typed and started on Windows."""

import json
import os
import re
import subprocess
import sys

import psutil
import pytest
import torch

import ckptscope
from ckptscope.base import system
from ckptscope.base.shell import ckptscope_command, split_command
from ckptscope.cli._group import cli
from ckptscope.loading.interpreters import environment_for, interpreter
from ckptscope.loading.worker_process import Worker, ask_worker
from ckptscope.model.contents.saved_state import SavedState
from ckptscope.model.model_spec import parse_spec
from ckptscope.storage import sources
from ckptscope.worker.messages import InspectModel, ListDevices
from support import files, systems

AWKWARD = [
    "C:\\My Models\\it's (1).pth",
    "C:\\My Models\\",
    "a&echo b|more>c",
    "$(echo b)`n",
    "%PATH%",
    "100%",
    'a" & echo "b',
    'a\\"b',
    "a,b;c^d",
    "",
]


@pytest.fixture(autouse=True)
def windows_rules(monkeypatch):
    systems.act_as_windows(monkeypatch)


@pytest.mark.parametrize(
    ("word", "written"),
    [
        ("C:\\runs\\last.pth", "export C:\\runs\\last.pth"),
        ("C:\\My Models\\it's.pth", 'export "C:\\My Models\\it\'s.pth"'),
        ("a&b", 'export "a&b"'),
        ("a,b", 'export "a,b"'),
        ("@a", 'export "@a"'),
        ("-a.b", 'export "-a.b"'),
        ("a\nb", "export a\\nb"),
        ("$(b)", '--% export "$(b)"'),
        ("a%PATH%", '--% export "a"%"PATH"%'),
        ('a"b', '--% export "a""b"'),
        ("a b\\", '--% export "a b\\\\"'),
        ("a\u201db", '--% export "a\u201db"'),
        ("a\u201d|b", 'export "a\\u201d|b"'),
        ("", '--% export ""'),
    ],
)
def test_quoting(word, written):
    assert ckptscope_command(["export", word]) == f"ckptscope {written}"


@pytest.mark.parametrize("word", AWKWARD)
def test_nothing_that_a_shell_acts_on_is_left_outside_quotes(word):
    assert re.fullmatch(r"[\w %-]*", re.sub(r'"[^"]*"', "", ckptscope_command(["export", word])))


def run_in_cmd(line, instead):
    """Runs a printed line with `instead` in place of the program's name."""
    return subprocess.run(instead + line.removeprefix("ckptscope"), shell=True, capture_output=True, check=True).stdout


@systems.needs_windows
@pytest.mark.parametrize("word", AWKWARD)
def test_cmd_passes_each_word_on(tmp_path, word):
    echo = files.write(tmp_path / "echo.py", b"import json, sys; print(json.dumps(sys.argv[-2:]))")
    printed = run_in_cmd(ckptscope_command([word, "last"]), subprocess.list2cmdline([sys.executable, "-S", echo]))
    assert json.loads(printed) == [word, "last"]


@systems.needs_windows
def test_the_fix_runs_in_cmd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = files.save(files.weights(), tmp_path / "it's $HOME & [1].pth", "cuda:0")
    run_in_cmd(
        ckptscope.check(path, on="cpu").fix_command, subprocess.list2cmdline([sys.executable, "-m", "ckptscope"])
    )
    files.assert_same(torch.load("fixed.pth"), files.weights())


def test_the_fix_is_quoted_for_this_system(tmp_path):
    path = files.save(files.weights(), tmp_path / "my model.pth", "cuda:0")
    assert ckptscope.check(path, on="cpu").fix_command == f'ckptscope remap "{path}" fixed.pth --to cpu'


def test_the_word_for_powershell_is_ignored():
    assert files.run("--%", "--version").stdout.startswith("ckptscope ")


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (r"C:\Windows\System32\OpenSSH\ssh.exe -p 22", [r"C:\Windows\System32\OpenSSH\ssh.exe", "-p", "22"]),
        (r'"C:\Program Files\ssh.exe" -F "C:\my config"', [r"C:\Program Files\ssh.exe", "-F", r"C:\my config"]),
        (r"ssh -i C:\O'Neil\key -F C:\O'Neil\config", ["ssh", "-i", r"C:\O'Neil\key", "-F", r"C:\O'Neil\config"]),
        (r"ssh -i 'C:\my key' -o User=" + '"a b"', ["ssh", "-i", r"C:\my key", "-o", "User=a b"]),
        (" ", []),
    ],
)
def test_a_typed_command_keeps_its_backslashes(typed, words):
    assert split_command(typed) == words


def test_a_programs_path_needs_no_quotes(tmp_path):
    program = str(files.write(tmp_path / "my ssh.exe", b""))
    assert split_command(program) == [program]


def test_an_open_quote_is_refused():
    with pytest.raises(ValueError, match="quotation"):
        split_command('ssh -F "C:\\config')


def test_only_file_names_have_wildcards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a[1].pth", "a1.pth"):
        files.write(tmp_path / name, b"")
    seen = {}
    monkeypatch.setattr(cli.get_command(None, "export"), "callback", seen.update)
    cli.main(["export", "--force", "a[1]*", "new?", "--select", "a*"], standalone_mode=False)
    assert (seen["src"], seen["dst"]) == ("a[1].pth", "new?")
    assert seen["select"] == "a*"


def test_piped_output_keeps_every_name(tmp_path):
    path = files.save({"重み": torch.ones(1)}, tmp_path / "f.pth")
    assert "重み" in files.run("info", path).stdout


def test_piped_line_ends_are_kept_as_written():
    code = "from ckptscope.cli._streams import prepare_streams; prepare_streams(); print('a,b', end='\\r\\n')"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"a,b\r\n"


@pytest.mark.parametrize("path", ["C:\\runs\\a.pth", "C:/runs/a.pth", "C://runs/a.pth", "\\\\server\\share\\a.pth"])
def test_a_drive_is_no_url(path):
    assert not sources.is_url(path)


def test_a_file_url_and_a_model_may_have_a_drive(tmp_path):
    net = files.write(tmp_path / "my net.py", b"")
    assert sources.normalise(net.as_uri()) == str(net)
    assert parse_spec(f"{net}:Net('a:b')").file == str(net)


@pytest.mark.parametrize("place", ["python.exe", "Scripts/python.exe"])
def test_an_environments_folder(tmp_path, place):
    (tmp_path / "Scripts").mkdir()
    python = files.write(tmp_path / place, b"")
    assert interpreter(str(tmp_path)) == str(python)
    assert interpreter(f'"{tmp_path}"') == str(python)


def test_a_folder_with_no_python(tmp_path):
    with pytest.raises(ckptscope.CkptscopeError, match=r"has no Scripts.python\.exe or python\.exe"):
        interpreter(str(tmp_path))


def test_conda_finds_its_libraries(tmp_path):
    python = str(tmp_path / "python.exe")
    assert environment_for(python)["PATH"] == os.environ["PATH"]
    (tmp_path / "conda-meta").mkdir()
    added = environment_for(python)["PATH"].removesuffix(os.environ["PATH"]).split(os.pathsep)
    assert str(tmp_path / "Library" / "bin") in added


def test_a_crash_is_not_blamed_on_the_interpreter(monkeypatch):
    monkeypatch.setattr(system, "kill_tree", lambda pid: psutil.Process(pid).kill())
    with Worker(None, ListDevices()) as worker, monkeypatch.context() as patch:
        patch.setattr(subprocess.Popen, "wait", lambda process: 0xC0000005)
        ending = worker.ending()
    assert ending.killed
    assert "access violation" in ending.sentence


@systems.needs_windows
def test_a_worker_may_print_anything_and_takes_its_children_with_it(tmp_path):
    code = f"""
import pathlib, subprocess, sys, torch
print("\\u91cd\\u307f")
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(child.pid))
Net = torch.nn.ReLU
"""
    spec = parse_spec(f"{files.write(tmp_path / 'net.py', code.encode())}:Net")
    ask_worker(sys.prefix, InspectModel(spec, (SavedState("", {}),)), ckptscope.Job())
    pid = int((tmp_path / "pid").read_text())
    _, alive = psutil.wait_procs([each for each in psutil.process_iter() if each.pid == pid], timeout=60)
    assert not alive
