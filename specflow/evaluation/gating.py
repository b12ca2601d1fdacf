"""Has the `gate` settings, and judges a draft against a baseline on the same prompts."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import PositiveInt

from specflow.base.intervals import (
    CONFIDENCE,
    Counts,
    PromptCounts,
    acceptance_interval,
    difference_interval,
    length_of,
    margin_of_mean,
)
from specflow.base.settings import Settings
from specflow.drafts.config import Method
from specflow.evaluation.prompts import PromptSet

# A draft passes only if a loss of this share of the baseline's acceptance length is ruled out.
TOLERATED_LOSS = 0.05
# A few prompts can happen to show the same small difference, and so give a narrow interval. The
# lower end assumes that they vary at least this much, as a share of the baseline's length.
_MIN_DEVIATION = 0.06
_MAX_PROMPTS = 1_000_000  # that the gate would ask for


class Gating(Settings):
    """What to compare a draft with, and how."""

    baseline: str | None = None  # a folder, a hub name or ngram; null in a refresh: draft.path
    baseline_draft: Method | None = None  # its `draft` settings; null: as its checkpoint says
    # auto: by prediction if engine=auto finds no vLLM, and else in the engine.
    by: Literal["auto", "engine", "prediction"] = "auto"
    concurrency: PositiveInt | None = None  # null: the engine's choice, as nothing is timed

    unkeyed = {"baseline"}  # `baseline_draft` has its content


def judge(
    prompt_counts: PromptCounts,
    baseline: PromptCounts,
    confidence: float = CONFIDENCE,
    is_copy: bool = False,
) -> dict[str, Any]:
    """Compare two drafts. Every verdict but `inconclusive` is what the whole interval says.

    `is_copy` says that they have the same weights, so that a tie is no accident.
    """
    difference = length_of(prompt_counts) - length_of(baseline)
    low, high = difference_interval(prompt_counts, baseline, confidence)
    if not is_copy:
        deviation = _MIN_DEVIATION * length_of(baseline)
        low = min(low, difference - margin_of_mean(deviation, len(baseline), confidence))
    if high < 0:
        verdict = "worse"
    elif low > -TOLERATED_LOSS * length_of(baseline):
        verdict = "better" if low > 0 else "same"
    else:
        verdict = "inconclusive"
    return {
        "verdict": verdict,
        "difference": difference,
        "interval": [low, high],
        "acceptance_length": length_of(prompt_counts),
        "baseline_acceptance_length": length_of(baseline),
    }


def is_clear_loss(judged: dict[str, Any]) -> bool:
    """Whether the whole interval of a result of `judge` is a loss of more than 5%."""
    return bool(judged["interval"][1] < -TOLERATED_LOSS * judged["baseline_acceptance_length"])


def _more_prompts(judged: dict[str, Any], prompts: int) -> int:
    """About how many more prompts would decide, if they were like these."""
    difference, (low, high) = judged["difference"], judged["interval"]
    tolerated = TOLERATED_LOSS * judged["baseline_acceptance_length"]

    def decides(more: int) -> bool:
        narrowing = margin_of_mean(1, prompts + more) / margin_of_mean(1, prompts)
        passes = difference + narrowing * (low - difference) > -tolerated
        return bool(passes or difference + narrowing * (high - difference) < 0)

    return bisect_left(range(_MAX_PROMPTS), True, lo=1, key=decides)


def gate_metrics(
    prompt_set: PromptSet,
    counts: Sequence[Counts],
    baseline_counts: Sequence[Counts],
    draft_tokens: int,
    is_copy: bool = False,
) -> dict[str, Any]:
    """Judge all the prompts, and each category. The counts have an entry for each request."""
    prompt_counts, baseline = (
        prompt_set.prompt_counts(counts),
        prompt_set.prompt_counts(baseline_counts),
    )
    ours, theirs = (
        prompt_set.counts_by_group(side, prompt_set.categories)
        for side in (counts, baseline_counts)
    )
    names = [name for name in ours if len(ours[name]) > 1]  # one prompt has no interval
    # Bonferroni's correction, or else one category in forty would be worse by chance.
    confidence = 1 - (1 - CONFIDENCE) / max(len(names), 1)
    by_category = {
        name: {"prompts": prompt_set.categories.count(name)}
        | judge(ours[name], theirs[name], confidence, is_copy)
        for name in names
    }
    metrics = judge(prompt_counts, baseline, is_copy=is_copy)
    if any(map(is_clear_loss, by_category.values())):
        metrics["verdict"] = "worse"
    is_open = metrics["verdict"] == "inconclusive"
    return metrics | {
        "more_prompts": _more_prompts(metrics, len(baseline)) if is_open else None,
        "acceptance_interval": acceptance_interval(prompt_counts, draft_tokens),
        "baseline_acceptance_interval": acceptance_interval(baseline, draft_tokens),
        "by_category": by_category,
        "worse_categories": [name for name in names if by_category[name]["verdict"] == "worse"],
    }


def before_and_after(judged: dict[str, Any]) -> str:
    lengths = judged["acceptance_length"], judged["baseline_acceptance_length"]
    return "its acceptance length is {:.3f}, against {:.3f}".format(*lengths)


def gate_rejection(metrics: dict[str, Any]) -> str | None:
    """Return why the draft does not pass, if it does not."""
    if metrics["verdict"] == "inconclusive":
        return (
            f"The gate is inconclusive: {metrics['prompts']} prompts cannot rule out that the "
            f"draft is {TOLERATED_LOSS:.0%} worse ({before_and_after(metrics)}). About "
            f"{metrics['more_prompts']} more would decide it: give them with eval.prompts, or with "
            "more data and data.held_out."
        )
    if metrics["verdict"] != "worse":
        return None
    where, judged = "", metrics
    if metrics["interval"][1] >= 0:
        categories = metrics["by_category"]
        name = next(name for name in categories if is_clear_loss(categories[name]))
        where, judged = f" in the category '{name}'", categories[name]
    return (
        f"The draft is worse than the baseline{where}: {before_and_after(judged)}. Keep serving "
        "the baseline."
    )


def gate_warnings(metrics: dict[str, Any]) -> list[str]:
    """Return a sentence for each thing that the verdict alone does not show."""
    messages = []
    if metrics["verdict"] != "worse" and metrics["worse_categories"]:
        messages.append(
            f"The draft got a little worse in: {', '.join(metrics['worse_categories'])}."
        )
    if metrics["draft"] != metrics["baseline_draft"]:
        messages.append(
            f"A step of {metrics['draft']} and one of {metrics['baseline_draft']} take different "
            "times, and the gate compares only acceptance. Time both with pipeline=evaluate."
        )
    return messages
