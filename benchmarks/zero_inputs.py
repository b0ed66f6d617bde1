"""A DeepSpeed ZeRO checkpoint with 2 GB of float32 weights, without running DeepSpeed.

Adam's moments, which no merge reads, are left out to spare the disk.
"""

import math
from collections import OrderedDict
from pathlib import Path

import torch

RANKS = 4


def _shapes(width: int) -> OrderedDict[str, torch.Size]:
    """The embedding alone is a quarter of the model, and larger than the memory that a merge may take."""
    shapes = OrderedDict({"embed.weight": torch.Size((30 * width + 1, width))})
    for number in range(30):
        shapes[f"layers.{number}.weight"] = torch.Size((3 * width + 1, width - 1))
        shapes[f"layers.{number}.bias"] = torch.Size((3 * width + 1,))
    return shapes


def _length_of_a_rank(sizes: list[int], stage: int, rank: int) -> int:
    if stage == 3:
        return sum(math.ceil(size / RANKS) for size in sizes)
    each = 2 * math.ceil(sum(sizes) / (2 * RANKS))
    return min(each, sum(sizes) - rank * each)


def save(folder: str, stage: int, width: int = 2042) -> None:
    step, shapes = Path(folder, "global_step1"), _shapes(width)
    step.mkdir(parents=True, exist_ok=True)
    Path(folder, "latest").write_text(step.name)
    module = {name: torch.zeros(0 if stage == 3 else shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    model = {
        "module": module,
        "buffer_names": [],
        "param_shapes": [shapes],
        "shared_params": {},
        "dp_world_size": RANKS,
        "mp_world_size": 1,
    }
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    for rank in range(RANKS):
        vector = torch.rand(_length_of_a_rank([shape.numel() for shape in shapes.values()], stage, rank))
        optimizer = {"zero_stage": stage, "partition_count": RANKS, key: [vector]}
        torch.save({"optimizer_state_dict": optimizer}, step / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        if stage == 3:
            torch.save(model, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    if stage < 3:
        torch.save(model, step / "mp_rank_00_model_states.pt")
