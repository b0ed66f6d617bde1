"""Turns a file and the user's options into the strategies to run, with their code."""

from __future__ import annotations

from ckptscope.base.errors import Cancelled, CkptscopeError, OutOfResource, UsageError
from ckptscope.base.jobs import Job
from ckptscope.base.text import counted
from ckptscope.loading.candidate import Candidate as Candidate
from ckptscope.loading.catalogue import all_strategies, general_strategies, strategy
from ckptscope.loading.device_plan import ModelLayout
from ckptscope.loading.fit import given_sizes
from ckptscope.loading.implied_model import Implied, implied_model
from ckptscope.loading.libraries import choose_library, why_out_of_reach
from ckptscope.loading.model_match import ModelMatch, as_picked
from ckptscope.loading.model_tensors import stand_in_tensors
from ckptscope.loading.picking import pick_lines
from ckptscope.loading.pretrained_load import PretrainedLoad
from ckptscope.loading.results import DevicePlan, LoadOptions, Run, Status
from ckptscope.loading.snippet import write_snippet
from ckptscope.loading.steps import CKPTSCOPE, MAP_STYLES, Effect, Library, NotApplicable, Setting, Step, imports_of
from ckptscope.loading.worker_process import inspect_model
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.index import NamedTensor, dotted
from ckptscope.model.contents.key_edits import renamed
from ckptscope.model.contents.refusals import is_refused
from ckptscope.model.contents.weights import (
    OPAQUE_KEY,
    distinct_bytes,
    loadable,
    select,
    weights_name,
)
from ckptscope.model.devices import gpus_of, is_several, parse_targets
from ckptscope.model.dtypes import is_floating, parse_cast_target
from ckptscope.model.integrity import require_loadable
from ckptscope.model.model_spec import spec_for
from ckptscope.worker.messages import BuiltModel

# Of strategies that come to the same thing, this one's name is the most familiar.
_FAMILIAR = "cpu-then-move"


class LoadPlan:
    """What a comparison or a prediction will run: its `candidates`, and those `skipped`.

    For several devices, a folder's config implies the model. With `implies_model` off, no worker is started for that.
    """

    def __init__(
        self, checkpoint: Checkpoint, options: LoadOptions, job: Job | None = None, *, implies_model: bool = True
    ) -> None:
        map_style = next((style for style in MAP_STYLES if style == options.map_location), None)
        if map_style is None:
            raise UsageError(f"map_location can be given as one of: {', '.join(MAP_STYLES)}.")
        if options.repeat < 1:
            raise UsageError("The number of repeats must be 1 or more.")
        device, gpu_sizes = parse_targets(options.device), given_sizes(options)
        dtype = parse_cast_target(options.dtype) if options.dtype else ""
        self.checkpoint, self.options = checkpoint, options
        self.model = spec_for(options.model, checkpoint, trust=options.trust, dtype=dtype) if options.model else None
        require_loadable(checkpoint)
        loader, no_loader = choose_library(checkpoint, trust=options.trust)
        if loader == "jit" and (dtype or is_several(device)):
            raise UsageError(
                "A TorchScript file loads whole, to one device and as it was saved; give one device, and no dtype."
            )
        self._why_not_built = ""
        self.built = None if loader == "jit" else self._inspect_model(job or Job())
        self._implied = Implied()
        if implies_model and is_several(device) and not self.model:
            self._implied = implied_model(checkpoint, options, dtype, job or Job())
            self.built = self._implied.built
        if self.built and self.built.spec:
            self.model = self.built.spec
        name = self._weights_name(loader)
        selection = select(checkpoint, name, enter_models=False)
        tensors = selection.tensors()
        self.weights: list[NamedTensor] = loadable(tensors)
        self._left_out = len(tensors) - len(self.weights)
        if not self.weights and not (loader == "jit" and checkpoint.tensors):
            raise CkptscopeError(f"There are no weights to load in {name or checkpoint.name}; select another subtree.")
        keys = [key for key, _ in tensors]
        self.match = match = ModelMatch(self.built, keys)
        self.wrapper = wrapper = match.wrapper
        has_opaque = isinstance(selection.value, dict) and any(
            isinstance(k, str) and OPAQUE_KEY.search(k) for k in selection.value
        )
        refused = loader == "torch" and is_refused(checkpoint)
        trusted = options.trust and checkpoint.container.loader != "pickle"
        is_sharded = checkpoint.container.is_sharded
        picking = pick_lines(selection, selection.prefix + wrapper, trusted=trusted)
        is_stand_in_short = not self.model and (self._left_out or has_opaque)
        self.layout = ModelLayout(checkpoint, self.weights, self.built, self._model_name)
        self.device_plan: DevicePlan | None = None
        if is_several(device):
            self.device_plan = self.layout.plan(gpus_of(device), gpu_sizes, dtype=dtype, part=name)
        self.pretrained = PretrainedLoad(checkpoint, options, self.built, self.weights, part=name, dtype=dtype)
        self.setting = Setting(
            path=checkpoint.opened_as,
            shards=tuple(checkpoint.files) if is_sharded else (),
            device=device,
            saved_devices=tuple(sorted({s.device for e in checkpoint.family() for s in e.storages if s.device})),
            loader=loader,
            no_loader=no_loader or why_out_of_reach(checkpoint, selection),
            no_mmap=checkpoint.no_mmap,
            map_style=map_style,
            trusted=trusted and loader != "safetensors",
            stand_ins=refused and not trusted,
            constructor=self.model.call if self.model else "YourModel()",
            pick="\n".join([picking, *match.lines(in_shards=is_sharded)]).strip(),
            select=name,
            prefix=dotted(name, wrapper),
            strict=not (is_sharded or match.lacks_optional_keys or is_stand_in_short),
            leaves_keys_out=bool(match.drops),
            needs_load_state_dict=match.why_no_stream(),
            dtype=dtype,
            device_map=self.device_plan.device_map if self.device_plan else {},
            casts_weights=bool(dtype) and any(is_floating(w.dtype) and w.dtype != dtype for w in self.weights),
            pretrained=self.pretrained.pretrained,
            no_pretrained=self.pretrained.obstacle,
        )
        self.skipped: dict[str, str] = {}
        self.candidates = [self.candidate(chosen) for chosen in options.strategies] or self._distinct()
        if match.misfit and not self.setting.strict:
            # These lines would run to their end, and leave weights as the constructor made them.
            self.candidates = [candidate._replace(obstacle=match.misfit) for candidate in self.candidates]

    def _model_name(self, key: str) -> str:
        return renamed(key.removeprefix(self.wrapper), self.match.renames)

    def _weights_name(self, loader: Library) -> str:
        if loader == "jit":
            return ""
        if self.built:
            return self.built.fit.part
        chosen = self.options.select
        name = weights_name(self.checkpoint) if chosen is None else chosen
        return name.removesuffix(".")

    def _inspect_model(self, job: Job) -> BuiltModel | None:
        """The user's model with the file tried on it, if there is one and it builds. If not, a run will say why."""
        if not self.model:
            return None
        states = as_picked(self.checkpoint, self.options.select)
        try:
            return inspect_model(self.model, states, self.options.python, job)
        except CkptscopeError as error:
            # A config's model has no call until a worker has found its class.
            if isinstance(error, (Cancelled, OutOfResource)) or self.model.pretrained:
                raise
            self._why_not_built = str(error)
        return None

    def candidate(self, name: str) -> Candidate:
        """The strategy called `name`, as it applies to this file."""
        module = strategy(name)
        try:
            found = Candidate(name, module.TITLE, module.steps(self.setting), "")
        except NotApplicable as error:
            # Where only from_pretrained can load the file, a strategy's own cure would lead nowhere.
            is_general = name in general_strategies()
            return Candidate(name, module.TITLE, [], (is_general and self.match.only_from_pretrained) or str(error))
        if self.match.only_from_pretrained and not found.does("pretrained"):
            return Candidate(name, module.TITLE, [], self.match.only_from_pretrained)
        return found

    def _signature(self, steps: list[Step]) -> tuple[Effect, ...]:
        """What the steps come to on this target. Moving to the CPU does nothing, and a drop sets no peak."""
        on_cpu = set(self.setting.saved_devices) <= {"cpu"}
        effects = (e._replace(place="cpu") if e.place == "saved" and on_cpu else e for s in steps for e in s.effects)
        idle = [Effect("move", "cpu")]
        if self.setting.loader == "jit" and Effect("load", self.setting.device) in steps[0].effects:
            idle.append(Effect("move", self.setting.device))
        return tuple(e for e in effects if e.action != "drop" and e not in idle)

    def _distinct(self) -> list[Candidate]:
        """Every strategy that applies and differs from the others. The rest go in `skipped`."""
        names = all_strategies() if self.pretrained.has_config else general_strategies()
        every = [self.candidate(name) for name in names if name not in self.options.without]
        if not every:
            raise UsageError("No strategy is chosen; tick at least one.")
        first: dict[tuple[Effect, ...], str] = {}
        for candidate in sorted(every, key=lambda candidate: candidate.name != _FAMILIAR):
            if candidate.obstacle:
                self.skipped[candidate.name] = candidate.obstacle
            elif candidate.does("pretrained") and self.pretrained.why_not_by_default:
                self.skipped[candidate.name] = self.pretrained.why_not_by_default
            elif (twin := first.setdefault(self._signature(candidate.steps), candidate.name)) != candidate.name:
                self.skipped[candidate.name] = f"The same as {twin} for this file and target."
        if len(self.skipped) == len(every):
            raise CkptscopeError(every[0].obstacle)
        return [candidate for candidate in every if candidate.name not in self.skipped]

    def snippet(self, candidate: Candidate) -> str:
        """The candidate as a script to copy."""
        path = self.setting.path if self.checkpoint.files else self.checkpoint.location
        model = None if self.setting.loader == "jit" else self.model
        return write_snippet(candidate, self.setting, path=path, model=model)

    def new_run(self, candidate: Candidate, status: Status) -> Run:
        """A run with no figures yet. One that cannot apply has failed already."""
        if candidate.obstacle:
            return Run(
                candidate.name, candidate.title, "failed", message=candidate.obstacle, not_in_file=self.match.missing
            )
        by_transformers = candidate.does("pretrained")
        stays_mapped = by_transformers and self.setting.device == "cpu" and self.pretrained.adopts_pages
        return Run(
            strategy=candidate.name,
            title=candidate.title,
            status=status,
            code=self.snippet(candidate),
            assigns=candidate.assigns,
            file_backed=candidate.file_backed or stays_mapped,
            needs_transformers=by_transformers,
            needs_ckptscope=CKPTSCOPE in imports_of(candidate.steps),
            device_map=self.setting.device_map or {"": self.setting.device},
        )

    @property
    def weights_bytes(self) -> int:
        """The size of the file's weights, once they are cast."""
        if dtype := self.setting.dtype:
            return sum(tensor.bytes_as(dtype) for tensor in stand_in_tensors(self.weights))
        return distinct_bytes(self.weights)

    def notes(self) -> tuple[str, ...]:
        """What a reader should know about how these runs were set up."""
        notes = []
        if self.setting.stand_ins:
            notes.append("weights_only refuses this file, so its classes were replaced by inert stand-ins.")
        if self.setting.loader == "jit":
            if self.model or self.options.select:
                notes.append("A TorchScript file is its own model, so the chosen model and weights were not used.")
        elif not self.model:
            notes.append("The model is built from the file's own names and shapes.")
        elif self._why_not_built:
            notes.append(f"The model could not be examined, so the file's own sizes stand in. {self._why_not_built}")
        if self._implied.note:
            notes.append(self._implied.note)
        notes += self.match.notes()
        if any(candidate.does("pretrained") for candidate in self.candidates):
            notes += self.pretrained.notes(self.setting.device)
        if self._left_out:
            notes.append(
                f"The size of the weights leaves out {counted(self._left_out, 'quantized or special tensor')}."
            )
        return tuple(notes)
