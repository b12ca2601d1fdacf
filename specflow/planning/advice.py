"""Tell the user what to change when a run needs more GPU memory or disk than there is.

A change to training is suggested only after the estimate has been made again with it, and fits.
"""

import math

from specflow.base.errors import UserError
from specflow.base.hardware import gpus
from specflow.flow.nodes import this_node
from specflow.flow.plan import Plan, Step
from specflow.generation.disk import override_to_fit
from specflow.generation.workload import Workload
from specflow.planning.config import Device
from specflow.planning.costs import weight_bytes
from specflow.planning.estimates import Estimate, estimate_train
from specflow.stages import Evaluate, Generate, Prepare, Train

_Change = dict[str, dict[str, object]]  # new settings by group, as in {"trainer": {"devices": 2}}
_ACCUMULATE_CHOICES = [2**power for power in range(1, 9)]
_WEIGHTS_SHARE = 0.8  # of each GPU, when the target is spread over several


def memory_problem(step: Step, estimate: Estimate, workload: Workload | None, gpu: Device) -> str:
    """Write the message for a stage that does not fit on a GPU, with a way to make it fit."""
    stage = step.stage
    assert isinstance(stage, Prepare | Generate | Train | Evaluate)
    if isinstance(stage, Train):
        assert workload
        fix = _training_fix(stage, workload, gpu)
    else:
        fix = _target_fix(stage, gpu)
    return (
        f"{step.name} needs about {estimate.least_gpu_memory_gb:.0f} GB on a GPU, and the "
        f"{gpu.name} has {gpu.memory_gb:.0f}. {fix} To try all the same, raise plan.memory_gb."
    )


def disk_fixes(
    step: Step, plan: Plan, workload: Workload, gpu: Device, available_bytes: float
) -> list[str]:
    """List overrides with which a `generate` stage fits the disk, and training fits its GPUs."""
    stage = step.stage
    assert isinstance(stage, Generate)
    fixes = []
    dependents = [other.stage for other in plan.values() if step.name in other.needs.values()]
    trainers = [dependent for dependent in dependents if isinstance(dependent, Train)]
    online: _Change = {"generate": {"mode": "online"}}
    if stage.generate.mode != "online" and all(
        _fits(trainer, online, workload, gpu) for trainer in trainers
    ):
        fixes.append("generate.mode=online, which stores no hidden states")
    bytes_per_row = stage.bytes_per_token() * workload.most.tokens / workload.rows
    if fix := override_to_fit(stage.generate, bytes_per_row, available_bytes):
        fixes.append(fix)
    return fixes


def _target_fix(stage: Prepare | Generate | Evaluate, gpu: Device) -> str:
    """Say how to spread the target over enough GPUs."""
    if isinstance(stage, Evaluate):
        in_vllm = stage.engine.name == "vllm"
    else:
        in_vllm = stage.generate.backend == "vllm"
    gpus_filled = weight_bytes(stage.target, in_vllm) / (_WEIGHTS_SHARE * gpu.memory_gb * 1e9)
    # A power of two, because vLLM has to share the attention heads out evenly.
    gpu_count = 2 ** max(math.ceil(math.log2(gpus_filled)), 1)
    if in_vllm:
        override = f"++target.vllm_args.tensor_parallel_size={gpu_count}"
    else:
        override = "target.device_map=auto"
    if gpu_count > len(gpus()):
        return f"Use a larger GPU, or {gpu_count} of these with {override}."
    return f"Use {override}."


def _training_fix(stage: Train, workload: Workload, gpu: Device) -> str:
    """Find the least drastic change with which training fits.

    Each layout is tried as it is, and then with more and more gradient accumulation.
    """
    layouts: list[_Change] = [{}]
    if len(gpus()) > 1:
        fsdp: _Change = {"trainer": {"strategy": "fsdp"}}
        layouts += [fsdp, fsdp | {"generate": {"online_devices": len(gpus()) // 2}}]
    layouts.append({"generate": {"mode": "stored"}})

    passes = stage.trainer.passes(stage.train.batch_tokens, len(gpus()) * this_node().count)
    accumulations: list[dict[str, object]] = [{}]
    accumulations += [{"accumulate": count} for count in _ACCUMULATE_CHOICES if count > passes]
    for layout in layouts:
        for accumulation in accumulations:
            change = layout | {"trainer": layout.get("trainer", {}) | accumulation}
            if _fits(stage, change, workload, gpu):
                return f"Use {_as_overrides(stage, change)}."
    return "Use larger GPUs, a smaller draft, or a lower data.max_length."


def _fits(stage: Train, change: _Change, workload: Workload, gpu: Device) -> bool:
    changed_groups = {
        group: getattr(stage, group).model_copy(update=values) for group, values in change.items()
    }
    try:
        estimate = estimate_train(stage.model_copy(update=changed_groups), workload, gpu)
    except UserError:  # the changed settings do not go together
        return False
    return estimate.least_gpu_memory_gb <= gpu.memory_gb


def _as_overrides(stage: Train, change: _Change) -> str:
    """Write a change as the user would type it, leaving out what is already set."""
    return " ".join(
        f"{group}.{name}={value}"
        for group, values in change.items()
        for name, value in values.items()
        if getattr(getattr(stage, group), name) != value
    )
