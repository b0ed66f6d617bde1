"""Copies a checkpoint's structure with repairs applied. Tensors still point at the source's bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ckptscope.checkpoint import Checkpoint
from ckptscope.contents.entries import describe, entries, is_path, is_script_module, key_once_loaded, label, path_text
from ckptscope.contents.index import NamedTensor, dotted
from ckptscope.contents.roles import is_optimizer, optimizer_state
from ckptscope.contents.weights import is_model, state_dict, tensors_in
from ckptscope.devices import index_of, kind_of
from ckptscope.jobs import Job
from ckptscope.pickles import numpy_values
from ckptscope.pickles.parallel import parallel_wrappers
from ckptscope.pickles.records import Device, Global, Instance, Ordered, Size
from ckptscope.pickles.weights_only import is_allowed
from ckptscope.saving.placement import Placement
from ckptscope.saving.plain_values import nested, plain_form
from ckptscope.saving.remap import Retagger
from ckptscope.saving.repairs import Repairs
from ckptscope.saving.results import Remarks
from ckptscope.tensors import Storage, Tensor

DROPPED: Any = object()
_SIMPLE = (str, int, float, bool, bytes, type(None))
_LONGEST_INTEGER_BITS = 2000


def _detached(tensor: Tensor) -> Tensor:
    plain = tensor.copy()
    if plain.is_parameter:
        plain.is_parameter, plain.requires_grad, plain.state = False, False, None
    return plain


class Converter:
    """`is_lost` says which tensors a salvage leaves out."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        repairs: Repairs,
        placement: Placement,
        is_lost: Callable[[Tensor], bool],
        job: Job,
    ) -> None:
        self._checkpoint, self._repairs, self._placement, self._is_lost = (checkpoint, repairs, placement, is_lost)
        self._job = job
        family = list(checkpoint.family())
        self._blobs = {data: inner for each in family for data, inner in each.blobs.items()}
        self._wrappers = {
            id(wrapper.owner): wrapper
            for each in family
            for d in each.documents
            for wrapper in parallel_wrappers(d.builder)
        }
        self._copies: dict[int, tuple[Any, Any]] = {}
        self.changes = Remarks()
        # Each tensor of the copy once, and each dictionary that holds some.
        self.tensors: list[NamedTensor] = []
        self.state_dicts: list[tuple[str, dict[Any, Any]]] = []
        # Tensors that a cast must leave alone: the parts of others, and what were NumPy arrays.
        self.auxiliary: set[Tensor] = set()
        # Those of the source, and of the copy as it is made.
        self.optimizer_state = optimizer_state(checkpoint.index) if repairs.dtype else set()

    def _remember(self, original: Any, copy: Any) -> Any:
        self._copies[id(original)] = original, copy
        return copy

    def copy_of(self, original: Any) -> Any:
        return self._copies.get(id(original), (None, None))[1]

    def convert(self, value: Any, name: str) -> Any:
        if isinstance(value, (bytes, bytearray)) and bytes(value) in self._blobs:
            return self._blob(value, name)
        if isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER_BITS and self._repairs.portable:
            self.changes.add("A huge integer became hexadecimal text", name)
            return hex(value)
        if isinstance(value, (*_SIMPLE, Size, bytearray)):
            return value
        if id(value) in self._copies:
            return self.copy_of(value)
        self._job.check()
        if self._repairs.drop_optimizer and is_optimizer(value):
            self.changes.add("Dropped the optimizer", name)
            return DROPPED
        if isinstance(value, (Tensor, Storage)):
            return self._tensor(value.as_tensor() if isinstance(value, Storage) else value, name)
        if isinstance(value, dict):
            return self._dict(value, value.items(), Ordered() if isinstance(value, Ordered) else {}, name)
        if isinstance(value, list):
            return self._list(value, enumerate(value), name)
        if isinstance(value, (tuple, set, frozenset)):
            items = [self._kept(item, dotted(name, str(at))) for at, item in enumerate(value)]
            is_set = not isinstance(value, tuple) and all(isinstance(item, _SIMPLE) for item in items)
            kind = (set if self._repairs.portable else type(value)) if is_set else tuple
            return self._remember(value, kind(items))
        if isinstance(value, Device):
            return self._remember(value, Device(self._placement.value(value)))
        if isinstance(value, Global):
            if self._repairs.portable and not is_allowed(value.path):
                self.changes.add("A class or function became its name", name)
                return value.path
            return value
        return self._instance(value, name)

    def _kept(self, value: Any, name: str) -> Any:
        """For a place that cannot be left out."""
        copy = self.convert(value, name)
        return None if copy is DROPPED else copy

    def _blob(self, data: bytes | bytearray, name: str) -> Any:
        inner = self._blobs[bytes(data)]
        if self._repairs.portable:
            self.changes.add("An embedded archive became its contents", name)
            return self.convert(inner.root, name)
        if not self._placement.targets:
            return data
        return type(data)(Retagger(self._checkpoint, self._placement, self._job).blob(inner))

    def _list(self, original: Any, items: Any, name: str) -> Any:
        copy: list[Any] = self._remember(original, [])
        converted = [self.convert(item, dotted(name, str(at))) for at, item in items]
        if converted and all(item is DROPPED for item in converted):
            return DROPPED
        copy += [None if item is DROPPED else item for item in converted]
        return copy

    def _dict(self, original: Any, items: Any, copy: dict[Any, Any], name: str) -> dict[Any, Any]:
        self._remember(original, copy)
        loaded_keys: set[Any] = set()
        for position, (key, item) in enumerate(items):
            text = label(key, position)
            new_key = key if isinstance(key, _SIMPLE) else self._kept(key, dotted(name, text))
            try:
                is_taken = new_key in copy
                if not isinstance(new_key, _SIMPLE):
                    is_taken |= (loaded := key_once_loaded(new_key, lambda device: device.text)) in loaded_keys
                    loaded_keys.add(loaded)
            except TypeError:
                is_taken = True
            if is_taken:
                new_key = f"{text} ({position})"
                self.changes.add("A key became text", dotted(name, text))
            if (converted := self.convert(item, dotted(name, text))) is not DROPPED:
                copy[new_key] = converted
        if isinstance(original, Ordered) and isinstance(original.state, dict) and isinstance(copy, Ordered):
            copy.state = {key: self._kept(item, dotted(name, str(key))) for key, item in original.state.items()}
        if any(isinstance(item, Tensor) for item in copy.values()):
            self.state_dicts.append((name, copy))
        return copy

    def _tensor(self, tensor: Tensor, name: str) -> Any:
        if self._is_lost(tensor):
            self.changes.add("Left out, being cut or damaged", name)
            return DROPPED
        portable = self._repairs.portable
        if portable and tensor.kind in ("wrapper", "jagged"):
            self.changes.add("A tensor subclass became a dictionary of what it holds", name)
            return self._dict(tensor, tensor.parts or entries(tensor) or (), {}, name)
        copy = self._remember(tensor, tensor.copy())
        self.tensors.append(NamedTensor(name, copy))
        if tensor in self.optimizer_state:
            self.optimizer_state.add(copy)
        if portable and tensor.subclass is not None and getattr(tensor.subclass, "path", "") != "torch.Tensor":
            self.changes.add("A tensor subclass became a plain tensor", name)
            copy.subclass = copy.state = None
        elif tensor.state:
            copy.state = self._kept(tensor.state, name)
        if tensor.recipe:
            function, args = tensor.recipe
            own = 1 if tensor.storage else 0
            copy.recipe = function, (*args[:own], *(self._kept(arg, name) for arg in args[own:]))
            copy.parts = tuple((part_name, self.convert(part, name)) for part_name, part in tensor.parts)
            self.auxiliary.update(part for _, part in copy.parts)
        elif tensor.kind != "storage" or portable:
            copy.kind, copy.stated_device = "dense", None
        return copy

    def _instance(self, value: Instance, name: str) -> Any:
        repairs = self._repairs
        if is_model(value) and (repairs.state_dict or repairs.portable or not name or is_script_module(value)):
            weights = state_dict(value, loose=repairs.portable and not repairs.state_dict)
            self.changes.add(f"The model ({value.path}) became its state dict, without its other attributes", name)
            kept = {tensor.identity for tensor in weights.values()}
            for lost in (key for key, tensor in tensors_in(value) if tensor.identity not in kept):
                self.changes.add(
                    "Left out, as state_dict() would (--portable alone keeps such tensors)", dotted(name, lost)
                )
            for extra in weights.keys() - state_dict(value).keys():
                self.changes.add("Kept, although state_dict() would leave it out", dotted(name, extra))
            return self._dict(value, ((key, _detached(t)) for key, t in weights.items()), Ordered(), name)
        if repairs.portable and value.path not in ("torch.serialization._get_layout", "builtins.complex"):
            return self._plain(value, name)
        copy = self._remember(value, Instance(value.callee, (), []))
        copy.callee, copy.args = (self._kept(value.callee, name), tuple(self._kept(arg, name) for arg in value.args))
        copy.kwargs, copy.state = self._kept(value.kwargs, name), self._kept(value.state, name)
        copy.appended = [self._kept(item, dotted(name, str(at))) for at, item in enumerate(value.appended)]
        copy.assigned = [(self._kept(k, name), self._kept(v, dotted(name, label(k, 0)))) for k, v in value.assigned]
        if (wrapper := self._wrappers.get(id(value))) and isinstance(copy.state, dict):
            targets = self._placement.parallel(wrapper)
            if wrapper.ids and targets != wrapper.devices:
                ids = copy.state["device_ids"] = [index_of(target) for target in targets if target != "cpu"]
                copy.state["output_device"] = ids[0] if ids else wrapper.output
            for key in {"device_type", "_device_type"} & copy.state.keys() if targets else ():
                copy.state[key] = kind_of(targets[0])
        return copy

    def _numpy(self, value: Instance, array: numpy_values.NumpyValue, name: str) -> Any:
        if not array.is_scalar and (tensor := numpy_values.as_tensor(value)):
            self.changes.add("A NumPy array became a tensor", name)
            copy = self._remember(value, self._tensor(tensor, name))
            self.auxiliary.add(copy)
            return copy
        items = array.items()
        if items is None or (array.is_scalar and not items):
            self.changes.add("A NumPy value with no plain form became its raw bytes", name)
            return array.data
        if array.code in ("M8", "m8"):
            self.changes.add("A NumPy date or duration became a count of its unit", name)
        else:
            self.changes.add(
                "A NumPy value became a plain one" if array.is_scalar else "A NumPy array became a list", name
            )
        if array.is_scalar:
            return items[0]
        # Arrays of objects are pickled in row-major order, whatever their own.
        rows = nested(items, array.shape, array.fortran and items is not array.data)
        return self._list(value, enumerate(rows), name)

    def _plain(self, value: Instance, name: str) -> Any:
        if array := numpy_values.parse(value):
            return self._numpy(value, array, name)
        if found := plain_form(value):
            self.changes.add(f"Each {value.path} became {found[1]}", name)
            return self.convert(found[0], name)
        if is_path(value):
            self.changes.add("A path became text", name)
            return path_text(value)
        if value.path in ("builtins.bytes", "builtins.bytearray") and all(isinstance(a, bytes) for a in value.args):
            data = self.convert(b"".join(value.args), name)
            return bytearray(data) if isinstance(data, bytes) and value.path.endswith("array") else data
        if value.path == "builtins.getattr" and len(value.args) == 2 and isinstance(value.args[1], str):
            self.changes.add("An attribute of a class, such as an enum's member, became its name", name)
            return value.args[1]
        children = list(entries(value) or ())
        if value.path in ("builtins.set", "builtins.frozenset") and all(isinstance(v, _SIMPLE) for _, v in children):
            return {item for _, item in children}
        if (
            len(children) == len(value.args) == 1
            and children[0][1] is value.args[0]
            and isinstance(value.args[0], _SIMPLE)
        ):
            self.changes.add(f"Each {value.path} became its value", name)
            return self.convert(value.args[0], name)
        if not children and not value.path.startswith(("collections.", "argparse.")):
            self.changes.add(f"Each {value.path} became its name", name)
            return describe(value)
        is_list = (
            bool(children)
            and not value.assigned
            and all(type(k) is int and k == at for at, (k, _) in enumerate(children))
        )
        is_list = is_list and not any(isinstance(arg, dict) for arg in value.args)
        self.changes.add(f"Each {value.path} became a {'list' if is_list else 'dictionary'}", name)
        return self._list(value, children, name) if is_list else self._dict(value, children, {}, name)
