"""Runs contenders in turn, each in a process of its own, and prints their rows."""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
OURS = str(Path(sys.executable).with_name("ckptscope"))
ROOTS = ("core", "gui", "resources")
MIB = 1 << 20
Result = dict[str, float]


class Bench:
    def __init__(self, folder: Path, repeat: int, baseline: Path | None) -> None:
        self.folder, self.repeat, self.out = folder, repeat, folder / "out.pth"
        self.baseline = baseline

    def in_baseline(self) -> tuple[str, ...]:
        """The words that make a command import ckptscope from the other checkout."""
        return "env", "PYTHONPATH=" + os.pathsep.join(str(self.baseline / root) for root in ROOTS)

    def input(self, name: str) -> str:
        if not (self.folder / name).exists():
            subprocess.run([sys.executable, HERE / "inputs.py", self.folder / name], check=True)
        return str(self.folder / name)

    def process(self, *command: object) -> Result:
        """A whole process's time and peak resident memory. This process stays small, since the peak is inherited."""
        self.out.unlink(missing_ok=True)
        os.sync()
        start = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = status
        assert status == 0, command
        return {"seconds": time.perf_counter() - start, "peak": usage.ru_maxrss << 10}

    def copy(self, path: str) -> Result:
        return self.process("sh", "-c", 'cp "$0" "$1" && sync "$1"', path, self.out)

    def in_turn(self, *contenders: Callable[[], Result], repeat: int = 0) -> list[Result]:
        """Each one's medians, after a round that is thrown away."""
        columns: list[list[Result]] = [[] for _ in contenders]
        for number in range((repeat or self.repeat) + 1):
            # Shuffled, since what one leaves of the machine's free memory affects the next.
            for at in random.Random(number).sample(range(len(contenders)), len(contenders)):
                columns[at].append(contenders[at]())
        return [
            {key: statistics.median(result[key] for result in column[1:]) for key in column[0]} for column in columns
        ]


def answer(*command: object) -> Result:
    return json.loads(subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.PIPE).stdout)


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def figures(result: Result) -> str:
    return f"{result['seconds']:.3f} s, {result['peak'] / MIB:.0f} MiB"
