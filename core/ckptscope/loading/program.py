"""Turns a strategy's steps into the request that a worker runs."""

from __future__ import annotations

from ckptscope.loading.plan import Candidate, LoadPlan
from ckptscope.loading.steps import CKPTSCOPE, READ_WEIGHTS, START_DEVICE, imports_of
from ckptscope.model.devices import canonical, gpus_of
from ckptscope.worker.messages import Block, Guard, Measure, Program, Weights


def _guard(plan: LoadPlan) -> Guard:
    setting = plan.setting
    if setting.loader == "jit":
        return "trusted-script" if setting.trusted else "checked-script"
    if setting.trusted:
        return "trusted"
    if not setting.stand_ins:
        return "weights-only"
    return "stand-ins-in-pickle" if plan.checkpoint.container.loader == "pickle" else "stand-ins"


def measure_request(plan: LoadPlan, candidate: Candidate) -> Measure:
    """All that a worker needs to run `candidate`, of whose strategy it knows nothing."""
    setting = plan.setting
    folder = setting.pretrained.folder if setting.pretrained else ""
    program = Program(
        # Any step may count on `ckptscope`, which a worker has imported anyway.
        imports=tuple(dict.fromkeys([CKPTSCOPE, *imports_of(candidate.steps)])),
        variables={"path": setting.path, "shards": setting.shards, "folder": folder, **setting.target_variable},
        steps=tuple(Block(step.name, step.code) for step in (*candidate.steps, READ_WEIGHTS)),
        device_start=Block(START_DEVICE.name, START_DEVICE.code),
    )
    weights = Weights(
        path=setting.path,
        alone=plan.checkpoint.alone,
        select=setting.select,
        wrapper=plan.wrapper,
        renames=plan.match.renames,
    )
    loads_as_saved = any(effect.place == "saved" for effect in candidate.effects)
    is_configs_model = bool(plan.model and plan.model.pretrained)
    return Measure(
        program=program,
        weights=weights,
        model=plan.model,
        pretrained=setting.pretrained if candidate.does("pretrained") or is_configs_model else None,
        guard=_guard(plan),
        strict=setting.strict,
        devices=gpus_of(setting.device),
        devices_if_present=tuple(map(canonical, setting.saved_devices)) if loads_as_saved else (),
    )
