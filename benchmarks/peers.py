"""The `load` section: 2 GB into owned memory, by ckptscope and by each peer that is installed."""

import importlib.util
import subprocess

from ckptscope.base import system
from harness import HERE, Bench, Result, answer, figures, row

# A contender's name in loaders.py: the module that it needs, and its format.
OURS = {"ckptscope": ("ckptscope", "pth"), "ckptscope-safetensors": ("ckptscope", "safetensors")}
PEERS = {
    "torch": ("torch", "pth"),
    "safetensors": ("safetensors", "safetensors"),
    "fastsafetensors": ("fastsafetensors", "safetensors"),
    "runai": ("runai_model_streamer", "safetensors"),
    "tensorizer": ("tensorizer", "tensors"),
    "flashpack": ("flashpack", "flashpack"),
}


def load(bench: Bench) -> None:
    peers = {name: needs for name, needs in PEERS.items() if importlib.util.find_spec(needs[0])}
    if absent := PEERS.keys() - peers.keys():
        row("load", "", f"not installed: {', '.join(sorted(absent))}", "")
    contenders = OURS | peers | {"raw": ("", "pth")}

    def timed(name: str, cold: bool) -> Result:
        path, first = (bench.input(f"{size}.{contenders[name][1]}") for size in ("2gb", "25mb"))
        if cold:
            assert system.evict(path), "this file system cannot drop a file from its cache"
        elif not system.is_cached(path, 0.999):
            subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)
        return answer(HERE / "loaders.py", name, path, first)

    for cold in (True, False):
        names = [name for name in contenders if cold or name != "raw"]
        runs = (lambda name=name, cold=cold: timed(name, cold) for name in names)
        found = dict(zip(names, bench.in_turn(*runs), strict=True))
        assert len({found[name]["checksum"] for name in (*OURS, *peers)}) == 1, "the loaders gave different values"
        seconds, cache = {name: result["seconds"] for name, result in found.items()}, "cold" if cold else "warm"
        ranked = sorted(peers, key=seconds.get)
        row(f"peers, {cache}", "", ", ".join(f"{name} {seconds[name]:.3f} s" for name in ranked), "")
        for name, (_, suffix) in OURS.items():
            results = [f"{seconds[peer] / seconds[name]:.2f}x as fast as {peer}" for peer in (ranked[0], "torch")]
            if cold:
                results.append(f"{seconds['raw'] / seconds[name]:.0%} of a raw direct read ({seconds['raw']:.3f} s)")
            results.append(f"peak {found[name]['peak'] / 2e9:.3f}x the weights")
            row(f"load, 2gb.{suffix}, {cache}", figures(found[name]), "", "; ".join(results))
