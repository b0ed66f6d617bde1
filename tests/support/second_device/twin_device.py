"""Registers the twin backend. torch imports this by its `torch.backends` entry point."""

import ctypes
import types
from pathlib import Path

import torch

COUNTERS = ("copies_in", "pinned_async_copies_in", "events_recorded", "events_awaited")


def register():
    torch.utils.rename_privateuse1_backend("twin")
    library = ctypes.CDLL(str(Path(__file__).with_name("backend.so")))
    module = types.ModuleType("twin")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        device=lambda device: torch.accelerator.device_index(torch.device(device).index),
        get_device_name=lambda index=0: f"Twin test device {index}",
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
        counters=lambda: {name: library.twin_counter(at) for at, name in enumerate(COUNTERS)},
    )
    torch._register_device_module("twin", module)
