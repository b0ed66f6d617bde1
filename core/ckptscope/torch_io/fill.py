"""`ckptscope.load(into=model)`: reads each tensor straight into the model's own memory."""

from __future__ import annotations

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Mapping

import torch

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.text import listed
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents import weights
from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.tensors import Tensor
from ckptscope.model.view import AmbiguousName
from ckptscope.torch_io import mismatches
from ckptscope.torch_io.copying import copy_into
from ckptscope.torch_io.opening import Loadable, open_whole, require_crcs, require_one_version
from ckptscope.torch_io.overlap import entangled, footprint, overlaps_itself
from ckptscope.torch_io.placing import place
from ckptscope.torch_io.storages import is_cold
from ckptscope.torch_io.transfer import Transfer


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """A subclass such as DTensor, which has no memory of its own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _own_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The model's state dict, provided that writing to it writes to the model."""
    # An override may take no arguments, and still return views of the parameters.
    taken = inspect.signature(model.state_dict).parameters.values()
    keeps = any(parameter.name == "keep_vars" or parameter.kind is parameter.VAR_KEYWORD for parameter in taken)
    whole = model.state_dict(keep_vars=True) if keeps else model.state_dict()
    state = {name: value for name, value in whole.items() if isinstance(value, torch.Tensor)}
    held = [*model.parameters(), *model.buffers()]
    own = {id(tensor) for tensor in held}
    others = {name: tensor for name, tensor in state.items() if id(tensor) not in own}
    addresses = set(map(_address, held)) if others else set()
    copies = [name for name, tensor in others.items() if tensor.numel() and _address(tensor) not in addresses]
    if unreachable := [name for name in whole if name.endswith("_extra_state")] or copies:
        raise CkptscopeError(
            f"into= cannot restore {listed(unreachable)}, which the model's state_dict() makes anew; "
            "use load_state_dict(ckptscope.load(path))."
        )
    return state


def _address(tensor: torch.Tensor) -> int:
    is_plain = tensor.layout == torch.strided and not _is_wrapper(tensor) and not torch.nn.parameter.is_lazy(tensor)
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)


def _refuse_shared_names(tensors: list[NamedTensor], saved: dict[str, Tensor], state: dict[str, torch.Tensor]) -> None:
    """`saved` kept only the last tensor of each name, which is a guess if the model wants that name."""
    if shared := [name for name, tensor in tensors if name in state and tensor.identity != saved[name].identity]:
        raise AmbiguousName(
            f"The model was left as it was, since {listed(shared)} is ambiguous: different keys of the file read the "
            "same when joined by dots. Load the file without into=, and choose the tensors key by key."
        )


def _check_fit(saved: dict[str, Tensor], state: dict[str, torch.Tensor], *, strict: bool, gets_memory: bool) -> None:
    filled = {id(target) for name, target in state.items() if name in saved}
    if not filled:
        raise CkptscopeError(f"No key of the model is in the file, which has {listed(list(saved))}; give a prefix=.")
    # load_state_dict lets older files lack this counter.
    filled |= {id(target) for name, target in state.items() if name.endswith(mismatches.BATCH_COUNTER)}
    faults = {
        "missing from the file": [n for n, t in state.items() if strict and id(t) not in filled],
        "not in the model": [name for name in saved if strict and name not in state],
    }
    common = [(name, saved[name], state[name]) for name in saved if name in state]
    if lazy := [name for name, _, target in common if torch.nn.parameter.is_lazy(target)]:
        raise CkptscopeError(f"{listed(lazy)} has no shape yet; run the model once, or use load_state_dict.")
    faults["of another shape"] = [name for name, tensor, target in common if tuple(target.shape) != tensor.shape]
    if not gets_memory:
        faults["on meta, with no memory to fill"] = [name for name, _, target in common if target.is_meta]
    faults["not plain tensors"] = [
        name
        for name, tensor, target in common
        if tensor.recipe or target.layout != torch.strided or target.is_quantized or _is_wrapper(target)
    ]
    if found := [f"{why}: {listed(names)}" for why, names in faults.items() if names]:
        raise CkptscopeError(
            f"The model was left as it was, since some keys are {'; '.join(found)}. "
            "`ckptscope check --model` explains such differences."
        )
    if repeating := [name for name, _, target in common if overlaps_itself(target)]:
        raise CkptscopeError(
            f"The model was left as it was, since elements of {listed(repeating)} share memory, as after expand(), "
            "and cannot each hold a value. Give them their own, with clone()."
        )


def _targets(saved: dict[str, Tensor], state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """What to write, in load_state_dict's order. Of two names for the same memory, only the last counts."""
    wanted = {name: target.detach() for name, target in state.items() if name in saved and target.numel()}
    last = {footprint(target): name for name, target in wanted.items()}
    return {name: target for name, target in wanted.items() if last[footprint(target)] == name}


def _write(saved: dict[str, Tensor], state: dict[str, torch.Tensor], transfer: Transfer) -> None:
    targets = _targets(saved, state)
    # A transfer writes in any order, and where memory is shared the last name must win.
    in_order = entangled(targets)
    for name, target in targets.items():
        copy_into(saved[name], target, None if name in in_order else transfer)
    transfer.run()
    torch.autograd.graph.increment_version([t for t in state.values() if not t.is_inference()])


def _attach_unsaved(state: OrderedDict[str, object], **attributes: object) -> None:
    """Gives `state` attributes that pickling leaves out. It stays an exact OrderedDict, as callers may test."""
    unsaved = {*attributes, "__reduce_ex__"}
    # Weak, so that dropping the result frees its tensors at once.
    itself = weakref.proxy(state)

    def reduce(_protocol: int) -> tuple[object, ...]:
        kept = {name: value for name, value in vars(itself).items() if name not in unsaved}
        return OrderedDict, (), kept or None, None, iter(itself.items())

    vars(state).update(attributes, __reduce_ex__=reduce)


def _reported(model: torch.nn.Module, selection: weights.Selection, filled: set[str]) -> OrderedDict[str, object]:
    """The model's state dict, with the two lists that `load_state_dict` reports as attributes."""
    state = model.state_dict()
    result = state if isinstance(state, OrderedDict) else OrderedDict(state)
    saved = mismatches.saved_state(selection)
    _attach_unsaved(
        result,
        missing_keys=mismatches.missing_keys(model, result.keys(), saved, filled),
        unexpected_keys=mismatches.unexpected_keys(model, result.keys() | filled, saved, filled),
    )
    return result


def _with_base_prefix(
    tensors: list[NamedTensor], model: torch.nn.Module, own: Mapping[str, object]
) -> list[NamedTensor]:
    """A file of a transformers base model fills the same model with a head, as it does in `from_pretrained`."""
    base = getattr(model, "base_model_prefix", "")
    if not base or any(name in own for name, _ in tensors) or not any(f"{base}.{name}" in own for name, _ in tensors):
        return tensors
    return [NamedTensor(f"{base}.{name}", tensor) for name, tensor in tensors]


def _fillable(model: torch.nn.Module, checkpoint: Checkpoint, tensors: list[NamedTensor]) -> dict[str, torch.Tensor]:
    state = _own_tensors(model)
    if checkpoint.container.loader == "jit":
        # A script module saves every buffer.
        saved = {name for name, _ in tensors}
        state |= {name: buffer for name, buffer in model.named_buffers() if name in saved}
    return state


def fill(
    file: Loadable,
    model: torch.nn.Module,
    *,
    select: str,
    prefix: str,
    strict: bool,
    verify: bool,
    device_map: Mapping[str, str] | None = None,
) -> OrderedDict[str, object]:
    """Fills `model` from the tensors under `select` and then `prefix`, and returns its state dict."""
    name = ".".join(filter(None, [select.removesuffix("."), prefix]))
    with open_whole(file) as checkpoint, torch.no_grad():
        selection = weights.select_only(checkpoint, name, enter_models=False)
        tensors = selection.tensors()
        if verify:
            require_crcs(checkpoint, only=tensors if select else None)
        state = _fillable(model, checkpoint, tensors)
        as_saved, tensors = tensors, _with_base_prefix(tensors, model, state)
        saved = dict(tensors)
        _refuse_shared_names(tensors, saved, state)
        _check_fit(saved, state, strict=strict, gets_memory=bool(device_map))
        if device_map:
            place(model, device_map, state, filled=saved.keys() & state.keys())
            state = _fillable(model, checkpoint, tensors)
        with Transfer(is_cold(checkpoint)) as transfer:
            _write(saved, state, transfer)
        require_one_version(checkpoint)
    if tensors is not as_saved:
        selection = weights.Selection(saved, trail=(), prefix="")
    return _reported(model, selection, filled=saved.keys() & state.keys())
