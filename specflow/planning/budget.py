"""A whole run's estimate, and whether it fits the machine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specflow.base.files import file_size, free_bytes, human_size
from specflow.base.hardware import gpus
from specflow.flow.plan import Plan, Step
from specflow.generation.workload import Workload, measure_workload, sample_prepared, sample_sources
from specflow.planning import advice, estimates
from specflow.planning.config import BANDWIDTH_SHARE, FLOPS_SHARE, Device, Planning, cpu
from specflow.planning.estimates import Estimate
from specflow.stages import Convert, Evaluate, Generate, Prepare, Train

PLAN_FILE = "plan.json"
_ESTIMATORS: dict[type, Any] = {
    Prepare: estimates.estimate_prepare,
    Generate: estimates.estimate_generate,
    Train: estimates.estimate_train,
    Convert: estimates.estimate_convert,
    Evaluate: estimates.estimate_evaluate,
}


@dataclass
class Budget:
    stages: dict[str, Estimate] = field(default_factory=dict)  # those that can be estimated
    assumptions: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # why the run does not fit, with advice

    def as_json(self, plan: Plan) -> dict[str, Any]:
        figures = ("hours", "gpu_memory_gb", "disk_gb", "flops")
        stages = {
            name: {"action": plan[name].action} | {key: getattr(estimate, key) for key in figures}
            for name, estimate in self.stages.items()
        }
        return {"stages": stages, "assumptions": self.assumptions, "problems": self.problems}


def make_budget(plan: Plan, settings: Planning, store: Path) -> Budget:
    """Cached stages are estimated too, but only those that have to run can be a problem."""
    budget, gpu = Budget(), settings.device()
    workloads: dict[str, Workload] = {}  # by the name of the stage that they come from
    steps = [step for step in plan.values() if step.artifact and type(step.stage) in _ESTIMATORS]
    for step in steps:
        source = _data_source(step, plan)
        if source and source.name not in workloads:
            workloads[source.name] = _workload(source, plan, settings)
            budget.assumptions += workloads[source.name].assumptions
        workload = workloads[source.name] if source else None
        if workload is None and isinstance(step.stage, Train):  # on a plug-in's states
            continue
        estimate = _ESTIMATORS[type(step.stage)](step.stage, workload, gpu)
        budget.stages[step.name] = estimate
        if step.action == "run" and estimate.least_gpu_memory_gb > gpu.memory_gb:
            budget.problems.append(advice.on_memory(step, estimate, workload, gpu))
    budget.assumptions = [*_hardware(gpu), *dict.fromkeys(budget.assumptions)]
    budget.problems += _disk_problems(budget, plan, workloads, settings, store)
    return budget


def _data_source(step: Step, plan: Plan) -> Step | None:
    """The stage whose settings say what data `step` works on: a `generate`, or else a `prepare`."""
    if isinstance(step.stage, Generate):
        return step
    if isinstance(step.stage, Prepare):
        users = (other for other in plan.values() if step.name in other.needs.values())
        return next((user for user in users if isinstance(user.stage, Generate)), step)
    sources = (_data_source(plan[need], plan) for need in step.needs.values())
    return next(filter(None, sources), None)


def _workload(source: Step, plan: Plan, settings: Planning) -> Workload:
    stage = source.stage
    assert isinstance(stage, Prepare | Generate)
    prepare = plan[source.needs["prepare"]] if isinstance(stage, Generate) else source
    assert prepare.artifact
    if manifest := prepare.artifact.manifest():
        sample = sample_prepared(prepare.artifact.path, manifest["metrics"]["rows"])
    else:
        sample = sample_sources(stage.data, settings.rows)
    return measure_workload(sample, stage.target, stage.data, stage.generate, settings.reply_tokens)


def _hardware(gpu: Device) -> list[str]:
    if not gpus():
        return [f"No GPU. The CPU is taken to reach {cpu().flops / 1e9:.0f} GFLOP/s."]
    return [
        f"{len(gpus())} x {gpu.name} with {gpu.memory_gb:.0f} GB, at {FLOPS_SHARE:.0%} of "
        f"{gpu.tflops:g} TFLOP/s and {BANDWIDTH_SHARE:.0%} of {gpu.bandwidth_gbs:g} GB/s."
    ]


def _disk_problems(
    budget: Budget, plan: Plan, workloads: dict[str, Workload], settings: Planning, store: Path
) -> list[str]:
    """Another machine's disk is checked only if the user gives its size."""
    if settings.names_hardware() and not settings.disk_gb:
        return []
    if not all(workload.counted for workload in workloads.values()):
        return []  # `generate` checks again, once the rows are counted
    free = settings.disk_gb * 1e9 if settings.disk_gb else free_bytes(store)
    running = [plan[name] for name in budget.stages if plan[name].action == "run"]
    needs = {step.name: budget.stages[step.name].likely_disk_gb * 1e9 for step in running}
    if (need := sum(needs.values())) <= free:
        return []
    attempts = [step.artifact.partial for step in running if step.artifact]
    free += sum(file_size(file) or 0 for folder in attempts for file in folder.rglob("*"))
    if need <= free:  # with what an earlier attempt has written already
        return []
    have = "plan.disk_gb allows" if settings.disk_gb else f"{store} has"
    largest = plan[max(needs, key=lambda name: needs[name])]
    fixes = []
    if isinstance(largest.stage, Generate):
        room = free - (need - needs[largest.name])
        fixes = advice.on_disk(largest, plan, workloads[largest.name], settings.device(), room)
    fixes.append("store=DIR on a larger disk (`specflow store list` shows what this one holds)")
    return [
        f"The run needs about {human_size(need)} of disk, and {have} {human_size(free)}. "
        f"Use {', or '.join(fixes)}."
    ]
