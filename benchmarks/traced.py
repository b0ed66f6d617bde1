"""An ordinary load, which times itself: `python traced.py CHECKPOINT REPORT`. The benchmark also traces it."""

import json
import os
import sys
import time

import torch
from torch import nn

WIDTH = 3_125_000


class Net(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Module() for _ in range(depth))
        for layer in self.layers:
            layer.weight = nn.Parameter(torch.empty(WIDTH))


def main(path: str, report: str) -> None:
    size = os.path.getsize(path)
    # A hypervisor takes idle memory back, and its first touch then costs more than the load. This pays that first.
    torch.ones(2 * size, dtype=torch.uint8)
    start = time.perf_counter()
    model = Net(size // (4 * WIDTH))
    state = torch.load(path, map_location="cpu")
    model.load_state_dict(state)
    seconds = time.perf_counter() - start
    with open(report, "w") as file:
        json.dump({"seconds": seconds}, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
