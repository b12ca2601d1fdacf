"""Estimate every stage of a run, and check that the run fits the machine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specflow.base.devices import BANDWIDTH_SHARE, FLOPS_SHARE, cpu
from specflow.base.errors import UserError
from specflow.base.files import disk_shortage, file_size, free_bytes, human_size
from specflow.base.hardware import gpus
from specflow.data.sample import sample_prepared, sample_sources
from specflow.flow.plan import Plan, Step
from specflow.planning import advice, estimates
from specflow.planning.config import Planning
from specflow.planning.costs import GpuMemory
from specflow.planning.estimates import Estimate
from specflow.planning.workload import Workload, measure_workload
from specflow.reporting.terminal import print_table, say
from specflow.stages import Convert, Evaluate, Generate, Prepare, Train

_COLUMNS = ["estimate", "hours", "peak GPU memory", "disk, at most", "engine starts"]
_ESTIMATORS: dict[type, Any] = {
    Prepare: estimates.estimate_prepare,
    Generate: estimates.estimate_generate,
    Train: estimates.estimate_train,
    Convert: estimates.estimate_convert,
    Evaluate: estimates.estimate_evaluate,
}


@dataclass
class Budget:
    """A run's estimates, what they assume, and any reasons to refuse the run."""

    stages: dict[str, Estimate] = field(default_factory=dict)  # those that can be estimated
    assumptions: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # why the run cannot fit, with advice
    warnings: list[str] = field(default_factory=list)  # why it probably does not
    prompt_tokens: float | None = None  # the mean length of the user's own prompts
    tower_flops: float = 0  # for the images of such a prompt

    def as_json(self, plan: Plan) -> dict[str, Any]:
        """Return the content of plan.json."""
        stages = {
            name: {"action": plan[name].action, **estimate.figures()}
            for name, estimate in self.stages.items()
        }
        notes = {"assumptions": self.assumptions, "warnings": self.warnings}
        return {"stages": stages, **notes, "problems": self.errors}

    def total(self, plan: Plan) -> Estimate:
        """Add up the stages that have to run."""
        to_run = [estimate for name, estimate in self.stages.items() if plan[name].action == "run"]
        return Estimate(
            seconds=sum(estimate.seconds for estimate in to_run),
            disk_bytes=sum(estimate.disk_bytes for estimate in to_run),
            memory=max((estimate.memory for estimate in to_run), default=GpuMemory()),
            engine_starts=sum(estimate.engine_starts for estimate in to_run),
        )

    def print(self, plan: Plan) -> None:
        """Print the estimates as a table, and below it what they assume."""
        if not self.stages:
            return
        rows = []
        for name, estimate in [*self.stages.items(), ("left to run", self.total(plan))]:
            figures = estimate.figures()
            memory = f"{figures['gpu_memory_gb']:.1f} GB" if figures["gpu_memory_gb"] else ""
            disk, starts = human_size(figures["disk_gb"] * 1e9), str(estimate.engine_starts or "")
            rows.append([name, f"{figures['hours']:.2f}", memory, disk, starts])
        print_table(_COLUMNS, rows)
        say("\nThis assumes:")
        for assumption in self.assumptions:
            say(f"- {assumption}")


def make_budget(plan: Plan, settings: Planning, store: Path) -> Budget:
    """Estimate the built-in stages. Cached ones are included, but never refuse the run."""
    budget, gpu = Budget(), settings.device()
    workloads: dict[str, Workload] = {}  # by the name of the stage that they come from
    steps = [step for step in plan.values() if step.artifact and type(step.stage) in _ESTIMATORS]
    for step in steps:
        source, workload = _data_source(step, plan), None
        if source:
            if source.name not in workloads:
                workloads[source.name] = _workload(source, plan, settings)
                budget.assumptions += workloads[source.name].assumptions
                budget.prompt_tokens = workloads[source.name].prompt_tokens
                budget.tower_flops = workloads[source.name].prompt_tower_flops
            workload = workloads[source.name]
        elif isinstance(step.stage, Train):
            continue  # it trains on a plug-in's states, whose size is unknown
        try:
            estimate = _ESTIMATORS[type(step.stage)](step.stage, workload, gpu)
        except UserError as error:  # it cannot be placed on these GPUs
            budget.errors += [str(error)] if step.action == "run" else []
            continue
        budget.stages[step.name] = estimate
        if step.action == "run" and estimate.memory.least > gpu.memory_gb * 1e9:
            is_certain = estimate.memory.certain > gpu.memory_gb * 1e9
            messages = budget.errors if is_certain else budget.warnings
            messages.append(advice.memory_shortage(step, estimate, workload, gpu))
    hardware = f"No GPU. The CPU is taken to reach {cpu().flops / 1e9:.0f} GFLOP/s."
    if gpus():
        hardware = (
            f"{len(gpus())} x {gpu.name} with {gpu.memory_gb:.0f} GB, at {FLOPS_SHARE:.0%} of "
            f"{gpu.tflops:g} TFLOP/s and {BANDWIDTH_SHARE:.0%} of {gpu.bandwidth_gbs:g} GB/s."
        )
    budget.assumptions = [hardware, *dict.fromkeys(budget.assumptions)]
    _check_disk(budget, plan, workloads, settings, store)
    return budget


def check_with_counted_rows(finished: Step, plan: Plan, settings: Planning) -> None:
    """If `finished` has made the rows for a `generate`, refuse a run that these will not fit."""
    for step in plan.values():
        is_next = step.action == "run" and finished.name in step.needs.values()
        if is_next and isinstance(step.stage, Generate) and step.artifact:
            errors = make_budget(plan, settings, step.artifact.store).errors
            if errors:
                raise UserError("\n".join(errors))


def _data_source(step: Step, plan: Plan) -> Step | None:
    """Find the stage whose settings describe `step`'s data: a `generate`, or else a `prepare`."""
    if isinstance(step.stage, Generate):
        return step
    if isinstance(step.stage, Prepare):
        dependents = (other for other in plan.values() if step.name in other.needs.values())
        return next((other for other in dependents if isinstance(other.stage, Generate)), step)
    sources = (_data_source(plan[name], plan) for name in step.needs.values())
    return next(filter(None, sources), None)


def _workload(source: Step, plan: Plan, settings: Planning) -> Workload:
    """Measure the prepared rows if the store has them, and otherwise the user's own data."""
    stage = source.stage
    assert isinstance(stage, Prepare | Generate)
    prepare = plan[source.needs["prepare"]] if isinstance(stage, Generate) else source
    assert prepare.artifact
    manifest = prepare.artifact.manifest()
    if manifest and not prepare.artifact.damaged_files():
        sample = sample_prepared(prepare.artifact.path, manifest["metrics"]["rows"])
    else:
        sample = sample_sources(stage.data, settings.rows)
    return measure_workload(sample, stage.target, stage.data, stage.generate, settings.reply_tokens)


def _check_disk(
    budget: Budget, plan: Plan, workloads: dict[str, Workload], settings: Planning, store: Path
) -> None:
    """Add an error if the stages to run cannot fit the disk, or a warning if they may not.

    The difference is the length of the target's replies, which is a guess until they are written.
    """
    if settings.names_hardware() and not settings.disk_gb:
        return  # the plan is for another machine, whose disk is unknown
    if not all(workload.counted for workload in workloads.values()):
        return  # the run checks again, once the rows are counted
    free = settings.disk_gb * 1e9 if settings.disk_gb else free_bytes(store)
    stage_bytes, guessed_bytes = {}, 0.0
    for name, estimate in budget.stages.items():
        artifact = plan[name].artifact
        if plan[name].action == "run" and artifact and not artifact.manifest():
            stage_bytes[name] = estimate.likely_disk_bytes or estimate.disk_bytes
            guessed_bytes += estimate.guessed_disk_bytes
            # What an interrupted attempt has written does not have to be written again.
            free += sum(file_size(file) or 0 for file in artifact.partial.rglob("*"))
    needed = sum(stage_bytes.values())
    if needed <= free:
        return

    largest = plan[max(stage_bytes, key=lambda name: stage_bytes[name])]
    fixes = []
    if isinstance(largest.stage, Generate):
        available = free - (needed - stage_bytes[largest.name])  # once the others have theirs
        workload = workloads[largest.name]
        fixes = advice.disk_fixes(largest, plan, workload, settings.device(), available)
    fixes.append("store=DIR on a larger disk (`specflow store list` shows what this one holds)")
    place = "plan.disk_gb" if settings.disk_gb else store
    messages = budget.errors if needed - guessed_bytes > free else budget.warnings
    messages.append(disk_shortage("The run", needed, place, free, f"Use {', or '.join(fixes)}."))
