"""Real transformers models under our plans, judged by transformers and accelerate."""

import json

import pytest

import ckptscope
from support import files
from support.files import MIB
from support.hf_folders import add_own_code, edit_config, edit_weights, inspect_in_process, save_model

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

TWO = "cuda:0,cuda:1"
GPU_MIB = 90


@pytest.fixture
def in_process(monkeypatch):
    inspect_in_process(monkeypatch)


def llama(folder, width, *, layers, **saving):
    config = transformers.LlamaConfig(
        vocab_size=16 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder, **saving)
    return model


def planned(folder, **options):
    return ckptscope.predict(folder, device=TWO, gpu_memory="1GiB", **options)


def without_the_base_prefix(folder):
    """As the first GPT-2 files are saved."""
    return edit_weights(folder, lambda saved: {name.removeprefix("transformer."): t for name, t in saved.items()})


@pytest.mark.parametrize(
    "architecture", ["GPT2LMHeadModel", "T5ForConditionalGeneration", "BertForMaskedLM", "MixtralForCausalLM"]
)
def test_a_folders_plan_has_the_names_of_its_configs_model(in_process, tmp_path, architecture):
    folder = without_the_base_prefix(save_model(tmp_path, architecture))
    model = getattr(transformers, architecture).from_pretrained(folder)
    result = planned(folder)
    device_map = result.plan.device_map
    accelerate.utils.check_device_map(model, device_map)
    assert set(device_map.values()) == {"cuda:0", "cuda:1"}
    for tied in accelerate.utils.find_tied_parameters(model):
        assert len({place for name in tied for key, place in device_map.items() if name.startswith(f"{key}.")}) == 1
    assert "from-pretrained" in [run.strategy for run in result.runs if run.fits]


def test_the_file_map_keeps_the_files_names(in_process, tmp_path):
    plan = planned(without_the_base_prefix(save_model(tmp_path, "GPT2LMHeadModel", n_layer=4))).plan
    assert plan.file_map["h.3"] == plan.device_map["transformer.h.3"] == "cuda:1"


def test_without_transformers_a_plan_still_has_the_tied_head(tmp_path):
    model = llama(tmp_path, 8, layers=12)
    result = planned(tmp_path, python=tmp_path / "no-python")
    device_map = result.plan.device_map
    accelerate.utils.check_device_map(model, device_map)
    assert device_map["lm_head"] == device_map["model.embed_tokens"] == "cuda:0"
    assert device_map["model.layers.10"] == "cuda:1"
    assert any("uses the file's names" in note for note in result.notes)


def test_a_config_that_is_not_the_files_leaves_the_plan_to_the_file(in_process, tmp_path):
    result = planned(edit_config(save_model(tmp_path), num_hidden_layers=5))
    assert "model.layers.4" not in result.plan.device_map
    assert result.recommended
    assert any("not found to fit config.json" in note for note in result.notes)


def test_a_model_that_nobody_named_runs_none_of_the_folders_code(in_process, tmp_path):
    folder = add_own_code(save_model(tmp_path / "model"), tmp_path / "ran")
    result = planned(edit_config(folder, model_type="own", architectures=["OwnModel"]), trust=True)
    assert not (tmp_path / "ran").exists()
    assert any("that code was not run" in note for note in result.notes)


EACH_LOADER = """
import gc, json, sys, accelerate, ckptscope, torch, transformers
folder, device_map = sys.argv[1], json.loads(sys.argv[2])
saved = ckptscope.load(folder, "cpu")
saved["lm_head.weight"] = saved["model.embed_tokens.weight"]

def empty():
    with ckptscope.empty_weights():
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))

def ours():
    model = empty()
    ckptscope.load(folder, into=model, device_map=device_map)
    return accelerate.dispatch_model(model, device_map)

def theirs():
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)

def accelerates():
    return accelerate.load_checkpoint_and_dispatch(empty(), folder, device_map)

def places(load):
    model = load()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(torch.equal(tensor.cpu(), saved[name]) for name, tensor in model.state_dict().items())
    return {name: str(tensor.device) for name, tensor in model.state_dict().items()}

found = []
for load in (ours, theirs, accelerates):
    found.append(places(load))
    gc.collect()
    torch.cuda.empty_cache()
print(json.dumps(found))
"""


@pytest.mark.gpu
def test_a_model_that_neither_gpu_holds_loads_over_both(emulated, in_process, monkeypatch, tmp_path):
    # from_pretrained fails on a card of under 1.2 GiB, so these are large, and nearly full.
    monkeypatch.setenv("EMULATED_GPU_TAKEN_MIB", f"{4096 - GPU_MIB},{4096 - GPU_MIB}")
    llama(folder := tmp_path / "llama", 576, layers=4, max_shard_size="40MB")
    forecasts = []
    measured = ckptscope.compare(folder, device=TWO, strategy="stream", on_update=forecasts.append)
    (run,), (predicted,) = measured.runs, forecasts[0].prediction.runs
    assert measured.weights_bytes > GPU_MIB * MIB
    assert measured.recommended == "stream", measured.verdict
    assert list(measured.plan.shares) == ["cuda:0", "cuda:1"]
    for gpu in measured.gpus:
        wanted = predicted.devices[gpu].peak_bytes
        assert run.devices[gpu].peak_bytes == pytest.approx(wanted, abs=0.02 * measured.weights_bytes)
        assert run.devices[gpu].peak_reserved_bytes == measured.plan.shares[gpu].reserved_bytes

    ours, theirs, accelerates = json.loads(files.python(EACH_LOADER, folder, json.dumps(run.device_map)))
    assert ours == theirs == accelerates
    for name, device in ours.items():
        assert [device] == [place for key, place in run.device_map.items() if name.startswith(f"{key}.")]
