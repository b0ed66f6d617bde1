"""Each way of calling `ckptscope.load`, held against torch's own."""

import argparse
import contextlib
import copy
import gzip
import io
import json
import os
import pickle
import tempfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ckptscope
from ckptscope.base.errors import DeviceMissing, UsageError
from ckptscope.torch_io.transfer import Transfer
from support import files, servers, trees


class Counting(io.BytesIO):
    count = 0

    def read(self, size=-1):
        data = super().read(size)
        self.count += len(data)
        return data


class Runs:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


CPU = torch.device("cpu")
TO_CPU = {
    "string": "cpu",
    "device": CPU,
    "dict": {"cuda:1": "cpu"},
    "function": lambda storage, tag: storage,
}


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("kind", TO_CPU)
def test_map_location_by_name_and_by_position(tmp_path, kind, legacy):
    path = files.save(files.training_checkpoint(), tmp_path / "f", "cuda:1", legacy)
    theirs = torch.load(path, TO_CPU[kind])
    files.assert_same(ckptscope.load(path, TO_CPU[kind]), theirs)
    files.assert_same(ckptscope.load(f=path, map_location=TO_CPU[kind], weights_only=True), theirs)


def test_a_dict_may_hold_devices_and_leaves_other_tags_alone(tmp_path):
    path = files.save(files.weights(), tmp_path / "f", "cuda:7")
    files.assert_same(ckptscope.load(path, {torch.device("cuda:7"): CPU}), files.weights())
    for map_location in ({"cuda:0": "cpu"}, lambda storage, tag: None):
        with pytest.raises(DeviceMissing, match="no cuda:7"):
            ckptscope.load(path, map_location)


def test_a_function_is_handed_what_torch_hands_it(tmp_path):
    state = {**files.big_weights(3, 16), "small": (small := torch.arange(4.0)), "tied": small[1:]}
    path = files.save(state, tmp_path / "f", lambda storage: "cuda:1" if storage.nbytes() == 16 else "cpu")

    def calls(load):
        seen = []

        def note(storage, tag):
            seen.append((type(storage), storage.device, storage.nbytes(), storage[7], tag))
            return None if tag == "cpu" else storage.clone().fill_(0)

        return seen, load(path, note)

    files.assert_same(calls(ckptscope.load), calls(torch.load))


@pytest.mark.parametrize("meta", ["meta", torch.device("meta"), {"cuda:0": "meta"}])
def test_meta_reads_no_data(meta):
    data = files.to_bytes({**files.big_weights(2), "view": torch.ones(4, 4).half().t()[1:]}, "cuda:0")
    ours, theirs = ckptscope.load(file := Counting(data), meta), torch.load(io.BytesIO(data), meta)
    assert file.count < files.MIB
    for found, expected in zip(ours.values(), theirs.values(), strict=True):
        assert found.is_meta
        assert found.dtype == expected.dtype
        assert found.shape == expected.shape
        assert found.stride() == expected.stride()


ON_TWIN = """
import json, sys, torch, ckptscope
path, folder = sys.argv[1:]
def places(state):
    tensors = state["state_dict"]["0.weight"], state["optimizer"]["state"][0]["step"], state["rng"]
    return [[str(tensor.device), tensor.cpu().tolist()] for tensor in tensors]
ways = [
    "twin:1", "twin", torch.device("twin:0"), {"cpu": "twin:1"},
    lambda storage, tag: storage.to(device=torch.device("twin:1")) if storage.nbytes() == 128 else None,
]
print(json.dumps({
    "ours": [places(ckptscope.load(path, map_location=way)) for way in ways],
    "theirs": [places(torch.load(path, map_location=way)) for way in ways],
    "device": [place for place, _ in places(ckptscope.load(path, "twin:1"))],
    "folder": [str(tensor.device) for tensor in ckptscope.load(folder, "twin:1").values()],
}))
"""


@pytest.mark.filterwarnings("ignore:torch.distributed")
def test_map_location_moves_everything_and_device_spares_rng_and_steps(tmp_path, twin):
    path = files.save(files.training_checkpoint(), tmp_path / "f")
    dcp.save({"w": torch.ones(2), "rng": torch.get_rng_state()}, checkpoint_id=tmp_path / "d")
    found = json.loads(files.python(ON_TWIN, path, tmp_path / "d"))
    assert found["ours"] == found["theirs"]
    assert [place for place, _ in found["ours"][0]] == ["twin:1"] * 3
    assert found["device"] == ["twin:1", "cpu", "cpu"]
    assert found["folder"] == ["twin:1", "cpu"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cpu", "map_location": "cpu"}, "only one"),
        ({"weights_only": False}, "never does"),
        ({"pickle_module": pickle}, "never does"),
        ({"map_location": "gpu"}, "not a device"),
        ({"map_location": lambda storage, tag: "cpu"}, "return a storage"),
        ({"map_location": "cpu", "into": files.net()}, "where it is"),
        ({"encoding": "morse"}, "not an encoding"),
        ({"select": ["w"]}, "one dotted name"),
        ({"f": "other"}, "one file"),
    ],
)
def test_wrong_arguments_are_explained_and_run_nothing(tmp_path, options, words):
    path = files.save({"w": torch.ones(1), "x": Runs(tmp_path / "ran")}, tmp_path / "f")
    with pytest.raises(UsageError, match=words):
        ckptscope.load(path, **options)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("select", [None, "args"])
def test_safe_globals_are_honoured(tmp_path, select):
    path = files.save({"args": argparse.Namespace(lr=0.1)}, tmp_path / "f")
    with pytest.raises(ckptscope.CkptscopeError, match="refuses"):
        ckptscope.load(path, select=select)
    with torch.serialization.safe_globals([argparse.Namespace]):
        theirs = torch.load(path)
        assert ckptscope.load(path, select=select) == (theirs[select] if select else theirs)


def test_encoding_is_that_of_python_2_strings(tmp_path):
    data = files.to_bytes("caf?", legacy=True).replace(files.text("caf?"), b"U\4caf\xe9")
    path = files.write(tmp_path / "f", data)
    assert ckptscope.load(path, encoding="latin1") == torch.load(path, encoding="latin1") == "café"
    with pytest.raises(ckptscope.CkptscopeError, match="latin1"):
        ckptscope.load(path)


def test_mmap_maps_the_file_and_never_writes_to_it(tmp_path):
    path = files.save(files.big_weights(2, 2), tmp_path / "f")
    before, ours = path.read_bytes(), ckptscope.load(path, mmap=True)
    files.assert_same(ours, torch.load(path, mmap=True))
    first, second = ours.values()
    offsets = [before.index(files.raw(tensor)[:64]) for tensor in (first, second)]
    assert second.data_ptr() - first.data_ptr() == offsets[1] - offsets[0]
    first.zero_()
    assert path.read_bytes() == before
    files.assert_same(ckptscope.load(io.BytesIO(before), mmap=True), torch.load(path))


@contextlib.contextmanager
def holding(kind, data, path):
    if kind == "memory":
        yield io.BytesIO(data)
    elif kind == "temporary":
        with tempfile.NamedTemporaryFile(dir=path.parent) as file:
            file.write(data)
            file.seek(0)
            yield file
    elif kind == "gzip":
        with gzip.open(files.write(path, gzip.compress(data, 1))) as file:
            yield file
    else:
        with open(files.write(path, data), "rb", buffering=0 if kind == "unbuffered" else -1) as file:
            yield file


@pytest.mark.parametrize("kind", ["memory", "buffered", "unbuffered", "temporary", "gzip"])
def test_an_open_file_gives_one_save_after_another(tmp_path, kind):
    saves = [files.weights(), {"epoch": 3}, files.big_weights(2, 1)]
    data = b"header" + b"".join(files.to_bytes(save, legacy=True) for save in saves) + files.to_bytes(saves[2])
    theirs = io.BytesIO(data)
    with holding(kind, data, tmp_path / "f") as ours:
        assert ours.read(6) == theirs.read(6)
        for _ in saves:
            files.assert_same(ckptscope.load(ours), torch.load(theirs))
            assert ours.tell() == theirs.tell()
        files.assert_same(ckptscope.load(ours), torch.load(theirs))
        with pytest.raises(EOFError, match=r"seek\(0\)"):
            ckptscope.load(ours)
        assert not ours.closed


def test_a_failed_load_leaves_the_position_alone():
    file = io.BytesIO(b"abc" + files.to_bytes(files.weights(), "cuda:7", legacy=True))
    file.seek(3)
    with pytest.raises(DeviceMissing):
        ckptscope.load(file)
    assert file.tell() == 3


def test_files_that_cannot_be_loaded_from_are_explained(tmp_path):
    path = files.save(files.weights(), tmp_path / "f")
    reading, writing = os.pipe()
    with open(path) as text, open(reading, "rb") as pipe, open(writing, "wb") as sink:
        for file, words in [(text, "text mode"), (pipe, "cannot seek"), (sink, "for reading"), (b"PK", "BytesIO")]:
            with pytest.raises(UsageError, match=words):
                ckptscope.load(file)
    with pytest.raises(UsageError, match="closed"):
        ckptscope.load(text)


def test_later_saves_are_not_read_and_may_be_damaged(tmp_path):
    data = files.to_bytes(files.weights(), legacy=True) + files.to_bytes(files.big_weights(2), "cuda:7", legacy=True)
    path = files.write(tmp_path / "f", data[:-9])
    files.assert_same(ckptscope.load(path), torch.load(path))
    ckptscope.load(file := Counting(data))
    assert file.count < files.MIB


@given(tree=trees.TREES, legacy=st.booleans())
def test_select_equals_that_part_of_torch_load(tmp_path, tree, legacy):
    path = files.save({"before": torch.ones(3), "part": tree}, tmp_path / "f", "cuda:0", legacy)
    ours, theirs = ckptscope.load(path, "cpu", select="part", verify=True), torch.load(path, "cpu")["part"]
    files.assert_same(ours, theirs)
    assert trees.sharing(ours) == trees.sharing(theirs)


@pytest.mark.parametrize("into", [False, True])
def test_select_neither_reads_nor_builds_the_rest(tmp_path, into):
    state = {"big": files.big_weights(2), "x": Runs(tmp_path / "ran"), **files.training_checkpoint("module.")}
    file = Counting(files.to_bytes(state, lambda storage: "cuda:7" if storage.nbytes() > files.MIB else "cpu"))
    ours = ckptscope.load(file, select="state_dict.module", into=files.net() if into else None, verify=True)
    theirs = state["state_dict"]
    torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(theirs, "module.")
    files.assert_same(ours, theirs)
    assert ours._metadata == theirs._metadata
    assert file.count < files.MIB
    assert not (tmp_path / "ran").exists()


def test_select_of_special_tensors_leaves_and_safetensors(tmp_path):
    part = {
        "sparse": torch.eye(3).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.qint8),
        "new dtype": torch.ones(2, dtype=torch.uint16),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "values": [{1, 2}, b"\xff", 1j, CPU, torch.float16, torch.Size([2])],
    }
    path = files.save({"first": torch.ones(1), "part": part}, tmp_path / "f")
    files.assert_same(ckptscope.load(path, select="part"), torch.load(path)["part"])
    assert ckptscope.load(path, select="part.values.2") == 1j
    with pytest.raises(ckptscope.CkptscopeError, match="it has: first, part"):
        ckptscope.load(path, select="absent")
    save_file(files.weights(), tmp_path / "f.safetensors")
    files.assert_same(ckptscope.load(tmp_path / "f.safetensors", select="2")["weight"], files.weights()["2.weight"])


def test_verify_with_select_checks_that_part(tmp_path):
    data = files.to_bytes({"good": torch.ones(9), "bad": (bad := torch.arange(9.0))})
    path = files.write(tmp_path / "f", data.replace(files.raw(bad), bytes(36)))
    assert ckptscope.load(path, select="good", verify=True).sum() == 9
    with pytest.raises(ckptscope.CkptscopeError, match="failed the CRC"):
        ckptscope.load(path, select="bad", verify=True)


@pytest.mark.filterwarnings("ignore:torch.distributed")
def test_a_distributed_folder_gives_its_nested_values(tmp_path):
    odd = {"empty": torch.ones(0, 2), "flag": torch.tensor(True), "turned": torch.rand(2, 3).bfloat16().t()}
    state = {"model": dict(files.weights()), "groups": [{"lr": 0.1, "betas": (0.9, 0.99), **odd}], "epoch": 3}
    dcp.save(state, checkpoint_id=tmp_path)
    files.assert_same(ckptscope.load(tmp_path, verify=True), state)
    files.assert_same(ckptscope.load(tmp_path, TO_CPU["function"], select="model", verify=True), state["model"])
    assert ckptscope.load(tmp_path, "meta")["model"]["0.weight"].is_meta


class InQuarters(dcp.DefaultSavePlanner):
    """Splits each 4 x 4 tensor as four ranks would."""

    def create_local_plan(self):
        items = []
        for name, tensor in self.state_dict.items():
            for corner in map(torch.Size, [(0, 0), (0, 2), (2, 0), (2, 2)]):
                chunk = metadata.ChunkStorageMetadata(corner, torch.Size([2, 2]))
                data = planner.TensorWriteData(chunk, metadata.TensorProperties(tensor.dtype), tensor.shape)
                index = metadata.MetadataIndex(name, corner)
                items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
        self.plan = planner.SavePlan(items, planner_data=self.mappings)
        return self.plan

    def resolve_data(self, item):
        row, column = item.index.offset
        return self.state_dict[item.index.fqn][row : row + 2, column : column + 2].clone()


@pytest.mark.filterwarnings("ignore:torch.distributed")
def test_chunks_are_joined_as_torch_joins_them(tmp_path):
    dcp.save({"model": {"weight": torch.rand(4, 4)}}, checkpoint_id=tmp_path / "d", planner=InQuarters())
    dcp_to_torch_save(tmp_path / "d", tmp_path / "f")
    theirs = torch.load(tmp_path / "f")
    files.assert_same(ckptscope.load(tmp_path / "d"), theirs)
    filled = ckptscope.load(tmp_path / "d", select="model", into=torch.nn.Linear(4, 4, bias=False))
    files.assert_same(dict(filled), theirs["model"])


def without(state, *keys):
    for key in keys:
        del state[key]
    return state


def with_extras(state):
    extras = {"2.odd": torch.ones(1), "epoch": 3, "0.note": "a", "optimizer": {"m": torch.ones(1)}, "1": None}
    state.update(extras)
    return state


MISMATCHES = {
    "none": lambda state: state,
    "missing": lambda state: without(state, "2.bias", "0.weight"),
    "counter of a new file": lambda state: without(state, "1.num_batches_tracked"),
    "counter of an old file": lambda state: dict(without(state, "1.num_batches_tracked")),
    "unexpected": with_extras,
}


@pytest.mark.parametrize("kind", MISMATCHES)
def test_into_reports_the_keys_that_load_state_dict_does(tmp_path, kind):
    path = files.save({"model": MISMATCHES[kind](files.weights())}, tmp_path / "f")
    theirs = files.net().load_state_dict(torch.load(path)["model"], strict=False)
    ours = ckptscope.load(path, select="model", into=(model := files.net()), strict=False)
    assert ours.missing_keys == theirs.missing_keys
    assert ours.unexpected_keys == theirs.unexpected_keys
    files.assert_same(torch.load(io.BytesIO(files.to_bytes(ours))), model.state_dict())
    assert ckptscope.load(io.BytesIO(files.to_bytes(ours)), into=model).unexpected_keys == []


@pytest.mark.parametrize("save", [files.to_bytes, pickle.dumps, lambda state: files.to_bytes(copy.deepcopy(state))])
def test_the_lists_are_not_saved_with_the_result(tmp_path, save):
    path = files.save({**files.weights(), "stray": torch.ones(1)}, tmp_path / "f")
    result = ckptscope.load(path, into=(model := files.net()), strict=False)
    assert result.unexpected_keys == ["stray"]
    assert b"_keys" not in save(result)
    assert vars(torch.load(io.BytesIO(files.to_bytes(result)))) == vars(model.state_dict())


@pytest.mark.parametrize("into", [False, True])
def test_a_download_without_an_etag_is_confirmed(tmp_path, into, monkeypatch):
    path, run = files.save(files.weights(), tmp_path / "f"), Transfer.run
    newer = {key: value + 1 for key, value in files.weights().items()}
    with servers.http_server(tmp_path) as server:
        server.etags = False
        files.assert_same(ckptscope.load(f"{server.url}/f", into=files.net() if into else None), files.weights())
        data = path.read_bytes().replace(files.raw(files.weights()["0.weight"]), files.raw(newer["0.weight"]))
        monkeypatch.setattr(Transfer, "run", lambda self: (run(self), path.write_bytes(data)))
        with pytest.raises(ckptscope.CkptscopeError, match="changed"):
            ckptscope.load(f"{server.url}/f", into=files.net() if into else None)
