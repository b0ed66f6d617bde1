"""A Hypothesis strategy for what people put in checkpoints."""

from collections import OrderedDict

import torch
from hypothesis import strategies as st

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int8, torch.complex64]
WORDS = st.sampled_from(["cpu", "cuda", "cuda:0", "storage", "0", "a.b", "weight", "é∂"])


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = (torch.rand(shape, generator=generator) * 100).to(draw(st.sampled_from(DTYPES)))
    views = [lambda t: t, lambda t: t.unsqueeze(0).expand(2, *t.shape), lambda t: torch.nn.Parameter(t, False)]
    if shape:
        views += [lambda t: t[1:], lambda t: t[::2], lambda t: t.transpose(0, -1)]
    return draw(st.sampled_from(views))(tensor)


def _containers(children):
    mappings = st.dictionaries(WORDS | st.integers(0, 3) | st.tuples(WORDS), children, max_size=4)
    ties = tensors().map(lambda tensor: [tensor, tensor.detach()])
    return mappings | mappings.map(OrderedDict) | st.lists(children, max_size=4) | st.tuples(children, children) | ties


TREES = st.recursive(
    tensors() | WORDS | st.none() | st.integers() | st.just(torch.device("cpu")), _containers, max_leaves=12
)


def leaves(tree):
    if isinstance(tree, (dict, list, tuple)):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(child)
    elif isinstance(tree, torch.Tensor):
        yield tree


def sharing(tree):
    """For each tensor that has data, the number of its storage."""
    numbers = {}
    return [numbers.setdefault(t.untyped_storage().data_ptr(), len(numbers)) for t in leaves(tree) if t.numel()]
