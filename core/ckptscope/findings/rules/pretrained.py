"""missing-key, unexpected-key and shape-mismatch for `--model auto`, as from_pretrained would have them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ckptscope.base.text import counted, format_shape, listed
from ckptscope.findings import key_cure
from ckptscope.findings.model import ERROR, NOTE, WARNING, Finding, finding
from ckptscope.findings.subject import Subject
from ckptscope.model.pretrained import Pretrained, PretrainedFit, Resized
from ckptscope.model.repairs import Fix, Repairs

ORDER = 80
_RANDOM = "from_pretrained only warns, and gives them random values."
_SAME_SAVE = "Use the config.json that was saved with these weights."
_IN_A_LIST = re.compile(r"(.+?)\.(\d{1,9})\.")
_POOLER = re.compile(r"(^|\.)pooler\.")
_REPLACE_THE_FILE = "Put the copy in the folder under the name that this file has, since from_pretrained reads that."


def _layer_of(name: str, fit: PretrainedFit) -> tuple[str, int] | None:
    """The outermost of the model's lists that holds `name`, and the place in it."""
    match = _IN_A_LIST.match(name)
    # transformers leaves a key that it cannot place with the file's prefix, or without the model's.
    spellings = (match[1], fit.base + match[1], match[1].partition(".")[2]) if match else ()
    return next(((path, int(match[2])) for path in spellings if match and path in fit.depths), None)


def _layer_names(layers: Sequence[tuple[str, int]]) -> str:
    return listed([f"{path}.{at}" for path, at in layers])


def _missing_layers(fit: PretrainedFit) -> Iterator[Finding]:
    absent = set(fit.missing)
    members: dict[tuple[str, int], list[str]] = {}
    for name in fit.sizes:
        if layer := _layer_of(name, fit):
            members.setdefault(layer, []).append(name)
    # A layer's buffers may be ones that are never saved.
    weights = {layer: [name for name in names if name.endswith("weight")] for layer, names in members.items()}
    layers = [layer for layer, names in weights.items() if names and absent.issuperset(names)]
    if not layers:
        return
    path = layers[0][0]
    depth, held = fit.depths[path], fit.depths[path] - sum(each == path for each, _ in layers)
    message = (
        f"The file is missing {counted(len(layers), 'layer')} of the model: {_layer_names(layers)}. "
        f"config.json asks for {depth:,} in {path}, and the file has {held:,}. {_RANDOM}"
    )
    advice = f"{_SAME_SAVE} If this is that one, the file is incomplete: save or download it again."
    keys = [name for layer in layers for name in members[layer] if name in absent]
    yield finding("missing-key", ERROR, message, keys, advice, title="The file is missing layers")


def _missing(fit: PretrainedFit, model: str) -> Iterator[Finding]:
    layers = list(_missing_layers(fit))
    yield from layers
    told = {_layer_of(key, fit) for found in layers for key in found.keys}
    if not (names := [name for name in fit.missing if _layer_of(name, fit) not in told]):
        return
    message = f"The file lacks {counted(len(names), 'key')} of {model}: {listed(names)}. {_RANDOM}"
    severity, advice = ERROR, _SAME_SAVE
    if all(map(_POOLER.search, names)):
        severity, advice = WARNING, "That matters only if you use pooler_output."
    elif fit.base and not any(name.startswith(fit.base) for name in names):
        advice = (
            "They are the model's head. Train it before you use it, or load the class that these weights were saved "
            "from. If the head shared the embedding's weights, set tie_word_embeddings to true in config.json."
        )
    yield finding("missing-key", severity, message, names, advice, title="The file lacks keys that the model has")


def _unexpected(fit: PretrainedFit, model: str, own_parts: set[str]) -> Iterator[Finding]:
    layers = {key: _layer_of(key, fit) for key in fit.unexpected}
    beyond = {key: layer for key, layer in layers.items() if layer and layer[1] >= fit.depths[layer[0]]}
    if beyond:
        spare = sorted(set(beyond.values()))
        message = (
            f"The file has {counted(len(spare), 'layer')} more than the model: {_layer_names(spare)}. config.json "
            f"asks for {fit.depths[spare[0][0]]:,} in {spare[0][0]}. from_pretrained only warns, and leaves them out."
        )
        title = "The file has more layers than the model"
        yield finding("unexpected-key", ERROR, message, list(beyond), _SAME_SAVE, title=title)
    if not (keys := [key for key in fit.unexpected if key not in beyond]):
        return
    message = f"{model} has no place for {counted(len(keys), 'key')}: {listed(keys)}. from_pretrained leaves them out."
    in_body = [key for key in keys if layers[key] or key.removeprefix(fit.base).partition(".")[0] in own_parts]
    severity, advice = NOTE, "They lie outside the model's layers, as another task's head does, so it runs without."
    if fit.missing or not all(map(_POOLER.search, in_body)):
        severity, advice = WARNING, f"If they were trained, the model is not the one that was saved. {_SAME_SAVE}"
    if any("lora_" in key for key in keys):
        advice = "They are LoRA adapters. Call merge_and_unload() on the PEFT model before save_pretrained()."
    yield finding("unexpected-key", severity, message, keys, advice, title="The file has keys that the model lacks")


def _vocabulary(tables: Sequence[Resized]) -> Finding:
    first = tables[0]
    held, asked = next(pair for pair in zip(first.in_file, first.in_model, strict=True) if pair[0] != pair[1])
    names = [table.name for table in tables]
    message = (
        f"The vocabulary size is wrong: config.json has vocab_size {asked}, and the file has {held} tokens in "
        f"{listed(names)}. from_pretrained raises."
    )
    advice = (
        f"Set vocab_size to {held} in config.json, and use the tokenizer that the weights were trained with. To change "
        "the size, load first and then call resize_token_embeddings; ignore_mismatched_sizes=True loses every row."
    )
    return finding("shape-mismatch", ERROR, message, names, advice, title="The vocabulary size is wrong")


def _resized(fit: PretrainedFit) -> Iterator[Finding]:
    tables = [each for each in fit.resized if each.is_vocabulary]
    if all(len(each.in_file) == 1 for each in tables):
        tables = []
    if tables:
        yield _vocabulary(sorted(tables, key=lambda each: -len(each.in_file)))
    if not (others := [each for each in fit.resized if each not in tables]):
        return
    shapes = [
        f"{each.name} is {format_shape(each.in_file)} in the file and {format_shape(each.in_model)} in the model"
        for each in others[:3]
    ]
    more = f"; and {len(others) - 3:,} more" if others[3:] else ""
    message = f"{'; '.join(shapes)}{more}. from_pretrained raises."
    advice = f"{_SAME_SAVE} ignore_mismatched_sizes=True gives these random values, which suits only a new head."
    names = [each.name for each in others]
    yield finding("shape-mismatch", ERROR, message, names, advice, title="Shapes differ from the config's")


def _out_of_reach(subject: Subject, fit: PretrainedFit) -> Finding | None:
    """The weights are all there, under a key or with names that from_pretrained does not look for."""
    by_name = subject.fit
    if by_name is None or not by_name.is_cured:
        return None
    if by_name.part and subject.options.select is None:
        message = f"The weights lie under {by_name.part!r}, and from_pretrained looks only at the top of the file."
        keys, fix = [by_name.part], key_cure.fix_for(subject, by_name)
        fix = fix or Fix("Keep Only the Weights", Repairs(select=by_name.part, state_dict=True))
    elif by_name.renames and fit.missing:
        message = (
            f"The file has {counted(len(fit.missing), 'key')} of the model under names that from_pretrained does not "
            f"convert, such as {by_name.renames[0].keys[0]}. {_RANDOM}"
        )
        keys, fix = list(fit.missing), key_cure.fix_for(subject, by_name)
    else:
        return None
    advice = f"Export the weights under the model's names. {_REPLACE_THE_FILE}"
    return finding("missing-key", ERROR, message, keys, advice, fix, title="from_pretrained does not find the weights")


def _differences(subject: Subject, fit: PretrainedFit, model: str) -> Iterator[Finding]:
    if misplaced := _out_of_reach(subject, fit):
        yield misplaced
        return
    if fit.unconverted:
        message = (
            f"from_pretrained cannot put together {listed(fit.unconverted)}, and raises: the file lacks some of the "
            "parts, such as one expert's weights, or has them in other shapes."
        )
        advice = "Save or download the weights again."
        yield finding("load-refused", ERROR, message, fit.unconverted, advice, title="Weights cannot be converted")
    yield from _resized(fit)
    yield from _missing(fit, model)
    body = [name.removeprefix(fit.base) for name in fit.sizes if name.startswith(fit.base)]
    yield from _unexpected(fit, model, {name.partition(".")[0] for name in body})


def _limits(pretrained: Pretrained, fit: PretrainedFit | None) -> Iterator[Finding]:
    """What this check could not see."""
    if fit and fit.unknown:
        message = f"Whether the keys fit is unknown: from_pretrained cannot be tried without data ({fit.unknown})."
        advice = "Load it for real, with `ckptscope compare --strategy from-pretrained`."
        remedy = "Load it for real: run from-pretrained in the Memory view."
        yield finding("keys-unknown", WARNING, message, (), advice, title="The keys were not checked", remedy=remedy)
    if fit and fit.packed:
        message = (
            f"{counted(len(fit.packed), 'weight')} packed by {pretrained.quantization} matched the model by name. "
            "Their shapes were not checked."
        )
        advice = "from_pretrained needs that quantizer's library to load them."
        yield finding("packed-unchecked", NOTE, message, fit.packed, advice, title="Packed weights match by name")
    if pretrained.has_own_code and not pretrained.trusted:
        message = "config.json also names code of its own (auto_map), which was not run: transformers' class was used."
        advice = "If you load with trust_remote_code=True, check with --trust."
        remedy = "If you load with trust_remote_code=True, trust the file in Load Options."
        yield finding("remote-code", NOTE, message, (), advice, title="The folder's code was not run", remedy=remedy)


def find(subject: Subject) -> Iterator[Finding]:
    built = subject.built_model
    if built is None or built.spec is None or (pretrained := built.spec.pretrained) is None:
        return
    fit = subject.pretrained_fit
    if fit and not fit.unknown:
        yield from _differences(subject, fit, pretrained.architecture or "the model")
    yield from _limits(pretrained, fit)
