"""Puts what a worker observed into words, each with the user's own line corrected."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from ckptscope.base.errors import Severity
from ckptscope.base.text import format_bytes, listed
from ckptscope.loading.tracing.as_run import place_of
from ckptscope.loading.tracing.results import TraceFinding
from ckptscope.loading.tracing.rewriting import Code
from ckptscope.worker.trace_messages import LooseTensor, Mistake, MistakeCode, Observations, Statement

_TITLES: dict[MistakeCode, str] = {
    "round-trip": "The weights go to the GPU and straight back",
    "model-on-host": "The checkpoint went to the GPU, and the model did not",
    "other-device": "The checkpoint lands on another GPU than the model's",
    "double-copy": "The weights are on the GPU twice",
    "dict-kept": "The checkpoint still holds GPU memory after the load",
}


class _Cure(NamedTuple):
    sentence: str
    code: str


def _finding(
    code: str, at: Statement, message: str, cure: _Cure, *, size: int, title: str, severity: Severity = "warning"
) -> TraceFinding:
    return TraceFinding(
        code=code,
        file=at.file,
        line=at.line,
        message=message,
        advice=f"{cure.sentence}\n{textwrap.indent(cure.code, '    ')}",
        corrected=cure.code,
        bytes=size,
        title=title,
        severity=severity,
    )


class _Explainer:
    def __init__(self, mistake: Mistake, landed: Statement, used: Statement | None, script: str) -> None:
        self._mistake, self._landed, self._used = mistake, landed, used or landed
        self._code = Code(landed.code)
        self._landed_at = place_of(landed.file, landed.line, script)
        self._used_at = place_of(self._used.file, self._used.line, script)

    def _message(self) -> str:
        mistake, landed, used = self._mistake, self._landed_at, self._used_at
        size, device, model = format_bytes(mistake.size), mistake.device, mistake.model or "the model"
        if mistake.code == "round-trip":
            returns = "and straight back" if self._used is self._landed else f"and {used} copies it straight back"
            return f"At {landed}, {size} goes to {device}, {returns} to the host."
        if mistake.code == "model-on-host":
            return (
                f"At {landed}, {size} of weights went to {device}, but {model} is still on the CPU after {used}: "
                "load_state_dict copies into a model where it is, and never moves it."
            )
        if mistake.code == "other-device":
            return f"At {landed}, {size} lands on {device}, but {model} is on {listed(mistake.model_devices)}."
        if mistake.code == "double-copy":
            return f"{device} has to hold {size} twice: in the checkpoint from {landed}, and in {model}."
        return (
            f"The checkpoint from {landed} still holds {size} on {device} after {used} has filled {model}. "
            "The rest of the run has that much less room."
        )

    def _loading_to(self, device: str, purpose: str) -> _Cure:
        if corrected := self._code.loading_to(device):
            if device == "cpu" and self._code.moves_each_item():
                corrected = Code(corrected).without_moves() or corrected
            return _Cure(f"{purpose}:", corrected)
        if device == "cpu" and (corrected := self._code.without_moves()):
            return _Cure(
                "Leave the checkpoint on the host; load_state_dict copies it to wherever the model is:", corrected
            )
        example = f"torch.load(path, map_location={json.dumps(device)})"
        return _Cure(f"{purpose}. Give that device to whatever reads the file for {self._landed_at}, as in:", example)

    def _to_the_host(self) -> _Cure:
        if self._code.loads_a_whole_model() and self._mistake.model_devices:
            cure = self._loading_to("cpu", "Load to the host, and then move the model")
            move = f"{self._code.target() or 'model'}.to({json.dumps(self._mistake.model_devices[0])})"
            return cure._replace(code=f"{cure.code}\n{move}")
        return self._loading_to("cpu", "Load to the host; load_state_dict copies to wherever the model is")

    def _deletion(self) -> str:
        """Two names for the tensors can go in one statement only where one scope has both."""
        loaded, given = self._code.target(), Code(self._used.code).filled_from()
        is_one_scope = (self._landed.file, self._landed.function) == (self._used.file, self._used.function)
        if is_one_scope and loaded:
            return f"del {', '.join(dict.fromkeys([loaded, given or loaded]))}"
        if loaded and given and loaded != given:
            return f"del {loaded}  # And {given}, which {self._used_at} takes from it."
        if name := loaded or given:
            return f"del {name}"
        return "del checkpoint  # Or whichever variable holds its tensors."

    def _freeing(self) -> _Cure:
        freeing = self._deletion()
        if self._mistake.is_assigned:
            return _Cure("Free it once the model and the optimizer are filled:", freeing)
        code = f"{self._to_the_host().code}\n...  # Fill the model, and any optimizer.\n{freeing}"
        return _Cure("Keep it on the host, and free it when it has been used:", code)

    def _cure(self) -> _Cure:
        mistake = self._mistake
        if mistake.code == "model-on-host":
            model = Code(self._used.code).filled_model() or "model"
            return _Cure("Move the model itself:", f"{model}.to({json.dumps(mistake.device)})")
        if mistake.code == "dict-kept":
            return self._freeing()
        if mistake.is_assigned and mistake.code == "other-device":
            return self._loading_to(mistake.model_devices[0], "Load straight to the model's GPU")
        if mistake.is_assigned and mistake.code == "double-copy":
            code = f'with torch.device("meta"):\n    model = {mistake.model}(...)'
            return _Cure("assign=True replaces the model's tensors, so build it without any:", code)
        if mistake.is_assigned:
            return self._loading_to("cpu", "Load straight to the host")
        return self._to_the_host()

    def finding(self) -> TraceFinding:
        mistake = self._mistake
        # Each is shown at the line to change: the move belongs beside the fill, and the rest are the loader's.
        at = self._used if mistake.code == "model-on-host" else self._landed
        return _finding(mistake.code, at, self._message(), self._cure(), size=mistake.size, title=_TITLES[mistake.code])


def _loose_cause_and_cure(loose: LooseTensor, code: Code) -> tuple[str, _Cure]:
    own = f"self.{loose.attribute}"
    if corrected := code.with_parameter_outermost():
        return "moving, casting or scaling an nn.Parameter returns a plain tensor", _Cure("Do that first:", corrected)
    if loose.holding in ("moved", "trainable"):
        corrected = code.wrapped_in("torch.nn.Parameter") or f"{own} = torch.nn.Parameter({own})"
        return "it is a plain tensor, not an nn.Parameter", _Cure("Make it a parameter:", corrected)
    hidden = "a plain list or dict hides it from torch"
    if loose.holding in ("modules", "parameters"):
        kind = "Module" if loose.holding == "modules" else "Parameter"
        wrapper = f"torch.nn.{kind}{'Dict' if loose.is_dict else 'List'}"
        return hidden, _Cure("Use torch's container:", code.wrapped_in(wrapper) or f"{own} = {wrapper}({own})")
    unsaved = "Add persistent=False if it should move with the model but not be saved"
    if loose.holding == "tensors":
        example = f'self.register_buffer(f"{loose.attribute}_{{key}}", tensor)'
        return hidden, _Cure(f"Make each tensor a buffer. {unsaved}:", example)
    corrected = code.as_buffer() or f"self.register_buffer({json.dumps(loose.attribute)}, tensor)"
    return "it is neither a parameter nor a buffer", _Cure(f"Make it a buffer. {unsaved}:", corrected)


def _unregistered(loose: LooseTensor, at: Statement) -> TraceFinding:
    cause, cure = _loose_cause_and_cure(loose, Code(at.code))
    return _finding(
        "unregistered-tensor",
        at,
        f"{loose.owner}.{loose.attribute} ({format_bytes(loose.size)}) is never saved, loaded or moved: {cause}.",
        cure,
        size=loose.size,
        title="A tensor of the model is never saved",
        severity="warning" if loose.holding in ("constant", "tensors") else "error",
    )


def explain(seen: Observations, statements: Mapping[int, Statement], script: str) -> tuple[TraceFinding, ...]:
    """The findings, those about the load first."""
    findings = [
        _Explainer(mistake, statements[mistake.landed], statements.get(mistake.used or 0), script).finding()
        for mistake in seen.mistakes
        if mistake.landed in statements
    ]
    findings += [_unregistered(each, statements[each.statement]) for each in seen.loose if each.statement in statements]
    return tuple(findings)
