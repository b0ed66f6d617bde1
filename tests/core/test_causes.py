"""Each cause is generated, held against what the real loader does, and cured as its finding says."""

import argparse
import gzip
import io
import os
import pickle
import re
import subprocess

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from safetensors.torch import save as safetensors_bytes
from torch import nn

import ckptscope
from support import files, harness


def findings(path, **options):
    return ckptscope.check(path, **{"on": "cpu", **options}).findings


def codes(path, **options):
    return [found.code for found in findings(path, **options)]


def only(path, code, **options):
    (found,) = [found for found in findings(path, **options) if found.code == code]
    return found


def run(snippet):
    names = {}
    exec(snippet, names)
    return names


def noise(rows=64):
    generator = torch.Generator().manual_seed(0)
    return {f"layer{n}.weight": torch.randn(rows, 64, generator=generator) for n in range(4)}


def pickle_load(path):
    return pickle.loads(path.read_bytes())


# Name: (suffix, bytes of a state dict, loader).
CONTAINERS = {
    "zip": (".pth", files.to_bytes, torch.load),
    "legacy": (".pth", lambda state: files.to_bytes(state, legacy=True), torch.load),
    "pickle": (".pkl", pickle.dumps, pickle_load),
    "safetensors": (".safetensors", safetensors_bytes, load_file),
}
PART_NAMES = [
    ("m{}.001", "m{}.002", "m{}.003"),
    ("m{}.part-aa", "m{}.part-ab", "m{}.part-ac"),
    ("m.part0{}", "m.part1{}", "m.part2{}"),
]


def split(folder, data, names):
    cuts = [0, len(data) // 3, len(data) // 2, len(data)]
    return [files.write(folder / name, data[a:b]) for name, a, b in zip(names, cuts, cuts[1:], strict=False)]


@pytest.mark.parametrize("names", PART_NAMES, ids=lambda names: names[0])
@pytest.mark.parametrize("container", CONTAINERS)
def test_the_command_for_numbered_parts_joins_them(tmp_path, container, names):
    suffix, to_bytes, load = CONTAINERS[container]
    parts = split(tmp_path, to_bytes(noise()), [name.format(suffix) for name in names])
    bystander = files.write(tmp_path / f"m{suffix}", b"mine")
    assert [codes(part) for part in parts] == [["split-file"]] * 3
    message = only(parts[0], "split-file").message
    assert parts[1].name in message
    subprocess.run(message.partition("open the result: ")[2], shell=True, cwd=tmp_path, check=True)
    files.assert_same(dict(load(tmp_path / f"joined-m{suffix}")), noise())
    assert bystander.read_bytes() == b"mine"
    parts[1].unlink()
    assert f"after {parts[0].name} is missing" in only(parts[0], "split-file").message


def test_numbered_checkpoints_are_not_parts(tmp_path):
    data = files.to_bytes(noise())
    files.write(tmp_path / "a.pth.2", data)
    assert codes(files.write(tmp_path / "a.pth.1", data[:30_000])) == ["truncated"]
    files.write(tmp_path / "epoch0.pth", data)
    assert codes(files.write(tmp_path / "epoch1.pth", data[1000:])) == ["not-a-checkpoint"]


def test_a_first_part_on_its_own_asks_for_the_others(tmp_path):
    path = files.write(tmp_path / "m.pth.001", files.to_bytes(noise())[:30_000])
    assert "first of several parts" in only(path, "truncated").advice


AS_TEXT = {
    "to CR LF": lambda data: data.replace(b"\n", b"\r\n"),
    "unix2dos": lambda data: re.sub(rb"(?<!\r)\n", b"\r\n", data),
    "to LF": lambda data: data.replace(b"\r\n", b"\n"),
    "UTF-16": lambda data: data.decode("cp437").encode("utf-16"),
    "UTF-8": lambda data: data.decode("latin-1").encode(),
    "replaced": lambda data: data.decode(errors="replace").encode(),
}


@pytest.mark.parametrize(
    ("container", "change"),
    [("zip", change) for change in AS_TEXT]
    + [(name, change) for name in ("legacy", "pickle") for change in ("to CR LF", "UTF-16", "replaced")]
    + [("safetensors", "to CR LF")],
)
def test_a_text_mode_transfer_is_named(tmp_path, container, change):
    suffix, to_bytes, load = CONTAINERS[container]
    path = files.write(tmp_path / f"f{suffix}", AS_TEXT[change](to_bytes(noise(1000))))
    with pytest.raises((RuntimeError, pickle.UnpicklingError, SafetensorError, ValueError, LookupError, OSError)):
        load(path)
    (found,) = findings(path)
    assert found.code == "corrupt"
    assert "text mode" in found.message


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_file_that_is_only_cut_is_not_blamed_on_text_mode(tmp_path, container):
    suffix, to_bytes, _ = CONTAINERS[container]
    assert codes(files.write(tmp_path / f"f{suffix}", to_bytes(noise())[:-3000]))[0] == "truncated"


def test_a_few_trailing_bytes_stop_only_safetensors(tmp_path):
    path = files.write(tmp_path / "f.safetensors", safetensors_bytes(noise()) + b"\1" * 77)
    with pytest.raises(SafetensorError):
        load_file(path)
    report = ckptscope.check(path)
    assert report.verdict.startswith("Will not load")
    assert "77 trailing bytes" in only(path, "corrupt").message
    files.assert_same(dict(run(only(path, "corrupt").snippet)["checkpoint"]), noise())
    padded = files.write(tmp_path / "f.pth", files.to_bytes(noise()) + b"\1" * 77)
    files.assert_same(torch.load(padded), noise())
    assert not findings(padded)


@pytest.mark.parametrize(("zeros", "first"), [(5000, 3), (16384 + 5000, 2), (2 * 16384, 2), (4 * 16384, 0)])
def test_a_zero_filled_end_is_found_by_verify(tmp_path, zeros, first):
    path = files.write(tmp_path / "f.safetensors", safetensors_bytes(noise())[:-zeros] + bytes(zeros))
    changed = [name for name, tensor in load_file(path).items() if not torch.equal(tensor, noise()[name])]
    assert not findings(path)
    found = only(path, "zero-filled", verify=True)
    assert found.severity == "error"
    assert list(found.keys) == sorted(changed) == list(noise())[first:]


@pytest.mark.parametrize(
    "last",
    [
        {"z.bias": torch.zeros(500)},
        {"y.lora_B.weight": torch.zeros(64, 8), "z.lora_B.weight": torch.zeros(64, 8)},
        {"z.weight": torch.cat([torch.ones(1000, 16), torch.zeros(40, 16)])},
        {"z.steps": torch.zeros(500, dtype=torch.uint8)},
    ],
    ids=["bias", "new adapter", "padded table", "integers"],
)
def test_zeros_that_are_meant_are_no_finding(tmp_path, last):
    assert not findings(files.write(tmp_path / "f.safetensors", safetensors_bytes(noise() | last)), verify=True)


@pytest.mark.parametrize("key", [None, "model"])
def test_a_saved_method_is_one_finding_whose_fix_loads_strictly(tmp_path, key):
    method = files.net().state_dict
    path = files.save({key: method, "epoch": 1} if key else method, tmp_path / "f")
    saved = torch.load(path, weights_only=False)
    with pytest.raises(TypeError, match="dict-like"):
        files.net().load_state_dict(saved[key] if key else saved)
    (found,) = findings(path)
    assert found.code == "saved-method"
    fixed = run(found.snippet)["checkpoint"]
    files.assert_same(dict(fixed[key] if key else fixed), dict(files.weights()))


def test_other_methods_are_named_but_not_promised(tmp_path):
    optimizer = torch.optim.SGD(files.net().parameters())
    path = files.save({"w": files.weights(), "opt": optimizer.state_dict, "loss": torch.ones(1).item}, tmp_path / "f")
    found = only(path, "saved-method")
    assert found.keys == ("opt", "loss")
    assert found.fix is None
    model = files.net()
    model.callback = model[0].state_dict
    assert "saved-method" not in codes(files.save(model, tmp_path / "hooked"))


ONE_RANK = """
import sys, torch, torch.distributed as dist
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
mesh = DeviceMesh("cpu", [0, 1])
torch.save({"weight": DTensor.from_local(torch.ones(3, 4), mesh, [Shard(0)])}, sys.argv[1] + "/model_rank0.pt")
torch.save({"weight": DTensor.from_local(torch.ones(3, 4), mesh, [Replicate()])}, sys.argv[1] + "/whole.pt")
spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
torch.save({"weight": sharded_tensor.ones(spec, 6, 4)}, sys.argv[1] + "/sharded.pt")
"""


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_one_ranks_part_is_told_from_a_replica(tmp_path):
    files.python(ONE_RANK, tmp_path)
    files.write(tmp_path / "model_rank1.pt", b"")
    message = only(tmp_path / "model_rank0.pt", "partial-shard").message
    assert "3×4 of 6×4" in message
    assert "model_rank1.pt" in message
    assert "3×4 of 6×4" in only(tmp_path / "sharded.pt", "partial-shard").message
    (found,) = findings(tmp_path / "whole.pt")
    assert (found.code, found.severity) == ("needs-import", "warning")
    refused = f"import torch\ntry: torch.load({str(tmp_path / 'whole.pt')!r})\nexcept Exception: pass\nelse: exit(1)"
    files.python(f"{refused}\n{found.snippet}\nassert checkpoint['weight'].shape == (3, 4)")


@pytest.mark.parametrize(
    "state",
    [
        {"model": {"_fsdp_wrapped_module._flat_param": torch.ones(9)}},
        {"optimizer_state_dict": {"partition_count": [2], "fp32_flat_groups": [torch.ones(9)]}},
    ],
    ids=["FSDP", "DeepSpeed"],
)
def test_a_flat_slice_is_offered_no_renaming(tmp_path, state):
    report = ckptscope.check(files.save(state, tmp_path / "f"))
    assert [found.code for found in report.findings if found.severity != "note"] == ["partial-shard"]
    assert report.fix is None


def test_each_ranks_safetensors_file_is_a_part(tmp_path):
    def write(rank, start):
        metadata = {"DCP_SHARDING_INFO": f'{{"w": {{"saved_offsets": [{start}]}}}}'}
        data = safetensors_bytes({"w": torch.ones(2)}, metadata)
        return files.write(tmp_path / f"shard-0000{rank}-model-00001-of-00001.safetensors", data)

    first = write(1, 0)
    assert not findings(first)
    second = write(2, 2)
    assert second.name in only(first, "partial-shard", alone=True).message
    first.unlink()
    assert codes(second, alone=True) == ["partial-shard"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_model_is_noted_and_its_weights_are_not(tmp_path, dtype):
    model = nn.Sequential(nn.Linear(4, 2)).to(dtype)
    with pytest.raises(RuntimeError, match="dtype"):
        model(torch.ones(1, 4))
    found = only(files.save({"model": model}, tmp_path / "f"), "half-precision")
    assert found.severity == "note"
    assert run(found.snippet)["checkpoint"]["model"]["0.weight"].dtype == torch.float32
    assert not findings(files.save(model.state_dict(), tmp_path / "weights"))
    assert "half-precision" not in codes(files.save(model.float(), tmp_path / "float"))


def test_another_device_than_the_one_asked_about(tmp_path):
    path = files.save(files.training_checkpoint(), tmp_path / "f", "cuda:0")
    assert files.tags_of(path) == {"cuda:0"}
    found = only(path, "other-device", on="cuda:1")
    assert found.severity == "warning"
    files.assert_same(run(found.snippet)["checkpoint"]["state_dict"], files.training_checkpoint()["state_dict"])
    for on in ("cuda", "cuda:0", "cpu", "mps"):
        assert "other-device" not in codes(path, on=on)
    tags = iter(["cuda:0", "cuda:1"] * 2)
    assert not findings(files.save(noise(), tmp_path / "spread", lambda _: next(tags)), on="cuda:1")


def test_a_script_names_its_loader(tmp_path):
    path = tmp_path / "f.pt"
    torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save(path)
    with pytest.warns(UserWarning, match="TorchScript"), pytest.raises(RuntimeError):
        torch.load(path)
    (found,) = findings(path)
    assert (found.code, found.severity) == ("needs-loader", "note")
    assert run(found.snippet)["model"](torch.ones(2)).shape == (2,)


EMPTY, ROW, MATRIX = torch.ones(0), torch.ones(3), torch.ones(3, 3)


@pytest.mark.parametrize(
    ("state", "is_sharded"),
    [
        ({"a.weight": ROW, "a.bias": EMPTY, "b.weight": ROW, "b.bias": EMPTY}, False),
        ({"fc.weight": MATRIX, "loss.weight": EMPTY}, False),
        ({"fc.weight": MATRIX, "device_marker": EMPTY}, False),
        ({"fc.weight": EMPTY, "fc.bias": ROW, "small.weight": MATRIX}, True),
        ({"q.weight": EMPTY, "k.weight": EMPTY, "norm.weight": ROW, "other_norm.weight": ROW}, True),
        ({"module": {"fc.weight": MATRIX, "table": EMPTY}, "ds_version": "0.15"}, True),
    ],
)
def test_empty_tensors_are_blamed_on_zero_only_with_evidence(tmp_path, state, is_sharded):
    report = ckptscope.check(files.save(state, tmp_path / "f"))
    assert (report.severity == "error") == is_sharded
    assert any("ZeRO" in found.message + found.advice for found in report.findings) == is_sharded


def by_value(library, path, save):
    class Local(nn.Sequential):
        pass

    model = Local(*files.net())
    model.register_buffer("cache", torch.ones(1), persistent=False)
    module = pytest.importorskip(library)
    if save == "torch.save":
        return files.save(model, path, pickle_module=module)
    return files.write(path, module.dumps({"model": model}))


ODD_PICKLES = {
    "cloudpickle": lambda p: by_value("cloudpickle", p, "torch.save"),
    "cloudpickle.dump": lambda p: by_value("cloudpickle", p, "dump"),
    "dill": lambda p: by_value("dill", p, "torch.save"),
    "dill.dump": lambda p: by_value("dill", p, "dump"),
    "in a row": lambda p: files.write(p, pickle.dumps({"epoch": 1}) + pickle.dumps(files.weights()) + b"end"),
    "method": lambda p: files.save(files.net().state_dict, p),
}


@pytest.mark.parametrize("name", ODD_PICKLES)
def test_compare_loads_odd_pickles(tmp_path, name):
    path = ODD_PICKLES[name](tmp_path / "f")
    (done,) = ckptscope.compare(path, device="cpu", strategies=["cpu-then-move"], repeat=1).runs
    assert done.status == "done", done.message


UNLOADABLE = {
    "bytes in a pickle": lambda p: files.write(p, pickle.dumps({"held": files.to_bytes(files.weights())})),
    "bytes in a zip": lambda p: files.save({"held": files.to_bytes({"model": files.weights()})}, p),
    "a buffer": lambda p: files.write(p, pickle.dumps({"held": io.BytesIO(files.to_bytes(files.weights()))})),
    "joblib": lambda p: files.write(p.with_suffix(".joblib"), gzip.compress(pickle.dumps(files.weights()))),
    "trailing": lambda p: files.write(p.with_suffix(".safetensors"), safetensors_bytes(noise()) + os.urandom(9)),
}


@pytest.mark.parametrize("name", UNLOADABLE)
def test_compare_declines_with_a_reason_and_streams(tmp_path, name):
    path = UNLOADABLE[name](tmp_path / "f")
    plain, streamed = ckptscope.compare(path, device="cpu", strategies=["cpu-then-move", "stream"], repeat=1).runs
    assert plain.status == "failed"
    assert "use `stream`" in plain.message
    assert streamed.status == "done", streamed.message


def appended(path, data, extra):
    return files.write(path, data + extra)


# Name: (the errors, a maker of a file for `files.net`).
FOR_A_MODEL = {
    "method": (["saved-method"], lambda p: files.save(files.net().state_dict, p)),
    "nested method": (["saved-method"], lambda p: files.save({"net": files.net().state_dict, "epoch": 1}, p)),
    "whole model": (["weights-only"], lambda p: files.save({"net": files.net(), "range": range(3)}, p)),
    "harmless": (["weights-only"], lambda p: files.save({"net": files.weights(), "args": argparse.Namespace()}, p)),
    "trailing": (
        ["corrupt"],
        lambda p: appended(p.with_suffix(".safetensors"), safetensors_bytes(dict(files.weights())), b"\n"),
    ),
    "padded zip": ([], lambda p: appended(p, files.to_bytes(files.weights()), bytes(60_000))),
    "buried zip": (["corrupt"], lambda p: appended(p, files.to_bytes(files.weights()), bytes(100_000))),
    "padded legacy": ([], lambda p: appended(p, files.to_bytes(files.weights(), legacy=True), bytes(100_000))),
    "text mode": (["corrupt"], lambda p: files.write(p, AS_TEXT["to CR LF"](files.to_bytes(files.weights())))),
    "parts": (["split-file"], lambda p: split(p.parent, files.to_bytes(files.weights()), ["f.0", "f.1", "f.2"])[0]),
}


@pytest.mark.parametrize("model", [None, files.net], ids=["alone", "with the model"])
@pytest.mark.parametrize("name", FOR_A_MODEL)
def test_the_verdict_and_the_fix_hold_against_torch(tmp_path, name, model):
    errors, make = FOR_A_MODEL[name]
    report = harness.hold(make(tmp_path / "f.pth"), model, values=files.weights())
    assert harness.codes(report) == errors


def test_the_fix_for_a_models_method_does_not_claim_the_optimizers(tmp_path):
    model = torch.nn.Linear(2, 2)
    torch.save({"model": model.state_dict, "opt": torch.optim.SGD(model.parameters()).state_dict}, tmp_path / "f")
    report = ckptscope.check(tmp_path / "f", on="cpu")
    assert "--state-dict" in report.fix_arguments
    assert report.unfixed == ("saved-method",)
