"""Real distributed runs on the CPU: `python rank_runs.py zero|dtensor FOLDER` writes every case, and its right merge.

The ranks are forked after the imports, which take most of the time, and meet through a file and on loopback.
"""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

BF16 = {"bf16": {"enabled": True}}
ZERO_CASES = {
    "stage1": {"zero_optimization": {"stage": 1}},
    "stage2": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}, **BF16},
    "aligned": {"zero_optimization": {"stage": 2, "parameter_alignment": True}, **BF16},
    "stage3": {"zero_optimization": {"stage": 3, "sub_group_size": 20}, **BF16},
    "bf16": {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}, **BF16},
    "stage0": {},
}
RANKS = {"zero": 3, "dtensor": 4}


class Net(nn.Module):
    """Has a tie, a frozen layer, buffers, and a parameter with fewer elements than there are ranks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(11, 5)
        self.frozen = nn.Linear(5, 7).requires_grad_(False)
        self.conv = nn.Conv1d(7, 5, 3, padding=1)
        self.head = nn.Linear(5, 11)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.rand(1))
        self.register_buffer("table", torch.rand(5))
        self.register_buffer("counts", torch.arange(3))
        self.register_buffer("narrow", torch.rand(2).bfloat16())

    def forward(self, tokens):
        hidden = self.conv(self.frozen(self.embed(tokens) + self.table.to(self.gain.dtype)).mT).mT
        return (self.head(hidden) * self.gain).float().square().mean()


def zero(folder):
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    for name, case in ZERO_CASES.items():
        model = Net()
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [{"params": [p for p in trained if p.ndim > 1]}, {"params": [p for p in trained if p.ndim == 1]}]
        config = {"train_micro_batch_size_per_gpu": 2, **case}
        if "zero_optimization" in case:
            config["zero_optimization"] |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=config)
        torch.manual_seed(dist.get_rank())
        for _ in range(2):
            engine.backward(engine(torch.randint(11, (2, 4))))
            engine.step()
            engine.save_checkpoint(folder / name)
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), folder / f"{name}.module.pth")
            if name not in ("bf16", "stage0"):  # DeepSpeed's script refuses these.
                torch.save(get_fp32_state_dict_from_zero_checkpoint(folder / name), folder / f"{name}.expected.pth")
        engine.destroy()


def _whole(value):
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def dtensor(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    rank = dist.get_rank()
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def save(case, state, name=f"rank{rank}.pt", *, is_mergeable=True):
        (folder / case).mkdir(exist_ok=True)
        torch.save(state, folder / case / name)
        if is_mergeable and (whole := _whole(state)) and rank == 0:
            torch.save(whole, folder / f"{case}.expected.pth")

    def spread(shape, mesh, *placements):
        return distribute_tensor(torch.rand(shape), mesh, placements)

    model = fully_shard(Net(), mesh=line)
    save("fsdp2", model.state_dict(), f"model_world_size_4_rank_{rank}.pt")
    torch.save({"exp_avg": spread((5, 2), line, Shard(0))}, folder / "fsdp2" / f"optim_world_size_4_rank_{rank}.pt")

    model = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 3))
    parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    save("fsdp2_tp", fully_shard(model, mesh=grid["dp"]).state_dict())

    placed = {
        "columns": spread((3, 7), line, Shard(1)).bfloat16(),
        "last": spread((2, 3, 5), line, Shard(-1)),
        "tiny": spread((1,), line, Shard(0)),
        "copied": spread((3,), line, Replicate()),
        "tiles": spread((5, 3), grid, Shard(1), Shard(0)),
        "twice": spread((5, 2), grid, Shard(0), Shard(0)),
        "hybrid": spread((5, 2), grid, Replicate(), Shard(0)),
        "submesh": spread((5, 2), grid["tp"], Shard(0)),
    }
    for step in (7, 8):
        save(f"step{step}", {"model": placed, "step": step, "rng": torch.Generator().manual_seed(rank).get_state()})
    save("hsdp", {"weight": placed["hybrid"]})
    save("partial", {"grad": DTensor.from_local(torch.rand(2), line, [Partial()])}, is_mergeable=False)
    experts = DTensor.from_local(torch.full((2,), float(rank)), grid["tp"], [Shard(0)])
    save("experts", {"weight": experts}, is_mergeable=False)

    own, shared = torch.full((2, 2), float(rank)), {"weight": placed["hybrid"]}
    save("plain_experts", shared | {"experts.w1": own}, is_mergeable=False)
    save("numbered_experts", shared | {f"experts.{rank}.weight": own}, is_mergeable=False)
    save("statistics", shared | {"running_mean": own[0], "ignored.weight": torch.ones(2, 2)})

    sliced = {name: placed[name] for name in ("columns", "tiny", "copied", "tiles", "hybrid")}
    files = {name: 1 if name in ("columns", "copied") else 2 for name in sliced}
    writer = dcp.HuggingFaceStorageWriter(str(folder / "slices"), fqn_to_index_mapping=files, save_distributed=True)
    dcp.save(sliced, storage_writer=writer)
    if (whole := _whole(sliced)) and rank == 0:
        torch.save(whole, folder / "slices.expected.pth")


def _run_rank(kind, folder, rank, finished):
    count = RANKS[kind]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_SIZE=str(count))
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=count)
    {"zero": zero, "dtensor": dtensor}[kind](folder)
    # Destroying a gloo group can deadlock, so the ranks wait for each other and just leave.
    finished.wait()
    os._exit(0)


def main(kind, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    torch.set_num_threads(1)
    if kind == "zero":
        # It would spend minutes compiling a faster all-reduce. As an attribute, this name is torch itself.
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    for module in ("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"):
        importlib.import_module(module)

    # DeepSpeed collects garbage whenever it logs its memory, which would walk all that was imported.
    gc.freeze()
    forking = multiprocessing.get_context("fork")
    finished = forking.Barrier(RANKS[kind])
    ranks = [
        forking.Process(target=_run_rank, args=(kind, folder, rank, finished), daemon=True)
        for rank in range(RANKS[kind])
    ]
    for process in ranks:
        process.start()
    # If one fails, the others would wait for it for ever; they end with this process.
    ended = multiprocessing.connection.wait([process.sentinel for process in ranks])
    for process in sorted(ranks, key=lambda process: process.sentinel not in ended):
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute())
