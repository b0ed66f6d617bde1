"""A strategy as a script that the user can copy and run."""

from __future__ import annotations

import os

from ckptscope.base.shell import ckptscope_command
from ckptscope.base.text import printable
from ckptscope.loading.candidate import Candidate
from ckptscope.loading.steps import TRANSFORMERS, Effect, Setting, imports_of
from ckptscope.model.model_spec import ModelSpec

_YOUR_MODEL = "# Your model goes here: replace YourModel() with the call that builds it."
_REFUSED = "# torch.load refuses this file by default. First make a copy that it accepts:"
_ON_META = "# assign=True splits tied parameters, and tensors that are never saved stay on meta."
_MAPPED = "# The model will stay mapped to this file. Saving over the file destroys both: use another name."
_TO_RUN = "# To pass inputs from device to device: model = accelerate.dispatch_model(model, device_map)"


def _import_lines(candidate: Candidate, model: ModelSpec | None) -> list[str]:
    imports = imports_of(candidate.steps)
    if model and model.pretrained:
        return list(dict.fromkeys([*imports, TRANSFORMERS]))
    if model:
        return ["import sys", *imports, "", *model.import_lines()]
    if candidate.does("build"):
        return [*imports, "", _YOUR_MODEL]
    return imports


def _input_lines(candidate: Candidate, setting: Setting, path: str) -> list[str]:
    """The variables that the steps read, after any warnings about them."""
    if candidate.does("pretrained"):
        return _target_lines(setting)
    lines = []
    if setting.stand_ins and candidate.does("load"):
        path = f"{os.path.splitext(path)[0]}.portable.pth"
        command = ckptscope_command(["export", setting.path, path, "--portable"])
        lines += [_REFUSED, f"#   {printable(command)}"]
    if Effect("build", "meta") in candidate.effects:
        lines.append(_ON_META)
    if candidate.file_backed:
        lines.append(_MAPPED)
    # A step that declares nothing may read either variable.
    is_declared = all(step.imports is not None for step in candidate.steps)
    by_shard = bool(setting.shards) and (candidate.does("load") or not is_declared)
    if by_shard:
        lines.append(f"shards = {list(setting.shards)!r}")
    if not by_shard or not is_declared:
        lines.append(f"path = {path!r}")
    return [*lines, *_target_lines(setting)]


def _target_lines(setting: Setting) -> list[str]:
    if not setting.device_map:
        return [f"device = {setting.device!r}"]
    return ["device_map = {", *(f"    {key!r}: {device!r}," for key, device in setting.device_map.items()), "}"]


def write_snippet(candidate: Candidate, setting: Setting, *, path: str, model: ModelSpec | None) -> str:
    """The steps' own lines, after what they need in order to run."""
    inputs = _input_lines(candidate, setting, path)
    if setting.pretrained and (candidate.does("pretrained") or (model and model.pretrained)):
        inputs.insert(0, f"folder = {setting.pretrained.folder!r}")
    parts = (
        _import_lines(candidate, model),
        inputs,
        [step.code for step in candidate.steps],
    )
    if candidate.does("build") and len(set(setting.device_map.values())) > 1:
        parts[-1].append(_TO_RUN)
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"
