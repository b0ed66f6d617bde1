"""One module a load strategy.

A module has `ORDER`, `NAME`, `TITLE`, and `steps(setting)`, which returns the steps or raises
`NotApplicable`. It may have a one-line `EXPLANATION`, and `NEEDS_CONFIG` if it is only for a Hugging Face folder.
The same steps are shown, predicted and, in the worker, run.
"""

from ckptscope.loading.catalogue import all_strategies, strategy

__all__ = ["all_strategies", "strategy"]
