"""The mistakes that a trace finds, and the good code that it leaves alone.

Starting torch takes seconds, so one script runs every case, each from a file of its own.
"""

import os
import re
from pathlib import Path

import pytest
import torch

import ckptscope
from support import native, scripts
from support.scripts import WEIGHTS

CASES = {**scripts.WRONG, **scripts.WRONG_ON_CUDA, **scripts.RIGHT}
STYLES = {"module": scripts.at_module_level, "main": scripts.inside_main}


class Traced:
    def __init__(self, folder, kind):
        self.folder, self.kind = folder, kind
        self.device, self.other = f"{kind}:0", f"{kind}:1"
        self.has_two = kind == "twin" or torch.cuda.device_count() > 1
        scripts.write_checkpoints(folder, self.device)
        lines = []
        for case in filter(self.can_run, CASES):
            for style, write in STYLES.items():
                (folder / f"{case}_{style}.py").write_text(write(CASES[case]))
            lines += [f"import {case}_module, {case}_main", f"{case}_main.main()"]
        (folder / "cases.py").write_text("\n".join(lines))
        self.trace = ckptscope.trace("cases.py")
        assert self.trace.status == "done", self.trace.details

    def can_run(self, case):
        return (self.kind == "cuda" or case not in scripts.WRONG_ON_CUDA) and (
            self.has_two or not re.search(r"\bother\b", CASES[case])
        )

    def findings(self, case, style="module"):
        if not self.can_run(case):
            pytest.skip("not on these devices")
        return [finding for finding in self.trace.findings if Path(finding.file).stem == f"{case}_{style}"]

    def step(self, case, style, code):
        [step] = [s for s in self.trace.steps if Path(s.file).stem == f"{case}_{style}" and code in s.code]
        return step


@pytest.fixture(scope="module", params=["twin", pytest.param("cuda", marks=pytest.mark.gpu)])
def traced(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "twin":
            if reason := native.why_no_second_device():
                pytest.skip(reason)
            patch.setenv("PYTHONPATH", str(native.second_device_path()), prepend=os.pathsep)
        elif not torch.cuda.is_available():
            pytest.skip("no CUDA device")
        folder = tmp_path_factory.mktemp("cases")
        patch.chdir(folder)
        patch.delenv("CKPTSCOPE_PYTHON", raising=False)
        patch.setenv("GPUS", f"{request.param}:0,{request.param}:1")
        return Traced(folder, request.param)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("case", CASES)
def test_each_line_gets_its_findings_and_no_others(traced, case, style):
    found = {(finding.code, finding.line) for finding in traced.findings(case, style)}
    assert found == scripts.marks(STYLES[style](CASES[case]))


def test_nothing_else_is_found_or_left_unexamined(traced):
    assert not [finding for finding in traced.trace.findings if Path(finding.file).stem in ("cases", "common")]
    assert traced.trace.notes == ()


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("case", [case for case in CASES if case not in (*scripts.RIGHT, "unregistered")])
def test_a_finding_counts_the_bytes_concerned(traced, case, style):
    for finding in traced.findings(case, style):
        expected = 2 * WEIGHTS if case == "optimizer_state_kept" else WEIGHTS
        # A checkpoint for resuming also holds the generator's state, and Adam's counts.
        assert expected <= finding.bytes < expected + 8192, finding.code


@pytest.mark.parametrize("style", STYLES)
def test_each_line_has_its_own_copies_and_memory(traced, style):
    load, fill, free, move = (traced.step("round_trip", style, code) for code in ("h.load", "load_st", "del ", ".to("))
    assert [step.host_to_device_bytes for step in (load, fill, free, move)] == [WEIGHTS, 0, 0, WEIGHTS]
    assert [step.device_to_host_bytes for step in (load, fill, free, move)] == [0, WEIGHTS, 0, 0]
    changes = [step.devices[traced.device].change_bytes for step in (load, fill, free, move)]
    assert changes == [WEIGHTS, 0, -WEIGHTS, WEIGHTS]
    assert load.read_bytes >= WEIGHTS
    assert load.state_dict_device == traced.device
    assert fill.model_device == "cpu"
    assert move.model_device == traced.device


def test_each_device_has_its_own_figures(traced):
    traced.findings("on_two_gpus")
    step = traced.step("on_two_gpus", "module", "layer.to")
    assert {name: each.change_bytes for name, each in step.devices.items()} == {
        traced.device: WEIGHTS // 2,
        traced.other: WEIGHTS // 2,
    }


def test_a_loop_is_one_step(traced):
    assert traced.step("shard_by_shard", "main", "load_state_dict").host_to_device_bytes == WEIGHTS


@pytest.mark.parametrize(
    ("case", "code", "corrected"),
    [
        ("round_trip", "round-trip", 'state = torch.load(GPU, map_location="cpu")'),
        ("round_trip_in_one_line", "round-trip", 'model.load_state_dict(torch.load(HOST, map_location="cpu"))'),
        ("round_trip_of_each_item", "round-trip", 'each for key, each in torch.load(HOST, map_location="cpu")'),
        ("model_on_host", "model-on-host", 'net.to("{device}")'),
        ("model_on_host_after_moving_the_dict", "round-trip", "{{name: tensor for name, tensor in state.items()}}"),
        ("double_copy", "double-copy", 'HOST,\n    map_location="cpu",\n)'),
        ("double_copy_though_assigned", "double-copy", 'with torch.device("meta"):'),
        ("dict_kept", "dict-kept", "del checkpoint"),
        ("other_device", "other-device", 'torch.load(GPU, map_location="cpu")'),
        ("other_device_for_a_whole_model", "other-device", 'weights_only=False, map_location="{other}")'),
        ("dict_kept_by_a_trainer", "dict-kept", "del self.saved"),
        ("safetensors_by_device_number", "dict-kept", "\ndel state"),
        ("safetensors_into_a_host_model", "round-trip", 'load_model(model, SAFE, device="cpu")'),
        ("safetensors_twice", "double-copy", 'state = load_file(SAFE, device="cpu")'),
    ],
)
def test_the_advice_is_the_users_own_line_corrected(traced, case, code, corrected):
    [finding] = [finding for finding in traced.findings(case) if finding.code == code]
    assert corrected.format(device=traced.device, other=traced.other) in finding.corrected
    assert finding.advice.endswith(finding.corrected.splitlines()[-1])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("case", "freeing"),
    [
        ("dict_kept", "del checkpoint"),
        ("dict_kept_by_a_part", "del checkpoint, weights"),
        ("dict_kept_by_the_caller", "del weights"),
        ("dict_kept_beside_an_epoch", "del saved"),
    ],
)
def test_the_advice_frees_the_variables_that_hold_the_dict(traced, case, freeing, style):
    [finding] = [finding for finding in traced.findings(case, style) if finding.code == "dict-kept"]
    assert finding.corrected.splitlines()[-1] == freeing


def test_unregistered_tensors_have_their_sizes_and_cures(traced):
    found = {finding.corrected.partition("  #")[0]: finding.bytes for finding in traced.findings("unregistered")}
    assert found == {
        "self.gate = nn.Parameter(torch.zeros(256).to(device))": 1024,
        'self.register_buffer("mask", torch.ones(64))': 256,
        "self.blocks = torch.nn.ModuleList([])": 256,
    }
