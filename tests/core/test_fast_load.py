import io
import json
import os
from unittest import mock

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import ckptscope
from ckptscope.base import system
from support import files, trees, troubles


@given(tree=trees.TREES, legacy=st.booleans())
def test_equals_torch_load(tmp_path, tree, legacy):
    path = files.save(tree, tmp_path / "f", "cuda:0", legacy)
    ours, theirs = ckptscope.load(path, "cpu", verify=True), torch.load(path, "cpu")
    files.assert_same(ours, theirs)
    assert trees.sharing(ours) == trees.sharing(theirs)
    assert [(t.stride(), t.storage_offset()) for t in trees.leaves(ours)] == [
        (t.stride(), t.storage_offset()) for t in trees.leaves(theirs)
    ]


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("kind", ["zip", "legacy", "deflated", "no direct reads"])
def test_large_storages_of_odd_sizes(tmp_path, cached, kind, monkeypatch):
    state = {str(size): torch.rand(size) for size in (1, 262_144, 262_145, 2_097_153, 5_000_001)}
    path = files.save(state, tmp_path / "f", legacy=kind == "legacy")
    if kind == "deflated":
        path = files.zipped(tmp_path / "g", files.records(path), compression=8)
    if kind == "no direct reads":
        monkeypatch.setattr(system, "open_direct", lambda fd: None)
    monkeypatch.setattr(system, "is_cached", lambda path: cached)
    loaded = ckptscope.load(path)
    files.assert_same(loaded, state)
    assert [t.untyped_storage().nbytes() for t in loaded.values()] == [t.nbytes for t in state.values()]


def test_tensors_own_their_memory(tmp_path):
    loaded = ckptscope.load(files.save(files.big_weights(2, 32), tmp_path / "f"))
    (tmp_path / "f").write_bytes(b"")
    before = psutil.Process().memory_info().rss
    del loaded["layer1.weight"]
    assert before - psutil.Process().memory_info().rss > 30 * files.MIB
    weight = torch.nn.Parameter(loaded["layer0.weight"])
    weight.sum().backward()
    torch.optim.SGD([weight], lr=1).step()
    assert torch.equal(torch.load(io.BytesIO(files.to_bytes(weight))), files.big_weights(1, 32)["layer0.weight"] - 1)


def test_special_tensors(tmp_path):
    state = {
        "s": torch.eye(3).to_sparse(),
        "q": torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.qint8),
        "u": torch.ones(2, dtype=torch.uint16),
    }
    files.assert_same(ckptscope.load(files.save(state, tmp_path / "f")), state)


@pytest.mark.parametrize(
    ("name", "words"),
    [("truncated", "lacks the data"), ("bitflip", "0.weight"), ("os.system", "refuses"), ("npu", "no npu:0")],
)
def test_raises_our_error(tmp_path, name, words):
    with pytest.raises(ckptscope.CkptscopeError, match=words):
        ckptscope.load(troubles.CASES[name][2](tmp_path / "f"), verify=True)
    assert not (tmp_path / "f.ran").exists()


def test_a_file_that_shrinks_mid_load_returns_nothing(tmp_path):
    path = files.save(files.big_weights(2), tmp_path / "f")
    allocate = system.allocate_pages
    with (
        mock.patch.object(
            system, "allocate_pages", lambda size, huge: (os.truncate(path, 9 << 20), allocate(size, huge))[1]
        ),
        pytest.raises(ckptscope.CkptscopeError),
    ):
        ckptscope.load(path)


def test_fills_a_model_in_place(tmp_path):
    state = files.training_checkpoint("module.")["state_dict"]
    state["module.0.weight"] = state["module.0.weight"].t().contiguous().t()
    state["module.2.weight"] = state["module.2.weight"].half()
    path, model, reference = files.save({"model": state}, tmp_path / "f", "cuda:0"), files.net(), files.net()
    address = model[0].weight.data_ptr()
    with pytest.raises(ckptscope.CkptscopeError, match="give a prefix"):
        ckptscope.load(path, into=model)
    files.assert_same(model.state_dict(), files.weights())
    ckptscope.load(path, into=model, prefix="model.module")
    reference.load_state_dict({key.removeprefix("module."): value for key, value in state.items()})
    files.assert_same(model.state_dict(), reference.state_dict())
    assert model[0].weight.data_ptr() == address


ON_DEVICE = """
import json, sys, torch, ckptscope, ckptscope.torch_io.entry
def status(field):
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith(field))
path, device = sys.argv[1:]
torch.ones(1).to(device)
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
ours = ckptscope.load(path, device)
is_twin = device.startswith("twin")
host = status("VmHWM") - before - (torch.accelerator.memory_allocated(0) if is_twin else 0)
counters = torch.twin.counters() if is_twin else None
theirs = torch.load(path)
same = all(torch.equal(ours[key].cpu(), theirs[key]) for key in theirs)
print(json.dumps([host, same, {key: t.device.type for key, t in ours.items()}, counters]))
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="resets the peak through /proc")
@pytest.mark.parametrize("mib", [24, 160])
def test_host_memory_stays_flat_on_the_way_to_a_device(tmp_path, accelerator, mib):
    path = files.save({**files.big_weights(2, mib), "rng": torch.get_rng_state()}, tmp_path / "f")
    host, same, devices, counters = json.loads(files.python(ON_DEVICE, path, accelerator))
    kind = accelerator.partition(":")[0]
    assert (same, devices) == (True, {"layer0.weight": kind, "layer1.weight": kind, "rng": "cpu"})
    assert host < 32 * files.MIB
    if counters:
        pieces = 2 * mib // 4
        assert (counters["pinned_async_copies_in"], counters["events_recorded"], counters["events_awaited"]) == (
            pieces,
            pieces,
            pieces - 4,
        )


def test_a_state_dict_of_copies_is_refused_and_one_of_views_is_filled(tmp_path):
    class Views(torch.nn.Linear):
        def state_dict(self):
            return super().state_dict()

    class Copies(torch.nn.Linear):
        def state_dict(self, **options):
            return {name: tensor.half() for name, tensor in super().state_dict(**options).items()}

    path = files.save({"weight": torch.ones(2, 2), "bias": torch.ones(2)}, tmp_path / "f")
    assert ckptscope.load(path, into=Views(2, 2))["weight"].sum() == 4
    with pytest.raises(ckptscope.CkptscopeError, match="makes anew"):
        ckptscope.load(path, into=Copies(2, 2))


def test_a_record_longer_than_its_storage_raises(tmp_path):
    members = files.records(files.save(torch.ones(10), tmp_path / "a")) | {"a/data/0": bytes(80)}
    with pytest.raises(ckptscope.CkptscopeError, match="not of the size"):
        ckptscope.load(files.zipped(tmp_path / "f", members))


def with_buffers(**buffers):
    model = torch.nn.Module()
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


SIZE = 600_000
ODD_TARGETS = {
    "negative bit": lambda flat: {"a": torch._neg_view(flat)},
    "imaginary part of a conjugate": lambda flat: {"a": flat.view(torch.complex64).conj().imag[:1]},
    "conjugate bit": lambda flat: {"a": flat.view(torch.complex64).conj()},
    "large, then small inside it": lambda flat: {"a": flat, "b": flat[5:9]},
    "small, then large around it": lambda flat: {"a": flat[5:9], "b": flat},
    "two that overlap": lambda flat: {"a": flat[: SIZE - 9], "b": flat[9:]},
    "plain, then strided": lambda flat: {"a": flat[:8], "b": flat[:8:2]},
    "tied around another": lambda flat: {"a": (tied := flat[:8]), "b": flat[2:4], "c": tied},
    "two views of the same bytes": lambda flat: {"a": flat[:8], "b": torch._neg_view(flat[:8])},
    "side by side": lambda flat: {"a": flat[:8].view(2, 4), "b": flat[8:]},
    "interleaved": lambda flat: {"a": flat[::2], "b": flat[1::2]},
    "odd strides that never meet": lambda flat: {"a": flat.as_strided((3, 2), (2, 3))},
    "expanded by one": lambda flat: {"a": flat[:4].expand(1, 4)},
}


@pytest.mark.parametrize("kind", ODD_TARGETS)
def test_odd_targets_are_filled_as_load_state_dict_fills_them(tmp_path, kind):
    ours, theirs = torch.zeros(SIZE), torch.zeros(SIZE)
    state = {name: torch.randn(t.shape, dtype=t.dtype) for name, t in ODD_TARGETS[kind](ours).items()}
    with_buffers(**ODD_TARGETS[kind](theirs)).load_state_dict(state)
    ckptscope.load(files.save(state, tmp_path / "f"), into=with_buffers(**ODD_TARGETS[kind](ours)))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("shape", "stride"), [((3, 4), (0, 1)), ((3, 4), (1, 1)), ((2, 2), (9, 9))])
def test_a_target_that_overlaps_itself_is_refused_before_any_write(tmp_path, shape, stride):
    model = with_buffers(first=torch.zeros(2).double(), odd=torch.zeros(20).as_strided(shape, stride))
    path = files.save({"first": torch.ones(2), "odd": torch.rand(shape)}, tmp_path / "f")
    with pytest.raises(ckptscope.CkptscopeError, match="odd share memory"):
        ckptscope.load(path, into=model)
    assert not model.first.any()
    assert not model.odd.any()


@pytest.mark.skipif(not system.LINUX, reason="only Linux has direct reads")
def test_safetensors_at_either_alignment_is_read_directly_when_cold(tmp_path, monkeypatch):
    state = {"a": torch.rand(6_000_000), "b": torch.rand(700_001)}
    monkeypatch.setattr(system, "is_cached", lambda path: False)
    starts = set()
    for padding in (0, 8):
        save_file(state, path := tmp_path / f"{padding}.safetensors", {"pad": "x" * padding})
        starts.add(int.from_bytes(path.read_bytes()[:8], "little") % 16)
        with mock.patch.object(system, "open_direct", wraps=system.open_direct) as opening:
            files.assert_same(dict(ckptscope.load(path)), state)
        assert opening.call_count == 4
    assert starts == {0, 8}


@pytest.mark.parametrize("padding", [0, 8])
def test_float64_is_aligned_for_view_as_complex_when_cold(tmp_path, monkeypatch, padding):
    state = {"pairs": torch.rand(1 << 17, 2, dtype=torch.float64)}
    save_file(state, path := tmp_path / "f.safetensors", {"pad": "x" * padding})
    monkeypatch.setattr(system, "is_cached", lambda path: False)
    pairs = ckptscope.load(path)["pairs"]
    assert pairs.data_ptr() % 16 == 0
    assert torch.equal(torch.view_as_complex(pairs)[[1, 4]], torch.view_as_complex(state["pairs"])[[1, 4]])


THROUGH_THE_RING = """
import json, sys, threading, torch, ckptscope
from ckptscope.base import system
from ckptscope.torch_io import ring
path, device, cache = sys.argv[1:]
system.is_cached = lambda path: cache == "warm"
if cache == "cold, with no direct reads":
    system.open_direct = lambda fd: None
read_all, batches, others_are_done = ring.read_all, [], threading.Event()
def slow_at_first(reads, **options):
    batches.append(len(reads))
    if len(batches) == 1 and cache == "cold":
        assert others_are_done.wait(120), "the first read held up the others"
    elif len(batches) == 7:
        others_are_done.set()
    read_all(reads, **options)
ring.read_all = slow_at_first
ours, theirs = ckptscope.load(path, device), torch.load(path)
print(json.dumps([all(torch.equal(ours[key].cpu(), theirs[key]) for key in theirs), max(batches)]))
"""


@pytest.mark.parametrize("cache", ["warm", "cold", "cold, with no direct reads"])
def test_tensors_of_every_size_reach_a_device_and_small_ones_share_a_buffer(tmp_path, accelerator, cache):
    sizes = [(9 << 20) + 1, *range(1, 300), 1 << 20, (4 << 20) - 1, 5, 4 << 20, (13 << 20) + 4097, (1 << 20) + 3]
    state = {str(at): torch.randint(256, (size,), dtype=torch.uint8) for at, size in enumerate(sizes)}
    same, most_in_a_buffer = json.loads(
        files.python(THROUGH_THE_RING, files.save(state, tmp_path / "f"), accelerator, cache)
    )
    assert same
    assert most_in_a_buffer >= 299
