import gzip
import io
import mmap
import pickle
import shutil
import subprocess
import zipfile
from collections import OrderedDict

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

import ckptscope
from ckptscope.contents.places import named_devices
from ckptscope.errors import UsageError
from support import files, native, trees


@pytest.fixture
def remap(tmp_path):
    def run(source, to=None, **options):
        run.result = ckptscope.remap(source, tmp_path / "out.pth", to, force=True, verify=True, **options)
        return tmp_path / "out.pth"

    return run


@pytest.fixture
def strict_offsets(monkeypatch):
    """torch computes each storage's offset, and fails if the zip disagrees."""
    monkeypatch.setenv("TORCH_SERIALIZATION_DEBUG", "1")
    if torch.__version__ < "2.7":
        yield
        return
    from torch.utils.serialization import config

    with config.patch({"load.calculate_storage_offsets": True}):
        yield


def devices_of(path):
    with ckptscope.open(path) as checkpoint:
        return {tensor.name: tensor.device for tensor in checkpoint.tensors}


@pytest.mark.parametrize("legacy", [False, True])
def test_the_copy_loads_where_the_original_raises(tmp_path, remap, legacy, no_gpu):
    source = files.save(files.weights(), tmp_path / "модель 1.pth", "cuda:0", legacy)
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(source)
    copy = torch.load(remap(source, "cpu"))
    files.assert_same(copy, files.weights())
    assert copy._metadata == files.weights()._metadata


@given(tree=trees.TREES, legacy=st.booleans(), protocol=st.integers(2, 5))
def test_there_and_back_keeps_every_value(tmp_path, remap, strict_offsets, tree, legacy, protocol):
    source = files.save(tree, tmp_path / "f", legacy=legacy, pickle_protocol=protocol)
    assert files.tags_of(remap(source, "cuda:1")) <= {"cuda:1"}
    back = remap(tmp_path / "out.pth", "cpu")
    for mapped in (False,) if legacy else (False, True):
        loaded = torch.load(back, mmap=mapped, weights_only=protocol == 2)
        files.assert_same(loaded, tree)
        assert trees.sharing(loaded) == trees.sharing(tree)


def test_a_round_trip_is_byte_identical(tmp_path, remap):
    source = files.save({**files.weights(), "none": torch.ones(0)}, tmp_path / "f.pth")
    assert remap(remap(source, "cuda:0"), "cpu").read_bytes() == source.read_bytes()


def test_strings_that_share_a_slot_with_a_tag_stay_and_are_reported(tmp_path, remap):
    tag = "cuda:0"
    source = files.save({tag: torch.ones(1), "note": tag, "b": torch.ones(1), "last": [tag]}, tmp_path / "f", tag)
    files.assert_same(
        torch.load(remap(source, "cpu")), {tag: torch.ones(1), "note": tag, "b": torch.ones(1), "last": [tag]}
    )
    assert remap.result.notes[0].keys == ("cuda:0", "note", "last.0")


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_device_values(tmp_path, remap, protocol):
    values = [torch.device("cuda", 1), torch.device("cuda"), torch.device("cpu"), torch.device("meta"), "cuda"]
    source = files.save(values, tmp_path / "f", pickle_protocol=protocol)
    for target in ("cpu", "cuda:2"):
        assert torch.load(remap(source, target), weights_only=False) == [torch.device(target)] * 3 + values[3:]


def test_many_frames(tmp_path, remap):
    state = {f"{n}" * 40: torch.ones(1) for n in range(2000)}
    files.assert_same(
        torch.load(remap(files.save(state, tmp_path / "f", "cuda:0", pickle_protocol=4), "cpu"), weights_only=False),
        state,
    )


@pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])
def test_plain_pickles(tmp_path, remap, protocol):
    source = files.dump(files.weights(), tmp_path / "f", "cuda:0", protocol)
    source.write_bytes(source.read_bytes() * 2)
    with remap(source, "cpu").open("rb") as copy:
        files.assert_same([pickle.load(copy), pickle.load(copy)], [files.weights()] * 2)


def test_a_plain_pickle_from_python_2(tmp_path, remap):
    with files.tagged("cuda:0"):
        (blob,) = torch.ones(2).storage().__reduce__()[1]
    source = b"\x80\x02ctorch.storage\n_load_from_bytes\nT" + len(blob).to_bytes(4, "little") + blob + b"\x85R."
    copy = remap(files.write(tmp_path / "f", source), "cpu")
    assert pickle.loads(copy.read_bytes(), encoding="bytes").tolist() == [1, 1]


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_archives_in_byte_strings(tmp_path, remap, protocol, kind):
    other = b"PK\3\4" + bytes(200)
    source = files.save(
        {"inner": kind(files.to_bytes(files.weights(), "cuda:0")), "other": other},
        tmp_path / "f",
        pickle_protocol=protocol,
    )
    assert devices_of(source)["inner.0.weight"] == "cuda:0"
    copy = torch.load(remap(source, "cpu"), weights_only=False)
    files.assert_same(torch.load(io.BytesIO(copy["inner"])), files.weights())
    assert (type(copy["inner"]), copy["other"]) == (kind, other)


def test_a_bundle(tmp_path, remap):
    members = {"data": b"{}", "policy.pth": files.to_bytes(files.weights(), "cuda:0"), "v.pth": files.to_bytes({})}
    copy = files.records(remap(files.zipped(tmp_path / "f", members, zipfile.ZIP_DEFLATED), "cpu"))
    assert (list(copy), copy["data"]) == (list(members), b"{}")
    files.assert_same(torch.load(io.BytesIO(copy["policy.pth"])), files.weights())


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_made_by_another_tool_maps_correctly_afterwards(tmp_path, remap, strict_offsets, compression):
    state = {str(n): torch.rand(n + 1) for n in range(15)}
    members = dict(sorted(files.records(files.save(state, tmp_path / "a", "cuda:0")).items()))
    copy = torch.load(remap(files.zipped(tmp_path / "f", members, compression), "cpu"), mmap=True)
    files.assert_same(copy, state)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in copy.values())


def test_no_crcs_and_big_endian(tmp_path, remap):
    members = files.records(files.save(torch.arange(4.0), tmp_path / "a", "cuda:0"))
    members |= {"a/byteorder": b"big", "a/data/0": torch.arange(4.0).numpy().byteswap().tobytes()}
    source = files.zipped(tmp_path / "big", members)
    files.assert_same(torch.load(remap(source, "cpu")), torch.arange(4.0))
    files.assert_same(ckptscope.load(source, "cpu"), torch.arange(4.0))
    files.assert_same(
        torch.load(ckptscope.export(source, tmp_path / "little", to="cpu").destination), torch.arange(4.0)
    )
    files.assert_same(
        torch.load(remap(files.save_without_crcs(files.weights(), tmp_path / "f", "cuda:0"), "cpu")), files.weights()
    )


def test_the_ancient_tar(tmp_path, remap):
    loaded, tags = files.load_with_tags(remap(files.ancient_tar(tmp_path / "f", "cuda:0"), "cpu"))
    files.assert_same(loaded, {"w": torch.arange(6.0).view(2, 3), "v": torch.tensor([2.0, 3.0])})
    assert tags == ["cpu"]


def test_old_tensor_classes(tmp_path, remap):
    files.assert_same(
        torch.load(remap(files.old_class_tensor(tmp_path / "f", b"torch.cuda", b"cuda:0"), "cpu")), torch.arange(4.0)
    )


def test_old_tensor_classes_load_on_a_device(tmp_path, remap, accelerator):
    copy = remap(files.old_class_tensor(tmp_path / "f", b"torch", b"cpu"), accelerator)
    output = files.python(
        "import sys, torch; t = torch.load(sys.argv[1]); print(t.device.type, t.cpu().tolist())", copy
    )
    assert output == f"{accelerator.partition(':')[0]} [0.0, 1.0, 2.0, 3.0]\n"


class FromXla:
    def __reduce__(self):
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, (torch.ones(2), torch.float32, "xla:0", False)


def test_xla_tensors_change_their_argument_and_not_their_data(tmp_path, remap):
    source = files.save({"w": FromXla()}, tmp_path / "f")
    assert devices_of(source) == {"w": "xla:0"}
    files.assert_same(torch.load(remap(source, "cpu")), {"w": torch.ones(2)})
    with ckptscope.open(remap(source, "cuda:0")) as copy:
        assert (copy.tensors[0].device, copy.storages[0].device) == ("cuda:0", "cpu")


def test_a_wrapper_subclass_moves_with_what_it_wraps(tmp_path, remap):
    on_gpu = remap(files.save({"w": TwoTensor(torch.ones(2), torch.zeros(2))}, tmp_path / "f"), "cuda:0")
    assert devices_of(on_gpu) == {"w": "cuda:0", "w.a": "cuda:0", "w.b": "cuda:0"}
    back = torch.load(remap(on_gpu, "cpu"), weights_only=False)["w"]
    assert (back.device.type, back.a.tolist()) == ("cpu", [1, 1])


@pytest.mark.parametrize("ids", [[1], [1, 2]])
def test_data_parallel(tmp_path, remap, ids):
    model = torch.nn.DataParallel(torch.nn.Linear(2, 2))
    vars(model).update(device_ids=ids, output_device=1, src_device_obj=torch.device("cuda", 1), dim=0)
    source = files.save(model.cpu(), tmp_path / "f", "cuda:1")
    exported = ckptscope.export(files.save([model], tmp_path / "g", "cuda:1"), tmp_path / "h", to="cpu").destination
    for copy in (torch.load(remap(source, "cpu"), weights_only=False), torch.load(exported, weights_only=False)[0]):
        assert copy.device_ids == []
        assert torch.equal(copy(torch.ones(2)), model.module(torch.ones(2)))
    moved = files.load_with_tags(remap(source, map={"cuda:1": "cuda:0"}))[0]
    assert (moved.device_ids, moved.output_device, moved.src_device_obj.index) == ([0, *ids[1:]], 0, 0)


def test_what_must_stay_on_the_cpu_does(tmp_path, remap):
    state = files.training_checkpoint() | {
        "quantized": torch.quantize_per_channel(torch.ones(2, 2), torch.ones(2), torch.zeros(2).long(), 0, torch.qint8),
        "sequence": torch.nn.utils.rnn.pack_sequence([torch.ones(2)]),
        "generator": torch.Generator(),
        "mask": torch.ones(9, dtype=torch.uint8),
    }
    devices = devices_of(remap(files.save(state, tmp_path / "f"), "cuda:0"))
    on_cpu = {name for name, device in devices.items() if device == "cpu"}
    steps = {f"optimizer.state.{n}.step" for n in range(6)}
    assert on_cpu == {"rng", "quantized", "sequence.1", "generator.state.2", *steps}
    assert {key for remark in remap.result.stayed for key in remark.keys} == on_cpu
    assert "Generator stays on cpu" in remap.result.notes[0].text


def test_float64_stays_off_mps(tmp_path, remap):
    source = files.save({"a": torch.ones(1), "b": torch.ones(1).double()}, tmp_path / "f", "cuda:0")
    assert devices_of(remap(source, "mps")) == {"a": "mps", "b": "cpu"}


def test_device_by_device(tmp_path, remap):
    source = files.save({str(n): torch.ones(n) for n in (1, 2, 3)}, tmp_path / "f", lambda s: f"cuda:{s.nbytes() // 4}")
    assert list(devices_of(remap(source, map={"cuda:3": "cuda:1", "cuda:1": "cuda:3"})).values()) == [
        "cuda:3",
        "cuda:2",
        "cuda:1",
    ]
    assert list(devices_of(remap(source, "cpu", map={"cuda:2": "cuda"})).values()) == ["cpu", "cuda:0", "cpu"]
    with pytest.raises(UsageError, match="nothing on 'cuda:7'"):
        remap(source, map={"cuda:7": "cpu"})


@pytest.mark.parametrize(
    "target", ["gpu", "gpu:0", "cuda:x", "cdua:0", "cuda:-1", "", "0", "meta", "xla:0", "banana", "nvidia:0", "metal:0"]
)
def test_a_mistyped_target_is_never_written(tmp_path, target):
    with pytest.raises(UsageError):
        ckptscope.remap(files.save(torch.ones(1), tmp_path / "f"), tmp_path / "out", to=target)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("typed", "tag"), [("cpu:0", "cpu"), (" CUDA ", "cuda:0"), (torch.device("xpu", 1), "xpu:1")])
def test_a_target_is_spelled_as_torch_needs(tmp_path, remap, typed, tag):
    assert files.tags_of(remap(files.save(torch.ones(1), tmp_path / "f", "npu:0"), typed)) == {tag}


def test_a_traced_model_runs_forward_afterwards(tmp_path, remap, no_gpu):
    source, model = files.traced_on_gpu(tmp_path / "f")
    with pytest.raises((RuntimeError, NotImplementedError)):
        torch.jit.load(source, map_location="cpu")(torch.ones(4))
    assert torch.equal(torch.jit.load(remap(source, "cpu"))(torch.ones(4)), model(torch.ones(4)))


def test_a_frozen_model_moves_its_constants(tmp_path, remap):
    frozen = torch.jit.freeze(torch.jit.script(torch.nn.Linear(2, 2).eval()))
    frozen.save(tmp_path / "f")
    with ckptscope.open(remap(tmp_path / "f", "cuda:0")) as copy:
        assert (named_devices(copy), len(copy.tensors)) == (["cuda:0"], 2)
    assert torch.equal(torch.jit.load(remap(tmp_path / "out.pth", "cpu"))(torch.ones(2)), frozen(torch.ones(2)))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_libtorch_fails_on_the_original_and_loads_the_copy(tmp_path, remap, no_gpu):
    probe = native.build(native.HERE / "libtorch_probe.cpp", "probe") / "probe"
    subprocess.run([probe, "save", tmp_path], check=True)
    for kind in ("module", "optimizer", "tensor", "vector", "pickle"):
        on_gpu = files.as_if_from_gpu(tmp_path / kind, tmp_path / "gpu")
        original, failed, copy = (
            subprocess.run([probe, "load", kind, path], capture_output=True, text=True)
            for path in (tmp_path / kind, on_gpu, remap(on_gpu, "cpu"))
        )
        assert (original.returncode, failed.returncode, copy.returncode) == (0, 1, 0)
        assert "CUDA" in failed.stderr or "NVIDIA" in failed.stderr
        assert copy.stdout == original.stdout


def test_a_file_over_4_gib_round_trips(tmp_path, strict_offsets):
    if shutil.disk_usage(tmp_path).free < 10 << 30:
        pytest.skip("needs 10 GiB of disk")
    source, copy, size = tmp_path / "f.pth", tmp_path / "copy.pth", (4 << 30) + 64
    with torch.serialization.skip_data():
        torch.save(
            {
                "a": torch.empty(3),
                "big": torch.empty(size, dtype=torch.uint8),
                "z": torch.empty(3),
                "y": torch.empty(1),
            },
            source,
        )
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        mapped = torch.load(source, mmap=True)
    mapped["big"][-1], mapped["z"][:], mapped["y"][:] = 7, 5.0, 6.0
    try:
        ckptscope.remap(source, copy, to="cuda:0")
        assert set(devices_of(copy).values()) == {"cuda:0"}
        ckptscope.remap(copy, copy, to="cpu", force=True)
        back = torch.load(copy, mmap=True)
        assert (len(back["big"]), back["big"][-1], back["z"].tolist(), back["y"].item()) == (size, 7, [5.0] * 3, 6.0)
        assert zipfile.ZipFile(copy).getinfo("f/data/1").file_size == size
    finally:
        source.unlink()
        copy.unlink(missing_ok=True)


def test_an_archive_in_a_numpy_array_is_left_whole_and_reported(tmp_path, remap):
    array = np.frombuffer(files.to_bytes(torch.ones(1), legacy=True), np.uint8)
    assert np.array_equal(torch.load(remap(files.save(array, tmp_path / "f"), "cuda:0"), weights_only=False), array)
    assert remap.result.notes[0].keys == ("an archive inside a NumPy array",)


@pytest.mark.parametrize("legacy", [False, True])
def test_several_saves_in_one_file_are_refused(tmp_path, remap, legacy):
    with pytest.raises(ckptscope.CkptscopeError, match="in a row"):
        remap(files.write(tmp_path / "f", files.to_bytes(torch.ones(1), "cuda:0", legacy=legacy) * 2), "cpu")


@pytest.mark.parametrize("key", [lambda device: device, lambda device: (8, (device,))], ids=["bare", "in a tuple"])
def test_device_keys_never_collapse(tmp_path, remap, key):
    source = files.save({key(torch.device("cuda", n)): torch.ones(n) for n in (1, 2)}, tmp_path / "f")
    assert len(ckptscope.load(source, "cpu")) == 2
    with pytest.raises(ckptscope.CkptscopeError, match="keyed by device"):
        remap(source, "cpu")
    assert len(torch.load(ckptscope.export(source, tmp_path / "copy", to="cpu").destination)) == 2


def test_pickles_and_extra_files_inside_are_reached(tmp_path, remap):
    inner = files.dump(torch.ones(2), tmp_path / "inner", "cuda:0").read_bytes()
    assert pickle.loads(torch.load(remap(files.save(inner, tmp_path / "f"), "cpu"))).tolist() == [1, 1]
    extra = {"state": files.to_bytes(torch.ones(2), "cuda:0")}
    torch.jit.save(torch.jit.script(torch.nn.ReLU()), tmp_path / "script", _extra_files=extra)
    torch.jit.load(remap(tmp_path / "script", "cpu"), _extra_files=extra)
    assert files.tags_of(io.BytesIO(extra["state"])) == {"cpu"}


def test_a_bundle_with_its_own_data_pkl(tmp_path, remap):
    members = {
        "m.pth": files.to_bytes(torch.ones(1), "cuda:0"),
        "data.pkl": pickle.dumps(torch.device("cuda:0")),
        "data/a.csv": b"1",
    }
    copy = files.records(remap(files.zipped(tmp_path / "f", members), "cpu"))
    assert (list(copy), pickle.loads(copy["data.pkl"]), files.tags_of(io.BytesIO(copy["m.pth"]))) == (
        list(members),
        torch.device("cpu"),
        {"cpu"},
    )


def test_a_bundle_keeps_its_dates_and_modes(tmp_path, remap):
    with zipfile.ZipFile(tmp_path / "f", "w") as archive:
        for day, (name, data) in enumerate({"run.sh": b"true", "m.pth": files.to_bytes(torch.ones(1))}.items(), 1):
            info = zipfile.ZipInfo(name, (2021, 3, day, 4, 5, 6))
            info.external_attr = 0o100750 << 16
            archive.writestr(info, data)
    with zipfile.ZipFile(remap(tmp_path / "f", "cuda:0")) as copy:
        stamps = [(info.date_time[:3], info.external_attr >> 16) for info in copy.infolist()]
    assert stamps == [((2021, 3, 1), 0o100750), ((2021, 3, 2), 0o100750)]


def test_a_wrapped_extra_file_is_refused_rather_than_unwrapped(tmp_path, remap):
    tar = files.tarred(tmp_path / "tar", {"m.pth": files.to_bytes(torch.ones(2), "cuda:0")}).read_bytes()
    torch.jit.save(torch.jit.script(torch.nn.ReLU()), tmp_path / "script", _extra_files={"state": tar})
    with pytest.raises(ckptscope.CkptscopeError, match="itself wrapped"):
        remap(tmp_path / "script", "cpu")


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("tag", ["cuda:0", lambda storage: f"cuda:{storage.nbytes() % 8 // 4}"], ids=["shared", "anew"])
def test_a_large_pickle_whose_tensors_are_passed_over(tmp_path, remap, tag, legacy):
    state = {f"layer.{n}": torch.full((n % 2 + 1,), float(n)) for n in range(2500)}
    state |= {"tied": state["layer.7"], "view": state["layer.9"][1:], "p": torch.nn.Parameter(torch.ones(1))}
    state |= {"optimizer": {n: {"m": torch.zeros(2)} for n in range(3)}, "note": "cuda:0"}
    copy = torch.load(remap(files.save(state, tmp_path / "f", tag, legacy), "cpu"))
    files.assert_same(copy, state)
    assert trees.sharing(copy) == trees.sharing(state)


def test_a_pickle_that_reads_a_part_of_a_tensor_again(tmp_path, remap):
    sizes = (2,)

    class Sharing:
        def __reduce__(self):
            storage = torch.ones(2)._typed_storage()
            return torch._utils._rebuild_tensor_v2, (storage, 0, sizes, tuple([1]), False, OrderedDict())  # noqa: C409

    source = files.save([torch.zeros(1), Sharing(), sizes], tmp_path / "f", "cuda:0")
    files.assert_same(torch.load(remap(source, "cpu")), [torch.zeros(1), torch.ones(2), (2,)])


def test_rng_state_and_step_counts_are_told_from_weights(tmp_path, remap):
    def state():
        return torch.zeros(16, dtype=torch.uint8)

    kept = {"cuda": [state()], "torch_cuda_manual_seed": [state()]}
    moved = {"agent.mask": state(), "generator.mask": torch.ones(64).byte(), "state": {"net": {"step": torch.ones(1)}}}
    devices = devices_of(remap(files.save(kept | moved, tmp_path / "f"), "cuda:0"))
    assert [name for name in devices if devices[name] == "cpu"] == ["cuda.0", "torch_cuda_manual_seed.0"]


@pytest.mark.parametrize("form", ["state dict", "pickled", "scripted"])
def test_a_quantized_convolution_keeps_its_bias(tmp_path, remap, form):
    model = torch.nn.Sequential(torch.ao.nn.quantized.Conv2d(1, 2, 1), torch.nn.Linear(2, 2))
    if form == "scripted":
        torch.jit.script(model).save(tmp_path / "f")
    else:
        files.save(model if form == "pickled" else model.state_dict(), tmp_path / "f")
    devices = devices_of(remap(tmp_path / "f", "cuda:0"))
    assert [name for name in devices if devices[name] != "cpu"] == ["1.weight", "1.bias"]


class Asks(torch.nn.Module):
    def forward(self, x, other: str = "cuda:1"):
        if x.device == torch.device("cuda:0"):
            return x.half()
        return x + torch.ones(2, device=torch.device("cuda", 0))


def test_code_that_gives_an_index_apart_or_only_asks(tmp_path, remap):
    torch.jit.script(Asks()).save(tmp_path / "f")
    files.assert_same(torch.jit.load(remap(tmp_path / "f", "cpu"))(torch.ones(2)), torch.full((2,), 2.0))
    assert "'cuda:1'" in remap.result.notes[0].text


class Packs(torch.nn.Module):
    def forward(self, x, lengths):
        return torch.nn.utils.rnn.pack_padded_sequence(x, lengths.cpu()).data + torch.ones(2)


def test_traced_code_still_brings_its_lengths_to_the_cpu(tmp_path, remap):
    torch.jit.trace(Packs(), (torch.ones(3, 2, 2), torch.tensor([3, 2]))).save(tmp_path / "f")
    with ckptscope.open(remap(tmp_path / "f", "cuda:0")) as copy:
        assert named_devices(copy) == ["cpu", "cuda:0"]
    assert "are kept" in remap.result.notes[0].text


def test_every_member_of_a_bundle_is_remapped_or_reported(tmp_path, remap):
    dumped = files.dump((None, torch.ones(2)), tmp_path / "inner", "cuda:0", protocol=0).read_bytes()
    members = {"old.pkl": dumped, "cut.pkl": dumped[:-300], "m.pth.tar": gzip.compress(dumped), "notes": b"a\nb\n"}
    members |= {f"{n}.pt": files.to_bytes(torch.ones(1), "cuda:0") for n in range(30)}
    source, before = files.zipped(tmp_path / "f", members, zipfile.ZIP_DEFLATED), psutil.Process().num_fds()
    with ckptscope.open(source):
        assert psutil.Process().num_fds() - before < 5
    assert pickle.loads(files.records(remap(source, "cpu"))["old.pkl"])[1].tolist() == [1, 1]
    assert remap.result.notes[0].keys == ("cut.pkl", "m.pth.tar")


def test_a_checkpoint_zipped_again_beside_a_readme(tmp_path, remap):
    members = files.records(files.save(files.weights(), tmp_path / "a", "cuda:0")) | {"README.txt": b"hello"}
    files.assert_same(torch.load(remap(files.zipped(tmp_path / "f", members), "cpu")), files.weights())
    assert remap.result.notes[0].keys == ("README.txt",)
    with pytest.raises(ckptscope.CkptscopeError, match="original was kept"):
        ckptscope.remap(tmp_path / "f", tmp_path / "f", "cpu", force=True)
