"""Times an engine on prompts, and turns its replies into figures. Imports no torch."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from specflow.base.acceptance import acceptance
from specflow.base.errors import UserError
from specflow.base.intervals import Counts, acceptance_interval, length_of
from specflow.base.requests import Reply, Request
from specflow.engines.engine import Session
from specflow.evaluation.prompts import PromptSet

_WARM_UP_TOKENS = 8


@dataclass
class TimedReplies:
    """The replies to a set of requests, and the wall-clock time that they took together."""

    replies: list[Reply]
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return sum(len(reply.tokens) for reply in self.replies) / self.seconds


def time_requests(
    session: Session,
    requests: Sequence[Request],
    concurrency: int,
    on_reply: Callable[[], None] = lambda: None,
) -> TimedReplies:
    """Warm the engine up, then time all the requests, including the passes over their prompts."""
    warm_up = [
        replace(request, max_new_tokens=min(request.max_new_tokens, _WARM_UP_TOKENS))
        for request in requests[:concurrency]
    ]
    session.generate(warm_up, concurrency=concurrency)
    started = time.perf_counter()
    replies = session.generate(requests, on_reply, concurrency)
    seconds = time.perf_counter() - started
    if all(reply.refusal for reply in replies):
        raise UserError(f"No prompt got a whole reply: {replies[0].refusal}.")
    return TimedReplies(session.complete_replies(requests, replies), seconds)


def acceptance_metrics(replies: Sequence[Reply], draft_tokens: int) -> dict[str, Any]:
    """The acceptance length over all steps, and the rate at each of `draft_tokens` positions.

    `failed_replies`, if there are any, counts those that the engine had to give up.
    """
    metrics = acceptance(chain(*(reply.accepted for reply in replies)), draft_tokens)
    failed = sum(bool(reply.refusal) for reply in replies)
    return metrics | {"failed_replies": failed} if failed else metrics


def acceptance_length(replies: Sequence[Reply]) -> float:
    return float(acceptance_metrics(replies, draft_tokens=0)["acceptance_length"])


def by_group(
    prompt_set: PromptSet, replies: Sequence[Reply], groups: Sequence[Any], draft_tokens: int
) -> dict[Any, dict[str, Any]]:
    """The acceptance length in each group. `groups` has one label for each reply."""
    counts = [Counts.of(reply.accepted) for reply in replies]
    return {
        group: {
            "prompts": groups.count(group),
            "acceptance_length": length_of(prompt_counts),
            "acceptance_interval": acceptance_interval(prompt_counts, draft_tokens),
        }
        for group, prompt_counts in prompt_set.counts_by_group(counts, groups).items()
    }


def by_prompt_length(
    prompt_set: PromptSet, replies: Sequence[Reply], draft_tokens: int
) -> dict[str, Any]:
    """The acceptance length in bands of prompt length that double: "32-63", "64-127" and so on."""
    band_starts = [1 << (len(request.prompt).bit_length() - 1) for request in prompt_set.requests]
    bands = by_group(prompt_set, replies, band_starts, draft_tokens)
    return {f"{start}-{2 * start - 1}": figures for start, figures in bands.items()}


def repeated_ngrams(replies: Sequence[Reply], size: int = 4) -> float:
    """The share of n-grams that came earlier in the same reply, which is high if replies loop."""
    repeated = total = 0
    for reply in replies:
        starts = range(len(reply.tokens) - size + 1)
        total += len(starts)
        repeated += len(starts) - len({tuple(reply.tokens[at : at + size]) for at in starts})
    return repeated / max(total, 1)
