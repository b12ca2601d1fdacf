"""Results with plausible values in the fields that a test does not care about."""

from specflow.evaluation.gating import GateResult
from specflow.evaluation.results import EvaluateResult

_MEASURED = {
    "engine": "vllm",
    "engine_version": "9.9",
    "draft": "eagle3",
    "prompts": 12,
    "max_new_tokens": 24,
    "num_draft_tokens": 3,
    "temperature": 0.0,
    "acceptance_length": 2.0,
}


def evaluate_result(**metrics):
    speed = {"tokens_per_second": 15.0, "baseline_tokens_per_second": 10.0, "speedup": 1.5}
    rest = {"concurrency": 1, "acceptance_by_position": [0.6, 0.3, 0.1], "repeated_ngrams": 0.0}
    return EvaluateResult(**_MEASURED | speed | rest | metrics)


def gate_result(**metrics):
    baseline = {"baseline_acceptance_length": 2.1, "baseline_acceptance_interval": [2.0, 2.2]}
    judged = {"difference": -0.1, "interval": [-0.3, 0.1], "verdict": "inconclusive"}
    rest = {"by": "engine", "baseline_draft": "eagle3", "by_category": {}, "worse_categories": []}
    return GateResult(**_MEASURED | baseline | judged | rest | metrics)
