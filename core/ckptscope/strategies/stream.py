"""Our own loader fills a model that was built on the device, so ties and unsaved buffers survive."""

from __future__ import annotations

from ckptscope.loading.steps import (
    CKPTSCOPE,
    Effect,
    NotApplicable,
    Setting,
    Step,
    build,
    build_empty,
    require_state_dict,
)

ORDER = 80
NAME = "stream"
TITLE = "Stream into the model"
EXPLANATION = "ckptscope reads the file straight into the model, with no dict in between."


def steps(setting: Setting) -> list[Step]:
    require_state_dict(setting)
    if setting.needs_load_state_dict:
        raise NotApplicable(setting.needs_load_state_dict)
    arguments = ["path", "into=model"]
    effects = [Effect("stream", setting.device)]
    # Built on the device, a model would first take its full size there.
    is_placed_by_load = bool(setting.device_map or setting.dtype)
    if is_placed_by_load:
        arguments.append("device_map=device_map" if setting.device_map else "device_map=device")
        effects.insert(0, Effect("place", setting.device))
    if setting.prefix:
        arguments.append(f"prefix={setting.prefix!r}")
    if not setting.strict or setting.leaves_keys_out:
        arguments.append("strict=False")
    line = f"state = ckptscope.load({', '.join(arguments)})"
    fill = Step("ckptscope.load", line, tuple(effects), imports=(CKPTSCOPE,))
    return [*(build_empty(setting) if is_placed_by_load else build(setting, setting.device)), fill]
