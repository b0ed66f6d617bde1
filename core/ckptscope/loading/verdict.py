"""Picks the strategy to recommend, and says the result in a few words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from ckptscope.base.text import format_bytes, format_seconds, listed
from ckptscope.loading.catalogue import general_strategies
from ckptscope.loading.results import Comparison, Run
from ckptscope.loading.script_verdict import verdict_on
from ckptscope.model.devices import gpus_of

# Peaks closer than this share of the weights count as equal, and time decides.
_SAME_PEAK = 0.15
# Sampling noise, or a loader's few staging buffers.
_SAME_HOST_BYTES = 24 << 20
# Below this, a second copy of the weights is lost in the noise.
SMALL_WEIGHTS_BYTES = 8 << 20
PREDICTED = "Predicted, not measured. "


def flaws(run: Run) -> list[str]:
    """What would surprise someone who used this run's model."""
    found = []
    if run.split_ties:
        names = run.split_ties[0]
        found.append(f"It splits tied parameters ({listed(names)}); tie them again after loading.")
    if run.left_on_meta:
        found.append(f"It leaves {listed(run.left_on_meta)} on meta, with no data; create them again after loading.")
    if run.not_in_file:
        found.append(f"The file has nothing for {listed(run.not_in_file)}; check the model and the selected weights.")
    # That is how every transformers model on a CPU is loaded, and a note says so.
    if run.file_backed and run.status == "done" and not run.needs_transformers:
        found.append("The model stays mapped to the file, so saving over that file destroys both; use another name.")
    return found


def usual_fingerprint(runs: Sequence[Run]) -> str:
    """The checksum that a sound run has. A plain `load_state_dict` sets it, where one ran."""
    measured = [run for run in runs if run.fingerprint]
    counts = Counter(run.fingerprint for run in [run for run in measured if not run.assigns] or measured)
    return counts.most_common(1)[0][0] if counts else ""


def _near_the_least(pool: list[Run], peak: Callable[[Run], int], margin: float) -> list[Run]:
    least = min(map(peak, pool), default=0)
    return [run for run in pool if peak(run) <= least + margin]


def _leanest(pool: list[Run], weights_bytes: int) -> list[Run]:
    """Those with the least device memory, and of them those with the least host memory."""
    margin = _SAME_PEAK * weights_bytes
    pool = _near_the_least(pool, lambda run: run.peak_device_bytes or 0, margin)
    return _near_the_least(pool, lambda run: run.peak_host_bytes or 0, max(margin, _SAME_HOST_BYTES))


def _on_target(runs: Sequence[Run], device: str) -> list[Run]:
    return [run for run in runs if run.status == "done" and run.is_on(device) and run.fits is not False]


def recommend(runs: Sequence[Run], device: str, weights_bytes: int, model_seen: bool) -> Run | None:
    """The fastest of the leanest sound runs. Only the user's own model can show that `assign=True` is sound."""
    usual = usual_fingerprint(runs)
    sound = [run for run in _on_target(runs, device) if run.fingerprint in ("", usual) and not flaws(run)]
    return min(
        _leanest(sound, weights_bytes),
        key=lambda run: (run.assigns and not model_seen, run.seconds or 0, run.peak_host_bytes or 0),
        default=None,
    )


def _passed_over(runs: Sequence[Run], best: Run, device: str, weights_bytes: int) -> str:
    """Why a run that looks better in the table is not the one."""
    leanest = _leanest(_on_target(runs, device), weights_bytes)
    for run in leanest if best not in leanest else ():
        reasons = {
            "splits tied parameters": run.split_ties,
            "leaves tensors on meta": run.left_on_meta,
            "stays mapped to the file": run.file_backed,
        }
        if reason := next((text for text, holds in reasons.items() if holds), None):
            return f"{run.strategy} needs less, but {reason}."
    return ""


def _joined(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _target_name(device: str) -> str:
    return _joined(device.split(","))


def _cost(run: Run, device: str) -> str:
    cost = f"{format_bytes(run.peak_host_bytes)} of host memory"
    gpus = dict.fromkeys([*gpus_of(device), *run.used_gpus])
    peaks = {gpu: run.devices[gpu].peak_bytes for gpu in gpus if gpu in run.devices}
    if not peaks and device != "cpu":
        # A run that an older release saved has only the total.
        peaks = {device: run.peak_device_bytes}
    cost = _joined([cost, *(f"{format_bytes(peak)} on {gpu}" for gpu, peak in peaks.items())])
    return cost if run.seconds is None else f"{format_seconds(run.seconds)}, peaking at {cost}"


def _of_one_unsound_run(run: Run, device: str) -> str:
    if run.status != "done":
        return f"{run.strategy}: {run.message or 'Cancelled.'}"
    if run.misplaced:
        return f"{run.strategy} leaves {listed(run.misplaced)} elsewhere than the plan says."
    if not run.is_on(device):
        return (
            f"{run.strategy} leaves the model on {run.model_device}, not {device}: load_state_dict never moves a model."
        )
    sentences = [f"{run.strategy}: {_cost(run, device)}.", *flaws(run)]
    if run.fits is False:
        sentences.append("It will not fit.")
    return " ".join(sentences)


def _why_none(runs: Sequence[Run], device: str, among: str, *, has_advice: bool) -> str:
    if any(run.status == "cancelled" for run in runs):
        return "Cancelled before a strategy could be recommended."
    if any(run.fits is False and run.status == "done" for run in runs) and not _on_target(runs, device):
        advice = "" if has_advice else "; use a larger device, or cast the weights to a smaller dtype"
        return f"No strategy fits the model on {_target_name(device)}{among}{advice}."
    return f"No strategy put a sound model on {_target_name(device)}{among}; each run says why."


def place_name(device: str | None) -> str:
    """A device as a sentence names it."""
    return "the CPU" if device == "cpu" else device or "no device"


def _stranded(runs: Sequence[Run], device: str) -> str:
    """A warning of the common mistake, if one of the runs shows it."""
    for run in runs:
        if run.strategy == "map-only" and run.status == "done" and run.model_device != device:
            return f"map-only leaves the model on {place_name(run.model_device)}."
    return ""


def _beside_plain(run: Run, plain: Run, device: str, weights_bytes: int, model_seen: bool) -> str:
    """How a strategy that needs more than torch does against the best in plain torch."""
    if recommend([plain, run], device, weights_bytes, model_seen) is not run:
        return f"{run.strategy} needs {run.needs}, and does no better."
    if plain not in _leanest([run, plain], weights_bytes):
        gain = "is leaner"
    elif run.seconds is not None and plain.seconds is not None and run.seconds < plain.seconds:
        gain = "is faster"
    else:
        gain = "does as well"
    return f"{run.strategy} {gain}, but needs {run.needs}."


def _best_in_plain_torch(runs: Sequence[Run], device: str, weights_bytes: int, model_seen: bool) -> Run | None:
    plain = [run for run in runs if not run.needs]
    return recommend(plain, device, weights_bytes, model_seen)


def verdict(
    runs: Sequence[Run],
    best: Run | None,
    device: str,
    weights_bytes: int,
    *,
    model_seen: bool = False,
    tried_all: bool = True,
    has_advice: bool = False,
) -> str:
    """The line above the table: which strategy to use, or why there is none."""
    too_small = ""
    if weights_bytes < SMALL_WEIGHTS_BYTES:
        too_small = f"At {format_bytes(weights_bytes)}, the weights are too small for the choice to matter."
    among = "" if tried_all else ", of those tried"
    if best is None:
        if len(runs) == 1:
            return _of_one_unsound_run(runs[0], device)
        return _why_none(runs, device, among, has_advice=has_advice)
    plain = _best_in_plain_torch(runs, device, weights_bytes, model_seen)
    if len(runs) == 1:
        sentences = [f"{best.strategy} puts the model on {_target_name(device)}: {_cost(best, device)}."]
        sentences += ["" if plain else f"It needs {best.needs}.", too_small]
    elif not tried_all and all(run.needs for run in runs):
        sentences = [f"The best of those tried is {best.strategy}, which needs {best.needs}."]
    elif plain is None and sum(not flaws(run) for run in _on_target(runs, device)) > 1:
        sentences = [f"Plain torch does not do it{among}. The best is {best.strategy}, which needs {best.needs}."]
    elif plain is None:
        sentences = [f"Only {best.strategy} does it{among}, and it needs {best.needs}."]
    elif too_small:
        sentences = [too_small, f"{plain.strategy} will do."]
    else:
        others = [run for run in runs if not run.needs]
        aided = [run for run in _on_target(runs, device) if run.needs]
        sentences = [
            f"Best in plain torch{among}: {plain.strategy}.",
            *(_beside_plain(run, plain, device, weights_bytes, model_seen) for run in aided),
            _passed_over(others, plain, device, weights_bytes),
        ]
    return " ".join(filter(None, [*sentences, _stranded(runs, device)]))


def judged(comparison: Comparison, *, model_seen: bool) -> Comparison:
    """The comparison with a verdict: on its strategies, and then on the newest run of each of the user's scripts."""
    strategies = tuple(run for run in comparison.runs if not run.script)
    scripts = {run.strategy: run for run in comparison.runs if run.script}
    ours = _judged_strategies(replace(comparison, runs=strategies), model_seen=model_seen)
    sentences = [ours.verdict] if strategies or not scripts else []
    sentences += map(verdict_on, scripts.values())
    return replace(ours, runs=comparison.runs, verdict=" ".join([*sentences, *comparison.advice]))


def _judged_strategies(comparison: Comparison, *, model_seen: bool) -> Comparison:
    """Of several runs of one strategy, the last that ended counts."""
    newest: dict[str, Run] = {}
    for run in comparison.runs:
        if run.status != "cancelled" or run.strategy not in newest:
            newest[run.strategy] = run
    runs, device, size = list(newest.values()), comparison.device, comparison.weights_bytes
    best = recommend(runs, device, size, model_seen)
    plain = _best_in_plain_torch(runs, device, size, model_seen)
    considered = {run.strategy for run in runs if run.status != "cancelled"} | set(comparison.skipped or ())
    tried_all, advice = considered >= set(general_strategies()), comparison.advice
    said = verdict(runs, best, device, size, model_seen=model_seen, tried_all=tried_all, has_advice=bool(advice))
    usual = usual_fingerprint(runs)
    return replace(
        comparison,
        verdict=PREDICTED + said if comparison.predicted else said,
        recommended=best.strategy if best else None,
        recommended_plain=plain.strategy if plain else None,
        same_weights=all(run.fingerprint in ("", usual) for run in runs) if usual else None,
    )
