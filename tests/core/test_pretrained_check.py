"""`check --model auto`, held against what the real from_pretrained reports."""

import json

import pytest
import torch

import ckptscope
from ckptscope.errors import CkptscopeError
from ckptscope.model.pretrained import read_pretrained
from support import files
from support.hf_folders import add_own_code, edit_config, edit_weights, inspect_in_process, save_model

transformers = pytest.importorskip("transformers")


@pytest.fixture
def in_process(monkeypatch):
    inspect_in_process(monkeypatch)


def check(path, **options):
    return ckptscope.check(path, model="auto", on="cpu", **options)


def keys_of(report, code):
    return {key for found in report.findings if found.code == code for key in found.keys}


def held(folder):
    """Our report, once its keys are known to be those of a real load."""
    report = check(folder)
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    _, real = kind.from_pretrained(folder, output_loading_info=True, ignore_mismatched_sizes=True)
    assert keys_of(report, "missing-key") == set(real["missing_keys"])
    assert keys_of(report, "unexpected-key") == set(real["unexpected_keys"])
    resized = {entry if isinstance(entry, str) else entry[0] for entry in real["mismatched_keys"]}
    assert keys_of(report, "shape-mismatch") == resized
    return report


def renaming(*pairs):
    def rename(key):
        for old, new in pairs:
            key = key.replace(old, new)
        return key

    return lambda state: {rename(key): value for key, value in state.items()}


ARCHITECTURES = [
    "LlamaForCausalLM",
    "MixtralForCausalLM",
    "BertForMaskedLM",
    "GPT2LMHeadModel",
    "T5ForConditionalGeneration",
    "ViTForImageClassification",
]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_what_transformers_saved_gets_no_finding(tmp_path, in_process, architecture):
    assert held(save_model(tmp_path, architecture)).findings == ()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_missing_layers_are_named(tmp_path, in_process, architecture):
    setting = {"GP": "n_layer", "T5": "num_layers"}.get(architecture[:2], "num_hidden_layers")
    report = held(edit_config(save_model(tmp_path, architecture), **{setting: 4}))
    (found,) = report.findings
    assert found.severity == "error"
    assert "missing 2 layers" in found.message
    assert "asks for 4" in found.message
    assert report.headline == "Loads on a CPU-only machine, but will not work"


@pytest.mark.parametrize("architecture", ARCHITECTURES[:5])
def test_a_wrong_vocabulary_size_is_named(tmp_path, in_process, architecture):
    report = held(edit_config(save_model(tmp_path, architecture), vocab_size=100))
    assert report.findings[0].title == "The vocabulary size is wrong"
    assert "Set vocab_size to 96" in report.findings[0].advice
    assert report.headline == "from_pretrained fails"
    assert len(report.findings) == 1


def test_another_size_that_equals_the_vocabularys_is_not_called_that(tmp_path, in_process):
    (found,) = held(edit_config(save_model(tmp_path), intermediate_size=96)).findings
    assert found.title == "Shapes differ from the config's"


def test_layers_that_the_config_leaves_out_are_an_error(tmp_path, in_process):
    (found,) = held(edit_config(save_model(tmp_path), num_hidden_layers=1)).findings
    assert found.severity == "error"
    assert "1 layer more than the model: model.layers.1" in found.message


def test_old_spellings_are_converted(tmp_path, in_process):
    legacy = renaming(("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta"))
    assert held(edit_weights(save_model(tmp_path / "bert", "BertForMaskedLM"), legacy)).findings == ()
    gpt2 = edit_weights(save_model(tmp_path / "gpt2", "GPT2LMHeadModel"), renaming(("transformer.", "")))
    edit_weights(gpt2, lambda state: {**state, "h.0.attn.bias": torch.ones(1, 1, 16, 16)})
    assert held(gpt2).findings == ()


def test_another_tasks_head_is_a_note_and_a_missing_one_an_error(tmp_path, in_process):
    folder = save_model(tmp_path, "BertForPreTraining")
    assert held(edit_config(folder, architectures=["BertForMaskedLM"])).severity == "note"
    report = held(edit_config(folder, architectures=["BertForSequenceClassification"]))
    assert report.severity == "error"
    assert "head" in report.findings[0].advice


def test_a_missing_expert_is_refused_as_transformers_refuses_it(tmp_path, in_process):
    folder = save_model(tmp_path, "MixtralForCausalLM")
    edit_weights(folder, lambda state: {k: v for k, v in state.items() if "0.block_sparse_moe.experts.1.w1" not in k})
    with pytest.raises(RuntimeError):
        transformers.MixtralForCausalLM.from_pretrained(folder)
    (found,) = check(folder).findings
    assert found.code == "load-refused"
    assert found.keys == ("model.layers.0.mlp.experts.gate_up_proj",)


def test_the_fix_for_a_wrappers_prefix_satisfies_from_pretrained(tmp_path, in_process):
    folder = edit_weights(save_model(tmp_path / "a"), lambda state: {f"module.{k}": v for k, v in state.items()})
    report = check(folder)
    assert report.severity == "error"
    fixed = save_model(tmp_path / "b")
    files.run_json("export", folder, fixed / "model.safetensors", "--force", *report.fix_arguments)
    assert held(fixed).findings == ()


def test_weights_under_a_key_are_out_of_from_pretraineds_reach(tmp_path, in_process):
    model = transformers.LlamaForCausalLM.from_pretrained(save_model(tmp_path))
    torch.save({"epoch": 3, "state_dict": model.state_dict()}, tmp_path / "pytorch_model.bin")
    assert "looks only at the top" in check(tmp_path / "pytorch_model.bin").verdict
    # Under another name, it can only be meant for load_state_dict.
    (tmp_path / "pytorch_model.bin").rename(tmp_path / "last.pt")
    assert check(tmp_path / "last.pt").severity == "note"


def _as_bitsandbytes(key, value):
    packed = torch.zeros(value.numel() // 2, 1, dtype=torch.uint8)
    extras = ("absmax", "quant_map", "quant_state.bitsandbytes__nf4")
    return {key: packed, **{f"{key}.{name}": torch.zeros(16) for name in extras}}


def _as_gptq(key, value):
    layer, (rows, columns) = key.removesuffix(".weight"), value.shape
    packed = torch.zeros(columns // 8, rows, dtype=torch.int32)
    return {f"{layer}.qweight": packed, **{f"{layer}.{name}": torch.zeros(4) for name in ("qzeros", "scales", "g_idx")}}


def _as_fp8(key, value):
    return {key: value.to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.ones(1, 1)}


def _as_aqlm(key, value):
    return {key.replace("weight", name): torch.zeros(4) for name in ("codes", "codebooks")}


@pytest.mark.parametrize(
    ("method", "pack"), [("bitsandbytes", _as_bitsandbytes), ("gptq", _as_gptq), ("fp8", _as_fp8), ("aqlm", _as_aqlm)]
)
def test_quantized_layers_are_no_alarm_but_missing_ones_are(tmp_path, in_process, method, pack):
    def quantize(state):
        parts = [pack(key, value) if "_proj" in key else {key: value} for key, value in state.items()]
        return {key: value for part in parts for key, value in part.items()}

    folder = edit_config(edit_weights(save_model(tmp_path), quantize), quantization_config={"quant_method": method})
    assert check(folder).severity == "note"
    assert "missing 1 layer" in check(edit_config(folder, num_hidden_layers=3)).verdict


def test_a_folder_its_index_and_a_shard_all_lead_to_the_config(tmp_path, in_process):
    folder = edit_config(save_model(tmp_path, shard_size="30KB"), vocab_size=7)
    for path in (folder, folder / "model.safetensors.index.json", next(folder.glob("model-00002*"))):
        assert "vocabulary size" in ckptscope.check(path, model=" Auto ").verdict


@pytest.mark.parametrize(
    ("name", "others", "arguments"),
    [
        ("model.safetensors", ["pytorch_model.bin"], ()),
        ("pytorch_model.bin", [], ()),
        ("pytorch_model.bin", ["model.safetensors"], ("use_safetensors=False",)),
        ("model.fp16.safetensors", ["model.safetensors"], ("variant='fp16'",)),
    ],
)
def test_from_pretrained_is_pointed_at_the_open_file(tmp_path, name, others, arguments):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for each in (name, *others):
        torch.save({"w": torch.ones(1)}, tmp_path / each)
    with ckptscope.open(tmp_path / name) as checkpoint:
        found = read_pretrained(checkpoint)
    assert found.arguments == arguments
    assert not found.unread


@pytest.mark.parametrize(
    ("name", "text", "code", "words"),
    [
        ("notes.json", "{}", "no-config", "There is no config.json"),
        ("config.json", '{"model_type": ', "bad-config", "not valid JSON"),
        ("config.json", "[]", "bad-config", "no JSON object"),
        ("config.json", "{}", "bad-config", "no model_type"),
        ("config.json", '{"_diffusers_version": "1"}', "bad-config", "diffusers"),
        ("config.json", '{"model_type": "llama", "architectures": ["a;b"]}', "bad-config", "not names of classes"),
        ("config.json", '{"model_type": "llama", "hidden_size": "wide"}', "bad-config", "cannot build"),
        ("config.json", '{"model_type": "novel"}', "unknown-model", "no model_type 'novel'"),
        ("config.json", '{"model_type": "llama", "architectures": ["pipeline"]}', "unknown-model", "no model class"),
        ("config.json", '{"model_type": "llama", "_attn_implementation": "a/b"}', "remote-code", "--trust"),
        ("adapter_config.json", '{"base_model_name_or_path": "a/base"}', "peft-adapter", "a/base"),
    ],
)
def test_a_folder_that_gives_no_model_says_why(tmp_path, in_process, name, text, code, words):
    torch.save({"w": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    (tmp_path / name).write_text(text)
    with pytest.raises(CkptscopeError, match=words) as raised:
        check(tmp_path)
    assert raised.value.code == code


def test_a_known_type_is_built_without_the_folders_code(tmp_path, in_process):
    report = check(add_own_code(save_model(tmp_path), tmp_path / "ran"))
    assert [(found.code, found.severity) for found in report.findings] == [("remote-code", "note")]
    assert not (tmp_path / "ran").exists()


def test_the_folders_code_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    marker = tmp_path / "ran"
    folder = add_own_code(save_model(tmp_path / "model"), marker)
    edit_config(folder, model_type="own", architectures=["OwnModel"], num_hidden_layers=3)
    (folder / "transformers.py").write_text(f"open({str(marker)!r}, 'w')")
    monkeypatch.chdir(folder)
    with pytest.raises(CkptscopeError, match="--trust") as raised:
        check(folder)
    assert raised.value.code == "remote-code"
    assert not marker.exists()
    assert "missing 1 layer" in check(folder, trust=True).verdict
    assert marker.exists()
