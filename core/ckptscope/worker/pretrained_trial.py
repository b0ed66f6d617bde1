"""Runs the real from_pretrained on tensors without data, so that transformers' own conversions decide what loads."""

from __future__ import annotations

import contextlib
import copy
import importlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptscope.base.errors import raise_if_exhausted
from ckptscope.model.contents.saved_state import SavedState
from ckptscope.model.pretrained import PretrainedFit, Resized
from ckptscope.worker.no_memory import NoMemory
from ckptscope.worker.observation import model_tensors
from ckptscope.worker.pretrained_model import Found

# What quantizers save beside a weight, or under another name in its place.
_COMPANION = re.compile(
    r"\.(weight\.\w.*|SCB|weight_format|qzeros|scales|g_idx|weight_(shape|g_idx)|[kv]_scale"
    r"|(weight|input|output|activation)_(global_)?(scale|zero_point)(_inv|_2|_ub)?)$|_(scales|scale_inv)$"
)
_PACKED = re.compile(r"\.(qweight|weight_packed)$")
_BLOCKS = re.compile(r"(?<=_proj)_blocks$")
_FOUR_BIT = ".quant_state."


def _stand_ins(saved: SavedState) -> dict[str, torch.Tensor]:
    state = {}
    for key, shape in saved.shapes.items():
        if shape is not None:
            dtype = getattr(torch, saved.dtypes[key], None)
            state[key] = torch.empty(shape, dtype=dtype if isinstance(dtype, torch.dtype) else None, device="meta")
    return state


def _as_if_unquantized(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A quantizer needs its library, real values and often a GPU. A weight that it packed is given no elements."""
    four_bit = {key.partition(_FOUR_BIT)[0] for key in state if _FOUR_BIT in key}
    plain = {}
    for key, tensor in state.items():
        if _COMPANION.search(key):
            continue
        name = _BLOCKS.sub("", _PACKED.sub(".weight", key))
        is_packed = name != key or key in four_bit or tensor.dtype in (torch.uint8, torch.int32)
        plain[name] = torch.empty((0, 0) if is_packed else tensor.shape, device="meta")
    return plain


def _without_quantizer(config: Any) -> Any:
    config = copy.deepcopy(config)
    for each in (config, *(getattr(config, name, None) for name in getattr(config, "sub_configs", ()))):
        if each is not None:
            vars(each).pop("quantization_config", None)
    return config


@contextlib.contextmanager
def _failed_conversions() -> Iterator[list[str]]:
    """transformers 5 raises for these as it prints its report, and returns no list of them."""
    failed: list[str] = []

    def report(*args: object, **options: object) -> None:
        for value in (*args, *options.values()):
            failed.extend(getattr(value, "conversion_errors", ()))

    names = vars(importlib.import_module("transformers.modeling_utils"))
    real = names.get("log_state_dict_report")
    names["log_state_dict_report"] = report
    try:
        yield failed
    finally:
        names["log_state_dict_report"] = real


def _load(found: Found, state: dict[str, torch.Tensor]) -> tuple[Any, Mapping[str, Any], list[str]]:
    # Our mode holds only on this thread.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    dtype = {found.pretrained.dtype_keyword: getattr(torch, found.pretrained.dtype)}
    with _failed_conversions() as failed, NoMemory():
        model, report = found.model_class.from_pretrained(
            None,
            config=_without_quantizer(found.config),
            state_dict=dict(state),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **dtype,
        )
    return model, report, failed


def _resized(model: Any, report: Mapping[str, Any], state: Mapping[str, torch.Tensor]) -> Iterator[Resized]:
    tensors = model_tensors(model)
    configs = (model.config, *(getattr(model.config, name, None) for name in getattr(model.config, "sub_configs", ())))
    sizes = [getattr(config, "vocab_size", None) for config in configs]
    words = _word_tables(model)
    for entry in report["mismatched_keys"]:
        # Some releases of transformers 4 give only the name.
        name = entry if isinstance(entry, str) else entry[0]
        if isinstance(entry, str):
            keys = (name, name.partition(".")[2], f"{model.base_model_prefix}.{name}")
            in_file = next((tuple(state[key].shape) for key in keys if key in state), ())
            in_model = tuple(tensors[name].shape) if name in tensors else ()
        else:
            in_file, in_model = tuple(entry[1]), tuple(entry[2])
        differing = [ours for theirs, ours in zip(in_file, in_model, strict=False) if theirs != ours]
        is_vocabulary = len(differing) == 1 and differing[0] in sizes and len(in_file) == len(in_model)
        is_vocabulary = is_vocabulary and (id(tensors.get(name)) in words or name.endswith("bias"))
        yield Resized(name, in_file, in_model, is_vocabulary)


def _word_tables(model: Any) -> set[int]:
    """The tensors with a row for each token. Another's size may equal the vocabulary's by chance."""
    found = set()
    for module in model.modules():
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                found.add(id(getattr(module, getter)().weight))
    return found


def _sizes(model: torch.nn.Module, built: torch.nn.Module) -> dict[str, int]:
    """Ties are those of the model as `built`, since transformers unties tensors whose values it cannot compare."""
    once = {name for name, _ in (*built.named_parameters(), *built.named_buffers())}
    return {name: t.numel() * t.element_size() for name, t in model_tensors(model).items() if name in once}


def _fused(model: torch.nn.Module, sizes: Mapping[str, int]) -> dict[str, int]:
    converters = [each for each in getattr(model, "_weight_conversions", None) or () if hasattr(each, "operations")]
    targets = [str(target).strip("^$").replace("\\", "") for each in converters for target in each.target_patterns]
    return {name: size for name, size in sizes.items() if any(target in name for target in targets)}


def _in_order(names: object, model: torch.nn.Module) -> tuple[str, ...]:
    """transformers gives sets."""
    assert isinstance(names, (set, list))
    place = {name: at for at, name in enumerate(model_tensors(model))}
    return tuple(sorted(names, key=lambda name: (place.get(name, len(place)), name)))


def _quantized_layers(model: torch.nn.Module, unexpected: tuple[str, ...]) -> dict[str, str]:
    """For a quantizer whose names we do not know: the layer's weight for each of its other keys."""
    weights = {name for name, tensor in model_tensors(model).items() if tensor.dim() > 1}
    layers = {key: f"{key.rpartition('.')[0]}.weight" for key in unexpected if not key.endswith(".bias")}
    return {key: weight for key, weight in layers.items() if weight in weights}


def try_pretrained(found: Found, saved: SavedState, built: torch.nn.Module) -> PretrainedFit:
    """What from_pretrained would report for `saved`. `built` is the same model, fresh from its constructor."""
    is_quantized = bool(found.pretrained.quantization)
    state = _as_if_unquantized(_stand_ins(saved)) if is_quantized else _stand_ins(saved)
    try:
        model, report, unconverted = _load(found, state)
    except Exception as error:
        raise_if_exhausted(error)
        return PretrainedFit(unknown=f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    missing, unexpected = _in_order(report["missing_keys"], model), _in_order(report["unexpected_keys"], model)
    resized = {each.name: each for each in _resized(model, report, state)}
    stands_for = _quantized_layers(model, unexpected) if is_quantized else {}
    packed = set(stands_for.values()).intersection(missing)
    if is_quantized:
        packed |= {name for name, each in resized.items() if 0 in each.in_file}
    sizes = _sizes(model, built)
    lists = ((name, each) for name, each in built.named_modules() if isinstance(each, torch.nn.ModuleList))
    return PretrainedFit(
        missing=tuple(name for name in missing if name not in packed and name not in unconverted),
        unexpected=tuple(key for key in unexpected if key not in stands_for),
        resized=tuple(resized[name] for name in _in_order(resized.keys() - packed, model)),
        unconverted=_in_order(unconverted, model),
        packed=_in_order(packed, model),
        fused=_fused(model, sizes),
        sizes=sizes,
        depths={name: len(each) for name, each in lists},
        base="" if model.base_model is model else f"{model.base_model_prefix}.",
    )
