"""The real Trainer and accelerate resume from a remapped folder."""

import pytest
import torch

import ckptscope
from support import files
from support.hf_folders import save_model

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")


def as_if_trained_on_a_gpu(path):
    files.save(torch.load(path), path, "cuda:0")


def train(start, output, resume=None):
    """Returns the weights after four steps. Dropout makes them depend on the RNG state too."""
    tokens = torch.randint(96, (16, 8), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        output,
        max_steps=4,
        save_steps=2,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(start)
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in tokens])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return model.state_dict()


def test_a_trainer_resumes_from_a_remapped_folder_to_the_same_weights(tmp_path):
    start = save_model(tmp_path / "start", attention_dropout=0.5)
    expected = train(start, tmp_path / "run")
    folder, copy = tmp_path / "run" / "checkpoint-2", tmp_path / "copy"
    assert not ckptscope.check(folder, on="cpu").findings
    as_if_trained_on_a_gpu(folder / "optimizer.pt")
    assert [found.code for found in ckptscope.check(folder, on="cpu").findings] == ["device-missing"]

    ckptscope.remap(folder, copy, "cpu", verify=True)

    assert files.tags_of(copy / "optimizer.pt") == {"cpu"}
    files.assert_same(train(start, tmp_path / "resumed", copy), expected)


@pytest.mark.parametrize("safe", [True, False])
def test_accelerate_resumes_two_models_from_a_remapped_folder(tmp_path, safe):
    def prepared():
        accelerator = accelerate.Accelerator(cpu=True)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters())
        accelerator.prepare(*model, optimizer)
        return accelerator, model, optimizer

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.randn(4)).sum().backward()
        optimizer.step()
        return model.state_dict()

    accelerator, *training = prepared()
    step(*training)
    folder = accelerator.save_state(tmp_path / "state", safe_serialization=safe)
    expected = step(*training)
    assert not ckptscope.check(folder, on="cpu").findings
    for path in folder.glob("*.bin"):
        as_if_trained_on_a_gpu(path)
    assert "model" in {each.role for each in ckptscope.info(folder).companions}

    ckptscope.remap(folder, tmp_path / "copy", "cpu")

    assert {tag for path in (tmp_path / "copy").glob("*.bin") for tag in files.tags_of(path)} == {"cpu"}
    accelerator, *training = prepared()
    accelerator.load_state(tmp_path / "copy")
    files.assert_same(step(*training), expected)
