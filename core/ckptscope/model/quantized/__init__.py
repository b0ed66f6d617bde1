"""Quantized weights: which stored tensors make one, what it stands for, and how to decode it.

This is a view for people and for `export --dequantize`. Whatever copies or loads goes by the stored tensors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptscope.model.contents.roles import is_rng_state
from ckptscope.model.dtypes import CODE_DTYPES
from ckptscope.model.tensors import Tensor

if TYPE_CHECKING:
    from ckptscope.model.checkpoint import Checkpoint
    from ckptscope.model.quantized.weight import Weight


def _may_be_quantized(name: str, tensor: Tensor) -> bool:
    if tensor.dtype in CODE_DTYPES:
        return not is_rng_state(name, tensor)
    return tensor.kind == "wrapper" or bool(tensor.encoding and tensor.layout.scheme)


def weights_of(checkpoint: Checkpoint) -> list[Weight]:
    """Imports the schemes only for a file that could use one."""
    if not any(_may_be_quantized(name, tensor) for name, tensor in checkpoint.tensors):
        return []
    from ckptscope.model.quantized.finding import find_weights

    return find_weights(checkpoint)
