"""Takes the manual's screenshots from the real window. Needs a display, such as Xvfb's.

The one argument is an interpreter that has a cuda:0 and a cuda:1, real or emulated.
The captions say which it was.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from PySide6.QtCore import QEventLoop, QTimer
from PySide6.QtWidgets import QApplication

from ckptscope.service.client import ProcessService
from ckptscope.service.launch import launch_local
from ckptscope_gui.window import MainWindow

IMAGES = Path(__file__).with_name("images")
RESUME = """\
import torch
from torch import nn


def main():
    layers = [nn.Linear(2048, 2048) for _ in range(12)]
    model = nn.Sequential(*layers).to(device)
    checkpoint = torch.load(path, map_location=device)
    model.load_state_dict(checkpoint, assign=True)
    model(torch.rand(1, 2048, device=device))


main()
"""


def training_checkpoint(path: Path) -> str:
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(256, 4, batch_first=True), 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(2, 8, 256)).square().mean().backward()
    optimizer.step()
    state = {"state_dict": model.state_dict(prefix="module."), "optimizer": optimizer.state_dict()}
    with mock.patch("torch.serialization.location_tag", lambda storage: "cuda:1" if storage.nbytes() > 4 else "cpu"):
        torch.save({**state, "args": argparse.Namespace(lr=3e-4, batch=64), "epoch": 12}, path)
    return str(path)


def training_run(folder: Path) -> str:
    """One weight is made to grow, and then to overflow. Training spreads that by itself."""
    folder.mkdir()
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 12)
    optimizer, batch = torch.optim.AdamW(model.parameters(), 3e-3), torch.rand(2, 8, 32)
    for step in range(500, 10_001, 500):
        optimizer.zero_grad()
        (loss := (model(batch) - batch).square().mean()).backward()
        optimizer.step()
        weight = model.layers[7].linear1.weight.data
        if 6000 <= step <= 7000:
            weight *= 12
        if step == 7500:
            weight[3, 4] = float("inf")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step, "loss": loss.item()}
        torch.save(state, folder / f"step_{step}.pt")
    return str(folder)


def main(scratch: Path, gpu_python: str) -> None:
    os.environ.update(XDG_CONFIG_HOME=str(scratch), XDG_CACHE_HOME=str(scratch))
    app, window = QApplication([]), MainWindow(ProcessService(launch_local()))
    desk, do = window.desk, window.commands
    window.show()

    def settle() -> None:
        until = time.monotonic() + 0.5
        while time.monotonic() < until or window.connection.runner.is_busy():
            QTimer.singleShot(30, (loop := QEventLoop()).quit)
            loop.exec()

    def take(name: str, *steps) -> None:
        for step in steps:
            step()
            settle()
        app.processEvents()  # The last result may still be waiting for its layout.
        window.grab().save(str(IMAGES / f"{name}.png"))

    def select_map_only() -> None:
        desk.memory.view.runs.select(desk.memory.selected.group.newest("map-only"))

    def aim_at_the_gpu() -> None:
        desk.workspace.controls.target.set_device("cuda:0")

    def own_code_and_a_plan() -> None:
        layers = [torch.nn.Linear(2048, 2048) for _ in range(12)]
        torch.save(torch.nn.Sequential(*layers).state_dict(), scratch / "model.pth")
        (scratch / "resume.py").write_text(RESUME)
        desk.open_locations([str(scratch / "model.pth"), str(scratch / "resume.py")])
        settle()
        window.connection.habits.unticked = frozenset({"as-saved", "map-then-move", "move-then-map", "meta-assign"})
        take("script", aim_at_the_gpu, do["compare"].trigger, select_the_script, do["run_code"].trigger)
        window.connection.habits.gpu_sizes["cuda:0,cuda:1"] = (160 << 20, 128 << 20)
        desk.workspace.controls.target.set_device("cuda:0,cuda:1")
        take("plan", do["clear_runs"].trigger, do["remove_code"].trigger, do["compare"].trigger)
        window.connection.habits.unticked = frozenset()
        do["close"].trigger()

    def select_the_script() -> None:
        desk.memory.view.runs.select(desk.memory.board.unrun.entries[0])

    window.connection.set_python(gpu_python)
    take("compare", do["sample"].trigger, aim_at_the_gpu, do["compare"].trigger, select_map_only)
    own_code_and_a_plan()
    window.connection.set_python("")
    desk.memory.gpu_size = "512 MiB"
    take("predict", do["clear_runs"].trigger, do["predict_for_size"].trigger, select_map_only)
    desk.workspace.controls.target.set_device("cpu")
    window.open_location(training_checkpoint(scratch / "training.pth"))
    key = "state_dict.module.layers.1.linear1.weight"
    take("tensor", settle, do["show_tensor"].trigger, lambda: desk.workspace.tree.reveal((key,)))
    take("findings", do["theme_dark"].trigger, do["show_findings"].trigger)
    for document in list(desk.workspaces):
        document.close()
    take("run", do["theme_light"].trigger, lambda: desk.open_location(training_run(scratch / "exp1")))
    window.close()
    app.quit()


if __name__ == "__main__":
    IMAGES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1])
