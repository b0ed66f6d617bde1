"""Enters in the ledger what a source holds beside its values: records, metadata, trailing bytes and other files."""

from __future__ import annotations

from collections.abc import Iterator

from ckptscope.formats.safetensors import METADATA
from ckptscope.model.checkpoint import Checkpoint, Remainder
from ckptscope.model.contents.index import dotted
from ckptscope.saving.ledger import DROPPED_OPTIMIZER, Ledger, Reason

_METADATA = Reason("Left out, being safetensors metadata, which only a .safetensors copy keeps")
_BESIDE_THE_ROOT = Reason("Left out, lying beside the values of an inner archive")
_COMPANION = Reason("Only the weights are saved; copy these beside them", is_asked=True)
_OF_THE_RUN = Reason("Not merged, being another file of the training run", is_asked=True)
# A config or a tokenizer, which merged weights still need.
_OF_A_MODEL = (".json", ".model", ".txt")


def _parts(checkpoint: Checkpoint, name: str) -> Iterator[tuple[str, Checkpoint]]:
    yield name, checkpoint
    for member_name, member in checkpoint.members.items():
        yield from _parts(member, f"{name}/{member_name}" if name else member_name)


def _enter(remainder: Remainder, owner: str, ledger: Ledger, *, drops_optimizer: bool = False) -> None:
    name = f"{owner}: {remainder.name}" if owner else remainder.name
    is_asked = drops_optimizer and remainder.of_optimizer
    ledger.leave_out(DROPPED_OPTIMIZER if is_asked else Reason(f"Left out, being {remainder.what}"), name)


def enter_companions(checkpoint: Checkpoint, ledger: Ledger) -> None:
    """A folder's other files stay where they are, so they are named without a warning."""
    for name, location in checkpoint.companions.items():
        if checkpoint.container.has_ranks and not name.endswith(_OF_A_MODEL):
            ledger.leave_out(_OF_THE_RUN, name)
        elif location != checkpoint.opened_as:
            ledger.leave_out(_COMPANION, name)
            ledger.notes.add(_COMPANION.text, name)


def enter_remap_losses(checkpoint: Checkpoint, ledger: Ledger, name: str = "") -> None:
    """`name` is the file's in its folder, or empty for the source itself."""
    for owner, part in _parts(checkpoint, name):
        for remainder in part.remainders:
            if not remainder.survives_remap:
                _enter(remainder, owner, ledger)


def enter_export_losses(
    checkpoint: Checkpoint, ledger: Ledger, *, keeps_metadata: bool, drops_optimizer: bool = False, name: str = ""
) -> None:
    """`name` is that of the byte string which holds `checkpoint`, or empty for the source itself."""
    for owner, part in _parts(checkpoint, name):
        for remainder in part.remainders:
            _enter(remainder, owner, ledger, drops_optimizer=drops_optimizer)
        is_source = part is checkpoint and not name
        for extra in () if is_source else part.extras:
            ledger.leave_out(_BESIDE_THE_ROOT, dotted(owner, extra))
        # A shard's metadata has been merged into its folder's.
        is_merged = part is not checkpoint and METADATA in checkpoint.metadata
        metadata = part.metadata.get(METADATA)
        if isinstance(metadata, dict) and not is_merged and not (is_source and keeps_metadata):
            for key in (key for key, value in metadata.items() if (key, value) != ("format", "pt")):
                ledger.leave_out(_METADATA, dotted(owner, f"{METADATA}.{key}"))
