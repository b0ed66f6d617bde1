"""Meta's `consolidated.NN.pth`: one state dict for each tensor-parallel rank. Only a tensor's name tells its axis."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Hashable

from ckptscope.base import limits
from ckptscope.base.errors import Unreadable, over_limit
from ckptscope.base.parsing import json_object
from ckptscope.base.text import listed, shorten
from ckptscope.formats._probe import Probe
from ckptscope.formats._ranks.joining import Part, are_equal, count_in, from_one_rank, from_parts, is_plain
from ckptscope.formats._ranks.rank_set import RankSet, odd_ones, table, unmergeable
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.format import Format
from ckptscope.model.layouts import whole_box
from ckptscope.model.records import Ordered
from ckptscope.model.tensors import Tensor
from ckptscope.storage import sources

FORMAT = Format("consolidated", is_folder=True, is_flat=True, has_ranks=True)
_FILE = re.compile(r"consolidated\.(\d{2,5})\.pth")
_PARAMS = "params.json"
_ROWS = re.compile(
    r"(^output|attention\.w[qkv]|feed_forward\.(shared_expert\.)?w[13])\.(weight|bias)$|\.w_(in_shared|swiglu)_FD\.weight$"
)
_COLUMNS = re.compile(
    r"(attention\.wo|feed_forward\.(shared_expert\.)?w2|\.w_out_shared_DF)\.weight$"
    r"|\.fc2_weight$|\.moe_w_(in|swiglu)_eD_F$"
)
_TWO_HALVES = re.compile(r"feed_forward\.w13\.(weight|bias)$|\.fc1_(weight|bias)$")
_FUSED_ATTENTION = re.compile(r"(.*attention\.)wqkv\.(weight|bias)$")
_KEYS_AND_VALUES = re.compile(r"attention\.w[kv]\.")
_REPEATED = re.compile(r"norm[._](weight|bias)$|rope\.freqs$|\.(wo|w2)\.bias$")


class _Merge:
    def __init__(self, files: RankSet, paths: dict[int, str], params: dict[str, object]) -> None:
        self._files, self._paths, self._params = files, paths, params
        members = {rank: member for rank, path in paths.items() if (member := files.open(path, rank))}
        if not members:
            raise Unreadable(files.checkpoint.problems[0].message, "missing-shard")
        self._states = {rank: table(member.root) for rank, member in members.items()}
        _, odd = odd_ones({rank: _outline(state) for rank, state in self._states.items()})
        for rank in odd:
            files.report_stranger(paths[rank], rank, "its tensors have other names, shapes or dtypes")
            del self._states[rank]
        self._first_rank, self._first = next(iter(self._states.items()))
        norm = self._first.get("norm.weight")
        self._width = norm.numel if isinstance(norm, Tensor) else count_in(params.get("dim"))
        self._count = self._count_ranks()
        self._differing: dict[int, list[str]] = {}

    def _refusal(self, why: str) -> Unreadable:
        step = "Load it with the code that saved it"
        return unmergeable(self._files.probe, "a set of Meta's consolidated files", why, step)

    def _head_width(self) -> int | None:
        heads = count_in(self._params.get("n_heads"))
        return count_in(self._params.get("head_dim")) or (self._width // heads if self._width and heads else None)

    def _count_ranks(self) -> int:
        """No file records it, and the last may be missing, but the attention heads must add up to the model's."""
        present = max(self._paths) + 1
        output = self._first.get("layers.0.attention.wo.weight")
        heads, head_width = count_in(self._params.get("n_heads")), self._head_width()
        whole = heads * head_width if heads and head_width else self._width
        if not whole or not isinstance(output, Tensor) or not output.numel or not output.shape:
            return present
        count, rest = divmod(whole, output.shape[-1])
        if present == 1 and count < 2:
            return 1
        if rest or count < present:
            raise self._refusal(f"the attention heads of its {present} files do not add up to the model's")
        if count > limits.RANKS:
            raise over_limit(f"it has more than {limits.RANKS:,} ranks")
        return count

    def _held(self, name: str) -> dict[int, Tensor]:
        return {rank: tensor for rank, state in self._states.items() if isinstance(tensor := state[name], Tensor)}

    def _copies_of_a_head(self, name: str, rows: int) -> int:
        """With more ranks than key-value heads, neighbouring ranks have the same head."""
        heads, held = count_in(self._params.get("n_kv_heads")), self._held(name)
        if not self._params and 0 in held and 1 in held and are_equal(held[0], held[1]):
            raise self._refusal(f"ranks repeat {shorten(name)}, and there is no {_PARAMS} to say how")
        if not heads or heads >= self._count or rows != self._head_width():
            return 1
        if self._count % heads:
            raise self._refusal(f"its {self._count} ranks cannot share {heads} key-value heads evenly")
        return self._count // heads

    def _joined(self, name: str, axis: int, sections: list[tuple[int, int]]) -> Tensor:
        """Each section is a length along `axis` in every rank's tensor, and how many ranks repeat it."""
        held, parts, source, target = self._held(name), [], 0, 0
        first = held[self._first_rank]
        if sum(length for length, _ in sections) != first.shape[axis] or any(length < 0 for length, _ in sections):
            raise self._refusal(f"{shorten(name)} is not made of the parts that its name suggests")
        for length, copies in sections:
            box = list(whole_box(first.shape))
            box[axis] = range(source, source + length)
            views: dict[int, tuple[int, Tensor]] = {}
            for rank, tensor in held.items():
                _, view = views.setdefault(rank // copies, (rank, own := tensor.sliced(box)))
                if view is not own and are_equal(view, own) is False:
                    raise self._refusal(f"ranks that should share a head of {shorten(name)} have different values")
            for number, (rank, view) in views.items():
                offsets = [0] * len(first.shape)
                offsets[axis] = target + number * length
                parts.append(Part(rank, view, tuple(offsets)))
            source, target = source + length, target + length * self._count // copies
        shape = list(first.shape)
        shape[axis] = target
        return from_parts(first.dtype, shape, parts)

    def _embedding_axis(self, tensor: Tensor) -> int:
        """Llama 2 splits the width, and Llama 3 the vocabulary."""
        if tensor.shape[-1] == self._width:
            return 0
        if tensor.shape[-1] * self._count == self._width:
            return -1
        raise self._refusal("the width of its embedding does not tell how that is split")

    def _repeated(self, name: str, first: Tensor) -> Tensor:
        verdicts = {rank: are_equal(first, each) for rank, each in self._held(name).items() if each is not first}
        if not _REPEATED.search(name) and not all(verdicts.values()):
            raise self._refusal(f"{shorten(name)} may differ between ranks, and its name does not tell how it is split")
        for rank in (rank for rank, is_equal in verdicts.items() if is_equal is False):
            self._differing.setdefault(rank, []).append(name)
        return from_one_rank(self._first_rank, first)

    def _tensor(self, name: str, first: Tensor) -> Tensor:
        if self._count == 1:
            return from_one_rank(self._first_rank, first)
        if not is_plain(first) or not first.shape:
            return self._repeated(name, first)
        rows = first.shape[0]
        if name == "tok_embeddings.weight":
            axis = self._embedding_axis(first)
            return self._joined(name, axis, [(first.shape[axis], 1)])
        if _ROWS.search(name):
            copies = self._copies_of_a_head(name, rows) if _KEYS_AND_VALUES.search(name) else 1
            return self._joined(name, 0, [(rows, copies)])
        if _COLUMNS.search(name):
            return self._joined(name, -1, [(first.shape[-1], 1)])
        if _TWO_HALVES.search(name):
            return self._joined(name, 0, [(rows // 2, 1)] * 2)
        fused = _FUSED_ATTENTION.match(name)
        if fused and isinstance(output := self._first.get(f"{fused[1]}wo.weight"), Tensor):
            keys = (rows - output.shape[-1]) // 2
            return self._joined(name, 0, [(output.shape[-1], 1), *[(keys, self._copies_of_a_head(name, keys))] * 2])
        if name.endswith(".moe_w_out_eF_D"):
            if len(first.shape) == 3:
                return self._joined(name, 1, [(first.shape[1], 1)])
            if (experts := count_in(table(self._params.get("moe_args")).get("num_experts"))) and experts <= rows:
                return self._joined(name, 0, [(rows // experts, 1)] * experts)
        return self._repeated(name, first)

    def state_dict(self) -> Ordered:
        files, merged = self._files, Ordered()
        is_nested = any(isinstance(value, dict) for value in self._first.values())
        if not self._first or (is_nested and self._count > 1):
            raise self._refusal("its files are not flat state dicts")
        absent = (rank for rank in range(self._count) if rank not in self._paths)
        files.report_absent({rank: f"consolidated.{rank:02d}.pth" for rank in absent})
        tied: dict[Hashable, Tensor] = {}
        for name, value in self._first.items():
            files.probe.job.check()
            if isinstance(value, Tensor):
                whole = self._tensor(str(name), value)
                value = tied.setdefault((value.identity, whole.shape), whole)
            merged[name] = value
        for rank, names in self._differing.items():
            message = (
                f"Rank {rank} ({self._paths[rank]}) differs from rank {self._first_rank} in {listed(names)}, which "
                f"all ranks should share, so the two may be from different saves. Rank {self._first_rank}'s are used."
            )
            files.report("mismatched-shard", message, self._paths[rank], "warning")
            files.leave_out("one rank's own version of a shared tensor", (f"{self._paths[rank]}: {n}" for n in names))
        return merged


def _outline(state: dict[object, object]) -> Hashable:
    return frozenset((name, (t.dtype, t.shape) if isinstance(t, Tensor) else None) for name, t in state.items())


def _read_params(probe: Probe) -> dict[str, object]:
    """Empty if the file is missing or unreadable."""
    try:
        with contextlib.closing(sources.open_source(sources.join(probe.location, _PARAMS))) as source:
            return json_object(source.peek(0, limits.MIB)) or {}
    except Unreadable:
        return {}


def read(probe: Probe, names: list[str]) -> Checkpoint | None:
    paths = dict(sorted((int(match[1]), match[0]) for match in map(_FILE.fullmatch, names) if match))
    if not paths:
        return None
    with RankSet(probe, FORMAT) as files:
        params = _read_params(probe) if _PARAMS in names else {}
        return files.finish(_Merge(files, paths, params).state_dict(), names)
