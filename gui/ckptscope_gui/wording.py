"""The window's own words for what the core says, and for the buttons that save a copy."""

from __future__ import annotations

import contextlib

from ckptscope.base.errors import UsageError
from ckptscope.model.devices import is_accelerator, parse_target
from ckptscope.model.repairs import Fix

_EXPORT = "File > Repair and Export"
# The core's advice names options of the command line. Each is given here with the control that does the same.
# The phrases are long enough not to match a key or a path. A test finds any that the core gains.
_CONTROLS = {
    "run `ckptscope check --verify`": "use Check > Verify the Data",
    "`ckptscope check --model` explains": "Check > Check Against My Model explains",
    "that it saved instead (--against)": "that it saved instead (Check > Check Keys Against a File)",
    "(--portable alone keeps such tensors)": "(Portable alone keeps such tensors)",
    "export each with --select": "export each by naming it under Keep only",
    "leave it out with --drop": "leave it out with Delete in the tree",
    "decode such weights with --dequantize": "tick Dequantize to decode such weights",
    "a copy made with `ckptscope export --dequantize`": f"a copy made with Dequantize in {_EXPORT}",
    "name back, or pass --alone": "name back",
    "cast it with --dtype": "choose a dtype under Cast to",
    "move it with --to cpu": "choose cpu under Device",
    "choose one with --select": "choose one under Keep only",
    "look at the names with `ckptscope info`": "look at the names in the tree",
    "keep the rest with --salvage": f"tick Salvage in {_EXPORT} to keep the rest",
    "keep the rest with `export --salvage`": f"tick Salvage in {_EXPORT} to keep the rest",
    "keep what is whole with `ckptscope export --salvage`": f"tick Salvage in {_EXPORT} to keep what is whole",
    "export with --portable instead": f"tick Portable in {_EXPORT} instead",
    "run `ckptscope check` on it, and `ckptscope export --portable` for": f"tick Portable in {_EXPORT} for",
    "run `ckptscope export --portable` first": f"tick Portable in {_EXPORT} first",
    "use `export` for safetensors": f"use {_EXPORT} for safetensors",
    "add --format huggingface": "choose that under Format",
    "its own target with --map": "its own target in File > Remap and Save",
    ", or pass --force to replace it": "",
    "index, or pass --alone": "index, and put it beside the shards",
    "trust the file first (--trust)": "trust the file first, in Load > Options",
    "choose one with --python, or in Edit > Settings": "choose one in Edit > Settings",
    "(--python, or Edit > Settings)": "(Edit > Settings)",
    "make one with `ckptscope compare --json`": "save one as JSON from the Load menu",
    "the config's model (--model auto)": "the config's model (Check > Check Against config.json)",
    "Give --model auto with it": "Choose auto as the model too, in Load > Options",
    "check it with --model auto": "see Check > Check Against config.json",
    "--model auto reads": "The model auto reads",
    "Use --model auto on the base": "Use the model auto on the base",
    "`ckptscope doctor` says why": "Help > Check This Machine says why",
    "list its checkpoints with `ckptscope history`": "list its checkpoints with Run > Open a Run",
    " (--dtype ": " (GPUs… > Cast to ",
    " (--device ": " (the target ",
    ", with --device ": ", with the target ",
    "as in --device cuda:0,cuda:1 --gpu-memory 24GiB,16GiB": "in Load > Several GPUs",
    "`ckptscope predict FILE --device cuda:0,cuda:1`": "Load > Several GPUs",
    "loads one later, use --to-end": "loads one later, tick Run to the end under Edit",
    "or use `ckptscope predict`": "or use Load > Predict",
}


def without_flags(text: str) -> str:
    """`text`, with a control of the window wherever it advises an option of the command line."""
    for flag, control in _CONTROLS.items():
        text = text.replace(flag, control)
    return text


def remap_words(device: str) -> str:
    return f"Remap to {'GPU' if is_accelerator(device) else 'CPU'}"


def fix_wording(fix: Fix, target: str) -> tuple[str, str]:
    """The text and tool tip of a fix's button, while the Target box holds `target`.

    Only the Target box says which device "Remap" means, so a remap to any other is not called one.
    """
    if fix.needs_export:
        return f"{fix.label}…", "Shows what would change, and then saves a copy."
    device = fix.repairs.to or "cpu"
    tip = f"Save a copy whose tensors load on {device}."
    with contextlib.suppress(UsageError):
        if parse_target(target) == device:
            return f"{remap_words(device)} and Save…", tip
    return "Save a Copy That Loads…", tip
