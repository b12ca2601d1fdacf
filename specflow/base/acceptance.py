"""Acceptance, in the one definition that training and every engine share."""

from collections.abc import Iterable, Sequence
from typing import Any

from specflow.base.files import digest

DRAFT_TOKENS = 3  # what training's figure assumes, and the default of eval.num_draft_tokens
PREDICTED_DEPTH = 8  # the most draft tokens for which training leaves a prediction


def acceptance(accepted: Iterable[int], draft_tokens: int) -> dict[str, Any]:
    """From the number of draft tokens that each verification step accepted."""
    counts = list(accepted)
    steps = max(len(counts), 1)
    return {
        "acceptance_length": 1 + sum(counts) / steps,
        "acceptance_by_position": [sum(n > k for n in counts) / steps for k in range(draft_tokens)],
    }


def accepted_per_step(
    runs: Sequence[int], draft_tokens: int, max_new_tokens: int | None = None, cut: bool = False
) -> list[int]:
    """The steps that a decoder would take through a greedy reply.

    `runs[i]` is how many draft tokens in a row are right when drafting starts after reply token
    `i`. The first token comes with the prompt's pass, and nothing is drafted after the last.
    With `cut`, the last step counts only what the reply has room for.
    """
    length = min(len(runs), max_new_tokens or len(runs))
    accepted, at = [], 0
    while at < length - 1:
        accepted.append(min(runs[at], draft_tokens, length - at - 2 if cut else draft_tokens))
        at += accepted[-1] + 1
    return accepted


def prompt_key(prompt: list[int], grammar: str | None) -> str:
    """By which evaluate finds training's prediction for the same request."""
    return digest([prompt, grammar] if grammar else prompt)


def repeated_share(tokens: Sequence[int], size: int = 4) -> tuple[int, int]:
    """How many of a reply's n-grams have occurred in it before, and how many it has."""
    grams = [tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1)]
    return len(grams) - len(set(grams)), len(grams)
