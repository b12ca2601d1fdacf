"""Run a plan: compute each missing stage under its key's lock, and publish it atomically."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic_core import to_jsonable_python

from specflow.base.errors import Interrupted, UserError, describe, is_full_disk
from specflow.flow.forcing import begin_force, end_force
from specflow.flow.node_group import NodeGroup
from specflow.flow.plan import Plan, Step, inputs_of, is_stored, product_contents
from specflow.flow.stage import Context, Event, Metrics, Stage, read_history
from specflow.flow.store import Artifact
from specflow.flow.verification import verified_metrics

Observer = Callable[[str, Event], None]  # called with a stage's name and each of its events


@dataclass
class StageResult:
    """One stage's entry in `results.json`."""

    status: Literal["ran", "cached", "failed", "skipped"] = "skipped"
    key: str | None = None
    path: str | None = None
    seconds: float = 0.0
    metrics: Metrics = field(default_factory=dict)
    needs: list[str] = field(default_factory=list)
    error: str | None = None


class Runner:
    """Carries out a plan, and fills `results`. A failed stage stops only those that need it."""

    def __init__(self, plan: Plan, logs: Path, node_group: NodeGroup) -> None:
        self.node_group = node_group
        self.plan = plan
        self.logs = logs
        self.warnings: list[str] = []  # about damage that stopped no stage
        self.rejections: dict[str, str] = {}  # the reasons, by stage; see `Stage.rejection`
        self._has_work_to_resume = False
        self.results = {
            name: StageResult(
                key=step.artifact.key if step.artifact else None, needs=list(step.needs.values())
            )
            for name, step in plan.items()
        }

    def artifacts(self) -> list[Artifact]:
        """Return all that the run reads or writes. The caller claims them before it calls `run`."""
        steps = self.plan.values()
        return [step.artifact for step in steps if step.artifact and step.action != "skip"]

    def run(
        self,
        observer: Observer,
        invocation: str,
        job: str,
        outdates_plan: Callable[[Step], bool] = lambda step: False,
    ) -> bool:
        """Run the stages. `invocation` and `job` are as in `make_plan`.

        Returns False, with stages left to run, if a stage's new result calls for another plan.
        """
        for step in self.plan.values():
            if step.artifact and step.forced_by:
                begin_force(step.artifact, step.forced_by, invocation, job)
        rejected: set[str] = set()  # with all that comes after them
        with ExitStack() as stack:
            for step in self.plan.values():
                has_inputs = all(self.results[need].path for need in step.needs.values())
                if not rejected.isdisjoint(step.needs.values()):
                    rejected.add(step.name)
                elif step.action == "cached" or (step.action == "run" and has_inputs):
                    self._run_step(step, partial(observer, step.name), stack)
                    rejected.update(self.rejections)
                    if self.results[step.name].status == "ran" and outdates_plan(step):
                        return False
        if not self._has_work_to_resume:
            for step in self.plan.values():
                if step.artifact:
                    end_force(step.artifact, job)
        return True

    def _run_step(self, step: Step, emit: Callable[[Event], None], claims: ExitStack) -> None:
        """Compute a stage or take it from the store, and record its result or its error."""
        assert step.artifact
        result = self.results[step.name]
        started = time.monotonic()
        emit({"kind": "start"})
        try:
            # Also for a cached stage, since its serve command may name what this builds.
            stage = step.stage.materialise(
                step.artifact.store, claims, note=lambda text: emit({"kind": "note", "text": text})
            )
            ran = step.action == "run" and self._compute(step, stage, step.artifact, emit)
            result.metrics = verified_metrics(
                step.name,
                stage,
                step.artifact,
                is_fresh=ran,
                warn=self.warnings.append,
                is_read=self._is_read(step),
            )
            result.status = "ran" if ran else "cached"
            result.path = str(step.artifact.path)
            if reason := stage.rejection(result.metrics):
                self.rejections[step.name] = reason
            if not ran:  # so that a logger gets the curves of a cached stage too
                for point in read_history(step.artifact.path):
                    emit({"kind": "curve", **point})
        except (Exception, Interrupted) as error:
            result.status, result.error = "failed", describe(error)
            self._has_work_to_resume |= step.stage.resumable or is_full_disk(error)
            if isinstance(error, Interrupted):
                raise
        finally:
            result.seconds = round(time.monotonic() - started, 2)
            emit({"kind": "finish", "result": result})

    def _is_read(self, step: Step) -> bool:
        """Return whether a stage that has to run takes this one's result as an input."""
        steps = self.plan.values()
        return any(other.action == "run" and step.name in other.needs.values() for other in steps)

    def _compute(
        self, step: Step, stage: Stage, artifact: Artifact, emit: Callable[[Event], None]
    ) -> bool:
        """Make the artifact, and return True. Return False if another process made it first."""
        waiting = {"kind": "note", "text": "Another run is computing this stage; waiting for it."}
        with artifact.lock(on_wait=lambda: emit(waiting)):
            if is_stored(step, self.plan):
                return False
            inputs = inputs_of(step, self.plan)
            context = Context(
                folder=artifact.begin(resume=step.stage.resumable),
                inputs={role: source.path for role, source in inputs.items()},
                store=artifact.store,
                stamp=artifact.stamp,
                emit=emit,
            )
            started = time.monotonic()
            if step.stage.isolated:
                metrics = self.node_group.run(stage, context, self.logs / step.name)
            else:
                metrics = stage.run(context)
            if not isinstance(metrics, dict | None):
                raise UserError("A stage's run() must return a dict of metrics, or nothing.")
            if step.stage.identity() != step.identity:
                raise UserError("A file that this stage reads changed while it ran. Run again.")
            input_folders = {role: f"{source.kind}/{source.key}" for role, source in inputs.items()}
            artifact.publish(
                {
                    "seconds": round(time.monotonic() - started, 2),
                    "inputs": input_folders,
                    "provenance": step.provenance and step.provenance.model_dump(),
                    "products": product_contents(step, self.plan),
                    "metrics": to_jsonable_python(metrics or {}, inf_nan_mode="null"),
                }
            )
        return True
