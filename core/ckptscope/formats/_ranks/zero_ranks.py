"""Opens DeepSpeed's files, and keeps those that belong to one save."""

from __future__ import annotations

from collections.abc import Hashable

from ckptscope.base import limits
from ckptscope.base.errors import Unreadable, damaged, over_limit
from ckptscope.base.text import counted
from ckptscope.formats._ranks.joining import count_in
from ckptscope.formats._ranks.rank_set import RankSet, odd_ones, table, unmergeable
from ckptscope.formats._ranks.zero_names import EXPERTS, PIPELINE, TENSOR_PARALLEL, ZeroNames, parallel_refusal
from ckptscope.model.tensors import Tensor

State = dict[object, object]
OPTIMIZER = "optimizer_state_dict"
GROUP_PARTS, PARAMETER_PARTS = "single_partition_of_fp32_groups", "fp32_flat_groups"


def _rank_count(state: State) -> int | None:
    counts = state.get("partition_count")
    return count_in(max(counts) if isinstance(counts, list) and counts else counts)


def _optimizer_step(state: State) -> int | None:
    """DeepSpeed saves no step in these files, but Adam and its kin count theirs."""
    inner = table(state.get("base_optimizer_state", state.get(OPTIMIZER)))
    groups = inner.get("param_groups")
    holders = [*table(inner.get("state")).values(), *(groups if isinstance(groups, list) else ())]
    steps = (table(holder).get("step") for holder in holders)
    return count_in(next((step for step in steps if step is not None), state.get("base_optimizer_state_step")))


class ZeroRanks:
    """`models` and `optimizers` have the state of each rank whose file can be used. `model` is the first of them."""

    def __init__(self, files: RankSet, names: ZeroNames) -> None:
        self._files, self._names = files, names
        self.models = self._open(names.models, "module")
        if not self.models:
            raise self._without_a_model_file()
        self.model = next(iter(self.models.values()))
        self._refuse_parallel_models()
        saved = self._open(names.optimizers, OPTIMIZER)
        self.optimizers = {rank: table(state[OPTIMIZER]) for rank, state in saved.items()}
        if any("ds_zero_partition_groups" in state for state in self.optimizers.values()):
            raise parallel_refusal(files.probe, EXPERTS)
        self.count = self._settle_count()
        self._settle_steps()
        self.model = next(iter(self.models.values()))

    def _open(self, paths: dict[int, str], key: str) -> dict[int, State]:
        states = {}
        for rank, path in paths.items():
            if not (member := self._files.open(path, rank)):
                continue
            if key in table(member.root):
                states[rank] = table(member.root)
            else:
                self._files.report_stranger(path, rank, f"it has no {key!r}")
        return states

    def _without_a_model_file(self) -> Unreadable:
        if problems := self._files.checkpoint.problems:
            cause = problems[0].message
        else:
            cause = f"The model file ({self._names.model_file(0)}, or in stage 3 one for each rank) is missing."
        return Unreadable(
            f"{cause} Without it, {self._files.probe.name} has no names or shapes for its weights; copy it again.",
            "missing-shard",
        )

    def _refuse_parallel_models(self) -> None:
        """The names tell of these too, unless the other ranks' files were left behind."""
        model, probe = self.model, self._files.probe
        degrees = table(model.get("checkpoint_parallel_dimensions"))
        if model["module"] is None or degrees.get("pp_degree", 1) != 1:
            raise parallel_refusal(probe, PIPELINE)
        # Ulysses gives its sequence-parallel size as mp_world_size, and has whole weights.
        if degrees.get("tp_degree", model.get("mp_world_size", 1)) != 1:
            raise parallel_refusal(probe, TENSOR_PARALLEL)
        if any(model.get(key) for key in ("num_experts", "ds_autoep_layers", "autoep_layers")):
            raise parallel_refusal(probe, EXPERTS)

    def _drop_odd(
        self, states: dict[int, State], paths: dict[int, str], by_rank: dict[int, int | None], fact: str, hint: Hashable
    ) -> Hashable:
        """Sets aside the ranks whose number differs from the others', and returns the usual number."""
        usual, odd = odd_ones({rank: value for rank, value in by_rank.items() if value is not None}, hint)
        for rank in odd:
            self._files.report_stranger(paths[rank], rank, f"its {fact} is {by_rank[rank]}, and theirs is {usual}")
            del states[rank]
        return usual

    def _settle_count(self) -> int:
        names, stated = self._names, count_in(self.model.get("dp_world_size"))
        counts = {rank: _rank_count(state) for rank, state in self.optimizers.items()}
        usual = self._drop_odd(self.optimizers, names.optimizers, counts, "number of ranks", stated)
        if stated and usual not in (None, stated) and len(names.optimizers) == stated > 1 and names.has_model_parts:
            why = f"it has {stated} ranks, but is split {usual} ways, as by MiCS"
            raise unmergeable(self._files.probe, "a DeepSpeed checkpoint", why, "Save whole weights from the run")
        count = count_in(usual) or stated
        if not count:
            raise damaged("it does not say how many ranks saved it")
        if count > limits.RANKS:
            raise over_limit(f"it has more than {limits.RANKS:,} ranks")
        for states, paths in ((self.optimizers, names.optimizers), (self.models, names.models)):
            for rank in [rank for rank in states if rank >= count and len(states) > 1]:
                self._files.report_stranger(paths[rank], rank, f"they were saved by {counted(count, 'rank')}")
                del states[rank]
        return count

    def _settle_steps(self) -> None:
        taken = {rank: _optimizer_step(state) for rank, state in self.optimizers.items()}
        tried = {rank: count_in(state.get("global_steps")) for rank, state in self.models.items()}
        skipped = count_in(self.model.get("skipped_steps")) or 0
        hint = next(iter(taken.values()), None)
        step = count_in(self._drop_odd(self.models, self._names.models, tried, "step", hint and hint + skipped))
        self._drop_odd(self.optimizers, self._names.optimizers, taken, "step", step and step - skipped)

    def report_absent(self) -> None:
        names, ranks = self._names, range(self.count)
        remark = ""
        if not names.has_model_parts:
            remark = f"{names.model_file(0)} has the weights at training precision; open it, and select `module`."
        absent = {rank: names.optimizer_file(rank) for rank in ranks if rank not in names.optimizers}
        self._files.report_absent(absent, remark=remark)
        if names.has_model_parts:
            self._files.report_absent({rank: names.model_file(rank) for rank in ranks if rank not in names.models})

    def vectors(self) -> dict[int, list[Tensor]]:
        """Each rank's float32 weights. A rank that has none in its file gets an empty list."""
        key = PARAMETER_PARTS if self._names.has_model_parts else GROUP_PARTS
        found = {}
        for rank, state in self.optimizers.items():
            held = state.get(key)
            found[rank] = [each for each in held if isinstance(each, Tensor)] if isinstance(held, list) else []
        return found
