"""Plan the debug experiment in this process, without checking or running it."""

from specflow.base.settings import parse
from specflow.cli.config import Config, packaged_folder
from specflow.cli.job import _resolve
from specflow.flow.forcing import Forcer
from specflow.flow.graph import build_graph, read_pipeline
from specflow.flow.plan import make_plan
from tests.support import compose


def plan_of(folder, *overrides):
    raw_config = compose("+experiment=debug", *overrides)
    config = parse(Config, _resolve(raw_config))
    pipelines = packaged_folder("pipelines")
    graph = build_graph(read_pipeline(pipelines / "train.yaml", pipelines), raw_config)
    return make_plan(graph, folder / "store", config.until, config.force, Forcer("test"))


def keys_of(folder, *overrides):
    plan = plan_of(folder, *overrides)
    return {name: step.artifact.key for name, step in plan.items() if step.artifact}
