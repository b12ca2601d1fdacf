"""Compares greedy replies with a draft and without, and tells rounding from a fault.

Verifying several tokens at once rounds otherwise than decoding one, so two tokens whose logits
nearly tie can swap places. The logit margin is the gap between the two tokens that the replies
took where they first differ. Rounding explains only a small one. Imports no torch.
"""

import math
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from specflow.base.decode_requests import Reply, Request
from specflow.base.errors import UserError
from specflow.engines.engine import Engine, Session
from specflow.target.config import Target

# The largest margin that counts as a near-tie. Each is at least eight times the largest that was
# measured on a CPU. docs/engines.md has the measurements.
_NEAR_TIE_MARGINS = {"float32": 0.05, "float16": 0.25, "bfloat16": 2.0, "quantised": 5.0}


def near_tie_margin(engine: Engine, target: Target) -> float:
    """The largest logit margin that this engine's rounding explains."""
    shape = target.shape()
    embedding_and_head = 2 * shape.vocab_size * shape.hidden_size
    has_experts = shape.parameters > shape.active_parameters + embedding_and_head
    # In any dtype, rounding can send a token to another expert.
    precision = "quantised" if has_experts else engine.precision(target)
    return _NEAR_TIE_MARGINS.get(precision, _NEAR_TIE_MARGINS["quantised"])


def compare_outputs(
    baseline: Session,
    requests: Sequence[Request],
    expected: list[Reply],
    actual: list[Reply],
    max_margin: float,
) -> dict[str, Any]:
    """Count the `actual` replies that differ from the baseline's `expected` ones.

    Sampled replies differ by design, and are left out. Raises `UserError` if a greedy one differs
    at a logit margin above `max_margin`.
    """
    greedy_count = sum(not request.temperature for request in requests)
    if not greedy_count:
        return {}
    divergences = [
        {"prompt": index, **_divergence(baseline, request, plain, drafted)}
        for index, (request, plain, drafted) in enumerate(
            zip(requests, expected, actual, strict=True)
        )
        if not request.temperature and plain.tokens != drafted.tokens
    ]
    known = [found for found in divergences if not math.isnan(found["logit_margin"])]
    too_large = [found for found in known if found["logit_margin"] > max_margin]
    if too_large:
        worst = max(too_large, key=lambda found: found["logit_margin"])
        margin = worst["logit_margin"]
        how = f"by a logit margin of {margin:.3g}, where {max_margin:g} is a near-tie"
        if math.isinf(margin):
            how = "where one reply stops and the other goes on"
        raise UserError(
            f"The draft changes {len(too_large)} of {greedy_count} greedy replies by more than "
            f"rounding explains: prompt {worst['prompt']} differs at token {worst['token']}, "
            f"{how}.\n"
            "The engine verifies drafts wrongly, so do not serve with it. Try it without "
            "engine.args, or in another version, or use another engine. If it computes in a lower "
            "precision than target.dtype, raise eval.near_tie_margin."
        )
    metrics: dict[str, Any] = {
        "identical_outputs": 1 - len(divergences) / greedy_count,
        "differing_outputs": len(divergences),
        "near_ties": len(known),
        "near_tie_margin": max_margin,
    }
    if divergences:
        metrics["first_divergence"] = divergences[0]
    if known:
        metrics["largest_logit_margin"] = max(found["logit_margin"] for found in known)
    return metrics


def _divergence(
    baseline: Session, request: Request, plain: Reply, drafted: Reply
) -> dict[str, Any]:
    """Return the token at which two replies first differ, and the margin there. NaN is unknown."""
    shared = list(commonprefix([plain.tokens, drafted.tokens]))
    position, tokens = len(shared), request.prompt + shared
    shorter = min(plain, drafted, key=lambda reply: len(reply.tokens))
    if position == len(shorter.tokens):
        # Stopping is a token too, so no tie ends one reply where the other goes on.
        return {"token": position, "logit_margin": math.nan if shorter.refusal else math.inf}
    plain_token, drafted_token = plain.tokens[position], drafted.tokens[position]
    images = {"images": request.images} if request.images else {}  # not all engines take any
    if logits := baseline.next_logits(tokens, [plain_token, drafted_token], **images):
        margin = abs(logits[plain_token] - logits[drafted_token])
    elif request.grammar:  # the two highest logits may be of tokens that it forbids
        margin = math.nan
    else:
        margin = baseline.logit_margin(tokens)
    return {"token": position, "logit_margin": margin}
