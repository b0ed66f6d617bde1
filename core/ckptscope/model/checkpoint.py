"""An open checkpoint: what every other part of ckptscope speaks."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ckptscope.base.errors import Severity, closed
from ckptscope.model.contents.index import Index, NamedTensor, tensors_of
from ckptscope.model.documents import Document
from ckptscope.model.dtypes import CODE_DTYPES
from ckptscope.model.format import Format
from ckptscope.model.tensors import Storage, Tensor
from ckptscope.model.view import AmbiguousName, TensorView, unknown_tensor
from ckptscope.storage.sources import ByteSource, FileSource, base_name, is_url, redact

if TYPE_CHECKING:
    from ckptscope.base.jobs import Job
    from ckptscope.model.contents.census import Census
    from ckptscope.model.folders import Folder
    from ckptscope.model.quantized.weight import Weight
    from ckptscope.storage.sinks import Sink


# Only ever a hint: formats are recognised by content.
SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".pkl", ".pt2", ".ptl", ".tar", ".zip")
# What the `Remainder` is, that follows a checkpoint in its file.
TRAILING = "past the end of the checkpoint"


class Problem(NamedTuple):
    """Something that a format's reader noticed, and that `check` reports as a finding."""

    code: str
    message: str
    where: str = ""
    severity: Severity = "error"
    # False where the data can be fetched, so that keeping the rest would be the wrong advice.
    is_loss: bool = True


class Remainder(NamedTuple):
    """A part of a file that is none of its values, so that no export has it. `what` describes it in a few words."""

    what: str
    name: str
    survives_remap: bool = True
    # Its bytes, for `diff`; None where they are compared in another form, or not at all.
    open: Callable[[], ByteSource] | None = None
    of_optimizer: bool = False


class Editor(Protocol):
    """What a format's `rewrite` asks for the new form of each part."""

    def tag(self, storage: Storage) -> str: ...

    def pickle(self, document: Document) -> bytes: ...

    def pieces(self, document: Document) -> Iterator[bytes | bytearray | memoryview]:
        """The same bytes a few at a time, for a pickle that may hold much data."""

    def code(self, source: bytes) -> bytes: ...


class Checkpoint:
    """A file's index. It keeps the file open, so close it or use it in a `with` block.

    `checkpoint["fc.weight"]` is one of its tensors, and `checkpoint.tensors` lists them all.
    """

    # Python would otherwise iterate by indexing with 0, 1, 2 and so on.
    __iter__ = None
    _closed = False

    def __init__(self, format: Format | str, location: str, source: ByteSource) -> None:
        self.container = Format(format) if isinstance(format, str) else format
        self.location = redact(location)
        self.size = source.size
        # How to open this again, which for a URL may hold credentials: never show or store it.
        self.opened_as, self.alone = location, False
        # What the user named, which for a set may be one of its shards. It too may hold credentials.
        self.asked_as = location
        self.root: Any = None
        self.is_wrapped = False
        # Shown beside the root, such as a TorchScript archive's constants.
        self.extras: dict[str, Any] = {}
        # What the format keeps beside the values: safetensors' `__metadata__`, TorchScript's `_extra_files`.
        self.metadata: dict[str, object] = {}
        self.documents: list[Document] = []
        self.storages: list[Storage] = []
        self.code: dict[str, bytes] = {}
        # Checkpoints in this one's byte strings, by their bytes; and its shards or members, by name.
        self.blobs: dict[bytes, Checkpoint] = {}
        self.members: dict[str, Checkpoint] = {}
        self.problems: list[Problem] = []
        # Parts that may name a device where no remap can reach, each in a few words.
        self.out_of_reach: list[str] = []
        self.remainders: list[Remainder] = []
        self.sources = [source]
        self.files = [] if is_url(location) else [location]
        # A folder's other files, which a remap carries along, by name.
        self.companions: dict[str, str] = {}
        # Set where this stands for a whole folder, such as a trainer's, of which it holds the weights.
        self.folder: Folder | None = None
        self.rewrite: Callable[[Editor, Sink], None] | None = None
        # Each is the reason, where the thing cannot be done.
        self.no_remap, self.no_mmap = self.container.no_remap, self.container.no_mmap
        # Records other than storages whose CRC is known, for `--verify`.
        self.summed: dict[str, tuple[int, Callable[[], ByteSource]]] = {}
        # How many NaNs and infinities each tensor that has been read through holds, by its identity.
        self.non_finite: dict[Hashable, tuple[int, int]] = {}

    @property
    def name(self) -> str:
        return base_name(self.location)

    @property
    def format(self) -> str:
        """The name of its container."""
        return self.container.name

    @property
    def loaded_files(self) -> list[Checkpoint]:
        """What a loader is given, one at a time: each shard, or else this checkpoint."""
        return list(self.members.values()) if self.container.is_sharded else [self]

    @property
    def whole_location(self) -> str:
        """That of the folder which this stands for, or else its own."""
        return self.folder.location if self.folder else self.location

    def with_companions(self, job: Job | None = None) -> list[Checkpoint]:
        """This checkpoint, and each of its folder's other states that can be read."""
        companions = self.folder.companions(job) if self.folder else []
        return [self, *(each.checkpoint for each in companions if each.checkpoint)]

    def family(self) -> Iterator[Checkpoint]:
        """This checkpoint and every one inside it."""
        yield self
        for inner in (*self.members.values(), *self.blobs.values()):
            yield from inner.family()

    def with_root(self, root: object) -> Checkpoint:
        """The same open file, seen as holding `root`. Closing either closes both."""
        other = copy.copy(self)
        for name, attribute in vars(Checkpoint).items():
            if isinstance(attribute, functools.cached_property):
                vars(other).pop(name, None)
        other.root = root
        return other

    @functools.cached_property
    def index(self) -> Index:
        blobs = {data: inner.root for each in self.family() for data, inner in each.blobs.items()}
        return Index(self.root, self.extras, blobs)

    @property
    def tensors(self) -> list[NamedTensor]:
        """Every tensor under each of its names, in the file's order."""
        return self.index.tensors

    @functools.cached_property
    def _by_name(self) -> dict[str, Tensor | None]:
        """None for a name that different tensors share."""
        found: dict[str, Tensor | None] = {}
        for name, tensor in self.tensors:
            if found.setdefault(name, tensor) is not tensor:
                found[name] = None
        return found

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._by_name or name in self._decoded_by_name)

    @functools.cached_property
    def quantized(self) -> list[Weight]:
        """The quantized weights that its tensors make up."""
        if CODE_DTYPES.isdisjoint(self.index.dtypes) and None not in self._main_storages:
            return []
        from ckptscope.model.quantized import weights_of

        return weights_of(self)

    @functools.cached_property
    def opaque(self) -> set[Tensor]:
        """Tensors whose elements are no numbers: packed codes, which may pose as floats, and blocks with no decoder."""
        packed = {w.codes for w in self.quantized if not w.is_one_entry and w.codes.numel != w.tensor.numel}
        return packed | {w.codes for w in self.quantized if w.codes.encoding and w.scheme.obstacle}

    @property
    def needs_decoding(self) -> bool:
        """Whether it has weights that torch cannot hold as they are stored, such as GGUF's blocks."""
        return None in self._main_storages and any(t.encoding and t.layout.scheme for t in tensors_of(self.tensors))

    @functools.cached_property
    def _decoded_by_name(self) -> dict[str, Tensor]:
        names = collections.Counter(weight.name for weight in self.quantized)
        weights = (w for w in self.quantized if names[w.name] == 1 and self._by_name.get(w.name, w.codes) is w.codes)
        return {weight.name: weight.tensor for weight in weights}

    def __getitem__(self, name: str) -> TensorView:
        """The tensor with this dotted name. Nothing is read until the view is asked for values.

        A quantized weight goes by the name that it has in the plain model, and its values are decoded.
        """
        if isinstance(name, str) and name in self._decoded_by_name:
            return TensorView(self, name, self._decoded_by_name[name])
        return self.stored(name)

    def stored(self, name: str) -> TensorView:
        """As `checkpoint[name]`, but always the tensor as it lies in the file: a quantized weight's packed codes."""
        if not isinstance(name, str) or name not in self._by_name:
            raise unknown_tensor(name, self._by_name)
        tensor = self._by_name[name]
        if tensor is None:
            raise AmbiguousName(
                f"Several tensors are named {name!r}, since different keys read the same when joined by dots; "
                "use ckptscope.load, and index the result key by key."
            )
        return TensorView(self, name, tensor)

    @functools.cached_property
    def tensor_bytes(self) -> int:
        """Counts each storage once."""
        composite = [tensor for tensor in tensors_of(self.tensors) if tensor.parts or tensor.chunks]
        storages = self._main_storages
        if composite:
            storages = storages.union(*(tensor.storages for tensor in composite))
        return sum(s.nbytes for s in storages if s) + sum(t.nbytes for t in composite if t.chunks)

    @functools.cached_property
    def _main_storages(self) -> set[Storage | None]:
        return {tensor.storage for tensor in tensors_of(self.tensors)}

    @functools.cached_property
    def census(self) -> Census:
        """What each tensor is for."""
        from ckptscope.model.contents.census import Census  # It imports this module.

        return Census(self.root, self.index, self.quantized)

    @property
    def parameters(self) -> int | None:
        """The model's alone, with tied tensors once. None where that cannot be told."""
        return self.census.parameters

    @functools.cached_property
    def elements(self) -> int:
        """Those of every tensor, with tied tensors once."""
        if len(self._main_storages) == len(self.tensors) and None not in self._main_storages:
            return sum([tensor.geometry.numel for tensor in tensors_of(self.tensors)])
        return sum({t.identity: t.numel for _, t in self.tensors if t.kind != "wrapper"}.values())

    def why_not_remappable(self) -> str:
        """Empty for a whole folder, whose files are each rewritten or copied."""
        return "" if self.folder else self.why_not_rewritable()

    def why_not_rewritable(self) -> str:
        # A part with no devices, such as safetensors inside a bundle, is simply copied.
        reasons = (each.no_remap for each in self.family() if each is self or each.container.records_devices)
        return next(filter(None, reasons), "")

    def check_unchanged(self, replacing: str = "") -> None:
        """`replacing` is a file or folder that is about to be replaced, and may be this one."""
        for each in self.family():
            for source in each.sources:
                source.check_unchanged()
                if replacing and isinstance(source, FileSource):
                    source.check_not_superseded(replacing)

    def check_open(self) -> None:
        if self._closed:
            raise closed(self.name)

    @functools.cached_property
    def _member_with(self) -> dict[Storage, Checkpoint]:
        members = self.members.values()
        return {storage: member for member in members for each in member.family() for storage in each.storages}

    def file_with(self, tensor: Tensor) -> Checkpoint:
        """The innermost shard or member that holds a tensor, or else this checkpoint."""
        member = self._member_with.get(tensor.storage) if tensor.storage else None
        return member.file_with(tensor) if member else self

    def check_current(self, tensor: Tensor) -> None:
        """Like `check_unchanged`, but leaves out the shards that hold no part of `tensor`."""
        for source in self.sources:
            source.check_unchanged()
        storages = (piece for piece in tensor.pieces if isinstance(piece, Storage))
        for member in {self._member_with[storage] for storage in storages if storage in self._member_with}:
            member.check_unchanged()

    def close(self) -> None:
        if self.folder:
            self.folder.close()
        for each in self.family():
            each._closed = True
            for source in each.sources:
                source.close()

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name!r}: {self.format}, {len(self.tensors)} tensors>"
