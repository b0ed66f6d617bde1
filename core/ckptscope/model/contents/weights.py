"""Finds the model's weights inside a checkpoint, and tells its other parts from them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeGuard

from ckptscope.base import limits
from ckptscope.base.errors import CkptscopeError, over_limit
from ckptscope.base.text import listed
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.entries import REGISTRIES, describe, entries, is_module, is_script_module, label
from ckptscope.model.contents.index import LONE_TENSOR, Index, NamedTensor, dotted
from ckptscope.model.contents.roles import is_optimizer, is_rng_state
from ckptscope.model.records import Instance, Ordered, metadata_of
from ckptscope.model.tensors import Tensor
from ckptscope.model.view import AmbiguousName

WRAPPER_PREFIXES = ("module.", "_orig_mod.", "_fsdp_wrapped_module.", "_forward_module.")
# What a module keeps in a form of its own, which only that module can take.
OPAQUE_KEY = re.compile(r"(^|\.)(_extra_state|_packed_params)(\.|$)")
_EMA = r"(?i)(^|[^a-z])(ema|swa|averaged)([^a-z]|$)"
_USUAL_NAMES = ("state_dict", "model", "model_state_dict", "module", "net")
_SEARCH_DEPTH, _SEARCH_WIDTH = 5, 256


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


def is_model(value: object) -> TypeGuard[Instance]:
    return is_module(value) or is_script_module(value)


def model_of_saved_method(value: object) -> Instance | None:
    """The model, where `value` is its `state_dict` method, saved without being called."""
    if not isinstance(value, Instance) or value.path != "builtins.getattr" or len(value.args) != 2:
        return None
    owner, method = value.args
    return owner if method == "state_dict" and is_model(owner) else None


def state_dict(model: Instance, *, loose: bool = False) -> Ordered:
    """What `state_dict()` would return. `loose` adds the tensors that it leaves out."""
    found, visits = Ordered(), itertools.count()

    def visit(prefix: str, value: object, above: tuple[int, ...]) -> None:
        if next(visits) > limits.RECORDS or len(above) > limits.NESTING:
            raise over_limit("its modules refer to each other too often")
        if isinstance(value, Tensor):
            found.setdefault(prefix, value)
        elif id(value) not in above:
            for position, (key, child) in enumerate(members(value)):
                if isinstance(child, (Tensor, Instance, dict, list, tuple)):
                    visit(dotted(prefix, label(key, position)), child, (*above, id(value)))

    def members(value: object) -> list[tuple[object, object]]:
        if not is_module(value):
            return list(entries(value) or ())
        attributes = value.attributes
        unsaved = [name for _, name in entries(attributes.get("_non_persistent_buffers_set")) or ()]
        saved = [
            pair for r in REGISTRIES for pair in attributes[r].items() if r != "_buffers" or pair[0] not in unsaved
        ]
        # A quantized layer keeps its weights in an object of its own.
        return saved + [(name, held) for name, held in attributes.items() if name == "_packed_params"]

    visit("", model, ())
    if loose:
        known = {tensor.identity for tensor in found.values()}
        for name, tensor in tensors_in(model):
            if tensor.identity not in known:
                found.setdefault(name, tensor)
    return found


def tensors_in(value: object) -> list[NamedTensor]:
    return Index(value, {}, {}).tensors


def distinct_bytes(tensors: list[NamedTensor]) -> int:
    return sum({tensor.identity: tensor.nbytes for _, tensor in tensors if tensor.kind != "wrapper"}.values())


Role = Literal["model", "EMA", "optimizer", "RNG"]


class Part(NamedTuple):
    """A subtree of a checkpoint that has one purpose."""

    name: str
    role: Role
    nbytes: int


def _parts(checkpoint: Checkpoint, name: str, value: object, depth: int, seen: set[object]) -> Iterator[Part]:
    value = checkpoint.index.look_inside(value)
    if isinstance(value, Tensor):
        if is_rng_state(name, value):
            yield Part(name, "RNG", value.nbytes)
        return
    role: Role = "EMA" if re.search(_EMA, name) else "model"
    # One dictionary under two names counts again if the second says more of what it is.
    meeting = id(value), role, name in _USUAL_NAMES
    if meeting in seen or (children := entries(value)) is None:
        return
    seen.add(meeting)
    if is_optimizer(value) or is_model(value):
        yield Part(name, role if is_model(value) else "optimizer", distinct_bytes(tensors_in(value)))
        return
    direct, others = list[NamedTensor](), list[tuple[str, object]]()
    for position, (key, child) in enumerate(children):
        if isinstance(child, Tensor) and not (child.dtype == "uint8" and is_rng_state(dotted(name, str(key)), child)):
            if isinstance(key, str):
                direct.append(NamedTensor(key, child))
        elif len(others) < _SEARCH_WIDTH and not isinstance(child, (str, int, float)):
            others.append((dotted(name, label(key, position)), child))
    if direct:
        yield Part(name, role, distinct_bytes(direct))
    for child_name, child in others if depth < _SEARCH_DEPTH else ():
        yield from _parts(checkpoint, child_name, child, depth + 1, seen)


def find_parts(checkpoint: Checkpoint) -> list[Part]:
    return list(_parts(checkpoint, "", checkpoint.root, 0, set()))


def weights_name(checkpoint: Checkpoint) -> str:
    """The subtree that most likely holds the model; empty for the whole file."""
    models = [part for part in find_parts(checkpoint) if part.role in ("model", "EMA")]
    if not models:
        return ""
    largest = max(part.nbytes for part in models)

    def likelihood(part: Part) -> tuple[bool, bool, int]:
        is_usual = part.name in _USUAL_NAMES and part.nbytes * 20 >= largest
        return is_usual, part.role == "model" and part.nbytes * 4 >= largest, part.nbytes

    return max(models, key=likelihood).name


class Selection(NamedTuple):
    """A container, the (parent, key) pairs that lead to it, and a prefix of the names in it."""

    value: object
    trail: tuple[tuple[object, object], ...]
    prefix: str

    def contents(self) -> object:
        """The subtree itself; or for a prefix, a state dict of the keys that have it, without it."""
        if not self.prefix:
            return self.value
        labelled = ((label(key, at), child) for at, (key, child) in enumerate(entries(self.value) or ()))
        part = Ordered((key.removeprefix(self.prefix), child) for key, child in labelled if key.startswith(self.prefix))
        if (metadata := metadata_of(self.value)) is not None:
            modules = ((f"{path}.", versions) for path, versions in metadata.items())
            start = len(self.prefix)
            inside = Ordered((path[start:-1], versions) for path, versions in modules if path.startswith(self.prefix))
            part.state = {"_metadata": inside}
        return part

    def tensors(self) -> list[NamedTensor]:
        """Named as `load_state_dict` would see them."""
        if is_model(self.value):
            every = list(itertools.starmap(NamedTensor, state_dict(self.value).items()))
        else:
            every = tensors_in(self.value)
        if not self.prefix:
            return every
        return [NamedTensor(n.removeprefix(self.prefix), t) for n, t in every if n.startswith(self.prefix)]


def _readings(
    checkpoint: Checkpoint, name: str, *, enter_models: bool = True, in_extras: bool = False
) -> Iterator[Selection]:
    """Each thing that a dotted name can mean, that with the longest keys first. Raises if it means nothing."""
    start = checkpoint.index.look_inside(checkpoint.extras if in_extras else checkpoint.root)
    whole = "" if isinstance(start, Tensor) and name.removesuffix(".") == LONE_TENSOR else name.removesuffix(".")
    pending: list[tuple[object, tuple[tuple[object, object], ...], str]] = [(start, (), whole)]
    # It holds each value, so that no other can take its id.
    visited: dict[tuple[int, str], object] = {}
    is_found, first_dead_end = False, None
    while pending:
        value, trail, rest = pending.pop()
        if (id(value), rest) in visited:
            continue
        visited[id(value), rest] = value
        prefix = f"{rest}." if rest else ""
        if not rest or (is_model(value) and not enter_models and any(k.startswith(prefix) for k in state_dict(value))):
            is_found = True
            yield Selection(value, trail, prefix)
            continue
        labelled = [(label(key, at), key, child) for at, (key, child) in enumerate(entries(value) or ())]
        leading = [row for row in labelled if prefix.startswith(f"{row[0]}.")]
        if not any(row[0] == rest for row in leading) and any(row[0].startswith(prefix) for row in labelled):
            is_found = True
            yield Selection(value, trail, prefix)
        elif not leading and first_dead_end is None:
            first_dead_end = [row[0].partition(".")[0] for row in labelled]
        leading.sort(key=lambda row: len(row[0]), reverse=True)
        for text, key, child in reversed(leading):
            pending.append((checkpoint.index.look_inside(child), (*trail, (value, key)), rest[len(text) + 1 :]))
    if not is_found:
        choices = listed(list(dict.fromkeys(first_dead_end or ())), 8)
        raise CkptscopeError(f"The checkpoint has no {name!r}; at that level it has: {choices or 'nothing'}.")


def select(checkpoint: Checkpoint, name: str, *, enter_models: bool = True, in_extras: bool = False) -> Selection:
    """Follows a dotted name, whose last parts may be a prefix of keys rather than a container.

    Of several meanings it takes the first, so a name that a user gave goes through `select_only`.
    """
    return next(_readings(checkpoint, name, enter_models=enter_models, in_extras=in_extras))


def _spelled(selection: Selection) -> str:
    keys = "".join(f"[{describe(key)}]" for _, key in selection.trail)
    if not selection.prefix:
        return keys
    return f"the keys of {keys or 'the file'} that start with {selection.prefix!r}"


def select_only(checkpoint: Checkpoint, name: str, *, enter_models: bool = True, in_extras: bool = False) -> Selection:
    """As `select`, but raises `AmbiguousName` if the name could mean something else too."""
    first, *others = itertools.islice(_readings(checkpoint, name, enter_models=enter_models, in_extras=in_extras), 2)
    if others:
        raise AmbiguousName(
            f"{name!r} is ambiguous in this checkpoint: it names both {_spelled(first)} and {_spelled(others[0])}. "
            "Select a part that holds both, or load the whole file and index it key by key."
        )
    return first


def wrapper_prefix(names: list[str]) -> str:
    """The run of DataParallel and `torch.compile` prefixes that every name starts with."""
    prefix = ""
    while names and (more := next((p for p in WRAPPER_PREFIXES if all(n.startswith(prefix + p) for n in names)), None)):
        prefix += more
    return prefix


def ties(tensors: list[NamedTensor]) -> list[list[str]]:
    """The groups of names that are one tensor."""
    groups: dict[object, list[str]] = {}
    for name, tensor in tensors:
        if tensor.numel:
            groups.setdefault(tensor.identity, []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def loadable(tensors: list[NamedTensor]) -> list[NamedTensor]:
    """Those that an ordinary parameter or buffer can hold."""
    return [n for n in tensors if n.tensor.kind in ("dense", "chunked") and not OPAQUE_KEY.search(n.name)]
