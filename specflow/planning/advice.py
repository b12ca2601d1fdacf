"""What to change when a run needs more GPU memory or disk than there is."""

import math

from specflow.base.errors import UserError
from specflow.base.hardware import gpus
from specflow.flow.nodes import this_node
from specflow.flow.plan import Plan, Step
from specflow.generation.disk import way_to_fit
from specflow.generation.workload import Workload
from specflow.planning.config import Device
from specflow.planning.costs import weight_bytes
from specflow.planning.estimates import Estimate, estimate_train
from specflow.stages import Evaluate, Generate, Prepare, Train

_Change = dict[str, dict[str, object]]  # new settings, by group
_PASSES = [2**power for power in range(1, 9)]
_WEIGHTS_SHARE = 0.8  # of each GPU, when the target is spread over several


def on_memory(step: Step, estimate: Estimate, workload: Workload | None, gpu: Device) -> str:
    stage = step.stage
    assert isinstance(stage, Prepare | Generate | Train | Evaluate)
    if isinstance(stage, Train):
        assert workload
        fix = _for_training(stage, workload, gpu)
    else:
        fix = _spread(stage, gpu)
    return (
        f"{step.name} needs about {estimate.least_gpu_memory_gb:.0f} GB on a GPU, and the "
        f"{gpu.name} has {gpu.memory_gb:.0f}. {fix} To try all the same, raise plan.memory_gb."
    )


def on_disk(step: Step, plan: Plan, workload: Workload, gpu: Device, room: float) -> list[str]:
    """Overrides with which a `generate` stage takes less than `room` bytes, and training fits."""
    stage, fixes = step.stage, []
    assert isinstance(stage, Generate)
    readers = [other.stage for other in plan.values() if step.name in other.needs.values()]
    online: _Change = {"generate": {"mode": "online"}}
    if stage.generate.mode != "online" and all(
        _fits(reader, online, workload, gpu) for reader in readers if isinstance(reader, Train)
    ):
        fixes.append("generate.mode=online, which stores no hidden states")
    bytes_per_row = stage.bytes_per_token() * workload.most.tokens / workload.rows
    if fix := way_to_fit(stage.generate, bytes_per_row, room):
        fixes.append(fix)
    return fixes


def _spread(stage: Prepare | Generate | Evaluate, gpu: Device) -> str:
    if isinstance(stage, Evaluate):
        in_vllm = stage.engine.name == "vllm"
    else:
        in_vllm = stage.generate.backend == "vllm"
    share = weight_bytes(stage.target, in_vllm) / (_WEIGHTS_SHARE * gpu.memory_gb * 1e9)
    count = 2 ** max(math.ceil(math.log2(share)), 1)  # vLLM shares the heads out evenly
    setting = (
        f"++target.vllm_args.tensor_parallel_size={count}" if in_vllm else "target.device_map=auto"
    )
    if count > len(gpus()):
        return f"Use a larger GPU, or {count} of these with {setting}."
    return f"Use {setting}."


def _for_training(stage: Train, workload: Workload, gpu: Device) -> str:
    """The least drastic change that the same estimate accepts."""
    changes: list[_Change] = [{}]
    if len(gpus()) > 1:
        changes.append({"trainer": {"strategy": "fsdp"}})
        changes.append(changes[-1] | {"generate": {"online_devices": len(gpus()) // 2}})
    changes.append({"generate": {"mode": "stored"}})
    for change in changes:
        passes = stage.trainer.passes(stage.train.batch_tokens, len(gpus()) * this_node().count)
        for count in [None, *(count for count in _PASSES if count > passes)]:
            trainer = change.get("trainer", {}) | ({"accumulate": count} if count else {})
            candidate = change | {"trainer": trainer}
            if _fits(stage, candidate, workload, gpu):
                return f"Use {_as_overrides(stage, candidate)}."
    return "Use larger GPUs, a smaller draft, or a lower data.max_length."


def _fits(stage: Train, change: _Change, workload: Workload, gpu: Device) -> bool:
    groups = {name: getattr(stage, name).model_copy(update=new) for name, new in change.items()}
    try:
        estimate = estimate_train(stage.model_copy(update=groups), workload, gpu)
    except UserError:
        return False
    return estimate.least_gpu_memory_gb <= gpu.memory_gb


def _as_overrides(stage: Train, change: _Change) -> str:
    return " ".join(
        f"{group}.{name}={value}"
        for group, values in change.items()
        for name, value in values.items()
        if getattr(getattr(stage, group), name) != value
    )
