"""The sections on what people wait for: reading values, pickles that hold data, comparing, and an older release."""

import filecmp
import os
import shutil
import sys

from harness import HERE, MIB, OURS, Bench, answer, figures, row

STATISTICS = (
    "import sys, ckptscope as c, ckptscope.values.statistics as s; "
    "[s.statistics(tensor, c.Job()) for tensor in c.open(sys.argv[1]).root.values()]"
)
TORCH_CAST = (
    "import os, sys, torch; torch.save({k: v.half() for k, v in torch.load(sys.argv[1]).items()}, sys.argv[2]); "
    "os.fsync(os.open(sys.argv[2], os.O_RDONLY))"
)


def _beside(bench: Bench, work: str, ours: tuple[object, ...], label: str, theirs: tuple[object, ...]) -> None:
    first, second = bench.in_turn(lambda: bench.process(*ours), lambda: bench.process(*theirs))
    ratio = first["seconds"] / second["seconds"]
    row(work, figures(first), f"{label}: {figures(second)}", f"{ratio:.2f}x its time")


def values(bench: Bench) -> None:
    path, again = bench.input("1gb-bfloat16.pth"), bench.folder / "1gb-copy.pth"
    if not again.exists() or not filecmp.cmp(path, again, shallow=False):
        shutil.copyfile(path, again)
    _beside(bench, "diff, 1 GB, equal", (OURS, "diff", path, again), "cmp", ("cmp", path, again))
    for name in ("1gb-bfloat16.pth", "1gb-extremes.pth"):
        source = bench.input(name)
        ours = OURS, "export", source, bench.out, "--dtype", "float16"
        _beside(
            bench, f"export to float16, {name}", ours, "torch", (sys.executable, "-c", TORCH_CAST, source, bench.out)
        )
    dicts = bench.input("20k-dicts.pth")
    _beside(bench, "check, 20,000 small dicts", (OURS, "check", dicts, "--on", "cpu"), "info", (OURS, "info", dicts))


def pickles(bench: Bench) -> None:
    for name in ("tensors.pkl", "arrays.pkl", "arrays.pth"):
        path = bench.input(name)
        for command in (("info", path), ("remap", path, bench.out, "--to", "cuda:1")):
            result = bench.process(OURS, *command)
            row(f"{command[0]}, {name}", figures(result), "", f"{result['peak'] / os.path.getsize(path):.2f}x the file")


def compare(bench: Bench) -> None:
    """Forked workers against fresh ones: the wait, and whether their figures agree."""
    path = bench.input("250mb.pth")
    forked, fresh = bench.in_turn(*(lambda fork=fork: answer(HERE / "comparing.py", path, fork) for fork in "10"))
    row(
        "compare, the wait for each run after the first", f"{forked['wait']:.2f} s", f"fresh: {fresh['wait']:.2f} s", ""
    )
    for key in sorted(forked.keys() - {"wait"}):
        unit, scale = ("s", 1) if key.endswith("seconds") else ("MiB", MIB)
        row(key, f"{forked[key] / scale:.3f} {unit}", f"fresh: {fresh[key] / scale:.3f} {unit}", "")
    (click,) = bench.in_turn(lambda: answer(HERE / "window.py", "click", path), repeat=min(bench.repeat, 3))
    row("from a click on Load to the first point", f"{click['seconds']:.2f} s", "", "")


def baseline(bench: Bench) -> None:
    """The same commands on another checkout."""
    if not bench.baseline:
        row("against another release", "not run", "", "give --baseline")
        return
    large, many, weights = map(bench.input, ("2gb.pth", "100k.pth", "1gb-bfloat16.pth"))
    commands = {
        "info, 2gb.pth": ("info", large),
        "info, 100k.pth": ("info", many),
        "remap, 2gb.pth": ("remap", large, bench.out, "--to", "cuda:0"),
        "remap, 100k.pth": ("remap", many, bench.out, "--to", "cpu"),
        "check --verify, 1 GB": ("check", weights, "--on", "cpu", "--verify"),
        "diff, 1 GB against its cast": ("diff", weights, bench.input("1gb-float16.pth")),
    }
    pairs = {work: ((OURS, *words),) * 2 for work, words in commands.items()}
    pairs["statistics, 1 GB"] = ((sys.executable, "-c", STATISTICS, weights),) * 2
    probes = (checkout / "benchmarks" / "window.py" for checkout in (HERE.parent, bench.baseline))
    pairs["start to a tree"] = tuple((sys.executable, probe, "tree", large) for probe in probes)
    for work, (ours, theirs) in pairs.items():
        _beside(bench, work, ("env", *ours), "baseline", (*bench.in_baseline(), *theirs))
