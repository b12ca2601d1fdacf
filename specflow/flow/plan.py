"""Work out each stage's cache key, and which stages have to run."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from specflow.base.errors import UserError, suggest
from specflow.base.files import digest
from specflow.flow.forcing import Forcer, latest, record_file, successor
from specflow.flow.graph import Graph
from specflow.flow.keys import artifact_for
from specflow.flow.manifest import Provenance
from specflow.flow.stage import Stage
from specflow.flow.store import Artifact


@dataclass
class Step:
    """One stage of a run, with its place in the store and what is to be done about it."""

    name: str
    stage: Stage
    needs: dict[str, str]  # role -> stage name, for the inputs that the stage uses
    identity: dict[str, Any] | None = None  # as planned, to notice a file that changes mid-run
    artifact: Artifact | None = None  # None where the run's goals do not depend on the stage
    action: Literal["run", "cached", "skip"] = "skip"
    is_forced: bool = False  # by this job, or because its stored result is of another product
    continues_force: bool = False  # that of an earlier command, which was interrupted
    provenance: Provenance | None = None  # for its manifest


Plan = dict[str, Step]  # by name, with every step after its inputs


def make_plan(
    graph: Graph,
    store: Path,
    until: str | None = None,
    force: Collection[str] = (),
    forcer: Forcer = Forcer(),  # noqa: B008
) -> Plan:
    """Plan a run without changing the store."""
    if until:
        check_stage_name("until", until, graph)
    for name in force:
        check_stage_name("force", name, graph)
    plan: Plan = {}
    for name, spec in graph.items():
        used_needs = {role: need for role, need in spec.needs.items() if spec.stage.uses(role)}
        plan[name] = Step(name, spec.stage, used_needs)

    # The goals are the graph's last stages, unless `until` names another.
    needed_by_others = {need for spec in graph.values() for need in spec.needs.values()}
    goals = {until} if until else set(graph) - needed_by_others
    selected = _with_ancestors(goals, plan)
    for step in plan.values():
        if step.name in selected:
            _assign_artifact(step, plan, store, forcer if step.name in force else None)
    _choose_actions(plan, goals)
    return plan


def check_stage_name(option: str, name: str, graph: Graph) -> None:
    if name not in graph:
        raise UserError(f"{option}: there is no stage '{name}'. {suggest(name, graph)}")


def _with_ancestors(goals: set[str], plan: Plan) -> set[str]:
    names = set(goals)
    for step in reversed(plan.values()):
        if step.name in names:
            names.update(step.needs.values())
    return names


def _assign_artifact(step: Step, plan: Plan, store: Path, forcer: Forcer | None) -> None:
    """Give the step its key. Its inputs must have theirs already."""
    step.stage = step.stage.resolve()
    step.identity = step.stage.identity()
    step.artifact = latest(artifact_for(step.stage, step.identity, inputs_of(step, plan), store))
    is_asked = forcer is not None and not forcer.has_asked_for(step.artifact)
    step.continues_force = bool(forcer and is_asked and forcer.should_continue(step.artifact))
    step.is_forced = forcer is not None or is_superseded(step, plan)
    if (is_asked and not step.continues_force) or is_superseded(step, plan):
        step.artifact = successor(step.artifact)


def _choose_actions(plan: Plan, goals: set[str]) -> None:
    """Walk back from the goals, so that a pruned artifact is remade only if something reads it."""
    required = goals | {step.name for step in plan.values() if step.stage.is_product}
    for step in reversed(plan.values()):
        if step.artifact is None:
            continue
        if step.artifact.manifest() and None not in product_contents(step, plan).values():
            step.action = "cached"
        elif step.name in required:
            step.action = "run"
            required.update(step.needs.values())


def product_contents(step: Step, plan: Plan) -> dict[str, str | None]:
    """Return a hash of the files of each product before a step, or None if it is not stored."""
    contents = {}
    for name in _with_ancestors(set(step.needs.values()), plan):
        artifact = plan[name].artifact
        if artifact and plan[name].stage.is_product:
            manifest = artifact.manifest()
            contents[artifact.key] = digest(manifest.get("checksums"))[:20] if manifest else None
    return contents


def is_superseded(step: Step, plan: Plan) -> bool:
    """Return whether the step's stored result is from a product that has since come out otherwise.

    A draft that is trained again after pruning has the old key, but may have other weights.
    """
    manifest, products = step.artifact and step.artifact.manifest(), product_contents(step, plan)
    return bool(manifest and None not in products.values() and manifest["products"] != products)


def inputs_of(step: Step, plan: Plan) -> dict[str, Artifact]:
    """Return the artifacts that a step reads, by role."""
    artifacts = {role: plan[name].artifact for role, name in step.needs.items()}
    return {role: artifact for role, artifact in artifacts.items() if artifact}


def check_plan(plan: Plan, store: Path) -> None:
    """Raise one error with every reason why a stage that has to run cannot."""
    problems: list[str] = []
    for step in plan.values():
        manifest = step.artifact and step.artifact.manifest()
        try:
            if step.action == "run":
                step.stage.check(store)
            elif step.artifact and manifest:
                step.stage.check_cached(step.artifact.path, manifest["metrics"])
        except UserError as error:
            problems += str(error).splitlines()
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))  # without repeats


def plan_warnings(plan: Plan) -> list[str]:
    """Return the warnings of the stages that have to run."""
    warnings = []
    for step in plan.values():
        if step.artifact and step.continues_force:
            warnings.append(
                f"An earlier force=[{step.name}] did not finish, so this run goes on with it. To "
                f"start over, delete {record_file(step.artifact)}."
            )
        if step.action == "run":
            warnings += step.stage.cautions()
    return list(dict.fromkeys(warnings))
