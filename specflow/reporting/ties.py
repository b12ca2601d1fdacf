"""Tell whether two jobs of a sweep really differ, from the error bars of their objective."""

from pathlib import Path

from specflow.base.intervals import Interval, PromptCounts, difference_interval, read_counts
from specflow.flow.results import Results

# The metrics that have error bars, each with the metric that holds them.
_ERROR_BARS = {
    "acceptance_length": "acceptance_interval",
    "difference": "interval",
    "speedup": "speedup_range",
}


def error_bars(results: Results, name: str) -> Interval | None:
    """The interval or range of a metric such as `evaluate.speedup`, if it has one."""
    stage, _, metric = name.partition(".")
    if stage not in results.stages or metric not in _ERROR_BARS:
        return None
    return results.stages[stage].metrics.get(_ERROR_BARS[metric])


def are_tied(first: Results, second: Results, objective: str) -> bool:
    """Whether chance could explain the gap between two jobs.

    Acceptance on the same prompts is compared prompt by prompt, which resolves far smaller gaps.
    Anything else ties if its error bars overlap.
    """
    ours, theirs = _prompt_counts(first, objective), _prompt_counts(second, objective)
    if ours and ours.keys() == theirs.keys():
        low, high = difference_interval(ours, theirs)
        return low <= 0 <= high
    our_bars, their_bars = error_bars(first, objective), error_bars(second, objective)
    if our_bars and their_bars:
        return our_bars[0] <= their_bars[1] and their_bars[0] <= our_bars[1]
    return first.metric(objective) == second.metric(objective)


def _prompt_counts(results: Results, objective: str) -> PromptCounts:
    stage, _, metric = objective.partition(".")
    path = results.stages[stage].path if stage in results.stages else None
    return read_counts(Path(path)) if path and metric == "acceptance_length" else {}
