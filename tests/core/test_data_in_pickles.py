"""Pickles that hold their data are read with their long strings set apart, to the same result in less memory."""

import io
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptscope
from ckptscope.pickles import inert, skeleton
from ckptscope.storage.sources import MemorySource
from support import files
from support.systems import not_on_windows

VALUES = st.recursive(
    st.one_of(st.integers(), st.floats(allow_nan=False), st.text(), st.binary(), st.binary().map(bytearray)),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(value=VALUES, protocol=st.integers(0, 5), read_ahead=st.integers(1, 40))
def test_a_skeleton_gives_the_same_value_and_the_same_bytes(monkeypatch, value, protocol, read_ahead):
    monkeypatch.setattr(skeleton, "_SHORTEST_CUT", 1)
    monkeypatch.setattr(skeleton, "_READ_AHEAD", read_ahead)
    data = pickle.dumps(value, protocol)
    found = skeleton.read_skeleton(MemorySource(b"before" + data + b"after"), 6)
    assert b"".join(found.pieces()) == data
    assert found.size == len(data)
    assert pickle.loads(found.data, buffers=found.values()) == value
    assert skeleton.read_skeleton(MemorySource(data[:-1]), 0) is None


def state():
    return {
        "array": np.arange(300_000.0),
        "weight": torch.arange(300_000.0),
        "small": torch.ones(2),
        "inner": files.to_bytes({"w": torch.ones(3000)}, "cuda:0"),
        "text": "é" * 5000,
        "device": torch.device("cuda:0"),
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("writer", ["pickle", "zip", "legacy"])
def test_the_copy_and_the_findings_are_those_of_a_plain_reading(tmp_path, remap, monkeypatch, writer, protocol):
    if writer == "pickle":
        source = files.dump(state(), tmp_path / "f", "cuda:0", protocol)
    else:
        source = files.save(state(), tmp_path / "f", "cuda:0", writer == "legacy", pickle_protocol=protocol)
    with ckptscope.open(source) as checkpoint:
        assert any(document.skeleton.cuts for document in checkpoint.documents)
    copy, findings = remap(source, "cpu").read_bytes(), ckptscope.check(source, on="cpu").findings
    loaded = pickle.loads(copy) if writer == "pickle" else torch.load(io.BytesIO(copy), weights_only=False)
    assert np.array_equal(loaded["array"], state()["array"])
    assert torch.equal(loaded["weight"], state()["weight"])
    assert torch.load(io.BytesIO(loaded["inner"]))["w"].is_cpu

    monkeypatch.setattr(inert, "read_skeleton", lambda *_: None)
    assert remap(source, "cpu").read_bytes() == copy
    assert ckptscope.check(source, on="cpu").findings == findings


def test_a_file_may_not_ask_for_a_buffer_itself(tmp_path):
    data = pickle.dumps([bytes(2 << 20)], 4)[:-1] + pickle.NEXT_BUFFER + pickle.STOP
    with pytest.raises(ckptscope.CkptscopeError, match="unknown instruction"):
        ckptscope.open(files.write(tmp_path / "f", data))


@pytest.mark.parametrize("protocol", [4, 5])
@not_on_windows("there a read passes through a second buffer")
def test_the_data_is_held_once_and_twice_by_a_remap(tmp_path, protocol):
    source = files.dump([np.ones(2_000_000), torch.ones(4_000_000)], tmp_path / "f", "cuda:0", protocol)
    tracemalloc.start()
    try:
        with ckptscope.open(source) as checkpoint:
            assert len(checkpoint.tensors) == 1
            assert tracemalloc.get_traced_memory()[1] < 1.3 * source.stat().st_size
            ckptscope.remap(checkpoint, tmp_path / "copy", to="cpu")
            assert tracemalloc.get_traced_memory()[1] < 2.3 * source.stat().st_size
    finally:
        tracemalloc.stop()
