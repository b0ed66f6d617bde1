"""`compare --script`: the user's code stands beside the strategies, and is never taken for one."""

import json
import subprocess
import sys

import pytest

import ckptscope
from ckptscope.api.scripts import read_scripts
from ckptscope.loading import reports
from ckptscope.loading.results import Comparison, Run
from ckptscope.loading.script import Script
from ckptscope.loading.verdict import judged
from support import files
from support.systems import UNDER_WINE


def test_a_script_gets_a_row_with_its_lines_and_a_failure_names_its_line(tmp_path):
    checkpoint = files.save(files.big_weights(), tmp_path / "big.pth")
    (tmp_path / "mine.py").write_text(
        "import torch\nstate = torch.load(path, map_location=device)\nprint(len(state))\n"
    )
    (tmp_path / "broken.py").write_text("x = 1\nraise ValueError('no')\n")
    arguments = ["--strategy", "mmap", "--script", "mine.py", "--script", "broken.py", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "ckptscope", "compare", checkpoint, *arguments], capture_output=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert b"8" in done.stderr.splitlines()
    assert json.loads(done.stdout)["recommended"] == "mmap"
    comparison = reports.from_json(done.stdout)
    _, mine, broken = comparison.runs
    assert (mine.strategy, mine.status, mine.output.strip()) == ("mine.py", "done", "8")
    load = next(step for step in mine.steps if step.name == "line 2")
    assert UNDER_WINE or load.read_bytes == pytest.approx(64 * files.MIB, rel=0.05)
    assert (broken.status, broken.last_step) == ("failed", "line 2")
    assert comparison.verdict.endswith("mine.py has no findings. broken.py failed at line 2.")


def test_the_leanest_script_is_not_recommended():
    ours = Run("mmap", "", "done", seconds=9, peak_host_bytes=1 << 30, model_device="cpu")
    theirs = Run("a.py", "", "done", seconds=1, peak_host_bytes=0, model_device="cpu", script=Script("a.py", ""))
    both = judged(Comparison("f", "cpu", "", 1 << 30, (theirs, ours), ""), model_seen=True)
    assert (both.recommended, both.recommended_plain) == ("mmap", "mmap")
    alone = judged(Comparison("f", "cpu", "", 1 << 30, (theirs,), ""), model_seen=True)
    assert alone.recommended is None
    assert alone.verdict == "a.py has no findings."


def test_rows_get_names_of_their_own(tmp_path):
    (tmp_path / "other").mkdir()
    paths = [tmp_path / "load.py", tmp_path / "other" / "load.py", tmp_path / "mmap"]
    for path in paths:
        path.write_bytes(b"# coding: latin-1\r\nx = '\xe9'\r\n")
    scripts = read_scripts(paths)
    assert [script.name for script in scripts] == ["load.py", "load.py (2)", "mmap (2)"]
    assert scripts[0].source.endswith("x = 'é'\n")


@pytest.mark.parametrize("name", ["missing.py", "tiny.pth", "."])
def test_a_bad_script_is_refused_before_anything_runs(tmp_path, name):
    checkpoint, heard = files.save(files.weights(), tmp_path / "tiny.pth"), []
    with pytest.raises(ckptscope.CkptscopeError) as raised:
        ckptscope.compare(checkpoint, script=tmp_path / name, on_update=heard.append)
    assert raised.value.code == "bad-script"
    assert heard == []
