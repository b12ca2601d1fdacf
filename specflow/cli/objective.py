"""Say what a job may be ranked by, and catch a faulty `objective` before the stages run."""

from dataclasses import fields
from difflib import get_close_matches

from specflow.base.errors import UserError
from specflow.chat.row_warnings import RowWarning
from specflow.flow.graph import Graph
from specflow.flow.plan import check_stage_name
from specflow.stages import Evaluate

# With no objective set, a job is ranked by the first of these that it has.
DEFAULT_OBJECTIVES = (
    "evaluate.acceptance_length",
    "tune.speedup",
    "gate.acceptance_length",
    "train.acceptance_length",
)
_MIN_SIMILARITY = 0.7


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
