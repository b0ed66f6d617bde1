"""wrapper-prefix: the keys are those of a wrapper around the model, or around a part of it."""

from __future__ import annotations

from collections.abc import Iterator

from ckptscope.base.text import counted
from ckptscope.findings import key_cure, snippets
from ckptscope.findings.model import NOTE, WARNING, Finding, finding
from ckptscope.findings.rules.layout import has_usable_names
from ckptscope.findings.subject import Subject
from ckptscope.model.contents.index import dotted
from ckptscope.model.contents.key_fit import Fit
from ckptscope.model.contents.weights import WRAPPER_PREFIXES, wrapper_prefix
from ckptscope.model.records import metadata_of
from ckptscope.model.repairs import Fix, Repairs

ORDER = 59
_COMPILED = "_orig_mod."
_WRAPPERS = {
    # Nothing in the keys tells these apart.
    "module": "DataParallel, DDP or another wrapper with a child of that name",
    "_orig_mod": "torch.compile",
    "_fsdp_wrapped_module": "FSDP",
    "_forward_module": "Lightning",
}
_PREFIXED = "The keys have a wrapper's prefix"
_UNCOMPILE = f'state = {{key.replace("{_COMPILED}", ""): value for key, value in state.items()}}'
_UNAVERAGE = 'del state["n_averaged"]'


def _names(subject: Subject, part: str) -> list[str]:
    return [name for name, _ in (subject.weights if part == subject.weights_name else subject.select(part).tensors())]


def _prefix_of(subject: Subject, part: str) -> str:
    """Empty where `module` has siblings with no weights, such as a loss: DataParallel has only the one child."""
    prefix = wrapper_prefix(_names(subject, part))
    modules = metadata_of(subject.select(part).contents()) or {}
    has_siblings = any(path and str(path).partition(".")[0] != "module" for path in modules)
    # Keys that were given a prefix by hand keep the paths that they had.
    return "" if prefix.startswith("module.") and "module" in modules and has_siblings else prefix


def _stripping(subject: Subject, part: str, prefix: str) -> str:
    return f"{snippets.load_weights(subject, part)}\n{snippets.rename_every_key(prefix)}"


def _prefixed(subject: Subject, prefix: str, fix: Fix | None, snippet: str) -> Finding:
    wrappers = [wrapper for part, wrapper in _WRAPPERS.items() if part in prefix.split(".")]
    message = f"Every key starts with {prefix!r}, from {' and '.join(wrappers)}, so an unwrapped model matches none."
    advice = "Strip the prefix. With strict=False, nothing would load and nothing would say so."
    keys = [dotted(subject.weights_name, name) for name, _ in subject.weights]
    return finding("wrapper-prefix", WARNING, message, keys, advice, fix, title=_PREFIXED, snippet=snippet)


def _averaged(subject: Subject, names: list[str]) -> Finding:
    inside = subject.weights_name
    message = (
        "The keys are an AveragedModel's: n_averaged, and the weights under 'module.'. A plain model matches none."
    )
    advice = "Load them into an AveragedModel, or strip the prefix and leave out n_averaged."
    repairs = Repairs(select=inside, state_dict=True, rename=(("^n_averaged$", None), (r"^module\.", "")))
    fix, snippet = Fix("Strip the Prefix", repairs), f"{_stripping(subject, inside, 'module.')}\n{_UNAVERAGE}"
    keys = [dotted(inside, name) for name in names]
    return finding("wrapper-prefix", NOTE, message, keys, advice, fix, title=_PREFIXED, snippet=snippet)


def _compiled_inside(subject: Subject, names: list[str], compiled: list[str]) -> Finding:
    inside = subject.weights_name
    message = (
        f"{counted(len(compiled), 'key')} with {_COMPILED!r} inside came from torch.compile on a part of the model."
    )
    # A model may keep a part both as it is and compiled.
    would_collide = len({name.replace(_COMPILED, "") for name in names}) < len(names)
    repairs = Repairs(state_dict=True, rename=((r"_orig_mod\.", ""),))
    return finding(
        "wrapper-prefix",
        WARNING,
        message,
        [dotted(inside, name) for name in compiled],
        "Compile the same part before loading, or take that out of the keys.",
        None if would_collide else Fix("Rename the Keys", repairs),
        title="Part of the model was compiled",
        snippet=f"{snippets.load_weights(subject, inside)}\n{_UNCOMPILE}",
    )


def _of_the_weights(subject: Subject) -> Iterator[Finding]:
    inside, names = subject.weights_name, _names(subject, subject.weights_name)
    prefix = _prefix_of(subject, inside)
    if prefix:
        label = "Keep the Weights, Without the Prefix" if inside else "Strip the Prefix"
        fix = Fix(label, Repairs(strip_prefix=prefix, select=inside, state_dict=True))
        yield _prefixed(subject, prefix, fix, _stripping(subject, inside, prefix))
    elif "n_averaged" in names and wrapper_prefix([n for n in names if n != "n_averaged"]).startswith("module."):
        yield _averaged(subject, names)
    if compiled := [name for name in names if _COMPILED in name.removeprefix(prefix)]:
        yield _compiled_inside(subject, names, compiled)


def _of_other_models(subject: Subject) -> Iterator[Finding]:
    # Finding a part by its name takes a pass over its siblings, of which a list of records has thousands.
    if not any(prefix in name for name, _ in subject.checkpoint.tensors for prefix in WRAPPER_PREFIXES):
        return
    for part in subject.parts:
        is_another = part.role in ("model", "EMA") and part.name not in ("", subject.weights_name)
        if is_another and (prefix := _prefix_of(subject, part.name)):
            yield finding(
                "wrapper-prefix",
                WARNING,
                f"Every key under {part.name!r} starts with {prefix!r}, so an unwrapped model matches none.",
                [part.name],
                "Strip the prefix.",
                Fix("Strip the Prefix", Repairs(strip_prefix=prefix)),
                title=_PREFIXED,
                snippet=_stripping(subject, part.name, prefix),
            )


def _in_the_way(subject: Subject, fit: Fit) -> Iterator[Finding]:
    """Names the wrapper whose prefix the model does not have. Its cure is that of the keys."""
    prefix = _prefix_of(subject, fit.part)
    if prefix and fit.stripped_prefix.startswith(prefix):
        yield _prefixed(subject, prefix, key_cure.fix_for(subject, fit), key_cure.snippet_for(subject, fit))


def find(subject: Subject) -> Iterator[Finding]:
    if not has_usable_names(subject):
        return
    if subject.fit:
        yield from _in_the_way(subject, subject.fit)
    else:
        yield from _of_the_weights(subject)
        yield from _of_other_models(subject)
