"""Small models with a language model's shape: an embedding, numbered layers, and a head that is tied to the first."""

import torch
from torch import nn

MIB = 1 << 20


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attn, self.mlp = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)


class Tied(nn.Module):
    """At the default width, the embedding takes 4 MiB and each layer 2 MiB."""

    def __init__(self, layers=12, width=512):
        super().__init__()
        self.embed = nn.Embedding(4 * width, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 4 * width, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.arange(4.0), persistent=False)
