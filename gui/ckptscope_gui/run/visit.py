"""A checkpoint of a run in a workspace, with the way to its neighbours and back to the run."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QWidget

from ckptscope.runs import wording
from ckptscope.runs.results import RunCheckpoint
from ckptscope_gui.actions import Actions
from ckptscope_gui.run.followed import FollowedRun
from ckptscope_gui.widgets import OneLine, row

if TYPE_CHECKING:
    from ckptscope_gui.workspace import Workspace


class Visit(QWidget):
    """The line above a workspace that shows one of a run's checkpoints. The workspace stays as the file changes."""

    def __init__(self, run: FollowedRun, checkpoint: RunCheckpoint, space: Workspace, actions: Actions) -> None:
        super().__init__()
        self.run, self.name, self._space = run, checkpoint.name, space
        # Where it stood, in case a trainer deletes it while it is open.
        self._earlier_names: set[str] = set()
        self.place = OneLine()
        self.previous_button = actions.button("previous_checkpoint", "‹ Previous")
        self.next_button = actions.button("next_checkpoint", "Next ›")
        self.run_button = actions.button("show_run", "Back to the Run")
        self.setLayout(row(self.run_button, self.previous_button, self.next_button, self.place, grow=self.place))
        run.changed.connect(self._describe)
        self._describe()

    def neighbour(self, by: int, of: str | None = None) -> RunCheckpoint | None:
        """The nearest whole checkpoint before (-1) or after (1) this one, or the one named."""
        checkpoints, name = self.run.history.checkpoints, of or self.name
        names = [each.name for each in checkpoints]
        if name in names:
            before, after = checkpoints[: names.index(name)], checkpoints[names.index(name) + 1 :]
        else:
            before = tuple(each for each in checkpoints if each.name in self._earlier_names)
            after = tuple(each for each in checkpoints if each.name not in self._earlier_names)
        return next((each for each in (after if by > 0 else reversed(before)) if each.state == "whole"), None)

    def step(self, by: int) -> None:
        """A diff against a checkpoint of the run moves along too."""
        space, checkpoint = self._space, self.neighbour(by)
        if checkpoint is None:
            return
        other = None
        if space.tabs.current == "Diff":
            against = next((each for each in self.run.history.checkpoints if each.location == space.diff.other), None)
            other = against and self.neighbour(by, of=against.name)
        key = space.diff.tree.current_key() if other else ""
        self.move_to(checkpoint, (lambda: space.show_diff(other.location, key)) if other else None)

    def move_to(self, checkpoint: RunCheckpoint, then: Callable[[], object] | None = None) -> None:
        document = self._space.document

        def arrived() -> None:
            if self.run.is_closed:
                return
            self.name = checkpoint.name
            self._describe()
            self._space.changed.emit()
            if then:
                then()

        if checkpoint.name == self.name and document.disk == "unchanged":
            arrived()
        elif document.may_lose_edits("Move On") and not document.is_closed:
            document.reload(arrived, checkpoint.location)

    def _describe(self) -> None:
        checkpoints = self.run.history.checkpoints
        at = next((at for at, each in enumerate(checkpoints) if each.name == self.name), None)
        if at is None:
            self.place.setText(f"  {self.name} is no longer in {self.run.name}")
            return
        self._earlier_names = {each.name for each in checkpoints[:at]}
        own = checkpoints[at]
        numbers = {"step": own.step, "epoch": own.epoch, own.loss_name: own.loss}
        facts = [f"{name} {wording.number_text(value)}" for name, value in numbers.items() if value is not None]
        self.place.setText(" · ".join([f"  {at + 1:,} of {len(checkpoints):,} in {self.run.name}", *facts]))
