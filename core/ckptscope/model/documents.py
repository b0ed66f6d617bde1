"""One pickle of a checkpoint, as far as anything but its reader needs to know it."""

from __future__ import annotations

from typing import Any, Protocol

from ckptscope.model.records import Device, Global, Instance
from ckptscope.model.tensors import Storage, Tensor


class Inventory(Protocol):
    """All that was met while a pickle was read, whether or not its root leads there."""

    storages: dict[str, Storage]
    globals: dict[str, Global]
    instances: list[Instance]
    devices: list[Device]
    # Tensors made by a class such as `torch.FloatTensor`, each with that class's name.
    constructed: list[tuple[str, Tensor]]


class Document(Protocol):
    """`refused_opcode` is the first instruction that `weights_only` lacks, if there is one."""

    size: int
    root: Any
    protocol: int
    refused_opcode: int | None

    @property
    def data(self) -> bytes: ...

    @property
    def builder(self) -> Inventory: ...
