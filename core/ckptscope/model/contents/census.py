"""Says what each tensor of a checkpoint is for, and so which of them make up the model."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from ckptscope.model.contents.entries import entries, is_module
from ckptscope.model.contents.index import Index, NamedTensor, names_of, tensors_of
from ckptscope.model.contents.parameters import Uncountable, count_parameters
from ckptscope.model.contents.roles import is_optimizer, is_rng_state, optimizer_state
from ckptscope.model.contents.weights import OPAQUE_KEY, WRAPPER_PREFIXES, is_model, state_dict
from ckptscope.model.records import Instance, metadata_of
from ckptscope.model.tensors import Tensor

if TYPE_CHECKING:
    from ckptscope.model.quantized.weight import Weight

Purpose = Literal["model", "optimizer", "EMA", "RNG", "other"]

# Not compiled here, since most files need none of them and `info` would wait for that.
_EMA = r"(^|[^A-Za-z])(?i:ema|swa|averaged|shadow)([^a-z]|$)|[a-z](Ema|EMA)([^a-z]|$)"
_OPTIMIZER = r"(?i)(^|[^a-z])(optimi[sz]ers?|optims?|master_(params|weights))([^a-z]|$)"
_COPY = r"(?i)(^|[^a-z])(best|target|teacher|old|prev|previous|backup|init|initial)([^a-z]|$)"
_WORDS_OF_A_PURPOSE = ("optim", "master_", "ema", "swa", "averaged", "shadow")
_USUAL_NAMES = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "params", "weights")
_WEIGHT = re.compile(r"(^|[._/])(weights?|bias|kernel|embeddings?|w|b)(_|\d*$)", re.IGNORECASE)
_NO_WEIGHTS = "nothing in it looks like a model's weights"
_OF_DEEPSPEED = "it is one rank's part of a DeepSpeed checkpoint"


class Network(NamedTuple):
    """A state dict or a pickled module. Its tensors have the names that `load_state_dict` would see."""

    name: str
    value: object
    tensors: list[NamedTensor]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self.tensors)

    @property
    def outline(self) -> frozenset[tuple[str, tuple[int, ...]]]:
        """Equal for two copies of one architecture."""
        return frozenset((_unwrapped(key), tensor.shape) for key, tensor in self.tensors)

    @property
    def looks_like_weights(self) -> bool:
        if is_model(self.value) or metadata_of(self.value) is not None or self.has_usual_name:
            return True
        return any(tensor.is_parameter or _WEIGHT.search(key) for key, tensor in self.tensors)

    @property
    def has_usual_name(self) -> bool:
        return all(part in _USUAL_NAMES for part in self.name.split("."))


def _unwrapped(key: str) -> str:
    while key.startswith(WRAPPER_PREFIXES):
        key = key.partition(".")[2]
    return key


def _held_tensors(container: object) -> list[NamedTensor]:
    """A dictionary's own tensors, and those that a quantized layer keeps in a tuple."""
    found = []
    for key, child in entries(container) or ():
        if not isinstance(key, str):
            continue
        if isinstance(child, Tensor):
            found.append(tuple.__new__(NamedTensor, (key, child)))  # Twice as fast as calling the class.
        elif isinstance(child, tuple) and OPAQUE_KEY.search(key):
            found += [NamedTensor(f"{key}.{at}", item) for at, item in enumerate(child) if isinstance(item, Tensor)]
    return found


def _networks(index: Index) -> Iterator[Network]:
    """Everything that holds named tensors, outside optimizers and the modules that are listed whole."""
    inside: str | None = None
    for name, value in index.named_containers():
        if inside is not None and name.startswith(inside):
            continue
        if is_model(value) or is_optimizer(value):
            inside = f"{name}." if name else ""
        if is_model(value):
            tensors = [NamedTensor(key, tensor) for key, tensor in state_dict(value).items()]
        elif not name and index.is_flat:
            tensors = index.tensors
        else:
            tensors = _held_tensors(value) if isinstance(value, (dict, Instance)) else []
        if tensors:
            yield Network(name, value, tensors)


def _purpose_in_name(name: str) -> Purpose | None:
    if not any(word in name.lower() for word in _WORDS_OF_A_PURPOSE):
        return None
    if re.search(_OPTIMIZER, name):
        return "optimizer"
    return "EMA" if re.search(_EMA, name) else None


def _mirrors(average: list[NamedTensor], model: list[NamedTensor]) -> bool:
    """Whether each tensor of `average`, apart from counters, has the shape of one in `model`."""
    return {tensor.shape for _, tensor in average if tensor.numel > 1} <= {tensor.shape for _, tensor in model}


def _by_purpose(network: Network, settled: set[Tensor]) -> dict[Purpose, list[NamedTensor]]:
    """Splits a network, since a flat file names an average or an optimizer by the start of its keys."""
    tensors = [named for named in network.tensors if named.tensor not in settled] if settled else network.tensors
    if not tensors:
        return {}
    if purpose := _purpose_in_name(network.name):
        return {purpose: tensors}
    starts = {key.partition(".")[0] for key in names_of(tensors)}
    if not any(f"{start}." in WRAPPER_PREFIXES or _purpose_in_name(start) for start in starts):
        return {"model": tensors}
    split: dict[Purpose, list[NamedTensor]] = {}
    purpose_of = functools.cache(_purpose_in_name)
    for named in tensors:
        split.setdefault(purpose_of(_unwrapped(named.name).partition(".")[0]) or "model", []).append(named)
    if "model" in split and "EMA" in split and not _mirrors(split["EMA"], split["model"]):
        # A layer that happens to be called so.
        of_model = {*split["model"], *split.pop("EMA")}
        split["model"] = [named for named in tensors if named in of_model]
    return split


def _choose(candidates: list[Network]) -> list[Network]:
    """The networks that make up the model, such as a generator and a discriminator."""
    if not candidates:
        return []
    likely = [network for network in candidates if network.looks_like_weights]
    if not likely:
        # Whatever its keys, a dictionary of tensors has the form of a state dict.
        if len(candidates) == 1 and isinstance(candidates[0].value, dict):
            likely = [each for each in candidates if not each.name.rpartition(".")[2].isdigit()]
        if not likely:
            raise Uncountable(_NO_WEIGHTS)
    if len(likely) == 1:
        return likely
    largest = max(network.nbytes for network in likely)
    if usual := [network for network in likely if network.has_usual_name and network.nbytes * 20 >= largest]:
        return [max(usual, key=lambda network: network.nbytes)]
    by_outline: dict[object, list[Network]] = {}
    for network in likely:
        by_outline.setdefault(network.outline, []).append(network)
    return [network for alike in by_outline.values() for network in _without_copies(alike)]


def _without_copies(alike: list[Network]) -> list[Network]:
    """Of networks with one architecture, those that are not a copy of another."""
    distinct = {tuple(tensor.identity for _, tensor in network.tensors): network for network in reversed(alike)}
    alike = list(reversed(distinct.values()))
    originals = [network for network in alike if not re.search(_COPY, network.name)] or alike
    are_single_layers = not any("." in key for key, _ in alike[0].tensors)
    if len(originals) > 1 and not are_single_layers:
        raise Uncountable("it holds several networks of one shape, which may be copies")
    return originals


class Census:
    """`model` is the networks that make up the model. `parameters` is None where `why_unknown` gives a reason."""

    def __init__(self, root: object, index: Index, quantized: Sequence[Weight] = ()) -> None:
        self._index, self._quantized = index, quantized
        self._purposes: dict[Tensor, Purpose] = dict.fromkeys(optimizer_state(index), "optimizer")
        for name, tensor in index.tensors if "uint8" in index.dtypes else ():
            if tensor.dtype == "uint8" and is_rng_state(name, tensor):
                self._purposes[tensor] = "RNG"
        self.model: list[Network] = []
        # How many parameters each tensor holds. Buffers and scales are left out.
        self.counts: dict[Tensor, int] = {}
        self.parameters: int | None = None
        self.why_unknown = ""
        try:
            self._find_model()
            self.parameters = self._count(root if isinstance(root, dict) else {})
        except Uncountable as reason:
            self.counts, self.why_unknown = {}, str(reason)

    def _find_model(self) -> None:
        found: dict[Purpose, list[Network]] = {"model": [], "EMA": []}
        settled = set(self._purposes)
        for network in _networks(self._index):
            for purpose, tensors in _by_purpose(network, settled).items():
                if purpose in found:
                    found[purpose].append(network._replace(tensors=tensors))
                if purpose != "model":
                    self._purposes.update((tensor, purpose) for _, tensor in tensors)
        averages = found["EMA"]
        if any(each.looks_like_weights for each in found["model"]) or not averages:
            self.model = _choose(found["model"])
        else:
            # A file that keeps only the average keeps it as its model.
            self.model = _choose(averages)

    def _count(self, root: dict[object, object]) -> int:
        is_deepspeed = "ds_version" in root
        if is_deepspeed and not any(tensor.numel for network in self.model for _, tensor in network.tensors):
            raise Uncountable(_OF_DEEPSPEED)
        if not self.model and any(self.purpose(name, tensor) == "other" for name, tensor in self._index.tensors):
            raise Uncountable(_NO_WEIGHTS)
        listed = root.get("buffer_names") if is_deepspeed else None
        buffers = {name for name in listed if isinstance(name, str)} if isinstance(listed, list) else set()
        for network in self.model:
            tensors = network.tensors
            if is_module(network.value) and all(tensor.kind != "quantized" for _, tensor in tensors):
                codes = {weight.codes for weight in self._quantized}
                tensors = [named for named in tensors if named.tensor.is_parameter or named.tensor in codes]
            elif buffers:
                tensors = [named for named in tensors if named.name not in buffers]
            self.counts |= count_parameters(tensors, self._quantized)
        return _total(self.counts)

    @functools.cached_property
    def _of_model(self) -> set[Tensor]:
        return {tensor for network in self.model for tensor in tensors_of(network.tensors)}

    def purpose(self, name: str, tensor: Tensor) -> Purpose:
        """What the tensor with this dotted name is for."""
        if tensor in self._of_model:
            return "model"
        return self._purposes.get(tensor) or _purpose_in_name(name) or "other"


def _total(counts: dict[Tensor, int]) -> int:
    """Counts tied tensors once, even where one is the other transposed."""
    if len({tensor.storage for tensor in counts}) == len(counts):
        return sum(counts.values())
    distinct = {(t.storage, t.offset, t.numel) if t.storage else t: count for t, count in counts.items()}
    return sum(distinct.values())
