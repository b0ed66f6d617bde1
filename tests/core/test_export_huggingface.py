"""`export --format huggingface`, held against the real from_pretrained."""

import json
import os
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import ckptscope
from ckptscope.errors import CkptscopeError
from support import files, servers
from support.hf_folders import edit_config, save_model
from support.training_folders import contents, trainer_folder

transformers = pytest.importorskip("transformers")
TOKENS = torch.tensor([[1, 5, 9, 2]])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def export(source, destination, **options):
    return ckptscope.export(source, destination, format="huggingface", **options)


def loaded(folder, architecture="LlamaForCausalLM", **options):
    model, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def logits(model):
    extra = {"decoder_input_ids": TOKENS} if getattr(model.config, "is_encoder_decoder", False) else {}
    return model(TOKENS, **extra).logits


def as_pickled(folder, architecture="LlamaForCausalLM", **settings):
    """A folder as older releases wrote it, with every tied name in pytorch_model.bin."""
    model = loaded(save_model(folder, architecture, **settings), architecture)
    files.save(model.state_dict(), folder / "pytorch_model.bin", "cuda:0")
    (folder / "model.safetensors").unlink()
    return model


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def left_out(result):
    return {key for remark in result.left_out for key in remark.keys}


@pytest.mark.parametrize(
    "architecture", ["LlamaForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM", "T5ForConditionalGeneration"]
)
def test_the_logits_are_equal_and_the_ties_are_left_out_as_transformers_does(tmp_path, out, architecture):
    model = as_pickled(tmp_path / "source", architecture, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "theirs", save_original_format=False)

    result = export(tmp_path / "source", out, max_shard_size="20KB")

    assert torch.equal(logits(loaded(out, architecture)), logits(model))
    shards = {path.name: load_file(path) for path in out.glob("*.safetensors")}
    assert len(shards) > 1
    assert all((out / name).stat().st_size <= 20_000 for name, shard in shards.items() if len(shard) > 1)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {key: name for name, shard in shards.items() for key in shard}
    assert index["metadata"]["total_size"] == sum(t.nbytes for shard in shards.values() for t in shard.values())
    assert index["weight_map"].keys() == load_file(tmp_path / "theirs" / "model.safetensors").keys()
    assert left_out(result) == model.state_dict().keys() - index["weight_map"].keys()
    assert result.size == sum(map(len, contents(out).values()))


def test_a_tie_that_the_config_does_not_make_keeps_both_names(tmp_path, out):
    model = as_pickled(tmp_path / "source", tie_word_embeddings=True)
    export(edit_config(tmp_path / "source", tie_word_embeddings=False), out)
    assert torch.equal(logits(loaded(out)), logits(model))


def test_a_config_that_is_silent_about_ties_is_told(tmp_path, out):
    source = tmp_path / "source"
    model = as_pickled(source, tie_word_embeddings=True)
    silent = {key: value for key, value in config_of(source).items() if key != "tie_word_embeddings"}
    (source / "config.json").write_text(json.dumps(silent))
    export(source, out)
    assert torch.equal(logits(loaded(out)), logits(model))


def test_a_cast_from_the_command_line_changes_the_configs_dtype(tmp_path, out):
    source = save_model(tmp_path / "source", shard_size="30KB")
    (source / "tokenizer.json").write_text("{ }")
    files.run("export", source, out, "--format", "huggingface", "--dtype", "bfloat16", "--max-shard-size", "1GB")
    assert set(contents(out)) == {"config.json", "generation_config.json", "tokenizer.json", "model.safetensors"}
    assert config_of(out) == {**config_of(source), "dtype": "bfloat16"}
    assert torch.equal(logits(loaded(out)), logits(loaded(source, dtype=torch.bfloat16)))


def test_every_dtype_in_a_stale_config_is_made_true(tmp_path, out):
    source = trainer_folder(tmp_path / "source")
    edit_config(source, torch_dtype="bfloat16", text_config={"dtype": "float16"}, transformers_weights="x.safetensors")
    export(source, out)
    assert config_of(out) == {"torch_dtype": "float32", "text_config": {"dtype": "float32"}}


def test_training_state_is_left_behind_and_named(tmp_path, out):
    source = trainer_folder(tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tools.jinja").write_text("t")
    result = export(source, f"{out}/")
    assert set(contents(out)) == {"config.json", "model.safetensors", "additional_chat_templates/tools.jinja"}
    assert left_out(result) == {"optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"}


def test_a_training_checkpoint_gives_its_model_and_only_the_models_files(tmp_path, out):
    source = tmp_path / "source"
    model = as_pickled(source)
    state = {f"module._orig_mod.{key}": value for key, value in model.state_dict().items()}
    files.save({**files.training_checkpoint(), "state_dict": state}, source / "last.ckpt")
    (source / "notes.json").write_text("{}")
    result = export(source / "last.ckpt", out)
    assert set(contents(out)) == {"config.json", "generation_config.json", "model.safetensors"}
    assert "optimizer" in left_out(result)
    assert torch.equal(logits(loaded(out)), logits(model))


def test_another_programs_config_is_not_taken(tmp_path, out):
    (tmp_path / "config.json").write_text('{"password": "p"}')
    result = export(files.save(files.weights(), tmp_path / "weights.pth"), out)
    assert os.listdir(out) == ["model.safetensors"]
    assert any(remark.is_warning and "config.json" in remark.text for remark in result.notes)


def test_of_two_models_the_user_chooses(tmp_path, out):
    source = files.save({"generator": files.weights(), "critic": files.weights()}, tmp_path / "gan.pth")
    with pytest.raises(CkptscopeError, match="choose one with --select"):
        export(source, out)
    export(source, out, select="critic")
    assert load_file(out / "model.safetensors").keys() == files.weights().keys()


def test_an_adapter_keeps_its_name_and_is_one_file(tmp_path, out):
    source = trainer_folder(tmp_path / "source", weights="adapter_model.bin")
    (source / "config.json").rename(source / "adapter_config.json")
    export(source, out, max_shard_size=10)
    assert set(contents(out)) == {"adapter_config.json", "adapter_model.safetensors"}


@pytest.mark.parametrize("safe", [True, False])
def test_peft_gives_equal_logits_from_an_exported_adapter(tmp_path, out, safe):
    peft = pytest.importorskip("peft")
    base = save_model(tmp_path / "base", tie_word_embeddings=True)
    # These make the adapter hold the tied embedding and head too, which PEFT does not tie again.
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens", "lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(loaded(base), config).eval()
    model.save_pretrained(tmp_path / "adapter", safe_serialization=safe)
    export(tmp_path / "adapter", out, max_shard_size=10)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(loaded(base), out)), logits(model))
    assert not torch.equal(logits(loaded(base)), logits(model))


def test_a_folder_is_cast_in_place(tmp_path):
    source = save_model(tmp_path / "source", dtype=torch.float16)
    export(source, source, dtype="float32", force=True)
    assert loaded(source).dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("source", {"force": True}, "would lose"),
        ("out.safetensors", {}, "a file's name"),
        ("out", {"max_shard_size": "big"}, "not a size"),
        ("out", {"max_shard_size": 0}, "hold nothing"),
        ("out", {"max_shard_size": "1GB", "format": None}, "add --format huggingface"),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, name, options, message):
    source = trainer_folder(tmp_path / "source")
    before = contents(tmp_path)
    with pytest.raises(CkptscopeError, match=message):
        ckptscope.export(source, tmp_path / name, **{"format": "huggingface", **options})
    assert contents(tmp_path) == before


def test_neither_a_dry_run_nor_a_full_disk_leaves_anything(tmp_path, out):
    source = trainer_folder(tmp_path / "source")
    assert export(source, out, dry_run=True).refusal is None
    full = mock.patch("ckptscope.saving.huggingface.layout.copy_file", side_effect=OSError(28, "full"))
    with full, pytest.raises(CkptscopeError, match="nothing was changed"):
        export(source, out)
    assert os.listdir(tmp_path) == ["source"]


def test_a_quantized_model_loads_as_it_is_and_decoded(tmp_path, out):
    pytest.importorskip("bitsandbytes")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    plain = save_model(tmp_path / "plain", hidden_size=64, intermediate_size=64)
    model = loaded(plain, quantization_config=four_bits, device_map="cpu")
    model.save_pretrained(tmp_path / "source")

    export(tmp_path / "source", out, max_shard_size="3KB")
    export(tmp_path / "source", tmp_path / "decoded", dequantize=True)

    weight_map = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert len({file for key, file in weight_map.items() if "layers.0.mlp.up_proj" in key}) == 1
    assert config_of(out) == config_of(tmp_path / "source")
    assert "quantization_config" not in config_of(tmp_path / "decoded")
    expected = logits(model.dequantize(torch.float32))
    assert torch.equal(logits(loaded(out, device_map="cpu").dequantize(torch.float32)), expected)
    assert torch.equal(logits(loaded(tmp_path / "decoded")), expected)


@pytest.mark.parametrize("absent", [404, 403])
def test_the_config_and_tokenizer_come_from_beside_a_url(tmp_path, out, absent):
    source = save_model(tmp_path / "source", shard_size="30KB")
    (source / "tokenizer.json").write_text("{ }")
    with servers.http_server(source) as server:
        server.absent = absent
        export(f"{server.url}/model.safetensors.index.json", out)
    assert set(contents(out)) == {"config.json", "generation_config.json", "tokenizer.json", "model.safetensors"}
    assert torch.equal(logits(loaded(out)), logits(loaded(source)))


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_a_broken_link_is_a_warning_and_a_stray_adapter_stays_behind(tmp_path, out):
    source = trainer_folder(tmp_path / "source")
    (source / "tokenizer.json").symlink_to("nowhere")
    (source / "adapter_config.json").write_text("{}")
    result = export(source, out)
    assert set(contents(out)) == {"config.json", "model.safetensors"}
    assert [remark.keys for remark in result.left_out if remark.is_warning] == [("tokenizer.json",)]
    assert "adapter_config.json" in left_out(result)
