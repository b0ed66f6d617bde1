"""Folders with the files that a Trainer or diffusers writes, made with torch alone."""

import json

import torch
from safetensors.torch import save_file

from support import files


def trainer_folder(folder, tag="cuda:0", weights="model.safetensors"):
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    folder.mkdir(parents=True)
    if weights.endswith(".safetensors"):
        save_file(model.state_dict(), folder / weights, {"format": "pt"})
    else:
        files.save(model.state_dict(), folder / weights, tag)
    files.save(optimizer.state_dict(), folder / "optimizer.pt", tag)
    torch.save({"last_epoch": 1}, folder / "scheduler.pt")
    torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 1}))
    (folder / "config.json").write_text("{}")
    return folder


def contents(folder):
    """The bytes of every file in it, by path."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
