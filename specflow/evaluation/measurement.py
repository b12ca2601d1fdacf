"""Turns an engine's replies into figures. Imports no torch."""

from collections.abc import Sequence
from itertools import chain
from os.path import commonprefix
from typing import Any

from specflow.base.acceptance import acceptance
from specflow.base.decode_requests import Reply, Request
from specflow.base.intervals import Counts, acceptance_interval, length_of
from specflow.decoding.lookup import look_up
from specflow.drafts.ngram.config import Ngram
from specflow.evaluation.prompts import PromptSet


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
    """The acceptance length in each band of prompt length, from the shortest up."""
    bands = by_group(prompt_set, replies, list(map(prompt_band, prompt_set.requests)), draft_tokens)
    return dict(sorted(bands.items(), key=lambda item: int(item[0].partition("-")[0])))


def prompt_band(request: Request) -> str:
    """Bands of prompt length double: "32-63", "64-127" and so on."""
    start = 1 << (len(request.prompt).bit_length() - 1)
    return f"{start}-{2 * start - 1}"


def repeated_ngrams(replies: Sequence[Reply], size: int = 4) -> float:
    """The share of n-grams that came earlier in the same reply, which is high if replies loop."""
    repeated = total = 0
    for reply in replies:
        starts = range(len(reply.tokens) - size + 1)
        total += len(starts)
        repeated += len(starts) - len({tuple(reply.tokens[at : at + size]) for at in starts})
    return repeated / max(total, 1)


def lookup_acceptance_length(
    prompts: Sequence[list[int]], replies: Sequence[Reply], draft_tokens: int, cut: bool
) -> float:
    """Replay `draft=ngram`, with its default sizes, on replies that are already written.

    With `cut`, the last step counts as in `expected_steps`. Without, it can still fall short of
    an engine's, which also verifies guesses beyond the reply's end.
    """
    sizes = Ngram().lookup()
    accepted = []
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = prompt + reply.tokens
        known = len(prompt) + 1  # the first token comes with the prompt's pass
        while known < len(tokens):
            guesses = look_up(tokens[:known], sizes, draft_tokens)
            end = min(known + draft_tokens, len(tokens) - cut)
            accepted.append(len(commonprefix([guesses, tokens[known:end]])))
            known += accepted[-1] + 1
    return float(acceptance(accepted, draft_tokens)["acceptance_length"])


def share_outside(vocabulary: list[int] | None, replies: Sequence[Reply]) -> float | None:
    """The share of the replies' tokens that a draft with this vocabulary can never propose."""
    if vocabulary is None:
        return None
    known = set(vocabulary)
    is_outside = [token not in known for reply in replies for token in reply.tokens]
    return sum(is_outside) / max(len(is_outside), 1)
