"""Loading code as people write it, right and wrong, for `ckptscope trace`.

A comment such as `# ! round-trip dict-kept` marks a line with the findings that it must get, and no other line may
get any. `HOST`, `GPU` and the like name files that `write_checkpoints` makes, and `device` and `other` are two GPUs.
"""

import re
import textwrap

import torch
from safetensors.torch import save_file
from torch import nn

from support import files

LAYERS, WIDTH = 4, 512
LAYER_BYTES = WIDTH * WIDTH * 4
WEIGHTS = LAYERS * LAYER_BYTES

COMMON = f"""\
import copy
import os

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

HOST, GPU, RESUME, WHOLE, SAFE = "host.pth", "gpu.pth", "resume.pth", "whole.pth", "weights.safetensors"
SHARDS = [f"shard{{number}}.pth" for number in range({LAYERS})]
device, other = os.environ["GPUS"].split(",")


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear({WIDTH}, {WIDTH}, bias=False) for _ in range({LAYERS})))
"""

WRONG = {
    "round_trip": """
        model = Net()
        state = torch.load(GPU)  # ! round-trip
        model.load_state_dict(state)
        del state
        model.to(device)
    """,
    "round_trip_in_one_line": """
        model = Net()
        model.load_state_dict(torch.load(HOST, map_location=device))  # ! round-trip
        model = model.to(device)
    """,
    "round_trip_by_hand": """
        state = torch.load(GPU)  # ! round-trip
        state = {name: tensor.cpu() for name, tensor in state.items()}
    """,
    "round_trip_of_a_whole_model": """
        model = torch.load(WHOLE, weights_only=False)  # ! round-trip
        model.cpu()
    """,
    "round_trip_of_each_item": """
        model = Net()
        model.load_state_dict({key: each.to(device) for key, each in torch.load(HOST).items()})  # ! round-trip
        model.to(device)
    """,
    "round_trip_by_way_of_a_whole_model": """
        model = Net()
        model.load_state_dict(torch.load(WHOLE, weights_only=False).state_dict())  # ! round-trip model-on-host
    """,
    "round_trip_without_autograd": """
        with torch.inference_mode():
            state = torch.load(GPU)  # ! round-trip
            state = {name: tensor.to("cpu") for name, tensor in state.items()}
    """,
    "round_trip_in_a_thread": """
        from concurrent.futures import ThreadPoolExecutor
        model = Net()
        with ThreadPoolExecutor(1) as pool:
            state = pool.submit(torch.load, GPU).result()  # ! round-trip
        model.load_state_dict(state)
        del state
        model.to(device)
    """,
    "model_on_host": """
        net = Net()
        state = torch.load(HOST, map_location=device)  # ! round-trip
        net.load_state_dict(state)  # ! model-on-host
        del state
    """,
    "model_on_host_after_moving_the_dict": """
        model = Net()
        state = torch.load(HOST)
        state = {name: tensor.to(device) for name, tensor in state.items()}  # ! round-trip
        model.load_state_dict(state)  # ! model-on-host
        del state
    """,
    "model_on_host_from_arrays": """
        model = Net()
        arrays = {name: tensor.numpy() for name, tensor in torch.load(HOST).items()}
        state = {name: torch.tensor(array, device=device) for name, array in arrays.items()}  # ! round-trip
        model.load_state_dict(state)  # ! model-on-host
        del state
    """,
    "double_copy": """
        model = Net().to(device)
        state = torch.load(  # ! double-copy
            HOST,
            map_location=device,
        )
        model.load_state_dict(state)
        del state
    """,
    "double_copy_in_a_helper": """
        def restore(model):
            state = torch.load(GPU)  # ! double-copy
            model.load_state_dict(state)
        with torch.device(device):
            model = Net()
        restore(model)
    """,
    "double_copy_in_a_constructor": """
        class Tuned(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = Net().to(device)
                state = torch.load(GPU)  # ! double-copy
                self.names = list(state)
                self.body.load_state_dict(state)
                before = torch.accelerator.memory_allocated(0)
                del state
                assert torch.accelerator.memory_allocated(0) < before, "tracing has kept the dict alive"
        model = Tuned()
    """,
    "double_copy_by_hand": """
        model = Net().to(device)
        state = torch.load(GPU)  # ! double-copy
        for name, parameter in model.named_parameters():
            parameter.data.copy_(state[name])
        state = None
    """,
    "double_copy_though_assigned": """
        model = Net().to(device)
        state = torch.load(GPU)  # ! double-copy
        model.load_state_dict(state, assign=True)
    """,
    "dict_kept": """
        model = Net().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        checkpoint = torch.load(RESUME, map_location=device)  # ! double-copy dict-kept
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    """,
    "dict_kept_under_another_name": """
        model = Net().to(device)
        state = torch.load(GPU)  # ! double-copy dict-kept
        renamed = {name.removeprefix("module."): tensor for name, tensor in state.items()}
        del state
        model.load_state_dict(renamed)
    """,
    "dict_kept_by_a_part": """
        model = Net().to(device)
        checkpoint = {"model": torch.load(GPU)}  # ! double-copy dict-kept
        weights = checkpoint["model"]
        model.load_state_dict(weights)
        checkpoint = None
    """,
    "dict_kept_by_the_caller": """
        def read(path):
            return torch.load(path)  # ! double-copy dict-kept
        model, weights = Net().to(device), read(GPU)
        model.load_state_dict(weights)
    """,
    "dict_kept_beside_an_epoch": """
        model = Net().to(device)
        saved, epoch = torch.load(GPU), 3  # ! double-copy dict-kept
        model.load_state_dict(saved)
    """,
    "dict_kept_by_a_trainer": """
        class Trainer:
            def __init__(self):
                self.model = Net().to(device)
                self.saved = torch.load(GPU)  # ! double-copy dict-kept
                self.model.load_state_dict(self.saved)
        trainer = Trainer()
    """,
    "dict_kept_beside_a_cycle": """
        model = Net().to(device)
        model.__dict__["itself"] = model
        state = torch.load(GPU)  # ! double-copy dict-kept
        model.load_state_dict(state)
    """,
    "optimizer_state_kept": """
        with torch.device("meta"):
            model = Net()
        checkpoint = torch.load(RESUME, map_location=device)  # ! dict-kept
        model.load_state_dict(checkpoint["model"], assign=True)
    """,
    "everything_at_once": """
        model = Net()
        state = torch.load(GPU)  # ! round-trip double-copy dict-kept
        model.load_state_dict(state)
        model.to(device)
    """,
    "other_device": """
        model = Net().to(other)
        model.load_state_dict(torch.load(GPU))  # ! other-device
    """,
    "other_device_for_a_whole_model": """
        model = torch.load(WHOLE, weights_only=False).to(other)  # ! other-device
    """,
    "unregistered": """
        class Odd(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(4, 4)
                self.gate = nn.Parameter(torch.zeros(256)).to(device)  # ! unregistered-tensor
                self.mask = torch.ones(64)  # ! unregistered-tensor
                self.blocks = []  # ! unregistered-tensor
                self.blocks.append(nn.Linear(8, 8, bias=False))
        model = Odd()
    """,
}
# safetensors knows only the devices that torch ships with.
WRONG_ON_CUDA = {
    "safetensors_twice": """
        model = Net().to(device)
        state = load_file(SAFE, device=device)  # ! double-copy dict-kept
        model.load_state_dict(state)
    """,
    "safetensors_by_device_number": """
        model, state = Net().to(device), {}
        with safe_open(SAFE, framework="pt", device=0) as file:
            for name in file.keys():
                state[name] = file.get_tensor(name)  # ! double-copy dict-kept
        model.load_state_dict(state)
    """,
    "safetensors_into_a_host_model": """
        from safetensors.torch import load_model
        model = Net()
        load_model(model, SAFE, device=device)  # ! round-trip model-on-host
    """,
    "safetensors_by_hand": """
        model = Net().to(device)
        with safe_open(SAFE, framework="pt", device=device) as file:
            state = {name: file.get_tensor(name) for name in file.keys()}  # ! double-copy dict-kept
        model.load_state_dict(state)
    """,
}

RIGHT = {
    "through_the_host": """
        model = Net()
        state = torch.load(GPU, map_location="cpu")
        model.load_state_dict(state)
        model.to(device)
    """,
    "into_a_model_on_the_gpu": """
        model = Net().to(device)
        model.load_state_dict(torch.load(HOST))
    """,
    "assigned": """
        with torch.device("meta"):
            model = Net()
        state = torch.load(HOST, map_location=device)
        model.load_state_dict(state, assign=True)
        first = model[0].weight.cpu()
        torch.save(model.state_dict(), os.devnull)
    """,
    "assigned_then_cast": """
        with torch.device("meta"):
            model = Net()
        model.load_state_dict(torch.load(GPU), assign=True)
        model.half()
    """,
    "assigned_over_a_host_model": """
        model = Net()
        model.load_state_dict(torch.load(GPU), assign=True)
    """,
    "mapped": """
        with torch.device("meta"):
            model = Net()
        state = torch.load(GPU, map_location="cpu", mmap=True)
        model.load_state_dict(state, assign=True)
        model.to(device)
    """,
    "safetensors": """
        model = Net().to(device)
        model.load_state_dict(load_file(SAFE))
    """,
    "resumed": """
        model = Net().to(device)
        optimizer = torch.optim.Adam(model.parameters())
        checkpoint = torch.load(RESUME, map_location="cpu")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
    """,
    "resumed_on_the_host_then_moved": """
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        checkpoint = torch.load(RESUME, map_location="cpu")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        model.to(device)
        for entry in optimizer.state.values():
            entry.update({name: tensor.to(device) for name, tensor in entry.items()})
    """,
    "layer_by_layer": """
        model = Net().to(device)
        for number, shard in enumerate(SHARDS):
            model[number].load_state_dict({"weight": torch.load(shard, map_location=device)[f"{number}.weight"]})
    """,
    "resumed_in_place": """
        with torch.device("meta"):
            model = Net()
        checkpoint = torch.load(RESUME, map_location=device)
        model.load_state_dict(checkpoint["model"], assign=True)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.load_state_dict(checkpoint["optimizer"])
        torch.set_rng_state(checkpoint["rng"].cpu())
    """,
    "tensor_by_tensor": """
        model = Net().to(device)
        state = torch.load(HOST)
        for name, parameter in model.named_parameters():
            parameter.data.copy_(state[name].to(device))
    """,
    "shard_by_shard": """
        model = Net().to(device)
        for shard in SHARDS:
            model.load_state_dict(torch.load(shard, map_location=device), strict=False)
    """,
    "into_a_part": """
        model = nn.ModuleDict({"body": Net(), "head": nn.Linear(4, 4)})
        model["body"].load_state_dict(torch.load(HOST))
        model.to(device)
    """,
    "with_an_average": """
        model = Net().to(device)
        model.load_state_dict(torch.load(HOST))
        average = copy.deepcopy(model)
        average.load_state_dict(model.state_dict())
        best = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        on_host = Net()
        on_host.load_state_dict(model.state_dict())
    """,
    "whole": """
        model = torch.load(WHOLE, weights_only=False)
        model.to(device)
    """,
    "data_on_the_gpu": """
        data = torch.load(GPU)
        model = Net().to(device)
    """,
    "on_the_host_alone": """
        model = Net()
        state = torch.load(GPU, map_location="cpu")
        model.load_state_dict(state)
    """,
    "on_two_gpus": """
        model = Net()
        model.load_state_dict(torch.load(HOST))
        for number, layer in enumerate(model):
            layer.to([device, other][number % 2])
    """,
    "by_our_loader": """
        import ckptscope
        with torch.device(device):
            model = Net()
        ckptscope.load(GPU, into=model)
    """,
    "registered": """
        class Tidy(nn.Module):
            def __init__(self):
                super().__init__()
                self.gate = nn.Parameter(torch.zeros(4).to(device))
                self.register_buffer("mask", torch.ones(4), persistent=False)
                self.mask = torch.zeros(4)
                self.first, self.second = nn.Linear(4, 4), nn.utils.spectral_norm(nn.Linear(4, 4))
                self.order = [self.first, self.second]
                self.turned = self.first.weight.T
                self.sizes = [4, 4]
                self.blocks = [nn.Linear(4, 4)]
                self.blocks = nn.ModuleList(self.blocks)
        model = Tidy().to(device)
    """,
}


def write_checkpoints(folder, device):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    state, optimizer = model.state_dict(), torch.optim.Adam(model.parameters())
    model(torch.ones(WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    files.save(state, folder / "host.pth")
    files.save(state, folder / "gpu.pth", device)
    files.save(model, folder / "whole.pth", device)
    resume = {"model": state, "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
    files.save(resume, folder / "resume.pth")
    save_file(dict(state), folder / "weights.safetensors")
    for number, name in enumerate(state):
        files.save({name: state[name]}, folder / f"shard{number}.pth")
    (folder / "common.py").write_text(COMMON)


def at_module_level(body):
    return "from common import *\n" + textwrap.dedent(body)


def inside_main(body):
    return "from common import *\ndef main():" + textwrap.indent(textwrap.dedent(body), "    ") + "\n"


def marks(source):
    """Each finding that the comments ask for, with its line."""
    marked = ((number, re.search(r"# ! (.*)", line)) for number, line in enumerate(source.splitlines(), 1))
    return {(code, number) for number, mark in marked if mark for code in mark[1].split()}
