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

    Where the first cannot be told, `parameters_unknown` says why. Of a folder with companions, such as an
    optimizer, all the figures are the weights'.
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
    # The schemes of its quantized weights, such as NF4.
    schemes: tuple[str, ...] = field(default=(), metadata=RARE)
    parameters_unknown: str = field(default="", metadata=RARE)
    companion_count: int = field(default=0, metadata=RARE)
    companion_devices: tuple[str, ...] = field(default=(), metadata=RARE)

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
            if self.schemes:
                facts.insert(-1, listed(self.schemes))
            facts.append(f"saved on {listed(self.devices)}" if self.devices else "no device recorded")
        if self.companion_count:
            where = f" on {listed(self.companion_devices)}" if self.companion_devices else ""
            facts.append(counted(self.companion_count, "companion") + where)
        return " · ".join(facts)


def saved_devices(*checkpoints: Checkpoint) -> tuple[str, ...]:
    """Those of their tensors."""
    devices = {tensor.device for checkpoint in checkpoints for tensor in tensors_of(checkpoint.tensors)}
    return tuple(sorted(filter(None, devices), key=natural_key))


def summarise(checkpoint: Checkpoint) -> Summary:
    folder = checkpoint.folder
    companions = folder.companions() if folder else []
    return Summary(
        name=folder.name if folder else checkpoint.name,
        location=checkpoint.whole_location,
        format=checkpoint.format,
        file_bytes=checkpoint.size,
        tensor_bytes=checkpoint.tensor_bytes,
        tensor_count=len(checkpoint.tensors),
        parameters=checkpoint.parameters,
        schemes=tuple(dict.fromkeys(weight.scheme.name for weight in checkpoint.quantized)),
        devices=saved_devices(*checkpoint.members.values() if checkpoint.container.has_ranks else [checkpoint]),
        is_folder=checkpoint.container.is_folder or folder is not None,
        elements=checkpoint.elements,
        parameters_unknown=checkpoint.census.why_unknown,
        companion_count=len(companions),
        companion_devices=saved_devices(*folder.opened) if folder else (),
    )
