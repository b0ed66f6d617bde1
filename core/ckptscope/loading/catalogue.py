"""The load strategies, found by name in `ckptscope.strategies`."""

from __future__ import annotations

from types import ModuleType

from ckptscope.base import discovery
from ckptscope.base.errors import UsageError


def all_strategies() -> dict[str, ModuleType]:
    return {module.NAME: module for module in discovery.modules("ckptscope.strategies")}


def general_strategies() -> dict[str, ModuleType]:
    """Those that concern any file. One that `NEEDS_CONFIG` goes unmentioned where there is no config.json."""
    return {name: module for name, module in all_strategies().items() if not getattr(module, "NEEDS_CONFIG", False)}


def strategy(name: str) -> ModuleType:
    known = all_strategies()
    if name not in known:
        raise UsageError(f"There is no strategy {name!r}; choose from {', '.join(known)}.")
    return known[name]


def explanation(name: str) -> str:
    """One line on how a strategy works. Empty if it gives none, or is not one of this installation's."""
    return str(getattr(all_strategies().get(name), "EXPLANATION", ""))
