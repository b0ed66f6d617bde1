"""The steps from which strategies are made: lines of Python, and what each does to memory."""

from __future__ import annotations

import re
import textwrap
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ckptscope.base.errors import CkptscopeError
from ckptscope.model.pretrained import Pretrained

# The ways to write `map_location`.
MapStyle = Literal["string", "device", "dict", "lambda"]
MAP_STYLES: tuple[MapStyle, ...] = typing.get_args(MapStyle)
# The library whose call reads the file.
Library = Literal["torch", "safetensors", "jit"]
Action = Literal["build", "load", "copy", "assign", "drop", "move", "stream", "cast", "place", "pretrained"]

TORCH = "import torch"
CKPTSCOPE = "import ckptscope"
TRANSFORMERS = "import transformers"
LOAD_FILE = "from safetensors.torch import load_file"
# The names that a step may use without declaring any imports.
_IMPLIED = {"ckptscope": CKPTSCOPE, "load_file": LOAD_FILE}
_MOVE_BY_MAP = """\
for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    tensor.data = tensor.data.to(device_map.get(name, "cpu"))"""
_ONE_DEVICE = "It takes one device, and the target has several."


class NotApplicable(CkptscopeError):
    """The message says why a strategy cannot load this file."""


@dataclass(frozen=True)
class Setting:
    """All that a strategy's lines depend on: the file, the target and the user's choices."""

    path: str
    shards: tuple[str, ...]
    device: str
    saved_devices: tuple[str, ...]
    loader: Library
    # Why that library cannot read the file, and why it cannot map it. Empty if it can.
    no_loader: str
    no_mmap: str
    map_style: MapStyle
    trusted: bool
    stand_ins: bool
    constructor: str
    # Lines that narrow `state` to the weights, and the same choice as a prefix of dotted names.
    pick: str
    select: str
    prefix: str
    strict: bool
    # Whether `pick` leaves keys out, and why only `load_state_dict` can match the keys, if that is so.
    leaves_keys_out: bool = False
    needs_load_state_dict: str = ""
    # What the model is cast to, by torch's name for it. Empty leaves it as it is built.
    dtype: str = ""
    # The plan, where `device` lists several. The steps then have the variable `device_map`, and no `device`.
    device_map: dict[str, str] = field(default_factory=dict, hash=False)
    # Whether the file has weights in another dtype than `dtype`.
    casts_weights: bool = False
    # The model of the folder's config, and why from_pretrained cannot load it. The steps then have `folder`.
    pretrained: Pretrained | None = None
    no_pretrained: str = ""

    @property
    def target_variable(self) -> dict[str, str | dict[str, str]]:
        """The variable that tells the steps where the model goes, with its value."""
        return {"device_map": self.device_map} if self.device_map else {"device": self.device}


class Effect(NamedTuple):
    """What a step does to memory, for predictions. `place` is a device, the target's several, `meta` or `saved`.

    A model that is built `empty` has only its buffers. `place` then gives it memory, in the dtype that was asked for.
    """

    action: Action
    place: str = ""
    mapped: bool = False


class Step(NamedTuple):
    """Lines of Python that are shown, predicted and measured as one.

    `imports` holds the import statements that `code` needs, such as `"import ckptscope"`.
    A step that leaves it out may still use `torch`, `ckptscope` and `load_file`.
    """

    name: str
    code: str
    effects: tuple[Effect, ...] = ()
    imports: tuple[str, ...] | None = None


def imports_of(steps: Iterable[Step]) -> list[str]:
    """The import statements that these steps need, each once, starting with torch's."""
    lines = [TORCH]
    for step in steps:
        if step.imports is not None:
            lines += step.imports
        else:
            words = re.findall(r"(?<![\w.])\w+", step.code)
            lines += [line for name, line in _IMPLIED.items() if name in words]
    return list(dict.fromkeys(lines))


def _variable(setting: Setting, place: str) -> str:
    return '"cpu"' if place == "cpu" and setting.device != "cpu" else "device"


def _map_location(setting: Setting, place: str) -> str:
    target = _variable(setting, place)
    if setting.map_style == "device":
        return f"torch.device({target})"
    if setting.map_style == "dict" and setting.loader == "torch":
        return "{" + ", ".join(f"{saved!r}: {target}" for saved in setting.saved_devices) + "}"
    if setting.map_style == "lambda" and setting.loader == "torch":
        # `Storage.to` enters a device context, which MPS lacks.
        moves = {"cpu": "", "mps": ".mps()"}
        return "lambda storage, tag: storage" + moves.get(place, ".to(device=torch.device(device))")
    return target


def _load_call(setting: Setting, file: str, place: str, *, mapped: bool) -> str:
    if setting.loader == "safetensors":
        return f"load_file({file})" if place in ("saved", "cpu") else f"load_file({file}, device=device)"
    arguments = [file] if place == "saved" else [file, f"map_location={_map_location(setting, place)}"]
    if setting.loader == "jit":
        return f"torch.jit.load({', '.join(arguments)})"
    if mapped:
        arguments.append("mmap=True")
    if setting.trusted:
        arguments.append("weights_only=False")
    return f"torch.load({', '.join(arguments)})"


def _fill_call(setting: Setting, *, assign: bool) -> str:
    arguments = ["state"]
    if assign:
        arguments.append("assign=True")
    if not setting.strict:
        arguments.append("strict=False")
    return f"model.load_state_dict({', '.join(arguments)})"


def build(setting: Setting, place: str = "cpu") -> list[Step]:
    """Makes `model` on `place`: the CPU, `meta` or the target."""
    line, effects = f"model = {setting.constructor}", (Effect("build", place),)
    if place == "cpu":
        return [] if setting.loader == "jit" else [Step("build the model", line, effects, imports=()), *cast(setting)]
    if place != "meta":
        require_one_device(setting)
    context = '"meta"' if place == "meta" else "device"
    name = "build on meta" if place == "meta" else "build on the device"
    return [Step(name, f"with torch.device({context}):\n    {line}", effects, imports=(TORCH,)), *cast(setting)]


def build_empty(setting: Setting) -> list[Step]:
    """Makes `model` with no memory for its parameters, for `ckptscope.load` to place."""
    code = f"with ckptscope.empty_weights():\n    model = {setting.constructor}"
    return [Step("build with no weights", code, (Effect("build", "empty"),), imports=(CKPTSCOPE,)), *cast(setting)]


def cast(setting: Setting) -> list[Step]:
    """Casts the model where it is, if a dtype was asked for."""
    if not setting.dtype:
        return []
    return [Step("cast the model", f"model.to(torch.{setting.dtype})", (Effect("cast"),), imports=(TORCH,))]


def load(setting: Setting, place: str, *, mapped: bool = False, assign: bool = False) -> list[Step]:
    """Reads the file to `place` and puts its weights in the model."""
    if place != "cpu":
        require_one_device(setting)
    if assign and setting.casts_weights:
        raise NotApplicable(f"assign=True keeps the file's dtypes, so the model would not be in {setting.dtype}.")
    if setting.no_loader:
        raise NotApplicable(setting.no_loader)
    if mapped and setting.no_mmap:
        raise NotApplicable(f"mmap cannot be used: {setting.no_mmap}.")
    if setting.loader == "jit":
        line = f"model = {_load_call(setting, 'path', place, mapped=False)}"
        effects = Effect("load", place), Effect("assign"), Effect("drop")
        return [Step("torch.jit.load", line, effects, imports=(TORCH,))]
    is_safetensors = setting.loader == "safetensors"
    imports = (TORCH, LOAD_FILE) if is_safetensors else (TORCH,)
    reading = Effect("load", place, mapped=mapped or is_safetensors)
    filling = Effect("assign" if assign else "copy")
    call = _load_call(setting, "shard" if setting.shards else "path", place, mapped=mapped)
    read = f"state = {call}\n{setting.pick}".strip()
    fill = _fill_call(setting, assign=assign)
    if setting.shards:
        loop = "for shard in shards:\n" + textwrap.indent(f"state = None\n{read}\n{fill}", "    ")
        return [Step("load shard by shard", loop, (reading, filling), imports=imports)]
    return [
        Step("load_file" if is_safetensors else "torch.load", read, (reading,), imports=imports),
        Step("load_state_dict", fill, (filling,), imports=()),
    ]


def drop(setting: Setting) -> list[Step]:
    """Frees the state dict, if there is one."""
    if setting.loader == "jit":
        return []
    return [Step("drop the dict", "del state", (Effect("drop"),), imports=())]


def move(setting: Setting) -> list[Step]:
    """Moves the model to the target."""
    effects = (Effect("move", setting.device),)
    if setting.device_map:
        return [Step("move each block", _MOVE_BY_MAP, effects, imports=())]
    return [Step("model.to", "model.to(device)", effects, imports=())]


def require_one_device(setting: Setting) -> None:
    """Raises `NotApplicable` where the model is to be spread over several."""
    if setting.device_map:
        raise NotApplicable(_ONE_DEVICE)


def require_state_dict(setting: Setting) -> None:
    """Raises `NotApplicable` for a file that loads as a whole model."""
    if setting.loader == "jit":
        raise NotApplicable("torch.jit.load builds the model itself, and has no state dict to place or map.")


# These go around every strategy. They belong to the measurement, not to the copied code.
START_DEVICE = Step("start the device", "start_device()  # measurement only", imports=())
READ_WEIGHTS = Step("read the weights", "read_weights(model)  # measurement only", imports=())
