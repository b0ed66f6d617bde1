"""What would make a model fit, when the GPUs cannot hold it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from ckptscope.base.text import counted, format_bytes, listed, shorten
from ckptscope.loading.spreading import Spread, Spreader
from ckptscope.model.devices import kind_of

ON_TOP = "Activations and caches come on top of the weights."
_HALF = "bfloat16"
_MOST_GPUS = 64
# A quantized model has a few floats too, which are its scales.
_WORTH_CASTING = 0.85


def _weight(spread: Spread) -> int:
    return sum(share.weights_bytes for share in spread.shares.values())


def _with_more_gpus(spreader: Spreader, sizes: Mapping[str, int], dtype: str, weight: int) -> list[str] | None:
    """The fewest GPUs that hold it all, where each new one is like the largest. None if no number will do."""
    largest, kind = max(sizes.values()), kind_of(next(iter(sizes)))
    unused = (name for index in itertools.count() if (name := f"{kind}:{index}") not in sizes)
    more = dict(sizes)
    while len(more) < _MOST_GPUS:
        more[next(unused)] = largest
        if sum(more.values()) < weight:
            continue
        spread = spreader.spread(list(more), more, dtype)
        if not spread.spills:
            return list(more)
        if not spread.blocks[list(more)[-1]]:
            # What is left is too large even for an empty one.
            break
    return None


def _of_a_smaller_dtype(spreader: Spreader, sizes: Mapping[str, int], weight: int) -> str:
    halved = spreader.spread(list(sizes), sizes, _HALF)
    if _weight(halved) > _WORTH_CASTING * weight:
        return "The weights are already in a small dtype; only quantizing would shrink them further."
    takes = f"In {_HALF} the weights take {format_bytes(_weight(halved))}"
    if not halved.spills:
        return f"{takes}, and would fit (--dtype {_HALF})."
    if kind_of(next(iter(sizes))) != "mps" and (gpus := _with_more_gpus(spreader, sizes, _HALF, _weight(halved))):
        return f"{takes}, and would need {counted(len(gpus), 'GPU')} (--dtype {_HALF})."
    return f"{takes}, which is still too much."


def _of_more_gpus(spreader: Spreader, sizes: Mapping[str, int], dtype: str, weight: int) -> str:
    size = format_bytes(max(sizes.values()))
    gpus = _with_more_gpus(spreader, sizes, dtype, weight)
    if gpus is None:
        return f"More GPUs of {size} would not do; it needs larger ones."
    if len(set(sizes.values())) == 1:
        which = f"{counted(len(gpus), 'GPU')} of {size}"
    else:
        which = f"{counted(len(gpus), 'GPU')}, adding {len(gpus) - len(sizes)} of {size}"
    option = ",".join(gpus if len(gpus) <= 8 else [*gpus[:2], "...", gpus[-1]])
    return f"It would fit on {which} (--device {option})."


def _on_the_host(spread: Spread) -> str:
    keys = [key for block in spread.blocks["cpu"] for key in block.keys]
    names = listed(keys) if len(keys) <= 3 else f"{len(keys):,} modules, from {shorten(keys[0])} to {shorten(keys[-1])}"
    return f"{format_bytes(spread.shares['cpu'].weights_bytes)} on the host ({names})"


def what_would_fit(spreader: Spreader, sizes: Mapping[str, int], dtype: str, *, may_spill: bool) -> tuple[str, ...]:
    """Sentences, or none if GPUs of these `sizes` hold the weights. `may_spill` says that the host takes the rest."""
    spread = spreader.spread(list(sizes), sizes, dtype)
    if not spread.spills:
        return ()
    weight, gpu = _weight(spread), next(iter(sizes))
    advice = [_of_a_smaller_dtype(spreader, sizes, weight)]
    # An Apple GPU has no memory but the host's, and no second.
    if kind_of(gpu) != "mps":
        advice.append(_of_more_gpus(spreader, sizes, dtype, weight))
        if not may_spill and spread.blocks[gpu]:
            advice.append(f"Or leave {_on_the_host(spread)}, with --device {gpu},cpu.")
    if may_spill:
        advice.insert(0, f"Not all of it fits, so the plan leaves {_on_the_host(spread)}.")
    return (*advice, ON_TOP)
