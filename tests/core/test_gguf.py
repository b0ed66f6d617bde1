"""GGUF, as the gguf package writes and decodes it."""

import random

import numpy as np
import pytest
import torch

import ckptscope
from ckptscope.model.contents.tree import Tree
from support import files

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType
DECODED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS TQ2_0 MXFP4".split()
PLAIN = "F32 F16 BF16 F64 I8 I16 I32 I64".split()


def blocks(kind, shape=(3, 5, 512), seed=0):
    """Any bytes are valid blocks, and they try every bit."""
    return np.random.default_rng(seed).integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)


def write(path, tensors, settings=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if settings:
        settings(writer)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def small_model():
    values = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    return {
        "blk.0.attn_q.weight": (gguf.quantize(values, Type.Q8_0), Type.Q8_0),
        "blk.0.attn_norm.weight": (values[0], None),
        "output.weight": (gguf.quantize(values, Type.Q4_0), Type.Q4_0),
    }


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model.gguf", small_model(), lambda writer: writer.add_token_list(["a", "é"]))


@pytest.mark.parametrize("name", DECODED)
def test_values_are_the_packages(name, tmp_path):
    data = blocks(Type[name])
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, Type[name])
    with ckptscope.open(write(tmp_path / "m.gguf", {"w": (data, Type[name])})) as checkpoint:
        for index in (..., np.s_[1, ::2, 250:300:3], np.s_[:, :, -1]):
            np.testing.assert_array_equal(checkpoint["w"].numpy(index), expected[index], strict=True)


def test_every_type_has_its_shape_and_size(tmp_path):
    tensors = {kind.name: (blocks(kind), kind) for kind in Type}
    path = write(tmp_path / "m.gguf", tensors)
    info = ckptscope.info(path)
    assert {t.name: (t.shape, t.nbytes) for t in info.tensors} == {
        name: ((3, 5, 512), data.nbytes) for name, (data, _) in tensors.items()
    }
    assert all(tensor.dtype == tensor.name for tensor in info.tensors if tensor.name not in PLAIN)
    assert {weight.scheme for weight in info.quantized if not weight.obstacle} == set(DECODED)
    with ckptscope.open(path) as checkpoint:
        for name in PLAIN:
            assert checkpoint[name].numpy().tobytes() == tensors[name][0].tobytes()
        with pytest.raises(ckptscope.CannotDecode, match="IQ2_XS"):
            checkpoint["IQ2_XS"].numpy()
    assert ckptscope.check(path, on="cpu", verify=True).error is None
    with pytest.raises(ckptscope.CkptscopeError, match="cannot be decoded"):
        ckptscope.export(path, tmp_path / "plain.pth", dequantize=True)


@pytest.mark.parametrize("order", [gguf.GGUFEndian.LITTLE, gguf.GGUFEndian.BIG])
def test_metadata(order, tmp_path):
    tokens = [f"token {number}" for number in range(30_000)]

    def settings(writer):
        writer.add_custom_alignment(128)
        writer.add_float32("eps", 1e-5)
        writer.add_bool("flag", True)
        writer.add_int64("low", -(2**40))
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_token_list(tokens)

    path = write(tmp_path / "m.gguf", {"w": (np.arange(6, dtype=np.float32), None)}, settings, endianess=order)
    with ckptscope.open(path) as checkpoint:
        assert checkpoint.metadata["metadata"] == {
            "general.architecture": "llama",
            "general.alignment": 128,
            "eps": 1e-5,
            "flag": True,
            "low": -(2**40),
            "nested": [[1, 2], [3]],
            "tokenizer.ggml.tokens": tokens,
        }
        assert checkpoint["w"].numpy().tolist() == [0, 1, 2, 3, 4, 5]
        vocabulary = Tree(checkpoint).find(("metadata:metadata", "str:tokenizer.ggml.tokens"))
        assert vocabulary.children[7].detail == "'token 7'"
    assert ckptscope.info(path).metadata["metadata"]["tokenizer.ggml.tokens"] == "list of 30,000"


def test_any_part_of_a_split_file_opens_the_whole(model, tmp_path):
    write(tmp_path / "split.gguf", small_model(), split_max_tensors=1)
    parts = sorted(tmp_path.glob("split-*"))
    info = ckptscope.info(parts[1])
    assert info.parameters == 2 * 8 * 64 + 64
    assert [tensor.shard for tensor in info.tensors] == [part.name for part in parts]
    assert info.metadata["metadata"]["general.architecture"] == "llama"
    assert not ckptscope.diff(model, parts[2]).changed
    assert ckptscope.info(parts[1], alone=True).tensor_count == 1
    parts[2].unlink()
    missing = [found for found in ckptscope.check(parts[0]).findings if found.code == "missing-shard"]
    assert parts[2].name in missing[0].message
    assert "missing-shard" in [problem.code for problem in ckptscope.info(parts[0].rename(tmp_path / "a")).problems]


def test_a_file_that_is_cut_anywhere_says_so(model):
    data = model.read_bytes()
    for size in range(4, len(data) - 32, 23):
        model.write_bytes(data[:size])
        assert ckptscope.check(model).findings[0].code == "truncated"


def test_the_fix_for_a_cut_file_works(model, tmp_path):
    model.write_bytes(model.read_bytes()[:-100])
    files.run("export", model, tmp_path / "out.pth", *ckptscope.check(model).fix_arguments)
    assert list(torch.load(tmp_path / "out.pth")) == ["blk.0.attn_q.weight", "blk.0.attn_norm.weight"]


def test_a_damaged_header_is_read_or_refused(model):
    data, chance = model.read_bytes(), random.Random(0)
    refusals = set()
    for _ in range(400):
        damaged = bytearray(data)
        damaged[chance.randrange(4, 300)] = chance.choice([0, 1, 9, 127, 255])
        model.write_bytes(damaged)
        try:
            ckptscope.info(model)
        except ckptscope.Unreadable as error:
            refusals.add(error.code)
    assert {"truncated", "corrupt", "not-a-checkpoint"} <= refusals


def test_commands_for_torch_say_what_it_is(model, tmp_path):
    report = ckptscope.check(model)
    (note,) = report.findings
    assert "llama.cpp" in note.message
    assert note.fix.repairs.arguments() == ["--dequantize"]
    with pytest.raises(ckptscope.CkptscopeError, match=r"GGUF records no devices.*--to cpu --dequantize"):
        ckptscope.remap(model, tmp_path / "out.gguf", "cpu")
    with pytest.raises(ckptscope.CkptscopeError, match="GGUF"):
        ckptscope.compare(model, device="cpu")
    for options in ({}, {"select": "blk"}, {"into": torch.nn.Linear(1, 1)}):
        with pytest.raises(ckptscope.CkptscopeError, match="--dequantize"):
            ckptscope.load(model, **options)


def test_an_export_decodes_only_when_asked(model, tmp_path):
    with pytest.raises(ckptscope.CkptscopeError, match="--dequantize"):
        ckptscope.export(model, tmp_path / "plain.pth")
    result = ckptscope.export(model, tmp_path / "plain.pth", dequantize=True)
    assert "metadata" in [key for remark in result.left_out for key in remark.keys]
    plain = torch.load(tmp_path / "plain.pth")
    for name, (data, kind) in small_model().items():
        np.testing.assert_array_equal(plain[name], gguf.dequantize(data, kind) if kind else data)
    assert not ckptscope.diff(model, tmp_path / "plain.pth").changed


def test_blocks_that_cannot_be_decoded_are_compared_as_bytes(tmp_path):
    a, b = (write(tmp_path / f"{n}.gguf", {"w": (blocks(Type.IQ2_S, seed=n), Type.IQ2_S)}) for n in (0, 1))
    other = write(tmp_path / "other.gguf", {"w": (blocks(Type.Q8_0), Type.Q8_0)})
    assert not ckptscope.diff(a, a).differs
    assert ckptscope.diff(a, b).changed[0].what == ("value",)
    assert ckptscope.diff(a, other).changed[0].what == ("not compared",)
