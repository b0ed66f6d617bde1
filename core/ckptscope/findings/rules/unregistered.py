"""unregistered-tensor: the model holds a tensor that `state_dict()` never saves."""

from __future__ import annotations

from collections.abc import Iterator

from ckptscope.findings.model import ERROR, WARNING, Finding, finding
from ckptscope.findings.subject import Subject

ORDER = 75


def find(subject: Subject) -> Iterator[Finding]:
    for held in subject.built_model["unregistered"] if subject.built_model else ():
        name, attribute, cause = held["name"], held["attribute"], held["cause"]
        at = f" ({held['place']}: {held['line']})" if held["line"] else ""
        right = f"self.{attribute} = nn.Parameter(t), and then model.to(device)"
        if cause == "moved":
            message = (
                f"{name} is never saved: moving or casting an nn.Parameter returns a plain tensor{at}. Write {right}."
            )
        elif cause == "latent":
            message = (
                f"{name} is saved on the CPU only: on a GPU, .to(device) returns a plain tensor{at}. Write {right}."
            )
        elif cause == "container":
            message = (
                f"{name} is never saved, since a plain list or dict hides it. Use nn.ParameterList or nn.ModuleList."
            )
        else:
            right = (
                f"self.{attribute} = nn.Parameter(t)"
                if held["trainable"]
                else f"self.register_buffer({attribute!r}, t)"
            )
            message = f"{name} is neither a parameter nor a buffer, so it is never saved or moved. Write {right}."
        severity = ERROR if cause == "moved" or (held["trainable"] and cause != "latent") else WARNING
        yield finding("unregistered-tensor", severity, message, [name])
