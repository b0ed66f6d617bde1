"""Rank shards made by hand. test_rank_runs.py has those that the frameworks write."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import ckptscope
from ckptscope.errors import CkptscopeError
from ckptscope.model.layouts import boxes_of_run
from support import files, rank_files
from support.rank_files import assert_same_weights, optimizer_file

MODEL_FILE = "mp_rank_00_model_states.pt"


def groups(seed=0):
    torch.manual_seed(seed)
    return [
        {"conv.weight": torch.rand(5, 3, 2, 3), "fc.weight": torch.rand(7, 9), "none.weight": torch.rand(0, 3)},
        {"fc.bias": torch.rand(7), "gain": torch.rand(())},
    ]


def whole():
    return groups()[0] | groups()[1]


def problems(folder, **options):
    report = ckptscope.check(folder, on="cpu", **options)
    return [(found.code, found.message) for found in report.findings if found.severity != "note"]


def assert_lost(folder, code, *words):
    """One finding says why, and nothing gives values."""
    ((found, message),) = problems(folder)
    assert found == code
    assert all(word in message for word in words), message
    with pytest.raises(CkptscopeError, match=words[0]):
        ckptscope.export(folder, folder.parent / "never.pth")
    with pytest.raises(CkptscopeError, match=words[0]):
        ckptscope.load(folder)
    assert not (folder.parent / "never.pth").exists()


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_run_of_elements_is_a_few_boxes(shape, data):
    start = data.draw(st.integers(0, math.prod(shape) - 1))
    stop = data.draw(st.integers(start + 1, math.prod(shape)))
    numbers, boxes = np.arange(math.prod(shape)).reshape(shape), list(boxes_of_run(tuple(shape), start, stop))
    parts = [numbers[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))] for box in boxes]
    assert np.concatenate([np.ravel(part) for part in parts]).tolist() == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("ranks", [1, 2, 12])
def test_zero_is_the_whole_model_everywhere(tmp_path, stage, ranks):
    step, expected = rank_files.zero(tmp_path / "run", groups(), stage, ranks), whole()
    assert_same_weights(ckptscope.load(step), expected)
    assert_same_weights(torch.load(ckptscope.export(step.parent, tmp_path / "out.pth").destination), expected)
    assert_same_weights(load_file(ckptscope.export(step, tmp_path / "out.safetensors").destination), expected)
    assert not ckptscope.diff(step.parent, files.save(expected, tmp_path / "whole.pth")).differs
    assert problems(step, verify=True) == []
    with ckptscope.open(step.parent) as checkpoint:
        assert checkpoint.parameters == 161
        found = checkpoint["conv.weight"][1::2, :, 1, ::-1].numpy()
        assert np.array_equal(found, expected["conv.weight"].numpy()[1::2, :, 1, ::-1])
        assert checkpoint["fc.weight"].statistics().mean == pytest.approx(expected["fc.weight"].mean().item())


def test_what_a_merge_leaves_out_is_named(tmp_path):
    step = rank_files.zero(tmp_path / "run", groups(), 2, 2, lr_scheduler={"last_epoch": 1}, own_note="text")
    (step.parent / "config.json").write_text("{}")
    result = ckptscope.export(step.parent, tmp_path / "out")
    assert [note.keys for note in result.notes if "copy these" in note.text] == [("config.json",)]
    left_out = {key for remark in result.left_out for key in remark.keys}
    assert "latest" in left_out
    assert {"optimizer_state_dict.base_optimizer_state.state.0.exp_avg", "lr_scheduler", "own_note"} <= left_out
    before = (step / MODEL_FILE).read_bytes()
    with pytest.raises(CkptscopeError, match="original was kept"):
        ckptscope.export(step, step / MODEL_FILE, force=True)
    assert (step / MODEL_FILE).read_bytes() == before


@pytest.mark.parametrize("is_dropped", [False, True])
def test_an_optimizer_that_was_to_be_dropped_is_no_warning(tmp_path, is_dropped):
    result = ckptscope.export(
        rank_files.zero(tmp_path / "run", groups(), 3, 2), tmp_path / "out", drop_optimizer=is_dropped
    )
    assert any("optimizer_state_dict" in remark.keys for remark in result.left_out)
    assert any("optimizer_state_dict" in remark.keys for remark in result.notes) != is_dropped


@pytest.mark.parametrize("length", [0, 1])
def test_a_placeholder_that_no_rank_fills_is_not_passed_off_as_a_weight(tmp_path, length):
    module = {name: torch.ones(length) for name in [*whole(), "unused.weight"]}
    step = rank_files.zero(tmp_path / "run", groups(), 3, 2, module=module)
    result = ckptscope.export(step, tmp_path / "out")
    assert "unused.weight" not in torch.load(result.destination)
    assert any(remark.keys == ("unused.weight",) for remark in result.left_out)
    (found,) = ckptscope.check(step).findings
    assert (found.code, found.severity) == ("unsaved-parameter", "warning")
    assert "unused.weight" in found.message
    assert "download" not in found.advice


def absent(path, _):
    path.unlink()


def empty(path, _):
    path.write_bytes(b"")


def cut(path, _):
    data = path.read_bytes()
    files.write(path, data[: data.index(b"data/0")])


def of_another_step(path, stage):
    shutil.copy(rank_files.zero(path.parents[2] / "other", groups(1), stage, 12, step=2) / path.name, path)


def of_another_size(path, stage):
    shutil.copy(rank_files.zero(path.parents[2] / "other", groups(), stage, 11) / path.name, path)


def of_another_model(path, stage):
    larger = [{"weight": torch.ones(400)}, {"bias": torch.ones(90)}]
    shutil.copy(rank_files.zero(path.parents[2] / "other", larger, stage, 12) / path.name, path)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("rank", [0, 10])
@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (absent, "missing-shard"),
        (empty, "missing-shard"),
        (cut, "truncated"),
        (of_another_step, "mismatched-shard"),
        (of_another_size, "mismatched-shard"),
        (of_another_model, "mismatched-shard"),
    ],
)
def test_a_lost_rank_is_named(tmp_path, stage, rank, spoil, code):
    step = rank_files.zero(tmp_path / "run", groups(), stage, 12)
    spoil(step / optimizer_file(rank), stage)
    assert_lost(step.parent, code, f"rank {rank}", optimizer_file(rank))


def test_of_two_ranks_the_model_file_tells_which_is_from_another_step(tmp_path):
    step = rank_files.zero(tmp_path / "run", groups(), 2, 2, step=5)
    shutil.copy(rank_files.zero(tmp_path / "old", groups(), 2, 2, step=4) / optimizer_file(0), step)
    assert_lost(step, "mismatched-shard", "rank 0", "step is 4")


def test_a_salvage_keeps_only_what_the_other_ranks_have_whole(tmp_path):
    step = rank_files.zero(tmp_path / "run", groups(), 2, 3)
    (step / optimizer_file(2)).unlink()
    kept = torch.load(ckptscope.export(step, tmp_path / "out", salvage=True).destination)
    assert_same_weights(kept, {name: whole()[name] for name in ("conv.weight", "none.weight", "fc.bias", "gain")})


def test_a_flipped_bit_in_a_rank_is_not_given_a_fresh_crc(tmp_path):
    step = rank_files.zero(tmp_path / "run", groups(), 2, 2)
    path, value = step / optimizer_file(1), files.raw(whole()["fc.weight"][-1])
    files.write(path, path.read_bytes().replace(value, value[::-1]))
    assert problems(step, verify=True)[0][0] == "corrupt"
    with pytest.raises(CkptscopeError, match="CRC"):
        ckptscope.export(step, tmp_path / "out")
    with pytest.raises(CkptscopeError, match="CRC"):
        ckptscope.load(step, verify=True)


def test_without_the_model_file_or_the_latest_step(tmp_path):
    step = rank_files.zero(tmp_path / "run", groups(), 2, 2)
    (step / MODEL_FILE).unlink()
    assert_lost(step, "missing-shard", MODEL_FILE)
    (step.parent / "latest").write_text("global_step9")
    assert_lost(step.parent, "missing-shard", "global_step9", "global_step1")


@pytest.mark.parametrize(
    ("file", "keys", "word"),
    [
        ("mp_rank_01_model_states.pt", {}, "tensor-parallel"),
        ("", {"mp_world_size": 2}, "tensor-parallel"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", {}, "MoE"),
        ("", {"num_experts": [4]}, "MoE"),
        ("layer_01-model_00-model_states.pt", {}, "pipeline"),
        ("", {"module": None}, "pipeline"),
        (f"bf16_{optimizer_file(0)}", {}, "two saves"),
        ("", {"param_shapes": [{"w": (9, 99)}, {"b": (9,)}]}, "do not add up"),
    ],
)
def test_other_deepspeed_layouts_are_refused_by_name(tmp_path, file, keys, word):
    step = rank_files.zero(tmp_path / "run", groups(), 2, 2, **keys)
    if file:
        shutil.copy(step / MODEL_FILE, step / file)
    assert_lost(step.parent, "unmergeable", word)


def test_megatron_is_refused_by_name(tmp_path):
    rank = tmp_path / "run" / "iter_0000010" / "mp_rank_00"
    rank.mkdir(parents=True)
    files.save({"model": files.weights()}, rank / "model_optim_rng.pt")
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("10")
    assert_lost(rank.parent, "unmergeable", "Megatron")
    assert_lost(tmp_path / "run", "unmergeable", "Megatron")


@pytest.mark.parametrize("beside", [[], ["trainer_state.json"]])
def test_a_remap_rewrites_every_rank(tmp_path, beside):
    step = rank_files.zero(tmp_path / "run", groups(), 3, 3, tag="cuda:{}")
    for name in beside:
        (step.parent / name).write_text("{}")
    result = ckptscope.remap(step.parent, tmp_path / "copy", to="cpu", verify=True)
    assert not result.left_out
    for path in step.iterdir():
        copy, tags = files.load_with_tags(tmp_path / "copy" / step.name / path.name)
        assert set(tags) == {"cpu"}
        files.assert_same(copy, files.load_with_tags(path)[0])
    assert_same_weights(ckptscope.load(tmp_path / "copy"), whole())
    with pytest.raises(CkptscopeError, match="export the folder"):
        ckptscope.remap(step, tmp_path / "spread", device_map={"": "cpu"})


@pytest.mark.parametrize("beside", [[], ["trainer_state.json"]])
def test_a_remap_to_a_gpu_leaves_each_ranks_rng_and_step_on_the_cpu(tmp_path, beside):
    step = rank_files.zero(tmp_path / "run", groups(), 3, 2, rng_state=torch.get_rng_state())
    for name in beside:
        (step.parent / name).write_text("{}")
    result = ckptscope.remap(step.parent, tmp_path / "copy", to="cuda:0")
    devices = [pair for path in (tmp_path / "copy" / step.name).iterdir() for pair in files.devices_of(path).items()]
    on_cpu = [name.rpartition(".")[2] for name, device in devices if device == "cpu"]
    assert sorted(on_cpu) == ["rng_state", "rng_state", "step", "step"]
    assert sorted(key.rpartition(".")[2] for remark in result.stayed for key in remark.keys) == ["rng_state", "step"]


@pytest.mark.parametrize(
    ("spoil", "codes"),
    [(None, []), (absent, ["missing-shard"]), (of_another_step, ["mismatched-shard"]), (empty, ["not-a-checkpoint"])],
)
def test_the_ranks_beside_a_trainers_whole_weights_are_checked(tmp_path, spoil, codes):
    step = rank_files.zero(tmp_path / "run", groups(), 3, 12)
    save_file({"weight": torch.ones(2)}, step.parent / "model.safetensors")
    (step.parent / "trainer_state.json").write_text("{}")
    if spoil:
        spoil(step / optimizer_file(11), 3)
    found = problems(step.parent)
    assert [code for code, _ in found] == codes
    assert all(optimizer_file(11) in message for _, message in found)
    assert list(ckptscope.load(step.parent)) == ["weight"]


def test_weights_from_gpus_merge_onto_the_cpu(tmp_path):
    step = rank_files.zero(tmp_path / "run", groups(), 2, 2, tag="cuda:{}")
    assert "saved on cuda:0, cuda:1" in files.run("info", step).stdout
    assert files.tags_of(ckptscope.export(step, tmp_path / "out").destination) == {"cpu"}
    assert files.tags_of(ckptscope.export(step, tmp_path / "gpu", to="cuda:1").destination) == {"cuda:1"}
    assert_same_weights(ckptscope.load(step), whole())


@pytest.mark.parametrize("alone", [False, True])
def test_one_ranks_file_is_still_itself_and_points_to_its_folder(tmp_path, alone):
    path = rank_files.zero(tmp_path / "run", groups(), 2, 2, tag="cuda:{}") / optimizer_file(1)
    assert files.tags_of(ckptscope.remap(path, tmp_path / "out", to="cpu", alone=alone).destination) == {"cpu"}
    (found,) = [each for each in ckptscope.check(path, alone=alone).findings if each.code == "partial-shard"]
    assert "Open its folder, global_step1" in found.advice


@pytest.mark.parametrize(("ranks", "embedding_axis", "kv_heads"), [(1, 0, 4), (2, 1, 4), (2, 0, 2), (4, 0, 2)])
def test_metas_files(tmp_path, ranks, embedding_axis, kv_heads):
    expected = rank_files.llama(kv_heads)
    states = rank_files.llama_ranks(expected, ranks, embedding_axis)
    folder = rank_files.consolidated(tmp_path / "llama", states, n_kv_heads=kv_heads)
    assert_same_weights(ckptscope.load(folder), expected)
    assert_same_weights(torch.load(ckptscope.export(folder, tmp_path / "out").destination), expected)
    assert problems(folder) == []
    assert [code for code, _ in problems(folder / "consolidated.00.pth")] == (["partial-shard"] if ranks > 1 else [])


def test_metas_fused_tensors_and_experts_are_joined_part_by_part(tmp_path):
    def fused(state, experts):
        def cat(*layers):
            return torch.cat([state[f"layers.0.{layer}.weight"] for layer in layers])

        return {
            "layers.0.attention.wqkv.weight": cat("attention.wq", "attention.wk", "attention.wv"),
            "layers.0.attention.wo.weight": cat("attention.wo"),
            "layers.0.feed_forward.w13.weight": cat("feed_forward.w1", "feed_forward.w3"),
            "layers.0.feed_forward.experts.moe_w_out_eF_D": experts.flatten(0, 1).clone(),
            "layers.0.feed_forward.router_DE": torch.ones(8, 3),
        }

    weights, experts = rank_files.llama(kv_heads=2), torch.rand(3, 8, 8)
    states = list(map(fused, rank_files.llama_ranks(weights, 4), experts.chunk(4, 1)))
    folder = rank_files.consolidated(tmp_path / "llama", states, n_kv_heads=2, moe_args={"num_experts": 3})
    assert_same_weights(ckptscope.load(folder), fused(weights, experts))


@pytest.mark.parametrize("rank", [0, 2, 3])
@pytest.mark.parametrize("has_params", [True, False])
def test_a_missing_one_of_metas_files_is_noticed_even_if_it_is_the_last(tmp_path, rank, has_params):
    folder = rank_files.consolidated(tmp_path / "llama", rank_files.llama_ranks(rank_files.llama(), 4))
    (folder / f"consolidated.0{rank}.pth").unlink()
    if not has_params:
        (folder / "params.json").unlink()
    assert_lost(folder, "missing-shard", f"rank {rank}", f"consolidated.0{rank}.pth")


def test_metas_files_that_disagree(tmp_path):
    states = rank_files.llama_ranks(rank_files.llama(), 2)
    states[1]["norm.weight"] = states[1]["norm.weight"] + 1
    ((code, message),) = problems(rank_files.consolidated(tmp_path / "llama", states))
    assert code == "mismatched-shard"
    assert "consolidated.01.pth" in message
    for state in states:
        state["adapter.weight"] = torch.rand(4, 8)
    assert_lost(rank_files.consolidated(tmp_path / "llama", states), "unmergeable", "adapter.weight")


def slices(folder, tensor, sizes):
    folder.mkdir()
    paths = []
    for rank, part in enumerate(tensor.split(sizes)):
        paths.append(folder / f"shard-{rank + 1:05d}-model-00001-of-00001.safetensors")
        places = json.dumps({"weight": {"saved_offsets": [sum(sizes[:rank]), 0]}})
        save_file({"weight": part.clone()}, paths[-1], {"DCP_SHARDING_INFO": places, "format": "pt"})
    return paths


@pytest.mark.parametrize(("sizes", "rank"), [([3, 3, 1], 0), ([3, 3, 1], 1), ([4, 3], 1)])
def test_a_missing_safetensors_rank(tmp_path, sizes, rank):
    path = slices(tmp_path / "ranks", torch.rand(7, 2), sizes)[rank]
    path.unlink()
    assert_lost(path.parent, "missing-shard", f"rank {rank}", path.name)


def test_safetensors_ranks_say_when_the_last_could_be_missing(tmp_path):
    weight = torch.rand(7, 2)
    *_, last = slices(tmp_path / "ranks", weight, [3, 3, 1])
    assert not ckptscope.check(last.parent).findings
    result = ckptscope.export(last.parent, tmp_path / "out.safetensors")
    assert_same_weights(load_file(result.destination), {"weight": weight})
    assert not result.left_out
    last.unlink()
    assert [found.code for found in ckptscope.check(last.parent).findings] == ["unknown-rank-count"]
    assert any("how many ranks" in note.text for note in ckptscope.export(last.parent, tmp_path / "out").notes)
