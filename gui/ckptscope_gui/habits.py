"""The choices that carry over from one file to the next, until the window closes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, get_args

from ckptscope.loading.results import LoadOptions

PageName = Literal["Overview", "Memory", "Tensor", "Findings", "Diff"]
# The ways in which the Memory page shows one run.
Aspect = Literal["By step", "By time", "Numbers", "Code", "Findings", "Output", "Notes"]
ASPECTS: tuple[Aspect, ...] = get_args(Aspect)
SCRIPT_ASPECTS: tuple[Aspect, ...] = ("Findings", "Output")
DEFAULT_STRATEGY = "cpu-then-move"


@dataclass
class Habits:
    """What the user chose last. A new document and its panes start from these, and then keep their own."""

    options: LoadOptions = field(default_factory=LoadOptions)
    check_on: str | None = None
    target: str = "cpu"
    strategy: str = DEFAULT_STRATEGY
    # For each target that lists several devices, the sizes that its GPUs were given.
    gpu_sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    typed_code: str = ""
    # The strategies that Compare leaves out.
    unticked: frozenset[str] = frozenset()
