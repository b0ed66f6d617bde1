"""Tiny Hugging Face folders, written by the real transformers, and the edits that people make to them."""

import json
import os
from unittest import mock

import torch

from ckptscope.findings import subject
from ckptscope.loading import implied_model, plan
from ckptscope.worker import model_check

_DECODER = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_CONFIGS = {
    "Llama": {**_DECODER, "tie_word_embeddings": False},
    "Mixtral": {**_DECODER, "num_key_value_heads": 2, "num_local_experts": 3},
    "Bert": _DECODER,
    "GPT2": {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 16},
    "T5": {"vocab_size": 96, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2},
    "Bart": {"vocab_size": 96, "d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "max_position_embeddings": 16},
    "ViT": {**_DECODER, "image_size": 8, "patch_size": 4},
}
OWN_CODE = """\
import pathlib
import transformers

pathlib.Path({marker!r}).touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def save_model(folder, architecture="LlamaForCausalLM", *, dtype=torch.float32, shard_size="1GB", **settings):
    import transformers

    family = next(name for name in _CONFIGS if architecture.startswith(name))
    config = getattr(transformers, f"{family}Config")(**{**_CONFIGS[family], **settings})
    getattr(transformers, architecture)(config).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **settings}))
    return folder


def edit_weights(folder, edit):
    """`edit` is given the state dict, and returns the one to save."""
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    state = {key: value.clone() for key, value in edit(load_file(path)).items()}
    save_file(state, path, {"format": "pt"})
    return folder


def add_own_code(folder, marker):
    """Code that the config names, and that makes the file `marker` if it runs."""
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    return edit_config(folder, auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"})


def inspect_in_process(monkeypatch):
    """The worker's look at a model is taken here, since a worker takes seconds to import transformers."""
    from transformers import dynamic_module_utils as modules

    # A worker changes these, and the environment, for the rest of its life.
    for name in ("get_class_in_module", "get_cached_module_file", "TIME_OUT_REMOTE_CODE"):
        monkeypatch.setattr(modules, name, getattr(modules, name))

    def inspect(spec, states, *_):
        with mock.patch.dict(os.environ):
            return model_check.inspect_model(spec, states)

    for module in (subject, plan, implied_model):
        monkeypatch.setattr(module, "inspect_model", inspect)
