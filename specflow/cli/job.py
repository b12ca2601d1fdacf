"""One job: check the configuration, plan, run, and report."""

import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from specflow.base.errors import UserError, describe, first_line, is_user_error, suggest
from specflow.base.files import write_json
from specflow.base.processes import interrupt, on_stop_signal
from specflow.base.revisions import pinned_revisions
from specflow.base.secrets import refuse_secrets
from specflow.base.settings import parse
from specflow.base.versions import versions
from specflow.cli.config import Config, shipped
from specflow.flow.graph import Graph, build_graph, find_pipeline, read_pipeline
from specflow.flow.node_group import follow, lead
from specflow.flow.nodes import Node, this_node
from specflow.flow.plan import Plan, check_plan, make_plan, plan_warnings
from specflow.flow.results import FILE
from specflow.flow.runner import Observer, Runner
from specflow.flow.stage import Event
from specflow.flow.store import check_locks
from specflow.planning.budget import PLAN_FILE, make_budget
from specflow.planning.printing import print_budget
from specflow.reporting.logger import Job, Logger
from specflow.reporting.report import write_run_report
from specflow.reporting.terminal import ProgressBars, print_plan, print_summary, say


def run_job(raw: DictConfig, job: Job) -> None:
    """Run, and leave the outcome in `job.results`. Only a bug or a signal raises."""
    node = this_node()
    if node.rank or node.process:
        return _assist(node, job)
    results = job.results
    results.versions = versions()
    results.save(job.folder)
    errors: list[str] = []
    with ExitStack() as logging:
        try:
            with on_stop_signal(interrupt), lead(node) as node_group:
                job.config = _resolve(raw)
                # In a sweep, a job that is refused has its run too; alone, it should fail fast.
                log = _open_logger(job, logging) if job.sweep else None
                config, graph = _read_pipeline(raw, job)
                with config.plan.assumed():
                    plan = _make_plan(config, graph, job)
                    runner = Runner(plan, job.folder / "logs", node_group)
                    results.stages = runner.results
                    _check(config, plan, job)
                if not config.dry_run:
                    _run(runner, log or _open_logger(job, logging), job)
                node_group.succeeded = not any(stage.error for stage in results.stages.values())
                if node_group.succeeded and not config.dry_run:
                    results.set_objective(config.objective, config.objective_goal)
        except BaseException as error:
            if not any(stage.error == describe(error) for stage in results.stages.values()):
                errors.append(describe(error))
            if not (is_user_error(error) or isinstance(error, OSError)):
                raise
        finally:
            errors += [f"{name}: {s.error}" for name, s in results.stages.items() if s.error]
            results.status, results.error = "failed" if errors else "ok", "\n".join(errors) or None
            results.save(job.folder)
            with suppress(OSError):
                write_run_report(job.folder, results)
            say(f"Results: {job.folder / FILE}, and report.html beside it")
            for text in errors:
                say(f"Error: {text}", "red", stderr=True)
    return None


def _assist(node: Node, job: Job) -> None:
    """The part of every process but the first node's first, which alone reports."""
    try:
        if node.process == 0:
            with on_stop_signal(interrupt):
                follow(node, job.folder / f"logs-node-{node.rank}", lambda event: None)
        job.results.status = "ok"
    except UserError as error:
        say(f"Error: {error}", "red", stderr=True)


def _resolve(raw: DictConfig) -> dict[str, Any]:
    try:
        values: Any = OmegaConf.to_container(raw, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Setting '{error.full_key}': {first_line(error)}") from None
    refuse_secrets(values)
    _find_plugins_in(Path.cwd())
    return dict(values)


def _find_plugins_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _open_logger(job: Job, stack: ExitStack) -> Observer | None:
    if job.config.get("dry_run"):
        return None
    logger = parse(Logger, job.config["logger"], "logger: ")  # type: ignore[type-abstract]
    return stack.enter_context(logger.open(job))


def _read_pipeline(raw: DictConfig, job: Job) -> tuple[Config, Graph]:
    path = find_pipeline(str(raw.pipeline), shipped("pipelines"), Path.cwd())
    _find_plugins_in(path.parent)
    config = parse(Config, job.config)
    graph = build_graph(read_pipeline(path, shipped("pipelines")), raw)
    if config.objective and (stage := config.objective.partition(".")[0]) not in graph:
        raise UserError(f"objective: there is no stage '{stage}'. {suggest(stage, graph)}")
    return config, graph


def _make_plan(config: Config, graph: Graph, job: Job) -> Plan:
    store = Path(config.store).expanduser().absolute()
    if store.exists() and not store.is_dir():
        raise UserError(f"store={config.store} is a file. Name a folder.")
    force = [config.force] if isinstance(config.force, str) else config.force
    if not config.dry_run:
        check_locks(store)
    with pinned_revisions(store, remember=not config.dry_run) as pins:
        plan = make_plan(graph, store, config.until, force, job.results.invocation)
    job.results.warnings += pins.warnings
    return plan


def _check(config: Config, plan: Plan, job: Job) -> None:
    """Refuse a run that cannot work, or will not fit. A dry run also says what it would cost."""
    store = Path(config.store).expanduser()
    if config.dry_run:
        print_plan(plan)
    check_plan(plan, store)
    job.results.warnings += plan_warnings(plan)
    for warning in job.results.warnings:
        say(f"Warning: {warning}", "yellow")
    if not (config.dry_run or any(step.action == "run" for step in plan.values())):
        return
    budget = make_budget(plan, config.plan, store)
    write_json(job.folder / PLAN_FILE, budget.as_json(plan))
    if config.dry_run:
        print_budget(budget, plan)
    if budget.problems:
        raise UserError("\n".join(budget.problems))


def _run(runner: Runner, log: Observer | None, job: Job) -> None:
    with ProgressBars(live=not job.parallel) as bars:

        def observe(stage: str, event: Event) -> None:
            bars.observe(stage, event)
            if log:
                log(stage, event)

        runner.run(observe)
    print_summary(job.results)
