"""One module a load strategy.

A module has `ORDER`, `NAME`, `TITLE`, and `steps(setting)`, which returns the steps or raises
`NotApplicable`. The same steps are shown, predicted and, in the worker, run.
"""

from __future__ import annotations

from types import ModuleType

from ckptscope import discovery
from ckptscope.errors import UsageError


def all_strategies() -> dict[str, ModuleType]:
    return {module.NAME: module for module in discovery.modules("ckptscope.strategies")}


def strategy(name: str) -> ModuleType:
    known = all_strategies()
    if name not in known:
        raise UsageError(f"There is no strategy {name!r}; choose from {', '.join(known)}.")
    return known[name]
