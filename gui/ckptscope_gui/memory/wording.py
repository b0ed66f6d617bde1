"""The sentences of the Memory page that are made from a run's figures."""

from __future__ import annotations

import re

from ckptscope.base.text import format_bytes, printable
from ckptscope.loading.lessons import lesson
from ckptscope.loading.reports import cache_in_words
from ckptscope.loading.script_verdict import verdict_on
from ckptscope.loading.steps import READ_WEIGHTS, START_DEVICE
from ckptscope.loading.verdict import PREDICTED, flaws
from ckptscope_gui.memory.board import Board, Entry
from ckptscope_gui.memory.traces import Point, brief_bytes, brief_seconds
from ckptscope_gui.wording import without_flags

ASIDES = {
    START_DEVICE.name: "Starting the device costs every strategy the same, so its time and memory are not counted.",
    READ_WEIGHTS.name: "Every run ends by reading its weights on the host, so that mapping a file does not look free.",
}
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PHASES = {"starting": "Starting Python", "caching": "Readying the file cache", "checking": "Checking the weights"}


def not_run(entry: Entry) -> tuple[str, str]:
    return f"{entry.run.strategy} has not run.", "Your code runs only when you click Run."


def _against_the_best(entry: Entry) -> str:
    """What the best strategy took, for the user to hold their own figures against."""
    best, comparison = entry.group.best, entry.group.comparison
    if best is None:
        return "Compare shows what the usual ways of loading cost." if entry.group.key and comparison.file else ""
    cost = f"{brief_seconds(best.run.seconds or 0)}, {brief_bytes(best.run.peak_host_bytes)} on the host"
    if comparison.gpus:
        cost += f" and {brief_bytes(best.run.peak_device_bytes)} on the GPU{'s' if len(comparison.gpus) > 1 else ''}"
    return f"For comparison, {best.run.strategy} took {cost}."


def verdict_of(entry: Entry) -> tuple[str, str]:
    """The verdict's headline, and what follows it. The advice has a place of its own."""
    group = entry.group
    if entry.script:
        return verdict_on(entry.run), _against_the_best(entry)
    verdict = group.comparison.verdict.removesuffix(" ".join(group.comparison.advice)).rstrip()
    verdict = without_flags(verdict).removeprefix(PREDICTED)
    first, stop, rest = verdict.partition(". ")
    headline = f"{PREDICTED if group.comparison.predicted else ''}{first}{stop}".strip()
    if len(group.entries) == 1 and group.entries[0].run.status != "done":
        rest = ""  # It stands under the run's name.
    if group.key is None:
        rest = f"{rest} ({group.remark[:1].upper()}{group.remark[1:]}.)".strip()
    return headline, rest


def _on_each_gpu(entry: Entry, point: Point) -> list[str]:
    return [f"{gpu} {format_bytes(point.on(gpu).gpu)}" for gpu in entry.gpus]


def live_line(board: Board) -> str:
    """Which run is under way, what it is doing, and what it holds now."""
    if not (entry := board.running):
        return "Getting ready…" if not board.batch else "Finishing…"
    parts = [entry.run.strategy, _PHASES.get(entry.phase) or entry.running_step]
    if len(board.batch) > 1:
        parts.insert(0, f"{board.batch.index(entry) + 1} of {len(board.batch)}")
    if points := entry.trace.points:
        parts.append(f"host {format_bytes(points[-1].host)}")
        if len(entry.gpus) > 1:
            parts += _on_each_gpu(entry, points[-1])
        elif entry.uses_gpu:
            parts.append(f"GPU {format_bytes(points[-1].gpu)}")
    return " · ".join(filter(None, parts))


def _script_lesson(entry: Entry) -> str:
    """Why it stopped, or else its first finding."""
    run = entry.run
    if run.message or not run.findings:
        return without_flags(run.message or " ".join(run.notes))
    return run.findings[0].message


def lesson_of(entry: Entry) -> str:
    if entry.script:
        return _script_lesson(entry)
    said = lesson(entry.run, entry.group.comparison)
    if entry.origin == "skipped":
        said = f"Skipped, since it is not expected to fit. {said}"
    return without_flags(" ".join(filter(None, (said, *flaws(entry.run)))))


def title_of(entry: Entry) -> str:
    if entry.run.script and entry.run.script.path:
        return f"{entry.run.title}: {entry.run.script.path}"
    return f"{entry.run.title} (needs {entry.run.needs})" if entry.run.needs else entry.run.title


def facts_of(entry: Entry) -> str:
    """The conditions that the run was made in."""
    run, comparison = entry.run, entry.group.comparison
    weights = f"{format_bytes(comparison.weights_bytes)} of weights"
    facts = [f"{weights} in {comparison.weights}" if comparison.weights else weights]
    if entry.script:
        facts = [] if entry.origin == "unrun" else ["imports, and lines that cost nothing, are left out"]
    if entry.is_predicted:
        facts.append("predicted from the tensors' sizes, not measured")
    if run.cache:
        facts += [cache_in_words(run), f"torch {run.torch}"]
    if len(times := run.repeat_seconds) > 1:
        facts.append(f"median of {len(times)}, ±{brief_seconds((max(times) - min(times)) / 2)}")
    if not entry.script and (run.device_to_host_bytes or 0) > comparison.weights_bytes:
        facts.append("a tied weight is copied once for each name")
    if run.fingerprint and comparison.same_weights and sum(1 for each in comparison.runs if each.fingerprint) > 1:
        facts.append("all finished runs end with the same weights")
    return " · ".join(facts)


def readout(entry: Entry, point: Point) -> str:
    """The figures under the mouse."""
    figures = [f"host {format_bytes(point.host)}", f"mapped {format_bytes(point.mapped)}"]
    if len(entry.gpus) > 1:
        figures += _on_each_gpu(entry, point)
    elif entry.trace.uses_gpu:
        figures += [f"GPU {format_bytes(point.gpu)}", f"reserved {format_bytes(point.reserved)}"]
    when = "Predicted" if entry.is_predicted else f"At {brief_seconds(point.time)}"
    return f"{when}: {', '.join(figures)}"


def as_on_a_terminal(output: str) -> str:
    """Without colours, and with only the last state of a line that a progress bar keeps writing over."""
    lines = _TERMINAL_CODES.sub("", output).expandtabs().split("\n")
    return "\n".join(printable(line.rstrip("\r").rpartition("\r")[2]) for line in lines)


def notes_of(entry: Entry) -> str:
    run, comparison = entry.run, entry.group.comparison
    left_out = [f"{name} was left out. {why}" for name, why in (comparison.skipped or {}).items()]
    lines = (run.message, run.details, *run.notes, *comparison.notes, *left_out, comparison.hardware)
    return without_flags("\n".join(filter(None, lines)))
