"""Load, Compare and Predict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ckptscope.base.errors import Cancelled, CkptscopeError, DeviceMissing, UsageError
from ckptscope.base.text import parse_size
from ckptscope.loading.forecast import Forecast
from ckptscope.loading.results import Comparison, LoadOptions, Run, RunUpdate
from ckptscope.service import requests
from ckptscope_gui.banner import Banner
from ckptscope_gui.workspace import Workspace

_ANY_GPU = "cuda:0"


class LoadFlow:
    """From a Load, Compare or Predict command to the runs in a workspace's Memory page."""

    def __init__(self, space: Workspace, message: Banner) -> None:
        self._document, self._controls, self._tab = space.document, space.controls, space.memory
        self._space, self._message = space, message

    def load(self) -> None:
        if options := self._options(self._controls.strategy.currentData()):
            self._measure(options, skip_unfit=True)

    def compare(self) -> None:
        if options := self._options():
            self._measure(options, skip_unfit=True)

    def predict(self) -> None:
        if options := self._options():
            self._predict(replace(options, without=()))

    def predict_for_size(self) -> None:
        """Predicts for a GPU of the size that the Memory page names, whatever the target is."""
        document, shown = self._document, self._tab.comparison
        try:
            size = parse_size(self._tab.gpu_size)
            if size < 1 << 10:
                raise UsageError(f"{self._tab.gpu_size!r} has no unit; write it like 24 GiB or 512 MiB.")
        except UsageError as error:
            document.jobs.report(error)
            return
        self._tab.assumed_gpu_bytes = size
        options = self._options_for(shown.device if shown and shown.device != "cpu" else _ANY_GPU)
        self._predict(replace(options, gpu_memory=size, gpu_sizes=(), without=()))

    def with_plan(self, target: str, then: Callable[[Comparison], object]) -> None:
        """Hands `then` the plan that is shown for `target`; if none is, makes one and shows it first."""
        shown = self._tab.comparison
        if shown and self._tab.plan and shown.device == target:
            then(shown)
        else:
            self._predict(replace(self._options_for(target), without=()), then)

    def _options_for(self, device: str, *strategies: str) -> LoadOptions:
        unticked = tuple(sorted(self._document.connection.habits.unticked))
        return replace(self._document.options_for(device), strategies=strategies, without=unticked)

    def _options(self, *strategies: str) -> LoadOptions | None:
        """What the controls say, or None once the user has been told what is wrong with them."""
        try:
            return self._options_for(self._controls.target.device(), *strategies)
        except UsageError as error:
            self._document.jobs.report(error)
            return None

    def _predict(self, options: LoadOptions, on_planned: Callable[[Comparison], object] | None = None) -> None:
        def show(prediction: Comparison) -> None:
            self._tab.show_prediction(prediction, options.model)
            self._space.show_page("Memory")
            if on_planned and prediction.plan:
                on_planned(prediction)

        def failed(error: CkptscopeError) -> None:
            self._tab.finish_loading()
            self._document.jobs.report(error)

        self._message.hide()
        request = requests.Predict(self._document.file.handle, options)
        self._document.ask("load", request, show, label="Working out what will fit", on_error=failed)

    def _measure(self, options: LoadOptions, *, skip_unfit: bool) -> None:
        unfit: list[Run] = []

        def hear(event: object) -> None:
            if isinstance(event, RunUpdate):
                self._tab.update_run(event)
            elif isinstance(event, Forecast):
                unfit.extend(event.unfit if skip_unfit else ())
                self._tab.expect(event, options.model, skip_unfit=skip_unfit)

        def finished(comparison: Comparison) -> None:
            if comparison.predicted:
                self._tab.show_prediction(comparison, options.model)
            else:
                self._tab.finish_loading(comparison)
            if unfit:
                self._offer_to_run(unfit, options)

        def failed(error: CkptscopeError) -> None:
            if isinstance(error, DeviceMissing):
                self._predict(replace(options, gpu_memory=self._tab.assumed_gpu_bytes or options.gpu_memory))
            elif isinstance(error, Cancelled):
                self._tab.finish_loading()
            else:
                self._tab.fail_loading()
                self._document.jobs.report(error)

        self._message.hide()
        self._tab.start_loading()
        self._space.show_page("Memory")
        request = requests.Compare(self._document.file.handle, options, skip_unfit)
        self._document.ask("load", request, finished, label="Loading", on_event=hear, on_error=failed)

    def _offer_to_run(self, unfit: list[Run], options: LoadOptions) -> None:
        def run_anyway() -> None:
            # The user may have taken their trust back since.
            trust = options.trust and self._document.options.trust
            if not self._document.is_closed:
                self._measure(replace(options, strategies=names, trust=trust), skip_unfit=False)

        names = tuple(run.strategy for run in unfit)
        warning = f"Skipped as not expected to fit: {', '.join(names)}. {unfit[0].message}"
        self._message.say("warning", warning, "Run Anyway", run_anyway)
