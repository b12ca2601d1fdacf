"""Tell the user what to change when a run needs more GPU memory or disk than there is.

A change to training is suggested only after the estimate has been made again with it, and fits.
"""

import math
from itertools import product
from operator import attrgetter

from specflow.base.devices import Device
from specflow.base.errors import UserError
from specflow.base.hardware import gpus
from specflow.flow.plan import Plan, Step
from specflow.planning.estimates import Estimate, estimate_train
from specflow.planning.workload import Workload
from specflow.stages import Evaluate, Generate, Prepare, Train
from specflow.target.size import loaded_bytes

_Overrides = dict[str, object]  # such as {"trainer.devices": 2}
_DISK_SHARE = 0.9  # of the free space, that advice may fill
_WEIGHTS_SHARE = 0.8  # of each GPU, when the target is spread over several


def memory_shortage(step: Step, estimate: Estimate, workload: Workload | None, gpu: Device) -> str:
    """Write the message for a stage that does not fit on a GPU, with a way to make it fit."""
    stage = step.stage
    assert isinstance(stage, Prepare | Generate | Train | Evaluate)
    if isinstance(stage, Train):
        assert workload
        fix = _training_fix(stage, workload, gpu)
    else:  # spread the target over enough GPUs
        backend = stage.engine.name if isinstance(stage, Evaluate) else stage.generate.backend
        in_vllm = backend == "vllm"
        gpus_filled = loaded_bytes(stage.target, in_vllm) / (_WEIGHTS_SHARE * gpu.memory_gb * 1e9)
        # A power of two, because vLLM has to share the attention heads out evenly.
        gpu_count = 2 ** max(math.ceil(math.log2(gpus_filled)), 1)
        override = "target.device_map=auto"
        if in_vllm:
            override = f"++target.vllm_args.tensor_parallel_size={gpu_count}"
        fix = f"Use {override}."
        if gpu_count > len(gpus()):
            fix = f"Use a larger GPU, or {gpu_count} of these with {override}."
    return (
        f"{step.name} needs about {estimate.memory.least / 1e9:.0f} GB on a GPU, and the "
        f"{gpu.name} has {gpu.memory_gb:.0f}. {fix}"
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
    online_fits = all(_fits(each, {"generate.mode": "online"}, workload, gpu) for each in trainers)
    if stage.generate.mode != "online" and online_fits:
        fixes.append("generate.mode=online, which stores no hidden states")
    state_bytes = stage.bytes_per_token() * workload.most.tokens
    bytes_per_row = (state_bytes + 2 * workload.most.image_bytes) / workload.rows
    usable_bytes = _DISK_SHARE * available_bytes
    if stage.generate.mode == "hybrid" and usable_bytes > 0:
        fixes.append(f"generate.cache_gb={usable_bytes / 1e9:.3g}")
    if stage.generate.mode == "stored" and usable_bytes > 3 * bytes_per_row:
        fixes.append(f"data.max_samples={int(usable_bytes / bytes_per_row)}")
    return fixes


def _training_fix(stage: Train, workload: Workload, gpu: Device) -> str:
    """Find the least drastic change with which training fits.

    Each layout is tried as it is, and then with more and more gradient accumulation.
    """
    layouts: list[_Overrides] = [{}]
    if len(gpus()) > 1:
        fsdp: _Overrides = {"trainer.strategy": "fsdp"}
        layouts += [fsdp, fsdp | {"generate.online_devices": len(gpus()) // 2}]
    layouts.append({"generate.mode": "stored"})
    accumulations = [stage.trainer.accumulate, *(2**power for power in range(1, 9))]
    for layout, accumulate in product(layouts, accumulations):
        overrides = layout | {"trainer.accumulate": accumulate}
        if _fits(stage, overrides, workload, gpu):
            changed = [key for key in overrides if attrgetter(key)(stage) != overrides[key]]
            return f"Use {' '.join(f'{key}={overrides[key]}' for key in changed)}."
    return "Use larger GPUs, a smaller draft, or a lower data.max_length."


def _fits(stage: Train, overrides: _Overrides, workload: Workload, gpu: Device) -> bool:
    for key, value in overrides.items():
        group, name = key.split(".")
        settings = getattr(stage, group).model_copy(update={name: value})
        stage = stage.model_copy(update={group: settings})
    try:
        return estimate_train(stage, workload, gpu).memory.least <= gpu.memory_gb * 1e9
    except UserError:  # the changed settings do not go together
        return False
