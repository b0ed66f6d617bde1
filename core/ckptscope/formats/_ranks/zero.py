"""DeepSpeed ZeRO, stages 1 to 3, as the state dict that its zero_to_fp32.py would give."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

from ckptscope.base.errors import damaged
from ckptscope.base.text import listed
from ckptscope.formats._probe import Probe
from ckptscope.formats._ranks import zero_names
from ckptscope.formats._ranks.joining import Run, Shape, from_one_rank, from_runs, lost
from ckptscope.formats._ranks.rank_set import RankSet, table, unmergeable
from ckptscope.formats._ranks.zero_ranks import GROUP_PARTS, OPTIMIZER, PARAMETER_PARTS, ZeroRanks
from ckptscope.formats._ranks.zero_vectors import Group, SplitGroups, SplitParameters, share, shares
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.format import Format
from ckptscope.model.records import Ordered, metadata_of
from ckptscope.model.tensors import Tensor

FORMAT = Format("deepspeed-zero", is_folder=True, is_flat=True, has_ranks=True)
# The keys of a model file that the merged weights stand for.
_MERGED = ("module", "buffer_names", "param_shapes", "shared_params", "frozen_param_shapes", "frozen_param_fragments")
_TRAINING = "the state of the training run, which is not merged"
_MOMENTS = "the optimizer's state, which is not merged"


def _shapes(value: object) -> Group:
    found = {}
    for name, shape in table(value).items():
        if not isinstance(name, str) or not isinstance(shape, (tuple, list)):
            raise damaged("a parameter has no name or no shape")
        found[name] = Tensor("uint8", shape).shape
    return found


class _Merge:
    def __init__(self, files: RankSet, names: zero_names.ZeroNames) -> None:
        self._files, self._names = files, names
        self._ranks = ZeroRanks(files, names)
        self._model = self._ranks.model
        self._first_rank = next(iter(self._ranks.models))
        self._module = table(self._model["module"])

    def _layout(self, groups: list[Group], vectors: dict[int, list[Tensor]]) -> SplitGroups | SplitParameters:
        if self._names.has_model_parts:
            return SplitParameters(groups, self._ranks.count, vectors)
        gaps = next(iter(self._ranks.optimizers.values()), {}).get("param_alignment_paddings")
        return SplitGroups(groups, gaps if isinstance(gaps, list) else None, self._ranks.count, vectors)

    def _trained(self) -> dict[object, object]:
        stated, files = self._model.get("param_shapes"), self._files
        if stated is None and not self._names.optimizers and not self._names.has_model_parts:
            return {}  # Without ZeRO, the model file has everything.
        if not isinstance(stated, list):
            why = "its model file does not list the parameters' shapes, as releases before 0.6 did not"
            raise unmergeable(files.probe, "a DeepSpeed checkpoint", why, "Run the zero_to_fp32.py beside it")
        self._ranks.report_absent()
        groups, vectors = list(map(_shapes, stated)), self._ranks.vectors()
        layout = self._layout(groups, vectors)
        misfits = [rank for rank, held in vectors.items() if not layout.fits(rank, held)]
        if misfits and len(misfits) == len(vectors):
            why = "the ranks' weights do not add up to the model's shapes, as after an offload to NVMe or a mixed copy"
            raise unmergeable(files.probe, "a DeepSpeed checkpoint", why, "Copy it again, or save whole weights")
        for rank in misfits:
            files.report_stranger(self._names.optimizers[rank], rank, "its weights do not fit the model's shapes")
            del vectors[rank]
        dtype = next((held[0].dtype for held in vectors.values() if held), "float32")
        if any(vector.dtype != dtype for held in vectors.values() for vector in held):
            why = "its ranks or groups keep their weights in different dtypes"
            raise unmergeable(files.probe, "a DeepSpeed checkpoint", why, "Run the zero_to_fp32.py beside it")
        merged: dict[object, object] = {}
        for name, shape in (pair for group in groups for pair in group.items()):
            files.probe.job.check()
            merged[name] = from_runs(dtype, shape, layout.runs(name, vectors))
        return merged

    def _fragment(self, rank: int, name: str) -> Tensor | None:
        fragment = table(self._ranks.models.get(rank, {}).get("frozen_param_fragments")).get(name)
        return fragment if isinstance(fragment, Tensor) else None

    def _fragment_runs(self, name: str, elements: int) -> Iterator[Run]:
        for rank, length in shares(elements, self._ranks.count):
            fragment = self._fragment(rank, name)
            fits = fragment is not None and fragment.numel == share(elements, self._ranks.count)
            yield Run(rank, fragment if fits else None, 0, length)

    def _frozen(self, name: str, shape: Shape) -> Tensor:
        first = self._fragment(self._first_rank, name)
        if first is None:
            return lost("float32", shape)
        if self._names.has_model_parts:
            return from_runs(first.dtype, shape, self._fragment_runs(name, math.prod(shape)))
        return from_one_rank(self._first_rank, first) if first.shape == shape else lost(first.dtype, shape)

    def _buffers(self) -> dict[object, object]:
        names = self._model.get("buffer_names")
        found: dict[object, object] = {}
        for name in names if isinstance(names, list) else ():
            if isinstance(saved := self._module.get(name), Tensor):
                # Training at half precision narrowed the buffers too, and DeepSpeed's script widens them again.
                dtype = "float32" if saved.dtype in ("float16", "bfloat16") else saved.dtype
                buffer = found[name] = from_one_rank(self._first_rank, saved, dtype)
                buffer.is_buffer = True
        return found

    def _add_the_rest_of_the_module(self, merged: dict[object, object]) -> None:
        """Stage 1 has its frozen weights nowhere else, and early releases list no shared parameters."""
        unsaved = []
        saved_tensors = {name: value for name, value in self._module.items() if isinstance(value, Tensor)}
        known: dict[Hashable, object] = {t.identity: merged[n] for n, t in saved_tensors.items() if n in merged}
        # Stage 3 leaves an empty tensor for each parameter. Its first releases left one of a single element.
        stand_ins = {t.shape for n, t in saved_tensors.items() if getattr(merged.get(n), "numel", 0) > 1}
        placeholders = {(0,)} | (stand_ins & {(1,)})
        for name, value in self._module.items():
            if name in merged:
                continue
            if not isinstance(value, Tensor):
                merged[name] = value
            elif self._names.has_model_parts and value.shape in placeholders:
                unsaved.append(str(name))
            else:
                merged[name] = known.setdefault(value.identity, from_one_rank(self._first_rank, value))
        if unsaved:
            message = f"No rank saved the values of {listed(unsaved)}, so the merged model lacks them."
            self._files.report("unsaved-parameter", message, self._names.models[self._first_rank], "warning")
        self._files.leave_out("a parameter whose values no rank saved, since the optimizer did not have it", unsaved)

    def state_dict(self) -> Ordered:
        frozen = {name: self._frozen(name, s) for name, s in _shapes(self._model.get("frozen_param_shapes")).items()}
        merged = self._buffers() | frozen | self._trained()
        for alias, stored in table(self._model.get("shared_params")).items():
            if stored in merged:
                merged.setdefault(alias, merged[stored])
        self._add_the_rest_of_the_module(merged)
        state = Ordered({name: merged[name] for name in self._module if name in merged} | merged)
        if versions := metadata_of(self._module):
            state.state = {"_metadata": versions}
        return state

    def name_the_rest(self) -> None:
        """Every rank has the same things, so the first stands for all."""
        files = self._files
        if rank := next(iter(self._ranks.optimizers.items()), None):
            weights = tuple(f"{OPTIMIZER}.{key}." for key in (GROUP_PARTS, PARAMETER_PARTS))
            tensors = files.checkpoint.members[self._names.optimizers[rank[0]]].tensors
            moments = [name for name, _ in tensors if not name.startswith(weights)]
            files.leave_out(_MOMENTS, [*moments, OPTIMIZER], of_optimizer=True)
        others = [str(key) for key, value in self._model.items() if key not in _MERGED and value is not None]
        files.leave_out(_TRAINING, others)


def read(probe: Probe, names: list[str]) -> Checkpoint | None:
    if not (found := zero_names.find(probe, names)):
        return None
    with RankSet(probe, FORMAT) as files:
        merge = _Merge(files, found)
        state = merge.state_dict()
        merge.name_the_rest()
        return files.finish(state, found.all)
