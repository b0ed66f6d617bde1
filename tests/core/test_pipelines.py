"""Pipelines that the real diffusers wrote."""

import shutil

import pytest
import torch

import ckptscope
from ckptscope.errors import CkptscopeError
from support import files
from support.training_folders import contents

diffusers = pytest.importorskip("diffusers")


@pytest.fixture
def pipeline():
    unet = diffusers.UNet2DModel(
        sample_size=4,
        block_out_channels=(4,),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    vqvae = diffusers.VQModel(block_out_channels=(4,), norm_num_groups=2, num_vq_embeddings=4)
    return diffusers.LDMPipeline(vqvae, unet, diffusers.DDIMScheduler())


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "pipeline"


def state_of(pipeline):
    states = {name: getattr(pipeline, name).state_dict() for name in ("unet", "vqvae")}
    return {f"{name}.{key}": tensor for name, state in states.items() for key, tensor in state.items()}


@pytest.mark.parametrize(
    "options",
    [{}, {"variant": "fp16"}, {"variant": "fp16", "max_shard_size": "2KB"}, {"safe_serialization": False}],
    ids=str,
)
def test_a_pipeline_opens_by_component(pipeline, folder, options):
    pipeline.save_pretrained(folder, **options)
    expected = state_of(pipeline)
    info = ckptscope.info(folder / "model_index.json")
    assert info.components == ("unet", "vqvae")
    assert info.parameters == sum(tensor.numel() for tensor in expected.values())
    assert not info.companions
    files.assert_same(dict(sorted(ckptscope.load(folder).items())), dict(sorted(expected.items())))
    assert not ckptscope.check(folder, on="cpu").findings
    assert len(ckptscope.info(folder / "unet").tensors) == len(pipeline.unet.state_dict())


def test_a_variant_is_not_counted_twice(pipeline, folder):
    pipeline.save_pretrained(folder)
    pipeline.to(torch.float16).save_pretrained(folder, variant="fp16")
    info = ckptscope.info(folder)
    assert {tensor.dtype for tensor in info.tensors} == {"float32"}
    assert info.parameters == sum(tensor.numel() for tensor in state_of(pipeline).values())
    assert [each.role for each in info.companions] == ["variant", "variant"]


def test_diffusers_loads_a_remapped_pipeline(pipeline, folder, tmp_path):
    with files.tagged("cuda:0"):
        pipeline.save_pretrained(folder, safe_serialization=False)
        pipeline.save_pretrained(folder, safe_serialization=False, variant="ema")
    copy = tmp_path / "copy"
    ckptscope.remap(folder, copy, "cpu", verify=True)
    assert contents(copy).keys() == contents(folder).keys()
    assert {tag for path in copy.rglob("*.bin") for tag in files.tags_of(path)} == {"cpu"}
    files.assert_same(state_of(diffusers.LDMPipeline.from_pretrained(copy)), state_of(pipeline))


def test_a_missing_component(pipeline, folder):
    pipeline.save_pretrained(folder)
    shutil.rmtree(folder / "vqvae")
    [found] = ckptscope.check(folder, on="cpu").findings
    assert (found.code, found.keys) == ("missing-component", ("vqvae",))
    shutil.rmtree(folder / "unet")
    with pytest.raises(CkptscopeError, match="No component"):
        ckptscope.info(folder)


def test_diffusers_loads_an_exported_pipeline_and_one_component(pipeline, folder, tmp_path):
    pipeline.save_pretrained(folder, safe_serialization=False, variant="ema")
    ckptscope.export(folder, tmp_path / "whole", format="huggingface", max_shard_size="4KB")
    files.assert_same(state_of(diffusers.LDMPipeline.from_pretrained(tmp_path / "whole")), state_of(pipeline))
    ckptscope.export(folder, tmp_path / "unet", format="huggingface", select="unet")
    files.assert_same(diffusers.UNet2DModel.from_pretrained(tmp_path / "unet").state_dict(), pipeline.unet.state_dict())
