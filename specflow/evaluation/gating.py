"""Has the `gate` settings, and judges a draft against a baseline on the same prompts."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import PositiveInt

from specflow.base.intervals import (
    CONFIDENCE,
    Tallies,
    Tally,
    acceptance_interval,
    difference_interval,
    length_of,
)
from specflow.base.settings import Settings
from specflow.drafts.config import Method
from specflow.evaluation.prompts import PromptSet

# If a loss of this share of the baseline's acceptance length could hide in `same`, the gate warns.
_NOTABLE_LOSS = 0.05


class Gating(Settings):
    """What to compare a draft with, and how."""

    baseline: str | None = None  # a folder, a hub name or ngram; null in a refresh: draft.path
    baseline_draft: Method | None = None  # its `draft` settings; null: as its checkpoint says
    # auto: by prediction if engine=auto finds no vLLM, and else in the engine.
    by: Literal["auto", "engine", "prediction"] = "auto"
    concurrency: PositiveInt | None = None  # null: the engine's choice, as nothing is timed

    unkeyed = {"baseline"}  # `baseline_draft` has its content


def judge(tallies: Tallies, baseline: Tallies, confidence: float = CONFIDENCE) -> dict[str, Any]:
    """Compare two drafts. One is better or worse only if the whole interval says so."""
    low, high = difference_interval(tallies, baseline, confidence)
    return {
        "verdict": "better" if low > 0 else "worse" if high < 0 else "same",
        "difference": length_of(tallies) - length_of(baseline),
        "interval": [low, high],
        "acceptance_length": length_of(tallies),
        "baseline_acceptance_length": length_of(baseline),
    }


def gate_metrics(
    prompt_set: PromptSet,
    counts: Sequence[Tally],
    baseline_counts: Sequence[Tally],
    draft_tokens: int,
) -> dict[str, Any]:
    """Judge all the prompts, and each category. The counts have an entry for each request."""
    tallies, baseline = prompt_set.tallies(counts), prompt_set.tallies(baseline_counts)
    ours, theirs = (
        prompt_set.tallies_by_group(side, prompt_set.categories)
        for side in (counts, baseline_counts)
    )
    names = [name for name in ours if len(ours[name]) > 1]  # one prompt has no interval
    # Bonferroni's correction, or else one category in forty would be worse by chance.
    confidence = 1 - (1 - CONFIDENCE) / max(len(names), 1)
    by_category = {
        name: {"prompts": prompt_set.categories.count(name)}
        | judge(ours[name], theirs[name], confidence)
        for name in names
    }
    return judge(tallies, baseline) | {
        "acceptance_interval": acceptance_interval(tallies, draft_tokens),
        "baseline_acceptance_interval": acceptance_interval(baseline, draft_tokens),
        "by_category": by_category,
        "worse_categories": [name for name in names if by_category[name]["verdict"] == "worse"],
    }


def gate_warnings(metrics: dict[str, Any]) -> list[str]:
    """Return a sentence for each thing that the verdict alone does not show."""
    messages = []
    verdict, largest_loss = metrics["verdict"], -metrics["interval"][0]
    if verdict == "same" and largest_loss > _NOTABLE_LOSS * metrics["baseline_acceptance_length"]:
        messages.append(
            f"These {metrics['prompts']} prompts cannot rule out a loss of {largest_loss:.2f} in "
            "acceptance length. Give more, with eval.prompts or data.held_out."
        )
    if verdict != "worse" and metrics["worse_categories"]:
        messages.append(f"The draft got worse in: {', '.join(metrics['worse_categories'])}.")
    if metrics["draft"] != metrics["baseline_draft"]:
        messages.append(
            f"A step of {metrics['draft']} and one of {metrics['baseline_draft']} take different "
            "times, and the gate compares only acceptance. Time both with pipeline=evaluate."
        )
    return messages
