"""Set what an engine measured against what training predicted, and name what looks wrong."""

from collections.abc import Iterable
from typing import Any

from specflow.base.acceptance import PREDICTED_DEPTH, acceptance, accepted_per_step, prompt_key
from specflow.base.requests import Request
from specflow.target.config import Target

_MAX_GAP = 0.1  # of the predicted acceptance length above 1, and never under 0.1 itself
_LOOPING = 0.3  # share of repeated n-grams


def predicted(
    predictions: Iterable[dict[str, Any]],
    requests: list[Request],
    measured: dict[str, Any],
    about: dict[str, Any],
    options: set[str],
    cut: bool,
) -> dict[str, Any]:
    """The prediction for just these prompts and settings, where there is one; else training's.

    `options` names what the engine did beyond drafting a plain chain. `cut` is as in `accepted_per_step`.
    """
    tokens, limit = measured["num_draft_tokens"], measured["max_new_tokens"]
    rows = (row for row in predictions if row.get("draft_tokens") in (None, tokens))
    runs = {row["prompt"]: row["runs"] for row in rows}
    keys = [prompt_key(request.prompt, request.grammar) for request in requests]
    differences = {
        "another block length": not runs,
        "other prompts or grammars": runs and not all(key in runs for key in keys),
        "longer replies": limit > about["held_out_tokens"],
        f"more than {PREDICTED_DEPTH} draft tokens": tokens > PREDICTED_DEPTH,
        "sampling": measured["temperature"] > 0,
        **dict.fromkeys(sorted(options), True),
    }
    if found := [name for name, differs in differences.items() if differs]:
        return {
            "predicted_acceptance_length": about["acceptance_length"],
            "comparable": False,
            "not_comparable_because": ", ".join(found),
        }
    figures = acceptance(
        (n for key in keys for n in accepted_per_step(runs[key], tokens, limit, cut)), tokens
    )
    return {f"predicted_{name}": value for name, value in figures.items()} | {"comparable": True}


def warnings(
    metrics: dict[str, Any],
    about: dict[str, Any],
    target: Target,
    longest: int,
    has_weights: bool = True,
) -> list[str]:
    """A draft without weights, such as a lookup, may well accept nothing."""
    found = []
    engine = f"{metrics['engine']} {metrics['engine_version']}"
    served, expected = metrics["acceptance_length"], metrics.get("predicted_acceptance_length", 1)
    if served == 1 and has_weights:
        found.append(
            f"FAULT: {engine} accepted no draft token at all. The draft is untrained, is for "
            "another target, or is misread by this version."
        )
    elif metrics.get("comparable") and abs(served - expected) > _MAX_GAP * max(expected - 1, 1):
        found.append(
            f"{engine} measured {served:.2f} where training predicted {expected:.2f}. Check that "
            "it runs the target in the same precision, or compare with another engine."
        )
    trained_options = about.get("template_options", target.template_options)
    if trained_options != target.template_options:
        found.append(
            f"The draft was trained with the template options {trained_options}, and is measured "
            f"with {target.template_options}. Set target.template_options to match."
        )
    if longest > 2 * about.get("trained_length", longest):
        found.append(
            f"Sequences reach {longest} tokens, and the draft was trained on at most "
            f"{about['trained_length']}. Expect lower acceptance there."
        )
    if metrics["repeated_ngrams"] > _LOOPING:
        found.append(
            f"{metrics['repeated_ngrams']:.0%} of the replies' 4-grams are repeats. Looping text "
            "inflates acceptance."
        )
    return found
