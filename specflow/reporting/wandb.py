"""Log all the stages of a job to one W&B run. Nothing that goes wrong here fails the job."""

import json
import netrc
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import PositiveFloat

from specflow.base.errors import first_line
from specflow.base.files import digest, read_json
from specflow.base.quotes import shown
from specflow.evaluation.results import EvaluateResult
from specflow.evaluation.tuning import TuneResult
from specflow.flow.metrics import Result
from specflow.flow.results import Job, flatten_numbers
from specflow.flow.runner import Observer, StageResult
from specflow.flow.stage import Event
from specflow.flow.store import MANIFEST
from specflow.reporting.logger import Logger
from specflow.reporting.terminal import say

_UPLOAD_TIMEOUT_FACTOR = 60  # a run that uploads weights may take this many times as long to end


class Wandb(Logger):
    """The `logger=wandb` settings. If W&B cannot be reached, the run is kept offline."""

    project: str = "specflow"
    entity: str | None = None
    name: str | None = None
    group: str | None = None  # null: the sweep's name
    tags: list[str] = []
    mode: Literal["auto", "online", "offline"] = "auto"  # auto: W&B's own setting
    weights: bool = False  # upload the converted draft, not only manifests
    timeout: PositiveFloat = 30.0  # seconds to wait for W&B at any one point

    @contextmanager
    def open(self, job: Job) -> Iterator[Observer]:
        run = self._start(job)
        failures: list[str] = []

        def guarded(action: Callable[[], object]) -> None:
            """Do something with the run, if there is one. Only the first failure is shown."""
            try:
                if run:
                    action()
            except Exception as error:
                failures.append(first_line(error))
                if len(failures) == 1:
                    say(f"W&B failed, and the job goes on: {failures[0]}", "yellow", stderr=True)

        try:
            yield lambda stage, event: guarded(partial(self._log, run, job, stage, event))
        finally:
            results = job.results
            objective = (results.objective or {}).get("value")
            guarded(lambda: run.summary.update({"status": results.status, "objective": objective}))
            guarded(lambda: run.finish(exit_code=int(results.status != "ok")))

    def _start(self, job: Job) -> Any:
        """Start the W&B run, offline if need be. Returns None if W&B is disabled or fails."""
        import wandb

        mode = chosen_mode() if self.mode == "auto" else self.mode
        if mode == "disabled":
            say("W&B: disabled")
            return None
        if mode == "online" and not logged_in():
            mode = "offline"
        default_name = f"{job.sweep.name}/{job.folder.name}" if job.sweep else job.folder.name
        finish_timeout = self.timeout * (_UPLOAD_TIMEOUT_FACTOR if self.weights else 1)
        run_id = _slurm_run_id(job)
        attempts: list[Any] = [mode] if mode == "offline" else [mode, "offline"]
        for attempt in attempts:
            try:
                run = wandb.init(
                    project=self.project,
                    entity=self.entity,
                    name=self.name or default_name,
                    group=self.group or (job.sweep.name if job.sweep else None),
                    tags=self.tags,
                    config=job.config,
                    dir=job.folder,
                    mode=attempt,
                    reinit="create_new",
                    id=run_id,
                    resume="allow" if run_id and attempt == "online" else None,
                    settings=wandb.Settings(
                        silent=True,
                        console="off",
                        init_timeout=self.timeout,
                        finish_timeout=finish_timeout,
                    ),
                )
            except Exception as error:
                say(f"W&B did not start {attempt}: {first_line(error)}", "yellow", stderr=True)
                with suppress(Exception):
                    wandb.teardown()
            else:
                say(f"W&B: {run.url if attempt == 'online' else attempt}")
                return run
        return None

    def _log(self, run: Any, job: Job, stage: str, event: Event) -> None:
        if event["kind"] == "start":
            run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        elif event["kind"] == "curve":
            run.log({f"{stage}/step": event["step"], **flatten_numbers(event["values"], stage)})
        elif event["kind"] == "finish":
            result = event["result"]
            outcome = {f"{stage}/status": result.status, f"{stage}/seconds": result.seconds}
            run.summary.update(outcome | flatten_numbers(result.metrics, stage))
            if tables := _tables(result.result):
                run.log({f"{stage}/{name}": table for name, table in tables.items()})
            if result.path:
                self._record_artifact(run, job, result)

    def _record_artifact(self, run: Any, job: Job, result: StageResult) -> None:
        """Declare a stage's artifact as the run's output or, if it was cached, as its input."""
        import wandb

        folder = Path(result.path or "")
        kind = folder.parent.name  # the store has a folder for each kind of stage
        needs = [job.results.stages[need] for need in result.needs]
        inputs = [_artifact_name(need) for need in needs if need.path]
        artifact = wandb.Artifact(_artifact_name(result), kind, metadata={"inputs": inputs})
        if self.weights and kind == "convert":
            artifact.add_dir(str(folder), skip_cache=True, policy="immutable")
        else:
            with artifact.new_file(MANIFEST, encoding="utf-8") as file:  # its warnings may quote
                json.dump(shown(read_json(folder / MANIFEST)), file, indent=2)
        # An offline run cannot declare inputs. There, the metadata alone holds the lineage.
        if result.status == "cached" and not run.offline:
            _call_within(self.timeout, partial(run.use_artifact, artifact))
        else:
            run.log_artifact(artifact)


def _artifact_name(stage: StageResult) -> str:
    return f"{Path(stage.path or '').parent.name}-{stage.key}"


def _slurm_run_id(job: Job) -> str | None:
    """In a batch job, an id that is the same each time that Slurm requeues it.

    An interactive allocation has a terminal, and each command in it is a run of its own.
    """
    slurm_job = os.environ.get("SLURM_JOB_ID")
    if not slurm_job or os.isatty(0) or "WANDB_RUN_ID" in os.environ:
        return None
    number_in_sweep = job.folder.name if job.sweep else None
    return digest([slurm_job, number_in_sweep, job.results.overrides])[:16]


def _call_within(seconds: float, action: Callable[[], object]) -> None:
    """Put a time limit on a call that would wait for W&B's server forever."""
    outcome: Future[object] = Future()

    def call() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()  # a pool's thread would hold up the exit
    try:
        outcome.result(seconds)
    except TimeoutError:
        raise TimeoutError(f"it gave no answer in {seconds:g} s (logger.timeout)") from None


def chosen_mode() -> Literal["online", "offline", "disabled"]:
    """Return what `WANDB_MODE` asks for, or else the commands `wandb offline` and `wandb disabled`.

    A mode that is given to `wandb.init` overrides all of these, so they have to be read first.
    """
    import wandb

    try:
        mode = wandb.setup().settings.mode
    except Exception:  # such as a mode that W&B does not know, which `wandb.init` then reports
        return "offline"
    if mode in ("online", "run", "shared"):
        return "online"
    return "disabled" if mode == "disabled" else "offline"


def logged_in() -> bool:
    """Whether W&B has credentials, found without the prompt that its own login may show."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        hosts = netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
    except (OSError, netrc.NetrcParseError):
        return False
    import wandb

    return urlsplit(wandb.setup().settings.base_url).netloc in hosts


def _tables(result: Result) -> dict[str, Any]:
    """W&B tables, by name, for those metrics of `evaluate` and `tune` that are not one number."""
    import wandb

    if isinstance(result, TuneResult):
        cells = [list(cell.values()) for cell in result.grid]
        return {"speedups": wandb.Table(list(result.grid[0]), cells)}
    if not isinstance(result, EvaluateResult):
        return {}
    predicted = result.predicted_acceptance_by_position or []
    pairs = zip_longest(result.acceptance_by_position, predicted)
    rows: list[Any] = [[position, *pair] for position, pair in enumerate(pairs, 1)]
    tables = {"by_position": wandb.Table(["position", "served", "predicted"], rows)}
    for kind, groups in result.groupings().items():
        if groups:
            rows = [[key, row["prompts"], row["acceptance_length"]] for key, row in groups.items()]
            tables[f"by_{kind}"] = wandb.Table([kind, "prompts", "acceptance_length"], rows)
    return tables
