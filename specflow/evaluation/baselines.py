"""Computes, from the replies' tokens alone, two figures that put an acceptance in perspective."""

from collections.abc import Sequence
from os.path import commonprefix

from specflow.base.acceptance import acceptance
from specflow.base.requests import Reply
from specflow.decoding.lookup import look_up
from specflow.drafts.ngram.config import Ngram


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
