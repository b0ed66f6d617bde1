"""Which checkpoints a run has, in what order, and what each one's line says."""

import json
import os
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

import ckptscope
from ckptscope.cli import history as history_command
from support import files, runs, training_folders


def names_in(folder):
    return [each.name for each in ckptscope.history(folder, values=False).checkpoints]


def steps_in(folder):
    return [(each.name, each.step) for each in ckptscope.history(folder, values=False).checkpoints]


@pytest.mark.parametrize(
    "expected",
    [
        [("step_9.pt", 9), ("step_10.pt", 10), ("step_100.pt", 100)],
        [("resnet50_2.pth", 2), ("resnet50_10.pth", 10), ("resnet50_final.pth", None)],
        [("epoch_2.pt", None), ("epoch_10.pt", None), ("last.pt", None)],
        [("ep1_step900.pt", 900), ("ep2_step100.pt", 100)],
        [("model-500steps.pt", 500), ("model-2k_steps.pt", 2000), ("model-1.5m_steps.pt", 1_500_000)],
        [("ckpt_7_loss0.91.pth.tar", 7), ("ckpt_12_loss0.35.pth.tar", 12)],
        [("ckpt_20240131_235900.pt", None), ("ckpt_20240201_000500.pt", None)],
        [("init.pt", None), ("iter_0000005/model.pt", 5), ("iter_0000010/model.pt", 10)],
        [("model.pt-20", 20), ("model.pt-100", 100)],
        [("lr1e-3_bs32/checkpoints/5.pt", 5), ("lr1e-3_bs32/checkpoints/15.pt", 15)],
    ],
    ids=lambda expected: expected[0][0],
)
def test_names_alone_give_the_order(tmp_path, expected):
    for at, (name, _) in enumerate(expected):
        # The files' times are the wrong way round, as after a copy.
        runs.save(tmp_path, name, runs.weights_at(at), age=3600 + at)
    assert steps_in(tmp_path) == expected


@pytest.mark.parametrize("key", ["step", "global_step", "iter", "iteration", "iter_num"])
@pytest.mark.parametrize("kind", [int, np.int64, torch.tensor])
def test_the_step_inside_outranks_the_name(tmp_path, key, kind):
    for name, step in {"a_1.pt": 300, "best.pt": 200, "z_2.pt": 100}.items():
        runs.save(tmp_path, name, {"model": runs.weights_at(step), key: kind(step), "args": Namespace(steps=999)})
    assert steps_in(tmp_path) == [("z_2.pt", 100), ("best.pt", 200), ("a_1.pt", 300)]


def test_one_without_numbers_is_placed_by_its_time(tmp_path):
    for name, age in {"step_1.pt": 900, "best.pt": 700, "step_2.pt": 500, "last.pt": 2000}.items():
        runs.save(tmp_path, name, runs.weights_at(age), age=age)
    assert names_in(tmp_path) == ["step_1.pt", "best.pt", "step_2.pt", "last.pt"]


def test_a_number_that_is_the_epoch_is_not_called_the_step(tmp_path):
    for epoch in (9, 10):
        runs.save(tmp_path, f"model_{epoch + 1}.pt", {"net": runs.weights_at(epoch), "epoch": epoch})
    assert [(each.step, each.epoch) for each in ckptscope.history(tmp_path).checkpoints] == [(None, 9), (None, 10)]


def test_scalars_of_every_kind_are_listed(tmp_path):
    held = {
        "state_dict": runs.weights_at(1) | {"scale": torch.tensor(3.0)},
        "optimizer": torch.optim.SGD(runs.model().parameters(), lr=0.5).state_dict(),
        "meta": {"iter": 40, "epoch": np.int32(2)},
        "loss": torch.tensor(0.25, dtype=torch.bfloat16),
        "metrics": {"accuracy": np.float32(0.75)},
        "best_loss": float("inf"),
        "config": {"width": 8},
        "note": "text",
    }
    path = runs.save(tmp_path, "only.pt", held, "cuda:1")
    (found,) = ckptscope.history(tmp_path).checkpoints
    assert (found.step, found.epoch, found.loss) == (40, 2, 0.25)
    assert found.scalars == {"loss": 0.25, "lr": 0.5, "best_loss": float("inf"), "metrics.accuracy": 0.75}
    assert found.size == path.stat().st_size
    assert found.devices == found.needs == ("cuda:1",)


def test_safetensors_keep_their_numbers_as_text(tmp_path):
    for name, step in {"a": 20, "b": 3}.items():
        metadata = {"step": str(step), "loss": "0.5", "format": "pt"}
        save_file(runs.weights_at(step), tmp_path / f"{name}.safetensors", metadata)
    assert steps_in(tmp_path) == [("b.safetensors", 3), ("a.safetensors", 20)]
    assert ckptscope.history(tmp_path).checkpoints[0].scalars == {"loss": 0.5}


def test_trainer_folders_and_the_final_model(tmp_path):
    log = [{"step": 5, "loss": 2.0}, {"step": 5, "eval_loss": 2.5}, {"step": 8, "loss": 1.0}]
    for step in (5, 10):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        save_file(runs.weights_at(step), folder / "model.safetensors")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": log}))
    save_file(runs.weights_at(10), tmp_path / "model.safetensors")
    runs.save(tmp_path, "training_args.bin", Namespace(lr=1))
    shutil.copytree(tmp_path / "checkpoint-10", tmp_path / "tmp-checkpoint-15")
    first, second, final = ckptscope.history(tmp_path).checkpoints
    assert first.scalars == {"loss": 2.0, "eval_loss": 2.5}
    assert second.scalars == {"loss": 1.0, "loss_logged_at": 8}
    assert final.name == "model.safetensors"


def test_shards_at_the_top_are_one_checkpoint(tmp_path):
    files.sharded(tmp_path / "run", files.weights())
    (found,) = ckptscope.history(tmp_path / "run").checkpoints
    assert found.size > sum(path.stat().st_size for path in (tmp_path / "run").glob("*.bin"))


@pytest.mark.filterwarnings("ignore")
def test_a_run_that_lightning_wrote(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = runs.model()

        def training_step(self, batch):
            self.log("train_loss", 10.0 - self.current_epoch)
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saver = lightning.pytorch.callbacks.ModelCheckpoint(monitor="train_loss", save_top_k=-1, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(default_root_dir=tmp_path, max_epochs=3, callbacks=[saver], **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.rand(4, 4)))
    found = ckptscope.history(tmp_path)
    assert [(each.name, each.step, each.loss) for each in found.checkpoints] == [
        ("checkpoints/epoch=0-step=4.ckpt", 4, 10),
        ("checkpoints/epoch=1-step=8.ckpt", 8, 9),
        ("checkpoints/epoch=2-step=12.ckpt", 12, 8),
        ("checkpoints/last.ckpt", 12, None),
    ]
    assert found.first_non_finite is None
    assert found.layers[0].changes[-1] == 0


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_links_are_aliases_unless_they_lead_outside(tmp_path):
    run = tmp_path / "run"
    runs.save(run, "step_1.pt", runs.weights_at(1))
    (run / "step_2.pt").symlink_to(runs.save(tmp_path, "elsewhere.pt", runs.weights_at(2)))
    (run / "best.pt").symlink_to("step_1.pt")
    (run / "step_0.pt").symlink_to("deleted.pt")
    (run / "loop").symlink_to(tmp_path)
    found = ckptscope.history(run).checkpoints
    assert [(each.name, each.aliases) for each in found] == [("step_1.pt", ("best.pt",)), ("step_2.pt", ())]


def test_strays_are_passed_over_and_damage_is_listed(tmp_path):
    runs.diverging(tmp_path)
    whole = (tmp_path / "step_100.pt").read_bytes()
    for name, data in {
        "step_100.pt": whole[: len(whole) // 2],
        "step_150.pt": b"",
        "step_60.pt.tmp": whole,
        "notes.pt": b"some words",
        "train.bin": bytes(range(256)),
        "events.out.tfevents.1": b"\x18\0\0",
        "README": b"hello",
    }.items():
        runs.aged(files.write(tmp_path / name, data))
    optimizer = torch.optim.Adam((net := runs.model()).parameters())
    net(torch.ones(4)).sum().backward()
    optimizer.step()
    runs.save(tmp_path, "optimizer_50.pt", optimizer.state_dict())
    found = ckptscope.history(tmp_path)
    assert [(each.step, each.state) for each in found.checkpoints[:4]] == [
        (50, "whole"),
        (100, "damaged"),
        (150, "damaged"),
        (200, "whole"),
    ]
    assert found.checkpoints[3].previous == "step_50.pt"
    assert found.unread == ("step_100.pt", "step_150.pt")
    assert {each.name for each in found.skipped} == {"notes.pt", "train.bin", "optimizer_50.pt"}


def test_one_that_is_being_written_is_not_judged(tmp_path):
    runs.save(tmp_path, "step_1.pt", runs.weights_at(1))
    data = files.to_bytes(runs.weights_at(2))
    (tmp_path / "checkpoint-3").mkdir()
    with open(tmp_path / "step_2.pt", "wb") as trainer:
        trainer.write(data[:-300])
        trainer.flush()
        found = ckptscope.history(tmp_path).checkpoints
        assert [(each.state, each.severity) for each in found[1:]] == [("writing", "note")] * 2
        trainer.write(data[-300:])
    assert ckptscope.history(tmp_path).checkpoints[1].state == "whole"


def test_series_saved_side_by_side_are_not_compared_with_each_other(tmp_path):
    for name in ("ema_1.pt", "model_1.pt", "ema_2.pt", "model_2.pt"):
        runs.save(tmp_path, name, runs.weights_at(len(name)))
    assert {each.name: each.previous for each in ckptscope.history(tmp_path).checkpoints} == {
        "ema_1.pt": None,
        "model_1.pt": None,
        "ema_2.pt": "ema_1.pt",
        "model_2.pt": "model_1.pt",
    }


@pytest.mark.parametrize("name", ["empty", "missing", "file.pt"])
def test_what_is_no_run_gets_a_reason(tmp_path, name):
    (tmp_path / "empty").mkdir()
    runs.save(tmp_path, "file.pt", runs.weights_at(1))
    with pytest.raises(ckptscope.CkptscopeError, match=name) as caught:
        ckptscope.history(tmp_path / name)
    assert caught.value.code == "not-a-run"


def test_the_command_line(tmp_path):
    runs.diverging(tmp_path)
    found = files.run_json("history", tmp_path)
    assert [each["step"] for each in found["checkpoints"]] == [50, 100, 200, 400, 1000]
    assert found["first_non_finite"] == {"checkpoint": "step_400.pt", "keys": ["model.2.weight"]}
    text = files.run("history", tmp_path, "--measure", "Change").stdout
    assert "First NaN or Inf: step_400.pt, in model.2.weight." in text
    assert "The norm of model.2.weight grew" in text
    assert "ckptscope history" in ckptscope.check(tmp_path).verdict


@pytest.mark.parametrize(("slow_bytes", "lists"), [(0, 2), (1 << 30, 1)])
def test_the_printed_list_does_not_call_a_checkpoint_with_nan_ok(tmp_path, monkeypatch, slow_bytes, lists):
    monkeypatch.setattr(history_command, "_SLOW_BYTES", slow_bytes)
    text = CliRunner().invoke(history_command.command, [str(runs.diverging(tmp_path)), "--no-cache"]).output
    assert text.count("Verdict") == lists
    last = {line.split()[1]: line for line in text.splitlines() if line[:1].isdigit() and "step_" in line}
    assert " OK " in last["step_200.pt"]
    assert " NaN or Inf in 1 tensor " in last["step_400.pt"]


def test_a_folder_whose_optimizer_is_cut_short_is_being_written_and_later_faulty(tmp_path):
    optimizer = training_folders.trainer_folder(tmp_path / "checkpoint-1") / "optimizer.pt"
    optimizer.write_bytes(optimizer.read_bytes()[:900])
    assert ckptscope.history(tmp_path).checkpoints[0].state == "writing"
    [settled] = ckptscope.history(runs.aged(tmp_path)).checkpoints
    assert settled.state == "whole"
    assert settled.severity == "error"
    assert "optimizer.pt" in settled.verdict


def test_nan_in_a_folders_optimizer_is_found(tmp_path):
    optimizer = training_folders.trainer_folder(tmp_path / "checkpoint-1", "cpu") / "optimizer.pt"
    state = torch.load(optimizer)
    state["state"][1]["exp_avg"][0] = float("nan")
    torch.save(state, optimizer)
    assert ckptscope.history(tmp_path).first_non_finite.keys == ("optimizer.pt.state.1.exp_avg",)


def test_numbered_layers_are_in_the_order_of_their_numbers(tmp_path):
    names = ["wte.weight", "h.1.norm", "h.1.attn", "h.2.norm", "h.10.norm", "head.weight"]
    runs.save(tmp_path, "step_1.pt", {names[at]: torch.ones(2) for at in (0, 1, 2, 4, 3, 5)})
    assert [layer.name for layer in ckptscope.history(tmp_path).layers] == names
