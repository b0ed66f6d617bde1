"""Runs the manual's `console` and `python` blocks. `sh` blocks need the network or a fresh machine."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import ckptscope
from ckptscope.saving.sample import make_sample
from support import files, runs

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(language, code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (language, code) in enumerate(
        re.findall(r"```(console|python)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    )
]
NET = "from torch import nn\ndef Net(): return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))\n"
LOAD = "import sys, torch, net\nnet.Net().load_state_dict(torch.load(sys.argv[1], map_location='cpu'))\n"


@pytest.mark.parametrize(("language", "code"), BLOCKS)
def test_the_example_runs(tmp_path, language, code):
    if "ckptscope desktop" in code and sys.platform != "linux":
        pytest.skip("desktop entries are for Linux")
    files.save(files.weights(), tmp_path / "gpu.pth", "cuda:0")
    files.save(files.training_checkpoint("module."), tmp_path / "training.pth", "cuda:0")
    files.sharded(tmp_path / "sharded", files.weights(), tag="cuda:0")
    runs.diverging(tmp_path / "run")
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "load.py").write_text(LOAD)
    if language == "python":
        assert files.python(f"{code}\nprint('finished')", cwd=tmp_path).endswith("finished\n")
    for line in code.splitlines() if language == "console" else ():
        output = files.run(*shlex.split(line.removeprefix("$ ckptscope ")), cwd=tmp_path).stdout
        assert output
        assert "failed" not in output


def test_the_tutorial_can_be_followed_with_the_sample(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("ckptscope.saving.sample._WIDTH", 8)
    sample, text = make_sample(ckptscope.Job()), (ROOT / "docs/tutorial.md").read_text("utf-8")
    model = re.search(r"^class Net.*?(?=```)", text, re.DOTALL | re.MULTILINE)[0]
    (tmp_path / "net.py").write_text(f"import torch\nfrom torch import nn\n{model}")
    *steps, last = (
        [sample if word in ("training.pth", "gpu.pth") else word for word in shlex.split(line)]
        for line in re.findall(r"^\$ ckptscope (.*)", text, re.MULTILINE)
    )
    for words in steps:
        assert files.run(*words, cwd=tmp_path).stdout
    assert "[unregistered-tensor]" in files.run(*last, cwd=tmp_path, status=1).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
