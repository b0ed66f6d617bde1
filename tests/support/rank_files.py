"""Rank shards made by hand, for the layouts that a real run would need too many processes for."""

import json
import math
from collections import OrderedDict

import torch

from support import files


def _padded(vector, length):
    return torch.cat([vector, torch.full((length - len(vector),), math.nan)])


def _parts(group, stage, ranks):
    """One optimizer group's vector for each rank."""
    if stage == 3:
        shares = [_padded(t.flatten(), math.ceil(t.numel() / ranks) * ranks).view(ranks, -1) for t in group.values()]
        return [row.clone() for row in torch.cat(shares, dim=1)]
    whole = torch.cat([tensor.flatten() for tensor in group.values()])
    each = 2 * math.ceil(len(whole) / (2 * ranks))
    return [whole[rank * each : (rank + 1) * each].clone() for rank in range(ranks)]


def zero(folder, groups, stage, ranks, *, step=1, tag="cpu", **model_keys):
    """Returns the step's folder. `tag` may have a place for the rank."""
    place = folder / f"global_step{step}"
    place.mkdir(parents=True)
    (folder / "latest").write_text(f"{place.name}\n")
    parts = [_parts(group, stage, ranks) for group in groups]
    weights = {name: tensor for group in groups for name, tensor in group.items()}
    model = {
        "module": OrderedDict((name, torch.ones(0) if stage == 3 else t.half()) for name, t in weights.items()),
        "buffer_names": [],
        "param_shapes": [OrderedDict((name, tensor.shape) for name, tensor in group.items()) for group in groups],
        "shared_params": {},
        "global_steps": step,
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "ds_version": "0.14.0",
        **model_keys,
    }
    for rank in range(ranks):
        vectors, device = [each[rank] for each in parts], tag.format(rank)
        adam = {"state": {0: {"step": torch.tensor(float(step)), "exp_avg": torch.zeros(2)}}, "param_groups": []}
        if stage == 3:
            state = {"partition_count": ranks, "fp32_flat_groups": vectors, "optimizer_state_dict": adam}
            files.save(model, place / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt", device)
        else:
            state = {"partition_count": [ranks], "single_partition_of_fp32_groups": vectors}
            state["base_optimizer_state"] = adam
        files.save({"optimizer_state_dict": state}, place / optimizer_file(rank), device)
    if stage < 3:
        files.save(model, place / "mp_rank_00_model_states.pt", tag.format(0))
    return place


def optimizer_file(rank):
    return f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def llama(kv_heads=4):
    """The whole weights of a model with 4 heads of width 2."""
    torch.manual_seed(0)
    shapes = {
        "tok_embeddings.weight": (12, 8),
        "layers.0.attention.wq.weight": (8, 8),
        "layers.0.attention.wq.bias": (8,),
        "layers.0.attention.wk.weight": (2 * kv_heads, 8),
        "layers.0.attention.wv.weight": (2 * kv_heads, 8),
        "layers.0.attention.wo.weight": (8, 8),
        "layers.0.attention.wo.bias": (8,),
        "layers.0.feed_forward.w1.weight": (16, 8),
        "layers.0.feed_forward.w2.weight": (8, 16),
        "layers.0.feed_forward.w3.weight": (16, 8),
        "layers.0.attention_norm.weight": (8,),
        "norm.weight": (8,),
        "output.weight": (12, 8),
        "rope.freqs": (4,),
    }
    return {name: torch.rand(shape).bfloat16() for name, shape in shapes.items()}


def llama_part(name, whole, rank, ranks, embedding_axis=0):
    layer, kind = name.split(".")[-2:]
    if layer in ("wk", "wv") and (heads := len(whole) // 2) < ranks:
        return whole.chunk(heads)[rank * heads // ranks].clone()
    if layer in ("wq", "wk", "wv", "w1", "w3", "output"):
        return whole.chunk(ranks)[rank].clone()
    if layer in ("wo", "w2", "tok_embeddings") and kind == "weight":
        return whole.chunk(ranks, embedding_axis if layer == "tok_embeddings" else 1)[rank].contiguous().clone()
    return whole


def consolidated(folder, states, **params):
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps({"dim": 8, "n_heads": 4, **params}))
    for rank, state in enumerate(states):
        torch.save(state, folder / f"consolidated.{rank:02d}.pth")
    return folder


def llama_ranks(whole, ranks, embedding_axis=0):
    return [
        {name: llama_part(name, tensor, rank, ranks, embedding_axis) for name, tensor in whole.items()}
        for rank in range(ranks)
    ]


def assert_same_weights(found, expected):
    """In any order, and in any kind of dictionary."""
    assert sorted(found) == sorted(expected)
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_same_weights(found[name], value)
        else:
            files.assert_same(found[name], value.detach() if isinstance(value, torch.Tensor) else value)
