from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

import ckptscope
from support import files, trees
from support.files import devices_of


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


@pytest.mark.parametrize("key", [lambda device: device, lambda device: (8, (device,))], ids=["bare", "in a tuple"])
def test_device_keys_never_collapse(tmp_path, remap, key):
    source = files.save({key(torch.device("cuda", n)): torch.ones(n) for n in (1, 2)}, tmp_path / "f")
    assert len(ckptscope.load(source, "cpu")) == 2
    with pytest.raises(ckptscope.CkptscopeError, match="keyed by device"):
        remap(source, "cpu")
    assert len(torch.load(ckptscope.export(source, tmp_path / "copy", to="cpu").destination)) == 2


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


@pytest.mark.parametrize("tag", ["cpu", "cuda:0"])
def test_a_long_state_dict_is_retagged_as_a_short_one_is(tmp_path, remap, monkeypatch, tag):
    """Its entries are passed over in runs, unless something later reads their key, tag or tensor."""
    state = OrderedDict((f"layer.{at}", torch.full((2,), float(at))) for at in range(3000))
    state |= {"tied": state["layer.700"], "view": state["layer.900"][1:], "note": tag, "names": list(state)[::500]}
    source = files.save(state, tmp_path / "f", tag)
    in_runs = remap(source, "cuda:1").read_bytes()
    assert files.tags_of(tmp_path / "out.pth") == {"cuda:1"}
    files.assert_same(torch.load(tmp_path / "out.pth", map_location="cpu"), state)
    monkeypatch.setattr("ckptscope.pickles.traced.WORTH_COMPILING_PATTERNS", 1 << 40)
    assert remap(source, "cuda:1").read_bytes() == in_runs
