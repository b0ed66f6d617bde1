"""What a strategy's lines must do to the file's keys, by the answer that `check --model` gets."""

from __future__ import annotations

from ckptscope.base.text import counted, listed
from ckptscope.loading.picking import edit_lines, needs_flattening, tie_lines
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.key_edits import Drop, Rename, renamed
from ckptscope.model.contents.key_fit import Fit
from ckptscope.model.contents.saved_state import SavedState, candidates, tensors_of
from ckptscope.model.contents.weights import select, wrapper_prefix
from ckptscope.worker.messages import BuiltModel


def as_picked(checkpoint: Checkpoint, chosen: str | None) -> list[SavedState]:
    """Each part that may hold the weights, as `pick_lines` would hand it to `load_state_dict`."""
    return [
        tensors_of(checkpoint, state.name)
        if needs_flattening(select(checkpoint, state.name, enter_models=False))
        else state
        for state in candidates(checkpoint, chosen and chosen.removesuffix("."))
    ]


def _faults(fit: Fit) -> str:
    faults = []
    if fit.missing:
        faults.append(f"it has nothing for {listed(fit.missing)}")
    if fit.surplus:
        faults.append(f"the model has no place for {listed(fit.surplus)}")
    if fit.misshapen:
        faults.append(f"there is a size mismatch for {listed(fit.misshapen)}")
    return "; ".join(faults) or "the model refuses it"


def _only_from_pretrained(built: BuiltModel) -> str:
    pretrained, converted = built.spec and built.spec.pretrained, built.pretrained_fit
    if pretrained and pretrained.quantization:
        return f"The weights are quantized by {pretrained.quantization}, and only from_pretrained builds such layers."
    if converted and converted.fused:
        return f"Only from_pretrained converts the file's tensors into {listed(list(converted.fused), 1)}."
    if converted and built.fit.as_saved.raised and not built.fit.is_cured:
        return f"load_state_dict would refuse the file: {_faults(built.fit)}."
    return ""


class ModelMatch:
    """`wrapper` comes off each key; then come `drops` and `renames`. `misfit` says why no such lines would do.

    `only_from_pretrained` says the same for a config's model, which has that other way to load.
    """

    def __init__(self, built: BuiltModel | None, keys: list[str]) -> None:
        self._built, self._keys = built, keys
        self.wrapper = "" if built else wrapper_prefix(keys)
        self.drops: tuple[Drop, ...] = ()
        self.renames: tuple[Rename, ...] = ()
        self.missing: tuple[str, ...] = ()
        self.misfit = ""
        self.only_from_pretrained = ""
        self.lacks_optional_keys = False
        if built is None:
            return
        fit = built.fit
        self.drops, self.renames, self.missing = fit.drops, fit.renames, fit.missing
        self.lacks_optional_keys = bool(fit.optional)
        self.only_from_pretrained = _only_from_pretrained(built)
        if fit.as_saved.raised and not fit.is_cured and not self.only_from_pretrained:
            advice = "Load it with from_pretrained, if that is how it was saved; checking it against the model"
            advice = advice if built.wanted.has_own_loader else "Checking it against the model"
            self.misfit = f"The file does not fit the model: {_faults(fit)}. {advice} says more."
        if (prefix := fit.stripped_prefix) and all(key.startswith(prefix) for key in keys) and not fit.drops:
            self.wrapper, self.renames = prefix, fit.renames[1:]

    def lines(self, *, in_shards: bool) -> list[str]:
        tied = self._built.fit.tied if self._built else {}
        return [*edit_lines(self.drops, self.renames), *tie_lines(tied, in_shards=in_shards)]

    def why_no_stream(self) -> str:
        """Streaming matches keys by name, and runs none of the model's hooks."""
        if self.renames:
            return "The keys have other names in the model; stream from a copy in which they are renamed."
        if self._built and not self.misfit:
            dropped = {key for drop in self.drops for key in drop.keys}
            names = {key.removeprefix(self.wrapper) for key in self._keys if key not in dropped}
            if not names <= self._built.wanted.shapes.keys():
                return "The model's own hooks read some of the keys, and only load_state_dict runs those."
        return ""

    def notes(self) -> list[str]:
        if self.only_from_pretrained:
            return []
        if self.misfit:
            return [self.misfit]
        notes = []
        if self.renames:
            count = sum(renamed(key.removeprefix(self.wrapper), self.renames) != key for key in self._keys)
            notes.append(f"The code renames {counted(count, 'key')}, which the model has under other names.")
        if dropped := [key for drop in self.drops for key in drop.keys]:
            notes.append(f"The code leaves out {counted(len(dropped), 'key')} that the model lacks: {listed(dropped)}.")
        if self.missing:
            notes.append(f"The file has nothing for {listed(self.missing)}, which the model lets pass.")
        return notes
