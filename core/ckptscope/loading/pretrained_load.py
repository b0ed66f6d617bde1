"""What a plan needs to know of from_pretrained: whether it applies to a file, and what it will hold."""

from __future__ import annotations

import functools
import os
from collections import Counter
from typing import NamedTuple

from ckptscope.base import system
from ckptscope.base.errors import CkptscopeError
from ckptscope.base.text import listed
from ckptscope.loading.results import LoadOptions
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.contents.refusals import is_refused
from ckptscope.model.devices import is_several
from ckptscope.model.dtypes import ITEM_BYTES, is_floating
from ckptscope.model.pretrained import CONFIG, Pretrained, folder_of, read_pretrained
from ckptscope.worker.messages import BuiltModel

_WITH_AUTO = "give it the config's model (--model auto)."


class Arrival(NamedTuple):
    """One tensor of the loaded model. It is `fused` from several of the file's, or `made` where the file has none."""

    name: str
    size: int
    fused: bool = False
    made: bool = False


class PretrainedLoad:
    """`pretrained` is the folder's model, if its config can be used. `obstacle` says why from_pretrained is no option.

    `part` is where the `weights` lie in the file, and `built` the model that the user asked for, if any.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: LoadOptions,
        built: BuiltModel | None,
        weights: list[NamedTensor],
        *,
        part: str,
        dtype: str,
    ) -> None:
        self._checkpoint, self._options, self._weights = checkpoint, options, weights
        self._fit = built.pretrained_fit if built else None
        self._unsaved = set(built.wanted.unsaved) if built else set()
        self._is_auto = bool(built and built.spec)
        folder = folder_of(checkpoint)
        self.has_config = bool(folder) and os.path.isfile(os.path.join(folder, CONFIG))
        self.pretrained: Pretrained | None = built.spec.pretrained if built and built.spec else None
        self.obstacle = f"It needs a local folder with a {CONFIG}, as save_pretrained writes."
        if not self.has_config:
            return
        try:
            self.pretrained = self.pretrained or read_pretrained(checkpoint, trust=options.trust, dtype=dtype)
        except CkptscopeError as error:
            self.obstacle = str(error)
        else:
            self.obstacle = self._obstacle(self.pretrained, part)

    def _obstacle(self, pretrained: Pretrained, part: str) -> str:
        if pretrained.unread:
            return pretrained.unread
        if part:
            return f"The weights lie under {part!r}, and from_pretrained looks only at the top of the file."
        if is_refused(self._checkpoint):
            return "from_pretrained loads with weights_only, which refuses this file."
        if self._is_auto:
            return ""
        if self._options.model:
            return f"It builds the model of {CONFIG}, not yours; to compare it, {_WITH_AUTO}"
        if pretrained.has_own_code:
            return f"{CONFIG} names code of its own, so the class is not known; {_WITH_AUTO}"
        return ""

    @property
    def why_not_by_default(self) -> str:
        """Asked for by name, it is given the config's model for this."""
        if self._is_auto or not is_several(self._options.device):
            return ""
        return f"Its device_map needs the model's names, which may not be the file's; {_WITH_AUTO}"

    @property
    def missing(self) -> tuple[str, ...]:
        """What it is known to give random values."""
        return self._fit.missing if self._fit else ()

    @property
    def failure(self) -> str:
        """Why it is known to raise."""
        if not self._fit or not self._fit.raises:
            return ""
        names = [*(each.name for each in self._fit.resized), *self._fit.unconverted]
        return f"The file does not fit the model: there is a size mismatch for {listed(names)}. Checking it says more."

    @functools.cached_property
    def casts(self) -> bool:
        """Whether the bulk of the weights changes dtype on the way."""
        if self.pretrained is None or self.pretrained.quantization:
            return False
        by_dtype = Counter[str]()
        for weight in self._weights:
            by_dtype[weight.dtype] += weight.nbytes
        return max(by_dtype, key=by_dtype.__getitem__) != self.pretrained.dtype

    @property
    def adopts_pages(self) -> bool:
        """Whether a weight that stays on the host is the mapped file's own pages. On Windows, transformers reads."""
        is_safetensors = all(file.container.loader == "safetensors" for file in self._checkpoint.loaded_files)
        is_mapped = not system.WINDOWS if is_safetensors else not self._checkpoint.no_mmap
        return is_mapped and not self.casts

    @functools.cached_property
    def arrivals(self) -> list[Arrival]:
        """By the model where a worker has seen it; by the file where none has, or where it is quantized."""
        assert self.pretrained
        fit, is_quantized = self._fit, bool(self.pretrained.quantization)
        if fit and fit.sizes and not is_quantized:
            made = self._unsaved.union(fit.missing)
            return [Arrival(name, size, name in fit.fused, name in made) for name, size in fit.sizes.items()]
        found = {}
        for name, tensor in self._weights:
            is_cast = is_floating(tensor.dtype) and not is_quantized
            size = tensor.numel * ITEM_BYTES[self.pretrained.dtype] if is_cast else tensor.nbytes
            found[tensor.identity] = Arrival(name, size)
        return list(found.values())

    def notes(self, device: str) -> list[str]:
        notes = []
        if not self._is_auto:
            notes.append(
                f"from-pretrained builds the real model. To hold the other strategies to the same, {_WITH_AUTO}"
            )
        if device == "cpu" and self.adopts_pages:
            notes.append(
                "from-pretrained leaves the weights mapped to their file, so they count as mapped memory, not as the "
                "host's peak. Save the model to another folder."
            )
        if self._fit and self._fit.fused and device != "cpu":
            notes.append("from_pretrained fuses weights on the GPU as threads deliver them, so its peak varies.")
        return notes
