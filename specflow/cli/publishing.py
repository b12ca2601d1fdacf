"""Add the `publish` stage to the end of any pipeline, a user's own included."""

import uuid

from specflow.base.errors import UserError
from specflow.flow.graph import Graph, StageSpec
from specflow.publishing.config import Publishing
from specflow.stages import Convert
from specflow.stages.engine_stage import EngineStage
from specflow.stages.publish import Publish


def with_publish_stage(graph: Graph, settings: Publishing) -> Graph:
    """It waits for every other stage, so that no draft gets out past a gate or a failure."""
    if not settings.is_wanted():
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
        target=convert.target, draft=convert.draft, publish=settings, run_id=uuid.uuid4().hex
    )
    return graph | {"publish": StageSpec(stage, needs)}
