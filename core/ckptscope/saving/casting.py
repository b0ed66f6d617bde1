"""Decides which tensors `--dtype` casts, and says why it leaves others alone."""

from __future__ import annotations

from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.contents.quantization import quantization_data
from ckptscope.model.contents.roles import is_step_count, optimizer_state
from ckptscope.model.dtypes import ITEM_BYTES, UnknownDtype, is_floating
from ckptscope.saving.conversion import Converter
from ckptscope.saving.ledger import WHOLE_FILE
from ckptscope.saving.results import Remarks


class Caster:
    """With no `target`, every tensor keeps its dtype."""

    def __init__(self, checkpoint: Checkpoint, target: str | None, converter: Converter, changes: Remarks) -> None:
        self._target, self._converter, self._changes = target, converter, changes
        self._optimizer_state = optimizer_state(checkpoint.index) if target else set()
        self._quantized = quantization_data(checkpoint.index) if target else set()

    def new_dtype(self, named: NamedTensor) -> str:
        """For a tensor of the copy."""
        name, tensor, target = named.name or WHOLE_FILE, named.tensor, self._target
        if target and isinstance(tensor.dtype, UnknownDtype):
            self._changes.add(f"Not cast, since ckptscope does not know the dtype {tensor.dtype}", name)
            return tensor.dtype
        if not target or target == tensor.dtype or not is_floating(tensor.dtype):
            return tensor.dtype
        original = self._converter.origins[tensor]
        of_optimizer = original in self._optimizer_state
        if tensor in self._converter.auxiliary or (of_optimizer and is_step_count(name, tensor)):
            return tensor.dtype
        is_float8 = target.startswith("float8")
        if original in self._quantized:
            why_not = "being quantized weights or their scales, which a cast would ruin"
        elif of_optimizer and ITEM_BYTES[target] < ITEM_BYTES[tensor.dtype]:
            why_not = "since an optimizer's small moments would become zero"
        elif tensor.recipe:
            why_not = f"being a {tensor.kind} tensor"
        elif is_float8 and tensor.flags:
            why_not = "being a negated tensor"
        else:
            if is_float8 and tensor.requires_grad and not tensor.is_parameter:
                self._changes.add("No longer requires a gradient, since torch cannot load that in float8", name)
                tensor.requires_grad = False
            self._changes.add(f"Cast to {target}", name)
            return target
        self._changes.add(f"Not cast, {why_not}", name)
        return tensor.dtype
