"""The runs that the Memory page has gathered, grouped by target. It knows nothing of Qt."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ckptscope.base.text import natural_key
from ckptscope.loading.catalogue import all_strategies
from ckptscope.loading.forecast import Forecast
from ckptscope.loading.results import Comparison, Phase, Run, RunUpdate
from ckptscope.loading.script import Script, free_name, kept_output
from ckptscope.loading.tracing.results import ScriptOutput
from ckptscope.loading.verdict import judged
from ckptscope_gui.memory.traces import Trace, fullest_gpu_peak, trace_of

# A skipped run was to be measured, and shows the prediction that kept it from running.
# The user's own code is unrun until they click Run.
Origin = Literal["waiting", "measured", "predicted", "skipped", "unrun"]


def _still_skipped(comparisons: Sequence[Comparison], runs: Sequence[Run]) -> dict[str, str]:
    """The newest reason for each strategy that was left out, and has no run after all."""
    ran = {run.strategy for run in runs}
    return {name: why for each in comparisons for name, why in (each.skipped or {}).items() if name not in ran}


@dataclass(eq=False)
class Entry:
    """One row. `expected` is the prediction for a run that is measured, which lists its steps before they run."""

    group: Group
    run: Run
    origin: Origin
    expected: Run | None = None
    phase: Phase = "starting"
    running_step: str = ""
    trace: Trace = field(init=False)

    def __post_init__(self) -> None:
        self.set_run(self.run)

    def set_run(self, run: Run) -> None:
        self.run, self.trace = run, trace_of(run, self.running_step)

    @property
    def is_predicted(self) -> bool:
        return self.origin in ("predicted", "skipped")

    @property
    def script(self) -> Script | None:
        """The user's code, if that is what the row is. A saved row's path is not trusted to hold what it shows."""
        script = self.run.script
        return replace(script, path="", is_edited=False) if script and self.group.is_saved else script

    @property
    def is_pending(self) -> bool:
        return self.run.status == "running"

    @property
    def gpus(self) -> list[str]:
        """The GPUs that it was aimed at, and any other that it used."""
        return sorted({*self.group.comparison.gpus, *self.trace.gpus}, key=natural_key)

    @property
    def uses_gpu(self) -> bool:
        return self.group.comparison.uses_gpu or self.trace.uses_gpu

    def room_on(self, device: str) -> int | None:
        """The bytes that a GPU had free for this run, or was taken to have."""
        comparison = self.group.comparison
        for run in filter(None, (self.run, self.expected)):
            if device in run.devices and run.devices[device].free_bytes is not None:
                return run.devices[device].free_bytes
        if comparison.plan and device in comparison.plan.shares:
            return comparison.plan.shares[device].size_bytes
        return comparison.device_free_bytes if comparison.gpus == (device,) else None

    @property
    def most_bytes(self) -> int:
        """The room that its curves need. Until it ends the prediction counts too, so that scales hold still."""
        if self.is_pending and self.expected:
            foreseen = (self.expected.peak_host_bytes, fullest_gpu_peak(self.expected))
            return max(self.trace.most_bytes, *(peak or 0 for peak in foreseen))
        return self.trace.most_bytes


@dataclass(eq=False)
class Group:
    """Runs that can be held against each other: of the same weights and model, to one target.

    New runs join the group that has their `key`; with None it takes no more. `remark` says why.
    """

    key: Hashable | None
    comparison: Comparison
    model_seen: bool = False
    remark: str = ""
    entries: list[Entry] = field(default_factory=list)
    is_saved: bool = False

    @property
    def title(self) -> str:
        comparison = self.comparison
        target = f"Predicted for {comparison.device}" if comparison.predicted else f"To {comparison.device}"
        weights = comparison.weights and f"the weights under {comparison.weights}"
        if not comparison.file:
            target = "My code"
        dtype = comparison.dtype and f"as {comparison.dtype}"
        return " · ".join(filter(None, (target, dtype, weights, self.remark)))

    def newest(self, strategy: str | None) -> Entry | None:
        """The run that the verdict means by this name."""
        runs = [entry for entry in self.entries if entry.run.strategy == strategy]
        ended = [
            entry for entry in runs if entry.origin != "skipped" and entry.run.status not in ("running", "cancelled")
        ]
        return next(reversed(ended or runs), None)

    @property
    def best(self) -> Entry | None:
        return self.newest(self.comparison.recommended_plain or self.comparison.recommended)

    def judge(self, latest: Comparison) -> None:
        """Gives a verdict on all the runs that have ended. `latest` brings the notes of the newest."""
        runs = tuple(entry.run for entry in self.entries if entry.origin == "measured" and not entry.is_pending)
        merged = replace(
            latest,
            runs=runs,
            skipped=_still_skipped([self.comparison, latest], runs),
            notes=tuple(dict.fromkeys((*self.comparison.notes, *latest.notes))),
        )
        self.comparison = judged(merged, model_seen=self.model_seen)


class Board:
    """`batch` holds the rows of the Load or Compare that is under way, in the order that they run.

    `unrun` holds the user's code that has not run, and so belongs to no target yet.
    """

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.batch: list[Entry] = []
        self.unrun = Group(None, Comparison("", "cpu", "", 0, (), ""), remark="not run")

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in (*self.groups, self.unrun) for entry in group.entries]

    @property
    def script_names(self) -> set[str]:
        return {entry.run.strategy for entry in self.entries if entry.script}

    @property
    def running(self) -> Entry | None:
        return next((entry for entry in self.batch if entry.is_pending), None)

    def _group(self, comparison: Comparison, model: str | None) -> Group:
        # Runs that followed different plans cannot be held against each other. A prediction replaces the last.
        placement = tuple(comparison.plan.device_map.items()) if comparison.plan and not comparison.predicted else ()
        key = (comparison.device, comparison.predicted, comparison.weights, model, comparison.dtype, placement)
        for group in self.groups:
            if group.key == key:
                return group
        self.groups.append(Group(key, comparison, model_seen=bool(model), remark=model or ""))
        return self.groups[-1]

    def add_prediction(self, prediction: Comparison, model: str | None) -> Group:
        """Joins the earlier predictions for that target, unless the GPU's size has changed since."""
        group = self._group(prediction, model)
        joined = [prediction]
        earlier = group.comparison
        if earlier.device_free_bytes == prediction.device_free_bytes and earlier.plan == prediction.plan:
            joined.insert(0, earlier)
        runs = tuple({run.strategy: run for each in joined for run in each.runs}.values())
        merged = replace(prediction, runs=runs, skipped=_still_skipped(joined, runs))
        group.comparison = judged(merged, model_seen=False)
        group.entries = [Entry(group, run, "predicted") for run in runs]
        return group

    def add_saved(self, saved: Comparison) -> Group:
        group = Group(None, saved, remark=f"saved comparison of {saved.file or 'a script'}", is_saved=True)
        group.entries = [Entry(group, run, "predicted" if saved.predicted else "measured") for run in saved.runs]
        self.groups.append(group)
        return group

    def add_script(self, script: Script) -> Entry:
        """Adds a row that is not run, unless there is one for just this code. It never takes a strategy's name."""
        script = replace(script, name=free_name(script.name, all_strategies()))
        for entry in self.unrun.entries:
            if entry.script == script:
                return entry
        run = Run(script.name, script.title, "cancelled", code=script.source, script=script)
        self.unrun.entries.append(Entry(self.unrun, run, "unrun"))
        return self.unrun.entries[-1]

    def begin_script(self, setting: Comparison, model: str | None, unrun: Entry) -> None:
        """Moves a script's row to the group of the target that it is about to run for."""
        self._remove([unrun])
        group = self._measured_group(setting, model)
        group.entries.append(Entry(group, replace(unrun.run, status="running"), "waiting"))
        self.batch.append(group.entries[-1])

    def remove(self, entry: Entry) -> None:
        """Forgets one row, and judges its group without it."""
        self._remove([entry])
        if entry.origin == "measured" and entry.group in self.groups:
            entry.group.judge(entry.group.comparison)

    def _keep_code_of(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry.script and not entry.group.is_saved:
                self.add_script(entry.script)

    def clear(self) -> None:
        """Forgets every run. The user's code stays, as not run."""
        self._keep_code_of([entry for group in self.groups for entry in group.entries])
        self.groups, self.batch = [], []

    def _measured_group(self, prediction: Comparison, model: str | None) -> Group:
        blank = replace(
            prediction, runs=(), predicted=False, verdict="", notes=(), recommended=None, recommended_plain=None
        )
        group = self._group(blank, model)
        group.comparison = replace(
            group.comparison,
            device_free_bytes=prediction.device_free_bytes,
            plan=prediction.plan,
            advice=prediction.advice,
        )
        return group

    def begin(self, forecast: Forecast, model: str | None, *, skip_unfit: bool) -> None:
        """Adds a row for each strategy that is about to run, or be skipped."""
        prediction = forecast.prediction
        group = self._measured_group(prediction, model)
        names = {run.strategy for run in prediction.runs}
        group.entries = [e for e in group.entries if e.origin != "skipped" or e.run.strategy not in names]
        for run in prediction.runs:
            if skip_unfit and run in forecast.unfit:
                group.entries.append(Entry(group, run, "skipped"))
            else:
                waiting = Run(run.strategy, run.title, "running", code=run.code, needs_ckptscope=run.needs_ckptscope)
                waiting = replace(waiting, needs_transformers=run.needs_transformers)
                group.entries.append(Entry(group, waiting, "waiting", expected=run))
                self.batch.append(group.entries[-1])

    def update(self, update: RunUpdate) -> None:
        if update.position >= len(self.batch):
            return
        entry, run = self.batch[update.position], update.run
        if entry.origin == "waiting" and run.status == "cancelled":
            return
        if not update.restarted:
            run = replace(run, samples=entry.run.samples + run.samples)
        if (script := entry.run.script) and not run.script:
            # These come once more with the last update, and not with each.
            run = replace(run, script=script, code=script.source, title=script.title, output=entry.run.output)
        entry.origin, entry.phase, entry.running_step = "measured", update.phase, update.step
        entry.set_run(run)

    def add_output(self, printed: ScriptOutput) -> None:
        if printed.position < len(self.batch):
            entry = self.batch[printed.position]
            entry.run = replace(entry.run, output=kept_output(entry.run.output + printed.text))

    def end_batch(self, result: Comparison | None = None) -> None:
        """Keeps what was measured. With no `result`, the run under way counts as cancelled."""
        batch, self.batch = self.batch, []
        waiting = [entry for entry in batch if entry.origin == "waiting"]
        self._keep_code_of(waiting)
        self._remove(waiting)
        ran = [entry for entry in batch if entry.origin == "measured"]
        for entry in ran:
            if entry.is_pending:
                entry.set_run(replace(entry.run, status="cancelled"))
        if ran:
            ran[0].group.judge(result or ran[0].group.comparison)

    def drop_batch(self) -> None:
        """Forgets the batch, whose figures cannot be trusted."""
        batch, self.batch = self.batch, []
        self._keep_code_of(batch)
        self._remove(batch)

    def drop_unmeasured(self) -> None:
        """Forgets the groups in which every run was skipped."""
        for group in list(self.groups):
            if all(entry.origin == "skipped" for entry in group.entries):
                self._remove(group.entries)

    def seal(self, remark: str) -> None:
        """Keeps the runs so far apart from those to come."""
        self.end_batch()
        for group in self.groups:
            if group.key is not None:
                group.key, group.remark = None, " · ".join(filter(None, (group.remark, remark)))

    def _remove(self, unwanted: list[Entry]) -> None:
        for group in (*self.groups, self.unrun):
            group.entries = [entry for entry in group.entries if entry not in unwanted]
        self.groups = [group for group in self.groups if group.entries]
