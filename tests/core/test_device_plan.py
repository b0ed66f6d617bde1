"""Plans over several GPUs, and what they predict. None of this needs a device."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import ckptscope
from ckptscope.loading import reports
from ckptscope.loading.allocator import device_usage
from ckptscope.loading.blocks import Cutter
from ckptscope.loading.predict import predict
from ckptscope.loading.results import DeviceInfo, LoadOptions, Machine
from ckptscope.loading.spreading import Spreader
from ckptscope.worker.messages import ModelTensor
from support import files
from support.files import MIB
from support.language_models import Tied

TWO = "cuda:0,cuda:1"
GIB = 1024 * MIB


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """28 MiB of weights."""
    return files.save(Tied().state_dict(), tmp_path_factory.mktemp("tied") / "tied.pth")


def spreader(sizes, ordered=True, whole=()):
    """`sizes` has the MiB under each name, or under several that are tied and joined by spaces."""
    tensors = [ModelTensor(tuple(names.split()), int(size * MIB), 0) for names, size in sizes.items()]
    return Spreader(tensors, Cutter(tensors, [t.names[0] for t in tensors] if ordered else [], whole))


def spread(sizes, *rooms, **options):
    gpus = {f"cuda:{index}": room * MIB for index, room in enumerate(rooms)}
    return spreader(sizes, **options).spread(list(gpus), gpus)


def blocks_of(names, **options):
    return [
        key for block in spread(dict.fromkeys(names.split(), 1), 999, **options).blocks["cuda:0"] for key in block.keys
    ]


def on_machine(path, device, *free):
    gpus = [DeviceInfo(f"cuda:{index}", "GPU", size, size) for index, size in enumerate(free)]
    with ckptscope.open(path) as checkpoint:
        return predict(checkpoint, LoadOptions(device), lambda: Machine(tuple(gpus)), ckptscope.Job())


@pytest.mark.parametrize(
    ("names", "blocks"),
    [
        ("m.emb.word.w m.emb.pos.w m.h.0.a.w m.h.0.experts.1.w m.h.1.a.w head.w", "m.emb m.h.0 m.h.1 head"),
        ("conv.w layer1.0.c.w layer1.1.c.w layer2.0.c.w fc.w fc.b", "conv layer1.0 layer1.1 layer2.0 fc"),
        ("cls_token block0.a.w block0.b.w block1.a.w", "cls_token block0 block1"),
        ("0.net.layer.0.a.w 0.net.layer.1.a.w", "0.net.layer.0 0.net.layer.1"),
        ("net.first.w net.second.w", "net.first net.second"),
    ],
)
def test_blocks_are_layers_and_what_lies_beside_them(names, blocks):
    assert blocks_of(names) == blocks.split()


def test_sorted_names_get_the_models_order_back():
    names = "lm_head.w model.embed_tokens.w model.layers.1.a.w model.layers.10.a.w model.layers.9.a.w model.norm.w"
    layers = [f"model.layers.{number}" for number in (1, 9, 10)]
    assert blocks_of(names, ordered=False) == ["model.embed_tokens", *layers, "model.norm", "lm_head"]
    assert blocks_of("h.0.a.w h.1.a.w ln_f.w wpe.w wte.w", ordered=False) == ["wpe", "wte", "h.0", "h.1", "ln_f"]


def test_a_module_that_the_model_keeps_whole_is_not_opened():
    assert blocks_of("a.0.w a.1.w b.w", whole=["a"]) == ["a", "b"]


def test_the_allocators_rounding_counts():
    """Each 11 MiB takes a segment of 12."""
    layers = {f"l.{number}.w": 11 for number in range(4)}
    assert not spread(layers, 24, 24).spills
    assert spread(layers, 23, 23).device_map == {"l.0": "cuda:0", "l.1": "cuda:1", "l.2": "cpu", "l.3": "cpu"}


def test_gpus_are_filled_in_proportion_to_their_sizes():
    shares = spread({f"l.{number}.w": 10 for number in range(8)}, 300, 100).shares
    assert [share.blocks for share in shares.values()] == [6, 2]


def test_a_block_that_no_gpu_holds_does_not_take_the_rest_to_the_host():
    assert spread({"e.w": 50, "l.0.w": 20, "l.1.w": 20}, 20, 20).device_map == {
        "e": "cpu",
        "l.0": "cuda:0",
        "l.1": "cuda:1",
    }


def test_a_gap_on_a_gpu_is_used_before_the_host():
    assert not spread({"l.0.w": 10, "l.1.w": 30, "l.2.w": 20}, 30, 30).spills


@given(st.lists(st.floats(0, 30), min_size=2, max_size=12), st.lists(st.integers(0, 90), min_size=1, max_size=4))
def test_any_plan_covers_the_model_keeps_its_ties_and_fits(sizes, rooms):
    named = {"embed.w head.w": sizes[0]} | {f"l.{at}.w": size for at, size in enumerate(sizes[1:])}
    found = spread(named, *rooms)
    places = {key: device for device, blocks in found.blocks.items() for block in blocks for key in block.keys}
    assert len(places) == len(sizes) + 1
    assert places["embed"] == places["head"]
    for index, room in enumerate(rooms):
        held = [int(size * MIB) for name, size in named.items() if places[name.split(".w")[0]] == f"cuda:{index}"]
        assert device_usage(held).reserved == found.shares[f"cuda:{index}"].reserved_bytes <= room * MIB


def test_a_plan_is_predicted_for_each_device(tied):
    result = files.run_json("predict", tied, "--device", TWO, "--gpu-memory", "28MiB,28MiB")
    first = {"embed": "cuda:0", "head": "cuda:0"} | {f"layers.{number}": "cuda:0" for number in range(4)}
    wanted = first | {f"layers.{number}": "cuda:1" for number in range(4, 12)} | {"norm": "cuda:1"}
    assert result["plan"]["device_map"] == wanted
    assert result["recommended"] == "stream"
    assert result["recommended_plain"] == "mmap"
    assert result["advice"] == []
    for run in result["runs"]:
        assert run["device_map"] == wanted
        assert [device["peak_bytes"] for device in run["devices"].values()] == [12 * MIB, 16 * MIB + 4096]
        assert run["samples"][-1]["devices"]["cuda:0"]["allocated"] == 12 * MIB
        assert run["fits"]


def test_safetensors_layers_are_planned_by_number(tmp_path):
    state = Tied().state_dict()
    del state["head.weight"]
    save_file(state, path := tmp_path / "model.safetensors")
    device_map = ckptscope.predict(path, device=TWO, gpu_memory="1GiB").plan.device_map
    assert list(device_map) == ["embed", *(f"layers.{number}" for number in range(12)), "norm"]
    assert list(device_map.values()) == ["cuda:0"] * 6 + ["cuda:1"] * 8


@pytest.mark.parametrize(
    ("device", "sizes"),
    [
        (" CUDA:0, cuda:1 ", "28 mib, 28 MiB"),
        ("0,1", "28MiB"),
        ("cuda:0 cuda:1 cpu", "28MiB 28MiB"),
        ([torch.device("cuda", 0), "cuda:1"], [28 * MIB, "28MiB"]),
        ((0, 1), {1: "28MiB", "cuda:0": 28 * MIB, "cpu": "1GiB"}),
    ],
)
def test_devices_and_sizes_as_people_write_them(tied, device, sizes):
    clean = ckptscope.predict(tied, device=TWO, gpu_memory="28MiB,28MiB")
    assert ckptscope.predict(tied, device=device, gpu_memory=sizes) == clean


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "cuda:0,cuda"}, "names cuda:0 twice"),
        ({"device": "cuda:0,mps"}, "mixes kinds"),
        ({"device": TWO, "gpu_memory": "1GiB,1GiB,1GiB"}, "3 sizes for 2 GPUs"),
        ({"device": TWO, "gpu_memory": "24,16GiB"}, "give each size its unit"),
        ({"device": TWO, "gpu_memory": {0: "1GiB"}}, "no size for cuda:1"),
        ({"dtype": "int4"}, "Cannot cast to 'int4'"),
    ],
)
def test_what_makes_no_sense_is_named(tied, options, cause):
    with pytest.raises(ckptscope.UsageError, match=cause):
        ckptscope.predict(tied, **options)


def test_without_sizes_a_plan_uses_what_is_free_less_a_context(tied):
    shares = on_machine(tied, TWO, 8 * GIB, GIB).plan.shares
    assert [share.size_bytes for share in shares.values()] == [8 * GIB - 768 * MIB, GIB]
    unknown = on_machine(tied, TWO)
    assert [share.weights_bytes // MIB for share in unknown.plan.shares.values()] == [14, 14]
    assert {run.fits for run in unknown.runs} == {None}


def test_each_piece_of_advice_holds_when_it_is_taken(tied):
    def foresee(device, **options):
        return ckptscope.predict(tied, device=device, gpu_memory="34MiB", **options)

    result = foresee("cuda:0")
    assert result.recommended is None
    assert result.advice == (
        "In bfloat16 the weights take 14.0 MiB, and would fit (--dtype bfloat16).",
        "It would fit on 2 GPUs of 34.0 MiB (--device cuda:0,cuda:1).",
        "Or leave 10.0 MiB on the host (6 modules, from layers.7 to norm), with --device cuda:0,cpu.",
        "Activations and caches come on top of the weights.",
    )
    assert result.verdict.endswith(" ".join(result.advice))
    assert foresee("cuda:0", dtype="BF16").recommended
    assert "cpu" not in foresee(TWO).plan.shares
    spilled = foresee("cuda:0,cpu")
    assert spilled.recommended
    assert spilled.plan.shares["cpu"].weights_bytes // MIB == 10
    assert spilled.advice[0].startswith("Not all of it fits, so the plan leaves 10.0 MiB on the host")


def test_no_cast_is_advised_for_weights_that_are_small_already(tied):
    advice = ckptscope.predict(tied, device="cuda:0", gpu_memory="22MiB", dtype="fp16").advice
    assert advice[0].startswith("The weights are already in a small dtype")


def test_no_more_gpus_are_advised_for_a_block_that_none_holds(tied):
    assert "More GPUs of 8.0 MiB would not do" in ckptscope.predict(tied, device=TWO, gpu_memory="8MiB").verdict


def test_a_file_saved_on_two_gpus_is_judged_on_each(tmp_path):
    source = files.save({name: torch.zeros(8 * MIB) for name in "ab"}, tmp_path / "cpu.pth")
    ckptscope.remap(source, path := tmp_path / "two.pth", device_map={"a": 0, "b": 1})
    options = {"device": "cuda:1", "strategy": "as-saved"}
    roomy = ckptscope.predict(path, gpu_memory="40MiB", **options)
    assert roomy.runs[0].fits
    assert {name: peaks.peak_bytes for name, peaks in roomy.runs[0].devices.items()} == dict.fromkeys(
        TWO.split(","), 32 * MIB
    )
    message = ckptscope.predict(path, gpu_memory="30MiB", **options).runs[0].message
    assert "32.0 MiB on cuda:0" in message
    assert "32.0 MiB on cuda:1" in message
    text = files.run("predict", path, "--device", "cuda:1", "--gpu-memory", "40MiB", "--strategy", "as-saved").stdout
    assert "cuda:0 peak" in text
    assert "GPU peak" not in text


def test_the_text_and_the_csv_speak_of_each_device(tied):
    text = files.run("predict", tied, "--device", TWO, "--gpu-memory", "1GiB", "--strategy", "stream").stdout
    assert "embed, head, layers.0-4" in text
    assert "14.0 MiB on cuda:0 and 14.0 MiB on cuda:1" in text
    result = ckptscope.predict(tied, device=TWO, gpu_memory="1GiB")
    assert "cuda:1_peak_bytes" in reports.to_csv(result).splitlines()[0]
    assert reports.from_json(reports.to_json(result)) == result


def tags(path):
    with ckptscope.open(path) as checkpoint:
        return {named.name: named.device for named in checkpoint.tensors}


@pytest.fixture
def training(tmp_path):
    state = {f"module.{name}": tensor for name, tensor in Tied(layers=4, width=8).state_dict().items()}
    whole = {"state_dict": state, "extra": {"mean": torch.ones(2)}, "rng_state": torch.get_rng_state()}
    return files.save(whole, tmp_path / "training.pth")


def test_remap_saves_as_planned(training, remap, tmp_path):
    planned = tags(remap(training, TWO))
    assert planned["state_dict.module.head.weight"] == planned["state_dict.module.embed.weight"] == "cuda:0"
    assert planned["state_dict.module.layers.3.mlp.weight"] == "cuda:1"
    assert planned["extra.mean"] == planned["rng_state"] == "cpu"
    prediction = ckptscope.predict(training, device=TWO, gpu_memory="1GiB")
    (tmp_path / "plan.json").write_text(reports.to_json(prediction))
    for given_as in (tmp_path / "plan.json", json.dumps(prediction.plan.device_map)):
        files.run_json("remap", training, tmp_path / "out.pth", "--device-map", given_as, "--force", "--verify")
        assert tags(tmp_path / "out.pth") == planned


def test_remap_leaves_the_rest_to_its_other_options(training, remap):
    found = tags(remap(training, "cuda:2", device_map={"layers.1": "1"}))
    assert found["state_dict.module.layers.1.mlp.weight"] == "cuda:1"
    assert found["state_dict.module.layers.0.mlp.weight"] == "cuda:2"
    assert found["rng_state"] == "cpu"


@pytest.mark.parametrize(
    ("device_map", "cause"),
    [
        ({"embed": 0, "layers": 1}, "no device for state_dict.module.norm.weight"),
        ({"": 0, "head": 1}, "share memory"),
        ({"": 0, "layer.1": 1}, "No key of the device map"),
        ({"": "disk"}, "only accelerate"),
        ("auto", "a way to plan"),
        ({}, "is empty"),
    ],
)
def test_a_map_that_cannot_be_followed_writes_nothing(training, tmp_path, device_map, cause):
    with pytest.raises(ckptscope.UsageError, match=cause) as raised:
        ckptscope.remap(training, tmp_path / "out.pth", device_map=device_map)
    assert raised.value.code == "bad-device-map"
    assert not (tmp_path / "out.pth").exists()
