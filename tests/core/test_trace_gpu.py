"""Real frameworks, and a GPU that runs out, under `ckptscope trace`."""

import textwrap
from pathlib import Path

import pytest
import torch

import ckptscope
from support import scripts
from support.files import MIB
from support.scripts import WEIGHTS

pytestmark = pytest.mark.gpu

# It trains on the CPU first, for a checkpoint that Lightning itself wrote.
RESUMES = """
    import lightning, torch
    from torch import nn
    from torch.utils.data import DataLoader

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(512, 512, bias=False)
            self.example_input_array = torch.ones(1, 512)
        def training_step(self, batch, index):
            return self.net.weight.sum()  # Emulated CUDA has no cuBLAS.
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    data = DataLoader(torch.ones(4, 512), batch_size=2)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    first = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
    first.fit(Lit(), data)
    first.save_checkpoint("last.ckpt")
    second = lightning.Trainer(accelerator="cuda", devices=1, max_epochs=2, **quiet)
    second.fit(Lit(), data, ckpt_path="last.ckpt")
    print("steps", second.global_step)
"""

PRETRAINED = """
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4, vocab_size=1024)
    AutoModelForCausalLM.from_config(LlamaConfig(**sizes)).save_pretrained("tiny")
    placed = AutoModelForCausalLM.from_pretrained("tiny", device_map="cuda:0")
    moved = AutoModelForCausalLM.from_pretrained("tiny").to("cuda:0")
    print(sum(parameter.nbytes for parameter in placed.parameters()))
"""


@pytest.fixture
def trace(cuda, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUS", "cuda:0,cuda:1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("USE_HUB_KERNELS", "0")

    def run(source, **options):
        Path("script.py").write_text(textwrap.dedent(source))
        printed = []
        result = ckptscope.trace("script.py", on_output=printed.append, **options)
        run.printed = "".join(printed)
        return result

    return run


def step_with(trace, code):
    [step] = [step for step in trace.steps if code in step.code]
    return step


def test_a_lightning_resume_traces_to_the_end(trace):
    pytest.importorskip("lightning")
    result = trace(RESUMES, to_end=True)
    assert result.status == "done", result.details
    assert "steps 4" in trace.printed
    # The weights and Adam's two averages, and then some small batches.
    assert 3 * MIB <= step_with(result, "ckpt_path").host_to_device_bytes < 3.1 * MIB
    assert result.findings == ()
    assert result.notes == ()


def test_from_pretrained_traces_to_the_end(trace):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    result = trace(PRETRAINED)
    assert result.status == "done", result.details
    weights = int(trace.printed.split()[-1])
    for code in ("placed =", "moved ="):
        step = step_with(result, code)
        assert step.host_to_device_bytes == pytest.approx(weights, rel=0.001)
        assert step.model_device == "cuda:0"
    assert {Path(step.file).name for step in result.steps} == {"script.py"}
    assert result.import_seconds > 0
    assert result.findings == ()
    assert result.notes == ()


def leaving_room_for(size):
    total = torch.cuda.get_device_properties(0).total_memory
    return f"torch.cuda.set_per_process_memory_fraction({size / total}, 0)"


@pytest.mark.parametrize(
    ("room", "body"),
    [
        (
            6 * MIB,
            """
            model = Net().to(device)
            state = torch.load(GPU)  # ! double-copy
            """,
        ),
        (
            10 * MIB,
            """
            model = Net().to(device)
            state = torch.load(GPU)  # ! double-copy dict-kept
            model.load_state_dict(state)
            batches = [torch.empty(1 << 18, device=device) for _ in range(4)]
            """,
        ),
    ],
    ids=["in the load", "after the load"],
)
def test_running_out_of_gpu_memory_is_explained(trace, tmp_path, room, body):
    scripts.write_checkpoints(tmp_path, "cuda:0")
    source = scripts.inside_main(body) + f"{leaving_room_for(room + MIB)}\nmain()"
    result = trace(source)
    assert result.status == "failed"
    assert result.message.startswith(f"Ran out of memory at line {2 + len(body.strip().splitlines())}.")
    assert {(finding.code, finding.line) for finding in result.findings} == scripts.marks(source)
    assert WEIGHTS < result.peak_device_bytes <= room


def test_a_training_script_is_judged_at_its_first_forward_pass_and_starts_only_its_own_gpu(trace, tmp_path, emulated):
    scripts.write_checkpoints(tmp_path, "cuda:1")
    body = """
        model = Net().to(other)
        state = torch.load(GPU)  # ! double-copy dict-kept
        model.load_state_dict(state)
        while True:
            model(torch.empty(512, device=other))
    """
    source = scripts.inside_main(body) + "main()"
    result = trace(source)
    assert result.stopped_at_forward
    assert {(finding.code, finding.line) for finding in result.findings} == scripts.marks(source)
    assert list(result.devices) == ["cuda:1"]
    assert emulated() == {"cuda:1"}
