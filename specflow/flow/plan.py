"""Keys for every stage of a graph, and which stages have to run."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from specflow.base.errors import UserError, suggest
from specflow.base.files import digest
from specflow.base.settings import source_digests
from specflow.flow.graph import Graph
from specflow.flow.stage import Stage
from specflow.flow.store import Artifact


@dataclass
class Step:
    name: str
    stage: Stage
    needs: dict[str, str]  # role -> stage name
    identity: dict[str, Any] | None = None
    artifact: Artifact | None = None  # None where the stage is left out
    action: Literal["run", "cached", "skip"] = "skip"
    forced_by: str = ""


Plan = dict[str, Step]


def make_plan(
    graph: Graph,
    store: Path,
    until: str | None = None,
    force: Collection[str] = (),
    command: str = "",
) -> Plan:
    """Plan a run without changing the store.

    `command` names this invocation, so that the jobs of one sweep force a stage once between them.
    """
    for option, names in (("until", [until] if until else []), ("force", force)):
        for name in names:
            if name not in graph:
                raise UserError(f"{option}: there is no stage '{name}'. {suggest(name, graph)}")
    plan = {
        name: Step(name, node.stage, {r: n for r, n in node.needs.items() if node.stage.uses(r)})
        for name, node in graph.items()
    }
    needed_by_others = {need for node in graph.values() for need in node.needs.values()}
    goals = {until} if until else set(graph) - needed_by_others
    selected = set(goals)
    for step in reversed(plan.values()):
        if step.name in selected:
            selected.update(step.needs.values())
    for step in plan.values():
        if step.name in selected:
            step.forced_by = command if step.name in force else ""
            _place(step, plan, store)

    # A pruned artifact is made again only if a stage that runs will read it.
    wanted = set(goals)
    for step in reversed(plan.values()):
        if step.artifact is None:
            continue
        if step.artifact.manifest():
            step.action = "cached"
        elif step.name in wanted:
            step.action = "run"
            wanted.update(step.needs.values())
    return plan


def _place(step: Step, plan: Plan, store: Path) -> None:
    step.stage = step.stage.resolve()
    step.identity = step.stage.identity()
    code = type(step.stage)
    inputs = inputs_of(step, plan)
    input_keys = {role: artifact.key for role, artifact in inputs.items()}
    key = digest([code.__name__, code.version, source_digests(code), step.identity, input_keys])
    artifact = Artifact(store, code.__name__.lower(), key[:20])
    stamps = [step.forced_by or artifact.last_force(), *(inputs[r].stamp for r in sorted(inputs))]
    step.artifact = replace(artifact, stamp=digest(stamps)[:12] if any(stamps) else "")


def inputs_of(step: Step, plan: Plan) -> dict[str, Artifact]:
    found = {role: plan[name].artifact for role, name in step.needs.items()}
    return {role: artifact for role, artifact in found.items() if artifact}


def check_plan(plan: Plan, store: Path) -> None:
    """Raise one error with every reason why a stage that has to run cannot."""
    problems: dict[str, None] = {}
    for step in plan.values():
        if step.action == "run":
            try:
                step.stage.check(store)
            except UserError as error:
                problems.update(dict.fromkeys(str(error).splitlines()))
    if problems:
        raise UserError("\n".join(problems))


def plan_warnings(plan: Plan) -> list[str]:
    """The cautions of the stages that have to run, and the doubts about those that are cached."""
    found = []
    for step in plan.values():
        manifest = step.artifact and step.artifact.manifest()
        if step.action == "run":
            found += step.stage.cautions()
        elif manifest and (reason := step.stage.outdated_because(manifest)):
            found.append(
                f"The cached {step.name} is from an older specflow: {reason}. "
                f"Remake it with force=[{step.name}]."
            )
    return list(dict.fromkeys(found))
