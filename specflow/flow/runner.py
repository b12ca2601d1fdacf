"""Run a plan: compute each missing stage under its key's lock, and publish it atomically."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from pydantic_core import to_jsonable_python

from specflow.base.errors import Interrupted, UserError, describe, is_full_disk
from specflow.base.files import digest
from specflow.base.settings import unparse
from specflow.flow.manifest import MANIFEST, read_metrics, restore_manifest
from specflow.flow.metrics import Result
from specflow.flow.node_group import NodeGroup
from specflow.flow.plan import Plan, Step, inputs_of, is_superseded, product_contents
from specflow.flow.results import Job, StageResult
from specflow.flow.stage import (
    HISTORY,
    Context,
    Event,
    InputsChanged,
    Stage,
    check_identity,
    read_history,
)
from specflow.flow.store import Artifact, folders_named_in, remove

Observer = Callable[[str, Event], None]  # called with a stage's name and each of its events


class Runner:
    """Carries out a plan, and fills the job's results. A failure stops only the stages after it."""

    def __init__(self, plan: Plan, job: Job, node_group: NodeGroup) -> None:
        self.plan, self.job, self.node_group = plan, job, node_group
        self.warnings: list[str] = []  # about damage that stopped no stage
        self._has_work_to_resume = False
        self.results = job.results.stages
        for name, step in plan.items():
            key, earlier = step.artifact.key if step.artifact else None, self.results.get(name)
            # What the job ran under an earlier plan counts as run.
            if not (earlier and earlier.status == "ran" and earlier.key == key):
                self.results[name] = StageResult(key=key, needs=list(step.needs.values()))
                job.rejections.pop(name, None)

    def folders(self) -> set[Path]:
        """Return all that the run reads or writes in any store, such as a `draft.path` there."""
        folders = set()
        for step in self.plan.values():
            if step.artifact and step.action != "skip":
                folders |= {step.artifact.path, *folders_named_in(unparse(step.stage))}
        return folders

    def run(self, observer: Observer, outdates_plan: Callable[[Step], bool]) -> bool:
        """Run the stages. Return False, with some left, if a new result calls for another plan."""
        for step in self.plan.values():
            if step.artifact and step.is_forced:
                self.job.forcer.begin(step.artifact)
        rejected = set(self.job.rejections)  # with all that comes after them
        with ExitStack() as stack:
            for step in self.plan.values():
                has_inputs = all(self.results[need].path for need in step.needs.values())
                if not rejected.isdisjoint(step.needs.values()):
                    rejected.add(step.name)
                elif self.results[step.name].status == "ran":
                    continue
                elif step.action == "cached" or (step.action == "run" and has_inputs):
                    if is_superseded(step, self.plan):
                        return False
                    self._run_step(step, partial(observer, step.name), stack)
                    rejected.update(self.job.rejections)
                    if self.results[step.name].status == "ran" and outdates_plan(step):
                        return False
        if not self._has_work_to_resume:
            for step in self.plan.values():
                if step.artifact:
                    self.job.forcer.end(step.artifact)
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
            if not ran:
                self._check_files(step, step.artifact)
            result.metrics = read_metrics(step.artifact.path)
            result.kind = stage.result_type.kind
            result.status = "ran" if ran else "cached"
            result.path = str(step.artifact.path)
            if reason := stage.rejection(result.metrics):
                self.job.rejections[step.name] = reason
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

    def _check_files(self, step: Step, artifact: Artifact) -> None:
        """Raise if a cached artifact is damaged, and leave the next run a start on its repair."""
        if restore_manifest(artifact.path):
            self.warnings.append(
                f"{artifact.path / MANIFEST} was damaged or missing, so its spare copy is used."
            )
        to_run = [other for other in self.plan.values() if other.action == "run"]
        is_read = any(step.name in other.needs.values() for other in to_run)
        disposable = step.stage.disposable_entries
        damaged = artifact.damaged_files(disposable, quick=not is_read)
        if damaged == [HISTORY]:  # curves are not worth training again for
            self.warnings.append(
                f"{artifact.path / HISTORY} is damaged or missing, so its curves are left out."
            )
        elif damaged:
            with artifact.lock():  # and look again: another process may have repaired it
                damaged = artifact.damaged_files(skip=[*disposable, HISTORY])
                if damaged and not artifact.partial.exists():
                    artifact.begin_repair(disposable)
            if damaged:
                raise UserError(
                    f"{artifact.path / damaged[0]} is truncated, changed or missing "
                    f"({len(damaged)} damaged in all). Run the same command again to rebuild it."
                )

    def _compute(
        self, step: Step, stage: Stage, artifact: Artifact, emit: Callable[[Event], None]
    ) -> bool:
        """Make the artifact, and return True. Return False if another process made it first."""
        waiting = {"kind": "note", "text": "Another run is computing this stage; waiting for it."}
        with artifact.lock(on_wait=lambda: emit(waiting)):
            if artifact.manifest():
                return False
            inputs, logs = inputs_of(step, self.plan), self.job.folder / "logs" / step.name
            context = Context(
                folder=artifact.begin(resume=step.stage.resumable),
                inputs={role: source.path for role, source in inputs.items()},
                store=artifact.store,
                stamp=artifact.key if artifact.is_successor else "",
                emit=emit,
                logs=logs,
                check_inputs=partial(check_identity, step.stage, digest(step.identity)),
            )
            started = time.monotonic()
            try:
                if step.stage.isolated:
                    metrics: object = self.node_group.run(stage, context, logs)
                else:
                    metrics = stage.run(context)
            except BaseException:
                with suppress(UserError, OSError):  # the stage's own error says more
                    _discard_if_inputs_changed(context)
                raise
            _discard_if_inputs_changed(context)
            if isinstance(metrics, Result):
                metrics = metrics.metrics()
            if not isinstance(metrics, dict | None):
                raise UserError("A stage's run() must return a dict of metrics, or nothing.")
            artifact.publish(
                {
                    "seconds": round(time.monotonic() - started, 2),
                    "inputs": {role: source.name for role, source in inputs.items()},
                    "provenance": step.provenance and step.provenance.model_dump(),
                    "products": product_contents(step, self.plan),
                    "result": stage.result_type.kind,
                    "metrics": to_jsonable_python(metrics or {}, inf_nan_mode="null"),
                }
            )
        return True


def _discard_if_inputs_changed(context: Context) -> None:
    try:
        context.check_inputs()
    except InputsChanged:
        remove(context.folder)
        raise
