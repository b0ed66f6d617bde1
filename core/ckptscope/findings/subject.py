"""What a rule is given to look at. Each part is worked out when a rule first asks for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from ckptscope.base.jobs import Job
from ckptscope.findings.expected import of_checkpoint, of_file
from ckptscope.findings.model import CheckOptions
from ckptscope.loading.results import Machine
from ckptscope.loading.worker_process import inspect_model
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.contents.key_fit import Fit, Wanted, by_names, fit_keys
from ckptscope.model.contents.places import Place, other_places
from ckptscope.model.contents.saved_state import SavedState, Shapes, best_fitting, candidates
from ckptscope.model.contents.weights import Part, Selection, find_parts, select, weights_name
from ckptscope.model.crcs import failed_crcs
from ckptscope.model.devices import is_accelerator
from ckptscope.model.model_spec import spec_for
from ckptscope.model.pretrained import PretrainedFit
from ckptscope.model.tensors import Piece
from ckptscope.worker.messages import BuiltModel


class Subject:
    def __init__(
        self,
        checkpoint: Checkpoint,
        options: CheckOptions,
        machine: Callable[[], Machine],
        job: Job,
        against: Checkpoint | None = None,
    ) -> None:
        self.checkpoint, self.options, self.job = checkpoint, options, job
        self._find_machine, self._against = machine, against

    def about(self, other: Checkpoint) -> Subject:
        """The same question about another file, but for the model, which is not that file's."""
        options = replace(self.options, model=None, against=None, select=None)
        return Subject(other, options, lambda: self.machine, self.job)

    @functools.cached_property
    def machine(self) -> Machine:
        return self._find_machine()

    @functools.cached_property
    def parts(self) -> list[Part]:
        return find_parts(self.checkpoint)

    @functools.cached_property
    def weights_name(self) -> str:
        if self.fit:
            return self.fit.part
        return weights_name(self.checkpoint) if self.options.select is None else self.options.select

    @functools.cached_property
    def _candidates(self) -> list[SavedState]:
        """Another file says nothing of what a load would make of containers and settings, so only tensors count."""
        return candidates(self.checkpoint, self.options.select, as_tensors=not self.options.model)

    @functools.cached_property
    def wanted(self) -> Wanted | None:
        """The keys of the model or the other file, if one was given."""
        if self.built_model:
            return self.built_model.wanted
        if self._against:
            return of_checkpoint(self._against)
        return of_file(self.options.against, self.job) if self.options.against else None

    @property
    def expected(self) -> Shapes | None:
        return self.wanted.shapes if self.wanted else None

    @functools.cached_property
    def saved_state(self) -> SavedState:
        """What was held against the model or the other file."""
        if self.built_model:
            fit = self.built_model.fit
            return next(s for s in self._candidates if (s.name, s.is_flattened) == (fit.part, fit.is_flattened))
        return best_fitting(self._candidates, self.expected or {})

    @functools.cached_property
    def fit(self) -> Fit | None:
        if self.built_model:
            return self.built_model.fit
        if self.wanted is None:
            return None
        return fit_keys(
            self.saved_state, self.wanted, functools.partial(by_names, self.saved_state, self.wanted.shapes)
        )

    @functools.cached_property
    def selection(self) -> Selection:
        return self.select(self.weights_name)

    def select(self, name: str) -> Selection:
        return select(self.checkpoint, name, enter_models=False)

    @functools.cached_property
    def other_places(self) -> list[Place]:
        """Wherever the file names a device, apart from its tensors."""
        return list(other_places(self.checkpoint))

    @functools.cached_property
    def accelerators(self) -> set[str]:
        """Those that the file names anywhere."""
        named = {tensor.device or "cpu" for _, tensor in self.checkpoint.tensors}
        return set(filter(is_accelerator, named.union(place.device for place in self.other_places)))

    @functools.cached_property
    def failed_crcs(self) -> tuple[set[Piece], list[str]]:
        """The damaged storages and other records. None is known unless every byte is to be read."""
        return failed_crcs(self.checkpoint, self.job) if self.options.verify else (set(), [])

    @property
    def fails_a_crc(self) -> bool:
        return any(self.failed_crcs)

    @functools.cached_property
    def weights(self) -> list[NamedTensor]:
        return self.selection.tensors()

    @functools.cached_property
    def built_model(self) -> BuiltModel | None:
        """What a worker saw when it built the user's model."""
        if not self.options.model:
            return None
        spec = spec_for(self.options.model, self.checkpoint, trust=self.options.trust)
        return inspect_model(spec, self._candidates, self.options.python, self.job)

    @property
    def pretrained_fit(self) -> PretrainedFit | None:
        """Set where from_pretrained, and not load_state_dict, is what will read the file."""
        return self.built_model.pretrained_fit if self.built_model else None
