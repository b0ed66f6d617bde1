"""Quantized weights are counted, decoded, compared and exported as their own libraries decode them."""

import hashlib
import json
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch

import ckptscope
from ckptscope.base import codec
from support import files, quantized, rank_files
from support.quantized import LAYERS
from support.servers import http_server


def as_torch(array):
    return torch.from_numpy(array.astype(np.float32))


def dequantized(source, tmp_path, **options):
    ckptscope.export(source, tmp_path / "plain.safetensors", dequantize=True, force=True, **options)
    return safetensors.torch.load_file(tmp_path / "plain.safetensors")


def assert_refused(source, tmp_path, cause, **options):
    with pytest.raises(ckptscope.CkptscopeError, match=cause) as raised:
        ckptscope.export(source, tmp_path / "refused.pth", dequantize=True, **options)
    assert raised.value.code == "not-decodable"
    assert not (tmp_path / "refused.pth").exists()


@pytest.mark.parametrize("name", LAYERS)
def test_a_scheme_is_what_its_library_makes_of_it(name, tmp_path):
    layer = LAYERS[name]()
    folder = layer.save(tmp_path / "model", dtype=str(layer.plain.dtype).removeprefix("torch."))

    info = ckptscope.info(folder)
    (weight,) = info.quantized
    assert (weight.name, weight.scheme, weight.shape) == (layer.key, layer.scheme, layer.plain.shape)
    assert not weight.obstacle
    assert set(weight.stored) == set(layer.state)
    assert info.parameters == layer.plain.numel() + 3
    assert {t.name: t.shape for t in info.tensors if t.name != "fc.bias"} == {
        k: t.shape for k, t in layer.state.items()
    }

    with ckptscope.open(folder) as checkpoint:
        view = checkpoint[layer.key]
        assert view.scheme == layer.scheme
        for index in (..., np.s_[..., 1:, 3::7], np.s_[..., 5], np.s_[-1], np.s_[..., 2:2, :]):
            assert torch.equal(as_torch(view.numpy(index)).to(layer.plain.dtype), layer.plain[index])
        assert view.statistics().maximum == pytest.approx(layer.plain.max().item(), rel=0.01)

    plain = dequantized(folder, tmp_path)
    assert set(plain) == {layer.key, "fc.bias"}
    assert plain[layer.key].dtype == layer.plain.dtype
    assert torch.equal(plain[layer.key], layer.plain)
    assert not ckptscope.info(tmp_path / "plain.safetensors").metadata["__metadata__"].keys() - {"format"}


@pytest.mark.parametrize(("name", "digest"), quantized.LIBRARY_DIGESTS.items())
def test_gptq_and_awq_layers_are_packed_as_their_libraries_pack_them(name, digest):
    state = LAYERS[name]().state
    data = state["fc.qweight"].numpy().tobytes() + state["fc.qzeros"].numpy().tobytes()
    assert hashlib.sha256(data).hexdigest().startswith(digest)


@pytest.mark.parametrize("name", ["nf4 nested bfloat16", "gptq 4", "fp8 channel", "packed 4"])
def test_copies_and_loads_keep_what_is_stored(name, tmp_path):
    layer = LAYERS[name]()
    folder = layer.save(tmp_path / "model")
    ckptscope.export(folder, tmp_path / "copy.pth")
    with ckptscope.open(folder) as checkpoint:
        for loaded in (torch.load(tmp_path / "copy.pth"), ckptscope.load(folder)):
            assert set(loaded) == {*layer.state, "fc.bias"}
            for key, tensor in layer.state.items():
                assert torch.equal(loaded[key].view(torch.uint8), tensor.contiguous().view(torch.uint8))
                assert checkpoint.stored(key).shape == tensor.shape


@pytest.mark.parametrize("name", ["nf4 nested", "gptq activation order", "packed asymmetric", "torchao INT8"])
def test_each_part_may_lie_in_another_shard(name, tmp_path):
    layer = LAYERS[name]()
    folder = layer.save(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    files = {key: f"model-{at:05d}-of-{len(layer.state):05d}.safetensors" for at, key in enumerate(layer.state, 1)}
    for key, file in files.items():
        safetensors.torch.save_file({key: layer.state[key].contiguous()}, folder / file, layer.metadata)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    assert ckptscope.info(folder).parameters == layer.plain.numel()
    assert torch.equal(dequantized(folder, tmp_path)["fc.weight"], layer.plain)
    with http_server(folder) as server, ckptscope.open(f"{server.url}/model.safetensors.index.json") as checkpoint:
        assert torch.equal(as_torch(checkpoint["fc.weight"].numpy()), layer.plain.float())
    codes = next(key for key in files if key.endswith(("weight", "packed", "qdata")))
    assert_refused(folder / files[codes], tmp_path, "cannot be decoded|partly decoded", alone=True)


def frozen_in_zero(state, folder):
    """As QLoRA has it under stage 3: the codes are cut over the ranks, and their tables are whole."""
    (key, codes), *tables = state.items()
    module = {key: torch.ones(0), "lora": torch.ones(0), **dict(tables)}
    keys = {"module": module, "frozen_param_shapes": {key: codes.shape}}
    step = rank_files.zero(folder, [{"lora": torch.ones(4)}], 3, 3, tag="cuda:{}", **keys)
    padded = torch.cat([codes.flatten(), codes.flatten()[: -codes.numel() % 3]])
    for rank, fragment in enumerate(padded.chunk(3)):
        path = step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
        torch.save(torch.load(path, "cpu") | {"frozen_param_fragments": {key: fragment.clone()}}, path)
    return step


def distributed(state, folder):
    from torch.distributed import checkpoint

    checkpoint.save(state, checkpoint_id=folder)
    return folder


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("save", [frozen_in_zero, distributed])
@pytest.mark.parametrize(
    "name", ["nf4 nested", "nf4 nested bfloat16", "llm.int8", "fp8 scalar", "fp8 flat channel", "mxfp4", "packed 4"]
)
def test_a_weight_that_ranks_saved_is_decoded(name, save, tmp_path):
    layer = LAYERS[name]()
    codes_first = sorted(layer.state.items(), key=lambda pair: -pair[1].nbytes)
    folder = save({key: tensor.contiguous() for key, tensor in codes_first}, tmp_path / "ranks")
    with ckptscope.open(folder) as checkpoint:
        part = checkpoint[layer.key].numpy(np.s_[..., 1::3, 3::7])
    assert torch.equal(as_torch(part).to(layer.plain.dtype), layer.plain[..., 1::3, 3::7])
    ckptscope.export(folder, tmp_path / "plain.pth", dequantize=True)
    plain = torch.load(tmp_path / "plain.pth")
    assert plain.keys() - {"lora"} == {layer.key}
    assert torch.equal(plain[layer.key], layer.plain)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gptq 4", "two versions"),
        ("awq gemv", "size of its groups"),
        ("fp8 short block", "size of its blocks"),
        ("w8", "what its integers mean"),
    ],
)
def test_what_only_a_config_would_say_is_not_guessed(name, cause, tmp_path):
    layer = LAYERS[name]()
    folder = layer.save(tmp_path / "model", with_config=False)
    info = ckptscope.info(folder)
    assert info.parameters == layer.plain.numel() + 3
    assert info.quantized[0].shape == layer.plain.shape
    assert cause in info.quantized[0].obstacle
    with ckptscope.open(folder) as checkpoint:
        for read in (checkpoint["fc.weight"].numpy, checkpoint["fc.weight"].statistics):
            with pytest.raises(ckptscope.CannotDecode, match=cause):
                read()
    assert_refused(folder, tmp_path, cause)
    assert set(dequantized(folder, tmp_path, drop=r"fc\.weight")) == {"fc.bias"}
    same = ckptscope.diff(folder, folder)
    assert not same.differs
    assert cause in same.notes[0]
    assert not ckptscope.diff(layer.save(tmp_path / "with config"), folder).differs


@pytest.mark.parametrize("is_decodable", [True, False])
def test_a_plain_model_is_pointed_to_a_decoded_copy(is_decodable, tmp_path):
    layer = quantized.gptq()
    torch.save({"fc.weight": layer.plain, "fc.bias": torch.ones(3)}, tmp_path / "plain.pth")
    folder = layer.save(tmp_path / "model", with_config=is_decodable)
    (found,) = ckptscope.check(folder, against=tmp_path / "plain.pth", on="cpu").findings
    assert found.code == "quantized-weights"
    assert ("--dequantize" in found.advice) == is_decodable


def test_autogptqs_own_config_file_is_enough(tmp_path):
    layer = quantized.gptq()
    folder = layer.save(tmp_path / "model", with_config=False)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
    assert torch.equal(dequantized(folder, tmp_path)["fc.weight"], layer.plain)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gptq 4", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq 4", {"quant_method": "auto-round"}, "auto-round"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("fp8 blocks", {"weight_block_size": [64, 64]}, "size of its blocks"),
        ("packed 4", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transforms"),
    ],
)
def test_a_config_that_says_otherwise_stops_the_decoding(name, settings, cause, tmp_path):
    layer = LAYERS[name]()
    assert_refused(layer._replace(config=layer.config | settings).save(tmp_path / "model"), tmp_path, cause)


def json_tensor(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


STATE = "fc.weight.quant_state.bitsandbytes__nf4"
HUGE = '{"shape": [1000000000, 1000000000], "dtype": "float32", "blocksize": 64}'


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("nf4", {STATE: json_tensor("[[[")}, "quant_state"),
        ("nf4", {STATE: json_tensor(HUGE)}, "shape that it states"),
        ("nf4", {"fc.weight.absmax": torch.ones(3)}, "absmax"),
        ("llm.int8", {"fc.weight_format": torch.tensor(3, dtype=torch.uint8)}, "tiled"),
        ("gptq 4", {"fc.g_idx": torch.zeros(5, dtype=torch.int32)}, "g_idx"),
        ("awq", {"mlp.act.scales": torch.ones(4)}, "mlp.act.scales"),
        ("fp8 blocks", {"other.weight": torch.ones(4, 4).to(torch.float8_e4m3fn)}, "other.weight"),
        ("nf4", {"hqq.W_q": torch.ones(4, 4, dtype=torch.uint8), "hqq.scale": torch.ones(4)}, "hqq.W_q"),
    ],
)
def test_no_copy_is_partly_decoded(name, changes, cause, tmp_path):
    layer = LAYERS[name]()
    assert_refused(layer._replace(state=layer.state | changes).save(tmp_path / "model"), tmp_path, cause)


@pytest.mark.parametrize(
    ("label", "config", "cause"),
    [
        (None, None, "may be tiled"),
        ('{"format": "mxfp8"}', {"quant_method": "modelopt"}, "no tested decoder"),
        (None, {"quant_method": "modelopt"}, ""),
    ],
)
def test_mxfp8_scales_that_may_be_tiled_are_not_taken_as_rows(label, config, cause, tmp_path):
    codes = quantized.weights(128, 128).to(torch.float8_e4m3fn)
    exponents = (quantized.integers(8, 128, 4) + 120).byte()
    state = {"fc.weight": codes, "fc.weight_scale": exponents}
    if label:
        state["fc.comfy_quant"] = json_tensor(label)
    plain = codes.float() * (2.0 ** (exponents.float() - 127)).repeat_interleave(32, 1)
    folder = quantized.Layer("FP8", state, plain, config).save(tmp_path / "model")
    if cause:
        assert cause in ckptscope.info(folder).quantized[0].obstacle
        assert_refused(folder, tmp_path, cause)
    else:
        assert torch.equal(dequantized(folder, tmp_path)["fc.weight"], plain)


def test_a_plain_copy_of_comfyuis_fp8_no_longer_says_that_it_is_quantized(tmp_path):
    layer = quantized.fp8(())
    state = layer.state | {"fc.comfy_quant": json_tensor('{"format": "float8_e4m3fn"}')}
    metadata = {"_quantization_metadata": '{"layers": {"fc": {"format": "float8_e4m3fn"}}}', "author": "me"}
    plain = dequantized(layer._replace(state=state, metadata=metadata).save(tmp_path / "model"), tmp_path)
    assert set(plain) == {"fc.weight", "fc.bias"}
    assert torch.equal(plain["fc.weight"], layer.plain)
    assert set(ckptscope.info(tmp_path / "plain.safetensors").metadata["__metadata__"]) == {"format", "author"}


@pytest.mark.parametrize(
    ("key", "config"), [("fc.trellis", None), ("fc.indices", {"quant_method": "vptq"})], ids=["by name", "by config"]
)
def test_an_unknown_scheme_is_not_passed_off_as_plain(key, config, tmp_path):
    state = {key: torch.ones(4, 8, dtype=torch.int16), "fc.table": torch.ones(8)}
    assert_refused(quantized.Layer("", state, torch.ones(0), config).save(tmp_path / "model"), tmp_path, key)


def test_a_mask_of_integers_beside_known_weights_is_kept(tmp_path):
    layer = quantized.gptq()
    folder = layer._replace(state=layer.state | {"attn.bias": torch.ones(4, 4).byte()}).save(tmp_path / "model")
    assert set(dequantized(folder, tmp_path)) == {"fc.weight", "fc.bias", "attn.bias"}


def test_an_index_past_the_scales_is_damage(tmp_path):
    layer = quantized.gptq()
    layer.state["fc.g_idx"][7] = -1
    with ckptscope.open(layer.save(tmp_path / "model")) as checkpoint, pytest.raises(ckptscope.Unreadable):
        checkpoint["fc.weight"].numpy()


def test_only_the_scales_of_a_quantized_layers_inputs_are_left_out(tmp_path):
    layer = quantized.fp8(())
    others = {"fc.input_scale": torch.ones(()), "norm.input_scale": torch.ones(4)}
    folder = layer._replace(state=layer.state | others).save(tmp_path / "model")
    result = ckptscope.export(folder, tmp_path / "plain.pth", dequantize=True)
    assert set(torch.load(tmp_path / "plain.pth")) == {"fc.weight", "fc.bias", "norm.input_scale"}
    assert {key for remark in result.left_out for key in remark.keys} >= {"fc.input_scale", "fc.weight_scale"}


def test_a_cast_is_not_rounded_to_the_models_dtype_first(tmp_path):
    layer = quantized.fp8((48, 1))
    folder = layer.save(tmp_path / "model", dtype="bfloat16")
    assert torch.equal(dequantized(folder, tmp_path)["fc.weight"], layer.plain.bfloat16())
    assert torch.equal(dequantized(folder, tmp_path, dtype="fp16")["fc.weight"], layer.plain.half())


def test_a_training_checkpoint_keeps_its_structure_and_ties(tmp_path):
    layer = quantized.four_bit(nested=True)
    twin = {key.replace("fc.", "head."): tensor for key, tensor in layer.state.items()}
    torch.save({"step": 7, "model": layer.state | twin}, tmp_path / "run.pth")
    assert ckptscope.info(tmp_path / "run.pth").parameters == layer.plain.numel()
    ckptscope.export(tmp_path / "run.pth", tmp_path / "plain.pth", dequantize=True, rename="fc=first")
    plain = torch.load(tmp_path / "plain.pth")
    assert plain["step"] == 7
    assert list(plain["model"]) == ["first.weight", "head.weight"]
    assert plain["model"]["first.weight"].data_ptr() == plain["model"]["head.weight"].data_ptr()
    assert torch.equal(plain["model"]["head.weight"], layer.plain)


@pytest.mark.parametrize("scheme", ["INT8", "FP8", "INTx"])
@pytest.mark.parametrize("whole", [False, True], ids=["state dict", "model"])
def test_torchaos_pickled_subclasses(scheme, whole, tmp_path):
    model = quantized.torchao_model(scheme)
    torch.save(model if whole else model.state_dict(), tmp_path / "ao.pth")
    info = ckptscope.info(tmp_path / "ao.pth")
    assert info.parameters == 48 * 64
    assert info.schemes == (scheme,)
    ckptscope.export(tmp_path / "ao.pth", tmp_path / "plain.pth", dequantize=True)
    (weight,) = torch.load(tmp_path / "plain.pth").values()
    assert type(weight) is torch.Tensor
    assert torch.equal(weight, model.fc.weight.dequantize())


def test_a_subclass_without_a_decoder_says_so(tmp_path):
    nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
    torch.save({"fc.weight": nf4.to_nf4(quantized.weights(128, 128, dtype=torch.bfloat16))}, tmp_path / "ao.pth")
    (weight,) = ckptscope.info(tmp_path / "ao.pth").quantized
    assert (weight.scheme, weight.shape) == ("NF4", (128, 128))
    assert_refused(tmp_path / "ao.pth", tmp_path, "no tested decoder")


def test_a_large_weight_is_read_in_bounded_memory(tmp_path):
    layer = quantized.four_bit(nested=True, shape=(4096, 4096))
    folder = layer.save(tmp_path / "model")
    tracemalloc.start()
    try:
        ckptscope.export(folder, tmp_path / "plain.safetensors", dequantize=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < layer.plain.nbytes / 2
    assert torch.equal(safetensors.torch.load_file(tmp_path / "plain.safetensors")["fc.weight"], layer.plain)
    with ckptscope.open(folder) as checkpoint:
        assert torch.equal(
            as_torch(checkpoint["fc.weight"].numpy(np.s_[::-97, 5::33])), layer.plain.flip(0)[::97, 5::33]
        )


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def models(request, tmp_path_factory):
    """The folders of a model and of its NF4, as transformers saves them. GPT-2's layers are not Linear."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("bitsandbytes")
    folder = tmp_path_factory.mktemp(request.param)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(request.param, intermediate_size=128, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "original")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    nf4 = transformers.AutoModelForCausalLM.from_pretrained(folder / "original", quantization_config=settings)
    nf4.save_pretrained(folder / "nf4")
    return folder / "original", folder / "nf4"


def test_a_quantized_model_differs_from_its_original_only_by_its_error(models):
    original, nf4 = models
    found = ckptscope.diff(original, nf4)
    assert not found.added
    assert not found.removed
    assert {change.name for change in found.changed} == {weight.name for weight in ckptscope.info(nf4).quantized}
    for change in found.changed:
        assert change.what == ("value",)
        assert 0.05 < change.relative_difference < 0.12
        assert "NF4" in change.after
    assert ckptscope.info(nf4).parameters == ckptscope.info(original).parameters


def test_the_command_line(models, tmp_path):
    _, nf4 = models
    assert files.run_json("info", nf4) == codec.encode(ckptscope.info(nf4))
    text = files.run("info", nf4).stdout
    assert "parameters · NF4 ·" in text
    assert "NF4, bitsandbytes, blocks of 64, double quantization" in text
    assert "\n  weight.absmax " in text
    files.run("export", nf4, tmp_path / "plain.pth", "--dequantize", status=0)
    files.run("diff", nf4, tmp_path / "plain.pth", "--exit-code", status=0)
