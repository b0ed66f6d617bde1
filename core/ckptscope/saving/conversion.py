"""Copies a checkpoint's structure with repairs applied. Tensors still point at the source's bytes."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from typing import TypeVar

from ckptscope.base.errors import CkptscopeError
from ckptscope.base.jobs import Job
from ckptscope.model import numpy_values
from ckptscope.model.checkpoint import Checkpoint
from ckptscope.model.contents.entries import describe, is_script_module, key_once_loaded, label
from ckptscope.model.contents.index import NamedTensor, dotted
from ckptscope.model.contents.naming import named_members
from ckptscope.model.contents.refusals import is_refused
from ckptscope.model.contents.roles import is_optimizer
from ckptscope.model.contents.structure import members
from ckptscope.model.contents.weights import is_model, model_of_saved_method, state_dict, tensors_in
from ckptscope.model.devices import index_of, kind_of
from ckptscope.model.parallel import parallel_wrappers
from ckptscope.model.placement import Placement
from ckptscope.model.records import Device, Global, Instance, Ordered, Size
from ckptscope.model.repairs import Repairs
from ckptscope.model.tensors import Storage, Tensor
from ckptscope.model.weights_only import is_allowed, is_allowed_call
from ckptscope.saving.balance import Trail
from ckptscope.saving.ledger import DROPPED_OPTIMIZER, WHOLE_FILE, Ledger, Reason
from ckptscope.saving.plain_objects import Arguments, plain_object
from ckptscope.saving.plain_values import PlainValue, plain_array, plain_form, plain_settings
from ckptscope.saving.retagging import Retagger

T = TypeVar("T")
Pairs = Iterable[tuple[object, object]]

DROPPED = object()
_SIMPLE = (str, int, float, complex, bool, bytes, type(None))
_OPTIMIZER_KEYS = ("state", "param_groups")
_CUT = Reason("Left out, being cut or damaged", is_asked=True)


def _needs_long_opcode(number: int) -> bool:
    return number.bit_length() > 2000 and pickle.dumps(number, 2)[2:3] == pickle.LONG4


def _hashable(value: object, depth: int = 8) -> object:
    """What was a key or a set's element, and may have lost its class. Raises TypeError if it cannot be one."""
    if depth and (type(value) in (list, set) or (type(value) is tuple and not _can_hash(value))):
        assert isinstance(value, (list, set, tuple))
        return tuple(_hashable(item, depth - 1) for item in value)
    if not _can_hash(value):
        raise TypeError
    return value


def _can_hash(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_can_hash, value))
    is_container = isinstance(value, Instance) and value.path in ("builtins.set", "collections.Counter")
    return not is_container and not isinstance(value, (dict, list, set, bytearray))


class Converter:
    """Makes the copy, and keeps the `trail` by which the copy is then held against its source.

    `asked` are the user's own options, and `repairs` those that apply. `is_lost` says which tensors a salvage
    leaves out. `private` names places whose containers are not to be shared with any other place.
    `unpacks_archives` replaces each archive in a byte string by its contents.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        asked: Repairs,
        repairs: Repairs,
        placement: Placement,
        is_lost: Callable[[Tensor], bool],
        private: dict[str, object],
        unpacks_archives: bool,
        ledger: Ledger,
        job: Job,
    ) -> None:
        self._checkpoint, self._asked, self._repairs, self._placement = checkpoint, asked, repairs, placement
        self._is_lost, self._private, self._ledger, self._job = is_lost, dict(private), ledger, job
        family = list(checkpoint.family())
        self._blobs = {data: inner for each in family for data, inner in each.blobs.items()}
        builders = (document.builder for each in family for document in each.documents)
        self._wrappers = {id(wrapper.owner): wrapper for b in builders for wrapper in parallel_wrappers(b)}
        self._copies: dict[int, object] = {}
        self._unpacks_archives, self._objects_entered = unpacks_archives, 0
        self.trail = Trail()
        # The copies of the `private` places.
        self.private_copies: dict[str, object] = {}
        # Each tensor of the copy once, the source's tensor for each, and each dictionary that holds some.
        self.tensors: list[NamedTensor] = []
        self.origins: dict[Tensor, Tensor] = {}
        self.state_dicts: list[tuple[str, dict[object, object]]] = []
        # Tensors that a cast must leave alone: the parts of others, and what were NumPy arrays.
        self.auxiliary: set[Tensor] = set()
        # The archives in byte strings of which only the values are kept, by name.
        self.unpacked: list[tuple[str, Checkpoint]] = []

    def _changed(self, text: str, name: str) -> None:
        self._ledger.changes.add(text, name or WHOLE_FILE)

    def _remember(self, original: object, copy: T) -> T:
        self._copies[id(original)] = copy
        self.trail.became(original, copy)
        return copy

    def _drop(self, original: object, reason: Reason) -> object:
        self.trail.dropped[id(original)] = reason
        return DROPPED

    def _as(self, original: object, meaning: object, name: str) -> object:
        """Converts a value that only encodes another."""
        self.trail.meanings[id(original)] = meaning
        if type(meaning) is list and id(meaning) not in self._copies:
            # Remembered first, since one of its items may lead back to it.
            return self._list(original, enumerate(meaning), name)
        copy = self.convert(meaning, name)
        if copy is DROPPED:
            return self._drop(original, self.trail.dropped[id(meaning)])
        return self._remember(original, copy)

    def convert(self, value: object, name: str) -> object:
        if name in self._private and self._private[name] is value:
            return self._convert_apart(value, name)
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, (bytes, bytearray)) and self._blobs and bytes(value) in self._blobs:
            return self._blob(value, name)
        if isinstance(value, int) and self._repairs.portable and _needs_long_opcode(value):
            self._changed("A huge integer became hexadecimal text", name)
            return self._remember(value, hex(value))
        if isinstance(value, (*_SIMPLE, Size, bytearray)):
            return value
        self._job.check()
        if self._repairs.drop_optimizer and is_optimizer(value):
            if not isinstance(value, dict) or len(value) == len(_OPTIMIZER_KEYS):
                return self._drop(value, DROPPED_OPTIMIZER)
            # Its other keys may be anything, the weights included.
            for key in _OPTIMIZER_KEYS:
                self._copies[id(value[key])] = self._drop(value[key], DROPPED_OPTIMIZER)
        if isinstance(value, Tensor):
            return self._tensor(value, value, name)
        if isinstance(value, Storage):
            return self._tensor(value, value.as_tensor(), name)
        if isinstance(value, dict):
            return self._dict(value, value.items(), Ordered() if isinstance(value, Ordered) else {}, name)
        if isinstance(value, list):
            return self._list(value, enumerate(value), name)
        if isinstance(value, tuple):
            items = tuple(self._kept(item, dotted(name, str(at))) for at, item in enumerate(value))
            return items if isinstance(value, Arguments) else self._remember(value, items)
        if isinstance(value, (set, frozenset)):
            return self._set(value, value, name, is_frozen=isinstance(value, frozenset))
        if isinstance(value, Device):
            return self._device(value, name)
        if isinstance(value, Global):
            return self._global(value, name)
        assert isinstance(value, Instance)
        return self._instance(value, name)

    def keep_only_tensors_of(self, root: object) -> None:
        """Forgets the tensors that were dropped from the copy, so that nothing is planned or said for them."""
        pending, seen = [root], set[int]()
        for value in pending:
            if id(value) not in seen:
                seen.add(id(value))
                pending += [part for member in members(value) or () for part in (member.key, member.value)]
                if isinstance(value, Tensor) and value.recipe:
                    pending += [value.recipe[1], *(part for _, part in value.parts)]
                elif isinstance(value, Instance):
                    pending += [value.args, value.state]
        self.tensors = [named for named in self.tensors if id(named.tensor) in seen]

    def _convert_apart(self, value: object, name: str) -> object:
        del self._private[name]
        shared = self._copies.pop(id(value), None)
        copy = self.private_copies[name] = self.convert(value, name)
        self._copies.pop(id(value), None)
        if shared is not None:
            self._copies[id(value)] = shared
        return copy

    def _kept(self, value: object, name: str) -> object:
        """For a place that cannot be left out."""
        copy = self.convert(value, name)
        return None if copy is DROPPED else copy

    def _device(self, device: Device, name: str) -> Device:
        target = self._placement.value(device)
        if target != device.text:
            self._changed(f"A device setting changed from {device.text} to {target}", name)
        return self._remember(device, Device(target))

    def _global(self, value: Global, name: str) -> object:
        if not self._repairs.portable or is_allowed(value.path):
            return value
        self._changed("A class or function became its name", name)
        self.trail.became(value, value.path)
        return value.path

    def _blob(self, data: bytes | bytearray, name: str) -> object:
        inner = self._blobs[bytes(data)]
        # Bytes load by default, but are of no use once the object that would read them is gone.
        is_stranded = self._objects_entered or is_refused(inner) or inner.why_not_remappable()
        if self._unpacks_archives or (self._repairs.portable and is_stranded):
            self._changed("An embedded archive became its contents", name)
            self.unpacked.append((name, inner))
            return self._as(data, inner.root, name)
        if not self._placement.targets or not any(each.documents for each in inner.family()):
            return data
        remapped = Retagger(self._checkpoint, self._placement, self._job).blob(inner)
        if remapped != data:
            self._changed("An embedded archive was remapped", name)
        return self._remember(data, type(data)(remapped))

    def _list(self, original: object, items: Pairs, name: str) -> object:
        copy: list[object] = self._remember(original, [])
        pairs = list(items)
        converted = [self.convert(item, dotted(name, str(at))) for at, item in pairs]
        if converted and all(item is DROPPED for item in converted):
            self._copies[id(original)] = DROPPED
            return self._drop(original, self.trail.dropped[id(pairs[0][1])])
        copy += [None if item is DROPPED else item for item in converted]
        return copy

    def _set(self, original: object, elements: Iterable[object], name: str, *, is_frozen: bool) -> object:
        converted = [self.convert(item, dotted(name, str(at))) for at, item in enumerate(elements)]
        kept = [item for item in converted if item is not DROPPED]
        if not self._repairs.portable:
            return self._remember(original, frozenset(kept) if is_frozen else set(kept))
        loaded = {key_once_loaded(item, lambda device: device.text) for item in kept if _can_hash(item)}
        if len(loaded) < len(kept):
            self._changed("A set of objects became a list", name)
            return self._remember(original, kept)
        if is_frozen:
            self._changed("A frozenset became a set", name)
        return self._remember(original, set(kept))

    def _key(self, key: object, name: str) -> object:
        """Raises TypeError for a key whose copy cannot be one."""
        if isinstance(key, _SIMPLE) and not isinstance(key, int):
            return key
        copy = self._kept(key, name)
        if not self._repairs.portable or _can_hash(copy):
            hash(copy)
            return copy
        frozen = _hashable(copy)
        self.trail.became(key, frozen)
        self.trail.carried_whole(key)
        return frozen

    def _dict(self, original: object, items: Pairs, copy: dict[object, object], name: str) -> object:
        self._remember(original, copy)
        loaded_keys: set[object] = set()
        for position, (key, item) in enumerate(items):
            text = label(key, position)
            try:
                new_key = self._key(key, dotted(name, text))
                is_taken = new_key in copy
                if not isinstance(new_key, _SIMPLE):
                    loaded = key_once_loaded(new_key, lambda device: device.text)
                    is_taken = is_taken or loaded in loaded_keys
                    loaded_keys.add(loaded)
            except TypeError:
                is_taken = True
            if is_taken:
                new_key = f"{text} ({position})"
                self._changed("A key became text", dotted(name, text))
            if (converted := self.convert(item, dotted(name, text))) is not DROPPED:
                copy[new_key] = converted
        if isinstance(original, Ordered) and isinstance(copy, Ordered):
            if type(original.state) is dict:
                copy.state = {key: self._kept(item, dotted(name, str(key))) for key, item in original.state.items()}
            else:
                copy.state = self._kept(original.state, name)
        if any(isinstance(item, Tensor) for item in copy.values()):
            self.state_dicts.append((name, copy))
        return copy

    def _tensor(self, original: object, tensor: Tensor, name: str, *, detach: bool = False) -> object:
        if self._is_lost(tensor):
            return self._drop(original, _CUT)
        if tensor.encoding and not self._repairs.dequantize and (scheme := tensor.layout.scheme):
            raise CkptscopeError(
                f"{name} is stored as {scheme}, for which torch has no dtype; decode such weights with --dequantize.",
                "needs-dequantize",
            )
        portable = self._repairs.portable
        if portable and tensor.kind in ("wrapper", "jagged"):
            self._changed("A tensor subclass became a dictionary of what it holds", name)
            held = [(member.key, member.value) for _, member in named_members(tensor, name)]
            return self._dict(original, [*tensor.parts, *held], {}, name)
        copy = tensor.copy()
        if detach and copy.is_parameter:
            copy.is_parameter, copy.requires_grad, copy.state = False, False, None
            self.trail.became(original, copy)
        else:
            self._remember(original, copy)
        self.tensors.append(NamedTensor(name, copy))
        self.origins[copy] = tensor
        if portable and tensor.subclass is not None and getattr(tensor.subclass, "path", "") != "torch.Tensor":
            self._changed("A tensor subclass became a plain tensor", name)
            copy.subclass = copy.state = None
        elif copy.state:
            copy.state = self._kept(tensor.state, name)
        if tensor.recipe:
            self._convert_recipe(tensor, copy, name)
        elif tensor.kind != "storage":
            copy.kind, copy.stated_device = "dense", None
            if tensor.stated_device and tensor.storage and tensor.stated_device != tensor.storage.device:
                self._changed(f"No longer moves itself to {tensor.stated_device} when it is loaded", name)
        return copy

    def _convert_recipe(self, tensor: Tensor, copy: Tensor, name: str) -> None:
        assert tensor.recipe
        function, args = tensor.recipe
        own = 1 if tensor.storage else 0
        copy.recipe = function, (*args[:own], *(self._kept(arg, name) for arg in args[own:]))
        parts = ((part_name, self.convert(part, name)) for part_name, part in tensor.parts)
        copy.parts = tuple((part_name, part) for part_name, part in parts if isinstance(part, Tensor))
        self.auxiliary.update(part for _, part in copy.parts)
        if tensor.kind == "wrapper":
            self.auxiliary.update(inner for _, inner in tensors_in(copy.state))

    def _model(self, model: Instance, name: str) -> object:
        repairs = self._repairs
        weights = state_dict(model, loose=repairs.portable and not repairs.state_dict)
        self._changed(f"The model ({model.path}) became its state dict, without its other attributes", name)
        for extra in weights.keys() - state_dict(model).keys():
            self._changed("Kept, although state_dict() would leave it out", dotted(name, extra))
        if any(tensor.kind == "quantized" for tensor in weights.values()):
            warning = "A quantized model's tensors keep their pickled names, so load_state_dict will not take them"
            self._ledger.notes.warn(warning, name or WHOLE_FILE)
        self.trail.excuses[id(model)] = Reason(
            "Left out, being a model's settings and not its state dict",
            is_asked=self._asked.state_dict,
            text_for_tensors="Left out, as state_dict() would (--portable alone keeps such tensors)",
        )
        copy = self._remember(model, Ordered())
        for key, tensor in weights.items():
            if (converted := self._tensor(tensor, tensor, dotted(name, key), detach=True)) is not DROPPED:
                copy[key] = converted
        self.state_dicts.append((name, copy))
        return copy

    def _instance(self, value: Instance, name: str) -> object:
        repairs = self._repairs
        takes_state_dicts = repairs.state_dict or repairs.portable or not name
        if is_model(value) and (takes_state_dicts or is_script_module(value)):
            return self._model(value, name)
        if takes_state_dicts and (model := model_of_saved_method(value)):
            self._changed("A state_dict method, saved without being called, became its result", name)
            return self._as(value, model, name)
        if repairs.portable and not is_allowed_call(value):
            self._objects_entered += 1
            plain = self._plain(value, name)
            self._objects_entered -= 1
            return plain
        copy = self._remember(value, Instance(value.callee, (), []))
        # Members first, so that remarks name them as the tree does. The rest then finds their copies.
        for member_name, member in named_members(value, name):
            if not isinstance(member.value, (*_SIMPLE, Global)):
                self.convert(member.value, member_name)
        copy.callee, copy.args = self._kept(value.callee, name), tuple(self._kept(arg, name) for arg in value.args)
        if value.kwargs is not None:
            copy.kwargs = {key: self._kept(item, dotted(name, key)) for key, item in value.kwargs.items()}
        copy.state = self._kept(value.state, name)
        copy.appended = [self._kept(item, dotted(name, str(at))) for at, item in enumerate(value.appended)]
        copy.assigned = [(self._kept(k, name), self._kept(v, dotted(name, label(k, 0)))) for k, v in value.assigned]
        self._move_wrapper(value, copy, name)
        return copy

    def _move_wrapper(self, original: Instance, copy: Instance, name: str) -> None:
        """DataParallel and its kin name their devices by integers and bare strings."""
        wrapper = self._wrappers.get(id(original))
        if not wrapper or not isinstance(copy.state, dict):
            return
        targets = self._placement.parallel(wrapper)
        if targets == wrapper.devices:
            return
        moved: dict[str, object] = {}
        if wrapper.ids:
            ids = [index_of(target) for target in targets if target != "cpu"]
            moved = {"device_ids": ids, "output_device": ids[0] if ids else wrapper.output}
        if targets:
            moved |= dict.fromkeys({"device_type", "_device_type"} & copy.state.keys(), kind_of(targets[0]))
        for key, new in moved.items():
            self._changed("A parallel wrapper's devices were moved", dotted(name, key))
            old = original.attributes[key]
            self.trail.forms[id(old)] = [*self.trail.forms.get(id(old), [old]), new]
            if isinstance(old, list):
                self.trail.carried_whole(old)
        copy.state.update(moved)

    def _plain_value(self, value: Instance, plain: PlainValue, name: str) -> object:
        self._changed(plain.change, name)
        if plain.loss:
            self._ledger.leave_out(Reason(f"Left out: {plain.loss}, which a plain value lacks"), name)
        return self._as(value, plain.value, name)

    def _settings(self, value: Instance, plain: PlainValue, name: str) -> object:
        """Only the outermost is remarked on. A part of a configuration is pickled with the whole around it."""
        parent = value.attributes.get("_parent")
        if id(parent) in self.trail.meanings or id(parent) in self._copies:
            return self._as(value, plain.value, name)
        is_stranded = isinstance(parent, Instance)
        return self._plain_value(value, plain._replace(loss="the settings around these" if is_stranded else ""), name)

    def _plain(self, value: Instance, name: str) -> object:
        """The portable form of an object that default `torch.load` refuses."""
        if array := numpy_values.parse(value):
            tensor = None if array.is_scalar else numpy_values.as_tensor(value)
            if tensor is None:
                return self._plain_value(value, plain_array(array), name)
            self._changed("A NumPy array became a tensor", name)
            copy = self._as(value, tensor, name)
            assert isinstance(copy, Tensor)
            self.auxiliary.add(copy)
            return copy
        if found := plain_settings(value):
            return self._settings(value, found, name)
        if found := plain_form(value):
            return self._plain_value(value, found, name)
        if value.path == "builtins.bytes" and all(isinstance(arg, bytes) for arg in value.args):
            return self._as(value, b"".join(value.args), name)
        kind, pairs = plain_object(value)
        if kind == "list" and value.path in ("builtins.set", "builtins.frozenset"):
            return self._set(value, (item for _, item in pairs), name, is_frozen=value.path != "builtins.set")
        if kind in ("dictionary", "list"):
            self._changed(f"Each {value.path} became a {kind}", name)
            return self._list(value, pairs, name) if kind == "list" else self._dict(value, pairs, {}, name)
        self._changed(f"Each {value.path} became its {kind}", name)
        return self._remember(value, self._kept(pairs[0][1], name) if pairs else describe(value))
