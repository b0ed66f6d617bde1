"""The package, as a wheel, away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import torch

from support import files

ROOT = Path(__file__).parents[2]


def test_the_wheel_is_whole(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    window = """
import ckptscope, ckptscope_gui, ckptscope_resources
from PySide6.QtWidgets import QApplication
from ckptscope.service.local import LocalService
from ckptscope_gui.window import MainWindow
app = QApplication([])
MainWindow(LocalService()).close()
print(ckptscope.__file__, ckptscope_gui.__file__, ckptscope_resources.__file__, sep="\\n")
"""
    assert [Path(line).parents[1] for line in files.python(window, **outside).splitlines()] == [site] * 3
    files.save(files.weights(), tmp_path / "gpu.pth", "cuda:0")
    files.run("remap", "gpu.pth", "cpu.pth", "--to", "cpu", **outside)
    files.assert_same(torch.load(tmp_path / "cpu.pth"), files.weights())
    assert files.run_json("compare", "gpu.pth", "--strategy", "mmap", **outside)["runs"][0]["status"] == "done"
