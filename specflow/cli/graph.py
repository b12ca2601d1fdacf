"""Build a job's graph: its pipeline, the `publish` stage at the end, and what it is ranked by."""

import os
import sys
import uuid
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from specflow.base.errors import UserError
from specflow.base.settings import parse
from specflow.chat.row_warnings import RowWarning
from specflow.cli.config import Config, packaged_folder
from specflow.cli.gated import with_checkpoint_settings
from specflow.cli.maintain_stage import Maintain
from specflow.cli.mistakes import intended_setting
from specflow.flow.graph import Graph, StageSpec, build_graph, find_pipeline, read_pipeline
from specflow.flow.plan import check_stage_name
from specflow.publishing.config import Publishing
from specflow.stages import Convert, Evaluate
from specflow.stages.engine_stage import EngineStage
from specflow.stages.publish import Publish

# With no objective set, a job is ranked by the first of these that it has.
DEFAULT_OBJECTIVES = (
    "evaluate.acceptance_length",
    "tune.speedup",
    "gate.acceptance_length",
    "train.acceptance_length",
)
_MIN_SIMILARITY = 0.7


def allow_plugins_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def read_graph(raw_config: DictConfig, values: dict[str, Any]) -> tuple[Config, Graph]:
    """Validate the resolved `values` of the config, and build the pipeline's graph from it."""
    path = find_pipeline(str(raw_config.pipeline), packaged_folder("pipelines"), Path.cwd())
    allow_plugins_from(Path.cwd())
    allow_plugins_from(path.parent)
    config = parse(Config, values, guess_key=intended_setting)
    pipeline = read_pipeline(path, packaged_folder("pipelines"))
    graph = build_graph(pipeline, with_checkpoint_settings(raw_config, config, pipeline))
    graph = with_publish_stage(graph, config.publish)
    if config.objective:
        check_objective(config.objective, graph)
    return config, graph


def with_publish_stage(graph: Graph, settings: Publishing) -> Graph:
    """It waits for every other stage, so that no draft gets out past a gate or a failure."""
    publishes_itself = any(isinstance(spec.stage, Maintain) for spec in graph.values())
    if publishes_itself or not (settings.path or settings.repo):
        return graph
    convert = graph["convert"].stage if "convert" in graph else None
    if not isinstance(convert, Convert) or "publish" in graph:
        raise UserError(
            "publish needs a pipeline with the stage 'convert', and with none called 'publish'. "
            "Use pipeline=convert draft.path=DRAFT."
        )
    if not convert.draft.is_trained:
        raise UserError(f"draft={convert.draft.name} has no weights of its own to publish.")
    if convert.draft.trained().served_format not in convert.formats():
        raise UserError(
            "What is published is the folder for vLLM. Add speculators to convert.formats."
        )
    needed_by_others = {need for spec in graph.values() for need in spec.needs.values()}
    needs = {
        name: name
        for name, spec in graph.items()
        if name == "convert" or name not in needed_by_others or isinstance(spec.stage, EngineStage)
    }
    stage = Publish(
        target=convert.target,
        draft=convert.draft,
        publish=settings,
        measurements=[name for name in graph if _measures_the_draft(name, graph)],
        run_id=uuid.uuid4().hex,
    )
    return graph | {"publish": StageSpec(stage, needs)}


def _measures_the_draft(name: str, graph: Graph) -> bool:
    """Whether a stage measures the draft of `convert`, in any format, and not some other one."""
    stage, converted = graph[name].stage, graph[name].needs.get("convert")
    if not (isinstance(stage, EngineStage) and converted and stage.uses("convert")):
        return False
    return _origin(graph[converted]) in (None, _origin(graph["convert"]))


def _origin(spec: StageSpec) -> str | None:
    """Where a `Convert` stage takes its draft from. Of a user's own stage, that is not known."""
    if not isinstance(spec.stage, Convert):
        return None
    if spec.stage.uses("train"):
        return f"the stage {spec.needs['train']}"
    path = spec.stage.draft.trained().path
    return os.path.realpath(path) if path else "the target"


def check_objective(objective: str, graph: Graph) -> None:
    """Refuse an objective, `STAGE.METRIC`, that names no stage or misspells a built-in metric.

    Any other name might be right, since a user's stage can return what it likes. It is checked
    once the job has its metrics.
    """
    stage_name, _, metric_path = objective.partition(".")
    check_stage_name("objective", stage_name, graph)
    stage = graph[stage_name].stage
    if isinstance(stage, Evaluate):
        stage.eval.refuse_suite(f"objective={objective}")
    if not type(stage).__module__.startswith("specflow.stages."):
        return
    known = {field.name for field in fields(stage.result_type)} | set(RowWarning)
    metric, dot, subkey = metric_path.partition(".")  # as in acceptance_by_position.0
    if metric in known:
        return
    if similar := get_close_matches(metric, sorted(known), n=1, cutoff=_MIN_SIMILARITY):
        raise UserError(
            f"objective: the stage '{stage_name}' has no number '{metric}'. "
            f"Did you mean '{stage_name}.{similar[0]}{dot}{subkey}'?"
        )


def default_objectives(graph: Graph) -> list[str]:
    """What to rank a job by if the user names nothing. A suite's figures never choose a job."""
    on_suites = tuple(
        f"{name}."
        for name, spec in graph.items()
        if isinstance(spec.stage, Evaluate) and spec.stage.eval.suite
    )
    return [objective for objective in DEFAULT_OBJECTIVES if not objective.startswith(on_suites)]
