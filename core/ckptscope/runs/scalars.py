"""The numbers that a checkpoint keeps beside its weights: its step, its loss and the like."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping

from ckptscope.base import limits
from ckptscope.base.errors import raise_if_exhausted
from ckptscope.base.text import shorten
from ckptscope.model import numpy_values
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.roles import is_optimizer, members_of
from ckptscope.model.dtypes import UnknownDtype
from ckptscope.model.tensors import Tensor
from ckptscope.runs.results import Number
from ckptscope.storage.sources.descriptors import read_start

_MOST = 40
_DEEPEST = 2
_TRAINER_STATE = "trainer_state.json"
# Each in order of preference.
_STEPS = (
    *("global_step", "global_steps", "step", "steps", "iter", "iteration", "iterations", "iter_num", "iters", "itr"),
    *("num_updates", "updates", "n_iter", "niter", "train_step", "train_steps", "training_step", "current_step"),
    *("cur_step", "current_iter", "global_iter", "step_count", "num_steps", "completed_steps", "ss_steps", "it"),
)
_EPOCHS = ("epoch", "current_epoch", "cur_epoch", "epoch_num", "epoch_idx", "last_epoch", "start_epoch", "ss_epoch")
_LOSSES = ("loss", "train_loss", "training_loss", "val_loss", "valid_loss", "validation_loss", "eval_loss")
# Settings are the same all through a run, and `steps` there is how many were planned.
_SETTINGS = re.compile(
    r"(?i)args|config|cfg|hparams|hyper|^opts?$|options|settings|params$|sched|scaler|loops|callbacks|rng|random|^_"
)
_OF_DEEPSPEED = ("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions")


def _number(value: object) -> Number | None:
    if isinstance(value, Tensor):
        is_plain = value.storage and value.kind == "dense" and not isinstance(value.dtype, UnknownDtype)
        if value.numel != 1 or not is_plain or value.missing:
            return None
        from ckptscope.values.reading import Reader, as_numbers

        value = as_numbers(next(Reader(value).blocks()), value).reshape(-1)[0].item()
    elif (array := numpy_values.parse(value)) and array.dtype and set(array.shape) <= {1}:
        value = (array.items() or [None])[0]
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return None
    return None if isinstance(value, int) and value.bit_length() > 64 else value


def _numbers_in(holder: object, prefix: str, weights: set[int], depth: int) -> Iterator[tuple[str, Number]]:
    """Nearest the top first. `weights` are the ids of the state dicts, whose one-element tensors are layers."""
    inner, rates = [], list[tuple[str, Number]]()
    for key, value in members_of(holder).items():
        if not isinstance(key, str) or key in _OF_DEEPSPEED:
            continue
        if isinstance(value, Tensor) and ("." in key or key in ("weight", "bias", "num_batches_tracked")):
            continue
        if (number := _number(value)) is not None:
            yield prefix + key, number
        elif is_optimizer(value) or (isinstance(value, list) and value and is_optimizer(value[0])):
            rates += _learning_rate(value[0] if isinstance(value, list) else value)
        elif depth and id(value) not in weights and not _SETTINGS.search(key):
            inner.append((key, value))
    # After the holder's own numbers, so that an `lr` which was saved beside the optimizer wins.
    yield from rates
    for key, value in inner:
        if key == "optimizer_history" and isinstance(value, list) and value:  # fairseq's.
            value = value[-1]
        yield from _numbers_in(value, f"{prefix}{key}.", weights, depth - 1)


def _learning_rate(optimizer: object) -> Iterator[tuple[str, Number]]:
    groups = members_of(optimizer)["param_groups"]
    if isinstance(groups, list) and groups and (rate := _number(members_of(groups[0]).get("lr"))) is not None:
        yield "lr", rate


def _monitored(root: object, name: str) -> Iterator[tuple[str, Number]]:
    """Lightning's score for this very file. Its `current_score` may be that of an earlier one."""
    for state in map(members_of, members_of(members_of(root).get("callbacks")).values()):
        monitor, scores = state.get("monitor"), members_of(state.get("best_k_models"))
        if isinstance(monitor, str):
            for path, score in scores.items():
                is_this_file = isinstance(path, str) and re.split(r"[/\\]", path)[-1] == name
                if is_this_file and (number := _number(score)) is not None:
                    yield monitor, number


def _of_metadata(checkpoint: Checkpoint) -> Iterator[tuple[str, Number]]:
    """safetensors keeps only text."""
    for table in checkpoint.metadata.values():
        for key, text in members_of(table).items():
            if isinstance(key, str) and isinstance(text, str) and len(text) < 32:
                with contextlib.suppress(ValueError):
                    yield key, int(text) if re.fullmatch(r"\s*-?\d{1,18}\s*", text) else float(text)


def trainer_state_beside(path: str, is_folder: bool) -> str | None:
    """Where a Trainer keeps the state that goes with a folder, or with the weights that it leaves at the top."""
    if is_folder:
        return os.path.join(path, _TRAINER_STATE)
    folder, name = os.path.split(path)
    is_final_model = re.match(r"(adapter_|pytorch_)?model\.(safetensors|bin)", name)
    return os.path.join(folder, _TRAINER_STATE) if is_final_model else None


def _read_json(path: str) -> object:
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > limits.METADATA_BYTES:
            return None
        return json.loads(read_start(path, limits.METADATA_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        if not isinstance(error, RecursionError):
            raise_if_exhausted(error)
        return None


def of_trainer_state(path: str) -> dict[str, Number]:
    """Evaluations count only at this very step. The training figures are the last that were logged."""
    state = members_of(_read_json(path))
    step, log = _number(state.get("global_step")), state.get("log_history")
    found: dict[object, object] = {key: state.get(key) for key in ("global_step", "epoch")}
    lines = [members_of(line) for line in log] if isinstance(log, list) and step is not None else []
    lines = [line for line in lines if isinstance(at := line.get("step"), int) and at <= (step or 0)]
    training = [line for line in lines if "loss" in line][-1:]
    for line in (*training, *(line for line in lines if line["step"] == step)):
        found |= {key: value for key, value in line.items() if key not in ("step", "epoch")}
    if training and training[0]["step"] != step:
        found["loss_logged_at"] = training[0]["step"]
    found["best_metric"] = state.get("best_metric")
    wanted = ((str(key), _number(value)) for key, value in found.items())
    return {key: value for key, value in wanted if value is not None and not re.search(r"runtime|per_second", key)}


def scalars_of(checkpoint: Checkpoint, known: Mapping[str, Number]) -> dict[str, Number]:
    """Adds the checkpoint's own to those that are `known`."""
    weights = {id(network.value) for network in checkpoint.census.model if network.looks_like_weights}
    # Where a folder's ranks are merged, the counters stay in their files.
    roots = [checkpoint.root, *(member.root for member in list(checkpoint.members.values())[:1])]
    pairs = [*known.items(), *_of_metadata(checkpoint)]
    for root in roots:
        pairs += _numbers_in(root, "", weights, _DEEPEST)
        pairs += _monitored(root, checkpoint.name)
    found: dict[str, Number] = {}
    for key, value in pairs:
        if len(found) < _MOST or _last_part(key) in (*_STEPS, *_EPOCHS, *_LOSSES):
            found.setdefault(shorten(key), value)
    return found


def _last_part(key: str) -> str:
    return re.sub(r"[-/ ]", "_", key.rpartition(".")[2].lower())


def _best_named(scalars: Mapping[str, Number], names: tuple[str, ...]) -> str | None:
    """The key nearest the top. What lies under `best` is of another checkpoint."""
    keys = [key for key in scalars if _last_part(key) in names and "best" not in key.lower()]
    return min(keys, key=lambda key: (key.count("."), names.index(_last_part(key))), default=None)


def step_name(scalars: Mapping[str, Number]) -> str | None:
    whole = {key: value for key, value in scalars.items() if value >= 0 and float(value).is_integer()}
    return _best_named(whole, _STEPS)


def epoch_name(scalars: Mapping[str, Number]) -> str | None:
    return _best_named({key: value for key, value in scalars.items() if 0 <= value < float("inf")}, _EPOCHS)


def loss_name(scalars: Mapping[str, Number]) -> str | None:
    others = (key for key in scalars if "loss" in key.lower() and not re.search(r"(?i)best|min|scale|weight|_at$", key))
    return _best_named(scalars, _LOSSES) or next(others, None)
