"""The model that a plan over several devices takes from a folder's config, when the user has named none."""

from __future__ import annotations

from typing import NamedTuple

from ckptscope.base.errors import Cancelled, CkptscopeError, OutOfResource
from ckptscope.base.jobs import Job
from ckptscope.loading.model_match import as_picked
from ckptscope.loading.results import LoadOptions
from ckptscope.loading.worker_process import inspect_model
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.model_spec import pretrained_spec
from ckptscope.model.pretrained import CONFIG, described_model, read_pretrained
from ckptscope.worker.messages import BuiltModel

_BY_THE_FILE = "The device_map uses the file's names, which may not be those that from_pretrained wants."


class Implied(NamedTuple):
    """`built` is None where the file must stand for the model. `note` is for the reader, if there is a config."""

    built: BuiltModel | None = None
    note: str = ""


def implied_model(checkpoint: Checkpoint, options: LoadOptions, dtype: str, job: Job) -> Implied:
    """A file lacks the names that transformers ties, prefixes or converts, and a device_map must have them all."""
    if options.select or not described_model(checkpoint):
        return Implied()
    try:
        # Nobody asked for this model, so trust in the file does not reach the folder's code.
        pretrained = read_pretrained(checkpoint, trust=False, dtype=dtype)
        if pretrained.unread:
            return Implied()
        states = as_picked(checkpoint, None)
        built = inspect_model(pretrained_spec(pretrained), states, options.python, job)
    except (Cancelled, OutOfResource):
        raise
    except CkptscopeError as error:
        cure = " Then give it the config's model (--model auto)." if error.code == "remote-code" else ""
        return Implied(note=f"{_BY_THE_FILE} {error}{cure}")
    fit = built.pretrained_fit
    if fit is None or fit.unknown or fit.raises or fit.missing:
        why = f"The file was not found to fit {CONFIG}; check it against the config's model (--model auto)."
        return Implied(note=f"{_BY_THE_FILE} {why}")
    return Implied(built, f"The model is that of {CONFIG}.")
