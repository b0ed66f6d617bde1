"""transformers builds the model of the folder's config, and loads the weights straight to where they belong."""

from __future__ import annotations

from ckptscope.loading.steps import TORCH, TRANSFORMERS, Effect, NotApplicable, Setting, Step

ORDER = 90
NAME = "from-pretrained"
TITLE = "from_pretrained"
EXPLANATION = "transformers builds the model with no memory, converts the keys, and puts each weight in its place."
NEEDS_CONFIG = True


def steps(setting: Setting) -> list[Step]:
    pretrained = setting.pretrained
    if pretrained is None or setting.no_pretrained:
        raise NotApplicable(setting.no_pretrained)
    if setting.device != "cpu" and not pretrained.has_accelerate:
        raise NotApplicable(
            "Its device_map needs accelerate; install that beside transformers (pip install accelerate)."
        )
    arguments = ["folder", f"{pretrained.dtype_keyword}=torch.{pretrained.dtype}"]
    if setting.device_map:
        arguments.append("device_map=device_map")
    elif pretrained.has_accelerate:
        arguments.append("device_map=device")
    arguments += pretrained.arguments
    if pretrained.runs_own_code:
        arguments.append("trust_remote_code=True")
    line = f"model = transformers.{pretrained.loader}.from_pretrained(\n    {', '.join(arguments)}\n)"
    effect = Effect("pretrained", setting.device, mapped=not setting.no_mmap or setting.loader == "safetensors")
    return [Step("from_pretrained", line, (effect,), imports=(TORCH, TRANSFORMERS))]
