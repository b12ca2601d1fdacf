"""Define acceptance length, in the one way that training and every engine share.

In a verification step, the target accepts some of the draft's tokens and adds one of its own.
Acceptance length is the mean number of tokens that a step adds, so it is 1 for a useless draft.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

from specflow.base.intervals import Counts

DRAFT_TOKENS = 3  # in each step, for a draft that is not trained for a length of its own
PREDICTED_DEPTH = 8  # the most draft tokens for which training predicts such a draft's acceptance
_RATE_DECAY = 0.97  # from one guess to the next; `benchmarks/forecast.py` checks it


def acceptance(accepted: Iterable[int], draft_tokens: int) -> dict[str, Any]:
    """Compute the acceptance metrics from how many draft tokens each verification step accepted.

    `acceptance_by_position[k]` is the share of all steps that accepted more than `k` tokens.
    """
    counts = list(accepted)
    steps = max(len(counts), 1)
    return {
        "acceptance_length": 1 + sum(counts) / steps,
        "acceptance_by_position": [
            sum(count > position for count in counts) / steps for position in range(draft_tokens)
        ],
    }


@dataclass(frozen=True)
class ExpectedSteps:
    """What a decoder is expected to count on one reply. With a greedy draft, these are whole."""

    steps: float  # verification steps
    accepted_by_position: list[float]  # at [k], the steps that accept more than k draft tokens

    @property
    def counts(self) -> Counts:
        return Counts(sum(self.accepted_by_position), self.steps)


def expected_steps(
    chances: Sequence[Sequence[float]],
    draft_tokens: int,
    max_new_tokens: int | None = None,
    cut: bool = False,
) -> ExpectedSteps:
    """Replay a decoder on a reply that is already written, and count its steps.

    `chances[i][k]` is the chance that guess `k` of a step that starts after reply token `i` is
    accepted, if those before it were. The first token comes with the prompt's pass, so the first
    step starts after token 0. Each step hands its own probability on to the tokens at which it may
    end. With `cut`, the last step counts only the tokens that fit into the reply.
    """
    length = min(len(chances), max_new_tokens or len(chances))
    starts = [1.0] + [0.0] * (length + draft_tokens)  # the chance that a step starts after a token
    steps, accepted_by_position = 0.0, [0.0] * draft_tokens
    for position in range(length - 1):
        chance = starts[position]  # that this step is taken, and gets to this depth
        steps += chance
        guess_count = min(draft_tokens, length - 2 - position) if cut else draft_tokens
        for depth in range(guess_count):
            starts[position + depth + 1] += chance * (1 - chances[position][depth])
            chance *= chances[position][depth]
            accepted_by_position[depth] += chance
        starts[position + guess_count + 1] += chance
    return ExpectedSteps(steps, accepted_by_position)


def greedy_steps(
    runs: Sequence[int], draft_tokens: int, max_new_tokens: int | None = None, cut: bool = False
) -> ExpectedSteps:
    """`expected_steps` where every chance is 0 or 1: after token `i`, `runs[i]` guesses are right.

    `runs=[2, 1, 0, 5, 4, 3, 2, 1]` with 3 draft tokens takes two steps. The one after token 0
    accepts two and adds the target's, so the next starts after token 3, and accepts all 3.
    """
    chances = [[depth < run for depth in range(draft_tokens)] for run in runs]
    return expected_steps(chances, draft_tokens, max_new_tokens, cut)


def expected_acceptance(replies: Sequence[ExpectedSteps]) -> dict[str, Any]:
    """The metrics of `acceptance`, over all the steps of these replies."""
    steps = sum(reply.steps for reply in replies) or 1
    positions = zip(*(reply.accepted_by_position for reply in replies), strict=True)
    accepted = list(map(sum, positions))
    return {
        "acceptance_length": 1 + sum(accepted) / steps,
        "acceptance_by_position": [count / steps for count in accepted],
    }


def greedy_length(runs_by_reply: Iterable[Sequence[int]], draft_tokens: int) -> float:
    """The acceptance length over the `greedy_steps` of several replies."""
    steps = [greedy_steps(runs, draft_tokens) for runs in runs_by_reply]
    return float(expected_acceptance(steps)["acceptance_length"])


def length_at_rate(rate: float, draft_tokens: int) -> float:
    """The acceptance length if a step's first guess is right at `rate`, and later ones a bit less.

    Each guess counts only if all before it were right, so their rates multiply.
    """
    rates = (min(rate * _RATE_DECAY**position, 1) for position in range(draft_tokens))
    return 1 + sum(accumulate(rates, mul))


def rate_for(length: float, draft_tokens: int) -> float:
    """The inverse of `length_at_rate`."""
    low, high = 0.0, 1 / _RATE_DECAY**draft_tokens
    for _ in range(30):  # bisection
        middle = (low + high) / 2
        low, high = (
            (middle, high) if length_at_rate(middle, draft_tokens) < length else (low, middle)
        )
    return low


def length_with(draft_tokens: int, known: Mapping[int, float]) -> float:
    """The acceptance length with so many draft tokens, from those that are known for others."""
    if draft_tokens in known:
        return known[draft_tokens]
    nearest = min(known, key=lambda tokens: abs(tokens - draft_tokens))
    return length_at_rate(rate_for(known[nearest], nearest), draft_tokens)
