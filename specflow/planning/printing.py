"""Print a run's estimate as a table."""

from specflow.base.files import human_size
from specflow.flow.plan import Plan
from specflow.planning.budget import Budget
from specflow.reporting.terminal import print_table, say


def print_budget(budget: Budget, plan: Plan) -> None:
    def row(name: str, hours: float, memory_gb: float, disk_gb: float) -> list[str]:
        memory = f"{memory_gb:.1f} GB" if memory_gb else ""
        return [name, f"{hours:.2f}", memory, human_size(disk_gb * 1e9)]

    if not budget.stages:
        return
    stages = budget.stages.items()
    rows = [row(name, e.hours, e.gpu_memory_gb, e.disk_gb) for name, e in stages]
    to_run = [estimate for name, estimate in stages if plan[name].action == "run"]
    total = row(
        "left to run",
        hours=sum(estimate.hours for estimate in to_run),
        memory_gb=max((estimate.gpu_memory_gb for estimate in to_run), default=0),
        disk_gb=sum(estimate.disk_gb for estimate in to_run),
    )
    print_table(["estimate", "hours", "peak GPU memory", "disk, at most"], [*rows, total])
    say("\nThis assumes:")
    for assumption in budget.assumptions:
        say(f"- {assumption}")
