"""Runs every rule, and gives one verdict."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from ckptscope.base import discovery
from ckptscope.base.errors import Failure, Unreadable, UsageError
from ckptscope.base.jobs import Job
from ckptscope.base.text import counted
from ckptscope.findings import snippets
from ckptscope.findings.model import ERROR, NOTE, WARNING, CheckOptions, Finding, Report
from ckptscope.findings.rules import devices
from ckptscope.findings.subject import Subject
from ckptscope.loading.results import Machine
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.repairs import Fix, Repairs

_SEVERITIES = (ERROR, WARNING, NOTE)
# Unless a finding says that it stops the load, these load without complaint, and are wrong afterwards.
_SILENT = (
    "corrupt",
    "device-missing",
    "baked-device",
    "non-finite",
    "unregistered-tensor",
    "empty-weights",
    "partial-shard",
    "zero-filled",
)
_ABOUT_KEYS = ("missing-key", "unexpected-key", "shape-mismatch", "quantized-weights", "load-refused")
_PLAIN_CALLS = {"torch": "torch.load", "pickle": "torch.load", "safetensors": "torch.load"}


def unreadable_report(error: Unreadable, name: str) -> Report:
    found = Finding(error.code, ERROR, str(error), name, title="The file cannot be read", stops_load=True)
    verdict = f"Cannot be read. {error}"
    return Report(verdict, ERROR, (found,), error=Failure.of(error), headline="Cannot be read", cause=str(error))


def _combined_fix(findings: list[Finding]) -> Fix | None:
    fixes = [found.fix for found in findings if found.fix and found.severity != NOTE]
    if not any(fix.needs_export for fix in fixes):
        return fixes[0] if fixes else None
    # An export has the weights alone, so it cures no companion.
    fixes = [found.fix for found in findings if found.fix and found.severity != NOTE and not found.companion]
    # A note about keys asks for no copy, but one that is made anyway should load strictly.
    of_notes = [
        f.fix for f in findings if f.fix and f.severity == NOTE and f.code in ("unexpected-key", "tied-weights")
    ]
    repairs = functools.reduce(Repairs.merged, (fix.repairs for fix in (*fixes, *of_notes)))
    return Fix(fixes[0].label if len({fix.label for fix in fixes}) == 1 else "Fix and Save", repairs)


def _is_cured(found: Finding, combined: Fix | None) -> bool:
    if found.fix is None or combined is None:
        return False
    return not (found.companion and combined.needs_export)


def _silent_codes(subject: Subject) -> tuple[str, ...]:
    """from_pretrained, unlike load_state_dict, only warns of keys that it lacks or leaves out."""
    return (*_SILENT, "missing-key", "unexpected-key") if subject.pretrained_fit else _SILENT


def _verdict(subject: Subject, findings: list[Finding], place: str) -> str:
    errors = [found for found in findings if found.severity == ERROR]
    if errors:
        loud = [found for found in errors if found.stops_load or found.code not in _silent_codes(subject)]
        more = f" ({counted(len(errors) - 1, 'more error')})" if len(errors) > 1 else ""
        start = f"Will not load {place}" if loud else f"Loads {place}, but will not work"
        return f"{start}. {(loud or errors)[0].message}{more}"
    if unknown := [found for found in findings if found.code == "device-missing"]:
        return f"May not load {place}. {unknown[0].message}"
    if findings and findings[0].severity == WARNING:
        return f"Should load {place}, with a catch. {findings[0].message}"
    return f"Nothing found that would stop it loading {place}."


def _headline(subject: Subject, findings: list[Finding], place: str) -> tuple[str, str]:
    """What fails first, and why."""
    errors = [found for found in findings if found.severity == ERROR]
    if stopping := [found for found in errors if found.stops_load]:
        if file := stopping[0].companion:
            return f"Plain torch.load of {file} fails {place}", stopping[0].message
        container = subject.checkpoint.container
        call = container.own_loader or _PLAIN_CALLS.get(container.loader or "")
        gpu = devices.unusable_gpu(subject) if stopping[0].code == "device-missing" else ""
        cause = gpu or stopping[0].message
        return f"Plain {call} fails {place}" if call else f"Will not load {place}", cause
    if errors and errors[0].code == "dangerous-call":
        return "Not safe to load", errors[0].message
    if mismatches := [
        found for found in errors if found.code in _ABOUT_KEYS and found.code not in _silent_codes(subject)
    ]:
        return "from_pretrained fails" if subject.pretrained_fit else "load_state_dict fails", mismatches[0].message
    if errors:
        return f"Loads {place}, but will not work", errors[0].message
    headline, _, cause = _verdict(subject, findings, place).partition(". ")
    return headline.removesuffix("."), cause


def _completed(subject: Subject, findings: list[Finding]) -> list[Finding]:
    """Turns a remap into an export where the format has none, decodes what torch cannot hold, and adds the code."""
    is_remappable, needs_decoding = not subject.checkpoint.why_not_remappable(), subject.checkpoint.needs_decoding
    snippet_for = functools.cache(functools.partial(snippets.for_fix, subject))
    completed = []
    for found in findings:
        if (fix := found.fix) is None:
            completed.append(found)
            continue
        if not fix.needs_export and not is_remappable:
            fix = replace(fix, label="Export the Weights", needs_export=True)
        if needs_decoding:
            fix = replace(fix, repairs=replace(fix.repairs, dequantize=True))
        completed.append(replace(found, fix=fix, snippet=found.snippet or snippet_for(fix)))
    return completed


def check(
    checkpoint: Checkpoint,
    options: CheckOptions,
    machine: Callable[[], Machine],
    job: Job,
    against: Checkpoint | None = None,
) -> Report:
    """`machine` is called only if the answer depends on this machine's devices. `against` is that file, if open."""
    if options.model and options.against:
        raise UsageError("Give either --model or --against, not both.")
    subject = Subject(checkpoint, options, machine, job, against)
    findings = [found for rule in discovery.modules("ckptscope.findings.rules") for found in rule.find(subject)]
    findings = _completed(subject, findings)
    findings.sort(key=lambda found: _SEVERITIES.index(found.severity))
    place = "here" if options.on is None else "on a CPU-only machine" if options.on == "cpu" else f"on {options.on}"
    severity = findings[0].severity if findings else NOTE
    headline, cause = _headline(subject, findings, place)
    fix = _combined_fix(findings)
    unfixed = [found.code for found in findings if found.severity == ERROR and not _is_cured(found, fix)]
    return Report(
        _verdict(subject, findings, place),
        severity,
        tuple(findings),
        fix,
        headline=headline,
        cause=cause,
        map_location_line=devices.map_location_line(subject),
        fix_arguments=tuple(fix.repairs.arguments()) if fix else (),
        unfixed=tuple(dict.fromkeys(unfixed)),
    )
