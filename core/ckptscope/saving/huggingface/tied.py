"""Tells the tied names that from_pretrained makes again from those that it would fill with random numbers."""

from __future__ import annotations

import re

from ckptscope.model.contents.index import NamedTensor
from ckptscope.model.contents.weights import ties

_SHARED = r"shared\.weight"
_EMBEDDING = rf"(embed_tokens|embed_in|wte|(word_|tok_)?embeddings?)\.weight|{_SHARED}"
_HEAD = r"(\w*head|decoder|embed_out|proj_out|out_proj|output_projection|output|vocab_projector|lm_loss)\.weight"
# The endings of a name that is kept, and of those that transformers ties to it. The first that fits decides.
_TIES = (
    (_SHARED, rf"{_HEAD}|embed_tokens\.weight"),
    (_EMBEDDING, _HEAD),
    (r"(predictions|lm_head)\.bias", r"(predictions|lm_head)\.decoder\.bias"),
)


def _ending_in(pattern: str, names: list[str]) -> list[str]:
    return [name for name in names if re.search(rf"(^|\.)({pattern})$", name)]


def tied_again_on_load(tensors: list[NamedTensor]) -> list[str]:
    """The names that a folder may lack, provided that its config ties the embeddings."""
    found = []
    for names in ties(tensors):
        for kept, tied in _TIES:
            if _ending_in(kept, names):
                found += _ending_in(tied, names)
                break
    return found
