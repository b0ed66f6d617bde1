"""Judges what became of each checkpoint that reached a GPU. It goes by storages alone, never by the code's text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from ckptscope.worker.trace_messages import Mistake, MistakeCode
from ckptscope.worker.tracing.ledger import Block, Load
from ckptscope.worker.tracing.models import Model, bytes_by_device

# An amount matters from this share of the weights, and from a MiB unless the model itself is tiny.
_SMALL_SHARE, _SMALL_BYTES = 0.02, 1 << 20
# Loading shard by shard, or tensor by tensor, holds less than this share twice.
_MOST_OF_IT = 0.6


@dataclass(frozen=True)
class Outcome:
    """How far the script got. Only once it `is_settled` can we say that it never did something.

    `mains` has the first and last moment of each function that the script's top level called.
    `starved` is the model that there was no room for, as it was moved or its checkpoint was read.
    """

    is_settled: bool = False
    is_out_of_memory: bool = False
    starved: Model | None = None
    mains: tuple[tuple[int, int], ...] = ()


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.size for block in blocks)


def _landed_size(blocks: Iterable[Block]) -> int:
    """Without the copies that were made of them on a device."""
    return _size(block for block in blocks if not block.origin or not block.origin.is_on_device)


def _most_at_once(first: Collection[Block], second: Collection[Block]) -> int:
    """The most bytes that both had alive at one time."""
    events = []
    for side, blocks in enumerate((first, second)):
        events += [(block.born, side, block.size) for block in blocks]
        events += [(block.death.tick, side, -block.size) for block in blocks if block.death]
    alive, most = [0, 0], 0
    for _, side, change in sorted(events):
        alive[side] += change
        most = max(most, min(alive))
    return most


class Judge:
    """Looks at the loads and the models as they are when it is made."""

    def __init__(self, models: list[Model], outcome: Outcome) -> None:
        self._models, self._outcome = models, outcome
        self._weights = max((model.size for model in models), default=0)
        self._in_use = {block for model in models for block in model.blocks}

    def _matters(self, size: int, load: Load) -> bool:
        weights = self._weights or _size(load.blocks)
        return size > 0 and size >= max(weights * _SMALL_SHARE, min(_SMALL_BYTES, weights / 2))

    def users(self, load: Load) -> list[Model]:
        """The models that it filled, or was about to, the largest first."""
        found = [model for model in self._models if load in model.loads]
        if load.has_failed and self._outcome.starved:
            found.append(self._outcome.starved)
        return sorted(found, key=lambda model: (model.size, not model.is_part_of_another), reverse=True)

    def _mistake(
        self, code: MistakeCode, load: Load, blocks: Collection[Block], size: int, used: int | None = None
    ) -> Iterator[Mistake]:
        """Nothing for a size that does not matter."""
        if not blocks or not self._matters(size, load):
            return
        places = Counter[tuple[str, int]]()
        for block in blocks:
            places[block.device, block.landed or load.statement] += block.size
        device, landed = places.most_common(1)[0][0]
        model = next(iter(self.users(load)), None)
        yield Mistake(
            code=code,
            size=size,
            device=device,
            landed=landed,
            used=used or (model.loads.get(load) if model else None),
            model=model.name if model else "",
            model_devices=model.last_gpus if model else (),
            is_assigned=model is not None and any(block in model.adopted for block in load.blocks),
        )

    def _round_trip(self, load: Load) -> Iterator[Mistake]:
        if returned := [block for block in load.blocks if block.bytes_sent_back]:
            largest = max(returned, key=lambda block: block.bytes_sent_back)
            size = sum(block.bytes_sent_back for block in returned)
            yield from self._mistake("round-trip", load, returned, size, largest.sent_back_by)

    def _model_on_host(self, load: Load) -> Iterator[Mistake]:
        users = self.users(load)
        if (self._outcome.is_settled or load.kept is not None) and not any(model.last_gpus for model in users):
            sent = [block for block in load.blocks if block.is_on_device and any(block in m.sources for m in users)]
            yield from self._mistake("model-on-host", load, sent, _landed_size(sent))

    def _held_twice(self, load: Load, model: Model, device: str) -> int:
        there = [block for block in load.blocks if block.device == device]
        own = [block for block in model.ever if block.device == device and block not in model.adopted]
        if model is self._outcome.starved and (own or not load.has_failed):
            return _size(block for block in there if load.has_failed or (block in model.sources and not block.death))
        if replaced := min(model.replaced[device], _size(block for block in there if block in model.adopted)):
            return replaced
        if model.is_part_of_another and any(
            model.sources <= whole.sources for whole in self.users(load) if not whole.is_part_of_another
        ):
            # One layer at a time is held twice even by the best code.
            return 0
        # Of all its loads, since each shard is one.
        copied = [block for block in model.sources if block.device == device and block not in self._in_use]
        copies = [block for block in model.ever if block.device == device and block not in model.sources]
        twice = _most_at_once(copied, copies)
        is_most = twice > _MOST_OF_IT * min(_size(copied), _most_at_once(copies, copies))
        return twice if is_most and any(block.load is load for block in copied) else 0

    def _double_copy(self, load: Load) -> Iterator[Mistake]:
        for device in bytes_by_device(block for block in load.blocks if block.is_on_device):
            twice = max((self._held_twice(load, model, device) for model in self.users(load)), default=0)
            yield from self._mistake("double-copy", load, [b for b in load.blocks if b.device == device], twice)

    def _has_outlasted(self, block: Block, model: Model) -> bool:
        """Whether it was kept for as long as the model was of use, as when both are local to `main()`."""
        if block.death is None:
            return True
        if model.died is None:
            return False
        moment = block.death.moment
        return moment >= model.died or any(
            first <= model.born and last == moment for first, last in self._outcome.mains
        )

    def needlessly_kept(self, load: Load) -> list[Block]:
        """What the load still holds on a GPU, unless that is only what the script may yet want, such as an EMA."""
        users = self.users(load)
        if not users or load.has_failed:
            return []
        kept = [
            block
            for block in load.blocks
            if block.is_on_device
            and block not in self._in_use
            and not block.is_in_an_optimizer
            and self._has_outlasted(block, users[0])
        ]
        spent = (b for b in kept if b.is_optimizer_state or b.was_in_a_model or any(b in m.sources for m in users))
        return kept if self._matters(_size(spent), load) else []

    def _dict_kept(self, load: Load) -> Iterator[Mistake]:
        outcome, kept = self._outcome, load.kept
        if kept is None and (
            outcome.is_settled or (outcome.is_out_of_memory and outcome.starved not in self.users(load))
        ):
            kept = self.needlessly_kept(load)
        yield from self._mistake("dict-kept", load, kept or (), _size(kept or ()))

    def _other_device(self, load: Load) -> Iterator[Mistake]:
        if homes := {device for model in self.users(load) for device in model.last_gpus}:
            strays = [block for block in load.blocks if block.is_on_device and block.device not in homes]
            yield from self._mistake("other-device", load, strays, _landed_size(strays))

    def mistakes(self, loads: Iterable[Load]) -> tuple[Mistake, ...]:
        """One of each kind for a statement: if it ran several times, the sum or, for a peak, the worst."""
        worst: dict[tuple[MistakeCode, int], Mistake] = {}
        rules = (self._round_trip, self._model_on_host, self._other_device, self._double_copy, self._dict_kept)
        for load in loads:
            if not any(block.is_on_device for block in load.blocks):
                continue
            for mistake in (each for rule in rules for each in rule(load)):
                key = mistake.code, mistake.landed
                earlier = worst.get(key)
                if earlier and mistake.code != "double-copy":
                    worst[key] = replace(earlier, size=earlier.size + mistake.size)
                elif earlier is None or mistake.size > earlier.size:
                    worst[key] = mistake
        return tuple(worst.values())
