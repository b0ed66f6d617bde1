"""Quantized layers as their libraries write them, each with the weight that its library decodes.

AutoGPTQ and AutoAWQ do not install beside a current transformers, so their layers are packed here, from integers whose
weights are known. `LIBRARY_DIGESTS` holds those packers to the libraries' own.
"""

import json
from typing import NamedTuple

import pytest
import safetensors.torch
import torch


class Layer(NamedTuple):
    """`plain` is what `state` stands for under `key`. `config` is the folder's quantization_config."""

    scheme: str
    state: dict
    plain: torch.Tensor
    config: dict | None = None
    key: str = "fc.weight"
    metadata: dict | None = None

    def save(self, folder, *, with_config=True, **settings):
        """Beside a bias, so that the file has a plain tensor too."""
        folder.mkdir(exist_ok=True)
        state = {key: tensor.contiguous() for key, tensor in self.state.items()} | {"fc.bias": torch.ones(3)}
        safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt", **(self.metadata or {})})
        if with_config and (self.config or settings):
            (folder / "config.json").write_text(json.dumps({"quantization_config": self.config, **settings}))
        return folder


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def weights(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=seeded()).to(dtype)


def integers(limit, *shape, seed=0):
    return torch.randint(limit, shape, generator=seeded(seed))


def four_bit(kind="nf4", *, nested=False, storage=torch.uint8, dtype=torch.float32, shape=(160, 128), block=64):
    functional = pytest.importorskip("bitsandbytes").functional
    packed, state = functional.quantize_4bit(
        weights(*shape, dtype=dtype),
        blocksize=block,
        compress_statistics=nested,
        quant_type=kind,
        quant_storage=storage,
    )
    tables = {f"fc.weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    return Layer(kind.upper(), {"fc.weight": packed, **tables}, functional.dequantize_4bit(packed, state))


def eight_bit():
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(64, 48, bias=False, has_fp16_weights=False)
    layer.weight = bnb.nn.Int8Params(weights(48, 64), has_fp16_weights=False, requires_grad=False)
    state = layer.to("cpu").state_dict(prefix="fc.")
    return Layer("INT8", state, bnb.functional.int8_vectorwise_dequant(state["fc.weight"], state["fc.SCB"]))


def packed_rows(codes, bits):
    """Each row as one long number, its first code lowest, cut into 32-bit words."""
    numbers = [sum(code << (bits * place) for place, code in enumerate(row)) for row in codes.tolist()]
    data = b"".join(number.to_bytes(codes.shape[1] * bits // 8, "little") for number in numbers)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).reshape(len(numbers), -1)


def grouped(bits, group, outputs=96, inputs=192):
    """Codes, and for each group of each row a zero point and a scale."""
    groups = -(-inputs // group)
    zeros = integers(2**bits - 1, outputs, groups, seed=1) + 1
    return integers(2**bits, outputs, inputs), zeros, (weights(outputs, groups).abs() / 50).half()


def gptq(bits=4, *, version="gptq", group=64, shuffled=False, indexed=True):
    codes, zeros, scales = grouped(bits, group)
    index = torch.arange(codes.shape[1]) // group
    if shuffled:
        index = index[torch.randperm(len(index), generator=seeded())]
    stored_zeros = zeros - 1 if version == "gptq" else zeros
    state = {"fc.qweight": packed_rows(codes, bits).T, "fc.qzeros": packed_rows(stored_zeros.T, bits)}
    state["fc.scales"] = scales.T
    if indexed:
        state["fc.g_idx"] = index.int()
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": version}
    return Layer("GPTQ", state, (codes - zeros[:, index]) * scales[:, index], config | {"desc_act": shuffled})


def awq(version="gemm", group=64):
    codes, zeros, scales = grouped(4, group)
    if version == "gemm":
        order = torch.arange(len(codes)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        stored = packed_rows(codes[order].T, 4), packed_rows(zeros[order].T, 4), scales.T
    else:
        padding = (0, 16 - zeros.shape[1])
        pad = torch.nn.functional.pad
        stored = packed_rows(codes, 4), packed_rows(pad(zeros, padding), 4), pad(scales, padding)
    plain = (codes - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(group, 1)
    state = dict(zip(("fc.qweight", "fc.qzeros", "fc.scales"), stored, strict=True))
    return Layer("AWQ", state, plain, {"quant_method": "awq", "group_size": group, "version": version.upper()})


def fp8(scale_shape, leaf="weight_scale"):
    codes, scales = weights(48, 64).to(torch.float8_e4m3fn), torch.rand(scale_shape, generator=seeded(1))
    plain = codes.float() * (scales[:, None] if scales.shape == (48,) else scales)
    return Layer("FP8", {"fc.weight": codes, f"fc.{leaf}": scales}, plain)


def fp8_blocks(rows=256, *, exponents=False):
    """transformers takes only whole blocks, so a short last one is cut from its result."""
    reference = pytest.importorskip("transformers.integrations.finegrained_fp8").Fp8Dequantize(None)
    codes = weights(256, 384).to(torch.float8_e4m3fn)
    scales = (integers(20, 2, 3) + 110).byte() if exponents else weights(2, 3).abs()
    plain = reference.convert({"weight": codes, "weight_scale_inv": scales})["weight"].float()
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return Layer("FP8", {"fc.weight": codes[:rows], "fc.weight_scale_inv": scales}, plain[:rows], config)


def mxfp4(key="experts.down_proj", separator="_"):
    reference = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = integers(256, 2, 24, 3, 16).byte(), (integers(20, 2, 24, 3) + 115).byte()
    plain = reference.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    state = {f"{key}{separator}blocks": blocks, f"{key}{separator}scales": scales}
    return Layer("MXFP4", state, plain if separator == "_" else plain.transpose(1, 2), key=key)


def compressed(scheme_name, format, grid, *, shape=(40, 192), dtype=torch.bfloat16, **settings):
    """`grid` is the shape of the scales, and `settings` are the weights' QuantizationArgs."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    state = {"weight": weights(*shape, dtype=dtype), "weight_scale": (weights(*grid).abs() / 8 + 0.1).to(dtype)}
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = (integers(4, *grid) - 2).to(torch.int8)
    if scheme_name == "NVFP4":
        state["weight_global_scale"] = torch.tensor([0.7])
    compressor = BaseCompressor.get_value_from_registry(format)
    state = compressor.compress(state, scheme)
    config = {"quant_method": "compressed-tensors", "config_groups": {"0": scheme.model_dump(mode="json")}}
    plain = compressor.decompress(state, scheme)["weight"]
    return Layer(scheme_name, {f"fc.{leaf}": tensor for leaf, tensor in state.items()}, plain, config)


def compressed_in_activation_order():
    layer = compressed("INT4", "pack-quantized", (40, 3), num_bits=4, group_size=64)
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    index = torch.randperm(192, generator=seeded()) // 64
    plain = unpack_from_int32(layer.state["fc.weight_packed"], 4, (40, 192)) * layer.state["fc.weight_scale"][:, index]
    return layer._replace(state=layer.state | {"fc.weight_g_idx": index.int()}, plain=plain)


def torchao_model(scheme):
    """A module whose `fc` has a quantized weight."""
    ao = pytest.importorskip("torchao.quantization")
    config = {
        "INT8": lambda: ao.Int8WeightOnlyConfig(),
        "FP8": lambda: ao.Float8WeightOnlyConfig(),
        "INTx": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    }[scheme]()
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(64, 48, bias=False)})
    model.fc.weight.data = weights(48, 64, dtype=torch.bfloat16)
    ao.quantize_(model, config)
    del model.fc.extra_repr  # torchao sets one that cannot be pickled.
    return model


def torchao_flattened(scheme):
    model = torchao_model(scheme)
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    state, metadata = flatten_tensor_state_dict(model.state_dict())
    return Layer(scheme, state, model.fc.weight.dequantize(), metadata=metadata)


def _packed(bits, grid=(40, 3), **settings):
    settings = settings or {"group_size": 64}
    return lambda: compressed(f"INT{bits}", "pack-quantized", grid, num_bits=bits, **settings)


# The start of the SHA-256 of qweight and qzeros, as AutoGPTQ 0.7.1's QuantLinear.pack and AutoAWQ 0.2.7's
# from_linear write them for the same weights.
LIBRARY_DIGESTS = {
    "gptq 2": "b122aa9148d16b6e",
    "gptq 3": "e58a0f44c6a406a8",
    "gptq 4": "9dcd9bcc209b53a8",
    "gptq 8": "0325566dcb1ab2a6",
    "gptq activation order": "9dcd9bcc209b53a8",
    "awq": "b74be9b50ad0b0bf",
    "awq gemv": "a375c6bb2173e6b0",
}

LAYERS = {
    "nf4": four_bit,
    "nf4 nested": lambda: four_bit(nested=True),
    "nf4 nested bfloat16": lambda: four_bit(nested=True, dtype=torch.bfloat16, storage=torch.bfloat16),
    "nf4 float16 in float32": lambda: four_bit(dtype=torch.float16, storage=torch.float32, block=128),
    "nf4 short last block": lambda: four_bit(nested=True, shape=(7, 10)),
    "fp4": lambda: four_bit("fp4"),
    "fp4 nested": lambda: four_bit("fp4", nested=True, dtype=torch.float16),
    "llm.int8": eight_bit,
    **{f"gptq {bits}": lambda bits=bits: gptq(bits) for bits in (2, 3, 4, 8)},
    "gptq v2": lambda: gptq(version="gptq_v2"),
    "gptq activation order": lambda: gptq(shuffled=True),
    "gptq without g_idx": lambda: gptq(group=128, indexed=False),
    "awq": awq,
    "awq gemv": lambda: awq("gemv"),
    "fp8 scalar": lambda: fp8(()),
    "fp8 one": lambda: fp8((1,), "scale_weight"),
    "fp8 channel": lambda: fp8((48, 1)),
    "fp8 flat channel": lambda: fp8((48,)),
    "fp8 blocks": fp8_blocks,
    "fp8 short block": lambda: fp8_blocks(192),
    "fp8 exponents": lambda: fp8_blocks(exponents=True),
    "mxfp4": mxfp4,
    "mxfp4 of openai": lambda: mxfp4("mlp.mlp1_weight", "."),
    **{f"packed {bits}": _packed(bits) for bits in (3, 4, 8)},
    "packed asymmetric": _packed(4, group_size=64, symmetric=False),
    "packed channel": _packed(4, (40, 1), strategy="channel", symmetric=False),
    "packed tensor": _packed(4, (1,), strategy="tensor", symmetric=False),
    "packed activation order": compressed_in_activation_order,
    "w8": lambda: compressed("INT8", "int-quantized", (40, 1), num_bits=8, strategy="channel", symmetric=False),
    "float8 blocks": lambda: compressed(
        "FP8", "float-quantized", (3, 3), num_bits=8, type="float", strategy="block", block_structure=[16, 64]
    ),
    "nvfp4": lambda: compressed(
        "NVFP4", "nvfp4-pack-quantized", (40, 12), num_bits=4, type="float", strategy="tensor_group", group_size=16
    ),
    "packed mxfp4": lambda: compressed(
        "MXFP4", "mxfp4-pack-quantized", (40, 6), num_bits=4, type="float", group_size=32, scale_dtype=torch.uint8
    ),
    **{f"torchao {name}": lambda name=name: torchao_flattened(name) for name in ("INT8", "FP8", "INTx")},
}
