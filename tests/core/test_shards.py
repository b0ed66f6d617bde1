import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import ckptscope
from support import files, systems

RANKS = """
    import inspect, os, pathlib, sys, time, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model = {
        "rows.weight": distribute_tensor(torch.rand(7, 4), mesh, [Shard(0)]),
        "columns.weight": distribute_tensor(torch.rand(3, 6).bfloat16(), mesh, [Shard(1)]),
        "tiny": distribute_tensor(torch.rand(1), mesh, [Shard(0)]),
        "scalar": torch.tensor(5),
    }
    dcp.save({"model": model, "groups": [{"lr": 0.1, "t": torch.ones(2)}], "epoch": 3}, checkpoint_id=sys.argv[1])
    if "use_collectives" in inspect.signature(dcp.save).parameters:
        dcp.save({"model": model}, checkpoint_id=sys.argv[1] + "-apart", use_collectives=False)
    if dist.get_rank() == 0:
        torch.save(model, sys.argv[1] + ".dtensors")
    # Destroying a gloo group can deadlock on the interpreter lock, so the ranks wait for each other and just leave.
    pathlib.Path(f"{sys.argv[1]}.done{dist.get_rank()}").touch()
    while not all(os.path.exists(f"{sys.argv[1]}.done{rank}") for rank in range(2)):
        time.sleep(0.02)
    os._exit(0)
"""


def problems(path):
    return [
        (f["code"], f["where"])
        for f in files.run_json("check", path, "--on", "cpu", status=1)["findings"]
        if f["severity"] == "error"
    ]


@pytest.mark.parametrize("suffix", ["bin", "safetensors"])
def test_a_folder_its_index_or_any_shard_is_one_tree(tmp_path, suffix):
    folder = files.sharded(tmp_path / "model", files.weights(), suffix)
    for entry in (folder, *folder.glob("*.index.json"), *folder.glob("*-of-*")):
        with ckptscope.open(entry) as checkpoint:
            assert {t.name for t in checkpoint.tensors} == set(files.weights())
            assert {t.shard for _, t in checkpoint.tensors} == {path.name for path in folder.glob("*-of-*")}
    assert len(ckptscope.open(next(folder.glob("*00001-of*")), alone=True).tensors) == 4
    for merged in (torch.load(ckptscope.export(folder, tmp_path / "one.pth").destination), ckptscope.load(folder)):
        files.assert_same({name: merged[name] for name in files.weights()}, dict(files.weights()))


@systems.needs_links
def test_remap_writes_a_whole_folder_from_the_hubs_links(tmp_path):
    blobs, snapshot = files.sharded(tmp_path / "blobs", files.weights(), tag="cuda:0"), tmp_path / "snapshot"
    snapshot.mkdir()
    for number, blob in enumerate(list(blobs.iterdir())):
        (snapshot / blob.name).symlink_to(blob.rename(blobs / str(number)))
    ckptscope.remap(next(snapshot.glob("*.bin")), tmp_path / "out", to="cpu")
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(snapshot))
    assert {tag for shard in (tmp_path / "out").glob("*.bin") for tag in files.tags_of(shard)} == {"cpu"}
    (tmp_path / "out" / "notes.txt").touch()
    with pytest.raises(ckptscope.CkptscopeError, match=r"would lose notes\.txt"):
        ckptscope.remap(snapshot, tmp_path / "out", to="cpu", force=True)


def test_a_bad_index_is_a_finding_that_names_the_shard(tmp_path):
    folder = files.sharded(tmp_path / "model", files.weights())
    (index,), (first, second) = folder.glob("*.index.json"), sorted(folder.glob("*.bin"))
    files.save({"secret": torch.ones(1)}, tmp_path / "outside.bin")
    weight_map = json.loads(index.read_text())["weight_map"] | {"ghost": first.name, "secret": "../outside.bin"}
    index.write_text(json.dumps({"weight_map": weight_map}), encoding="utf-8-sig")
    second.unlink()
    assert problems(folder) == [
        ("bad-index", "../outside.bin"),
        ("bad-index", first.name),
        ("missing-shard", second.name),
    ]
    assert len(ckptscope.open(folder).tensors) == 4
    with pytest.raises(ckptscope.CkptscopeError, match="salvage"):
        ckptscope.remap(folder, tmp_path / "out", to="cpu")


@pytest.fixture(scope="module")
def distributed(tmp_path_factory):
    if systems.ON_WINDOWS:
        pytest.skip("the two ranks that write it meet on Linux's loopback")
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "ranks.py").write_text(textwrap.dedent(RANKS))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--rdzv-conf=is_host=1"]
    subprocess.run(
        [*torchrun, folder / "ranks.py", folder / "step"], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    return folder / "step"


def test_two_ranks_merge_as_torch_merges_them(distributed, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(distributed, tmp_path / "torch.pth")
    theirs = torch.load(tmp_path / "torch.pth")
    for entry in (distributed, distributed / ".metadata", distributed / "__1_0.distcp"):
        listed = {t["name"]: t for t in files.run_json("info", entry)["tensors"]}
        assert (listed["model.columns.weight"]["shape"], listed["model.columns.weight"]["shard"]) == (
            [3, 6],
            "2 parts along dim 1",
        )
    files.assert_same(torch.load(ckptscope.export(distributed, tmp_path / "ours.pth").destination), theirs)
    merged = load_file(ckptscope.export(distributed, tmp_path / "ours.safetensors", select="model").destination)
    files.assert_same({name: merged[name] for name in theirs["model"]}, theirs["model"])
    assert files.run_json("diff", distributed, tmp_path / "torch.pth")["changed"] == []
    assert [(run["strategy"], run["status"]) for run in files.run_json("compare", distributed)["runs"]] == [
        ("stream", "done")
    ]


def test_a_missing_rank(distributed, tmp_path):
    copy = shutil.copytree(distributed, tmp_path / "step")
    (copy / "__1_0.distcp").unlink()
    assert ("missing-shard", "__1_0.distcp") in problems(copy)
    with pytest.raises(ckptscope.CkptscopeError, match="lacks the data"):
        ckptscope.export(copy, tmp_path / "out.pth")


def test_a_dtensors_mesh_moves_with_it(distributed, tmp_path):
    ckptscope.remap(f"{distributed}.dtensors", tmp_path / "out", to="cuda:0")
    places = files.run_json("info", tmp_path / "out")["other_devices"]
    assert {place["device"] for place in places} == {"cuda", "cuda:0"}


def test_one_shard_never_passes_as_the_model(tmp_path):
    folder = files.sharded(tmp_path / "model", files.weights(), "safetensors")
    index, shard = folder / "model.safetensors.index.json", folder / "model-00001-of-00002.safetensors"
    index = index.rename(folder / "model.safetensors.index.fp16.json")
    assert len(ckptscope.open(shard).tensors) == 9
    index.unlink()
    assert problems(shard) == [("bad-index", shard.name)]


def test_a_flipped_bit_in_a_chunk(tmp_path):
    dcp.save({"good": torch.ones(4), "bad": torch.full((4,), 1.5)}, checkpoint_id=tmp_path / "step")
    rank = tmp_path / "step" / "__0_0.distcp"
    rank.write_bytes(rank.read_bytes().replace(files.raw(torch.full((4,), 1.5)), files.raw(torch.full((4,), 1.75))))
    (finding,) = files.run_json("check", rank, "--verify", status=1)["findings"]
    assert (finding["code"], finding["keys"]) == ("corrupt", ["bad"])
    with pytest.raises(ckptscope.CkptscopeError, match="bad do not match"):
        ckptscope.export(rank, tmp_path / "out")
    assert list(torch.load(ckptscope.export(rank, tmp_path / "out", salvage=True).destination)) == ["good"]


def test_ranks_that_each_wrote_their_own_metadata(distributed, tmp_path):
    if not (apart := distributed.with_name("step-apart")).exists():
        pytest.skip("this torch always saves with collectives")
    assert not (apart / ".metadata").exists()
    merged = [torch.load(ckptscope.export(f, tmp_path / f.name).destination) for f in (apart, distributed)]
    files.assert_same(dict(sorted(merged[0]["model"].items())), dict(sorted(merged[1]["model"].items())))


def test_folders_as_libraries_leave_them(tmp_path):
    folder = files.sharded(tmp_path / "model", files.weights(), tag="cuda:0")
    (index,) = folder.glob("*.index.json")
    index.write_text(index.read_text().replace('"pytorch_model-', '"./pytorch_model-'))
    assert ckptscope.remap(folder, tmp_path / "out", to="cpu").tensors == 9
    assert len(ckptscope.load(next(folder.glob("*00001-of*")), "cpu")) == 4
    save_file({"whole": torch.ones(1)}, folder / "model.safetensors")
    assert list(ckptscope.load(folder)) == ["whole"]
    save_file({"more": torch.ones(1)}, folder / "mtp.safetensors")
    weight_map = {"whole": "model.safetensors", "more": "mtp.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert list(ckptscope.load(folder)) == ["whole", "more"]
    (adapter := tmp_path / "adapter").mkdir()
    files.save(files.weights(), adapter / "adapter_model.bin"), (adapter / "adapter_config.json").touch()
    assert ckptscope.remap(adapter, tmp_path / "one", to="cpu").notes[0].keys == ("adapter_config.json",)


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("fold-3-of-5.pt", []),
        ("fold-03-of-10.bin", []),
        ("model-3-of-5.pth", []),
        ("epoch-00003-of-00010.ckpt", []),
        ("pytorch_model-00001-of-00001.bin", []),
        ("pytorch_model-00001-of-00002.bin", ["bad-index"]),
        ("pytorch_model-1-of-61.bin", ["bad-index"]),
        ("weights-00001-of-000163.bin", ["bad-index"]),
    ],
)
def test_a_numbered_file_with_no_index_is_a_lost_shard_only_if_named_like_one(tmp_path, name, codes):
    with ckptscope.open(files.save(files.weights(), tmp_path / name)) as checkpoint:
        assert [problem.code for problem in checkpoint.problems] == codes
