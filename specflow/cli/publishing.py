"""Add the `publish` stage to the end of any pipeline, and keep what a serve command needs."""

import os
import uuid
from pathlib import Path

from specflow.base.errors import UserError
from specflow.cli.maintain_stage import Maintain
from specflow.flow.graph import Graph, StageSpec
from specflow.flow.inventory import entries, pin
from specflow.publishing.config import Publishing
from specflow.reporting.terminal import say
from specflow.stages import Convert
from specflow.stages.engine_stage import EngineStage
from specflow.stages.publish import Publish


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


def pin_merged_target(command: str, store: Path) -> None:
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
