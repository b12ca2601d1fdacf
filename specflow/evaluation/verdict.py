"""Compares what an engine measured with what was predicted, and stops or warns if they differ."""

from collections.abc import Iterable
from typing import Any

from specflow.base.acceptance import PREDICTED_DEPTH, expected_acceptance, greedy_steps, prompt_key
from specflow.base.errors import UserError
from specflow.base.requests import Request
from specflow.target.config import Target

# How far a measured acceptance length may be from the predicted one: this share of the part above
# 1, and never less than this number itself.
_MAX_GAP = 0.1
_NEXT_TO_NOTHING = 0.05  # accepted draft tokens per step
_MIN_EXPECTED_TOKENS = 5  # where fewer are expected in all, chance may well give none
_MAX_REPEATED_NGRAMS = 0.3  # above this share, the replies count as looping


def compare_with_prediction(
    predictions: Iterable[dict[str, Any]],
    requests: list[Request],
    measured: dict[str, Any],
    about: dict[str, Any],
    engine_differences: set[str],
    cut_at_limit: bool,
) -> dict[str, Any]:
    """Return the acceptance that is predicted for greedy replies, and whether it is comparable.

    If training covered these prompts and settings, the prediction is worked out for exactly them.
    Otherwise it is training's overall figure, with the reasons why that is not comparable.

    Args:
        predictions: Training's rows, each with the `runs` of one held-out prompt, as
            `greedy_steps` takes them.
        requests: What the engine was given.
        measured: The metrics of that measurement.
        about: The draft's metadata.
        engine_differences: Names for whatever the engine did beyond drafting a plain chain.
        cut_at_limit: Whether the engine leaves out accepted tokens that the length limit cuts off.
    """
    tokens, limit = measured["num_draft_tokens"], measured["max_new_tokens"]
    # Some drafts guess differently for each draft length, and their rows say which it was.
    rows = [row for row in predictions if row.get("draft_tokens") in (None, tokens)]
    is_too_deep = tokens > PREDICTED_DEPTH and any(not row.get("draft_tokens") for row in rows)
    runs = {row["prompt"]: row["runs"] for row in rows}
    keys = [prompt_key(request.prompt, request.grammar) for request in requests]
    differences = {
        "another block length": not runs,
        "other prompts or grammars": runs and not all(key in runs for key in keys),
        "longer replies": limit > about["held_out_tokens"],
        f"more than {PREDICTED_DEPTH} draft tokens": is_too_deep,
        "sampling": measured["temperature"] > 0,
        **dict.fromkeys(sorted(engine_differences), True),
    }
    if reasons := [name for name, differs in differences.items() if differs]:
        return {
            "predicted_acceptance_length": about["acceptance_length"],
            "comparable": False,
            "not_comparable_because": ", ".join(reasons),
        }
    replies = [greedy_steps(runs[key], tokens, limit, cut_at_limit) for key in keys]
    figures = expected_acceptance(replies)
    return {f"predicted_{name}": value for name, value in figures.items()} | {"comparable": True}


def check_acceptance(metrics: dict[str, Any], recorded: float | None, steps: int) -> None:
    """Raise `UserError` if the engine cannot be running the draft that was trained.

    Any prediction shows that if next to nothing is accepted. One for these very prompts also shows
    it if over half of the predicted tokens are missing.

    Args:
        metrics: Those of the measurement, with the prediction if there is one.
        recorded: The acceptance length that the draft's checkpoint has from its training.
        steps: How many verification steps were measured.
    """
    predicted = metrics.get("predicted_acceptance_length") or recorded or 1
    expected, accepted = predicted - 1, metrics["acceptance_length"] - 1  # tokens per step
    if expected < _MAX_GAP or expected * steps < _MIN_EXPECTED_TOKENS:
        return
    accepts_nothing = accepted < min(_NEXT_TO_NOTHING, expected / 10)
    at_most = metrics["acceptance_interval"][1] - 1
    if accepts_nothing or (metrics.get("comparable") and at_most < expected / 2):
        raise UserError(
            f"{metrics['engine']} {metrics['engine_version']} measured an acceptance length of "
            f"{1 + accepted:.3f}, where {predicted:.3f} was predicted. The draft is damaged, is "
            "for another target or other prompts, or is misread by this engine. Check draft.path "
            "and target.path, or compare with another engine."
        )


def warnings(
    metrics: dict[str, Any],
    about: dict[str, Any],
    target: Target,
    longest: int,
    has_weights: bool = True,
) -> list[str]:
    """Return a sentence for each thing about a measurement that the user should look into.

    `longest` is the most tokens in a prompt and its reply. A draft without weights, such as a
    lookup, may well have nothing accepted, so that is no fault.
    """
    messages = []
    engine = f"{metrics['engine']} {metrics['engine_version']}"
    served, expected = metrics["acceptance_length"], metrics.get("predicted_acceptance_length", 1)
    if served == 1 and has_weights:
        messages.append(
            f"{engine} accepted no draft token at all. The draft is untrained, is for "
            "another target, or is misread by this version."
        )
    elif metrics.get("comparable") and abs(served - expected) > _MAX_GAP * max(expected - 1, 1):
        messages.append(
            f"{engine} measured {served:.2f} where specflow predicted {expected:.2f}. Check that "
            "it runs the target in the same precision, or compare with another engine."
        )
    looked_up = metrics.get("lookup_acceptance_length", 1)
    if has_weights and looked_up > served:
        outside = metrics.get("outside_vocabulary")
        cause = f" {outside:.0%} of their tokens are outside its vocabulary." if outside else ""
        messages.append(
            f"N-gram lookup, which needs no training, would accept {looked_up:.2f} on these "
            f"replies, and the draft accepts {served:.2f}.{cause} Train on prompts like these, or "
            "try draft=ngram."
        )
    if failed := metrics.get("failed_replies"):
        messages.append(
            f"{failed} of the replies ended where the target's logits were NaN or infinite. Try "
            "target.dtype=float32."
        )
    trained_options = about.get("template_options", target.template_options)
    if trained_options != target.template_options:
        messages.append(
            f"The draft was trained with the template options {trained_options}, and is measured "
            f"and served with {target.template_options}, as you set them. It may accept less."
        )
    if longest > 2 * about.get("trained_length", longest):
        messages.append(
            f"Sequences reach {longest} tokens, and the draft was trained on at most "
            f"{about['trained_length']}. Expect lower acceptance there."
        )
    if metrics["repeated_ngrams"] > _MAX_REPEATED_NGRAMS:
        messages.append(
            f"{metrics['repeated_ngrams']:.0%} of the replies' 4-grams are repeats. Looping text "
            "inflates acceptance."
        )
    return messages
