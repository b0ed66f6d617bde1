import io
import json
import os
import random
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import ckptscope
from fuzz import exercise, seeds
from support import files, systems


def archive_with(pickled, compression=zipfile.ZIP_STORED, **more):
    members = {"a/data.pkl": pickled, "a/version": "3", **{f"a/data/{key[1:]}": data for key, data in more.items()}}
    return files.zipped(io.BytesIO(), members, compression).getvalue()


def tensor_pickle(count=b"K\x01", shape=b"K\x01\x85"):
    storage = (
        b"(" + files.text("storage") + b"ctorch\nFloatStorage\n" + files.text("0") + files.text("cpu") + count + b"tQ"
    )
    return b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\0" + shape + b"K\x01\x85\x89NtR."


def npz():
    np.savez(buffer := io.BytesIO(), a=np.ones(2))
    return buffer.getvalue()


def record_outside():
    data = bytearray(files.to_bytes(torch.ones(1)))
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 42, 1 << 30)
    return data


def safetensors(**offsets):
    header = json.dumps({k: {"dtype": "U8", "shape": [4], "data_offsets": v} for k, v in offsets.items()}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(8)


FOREIGN = {
    "it is empty": b"",
    r"117.7 MiB.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 123456789\n",
    "web page titled 'Quota exceeded'": b"<!DOCTYPE html><html><title>Quota exceeded</title>",
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(9),
    "GGML": b"tjgg\3\0\0\0" + bytes(9),
    "ONNX": b"\x08\x07\x12\x07pytorch",
    "NumPy archive": npz(),
    "text that starts": b"Entry not found",
    "only the index": tensor_pickle(),
}
HOSTILE = {
    "memo index": b"\x80\x02Nr\0\0\0\x06.",
    "length": b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40),
    "deep key": b"\x80\x02})" + b"\x85" * 500_000 + b"Ns.",
    "wide key": b"\x80\x02})q\0" + b"h\0\x86q\0" * 60 + b"Ns.",
    "wide key in pairs": b"\x80\x02ccollections\nOrderedDict\n])q\0" + b"h\0\x86q\0" * 60 + b"N\x86a\x85R.",
    "nesting": b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".",
    "attribute on a class": b"\x80\x02ctorch\ndevice\n}" + files.text("handler") + b"Nsb.",
    "inflated pickle": archive_with(b"\x80\x02" + b"]" * (40 << 20), zipfile.ZIP_DEFLATED),
    "huge storage": archive_with(tensor_pickle(count=b"\x8a\x06\0\0\0\0\0\x01"), _0=bytes(4)),
    "tensor past its storage": archive_with(tensor_pickle(shape=b"K\x09\x85"), _0=bytes(4)),
    "shape of text": archive_with(tensor_pickle(shape=files.text("a") + b"J\xff\xff\xff\x7f\x86"), _0=bytes(4)),
    "duplicate names": archive_with(tensor_pickle(), _a=b"", _A=b""),
    "record outside": record_outside(),
    "overlap": safetensors(a=[0, 4], b=[2, 6]),
}


@pytest.mark.parametrize("words", FOREIGN)
def test_says_what_a_file_really_is(tmp_path, words):
    with pytest.raises(ckptscope.CkptscopeError, match=words):
        ckptscope.open(files.write(tmp_path / "m.pth", FOREIGN[words]))


@pytest.mark.parametrize("name", HOSTILE)
def test_refuses_a_crafted_file_in_bounded_memory(tmp_path, name):
    path = files.write(tmp_path / "m.pth", HOSTILE[name])
    tracemalloc.start()
    try:
        with pytest.raises(ckptscope.CkptscopeError):
            ckptscope.open(path)
        assert tracemalloc.get_traced_memory()[1] < 30 * files.MIB
    finally:
        tracemalloc.stop()


def test_paths_that_are_no_file(tmp_path):
    pipe = os.devnull if systems.ON_WINDOWS else tmp_path / "pipe"
    if not systems.ON_WINDOWS:
        os.mkfifo(pipe)
    (tmp_path / "last.pth").touch()
    for path, words in ((tmp_path, "folder.*last.pth"), (tmp_path / "no", "no file"), (pipe, "regular")):
        with pytest.raises(ckptscope.CkptscopeError, match=words):
            ckptscope.open(path)


def test_a_short_storage_is_never_copied_as_if_whole(tmp_path):
    path = files.write(tmp_path / "f", archive_with(tensor_pickle(count=b"K\x09"), _0=bytes(8)))
    with pytest.raises(ckptscope.CkptscopeError, match="shorter"):
        ckptscope.remap(path, tmp_path / "out", to="cpu")


def test_mutated_files_raise_only_our_error(tmp_path):
    chance, outcomes = random.Random(0), set()
    for seed in seeds(tmp_path):
        assert exercise(seed, tmp_path)
        for _ in range(25):
            data = bytearray(seed)
            for _ in range(chance.randint(1, 3)):
                data[chance.randrange(min(len(data), 2500))] = chance.randrange(256)
            outcomes.add(exercise(bytes(data), tmp_path))
    assert outcomes == {True, False}
