"""Say what a job may be ranked by, and catch a faulty `objective` before the stages run."""

from difflib import get_close_matches

from specflow.base.errors import UserError, suggest
from specflow.chat.row_warnings import RowWarning
from specflow.flow.graph import Graph
from specflow.flow.results import DEFAULT_OBJECTIVES
from specflow.stages import Evaluate

# The metrics that are numbers or hold numbers, by the class of each built-in stage.
BUILT_IN_METRICS: dict[str, set[str]] = {
    "Prepare": {
        "characters",
        "duplicate_rows",
        "held_out_rows",
        "merged_rows",
        "prompt_tokens",
        "rows",
        "rows_with_replies",
        "skipped_rows",
        "train_rows",
        "turns",
        "validation_rows",
        "withheld_rows",
        *RowWarning,
    },
    "Generate": {
        "bytes",
        "reply_tokens",
        "resumed_shards",
        "rows",
        "samples",
        "skipped_rows",
        "tokens",
        *RowWarning,
    },
    "Train": {
        "acceptance_by_position",
        "acceptance_interval",
        "acceptance_length",
        "best_step",
        "held_out_prompts",
        "loss",
        "lr",
        "num_draft_tokens",
        "replaced_tokens",
        "resumed_from_step",
        "skipped_samples",
        "steps",
        "tokens_seen",
        "val_acceptance_length",
        "world_size",
    },
    "Evaluate": {
        "acceptance_by_category",
        "acceptance_by_position",
        "acceptance_by_prompt_length",
        "acceptance_interval",
        "acceptance_length",
        "baseline_tokens_per_second",
        "comparable",
        "concurrency",
        "constrained_prompts",
        "differing_outputs",
        "failed_replies",
        "first_divergence",
        "identical_outputs",
        "ignored_turns",
        "largest_logit_margin",
        "lookup_acceptance_length",
        "max_new_tokens",
        "near_tie_margin",
        "near_ties",
        "num_draft_tokens",
        "outside_vocabulary",
        "predicted_acceptance_by_position",
        "predicted_acceptance_length",
        "predicted_by_draft_sample_method",
        "prompts",
        "repeated_ngrams",
        "repeats",
        "skipped_prompts",
        "speedup",
        "speedup_range",
        "temperature",
        "tokens_per_second",
        "trained_prompts",
        # Only with eval.url:
        "failed_requests",
        "inter_token_latency_ms",
        "time_to_first_token_ms",
    },
    "Gate": {
        "acceptance_interval",
        "acceptance_length",
        "baseline_acceptance_interval",
        "baseline_acceptance_length",
        "by_category",
        "difference",
        "ignored_turns",
        "interval",
        "max_new_tokens",
        "more_prompts",
        "num_draft_tokens",
        "prompts",
        "skipped_prompts",
        "temperature",
        "trained_prompts",
    },
    "Tune": {"grid", "pays", "recommended", "schedule", "speedup"},
}
_MIN_SIMILARITY = 0.7


def check_objective(objective: str, graph: Graph) -> None:
    """Refuse an objective, `STAGE.METRIC`, that names no stage or misspells a built-in metric.

    Any other name might be right, since a user's stage can return what it likes. It is checked
    once the job has its metrics.
    """
    stage_name, _, metric_path = objective.partition(".")
    if stage_name not in graph:
        raise UserError(
            f"objective: there is no stage '{stage_name}'. {suggest(stage_name, graph)}"
        )
    stage = graph[stage_name].stage
    if isinstance(stage, Evaluate):
        stage.eval.refuse_suite(f"objective={objective}")
    stage_class = type(stage)
    if not stage_class.__module__.startswith("specflow.stages."):
        return
    known = BUILT_IN_METRICS.get(stage_class.__name__, set())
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
