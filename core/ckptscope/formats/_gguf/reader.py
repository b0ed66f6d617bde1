"""Makes a checkpoint of a GGUF file, or of all the parts of one that was split."""

from __future__ import annotations

import itertools
import math
import re

from ckptscope.base.errors import AccessRefused, Pointer, Unreadable, damaged
from ckptscope.base.parsing import parse_errors
from ckptscope.base.text import counted
from ckptscope.formats._gguf.blocks import BLOCK_TYPES, PLAIN_TYPES, BlockRecipe
from ckptscope.formats._gguf.header import Entry, Header, read_header
from ckptscope.formats._members import note_trailing
from ckptscope.formats._probe import Probe
from ckptscope.model.checkpoint import Checkpoint, Problem, Remainder
from ckptscope.model.format import Format
from ckptscope.model.quantized.layout import Scheme, decoded
from ckptscope.model.tensors import Offsets, Storage, Tensor
from ckptscope.storage import sources

METADATA = "metadata"
_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_UNTESTED = "ckptscope has no tested decoder for it; the gguf package may have one"
_FOR_LLAMA_CPP = Problem(
    "repacked",
    "This is GGUF, which torch.load cannot read. Load it with llama.cpp, or with transformers' "
    "from_pretrained(folder, gguf_file=name).",
    severity="note",
)


def _scheme(entry: Entry, room: int, is_big_endian: bool) -> tuple[Scheme, int]:
    """With the size of its blocks. For a type that is newer than this reader, that is all of its `room`."""
    if (kind := BLOCK_TYPES.get(entry.type)) is None:
        return Scheme(f"type {entry.type}", "GGUF").refused("ckptscope does not know the type"), room
    if not entry.shape or entry.shape[-1] % kind.elements:
        raise damaged(f"the rows of {entry.name[:80]!r} are not whole blocks of {kind.name}")
    scheme = Scheme(kind.name, f"GGUF, blocks of {kind.elements}", BlockRecipe(entry.shape, kind))
    if kind.decode is None:
        scheme = scheme.refused(_UNTESTED)
    elif is_big_endian:
        scheme = scheme.refused("its file is big-endian; convert that with gguf-convert-endian")
    return scheme, math.prod(entry.shape) // kind.elements * kind.nbytes


def _tensor(entry: Entry, room: int, header: Header) -> tuple[Tensor, Storage]:
    if dtype := PLAIN_TYPES.get(entry.type):
        tensor = Tensor(dtype, entry.shape)
        tensor.storage = Storage(entry.name, dtype, tensor.nbytes, None)
        return tensor, tensor.storage
    scheme, nbytes = _scheme(entry, room, header.is_big_endian)
    storage = Storage(entry.name, "uint8", nbytes, None)
    return decoded(scheme, "float32", entry.shape, {"blocks": Tensor("uint8", (nbytes,), storage=storage)}), storage


def _read_file(probe: Probe, format: Format) -> Checkpoint:
    header, size = read_header(probe.source, probe.job), probe.source.size
    checkpoint, offsets = probe.new(format), Offsets(probe.source, header.is_big_endian)
    checkpoint.root = dict.fromkeys(entry.name for entry in header.entries)
    if len(checkpoint.root) < len(header.entries):
        raise damaged("two of its tensors have one name")
    in_order = sorted(header.entries, key=lambda entry: (entry.offset, math.prod(entry.shape)))
    end = header.data_start
    for entry, following in itertools.zip_longest(in_order, in_order[1:]):
        start = header.data_start + entry.offset
        if start < end or entry.offset % header.alignment:
            raise damaged("its tensors overlap, or are not aligned")
        room = following.offset - entry.offset if following else max(size - start, 1)
        checkpoint.root[entry.name], storage = _tensor(entry, room, header)
        offsets.place(storage, min(start, size))
        checkpoint.storages.append(storage)
        end = start + storage.nbytes
    end = min(end + -end % header.alignment, size)
    note_trailing(checkpoint, sources.Window(probe.source, end, size - end))
    if header.settings:
        checkpoint.metadata[METADATA] = header.settings
    return checkpoint


def _settings(file: Checkpoint) -> dict[str, object]:
    found = file.metadata.get(METADATA)
    return found if isinstance(found, dict) else {}


def _open_part(probe: Probe, location: str, number: int, count: int) -> Checkpoint:
    with parse_errors():
        part = probe.open_inner(sources.open_source(location), location)
    settings = _settings(part)
    if (settings.get("split.no"), settings.get("split.count")) != (number, count):
        part.close()
        raise damaged(f"its header does not say that it is part {number + 1} of {count}")
    return part


def _join(whole: Checkpoint, part: Checkpoint, file: str) -> None:
    whole.members[file] = part
    whole.files += part.files
    whole.size += part.size
    if repeated := next((name for name in part.root if name in whole.root), None):
        raise damaged(f"two of its parts hold {repeated[:80]!r}")
    for name, tensor in part.root.items():
        tensor.shard, whole.root[name] = file, tensor
    settings = {key: value for key, value in _settings(part).items() if not key.startswith("split.")}
    whole.metadata[METADATA] = settings | _settings(whole)


def _read_parts(probe: Probe, given: Checkpoint, count: int) -> Checkpoint:
    named = _PART.fullmatch(probe.name)
    if not named or int(named["count"]) != count:
        message = (
            f"{probe.name} is one of {count:,} parts, and the others are found by names that end like "
            f"-00001-of-{count:05d}.gguf. Give it its name back, or pass --alone."
        )
        given.problems.append(Problem("missing-shard", message, probe.name))
        return given
    whole = probe.new(given.container._replace(is_sharded=True, is_folder=True))
    whole.root, whole.size, whole.files = {}, 0, []
    for number in range(count):
        file = f"{named['stem']}-{number + 1:05d}-of-{count:05d}{named['suffix']}"
        try:
            _join(whole, _open_part(probe, sources.join(sources.parent(probe.location), file), number, count), file)
        except (Unreadable, AccessRefused) as error:
            message = f"Part {file} cannot be read. {error}"
            whole.problems.append(Problem("missing-shard", message, file, is_loss=not isinstance(error, Pointer)))
    stated = _settings(given).get("split.tensors.count", len(whole.root))
    if not whole.problems and stated != len(whole.root):
        message = f"Its parts hold {counted(len(whole.root), 'tensor')}, and it says otherwise. Download them again."
        whole.problems.append(Problem("bad-index", message, probe.name))
    return whole


def read_model(probe: Probe, format: Format) -> Checkpoint:
    checkpoint = _read_file(probe, format)
    if probe.depth:
        return checkpoint
    count = _settings(checkpoint).get("split.count")
    if type(count) is int and count > 1 and not probe.alone:
        checkpoint = _read_parts(probe, checkpoint, count)
    checkpoint.problems.append(_FOR_LLAMA_CPP)
    if _settings(checkpoint):
        checkpoint.remainders.append(Remainder("the settings and vocabulary that only GGUF keeps", METADATA))
    return checkpoint
