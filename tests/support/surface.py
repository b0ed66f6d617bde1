"""Lists what programs can depend on. `python -m support.surface` prints it, to be recorded at a release."""

import csv
import dataclasses
import importlib
import inspect
import json
import pathlib
import tempfile

import click
import torch

from ckptscope.cli._group import cli
from ckptscope.service.requests import Request
from support import files

PUBLIC = {
    "ckptscope": "open remap export load CancelToken Cancelled CkptscopeError Job Progress UsageError",
    "ckptscope.errors": "CkptscopeError UsageError Cancelled DestinationExists AccessRefused Disconnected Unreadable",
    "ckptscope.steps": "Setting Step Effect NotApplicable build load drop move require_state_dict",
    "ckptscope.checkpoint": "Checkpoint Problem",
}
# Their keys are data, not names of ours.
TABLES = ("skipped", "metadata", "devices")


def flags():
    context = click.Context(cli)
    for name in cli.list_commands(context):
        for parameter in cli.get_command(context, name).params:
            if isinstance(parameter, click.Option):
                yield from (f"flag {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))


def _parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"api {name}({parameter.name}) at {position}"
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"api {name}({parameter.name}=)"


def api():
    for module, names in PUBLIC.items():
        for name in names.split():
            member = getattr(importlib.import_module(module), name)
            yield f"api {module}.{name}"
            if inspect.isfunction(member) or dataclasses.is_dataclass(member) or hasattr(member, "_fields"):
                yield from _parameters(f"{module}.{name}", member)


def requests():
    importlib.import_module("ckptscope.service.later_requests")
    for kind in Request.__subclasses__():
        yield f"request {kind.__name__}"
        yield from (f"request {kind.__name__}.{field.name}" for field in dataclasses.fields(kind))


def _key_paths(value, path):
    for item in value if isinstance(value, list) else ():
        yield from _key_paths(item, path)
    if isinstance(value, dict) and not path.endswith(TABLES):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _key_paths(item, f"{path}.{key}")


def outputs(folder):
    state = files.training_checkpoint("module.") | {"on": torch.device("cuda:0")}
    path = files.save(state, folder / "training.pth", lambda storage: "cuda:0" if storage.nbytes() == 128 else "cpu")
    calls = {
        "info": ([path], 0),
        "check": ([path, "--on", "cpu"], 1),
        "remap": ([path, folder / "moved.pth", "--to", "cuda:1"], 0),
        "export": ([path, folder / "small.pth", "--dtype", "float16", "--to", "cuda:1"], 0),
        "diff": ([path, folder / "small.pth"], 0),
        "compare": ([path, "--strategy", "mmap"], 0),
        "predict": ([path, "--device", "cuda:0", "--gpu-memory", "1GiB"], 0),
    }
    for command, (arguments, status) in calls.items():
        yield from _key_paths(
            json.loads(files.run(command, *arguments, "--json", status=status).stdout), f"json {command}"
        )
    table = files.run("compare", path, "--strategy", "mmap", "--csv").stdout
    yield from (f"csv {position} {name}" for position, name in enumerate(next(csv.reader(table.splitlines()))))


def surface(folder):
    return {*flags(), *api(), *requests(), *outputs(folder)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*sorted(surface(pathlib.Path(scratch))), sep="\n")
