"""Predicts what an engine should have measured, and stops or warns if it measured otherwise.

Training's prediction is for its own held-out replies, which an engine repeats only if they are
greedy. So where any are sampled, all the measured replies get a prediction from their own tokens,
which never sees what the engine accepted.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specflow.base.acceptance import (
    PREDICTED_DEPTH,
    ExpectedSteps,
    expected_acceptance,
    greedy_steps,
)
from specflow.base.decode_requests import Reply, Request
from specflow.base.errors import UserError, first_line
from specflow.engines.engine import Engine, Session
from specflow.evaluation.harness import Harness
from specflow.evaluation.results import EvaluateResult
from specflow.flow.metrics import ABSENT
from specflow.target.config import Target

# How far a measured acceptance length may be from the predicted one: this share of the part above
# 1, and never less than this number itself.
_MAX_GAP = 0.1
_NEXT_TO_NOTHING = 0.05  # accepted draft tokens per step
_MIN_EXPECTED_TOKENS = 5  # where fewer are expected in all, chance may well give none
_MAX_REPEATED_NGRAMS = 0.3  # above this share, the replies count as looping
# Given through `engine.args`, these have vLLM draft or accept by a rule that is not predicted.
_VLLM_RULES = ("draft_sample_method", "rejection_sample_method")


def add_greedy_prediction(
    result: EvaluateResult,
    harness: Harness,
    requests: Sequence[Request],
    predictions: Iterable[dict[str, Any]],
    is_sampled: bool,
) -> None:
    """Add training's prediction, from its rows with the `runs` of each held-out prompt.

    If training covered these prompts and settings, the prediction is worked out for exactly them.
    Otherwise it is training's overall figure, with the reasons why that is not comparable.
    """
    tokens, limit = result.num_draft_tokens, result.max_new_tokens
    # Some drafts guess differently for each draft length, and their rows say which it was.
    rows = [row for row in predictions if row.get("draft_tokens") in (None, tokens)]
    is_too_deep = tokens > PREDICTED_DEPTH and any(not row.get("draft_tokens") for row in rows)
    runs = {row["prompt"]: row["runs"] for row in rows}
    keys = [request.key for request in requests]
    differences = {
        "another block length": not runs,
        "other prompts or grammars": runs and not all(key in runs for key in keys),
        "longer replies": limit > harness.metadata["held_out_tokens"],
        f"more than {PREDICTED_DEPTH} draft tokens": is_too_deep,
        "sampling": is_sampled,
    }
    reasons = [name for name, differs in differences.items() if differs]
    _set_comparable(result, harness, requests, reasons)
    if result.comparable:
        cut = not harness.engine.counts_past_limit
        _set_prediction(result, [greedy_steps(runs[key], tokens, limit, cut) for key in keys])
    else:
        result.predicted_acceptance_length = harness.metadata["acceptance_length"]


def continue_replies(
    baseline: Session,
    requests: Sequence[Request],
    replies: list[Reply],
    engine: Engine,
    draft_tokens: int,
    max_length: int,
) -> list[list[int]]:
    """Return the replies' tokens, sampled on past the limit as far as a last step verifies.

    `max_length` is the target's context. A grammar cannot be taken up midway.
    """
    tokens = [list(reply.tokens) for reply in replies]
    tails: dict[int, Request] = {}
    for index, request in enumerate(requests):
        prompt = request.prompt + tokens[index]
        limit = min(draft_tokens, max_length - len(prompt))
        if _counts_unseen(engine, request, tokens[index]) and limit > 0 and not request.grammar:
            seed = request.seed + len(requests)  # one that no reply was sampled with
            tails[index] = replace(request, prompt=prompt, max_new_tokens=limit, seed=seed)
    if tails:
        batch = list(tails.values())
        written = baseline.complete_replies(batch, baseline.generate(batch))
        for index, tail in zip(tails, written, strict=True):
            tokens[index] += tail.tokens
    return tokens


def _counts_unseen(engine: Engine, request: Request, reply: list[int]) -> bool:
    """Whether the last step may have counted tokens that the length limit cut off."""
    is_cut_off = len(reply) >= request.max_new_tokens and reply[-1] not in request.stop_ids
    return is_cut_off and engine.counts_past_limit


def add_sampled_prediction(
    result: EvaluateResult,
    harness: Harness,
    requests: Sequence[Request],
    replies: list[list[int]],
    checkpoint: Path | None,
) -> None:
    """Add a prediction for the replies of `continue_replies`, or a warning if there can be none.

    `checkpoint` is training's own, if there is one, so that a faulty export shows as a gap.
    """
    from torch import OutOfMemoryError

    engine = harness.engine
    try:
        folder = checkpoint or harness.folder_for_prediction()
        predictions = harness.predict(folder, requests, replies, cut=not engine.counts_past_limit)
    except (UserError, OutOfMemoryError) as error:  # the measurement is still worth keeping
        result.warnings.insert(0, f"Nothing is predicted for sampling: {first_line(error)}")
        return

    _set_prediction(result, predictions[harness.settings.draft_sample_method or "greedy"])
    result.predicted_by_draft_sample_method = {
        method: expected_acceptance(expected)["acceptance_length"]
        for method, expected in predictions.items()
        if method == "greedy" or engine.samples_drafts
    }
    overridden = users_speculative_config(harness)
    reasons = [f"speculative_config.{name}" for name in _VLLM_RULES if name in overridden]
    pairs = zip(requests, replies, strict=True)
    if any(request.grammar and _counts_unseen(engine, request, reply) for request, reply in pairs):
        reasons.append("replies under a grammar that reach the length limit")
    _set_comparable(result, harness, requests, reasons)


def users_speculative_config(harness: Harness) -> dict[str, Any]:
    """What the user lays over specflow's `speculative_config` through vLLM's own arguments."""
    return (harness.target.vllm_args | harness.engine.args).get("speculative_config") or {}


def _set_prediction(result: EvaluateResult, replies: list[ExpectedSteps]) -> None:
    figures = expected_acceptance(replies)
    result.predicted_acceptance_length = figures["acceptance_length"]
    result.predicted_acceptance_by_position = figures["acceptance_by_position"]


def _set_comparable(
    result: EvaluateResult, harness: Harness, requests: Sequence[Request], differences: list[str]
) -> None:
    """It is not, given any `differences`, or if the engine does what no prediction models."""
    options = [f"eval.{name}" for name in sorted(harness.settings.drafting_options())]
    has_grammars = any(request.grammar for request in requests)
    under_grammars = harness.engine.grammar_caveat(harness.settings) if has_grammars else None
    reasons = ", ".join(filter(None, [*differences, *options, under_grammars]))
    result.comparable, result.not_comparable_because = not reasons, reasons or ABSENT


def check_acceptance(result: EvaluateResult, recorded: float | None, steps: int) -> None:
    """Raise `UserError` if the engine cannot be running the draft that was trained.

    Any prediction shows that if next to nothing is accepted. One for these very prompts also shows
    it if over half of the predicted tokens are missing. `recorded` is the acceptance length that
    the draft's checkpoint has from its training, and `steps` is how many steps were measured.
    """
    predicted = result.predicted_acceptance_length or recorded or 1
    expected, accepted = predicted - 1, result.acceptance_length - 1  # tokens per step
    if expected < _MAX_GAP or expected * steps < _MIN_EXPECTED_TOKENS:
        return
    accepts_nothing = accepted < min(_NEXT_TO_NOTHING, expected / 10)
    assert result.acceptance_interval
    at_most = result.acceptance_interval[1] - 1
    if accepts_nothing or (result.comparable and at_most < expected / 2):
        raise UserError(
            f"{result.method()} measured an acceptance length of "
            f"{1 + accepted:.3f}, where {predicted:.3f} was predicted. The draft is damaged, is "
            "for another target or other prompts, or is misread by this engine. Check draft.path "
            "and target.path, or compare with another engine."
        )


def warnings(
    result: EvaluateResult,
    metadata: dict[str, Any],
    target: Target,
    longest: int,
    has_weights: bool = True,
) -> list[str]:
    """Return a sentence for each thing about a measurement that the user should look into.

    `longest` is the most tokens in a prompt and its reply. A draft without weights, such as a
    lookup, may well have nothing accepted, so that is no error.
    """
    messages = []
    engine = result.method()
    served, expected = result.acceptance_length, result.predicted_acceptance_length
    if served == 1 and has_weights:
        messages.append(
            f"{engine} accepted no draft token at all. The draft is untrained, is for "
            "another target, or is misread by this version."
        )
    elif result.comparable and abs(served - expected) > _MAX_GAP * max(expected - 1, 1):
        messages.append(
            f"{engine} measured {served:.2f} where specflow predicted {expected:.2f}. Check that "
            "it runs the target in the same precision, or compare with another engine."
        )
    if result.failed_replies:
        messages.append(
            f"{result.failed_replies} of the replies ended where the target's logits were NaN or "
            "infinite. Try target.dtype=float32."
        )
    trained_options = metadata.get("template_options", target.template_options)
    if trained_options != target.template_options:
        messages.append(
            f"The draft was trained with the template options {trained_options}, and is measured "
            f"and served with {target.template_options}, as you set them. It may accept less."
        )
    if longest > 2 * metadata.get("trained_length", longest):
        messages.append(
            f"Sequences reach {longest} tokens, and the draft was trained on at most "
            f"{metadata['trained_length']}. Expect lower acceptance there."
        )
    if result.repeated_ngrams > _MAX_REPEATED_NGRAMS:
        messages.append(
            f"{result.repeated_ngrams:.0%} of the replies' 4-grams are repeats. Looping text "
            "inflates acceptance."
        )
    return messages
