"""Rank shards that DeepSpeed and torch really wrote, held against their own merges. Each kind is run once."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest
import torch

import ckptscope
from ckptscope.errors import CkptscopeError
from support import files, rank_runs
from support.rank_files import assert_same_weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and meet on Linux's loopback")


def launched(kind, tmp_path_factory):
    import fcntl

    base = tmp_path_factory.getbasetemp()
    # pytest-xdist gives each worker a folder inside the session's.
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"ranks-{kind}"
    folder.mkdir(exist_ok=True)
    with open(folder / "launched", "a+") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        if not os.path.getsize(mark.name):
            (folder / "store").unlink(missing_ok=True)
            caches = {"TRITON_CACHE_DIR": str(folder / "cache"), "TORCH_EXTENSIONS_DIR": str(folder / "cache")}
            subprocess.run(
                [sys.executable, "-P", rank_runs.__file__, kind, folder], check=True, env=os.environ | caches
            )
            mark.write("done")
    return folder


@pytest.fixture(scope="module")
def zero(tmp_path_factory):
    # Importing it here would take seconds, and patch torch for the other tests.
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    return launched("zero", tmp_path_factory)


@pytest.fixture(scope="module")
def dtensor(tmp_path_factory):
    if torch.__version__ < "2.9":
        pytest.skip("this torch cannot write uneven shards over two meshes, or safetensors slices")
    return launched("dtensor", tmp_path_factory)


def merges(folder, tmp_path):
    return ckptscope.load(folder), torch.load(ckptscope.export(folder, tmp_path / "merged.pth").destination)


def errors(folder):
    return [found for found in ckptscope.check(folder).findings if found.severity == "error"]


@pytest.mark.parametrize("case", ["stage1", "stage2", "aligned", "stage3"])
def test_our_merge_is_deepspeeds(zero, tmp_path, case):
    expected = torch.load(zero / f"{case}.expected.pth")
    if case == "stage1":  # Its script loses this stage's frozen weights.
        assert "frozen.weight" not in expected
        expected |= {name: t for name, t in torch.load(zero / "stage1.module.pth").items() if "frozen" in name}
    for merged in merges(zero / case, tmp_path):
        assert_same_weights(merged, expected)
        assert merged["head.weight"].data_ptr() == merged["embed.weight"].data_ptr()
    model = rank_runs.Net()
    ckptscope.load(zero / case, into=model)
    assert torch.equal(model.conv.weight, expected["conv.weight"])
    assert torch.equal(model.table, expected["table"])
    with ckptscope.open(zero / case) as checkpoint:
        assert checkpoint.parameters == sum(each.numel() for each in model.parameters())
        assert checkpoint["table"].numpy().tolist() == expected["table"].tolist()
    assert not errors(zero / case)


@pytest.mark.parametrize("case", ["bf16", "stage0"])
def test_what_deepspeeds_script_refuses_rounds_to_the_models_own_weights(zero, case):
    expected, merged = torch.load(zero / f"{case}.module.pth"), ckptscope.load(zero / case)
    assert merged["conv.weight"].dtype == torch.float32
    assert_same_weights({name: tensor.to(expected[name].dtype) for name, tensor in merged.items()}, expected)


@pytest.mark.parametrize("case", ["stage2", "stage3", "bf16"])
def test_a_real_rank_from_the_step_before(zero, tmp_path, case):
    folder = shutil.copytree(zero / case, tmp_path / case)
    (stale,) = (folder / "global_step1").glob("*rank_1_*optim_states.pt")
    shutil.copy(stale, folder / "global_step2")
    (found,) = errors(folder)
    assert found.code == "mismatched-shard"
    assert stale.name in found.message
    assert not errors(folder / "global_step1")


def test_a_missing_model_file_of_stage_3_costs_the_frozen_weights(zero, tmp_path):
    step = shutil.copytree(zero / "stage3" / "global_step2", tmp_path / "step")
    (step / "zero_pp_rank_2_mp_rank_00_model_states.pt").unlink()
    assert "rank 2" in errors(step)[0].message
    with ckptscope.open(step) as checkpoint:
        assert [name for name, tensor in checkpoint.tensors if tensor.missing] == ["frozen.weight", "frozen.bias"]


@pytest.mark.parametrize("case", ["fsdp2", "fsdp2_tp", "step7", "hsdp", "statistics", "slices"])
def test_our_merge_is_torchs(dtensor, tmp_path, case):
    for merged in merges(dtensor / case, tmp_path):
        assert_same_weights(merged, torch.load(dtensor / f"{case}.expected.pth"))
    assert not ckptscope.diff(dtensor / case, dtensor / f"{case}.expected.pth").differs
    assert not errors(dtensor / case)


def test_a_merge_to_a_gpu_keeps_rng_state_on_the_cpu(dtensor, tmp_path):
    result = ckptscope.export(dtensor / "step7", tmp_path / "out", to="cuda:0")
    assert [remark.keys for remark in result.stayed] == [("rng",)]
    devices = files.devices_of(result.destination)
    assert [name for name, device in devices.items() if device != "cuda:0"] == ["rng"]


def test_what_only_other_ranks_have_is_named(dtensor, tmp_path):
    assert [remark.keys for remark in ckptscope.export(dtensor / "step7", tmp_path / "out").left_out] == [("rng",)]


@pytest.mark.parametrize(
    ("case", "word"),
    [
        ("partial", "Partial"),
        ("experts", "several device meshes"),
        ("plain_experts", "experts.w1 is no DTensor, and differs"),
        ("numbered_experts", "only some ranks have experts.0.weight"),
    ],
)
def test_uncertain_placements_are_refused(dtensor, case, word):
    with pytest.raises(CkptscopeError, match=word) as refusal:
        ckptscope.open(dtensor / case)
    assert refusal.value.code == "unmergeable"


@pytest.mark.parametrize(
    ("rank", "replacement", "code"),
    [
        (0, None, "missing-shard"),
        (3, None, "missing-shard"),
        (2, "step8/rank2.pt", "mismatched-shard"),
        (2, "step7/rank1.pt", "mismatched-shard"),
    ],
)
def test_a_lost_rank_of_dtensors_is_named(dtensor, tmp_path, rank, replacement, code):
    folder = shutil.copytree(dtensor / "step7", tmp_path / "step")
    (folder / f"rank{rank}.pt").unlink()
    if replacement:
        shutil.copy(dtensor / replacement, folder / f"rank{rank}.pt")
    (found,) = errors(folder)
    assert found.code == code
    assert f"rank{rank}.pt" in found.message
    with pytest.raises(CkptscopeError, match=f"rank {rank}"):
        ckptscope.export(folder, tmp_path / "out")


def test_one_replica_of_hybrid_sharding_is_enough(dtensor, tmp_path):
    folder = shutil.copytree(dtensor / "hsdp", tmp_path / "hsdp")
    (folder / "rank0.pt").unlink()
    assert [(found.code, found.severity) for found in ckptscope.check(folder).findings] == [
        ("missing-shard", "warning")
    ]
    assert_same_weights(ckptscope.load(folder), torch.load(dtensor / "hsdp.expected.pth"))


def test_files_are_ranks_by_what_they_hold(dtensor, tmp_path):
    for name in ("ranks", "epochs"):
        (tmp_path / name).mkdir()
    for rank in range(4):
        shutil.copy(dtensor / "step7" / f"rank{rank}.pt", tmp_path / "ranks" / f"model-{rank + 1}-of-4.pt")
        shutil.copy(dtensor / "step7" / "rank0.pt", tmp_path / "epochs" / f"epoch{rank}.pt")
    assert_same_weights(ckptscope.load(tmp_path / "ranks"), torch.load(dtensor / "step7.expected.pth"))
    assert [found.code for found in errors(tmp_path / "epochs")] == ["not-a-checkpoint"]


def test_a_remap_takes_the_optimizers_files_too(dtensor, tmp_path):
    ckptscope.remap(dtensor / "fsdp2", tmp_path / "copy", to="cuda:0")
    for kind, key in (("model", "gain"), ("optim", "exp_avg")):
        assert files.devices_of(tmp_path / "copy" / f"{kind}_world_size_4_rank_3.pt")[key] == "cuda:0"
    assert not ckptscope.diff(tmp_path / "copy", dtensor / "fsdp2.expected.pth").differs


def test_one_file_of_dtensors_points_to_its_folder(dtensor):
    (found,) = [each for each in errors(dtensor / "step7" / "rank1.pt") if each.code == "partial-shard"]
    assert "Open its folder, step7" in found.advice
