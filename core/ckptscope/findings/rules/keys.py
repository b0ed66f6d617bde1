"""missing-key, unexpected-key, shape-mismatch and quantized-weights, against a model or another checkpoint.

There is one finding for each cause, however many modules it touches.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptscope.base.text import counted, format_shape, listed
from ckptscope.findings import key_cure
from ckptscope.findings.model import ERROR, NOTE, WARNING, Finding, finding
from ckptscope.findings.subject import Subject
from ckptscope.model.contents.index import dotted
from ckptscope.model.contents.key_edits import Drop, DropCause, Rename, renamed
from ckptscope.model.contents.key_fit import Fit, Wanted
from ckptscope.model.contents.key_pairs import ambiguous_keys, fitting_prefixes
from ckptscope.model.contents.quantization import quantization_data
from ckptscope.model.repairs import Fix, Repairs

ORDER = 80
_LONGEST_REFUSAL = 400
_CHECK_THE_MODEL = "Check the model's version and arguments."
_PACKED = re.compile(r"(^|\.)(_packed_params|_all_weight_values|zero_point)(\.|$)")
# The title, what such keys are, and the advice.
_SPARE: dict[DropCause, tuple[str, str, str]] = {
    "ema": (
        "The file also holds averaged weights",
        "They belong to an averaged (EMA) copy of the weights.",
        "Leave them out. To use the averaged weights instead, give them the model's names.",
    ),
    "profiler": (
        "A profiler left its counters in the file",
        "They are a profiler's counters, such as thop adds to each module.",
        "Leave them out: they are no weights.",
    ),
    "ignored": (
        "The file has keys that the model no longer uses",
        "The model's from_pretrained passes over them.",
        "For load_state_dict, leave them out first.",
    ),
    "unsaved": (
        "The file has buffers that the model makes itself",
        "The model has those buffers, with persistent=False.",
        "Leave them out: the model computes its own.",
    ),
    "refused": (
        "The model refuses some keys",
        "A module of the model refuses them, even with strict=False.",
        "Leave them out, or build the model as it was trained (for a norm layer, with track_running_stats=True).",
    ),
    "setting": (
        "Other values lie among the weights",
        "They are no tensors, and load_state_dict takes weights only.",
        "Leave them out of what you give to load_state_dict.",
    ),
    "other": (
        "The file has keys that the model lacks",
        "By their names, they are buffers that a model computes, aids to training, or an output layer.",
        "If the model is meant to do without them, leave them out: its own layers do not depend on them.",
    ),
}
# What keeps a weight under other names, with values that no rename makes the weight's.
_REWRITES = {
    r"_mask$": "pruning",
    r"_u$": "spectral_norm",
    r"(_g|\.original0)$": "weight_norm",
    r"(^|\.)parametrizations\.": "a parametrization",
    r"(^|[._])lora_": "LoRA adapters",
}


def _in_words(rename: Rename) -> str:
    if rename.old and rename.new:
        return f"renaming {rename.old!r} to {rename.new!r}"
    return f"removing {rename.old!r}" if rename.old else f"adding {rename.new!r}"


def _rewrite_in(keys: Sequence[str]) -> str:
    return next((what for pattern, what in _REWRITES.items() if any(re.search(pattern, key) for key in keys)), "")


class _Differences:
    """Words for each part of a `Fit`."""

    def __init__(self, subject: Subject, wanted: Wanted, fit: Fit) -> None:
        self._subject, self._wanted, self._fit = subject, wanted, fit
        self._saved = subject.saved_state.shapes
        self._fix = key_cure.fix_for(subject, fit)
        # A model whose own load_state_dict is lenient does not raise.
        self._severity = ERROR if fit.as_saved.raised or fit.is_flattened else WARNING

    def _in_file(self, keys: Sequence[str]) -> list[str]:
        return [dotted(self._fit.part, key) for key in keys]

    def _without_strict(self) -> str:
        outcome, total = self._fit.as_saved, len(self._wanted.shapes)
        if outcome.refusal:
            return "It raises even with strict=False."
        loaded = max(0, total - len(outcome.missing) - len(outcome.misshapen))
        how = "strict=False would load" if outcome.raised else "The model's load_state_dict does not raise, and loads"
        return f"{how} {loaded:,} of {total:,} tensors ({loaded / max(total, 1):.0%})."

    def _own_loader(self) -> str:
        return (
            " If transformers wrote the file, load it with from_pretrained, which converts other layouts."
            if self._wanted.has_own_loader
            else ""
        )

    def nested(self) -> Finding:
        message = "The weights lie in nested containers, and load_state_dict takes one flat dictionary."
        advice = "Give each part to its own module, or join the names with dots first."
        keys = self._in_file(list(self._saved))
        return finding("missing-key", ERROR, message, keys, advice, title="The weights are in several containers")

    def renamed(self) -> Finding:
        renames = self._fit.renames
        concerned = {key for rename in renames for key in rename.keys}
        keys = [key for key in self._saved if key in concerned]
        targets = [renamed(key, renames) for key in keys]
        how = listed(list(dict.fromkeys(map(_in_words, renames))), 4)
        message = (
            f"The file has {counted(len(keys), 'key')} of the model under other names, such as {keys[0]} for "
            f"{targets[0]}. {how[0].upper()}{how[1:]} would match them. {self._without_strict()}"
        )
        advice = f"Rename the keys. They were paired by their names and shapes.{self._own_loader()}"
        if not self._fix and not self._fit.is_flattened:
            advice = f"Renaming is not enough, since other keys differ too.{self._own_loader()}"
        title = "The file's keys have other names"
        return finding("missing-key", self._severity, message, targets, advice, self._fix, title=title)

    def spare(self, drop: Drop) -> Finding:
        title, what, advice = _SPARE[drop.cause]
        message = f"The model lacks {counted(len(drop.keys), 'key')} of the file: {listed(drop.keys)}. {what}"
        severity = NOTE if drop.cause == "ignored" else self._severity
        return finding("unexpected-key", severity, message, self._in_file(drop.keys), advice, self._fix, title=title)

    def tied(self) -> Finding:
        pairs = [f"{name} to {source}" for name, source in self._fit.tied.items()]
        message = (
            f"The file keeps one name of each tied tensor, so no weight is missing. The model ties {listed(pairs)}."
        )
        advice = (
            "load_state_dict wants every name: add the others first, or pass strict=False. "
            "from_pretrained, safetensors' load_model and ckptscope.load(into=model) need neither."
        )
        return finding(
            "tied-weights", NOTE, message, list(self._fit.tied), advice, self._fix, title="Tied keys are saved once"
        )

    def optional(self) -> Finding:
        names = self._fit.optional
        message = f"The file lacks {counted(len(names), 'key')} that from_pretrained does without: {listed(names)}."
        advice = "They keep their initial values. load_state_dict needs strict=False."
        return finding("missing-key", NOTE, message, names, advice, title="The file lacks optional keys")

    def missing(self, names: Sequence[str]) -> Finding:
        message = f"The file lacks {counted(len(names), 'key')} of the model: {listed(names)}. {self._without_strict()}"
        advice = f"Those would keep their initial values. {_CHECK_THE_MODEL}"
        if self._fit.surplus and (rewrite := _rewrite_in(names)) and not _rewrite_in(self._fit.surplus):
            advice = f"The model has {rewrite}, and the file was saved without. Load first, and apply that afterwards."
        title = "The file lacks keys that the model has"
        return finding("missing-key", self._severity, message, names, advice + self._own_loader(), title=title)

    def surplus(self, keys: Sequence[str]) -> Finding:
        message = f"The model lacks {counted(len(keys), 'key')} of the file: {listed(keys)}."
        advice = f"strict=False would leave them unused, and the model not the one that was trained. {_CHECK_THE_MODEL}"
        if not self._fit.missing:
            advice += " If it is meant to do without them, leave them out with export --drop."
        lacking = {name: self._wanted.shapes[name] for name in self._fit.missing if name in self._wanted.shapes}
        ours, theirs = ambiguous_keys({key: self._saved[key] for key in keys if key in self._saved}, lacking)
        if ours:
            message += (
                f" Which is which is ambiguous: {listed(ours)} in the file, and {listed(theirs)} in the model, "
                "have the same shapes."
            )
            advice = (
                "Swapped weights would load without an error, so no rename is offered for these. "
                f"Pair them from the two models' code, with export --rename.{self._own_loader()}"
            )
        if rewrite := _rewrite_in(keys):
            advice = f"The file was saved with {rewrite}. Apply the same to the model before loading; no rename does."
        title = "The file has keys that the model lacks"
        return finding("unexpected-key", self._severity, message, self._in_file(keys), advice, title=title)

    def several_copies(self, prefixes: Sequence[str]) -> Finding:
        message = (
            f"The file holds the model's keys under each of {listed([repr(prefix) for prefix in prefixes])}. "
            f"Any one of these prefixes fits, and nothing says which is meant. {self._without_strict()}"
        )
        choices = [f"--select {dotted(self._fit.part, prefix.removesuffix('.'))}" for prefix in prefixes]
        advice = f"Choose one, and export it with one of: {listed(choices)}."
        title = "The file holds several copies of the model"
        return finding("missing-key", self._severity, message, self._fit.missing, advice, title=title)

    def misshapen(self, keys: Sequence[str]) -> Finding:
        in_model = [self._wanted.shapes.get(renamed(key, self._fit.renames)) or () for key in keys]
        shapes = [
            f"{key} is {format_shape(self._saved[key] or ())} in the file and {format_shape(shape)} in the model"
            for key, shape in zip(keys[:3], in_model, strict=False)
        ]
        message = "; ".join(shapes) + (f"; and {len(keys) - 3:,} more." if keys[3:] else ".")
        advice = (
            "strict=False does not skip these. Build the model with the sizes it was trained with, or delete the keys."
        )
        built = self._subject.built_model
        if built and built.made_up_values and any(0 in shape for shape in in_model):
            advice = "The constructor read a tensor's value, which is zero in this check, so that size may be wrong."
        title = "Shapes differ from the model's"
        return finding("shape-mismatch", self._severity, message, self._in_file(keys), advice, title=title)

    def refused(self) -> Finding:
        said = self._fit.refusal
        if len(said) > _LONGEST_REFUSAL:
            said = f"{said[:_LONGEST_REFUSAL]}..."
        message = f"The model refuses the file, even with strict=False. {said}"
        return finding("load-refused", ERROR, message, (), _CHECK_THE_MODEL, title="The model refuses the file")

    def arrays(self, keys: Sequence[str]) -> Finding:
        message = f"The file has NumPy arrays for {listed(keys)}, and load_state_dict takes only tensors."
        advice = "A portable copy (export --portable) holds them as tensors. Or convert each with torch.from_numpy."
        fix = Fix("Save a Portable Copy", Repairs(portable=True))
        return finding("load-refused", ERROR, message, self._in_file(keys), advice, fix, title="The weights are arrays")

    def quantized(self, layers: set[str], *, in_file: bool) -> Finding:
        names = [layer for layer in sorted(layers) if layer] or ["the model itself"]
        which = f"{counted(len(names), 'layer')} ({listed(names)})"
        if self._subject.saved_state.is_model and in_file and any(map(_PACKED.search, self._wanted.shapes)):
            message = f"The file is a whole quantized model, which packs {which} in a form that only its classes read."
            advice = "Only if you trust it, load it with weights_only=False, and save its state_dict()."
        elif in_file:
            message = f"The file has quantized weights for {which}, and the model is not quantized that way."
            advice = "Quantize the model first, in the way that it was before saving, and then load the file into it."
            weights = self._subject.checkpoint.quantized
            if weights and not any(weight.scheme.obstacle for weight in weights):
                advice += " Or load a copy made with `ckptscope export --dequantize`."
        else:
            message = f"The model is quantized in {which}, and the file's weights are not."
            advice = "Load the file into the model before it is quantized, and quantize it afterwards."
        title = "The weights are quantized" if in_file else "The model is quantized, and the file is not"
        return finding("quantized-weights", ERROR, message, names, advice + self._own_loader(), title=title)


def _layer_of(key: str) -> str:
    """The module of a key, above any parts that quantizing adds."""
    return re.sub(r"(^|\.)((_packed_params|_all_weight_values|weight)\..*|[^.]*)$", "", key, count=1)


def _quantized_layers(subject: Subject, fit: Fit) -> tuple[set[str], bool]:
    """The layers, by the model's names, that are quantized on one side only; and whether that is the file's."""
    if fit.surplus or fit.misshapen:
        data = quantization_data(subject.checkpoint.index)
        packed = {_layer_of(name) for name, tensor in subject.weights if tensor in data}
        packed |= {_layer_of(key) for key in fit.surplus if _PACKED.search(key)}
        if layers := packed.intersection(map(_layer_of, (*fit.surplus, *fit.misshapen))):
            return {_layer_of(renamed(dotted(layer, "weight"), fit.renames)) for layer in layers}, True
    return {_layer_of(name) for name in fit.missing if _PACKED.search(name)}, False


def _findings(subject: Subject, wanted: Wanted, fit: Fit) -> Iterator[Finding]:
    words = _Differences(subject, wanted, fit)
    layers, in_file = _quantized_layers(subject, fit)

    def is_explained(key: str) -> bool:
        return _layer_of(renamed(key, fit.renames)) in layers

    if fit.missing and not fit.is_flattened:
        needed = {name: wanted.shapes.get(name) for name in fit.as_saved.missing}
        prefixes = fitting_prefixes(subject.saved_state.shapes, needed)
        if len(prefixes) > 1 and wanted.shapes.keys().isdisjoint(subject.saved_state.shapes):
            yield words.several_copies(prefixes)
            return
    if layers:
        yield words.quantized(layers, in_file=in_file)
    if fit.is_flattened and not (fit.missing and len(fit.surplus) == len(subject.saved_state.shapes)):
        yield words.nested()
    if fit.renames:
        yield words.renamed()
    if missing := [name for name in fit.missing if _layer_of(name) not in layers]:
        yield words.missing(missing)
    if surplus := [key for key in fit.surplus if not is_explained(key)]:
        yield words.surplus(surplus)
    yield from (words.spare(drop) for drop in fit.drops if not all(map(is_explained, drop.keys)))
    if misshapen := [key for key in fit.misshapen if not is_explained(key)]:
        yield words.misshapen(misshapen)
    if fit.refusal and not layers and not missing:
        yield words.refused()
    if arrays := [key for key in subject.saved_state.arrays if renamed(key, fit.renames) in wanted.shapes]:
        yield words.arrays(arrays)
    if fit.tied:
        yield words.tied()
    if fit.optional:
        yield words.optional()


def find(subject: Subject) -> Iterator[Finding]:
    wanted, fit = subject.wanted, subject.fit
    if wanted and fit and not subject.pretrained_fit and (findings := list(_findings(subject, wanted, fit))):
        is_quantized = findings[0].code == "quantized-weights"
        snippet = "" if is_quantized else key_cure.snippet_for(subject, fit)
        yield from (replace(found, snippet=snippet) for found in findings)
