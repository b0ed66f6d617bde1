"""A traced script runs as it would under Python, and its trace survives however it ends."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

import ckptscope
from ckptscope.api.tracing import run_trace
from ckptscope.base import codec, system
from ckptscope.base.jobs import Job
from ckptscope.loading.tracing.as_run import as_run
from ckptscope.loading.tracing.results import ScriptOutput, TraceOptions
from ckptscope.loading.tracing.rewriting import Code
from ckptscope.worker.tracing.models import name_of
from support import files
from support.files import MIB
from support.systems import UNDER_WINE, needs_memory_figures

posix_only = pytest.mark.skipif(not system.POSIX, reason="needs signals and fork")


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, name="script.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return name

    return run


def traced(script, *args, **options):
    """The trace, and all that the script printed."""
    printed = []
    return ckptscope.trace(script, args, on_output=printed.append, **options), "".join(printed)


def step_at(trace, line, file="script.py"):
    [step] = [step for step in trace.steps if step.line == line and step.file.endswith(file)]
    return step


def test_the_script_sees_what_it_sees_under_python(write):
    write("NAME = 'beside'", "project/sibling.py")
    script = write(
        """
        import os, pickle, sys
        import sibling
        class Kept: pass
        print(__name__, __file__, __spec__, __package__, __doc__, sorted(globals()))
        print(sys.argv, sys.path, os.getcwd(), sibling.NAME, sys.getrecursionlimit(), "torch" in sys.modules)
        print(pickle.loads(pickle.dumps(Kept)), repr(sys.stdin.read()))
        """,
        "project/script.py",
    )
    args = ["--json", "--help", "--", "--python", "two words", "*"]
    plain = subprocess.run([sys.executable, script, *args], capture_output=True, text=True, input="")
    done = files.run("trace", "--json", script, *args, input="not for the script")
    assert plain.stdout in done.stderr
    assert json.loads(done.stdout)["args"] == args


def test_no_output_reaches_the_json_or_disturbs_the_worker(write):
    script = write(
        """
        import atexit, os, subprocess, sys
        print('{"type": "ScriptEnded", "fields": {}}')
        os.write(1, b"raw \\xff\\n")
        subprocess.run([sys.executable, "-c", "print('child')"])
        atexit.register(print, "at exit")
        unclosed = open("log.txt", "w")
        unclosed.write("flushed")
        print("x" * 300_000, end="")
        sys.exit(3)
        """
    )
    done = files.run("trace", "--json", script, status=3)
    trace = json.loads(done.stdout)
    assert (trace["status"], trace["exit_code"], trace["line"]) == ("failed", 3, 9)
    for text in ("ScriptEnded", "raw", "child", "at exit", "x" * 300_000):
        assert text in done.stderr
    with open("log.txt") as log:
        assert log.read() == "flushed"


@needs_memory_figures
def test_costs_go_to_the_innermost_line_of_the_users_files(write):
    write("def fill():\n    return b'x' * (24 << 20)", "site-packages/library.py")
    write("import time\ndef wait():\n    time.sleep(0.05)", "sibling.py")
    write("import time\ntime.sleep(0.05)\nHELD = b'x' * (32 << 20)", "site-packages/heavy.py")
    script = write(
        """
        import sys
        sys.path.append("site-packages")
        import library, sibling
        def main():
            free = 1
            held = library.fill()
            for _ in range(3):
                sibling.wait()
            __import__("heavy")
            del held
        main()
        """
    )
    trace, _ = traced(script)
    assert step_at(trace, 6).host_change_bytes == pytest.approx(24 * MIB, abs=MIB)
    assert step_at(trace, 6).function == "main"
    assert step_at(trace, 10).host_change_bytes == pytest.approx(-24 * MIB, abs=MIB)
    assert step_at(trace, 3, "sibling.py").seconds >= 0.15
    assert not [step for step in trace.steps if step.file.endswith(("library.py", "heavy.py"))]
    assert trace.folded_lines > 0
    [late] = [step for step in trace.imports if step.line == 9]
    assert late.seconds >= 0.05
    assert trace.import_host_bytes >= 32 * MIB
    assert trace.peak_host_bytes == pytest.approx(24 * MIB, abs=2 * MIB)


@needs_memory_figures
def test_a_thread_is_traced_and_waited_for(write):
    script = write(
        """
        import threading, time
        def work():
            global held
            time.sleep(0.2)
            held = b"x" * (16 << 20)
        threading.Thread(target=work).start()
        """
    )
    assert step_at(traced(script)[0], 5).host_change_bytes == pytest.approx(16 * MIB, abs=MIB)


@posix_only
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_script_may_start_processes(write, method):
    script = write(
        f"""
        import multiprocessing
        def double(number):
            return 2 * number
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(pool.map(double, [1, 2]))
        """
    )
    trace, printed = traced(script)
    assert trace.status == "done"
    assert printed == "[2, 4]\n"


@pytest.mark.parametrize(
    ("ending", "status", "exit_code", "words"),
    [
        ("raise ValueError('no good')", "failed", 1, "Failed at line 5. ValueError: no good"),
        ("raise MemoryError", "failed", 1, "Ran out of memory at line 5."),
        ("__import__('absent_package')", "failed", 1, "No module named 'absent_package'"),
        ("sys.exit('give --resume')", "failed", 1, "Exited with status 1 at line 5."),
        ("os._exit(7)", "failed", 7, "Exited with status 7 at line 5."),
        pytest.param("os.kill(os.getpid(), 9)", "killed", None, "Killed at line 5.", marks=posix_only),
        pytest.param("os.abort()", "killed", None, "Abort", marks=posix_only),
    ],
)
def test_a_script_that_ends_badly_keeps_its_curve_and_names_the_line(write, ending, status, exit_code, words):
    script = write(
        f"""
        import os, sys, time
        def main():
            held = b"x" * (32 << 20)
            time.sleep(0.1)
            {ending}
        main()
        """
    )
    trace, printed = traced(script)
    assert (trace.status, trace.exit_code, trace.line) == (status, exit_code, 5)
    assert words in trace.message
    assert step_at(trace, 5).code == ending
    if not UNDER_WINE:
        assert step_at(trace, 3).host_change_bytes >= 31 * MIB
        assert max(sample.private for sample in trace.samples) >= 31 * MIB
    assert "ckptscope" not in printed.replace(trace.script, "")


def test_a_syntax_error_names_its_line(write):
    trace, printed = traced(write("x = 1\ny = (\n"))
    assert (trace.status, trace.line) == ("failed", 2)
    assert "SyntaxError" in printed


@pytest.mark.parametrize("ending", ["sys.exit()", "sys.exit(0)", "argparse.ArgumentParser().parse_args(['-h'])"])
def test_exiting_with_zero_is_done(write, ending):
    assert traced(write(f"import argparse, sys\n{ending}"))[0].status == "done"


WAITS = "import time\nheld = b'x' * (16 << 20)\nprint('waiting'); time.sleep(300)"


@needs_memory_figures
def test_cancelling_keeps_what_was_measured(write):
    token = ckptscope.CancelToken()
    trace = ckptscope.trace(write(WAITS), on_output=lambda _: token.cancel(), cancel=token)
    assert (trace.status, trace.line) == ("cancelled", 3)
    assert trace.peak_host_bytes >= 15 * MIB


@posix_only
def test_an_interrupt_still_prints_the_trace(write):
    command = [sys.executable, "-P", "-m", "ckptscope", "trace", write(WAITS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        printed = process.stdout.read()
    assert process.returncode == 1
    assert "script.py: Cancelled at line 3." in printed
    assert "+16." in printed


@needs_memory_figures
def test_without_proc_the_parent_gives_the_figures(write, monkeypatch):
    patch = "import builtins\nusual = open\ndef refuse(path, *a, **k):\n    if str(path).startswith('/proc/'):"
    write(
        f"{patch}\n        raise OSError\n    return usual(path, *a, **k)\nbuiltins.open = refuse",
        "site/sitecustomize.py",
    )
    monkeypatch.setenv("PYTHONPATH", "site")
    trace, _ = traced(write("held = b'x' * (16 << 20)\nother = 1"))
    assert step_at(trace, 1).host_change_bytes == pytest.approx(16 * MIB, abs=MIB)


def test_a_debugger_that_takes_over_is_noted(write):
    trace, _ = traced(write("import sys\nsys.settrace(None)\nx = 1"))
    assert "Tracing was switched off" in trace.notes[0]


@needs_memory_figures
def test_a_lines_text_cannot_steer_the_terminal(write):
    done = files.run("trace", write("held = '\x1b[2J' * (4 << 20)"))
    assert "\\x1b[2J" in done.stdout
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent.py", "Cannot read the script"),
        (".", "is a folder"),
        ("model.pth", "is not a Python script"),
        ("train.ipynb", "is a notebook"),
        ("python", "Leave out `python`"),
    ],
)
def test_what_is_not_a_script_is_refused(write, name, words):
    files.save(files.weights(), "model.pth")
    with pytest.raises(ckptscope.CkptscopeError, match=words):
        ckptscope.trace(name)


TRAINS = """
    import os
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch
    from torch import nn
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
            self.head = nn.LazyLinear(self.body(torch.ones(4)).numel())
        def forward(self, x):
            self.latest = self.body(x)
            return self.head(self.latest)
    model = Net()
    nn.Flatten()(torch.ones(1, 2))
    model.head(torch.ones(4))
    torch.__future__.set_swap_module_params_on_conversion(True)
    model.load_state_dict(model.double().state_dict())
    print("threads", torch.get_num_threads(), "dynamo", "torch._dynamo" in __import__("sys").modules)
    try:
        model(torch.ones(4).double()).sum().backward()
        print("trained")
    finally:
        open("saved", "w").close()
"""


def test_it_stops_at_the_first_real_forward_pass_and_runs_no_handler(write, tmp_path):
    trace, printed = traced(write(TRAINS))
    assert (trace.status, trace.stopped_at_forward, trace.line) == ("done", True, 20)
    assert printed == "threads 1 dynamo False\n"
    assert not (tmp_path / "saved").exists()
    assert [model.name for model in trace.models] == ["Net"]
    assert trace.findings == ()
    assert trace.notes == ()


def test_a_flag_runs_to_the_end(write, tmp_path):
    done = files.run("trace", "--to-end", write(TRAINS))
    assert "Ran to the end." in done.stdout
    assert "No findings." in done.stdout
    assert "trained" in done.stderr
    assert (tmp_path / "saved").exists()


def test_a_script_with_no_function_of_its_own_is_judged_and_stopped(write, accelerator):
    files.save({"weight": torch.ones(512, 512)}, "weights.pth", accelerator)
    source = """
        import torch
        from torch import nn
        model = nn.Linear(512, 512, bias=False)
        state = torch.load("weights.pth")
        model.load_state_dict(state)
        import csv
        model(torch.ones(512))
    """
    trace, _ = traced(write(source))
    assert trace.stopped_at_forward
    found = {(finding.code, finding.line, finding.bytes) for finding in trace.findings}
    assert found == {("round-trip", 4, MIB), ("dict-kept", 4, MIB), ("model-on-host", 5, MIB)}


def test_a_dict_that_ends_with_the_function_that_built_the_model_is_not_kept(write, accelerator):
    files.save({"weight": torch.ones(512, 512)}, "weights.pth", accelerator)
    source = f"""
        import torch
        def build():
            model = torch.nn.Linear(512, 512, bias=False).to("{accelerator}")
            state = torch.load("weights.pth")
            model.load_state_dict(state)
            return model
        model = build()
        del model
    """
    trace, _ = traced(write(source))
    assert [(finding.code, finding.line) for finding in trace.findings] == [("double-copy", 4)]


def test_a_snippet_has_path_and_device_and_becomes_a_row(write, accelerator):
    path = str(files.save(files.big_weights(2, mib=4), "weights.pth"))
    text = "print('hello')\nstate = torch.load(path, map_location=device)\nmapped = torch.load(path, mmap=True)\n"
    text += "total = [tensor.sum() for tensor in mapped.values()]"
    events = []
    options = TraceOptions(text=text, path=path, device=accelerator, files=(path,))
    trace = run_trace(options, Job(events.append), position=3)
    assert codec.decode(ckptscope.Trace, json.loads(json.dumps(codec.encode(trace)))) == trace
    run = as_run(trace)
    assert events[-1] == ckptscope.RunUpdate(3, run, restarted=True)
    assert "".join(event.text for event in events if isinstance(event, ScriptOutput)) == "hello\n"
    assert run.host_to_device_bytes == run.peak_device_bytes == 8 * MIB
    assert run.state_dict_device == "cpu"
    assert run.cache == "warm"
    assert run.start_seconds is not None
    steps = {step.name: step for step in run.steps}
    assert steps["line 2"].state_dict_device == accelerator
    if system.LINUX:
        assert steps["line 3"].read_bytes < MIB
        assert steps["line 4"].read_bytes >= 7 * MIB


@pytest.mark.parametrize(
    ("written", "corrected"),
    [
        ("s = torch.load(p, 'cuda')", 's = torch.load(p, "cpu")'),
        (
            "s = th.load('é.pt', weights_only=True)  # é",
            "s = th.load('é.pt', weights_only=True, map_location=\"cpu\")  # é",
        ),
        ("s = torch.load(json.load(f)['p'])", "s = torch.load(json.load(f)['p'], map_location=\"cpu\")"),
        ("for k, v in torch.load(p).items():", 'for k, v in torch.load(p, map_location="cpu").items():'),
        ("return torch.load(p, map_location=lambda s, _: s.cuda())", 'return torch.load(p, map_location="cpu")'),
        ("s = ckptscope.load(p, device=gpu)", 's = ckptscope.load(p, device="cpu")'),
        ("m, _ = clip.load(name, device=gpu)", 'm, _ = clip.load(name, device="cpu")'),
        ("s = load_state_dict_from_url(url, cache)", 's = load_state_dict_from_url(url, cache, map_location="cpu")'),
        (
            "s = torch.load(p, 'cpu') if small else torch.load(p)",
            "s = torch.load(p, 'cpu') if small else torch.load(p, map_location=\"cpu\")",
        ),
        ("m = torch.hub.load(repository, 'resnet')", None),
        ("s = checkpointer.load(p)", None),
        ("s = ckptscope.load(p, device_map=plan)", None),
        ("s = torch.load(*arguments)", None),
        ("s = torch.load(p, **options)", None),
        ("s = helper.restore(p)", None),
        ("elif (", None),
    ],
)
def test_a_loaders_device_is_corrected_in_place(written, corrected):
    assert Code(written).loading_to("cpu") == corrected


def test_a_wrapped_model_goes_by_its_own_name():
    assert name_of(torch.nn.DataParallel(torch.nn.Linear(1, 1))) == "Linear"
    assert name_of(torch.nn.Sequential(torch.nn.Linear(1, 1))) == "Sequential"


def test_a_moved_parameter_is_turned_inside_out():
    written = "self.w = nn.Parameter(a * b, requires_grad=False).cuda().half()"
    assert (
        Code(written).with_parameter_outermost() == "self.w = nn.Parameter((a * b).cuda().half(), requires_grad=False)"
    )


def test_a_scaled_parameter_is_turned_inside_out():
    written = "self.w = nn.Parameter(torch.randn(4)) * 0.02"
    assert Code(written).with_parameter_outermost() == "self.w = nn.Parameter(torch.randn(4) * 0.02)"


def test_a_lines_last_change_is_in_the_curve_however_soon_it_follows_the_others(write, accelerator):
    source = f"""
        import torch
        layers = [torch.nn.Linear(512, 512, bias=False) for _ in range(12)]
        layers = [layer.to("{accelerator}") for layer in layers]
        more = torch.empty(1 << 20, dtype=torch.uint8, device="{accelerator}")
    """
    trace, _ = traced(write(source))
    so_far = {sample.allocated for sample in trace.samples if sample.time <= step_at(trace, 3).end}
    assert so_far >= {count * MIB for count in range(1, 13)}


@pytest.mark.skipif(not system.LINUX, reason="only there are mapped pages watched within a line")
def test_a_file_that_one_line_maps_and_unmaps_counts_as_read(write):
    files.save(files.big_weights(4, mib=4), "weights.pth")
    source = """
        import torch
        halves = [tensor.half() for tensor in torch.load("weights.pth", mmap=True).values()]
        again = [tensor.clone() for tensor in halves]
    """
    trace, _ = traced(write(source))
    # The pages of torch's own code that the line first uses count too.
    assert 15 * MIB < step_at(trace, 2).read_bytes < 28 * MIB
    assert step_at(trace, 3).read_bytes < MIB
