"""Sees what torch does for a script: its copies, and the calls that read, fill, move and run a model.

Nothing in torch is replaced. The follower hands over the frames of the functions that are named here.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter_ns
from types import FrameType

import torch
from torch.nn import Module

from ckptscope.torch_io.accelerators import Accelerator
from ckptscope.worker.channel import Channel
from ckptscope.worker.trace_messages import Observations, SeenModel
from ckptscope.worker.tracing import forward_pass
from ckptscope.worker.tracing.device_gauge import DeviceGauge
from ckptscope.worker.tracing.follower import Follower, OnReturn
from ckptscope.worker.tracing.ledger import Block, Ledger, Load
from ckptscope.worker.tracing.loaded import contents
from ckptscope.worker.tracing.loose_tensors import LooseTensors
from ckptscope.worker.tracing.meter import Meter
from ckptscope.worker.tracing.mistakes import Judge, Outcome
from ckptscope.worker.tracing.models import Model, Models, bytes_by_device
from ckptscope.worker.tracing.operations import Operations, bytes_of

_LOADERS = {"torch.serialization", "torch.jit._serialization", "safetensors.torch", "ckptscope.torch_io.entry"}
_MODULE_FILE = Module.__init__.__code__.co_filename
# Findings so far are sent in case of a kill, for at most one part in this many of the time.
_EARLY_SHARE = 50


class _Thread(threading.local):
    """What this thread is in the middle of."""

    load: Load | None = None
    is_moving = False
    is_rehearsing = False


def _place_of(blocks: Iterable[Block]) -> str | None:
    """The device that has nearly all of these bytes, or `mixed`."""
    sizes = bytes_by_device(blocks)
    if not sizes:
        return None
    device, most = sizes.most_common(1)[0]
    return device if most >= 0.99 * sizes.total() else "mixed"


class TorchWatch:
    """The follower's observer, and the listener of torch's operations."""

    def __init__(
        self, follower: Follower, meter: Meter, channel: Channel, on_forward: Callable[[], None] | None
    ) -> None:
        self._follower, self._meter, self._channel, self._on_forward = follower, meter, channel, on_forward
        self._gauge = DeviceGauge(channel)
        meter.read_devices = self._gauge.read
        self._operations = Operations(self)
        self._ledger = Ledger(lambda: follower.moment, self._freed)
        self._models = Models(self._ledger)
        self._loose = LooseTensors()
        self._constructors = forward_pass.Constructors()
        self._thread = _Thread()
        self._handlers: dict[str, Callable[[FrameType], OnReturn | None]] = {
            "load": self._loading,
            "load_file": self._loading,
            "from_pretrained": self._loading_pretrained,
            "load_state_dict": self._filling,
            "_apply": self._moving,
            "__init__": self._building,
            "__setattr__": self._setting,
            "_wrapped_call_impl": self._running,
            "forward": self._running,
        }
        self.names = frozenset(self._handlers)
        self._has_loaded = False
        self._awaits_forward = True
        # Whether a model may have been filled or moved by hand.
        self._has_copied = False
        # The largest block of the latest load, which stands for its dict.
        self._dict_block: Block | None = None
        self._starved: Model | None = None
        self._mains: list[tuple[int, int]] = []
        self._early_due = 0
        self._gaps: dict[str, None] = {}

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """For our own work, whose time and errors are not the script's, and which no mode of its may see."""
        start = perf_counter_ns()
        with self._meter.lock, torch._C.DisableTorchFunction():
            try:
                yield
            except Exception as error:
                self._gaps[f"Something could not be examined ({error!r:.200}), so findings may be missing."] = None
            self._meter.discount(start)

    def start_device(self, name: str) -> None:
        device = Accelerator(name)
        device.start()
        self._gauge.name_of(device.device)

    def enter_thread(self) -> None:
        self._operations.enter()

    def leave_thread(self) -> None:
        self._operations.leave()

    def operating(self) -> None:
        if self._follower.is_on:
            self._follower.claim()
            self._meter.touched = True

    def made(self, tensor: torch.Tensor) -> None:
        if self._follower.is_on and tensor.device not in self._gauge.names:
            with self._aside():
                self._gauge.name_of(tensor.device)

    def copied(self, source: torch.Tensor | None, result: torch.Tensor, *, in_place: bool) -> None:
        if not self._follower.is_on:
            return
        with self._aside():
            statement, thread = self._follower.claim(), self._thread
            if source is None:
                self._meter.count_copy(to_device=0 if result.is_cpu else bytes_of(result))
                self._ledger.note_arrival(result, statement, thread.load)
                return
            if source.is_cpu:
                self._meter.note_copy_from_host(bytes_of(source))
            if source.is_cpu and not result.is_cpu:
                self._meter.count_copy(to_device=bytes_of(source))
            elif result.is_cpu and not source.is_cpu:
                self._meter.count_copy(to_host=bytes_of(source))
                self._ledger.note_return(source, bytes_of(source), statement, model_is_moving=thread.is_moving)
            self._ledger.note_copy(source, result, statement, in_place=in_place, load=thread.load)
            self._has_copied = self._has_copied or in_place or self._has_loaded

    def _freed(self, block: Block) -> None:
        self._meter.touched = True
        if block is self._dict_block:
            self._meter.state_dict_device = None

    def called(self, frame: FrameType) -> OnReturn | None:
        on_return = self._handlers[frame.f_code.co_name](frame)
        if on_return is None:
            return None

        def returned(result: object) -> None:
            with self._aside():
                on_return(result)

        return returned

    def _look_at(self, module: Module) -> Model:
        model = self._models.look_at(module, self._follower.claim())
        self._loose.examine(module)
        return model

    def _look_at_all(self, born_since: int = 0) -> None:
        for root in self._models.roots(born_since):
            self._look_at(root)

    def _show(self, model: Model) -> None:
        """Ends a call that changed a model."""
        self._meter.model_device = _place_of(model.blocks) or self._meter.model_device
        self._meter.mark()
        if (start := perf_counter_ns()) >= self._early_due:
            self._channel.send(self._observations(Outcome()))
            self._early_due = start + (perf_counter_ns() - start) * _EARLY_SHARE

    def _loading(self, frame: FrameType) -> OnReturn | None:
        if frame.f_globals.get("__name__") not in _LOADERS or self._thread.load:
            return None
        load = self._thread.load = self._ledger.begin_load(self._follower.claim())
        self._starved = None

        def loaded(result: object) -> None:
            self._thread.load, load.has_failed = None, result is None
            self._has_loaded = self._awaits_forward = True
            if load.has_failed:
                self._look_at_all()
                living = (model for model in self._models.all if model.died is None)
                self._starved = max(living, key=lambda model: model.size, default=None)
            for value, is_optimizer_state in contents(result):
                if isinstance(value, Module):
                    self._adopt_whole(value, load)
                    continue
                for block in self._ledger.blocks(value):
                    block.is_optimizer_state = is_optimizer_state
                    self._ledger.enter(block, load)
            if in_dict := [block for block in load.blocks if not block.death and not block.was_in_a_model]:
                self._dict_block = max(in_dict, key=lambda block: block.size)
                self._meter.state_dict_device = _place_of(in_dict)
            self._meter.mark()

        return loaded

    def _adopt_whole(self, module: Module, load: Load) -> None:
        """A model that was saved whole is its own checkpoint."""
        for block in self._look_at(module).blocks:
            self._ledger.enter(block, load)
        model = self._look_at(module)
        model.was_filled = model.was_loaded_whole = True
        self._show(model)

    def _loading_pretrained(self, _frame: FrameType) -> OnReturn:
        def loaded(result: object) -> None:
            if isinstance(result, Module):
                self._has_loaded = self._awaits_forward = True
                self._show(self._look_at(result))

        return loaded

    def _filling(self, frame: FrameType) -> OnReturn | None:
        target = frame.f_locals.get("self")
        if isinstance(target, torch.optim.Optimizer):
            return lambda _: self._optimizer_filled(target)
        if frame.f_code.co_filename != _MODULE_FILE or not isinstance(target, Module):
            return None
        before: set[Block] = set()
        with self._aside():
            self._models.forget_donors()
            before = self._look_at(target).blocks

        def filled(_result: object) -> None:
            self._has_loaded = self._awaits_forward = True
            model = self._look_at(target)
            model.was_filled = True
            if replaced := before - model.blocks:
                for block in model.blocks - before:
                    self._ledger.enter_if_unseen(block)
                self._look_at(target)
                model.replaced |= bytes_by_device(replaced)
            self._show(model)

        return filled

    def _optimizer_filled(self, optimizer: torch.optim.Optimizer) -> None:
        for value, _ in contents(vars(optimizer).get("state")):
            for block in self._ledger.blocks(value) if isinstance(value, torch.Tensor) else ():
                block.is_in_an_optimizer = True
        self._meter.mark()

    def _moving(self, frame: FrameType) -> OnReturn | None:
        if self._thread.is_moving or not isinstance(module := frame.f_locals.get("self"), Module):
            return None
        self._thread.is_moving, self._starved = True, None
        with self._aside():
            self._look_at(module)

        def moved(result: object) -> None:
            self._thread.is_moving = False
            model = self._look_at(module)
            if result is None:
                self._starved = model
            self._show(model)

        return moved

    def _building(self, frame: FrameType) -> None:
        if frame.f_code.co_filename == _MODULE_FILE and isinstance(module := frame.f_locals.get("self"), Module):
            self._models.note(module)
            self._constructors.note(type(module))

    def _setting(self, frame: FrameType) -> None:
        caller = frame.f_back
        if frame.f_code.co_filename != _MODULE_FILE or caller is None or not self._follower.is_own(caller):
            return
        with self._aside():
            in_constructor = self._constructors.is_running(caller)
            if in_constructor or not self._ledger.latest_forward:
                names = frame.f_locals
                statement = self._follower.claim()
                self._loose.note(names["self"], names["name"], names["value"], statement, in_constructor=in_constructor)

    def _running(self, frame: FrameType) -> OnReturn | None:
        if not self._awaits_forward or self._thread.is_rehearsing:
            return None
        is_real = is_rehearsal = False
        with self._aside():
            module = frame.f_locals.get("self")
            if isinstance(module, Module) and (forward_pass.has_parameters(module) or self._models.was_filled(module)):
                is_rehearsal = forward_pass.is_being_shaped(module) or self._constructors.is_running(frame)
                is_real = not is_rehearsal
                if is_real:
                    self._first_forward(module)
        if is_real and self._on_forward:
            self._on_forward()
        if not is_rehearsal or self._follower.is_own(frame):
            return None
        self._thread.is_rehearsing = True
        return lambda _: setattr(self._thread, "is_rehearsing", False)

    def _first_forward(self, module: Module) -> None:
        """The first since the latest load, which is therefore over."""
        self._awaits_forward = False
        self._models.note(module)
        self._look_at_all()
        self._loose.settle()
        self._ledger.latest_forward = self._ledger.tick()
        judge = self._judge(Outcome(is_settled=True))
        for load in self._ledger.loads:
            if load.kept is None and judge.users(load):
                load.kept = judge.needlessly_kept(load)

    def own_function_ends(self, frame: FrameType, began: int, result: object, *, is_outermost: bool) -> None:
        """A model that was built in it may be about to go."""
        if self._models.latest_birth < began:
            return
        with self._aside():
            if frame.f_code.co_name == "__init__" and isinstance(module := frame.f_locals.get("self"), Module):
                self._loose.examine(module)
            elif is_outermost or (self._has_copied and not self._constructors.is_running(frame)):
                self._look_at_all(born_since=began)
            # One that returns more than an exit code has only prepared something for the script.
            if is_outermost and (result is None or isinstance(result, int)):
                self._mains.append((began, self._follower.moment + 1))

    def _judge(self, outcome: Outcome) -> Judge:
        judge = Judge(self._models.all, outcome)
        held = (block for load in self._ledger.loads if load.kept is None for block in load.blocks)
        if outcome.is_settled and any(block.is_on_device and not block.was_in_a_model for block in held):
            # What only a cycle holds is not kept by the script.
            gc.collect()
        return judge

    def _observations(self, outcome: Outcome) -> Observations:
        whole = (model for model in self._models.all if model.size and not model.is_part_of_another)
        largest = sorted(whole, key=lambda model: model.size, reverse=True)[:20]
        return Observations(
            mistakes=self._judge(outcome).mistakes(self._ledger.loads),
            loose=self._loose.found(),
            models=tuple(
                SeenModel(model.name, dict(sorted(bytes_by_device(model.blocks).items()))) for model in largest
            ),
            has_loaded=self._has_loaded or bool(self._ledger.loads),
        )

    def finish(self, *, is_cut_short: bool, is_out_of_memory: bool) -> list[str]:
        """Sends the last observations, and returns what they may lack."""
        self._gauge.stop()
        with self._aside():
            self._look_at_all()
            outcome = Outcome(
                is_settled=not is_cut_short,
                is_out_of_memory=is_out_of_memory,
                starved=self._starved if is_out_of_memory else None,
                mains=tuple(self._mains),
            )
            self._channel.send(self._observations(outcome))
        return list(self._gaps)
