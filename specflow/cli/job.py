"""Run one job: check the configuration, plan, run the stages, and report."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from specflow.base.errors import Interrupted, UserError, describe, first_line, is_user_error
from specflow.base.files import write_json
from specflow.base.hub import downloading
from specflow.base.processes import interrupt, on_stop_signal, requeue_once_stopped
from specflow.base.quotes import showing_text, shown
from specflow.base.revisions import outage_warnings
from specflow.base.secrets import refuse_secrets
from specflow.base.settings import parse
from specflow.base.versions import versions
from specflow.cli.config import Config
from specflow.cli.graph import allow_plugins_from, default_objectives, read_graph
from specflow.cli.recording import RECIPE_FILE, record_provenance
from specflow.data.config import Data
from specflow.evaluation.config import NAMED_SETS, Evaluation
from specflow.evaluation.forecast import PLAN_FILE
from specflow.flow.graph import Graph
from specflow.flow.inventory import entries, pin
from specflow.flow.manifest import stored_folders_in
from specflow.flow.metrics import with_quoted_commands
from specflow.flow.node_group import NodeGroup, follow, lead
from specflow.flow.nodes import Node, this_node
from specflow.flow.plan import Plan, Step, check_plan, make_plan, plan_warnings
from specflow.flow.results import FILE, Job
from specflow.flow.runner import Observer, Runner
from specflow.flow.stage import Event
from specflow.flow.store import check_locks, in_use
from specflow.migration.moves import check_migrated
from specflow.planning.budget import Budget, check_with_counted_rows, make_budget
from specflow.planning.machine import check_machine
from specflow.planning.serving import make_forecast
from specflow.reporting.changes import reasons_to_run
from specflow.reporting.figures import serve_command
from specflow.reporting.logger import Logger
from specflow.reporting.report import write_run_report
from specflow.reporting.terminal import ProgressBars, print_forecast, print_plan, print_summary, say
from specflow.stages import Generate, Prepare
from specflow.stages.separation import Separation


def run_job(raw_config: DictConfig, job: Job) -> None:
    """Run a job, and leave its outcome in `job.results`. Only a bug or a signal raises."""
    node = this_node()
    if not node.is_leader:
        _follow_leader(node, raw_config, job)
        return
    results = job.results
    results.versions = versions()
    results.save(job.folder)
    job_error = None  # one that belongs to no stage
    # The logger and `show_text` last until the end, so that they cover the outcome.
    with ExitStack() as job_stack:
        try:
            with (
                on_stop_signal(interrupt),
                lead(node, _store(raw_config)) as node_group,
                requeue_once_stopped(),
            ):
                _plan_and_run(raw_config, job, node_group, job_stack)
        except BaseException as error:
            # submitit exits once it has requeued the job.
            cause = describe(Interrupted() if isinstance(error, SystemExit) else error)
            if not any(stage.error == cause for stage in results.stages.values()):
                job_error = cause
            if not (is_user_error(error) or isinstance(error, OSError)):
                raise
        finally:
            _report(job, job_error)


def _plan_and_run(
    raw_config: DictConfig, job: Job, node_group: NodeGroup, job_stack: ExitStack
) -> None:
    job.config = _resolve(raw_config)
    # In a sweep, even a job that is refused gets its run in the logger. A lone job opens the logger
    # only after the checks, so that a mistake is reported fast.
    log = _open_logger(job, job_stack) if job.sweep else None
    config, graph = read_graph(raw_config, job.config)
    job_stack.enter_context(showing_text(config.show_text))
    job.with_samples = config.show_text is True or (
        config.show_text == "auto" and not _may_have_private_prompts(graph)
    )
    separation, is_done = Separation(graph), False
    while not is_done:  # a stage's result, such as the rows of `prepare`, may call for another plan
        job.results.warnings.clear()
        with config.plan.assumed():
            plan = _make_plan(config, separation, job)
            runner = Runner(plan, job, node_group)
            _check(config, plan, job, node_group)
        for folder in [] if config.dry_run else runner.folders():
            job_stack.enter_context(in_use(folder))
        log = log or _open_logger(job, job_stack)
        is_done = config.dry_run or _run_stages(config, runner, separation, log, job)
    results = job.results
    node_group.succeeded = not any(stage.error for stage in results.stages.values())
    if node_group.succeeded and not (config.dry_run or job.rejections):
        results.set_objective(config.objective, config.objective_goal, default_objectives(graph))


def _may_have_private_prompts(graph: Graph) -> bool:
    """Return False only if every prompt is the target's own, or a public benchmark's."""
    for spec in graph.values():
        if not type(spec.stage).__module__.startswith("specflow.stages."):
            return True
        for _, settings in spec.stage:
            if isinstance(settings, Data) and settings.path:
                return True
            if isinstance(settings, Evaluation) and settings.prompts not in (None, *NAMED_SETS):
                return True
    return False


def _report(job: Job, job_error: str | None) -> None:
    """Settle the job's status, write its results and report, and print any errors."""
    results = job.results
    errors = [] if job_error is None else [job_error]
    errors += [f"{name}: {stage.error}" for name, stage in results.stages.items() if stage.error]
    results.rejected = bool(job.rejections) and not errors
    errors += [f"{name}: {reason}" for name, reason in job.rejections.items()]
    results.status = "failed" if errors else "ok"
    results.error = shown("\n".join(errors)) or None
    results.save(job.folder)
    with suppress(OSError):
        write_run_report(job.folder, results, job.with_samples)
    if not job.is_nested and (command := serve_command(results)):
        _pin_merged_target(command, Path(job.config["store"]).expanduser())
        say(f"\nServe it: {command}")
    say(f"Results: {job.folder / FILE}, and report.html beside it")
    for error in errors:
        say(f"{'Rejected' if results.rejected else 'Error'}: {error}", "red", stderr=True)


def _follow_leader(node: Node, raw_config: DictConfig, job: Job) -> None:
    """Join in the leader's distributed stages. A node's further processes have nothing to do."""
    try:
        if node.process == 0:
            with on_stop_signal(interrupt):
                follow(node, _store(raw_config), job.folder / f"logs-node-{node.rank}")
        job.results.status = "ok"
    except UserError as error:
        say(f"Error: {error}", "red", stderr=True)


def _store(raw_config: DictConfig) -> Path:
    """Return the store, where the nodes meet before the other settings are validated."""
    try:
        return Path(str(raw_config.get("store", Config.model_fields["store"].default))).expanduser()
    except OmegaConfBaseException as error:
        raise UserError(f"Setting 'store': {first_line(error)}") from None


def _resolve(raw_config: DictConfig) -> dict[str, Any]:
    """Return the config as plain data, with its interpolations filled in."""
    try:
        values: Any = OmegaConf.to_container(raw_config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Setting '{error.full_key}': {first_line(error)}") from None
    refuse_secrets(values)
    allow_plugins_from(Path.cwd())
    return dict(values)


def _open_logger(job: Job, stack: ExitStack) -> Observer | None:
    if job.config.get("dry_run"):
        return None
    logger = parse(Logger, job.config["logger"], "logger: ")  # type: ignore[type-abstract]
    return stack.enter_context(logger.open(job))


def _make_plan(config: Config, separation: Separation, job: Job) -> Plan:
    store = Path(config.store).expanduser().absolute()
    if store.exists() and not store.is_dir():
        raise UserError(f"store={config.store} is a file. Name a folder.")
    if not config.dry_run:
        check_locks(store)
    force = [config.force] if isinstance(config.force, str) else config.force
    plan = make_plan(separation.graph, store, config.until, force, job.forcer)
    while separation.correct(plan):
        plan = make_plan(separation.graph, store, config.until, force, job.forcer)
    job.results.warnings += outage_warnings()
    recipe = record_provenance(plan, separation.graph, config, job.config)
    with suppress(OSError):  # a full disk is reported by the stage that needs the space
        write_json(job.folder / RECIPE_FILE, recipe.model_dump())
    check_migrated(plan, store, job.folder)
    return plan


def _check(config: Config, plan: Plan, job: Job, node_group: NodeGroup) -> None:
    """Refuse a run that cannot work, or will not fit. A dry run also says what it would cost."""
    store = Path(config.store).expanduser()
    if config.dry_run:
        print_plan(plan)
    for reason in reasons_to_run(plan):
        say(reason)
    try:
        check_plan(plan, store)
    except UserError:
        if config.dry_run and config.plan.names_hardware():
            with suppress(UserError):  # too few GPUs to train on still leave a plan worth having
                _write_plan(config, plan, job.folder)
        raise
    has_work = any(step.action == "run" for step in plan.values())
    budget = _write_plan(config, plan, job.folder) if config.dry_run or has_work else Budget()
    job.results.warnings += plan_warnings(plan) + budget.warnings
    for warning in job.results.warnings:
        say(f"Warning: {warning}", "yellow")
    if budget.errors:
        raise UserError("\n".join(budget.errors))
    if has_work and not config.dry_run:
        check_machine(plan, budget, node_group, job.folder / "logs" / "machine")


def _write_plan(config: Config, plan: Plan, folder: Path) -> Budget:
    """Estimate the stages. A dry run also forecasts serving, and prints both."""
    budget, forecast = make_budget(plan, config.plan, Path(config.store).expanduser()), None
    if config.dry_run and config.target.path:
        target, draft = config.engine.served_target(config.target.resolve()), config.draft.resolve()
        draft_tokens = config.eval.for_draft(draft, target).draft_tokens
        forecast = make_forecast(target, draft, draft_tokens, plan, budget, config.plan)
        budget.print(plan)
        print_forecast(forecast)
    serving = forecast.model_dump() if forecast else {}
    write_json(folder / PLAN_FILE, budget.as_json(plan) | serving)
    return budget


def _run_stages(
    config: Config, runner: Runner, separation: Separation, log: Observer | None, job: Job
) -> bool:
    """Return False if the stages have to be planned again."""

    def outdates_plan(step: Step) -> bool:
        if isinstance(step.stage, Prepare) and separation.correct(runner.plan):
            return True
        check_with_counted_rows(step, runner.plan, config.plan)
        return False

    to_run = [step.stage for step in runner.plan.values() if step.action == "run"]
    with ProgressBars(live=not job.parallel) as bars, ExitStack() as downloads:
        for stage in to_run[1:]:
            if isinstance(stage, Generate):
                downloads.enter_context(downloading(stage.target.repository()))

        def observe(stage: str, event: Event) -> None:
            bars.observe(stage, event)
            if log:
                log(stage, event)

        try:
            if not runner.run(observe, outdates_plan):
                return False
        finally:
            _quote_serve_commands(runner)
            job.results.warnings += runner.warnings
    print_summary(job.results)
    for warning in runner.warnings:
        say(f"Warning: {warning}", "yellow")
    return True


def _quote_serve_commands(runner: Runner) -> None:
    """Make each one a line for the shell, or leave it out if a folder in it has been pruned."""
    for name, result in runner.results.items():
        command = result.metrics.get("serve_command")
        result.metrics = with_quoted_commands(result.metrics)
        for folder in stored_folders_in(command, Path(result.path or "").parent.parent):
            if not folder.exists():
                result.metrics["serve_command"] = None
                runner.warnings.append(
                    f"The serve command of {name} is left out, because {folder} is gone. "
                    f"Remake it with force=[{name}]."
                )


def _pin_merged_target(command: str, store: Path) -> None:
    """Pin the folders of a command that serves a merged LoRA target, which only the store has."""
    merged, drafts = (
        [entry for entry in entries(store, kind) if f"/{entry.name}/" in command]
        for kind in ("merged", "convert")
    )
    if not merged:
        return
    for entry in [*merged, *drafts]:
        if not entry.is_pinned and os.access(entry.path.parent, os.W_OK):
            pin(entry)
            say(f"Pinned {entry.name}. `specflow store unpin {entry.key}` lets it be pruned again.")
