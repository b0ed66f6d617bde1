"""Compares strategies once: `python comparing.py PATH FORK`, where FORK is 0 or 1. Prints JSON."""

import json
import os
import sys
import time

import ckptscope


def main(path: str, fork: str) -> None:
    os.environ["CKPTSCOPE_FORK"] = fork
    ended: list[float] = []

    def note_end(update: object) -> None:
        if isinstance(update, ckptscope.RunUpdate) and update.run.status == "done":
            ended.append(time.perf_counter())

    runs = ckptscope.compare(path, on_update=note_end).runs
    assert len(ended) == len(runs) > 1
    measured = sum(step.seconds for run in runs[1:] for step in run.steps)
    found = {"wait": (ended[-1] - ended[0] - measured) / (len(runs) - 1)}
    for run in runs:
        for figure in ("seconds", "peak_host_bytes", "peak_mapped_bytes"):
            found[f"{run.strategy}, {figure}"] = getattr(run, figure)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
