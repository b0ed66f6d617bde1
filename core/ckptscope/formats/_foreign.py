"""Says what a file is, when it is not a checkpoint."""

from __future__ import annotations

import re

from ckptscope.base.errors import Pointer, Unreadable, cut_short
from ckptscope.base.text import format_bytes, listed, shorten
from ckptscope.model.checkpoint import SUFFIXES
from ckptscope.storage.zips.reader import Archive

_GIT_LFS = b"version https://git-lfs"
_OF_A_RUN = r"(?i).*(checkpoint|ckpt|step|epoch|iter)|version_\d|lightning_logs"
_SIGNATURES = [
    (rb"\x89HDF", "an HDF5 file, as Keras writes", "open it with Keras or h5py"),
    (rb"lmgg|tjgg", "a GGML model, from before GGUF", "convert it to GGUF with llama.cpp"),
    (rb"\x93NUMPY", "a NumPy array", "open it with numpy.load"),
    (rb"....TFL3", "a TensorFlow Lite model", "open it with LiteRT or Netron"),
    (rb"....PTMF", "a PyTorch Mobile flatbuffer", "open the TorchScript file that it was made from"),
    (rb"....ET\d\d", "an ExecuTorch program", "open the checkpoint that it was exported from"),
    (rb"\x08[\x01-\x0f][\x12\x1a\x3a\x42]", "an ONNX model", "open it with ONNX Runtime or Netron"),
    (rb"\x04\0\0\0\x01\0\0\0\x03\0\0\0V 1|\x03\0\0\0\x01\0\0\0", "a Lua Torch7 file", "convert it with torchfile"),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", "unpack it with `lz4 -d` and open the result"),
    (rb"[\x81-\x8f][\xa1-\xbf][a-zA-Z]", "a MessagePack file, as Flax writes", "open it with Flax"),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", "unpack it with `zstd -d` and open the result"),
    (rb"7z\xbc\xaf|Rar!", "a 7z or RAR archive", "unpack it and open the result"),
    (rb"PK\x05\x06", "an empty zip", "copy or download it again"),
    (rb"\x89PNG|\xff\xd8\xff|%PDF", "an image or document", "check which file you meant"),
    (rb"/annex/objects/", "a git-annex pointer", "fetch the real file with `git annex get`"),
    (rb"\0{64}", "filled with zeros at its start, as after a failed download", "download it again"),
]


def _what(head: bytes, archive: Archive | None) -> tuple[str, str]:
    if archive:
        names = list(archive.records)
        if all(name.endswith(".npy") for name in names):
            return "a NumPy archive", "open it with numpy.load"
        if "model.weights.h5" in names:
            return "a Keras model", "open it with Keras"
        return f"a zip with no checkpoint in it (it has {listed(names)})", "check which file you meant"
    if not head:
        return "empty", "the save or download failed, so do it again"
    if head.startswith(_GIT_LFS):
        size = re.search(rb"size (\d{1,20})", head)
        real = f" to a file of {format_bytes(int(size[1]))} ({int(size[1]):,} bytes)" if size else ""
        return f"a Git LFS pointer{real}", "fetch the real file with `git lfs pull`"
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)", head, re.IGNORECASE):
        title = re.search(rb"<title[^>]*>\s*([^<]+)", head, re.IGNORECASE)
        titled = f" titled {shorten(title[1].decode(errors='replace').strip())!r}" if title else ""
        return f"a web page{titled}", "download it again from the direct link, signed in if need be"
    for pattern, what, step in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            return what, step
    if re.fullmatch(rb"[\t\n\r -~\x80-\xff]*", head):
        return (f"text that starts {shorten(head.decode(errors='replace'), 40)!r}", "check which file you meant")
    return "in no format that ckptscope knows", "check that it was written by PyTorch and copied whole"


def explain(name: str, head: bytes, folder: list[str] | None, archive: Archive | None) -> Unreadable:
    if folder is not None:
        inside = [entry for entry in folder if entry.endswith(SUFFIXES)]
        if len(inside) > 1 or any(re.match(_OF_A_RUN, entry) for entry in folder):
            one = f", or open one, such as {listed(inside)}" if inside else ""
            return Unreadable(
                f"{name} is a folder with no shard index. If it holds a training run, list its checkpoints with "
                f"`ckptscope history`{one}."
            )
        step = f"open a file in it, such as {listed(inside)}" if inside else "open a checkpoint file instead"
        return Unreadable(f"{name} is a folder with no shard index; {step}.")
    if archive and not archive.complete:
        return cut_short("it ends before the pickle that lists its contents")
    what, step = _what(head, archive)
    kind = Pointer if head.startswith(_GIT_LFS) else Unreadable
    return kind(f"{name} is not a PyTorch checkpoint: it is {what}; {step}.")
