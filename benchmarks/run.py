"""Makes its inputs, runs ckptscope and its peers in turn, and prints medians and ratios. Linux only.

    python benchmarks/run.py [--repeat N] [--folder DIR] [--baseline CHECKOUT] [SECTION ...]

`scale` needs 45 GB of disk, and runs only when named. The rest need 40 GB. `gpu` alone needs 4 GB, and no install,
Qt or network: PYTHONPATH=core python benchmarks/run.py gpu
"""

import argparse
import compileall
import importlib.metadata
import importlib.util
import itertools
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from ckptscope.base import system
from harness import HERE, MIB, OURS, ROOTS, Bench, Result, answer, figures, row
from peers import load
from waits import baseline, compare, pickles, values


def info(bench: Bench) -> None:
    for name in ("2gb.pth", "100k.pth"):
        path, peer = bench.input(name), "import sys, torch; torch.load(sys.argv[1], map_location='meta')"
        text, as_json, theirs = bench.in_turn(
            lambda path=path: bench.process(OURS, "info", path),
            lambda path=path: bench.process(OURS, "info", path, "--json"),
            lambda path=path, peer=peer: bench.process(sys.executable, "-c", peer, path),
        )
        for label, ours in (("info", text), ("info --json", as_json)):
            ratio = theirs["seconds"] / ours["seconds"]
            row(f"{label}, {name}", figures(ours), f"torch.load to meta: {figures(theirs)}", f"{ratio:.1f}x as fast")


def remap(bench: Bench) -> None:
    path = bench.input("2gb.pth")
    ours, theirs = bench.in_turn(
        lambda: bench.process(OURS, "remap", path, bench.out, "--to", "cuda:0"),
        lambda: bench.copy(path),
    )
    ratio = ours["seconds"] / theirs["seconds"]
    row("remap, 2gb.pth", figures(ours), f"cp and sync: {theirs['seconds']:.3f} s", f"{ratio:.2f}x its time")


def window(bench: Bench) -> None:
    probe, path = HERE / "window.py", bench.input("2gb.pth")
    ours, bare = bench.in_turn(
        lambda: bench.process(sys.executable, probe, "tree", path),
        lambda: bench.process(sys.executable, probe, "empty"),
    )
    ratio = ours["seconds"] / bare["seconds"]
    row(
        "start to a tree",
        f"{ours['seconds']:.3f} s",
        f"empty window: {bare['seconds']:.3f} s",
        f"{ratio:.2f}x its time",
    )
    runs = [answer(probe, "stalls", bench.input("100k.pth"), path) for _ in range(2)]
    worst = {name: max(run[name] for run in runs) * 1000 for name in runs[0]}
    row("longest stall", f"{max(worst.values()):.0f} ms", ", ".join(f"{k} {ms:.0f}" for k, ms in worst.items()), "")


def streaming(bench: Bench) -> None:
    path = bench.input("one-tensor.pth")
    measure = (
        "import sys, ckptscope as c, ckptscope.values.statistics as s; "
        "s.statistics(c.open(sys.argv[1]).root['weight'], c.Job())"
    )
    for name, command in {
        "export to float16": (OURS, "export", path, bench.out, "--dtype", "float16"),
        "statistics": (sys.executable, "-c", measure, path),
        "diff": (OURS, "diff", path, path),
    }.items():
        row(f"{name}, one 2 GB tensor", figures(bench.process(*command)), "", "")


def merge(bench: Bench) -> None:
    """DeepSpeed's time includes its imports, and unlike ours no sync."""
    script = (
        "import os; os.environ['TQDM_DISABLE'] = '1'; "
        "import sys, torch; from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as get; "
        "torch.save(get(sys.argv[1]), sys.argv[2])"
    )
    for name in ("2gb-zero2", "2gb-zero3"):
        path = bench.input(name)
        commands = [(OURS, "export", path, bench.out)]
        if importlib.util.find_spec("deepspeed"):
            commands.append((sys.executable, "-c", script, path, bench.out))
        ours, *peers = bench.in_turn(*(lambda command=command: bench.process(*command) for command in commands))
        against, ratio = "DeepSpeed is not installed", ""
        for theirs in peers:
            against = f"zero_to_fp32: {figures(theirs)}"
            ratio = f"{theirs['seconds'] / ours['seconds']:.1f}x as fast"
        row(f"merge, {name}", figures(ours), against, ratio)


def history(bench: Bench) -> None:
    """Warm, on a machine whose page cache can hold the run's 10 GB."""
    folder, label = bench.input("run-20x500mb"), "20 checkpoints of 500 MB"
    scan = (
        "import glob, sys, ckptscope as c, ckptscope.values.scan as s\n"
        "for path in glob.glob(glob.escape(sys.argv[1]) + '/*.pt'):\n"
        "    with c.open(path) as checkpoint: s.read_through(checkpoint, c.Job())"
    )
    with tempfile.TemporaryDirectory() as cache:
        # The round that is thrown away fills this cache.
        listed, grid, scanned, again = bench.in_turn(
            lambda: bench.process(OURS, "history", folder, "--no-values", "--no-cache"),
            lambda: bench.process(OURS, "history", folder, "--no-cache"),
            lambda: bench.process(sys.executable, "-c", scan, folder),
            lambda: bench.process("env", f"XDG_CACHE_HOME={cache}", OURS, "history", folder),
            repeat=min(bench.repeat, 3),
        )
    row(f"history, the list, {label}", figures(listed), "", "")
    ratio = grid["seconds"] / scanned["seconds"]
    row("history, the grid", figures(grid), f"scan for NaN and Inf: {figures(scanned)}", f"{ratio:.2f}x its time")
    row("history, again from the cache", figures(again), "", "")


def prediction(bench: Bench) -> None:
    for cells in answer(HERE / "prediction.py", bench.input("gpt2.pth"), 10 * bench.repeat):
        row(*cells)


def tracing(bench: Bench) -> None:
    """By the script's own clock, which counts all that tracing does during the load."""
    path = bench.input("2gb.pth")

    def timed(*runner: str) -> Result:
        report = bench.folder / "traced.json"
        whole = bench.process(*runner, HERE / "traced.py", path, report)
        return {**json.loads(report.read_text()), "whole": whole["seconds"]}

    ours, plain = bench.in_turn(lambda: timed(OURS, "trace"), lambda: timed(sys.executable))
    for work, key in (("a traced load, 2gb.pth", "seconds"), ("its whole process, with imports", "whole")):
        row(work, f"{ours[key]:.3f} s", f"python: {plain[key]:.3f} s", f"{ours[key] / plain[key] - 1:+.1%} time")


def gpu(bench: Bench) -> None:
    """Three rounds at most, since a borrowed GPU is not kept for long."""
    found = answer("-m", "ckptscope", "doctor", "--json")
    if len(found["devices"]) < 2:
        row("load to a GPU", "not run", "", " ".join(["No GPU.", *(each["message"] for each in found["problems"])]))
        return
    device, repeat = found["devices"][1], min(bench.repeat, 3)
    row("GPU", device["title"], f"torch {found['torch']}", f"{found['driver'] or found['build']}; medians of {repeat}")

    def timed(name: str, cold: bool) -> Result:
        path = bench.input("2gb.safetensors" if name == "safetensors" else "2gb.pth")
        if cold:
            system.evict(path)
        else:
            subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)
        return answer(HERE / "gpu_loaders.py", name, path, device["name"])

    names = ("ckptscope", "torch", "torch-mmap", "safetensors")
    for cold in (False, True):
        label = f"load to {device['name']}, 2gb.pth, {'cold, single runs' if cold else 'warm'}"
        if cold and not system.evict(bench.input("2gb.pth")):
            row(label, "not run", "", "this file system cannot drop a file from its cache")
            continue
        contenders = [lambda name=name, cold=cold: timed(name, cold) for name in names]
        ours, *peers = [run() for run in contenders] if cold else bench.in_turn(*contenders, repeat=repeat)
        assert ours["checksum"] == peers[0]["checksum"], "ckptscope.load and torch.load gave different values"
        against = "; ".join(f"{name} {figures(peer)}" for name, peer in zip(names[1:], peers, strict=True))
        row(label, figures(ours), against, f"{peers[0]['seconds'] / ours['seconds']:.1f}x as fast as torch")
    runs = answer("-m", "ckptscope", "doctor", "--measure", "--json")["measurements"]
    assert all(run["status"] == "done" for run in runs), runs
    for label, key in (("allocated", "device_bytes"), ("reserved", "reserved_bytes"), ("host", "host_bytes")):
        worst = max(abs(run["measured"][key] - run["predicted"][key]) for run in runs)
        row(
            f"predicted {label} peak, 66 MiB",
            f"{len(runs)} strategies",
            "measured",
            f"at worst {worst / MIB:.1f} MiB out",
        )


def scale(bench: Bench) -> None:
    def cold_remap(path: str) -> Result:
        system.evict(path)
        return bench.process(OURS, "remap", path, bench.out, "--to", "cuda:1")

    def cold_copy(path: str) -> Result:
        system.evict(path)
        return bench.copy(path)

    for work, run, names in (
        ("cp and sync, cold, for comparison", cold_copy, ("2gb.pth", "20gb.pth")),
        ("remap, cold", cold_remap, ("2gb.pth", "20gb.pth")),
        ("info", lambda path: bench.process(OURS, "info", path, "--json"), ("100k.pth", "1m.pth")),
        ("remap", cold_remap, ("100k.pth", "1m.pth")),
    ):
        small, large = bench.in_turn(*(lambda name=name, run=run: run(bench.input(name)) for name in names), repeat=1)
        ratio = large["seconds"] / small["seconds"]
        row(f"{work}, {names[1]}", figures(large), f"{names[0]}: {figures(small)}", f"{ratio:.1f}x the time")


def main() -> None:
    in_order = (info, remap, load, window, streaming, values, pickles, compare, merge, history, prediction, tracing)
    in_order += (baseline, gpu, scale)
    sections = {each.__name__: each for each in in_order}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build" / "benchmark", help="keeps the inputs")
    parser.add_argument("--baseline", type=Path, help="a checkout of another release, to time beside this one")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no section called {unknown.pop()}")
    # As pip does when it installs; an editable checkout may have no bytecode.
    for checkout, root in itertools.product(filter(None, [HERE.parent, options.baseline]), ROOTS):
        compileall.compile_dir(checkout / root, quiet=1)
    options.folder.mkdir(parents=True, exist_ok=True)
    if not os.environ.get("DISPLAY"):
        os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    names = [
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if "model name" in line
    ]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    print(
        f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}, {memory:.0f} GiB; "
        f"{platform.platform()};"
    )
    print(
        f"Python {platform.python_version()}, torch {importlib.metadata.version('torch')}; medians of "
        f"{options.repeat}\n"
    )
    row("Work", "ckptscope", "Against", "Result")
    row(*["---"] * 4)
    bench = Bench(options.folder, options.repeat, options.baseline and options.baseline.resolve())
    with tempfile.TemporaryDirectory() as settings:
        os.environ["XDG_CONFIG_HOME"] = settings
        for name in options.sections or list(sections)[:-1]:
            sections[name](bench)
    bench.out.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
