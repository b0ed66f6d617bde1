"""The tensors of the model that a file stands for, where the user has named none."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import replace

from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.dtypes import is_floating
from ckptscope.model.tensors import Tensor
from ckptscope.worker.messages import ModelTensor

_HAS_LM_HEAD = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output|proj_out)\.weight$")
_WORD_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|shared|embed_in|embeddings)\.weight$")


def is_parameter(tensor: Tensor) -> bool:
    return is_floating(tensor.dtype) or "complex" in tensor.dtype


class Module:
    """A level of the weights' dotted names."""

    def __init__(self) -> None:
        self.children: dict[str, Module] = {}
        self.tensors: list[NamedTensor] = []

    @classmethod
    def of(cls, weights: Iterable[NamedTensor]) -> Module:
        root = cls()
        for named in weights:
            module = root
            for part in named.name.split(".")[:-1]:
                module = module.children.get(part) or module.children.setdefault(part, cls())
            module.tensors.append(named)
        return root


def stand_in_tensors(weights: Iterable[NamedTensor]) -> tuple[ModelTensor, ...]:
    """As the worker's stand-in model lists them: its parameters, and then its buffers."""
    listed, waiting = list[NamedTensor](), [Module.of(weights)]
    while waiting:
        module = waiting.pop()
        listed += module.tensors
        waiting += reversed(module.children.values())
    tied: dict[Hashable, list[NamedTensor]] = {}
    for named in sorted(listed, key=lambda named: not is_parameter(named.tensor)):
        tied.setdefault(named.tensor.identity, []).append(named)
    return tuple(
        ModelTensor(
            names=tuple(name for name, _ in group),
            nbytes=group[0].nbytes,
            floats=group[0].tensor.numel if is_floating(group[0].dtype) else 0,
        )
        for group in tied.values()
    )


def with_tied_head(tensors: tuple[ModelTensor, ...], architecture: str) -> tuple[ModelTensor, ...]:
    """Adds the name that `save_pretrained` leaves out of a language model whose head is tied to its embedding."""
    if not _HAS_LM_HEAD.search(architecture) or any(_HEAD.search(name) for each in tensors for name in each.names):
        return tensors
    embeddings = [each for each in tensors if _WORD_EMBEDDING.search(each.names[0])]
    tied = max(embeddings, key=lambda each: each.nbytes, default=None)
    return tuple(replace(each, names=(*each.names, "lm_head.weight")) if each is tied else each for each in tensors)
