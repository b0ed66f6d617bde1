"""The from-pretrained strategy, and the others on a config's model."""

import pytest
import torch

import ckptscope
from ckptscope.errors import CkptscopeError
from support import files
from support.hf_folders import add_own_code, edit_config, inspect_in_process, save_model
from support.systems import ON_WINDOWS

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

MIB = 1 << 20
WIDE = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 4096, "num_hidden_layers": 4}


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    inspect_in_process(monkeypatch)


def by_name(comparison):
    return {run.strategy: run for run in comparison.runs}


def model_from(code):
    names = {}
    exec(code, names)
    return names["model"]


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "LlamaForCausalLM", "BertForMaskedLM"])
def test_each_strategys_code_gives_the_model_of_from_pretrained(tmp_path, architecture, shard_size):
    folder = save_model(tmp_path, architecture, dtype=torch.bfloat16, shard_size=shard_size)
    wanted = getattr(transformers, architecture).from_pretrained(folder, dtype="auto")
    runs = by_name(ckptscope.predict(folder, model="auto"))
    assert set(runs) == {"cpu-then-move", "meta-assign", "stream", "from-pretrained"}
    for run in runs.values():
        model = model_from(run.code)
        assert type(model) is type(wanted)
        torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)
        assert set(run.left_on_meta) == {name for name, buffer in model.named_buffers() if buffer.is_meta}


def test_it_is_measured_and_takes_part_in_the_verdict(tmp_path):
    folder = save_model(tmp_path, tie_word_embeddings=True, **{**WIDE, "vocab_size": 32768})
    # from_pretrained would import this, if it were trusted.
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate" / "generate.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    add_own_code(folder, tmp_path / "ran")
    result = ckptscope.compare(folder, model="auto", strategy=["cpu-then-move", "from-pretrained"])
    run = by_name(result)["from-pretrained"]
    assert run.status == "done", run.message
    assert run.fingerprint == by_name(result)["cpu-then-move"].fingerprint != ""
    assert not (tmp_path / "ran").exists()
    assert result.recommended_plain == "cpu-then-move"
    if ON_WINDOWS:  # There, transformers reads the file instead of mapping it.
        assert not run.file_backed
        return
    assert run.peak_host_bytes < result.weights_bytes / 2
    assert run.file_backed
    assert result.recommended == "from-pretrained"
    assert "from-pretrained is leaner, but needs transformers" in result.verdict


def test_a_run_names_the_weights_that_were_made_up(tmp_path):
    folder = edit_config(save_model(tmp_path), num_hidden_layers=3)
    (predicted,) = ckptscope.predict(folder, model="auto").runs
    measured = ckptscope.compare(folder, strategy="from-pretrained")
    assert "model.layers.2.mlp.up_proj.weight" in predicted.not_in_file
    assert set(measured.runs[0].not_in_file) == set(predicted.not_in_file)
    assert measured.recommended is None


def test_a_wrong_size_is_predicted_to_fail(tmp_path):
    (run,) = ckptscope.predict(edit_config(save_model(tmp_path), vocab_size=7), model="auto").runs
    assert run.status == "failed"
    assert "size mismatch" in run.message


def test_only_from_pretrained_loads_fused_experts(tmp_path):
    result = ckptscope.predict(save_model(tmp_path, "MixtralForCausalLM"), model="auto")
    assert list(by_name(result)) == ["from-pretrained"]
    assert "Only from_pretrained converts" in result.skipped["stream"]
    assert result.recommended == "from-pretrained"
    assert result.recommended_plain is None


def test_a_dtype_is_passed_on_and_predicted(tmp_path):
    (run,) = ckptscope.predict(save_model(tmp_path), model="auto", strategy="from-pretrained", dtype="fp16").runs
    model = model_from(run.code)
    assert model.dtype == torch.float16
    assert run.peak_host_bytes == model.get_memory_footprint()
    assert not run.file_backed


def test_it_is_mentioned_only_beside_a_config(tmp_path):
    plain = files.save(files.weights(), tmp_path / "last.pt")
    result = ckptscope.predict(plain)
    assert "from-pretrained" not in {*by_name(result), *result.skipped}
    assert "config.json" in ckptscope.predict(plain, strategy="from-pretrained").runs[0].message
    save_model(tmp_path)
    assert "from-pretrained" in by_name(ckptscope.predict(tmp_path))
    assert "not last.pt" in ckptscope.predict(plain).skipped["from-pretrained"]


def test_a_worker_without_transformers_says_so(tmp_path, monkeypatch):
    folder = save_model(tmp_path / "model")
    monkeypatch.undo()
    (tmp_path / "transformers.py").write_text("raise ModuleNotFoundError(\"No module named 'transformers'\")")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (run,) = ckptscope.compare(folder, strategy="from-pretrained").runs
    assert run.status == "failed"
    assert "cannot import transformers" in run.message
    with pytest.raises(CkptscopeError, match="--python") as raised:
        ckptscope.predict(folder, model="auto")
    assert raised.value.code == "no-transformers"


def test_without_accelerate_it_is_left_out_for_a_gpu(tmp_path, monkeypatch):
    folder = save_model(tmp_path)
    monkeypatch.setattr(transformers.utils, "is_accelerate_available", lambda: False)
    result = ckptscope.predict(folder, model="auto", device="cuda:0", gpu_memory="1GiB")
    assert "pip install accelerate" in result.skipped["from-pretrained"]
    assert "device_map" not in by_name(ckptscope.predict(folder, model="auto"))["from-pretrained"].code


@pytest.mark.gpu
def test_it_follows_a_plan_over_two_gpus_and_the_host(cuda, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    forecasts = []
    result = ckptscope.compare(
        save_model(tmp_path, **{**WIDE, "hidden_size": 576, "num_hidden_layers": 6}),
        strategy="from-pretrained",
        device="cuda:0,cuda:1",
        gpu_memory="40MiB",
        on_update=forecasts.append,
    )
    (predicted,), (run,) = forecasts[0].prediction.runs, result.runs
    assert run.status == "done", run.message
    assert set(run.device_map.values()) == {"cuda:0", "cuda:1", "cpu"}
    assert result.recommended == "from-pretrained", result.verdict
    for gpu in result.gpus:
        assert run.devices[gpu].peak_bytes == pytest.approx(predicted.devices[gpu].peak_bytes, abs=2 * MIB)
        # accelerate may move small buffers to either GPU, as a set's order decides, and they take a 2 MiB segment.
        assert run.devices[gpu].peak_reserved_bytes - predicted.devices[gpu].peak_reserved_bytes in (0, 2 * MIB)
        sent = predicted.devices[gpu].host_to_device_bytes
        assert run.devices[gpu].host_to_device_bytes == pytest.approx(sent, rel=0.01)


@pytest.mark.gpu
def test_a_tensor_that_accelerate_moves_is_no_fault_of_the_run(emulated, monkeypatch, tmp_path):
    # accelerate takes its main GPU from a set, which this seed starts with cuda:1. final_logits_bias goes there.
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    folder = save_model(tmp_path, "BartForConditionalGeneration")
    result = ckptscope.compare(folder, strategy="from-pretrained", device="cuda:0,cuda:1")
    assert result.plan.device_map["final_logits_bias"] == "cuda:0"
    assert result.recommended == "from-pretrained", result.verdict
