"""Builds the user's model without memory or a GPU, lists what it saves, and tries a file on it."""

from __future__ import annotations

import contextlib
import inspect
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch

from ckptscope.base.errors import CkptscopeError, raise_if_exhausted
from ckptscope.model.contents.key_fit import Wanted, fit_keys
from ckptscope.model.contents.saved_state import SavedState, best_fitting
from ckptscope.model.contents.weights import is_extra_state
from ckptscope.model.model_spec import ModelSpec
from ckptscope.worker.messages import BuiltModel, Cause, Parameter, UnregisteredTensor
from ckptscope.worker.model_memory import memory_of
from ckptscope.worker.no_memory import LargeResultsOnMeta, NoMemory, Origin, lenient_torch
from ckptscope.worker.observation import held_tensors
from ckptscope.worker.pretrained_model import find_model, unbuildable
from ckptscope.worker.pretrained_trial import try_pretrained
from ckptscope.worker.trial_load import TrialLoad
from ckptscope.worker.user_model import import_builder

_COMPUTED_FROM = ("_orig", "_g", "_v")
# Buffers that older releases of transformers saved, and that `from_pretrained` now passes over in any model.
_ONCE_SAVED = r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.(attn|attention|crossattention)\.(masked_)?bias$"


def _cause(attribute: str, origin: Origin | None, *, is_latent: bool) -> Cause:
    if is_latent:
        return "latent"
    if origin:
        return "moved"
    return "container" if "[" in attribute else "plain"


def _unregistered(model: torch.nn.Module, origins: dict[int, Origin]) -> Iterator[UnregisteredTensor]:
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    for path, module in model.named_modules():
        held = held_tensors(module)
        for attribute, tensor in [*held, *module.named_parameters(recurse=False)]:
            origin = origins.get(id(tensor))
            is_latent = bool(origin and origin.latent and attribute in module._parameters)
            is_computed = any(attribute + suffix in module._parameters for suffix in _COMPUTED_FROM)
            if is_latent or not (id(tensor) in registered or is_computed):
                yield UnregisteredTensor(
                    name=f"{path}.{attribute}".lstrip("."),
                    attribute=attribute,
                    cause=_cause(attribute, origin, is_latent=is_latent),
                    trainable=tensor.requires_grad,
                    place=origin.place if origin else "",
                    line=origin.line if origin else "",
                )


def _shape(name: str, value: object) -> tuple[int, ...] | None:
    """The shape that a file must have under `name`; None where any will do."""
    if not isinstance(value, torch.Tensor) or is_extra_state(name):
        return None
    return None if torch.nn.parameter.is_lazy(value) else tuple(value.shape)


def _has_wrong_arguments(spec: ModelSpec, builder: object) -> bool:
    """Whether the user's call does not fit the signature, as opposed to failing somewhere inside."""
    callee, _, arguments = spec.call.partition("(")
    try:
        signature = inspect.signature(eval(callee, {spec.name: builder}))
    except (AttributeError, TypeError, ValueError):
        return False
    try:
        eval(f"bind({arguments}", {"bind": signature.bind})
    except TypeError:
        return True
    return False


def _is_of_quantization(module_name: str) -> bool:
    return module_name.startswith(("torch.ao.", "torchao."))


def _failure(spec: ModelSpec, builder: object, error: Exception, where: str) -> CkptscopeError:
    if spec.pretrained:
        return unbuildable(spec.pretrained, error)
    step = "check against a state dict that it saved instead (--against)"
    if isinstance(error, TypeError) and _has_wrong_arguments(spec, builder):
        step = "give it the arguments that it needs, as in net.py:Net(3), or name a function that builds it"
    return CkptscopeError(f"{spec.call} failed on {where} ({type(error).__name__}: {error}); {step}.")


def _call(spec: ModelSpec, builder: object) -> object:
    return eval(spec.call, {"torch": torch, "folder": spec.folder, spec.name: builder})


def _build_on_meta(spec: ModelSpec, builder: object, mode: NoMemory) -> object | None:
    """None for a model that is whole only with real values: one that is quantized, or kept orthogonal."""
    try:
        with torch.device("meta"), mode, LargeResultsOnMeta():  # type: ignore[no-untyped-call]
            model = _call(spec, builder)
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        if any(_is_of_quantization(frame.f_globals.get("__name__", "")) for frame, _ in frames):
            return None
        raise _failure(spec, builder, error, "meta") from error
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    classes = {type(module) for module in modules}
    # On meta, `orthogonal` goes without a buffer that it otherwise saves.
    needs_values = any(_is_of_quantization(kind.__module__) or kind.__name__ == "_Orthogonal" for kind in classes)
    return None if needs_values else model


def _build(spec: ModelSpec) -> tuple[torch.nn.Module, NoMemory | None]:
    """The model, and the mode under which it must be used if it is on meta."""
    mode = NoMemory()
    with mode:
        builder = import_builder(spec)
    model = on_meta = _build_on_meta(spec, builder, mode)
    if on_meta is None:
        try:
            model = _call(spec, builder)
        except Exception as error:
            raise_if_exhausted(error)
            raise _failure(spec, builder, error, "the CPU") from error
    if not isinstance(model, torch.nn.Module):
        raise CkptscopeError(f"{spec.call} returned a {type(model).__name__}; name something that builds an nn.Module.")
    return model, None if on_meta is None else mode


def _patterns(model: torch.nn.Module, attribute: str) -> tuple[str, ...]:
    """What a transformers model, or one inside it, tells its `from_pretrained` to overlook."""
    listed = (getattr(module, attribute, None) or () for module in model.modules())
    return tuple(dict.fromkeys(pattern for patterns in listed for pattern in patterns if isinstance(pattern, str)))


def _own_state(model: torch.nn.Module) -> Mapping[str, object]:
    """With the parameters themselves, so that ties show, unless an override takes no arguments."""
    try:
        return model.state_dict(keep_vars=True)
    except TypeError:
        return model.state_dict()


def _wanted(model: torch.nn.Module, state: Mapping[str, object]) -> Wanted:
    names: dict[int, list[str]] = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            names.setdefault(id(value), []).append(name)
    has_own_loader = hasattr(model, "from_pretrained") and hasattr(model, "base_model_prefix")
    ignored = _patterns(model, "_keys_to_ignore_on_load_unexpected")
    return Wanted(
        shapes={name: _shape(name, value) for name, value in state.items()},
        ties=tuple(tuple(group) for group in names.values() if len(group) > 1),
        unsaved=tuple(name for name, _ in model.named_buffers(remove_duplicate=False) if name not in state),
        ignored=(*ignored, _ONCE_SAVED) if has_own_loader else (),
        optional=_patterns(model, "_keys_to_ignore_on_load_missing") if has_own_loader else (),
        has_own_loader=has_own_loader,
    )


def _examine(spec: ModelSpec, states: Sequence[SavedState]) -> BuiltModel:
    found = find_model(spec.pretrained) if spec.pretrained else None
    if found:
        spec = spec._replace(call=found.call, pretrained=found.pretrained)
    model, mode = _build(spec)
    made_up_values = bool(mode and mode.made_up_values)
    with mode or contextlib.nullcontext():
        state = _own_state(model)
    wanted = _wanted(model, state)
    # A library's own constants are not the user's to register.
    unregistered = () if found else tuple(_unregistered(model, mode.origins if mode else {}))
    saved = best_fitting(states, wanted.shapes)
    fit = fit_keys(saved, wanted, TrialLoad(model, state, wanted.shapes, saved, mode))
    # These come after the load, which gives lazy parameters their shapes.
    parameters = (Parameter(name, _shape(name, p), p.requires_grad) for name, p in model.named_parameters())
    return BuiltModel(
        wanted=wanted,
        fit=fit,
        memory=memory_of(model, wanted),
        parameters=tuple(parameters),
        unregistered=unregistered,
        made_up_values=made_up_values,
        spec=spec if found else None,
        pretrained_fit=try_pretrained(found, saved, model) if found and not found.pretrained.unread else None,
    )


def inspect_model(spec: ModelSpec, states: Sequence[SavedState]) -> BuiltModel:
    """Imports and calls what `spec` names, and loads the best fitting of `states` into it."""
    with warnings.catch_warnings(), lenient_torch():
        warnings.simplefilter("ignore")
        return _examine(spec, states)
