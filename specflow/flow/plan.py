"""Work out each stage's cache key, and which stages have to run."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from specflow.base.errors import UserError, suggest
from specflow.base.files import digest
from specflow.flow.forcing import force_to_continue
from specflow.flow.graph import Graph
from specflow.flow.keys import locate_stage
from specflow.flow.provenance import Provenance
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
    forced_by: str = ""  # this invocation's name if it forces the stage, or the one it continues
    continues_force: bool = False
    provenance: Provenance | None = None  # for its manifest


Plan = dict[str, Step]  # by name, with every step after its inputs


def make_plan(
    graph: Graph,
    store: Path,
    until: str | None = None,
    force: Collection[str] = (),
    invocation: str = "",
    job: str = "",
) -> Plan:
    """Plan a run without changing the store.

    `invocation` names this command line, so that the jobs of one sweep force a stage only once
    between them. `job` is the `job_name`, by which an interrupted force is recognised.
    """
    if until:
        _check_stage_name("until", until, graph)
    for name in force:
        _check_stage_name("force", name, graph)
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
            step.forced_by = invocation if step.name in force else ""
            _assign_artifact(step, plan, store)
        if step.forced_by and step.artifact:
            earlier = force_to_continue(step.artifact, invocation, job)
            if earlier and earlier != invocation:
                step.stage, step.forced_by = graph[step.name].stage, earlier
                step.continues_force = True
                _assign_artifact(step, plan, store)
    _choose_actions(plan, goals)
    return plan


def _check_stage_name(option: str, name: str, graph: Graph) -> None:
    if name not in graph:
        raise UserError(f"{option}: there is no stage '{name}'. {suggest(name, graph)}")


def _with_ancestors(goals: set[str], plan: Plan) -> set[str]:
    names = set(goals)
    for step in reversed(plan.values()):
        if step.name in names:
            names.update(step.needs.values())
    return names


def _assign_artifact(step: Step, plan: Plan, store: Path) -> None:
    """Compute the step's key and stamp (see `Artifact`). Its inputs must have theirs already."""
    step.stage = step.stage.resolve()
    step.identity = step.stage.identity()
    inputs = inputs_of(step, plan)
    step.artifact = locate_stage(step.stage, step.identity, inputs, store, step.forced_by)


def _choose_actions(plan: Plan, goals: set[str]) -> None:
    """Walk back from the goals, so that a pruned artifact is remade only if something reads it."""
    required = goals | {step.name for step in plan.values() if step.stage.is_product}
    for step in reversed(plan.values()):
        if step.artifact is None:
            continue
        if is_stored(step, plan):
            step.action = "cached"
        elif step.name in required:
            step.action = "run"
            required.update(step.needs.values())


def is_stored(step: Step, plan: Plan) -> bool:
    """Return whether the store has the step's result, and has the very products it was made from.

    A draft that is trained again after pruning has the old key, but may have other weights.
    """
    if not (manifest := step.artifact and step.artifact.manifest()):
        return False
    for key, product in _product_manifests(step, plan).items():
        if product is None:
            return False
        if "products" not in manifest:  # as in version 0.1
            if manifest.get("created", 0) < product.get("created", 0):
                return False
        elif manifest["products"].get(key) != _content_of(product):
            return False
    return True


def product_contents(step: Step, plan: Plan) -> dict[str, str]:
    """Return a hash of the files of each product that comes before a step, by the product's key."""
    manifests = _product_manifests(step, plan)
    return {key: _content_of(manifest or {}) for key, manifest in manifests.items()}


def _content_of(manifest: dict[str, Any]) -> str:
    return digest(manifest.get("checksums"))[:20]


def _product_manifests(step: Step, plan: Plan) -> dict[str, dict[str, Any] | None]:
    ancestors = [plan[name] for name in _with_ancestors(set(step.needs.values()), plan)]
    return {
        ancestor.artifact.key: ancestor.artifact.manifest()
        for ancestor in ancestors
        if ancestor.stage.is_product and ancestor.artifact
    }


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
        raise UserError("\n".join(_without_repeats(problems)))


def plan_warnings(plan: Plan) -> list[str]:
    """Return the cautions of the stages that have to run, and any doubts about cached ones."""
    warnings = []
    for step in plan.values():
        if step.artifact and step.continues_force:
            warnings.append(
                f"An earlier force=[{step.name}] did not finish, so this run goes on with it. To "
                f"start over, delete {step.artifact.path.with_suffix('.forcing')}."
            )
        if step.action == "run":
            warnings += step.stage.cautions()
    return _without_repeats(warnings)


def _without_repeats(lines: list[str]) -> list[str]:
    return list(dict.fromkeys(lines))
