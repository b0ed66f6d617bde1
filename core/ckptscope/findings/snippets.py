"""Python that cures a finding, for the user to copy.

A snippet runs on this file as it is, whatever else is wrong with it. It uses plain torch where that is enough, and
otherwise writes a repaired copy under a new name. It never runs the file's code. Text from the file enters only
through `literal`.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import fields

from ckptscope.findings.allowances import Allowance, allowance
from ckptscope.findings.subject import Subject
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.refusals import is_refused
from ckptscope.model.contents.script_safety import load_time_code
from ckptscope.model.devices import is_accelerator
from ckptscope.model.integrity import damage
from ckptscope.model.repairs import Fix, Repairs
from ckptscope.storage.sources import base_name, is_url


def literal(value: str | int | bool) -> str:
    """`value` as Python source, in double quotes where they need no escapes."""
    text = repr(value)
    if isinstance(value, str) and '"' not in value and "'" not in value:
        return f'"{text[1:-1]}"'
    return text


def _is_intact(checkpoint: Checkpoint) -> bool:
    """Whether its own library can be given its path."""
    if is_url(checkpoint.location) or damage(checkpoint):
        return False
    if checkpoint.name.endswith(".safetensors") and checkpoint.container.loader != "safetensors":
        return False
    return not any(problem.severity == "error" for problem in checkpoint.problems)


def _map_location_is_enough(subject: Subject) -> bool:
    """A generator or a class such as torch.cuda.FloatTensor is built on its device, whatever is asked."""
    return not any(is_accelerator(p.device) and p.kind in ("generator", "class") for p in subject.other_places)


def _torch_can_read(subject: Subject) -> bool:
    checkpoint = subject.checkpoint
    return checkpoint.container.loader == "torch" and _is_intact(checkpoint) and _map_location_is_enough(subject)


def _load_call(path: str, device: str | None, function: str = "torch.load") -> str:
    if device is None:
        return f"{function}({literal(path)})"
    return f"{function}({literal(path)}, map_location={literal(device)})"


def _host_if_needed(subject: Subject) -> str | None:
    return "cpu" if subject.accelerators else None


def map_location_line(subject: Subject, device: str) -> str:
    """The one line that loads the file on `device`; empty if `map_location` is not enough."""
    checkpoint = subject.checkpoint
    if _torch_can_read(subject) and not is_refused(checkpoint):
        return f"checkpoint = {_load_call(checkpoint.location, device)}"
    if checkpoint.container.loader == "jit" and _is_intact(checkpoint):
        has_baked_device = any(is_accelerator(p.device) and p.kind == "code" for p in subject.other_places)
        runs_code = load_time_code(checkpoint.sources[0].peek(0, 8), False, checkpoint.code.values())
        if not has_baked_device and not runs_code:
            return f"model = {_load_call(checkpoint.location, device, 'torch.jit.load')}"
    return ""


def plain_load(subject: Subject, variable: str = "checkpoint", keys: str = "") -> str:
    """Loads the file without ckptscope, and indexes it with `keys`; empty if that takes a repair."""
    checkpoint = subject.checkpoint
    if checkpoint.container.loader == "safetensors":
        if is_url(checkpoint.location) or damage(checkpoint) or not os.path.isfile(checkpoint.location):
            return ""
        if checkpoint.sources[0].size != os.path.getsize(checkpoint.location) or checkpoint.remainders:
            return ""  # It lies inside another file, or has bytes after its end.
        return f"from safetensors.torch import load_file\n{variable} = load_file({literal(checkpoint.location)}){keys}"
    if not _torch_can_read(subject):
        return ""
    line = f"{variable} = {_load_call(checkpoint.location, _host_if_needed(subject))}{keys}"
    allowed = allowance(checkpoint)
    return allowed.around(line) if allowed else ""


def script_load(subject: Subject) -> str:
    """Loads a TorchScript file; empty for any other, and for one that would run code as it loads."""
    line = map_location_line(subject, "cpu") if subject.checkpoint.container.loader == "jit" else ""
    return f"import torch\n{line}" if line else ""


def _copy_path(checkpoint: Checkpoint, word: str, suffix: str = ".pth") -> str:
    """Beside the file; for a URL, in the current folder."""
    location = checkpoint.whole_location
    path = base_name(location) if is_url(location) else os.path.normpath(location)
    stem = path if os.path.isdir(path) else os.path.splitext(path)[0]
    return f"{stem}-{word}{suffix}"


def _call(function: str, checkpoint: Checkpoint, options: Sequence[str]) -> str:
    if checkpoint.alone:
        options = [*options, "alone=True"]
    return f"ckptscope.{function}({', '.join([literal(checkpoint.whole_location), 'copy', *options])})"


def _word_for(repairs: Repairs) -> str:
    if repairs.salvage:
        return "salvaged"
    if repairs.select or repairs.state_dict:
        return "weights"
    return "portable" if repairs.portable else "fixed"


def export_and_load(subject: Subject, repairs: Repairs, variable: str) -> str:
    """Exports with `repairs` and whatever else the copy needs in order to load."""
    checkpoint = subject.checkpoint
    allowed = allowance(checkpoint) if checkpoint.container.loader in ("torch", "safetensors") else None
    # A library's tensors would not survive a portable copy, and an import is all that they need.
    is_portable = allowed is not None and (bool(allowed.libraries) or not allowed.classes)
    needed = Repairs(
        portable=not is_portable or not _map_location_is_enough(subject),
        salvage=bool(damage(checkpoint)) or subject.fails_a_crc,
    )
    repairs = repairs.merged(needed)
    options = [
        f"{field.name}={literal(value)}"
        for field in fields(repairs)
        if (value := getattr(repairs, field.name)) != field.default
    ]
    keeps_devices = subject.accelerators and not repairs.portable and not repairs.to
    load = 'torch.load(copy, map_location="cpu")' if keeps_devices else "torch.load(copy)"
    copy = literal(_copy_path(checkpoint, _word_for(repairs)))
    exporting = f"copy = {copy}\n{_call('export', checkpoint, options)}"
    if allowed and allowed != Allowance() and not repairs.portable:
        return f"import ckptscope\n{exporting}\n{allowed.around(f'{variable} = {load}')}"
    return f"import ckptscope, torch\n{exporting}\n{variable} = {load}"


def for_fix(subject: Subject, fix: Fix) -> str:
    """Does what the fix's button does."""
    checkpoint = subject.checkpoint
    if fix.needs_export or damage(checkpoint):
        return export_and_load(subject, fix.repairs, "checkpoint")
    device = fix.repairs.to or "cpu"
    suffix = os.path.splitext(checkpoint.name)[1]
    if checkpoint.container.is_sharded or checkpoint.folder:
        suffix = ""
    elif suffix in ("", ".safetensors"):
        suffix = ".pth"
    copy = literal(_copy_path(checkpoint, device.replace(":", ""), suffix))
    return f"import ckptscope\ncopy = {copy}\n{_call('remap', checkpoint, [f'to={literal(device)}'])}"


def _subscripts(subject: Subject, name: str) -> str | None:
    """Such as `["model"]["ema"]`; None unless plain indexing leads to a dictionary of weights."""
    selection = subject.select(name)
    if selection.prefix or not isinstance(selection.value, dict):
        return None
    value, text = subject.checkpoint.root, ""
    for _, key in selection.trail:
        if not isinstance(key, (str, int)):
            return None
        if not (key in value if isinstance(value, dict) else isinstance(value, (list, tuple))):
            return None
        value = value[key]
        text += f"[{literal(key)}]"
    return text if value is selection.value else None


def load_weights(subject: Subject, name: str) -> str:
    """Leaves the state dict that lies under `name` in the variable `state`."""
    keys = _subscripts(subject, name)
    if keys is not None and (lines := plain_load(subject, "state", keys)):
        return lines
    return export_and_load(subject, Repairs(select=name, state_dict=True), "state")


def rename_every_key(old: str, new: str = "") -> str:
    """The line that changes the start of each key of `state`."""
    key = f"key.removeprefix({literal(old)})" if old else "key"
    if new:
        key = f"{literal(new)} + {key}"
    return f"state = {{{key}: value for key, value in state.items()}}"
