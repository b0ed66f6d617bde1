"""Tells the tensors that are not weights: a generator's state, and an optimizer's."""

from __future__ import annotations

import re

from ckptscope.model.contents.entries import entries
from ckptscope.model.contents.index import Index, names_of
from ckptscope.model.records import Instance
from ckptscope.model.tensors import Tensor

# Not compiled here, since most files need none of them and `info` would wait for that.
_RNG = r"(?i)(^|[^a-z])rng|random_?state|rand_state|manual_seed"
_NAMED_FOR_ITS_GENERATOR = r"(?i)(^|[^a-z])(cuda|gpu|xpu|mps|npu|gen|generator)([^a-z]|$)"
_MOMENTS = ("exp_avg_sq", "square_avg", "momentum_buffer", "exp_inf")
_OF_AN_OPTIMIZER = rf"(^|\.)opt[a-z_]*\.state\.|(^|\.)state\.\d+\.step$|\.({'|'.join(_MOMENTS)})$"
_CPU_RNG_BYTES = (5056, 5048)
# CUDA's and XPU's, older CUDA's, and MPS's.
_DEVICE_RNG_BYTES = (16, 816, 36, 44)


def is_rng_state(name: str, tensor: Tensor) -> bool:
    if tensor.dtype != "uint8" or len(tensor.shape) != 1:
        return False
    is_a_devices = tensor.numel in _DEVICE_RNG_BYTES and re.search(_NAMED_FOR_ITS_GENERATOR, name)
    return bool(tensor.numel in _CPU_RNG_BYTES or is_a_devices or re.search(_RNG, name))


def members_of(value: object) -> dict[object, object]:
    """A dictionary's entries, or an object's attributes."""
    if isinstance(value, Instance):
        return value.attributes
    return value if isinstance(value, dict) else {}


def is_optimizer(value: object) -> bool:
    members = members_of(value)
    return "state" in members and "param_groups" in members


def optimizer_state(index: Index) -> set[Tensor]:
    """Where a file has lost an optimizer's structure, as safetensors does, names give it away."""
    # The plain tests come first, since the pattern is slow over a million names.
    likely = (name for name in names_of(index.tensors) if "state." in name or name.endswith(_MOMENTS))
    owners = {name.rpartition(".")[0] for name in likely if re.search(_OF_AN_OPTIMIZER, name)}
    found = {tensor for name, tensor in index.tensors if name.rpartition(".")[0] in owners} if owners else set()
    for optimizer in filter(is_optimizer, index.containers()):
        pairs = list(entries(members_of(optimizer)["state"]) or ())
        found.update(tensor for _, tensor in Index([state for _, state in pairs], {}, {}).tensors)
        # A pickled optimizer's keys are the model's parameters, whose names here look like its state's.
        found.difference_update(key for key, _ in pairs if isinstance(key, Tensor))
    return found


def is_step_count(name: str, tensor: Tensor) -> bool:
    """Of a tensor in an optimizer's state."""
    return tensor.numel == 1 and name.endswith(".step")
