"""The few facts about a checkpoint that head every face."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ckptscope.base.codec import RARE
from ckptscope.base.text import counted, format_bytes, format_count, listed, natural_key
from ckptscope.model.contents.index import tensors_of

if TYPE_CHECKING:
    from ckptscope.model.checkpoint import Checkpoint


@dataclass(frozen=True)
class Summary:
    """`parameters` counts the model's alone, and `elements` those of every tensor.

    Where the first cannot be told, `parameters_unknown` says why.
    """

    name: str
    location: str
    format: str
    file_bytes: int
    tensor_bytes: int
    tensor_count: int
    parameters: int | None
    devices: tuple[str, ...]
    is_folder: bool = False
    elements: int | None = None
    parameters_unknown: str = field(default="", metadata=RARE)

    def _parameters_in_words(self) -> str:
        if self.parameters is None or self.parameters_unknown:
            return "parameters unknown"
        if not self.parameters:
            return "no model parameters"
        return "1 parameter" if self.parameters == 1 else f"{format_count(self.parameters)} parameters"

    def __str__(self) -> str:
        facts = [self.name, self.format, counted(self.tensor_count, "tensor")]
        if self.tensor_count:
            facts += [self._parameters_in_words(), format_bytes(self.tensor_bytes)]
            facts.append(f"saved on {listed(self.devices)}" if self.devices else "no device recorded")
        return " · ".join(facts)


def summarise(checkpoint: Checkpoint) -> Summary:
    devices = sorted(filter(None, {tensor.device for tensor in tensors_of(checkpoint.tensors)}), key=natural_key)
    return Summary(
        name=checkpoint.name,
        location=checkpoint.location,
        format=checkpoint.format,
        file_bytes=checkpoint.size,
        tensor_bytes=checkpoint.tensor_bytes,
        tensor_count=len(checkpoint.tensors),
        parameters=checkpoint.parameters,
        devices=tuple(devices),
        is_folder=checkpoint.container.is_folder,
        elements=checkpoint.elements,
        parameters_unknown=checkpoint.census.why_unknown,
    )
