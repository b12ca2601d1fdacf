"""Choose tokens from logits.

The random number depends only on a request's seed and the position, so a reply is the same whatever
shares its batch, and whether or not a draft offers its best guesses. A draft that samples its
guesses changes which reply a seed gives, but not how likely any reply is.
"""

import random
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specflow.base.decode_requests import Request
from specflow.base.transfers import to_device
from specflow.decoding.tree import DrawnGuess
from specflow.grammars.state import GrammarState

NO_TOKEN = -1  # the choice from logits that are NaN or infinite


class NextToken(NamedTuple):
    """What the choice of one token depends on, apart from the logits."""

    request: Request
    position: int  # in the reply
    allowed: np.ndarray | None  # [V], true for the tokens that a grammar allows


def next_token(request: Request, reply: list[int], grammar: GrammarState | None) -> NextToken:
    """Describe the choice of the token that follows `reply`."""
    return NextToken(request, len(reply), grammar.allowed(reply) if grammar else None)


class Sampler:
    """Chooses tokens from the target's logits [rows, V] of one forward pass.

    Plain decoding needs a token from every row. Verification calls it row by row, since which row
    of a tree comes next depends on the token before.
    """

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    @cached_property
    def _greedy_tokens(self) -> list[int]:
        # Both libraries take a NaN for the largest value, so only that one needs checking.
        if not self._logits.is_cpu:
            largest, tokens = self._logits.max(-1)
            return tokens.where(largest.isfinite(), NO_TOKEN).tolist()
        logits = self._logits.numpy()  # NumPy's argmax is several times as fast as torch's
        columns = logits.argmax(-1)
        is_finite = np.isfinite(logits[np.arange(len(logits)), columns])
        return np.where(is_finite, columns, NO_TOKEN).tolist()

    def is_finite(self, rows: slice) -> bool:
        """Whether a token can be chosen from each of these rows."""
        return NO_TOKEN not in self._greedy_tokens[rows]

    def __call__(
        self,
        row: int,
        request: Request,
        reply: list[int],
        grammar: GrammarState | None = None,
        guess: DrawnGuess | None = None,
    ) -> int:
        """The token that follows `reply`, from the logits in `row`.

        `guess` is the token that the draft has sampled for this position, if it samples.
        """
        choice = next_token(request, reply, grammar)
        if guess:
            return _accept_or_replace(guess, self._logits[row : row + 1], choice)
        if not request.temperature:
            greedy_token = self._greedy_tokens[row]
            if choice.allowed is None or choice.allowed[greedy_token]:
                return greedy_token
        return _choose(self._logits[row : row + 1], [choice])[0]

    def for_all_rows(self, rows: Sequence[NextToken]) -> list[int]:
        """A token for each row, with a single read from the device."""
        if any(row.request.temperature or row.allowed is not None for row in rows):
            return _choose(self._logits, rows)
        return self._greedy_tokens


def _choose(logits: Tensor, rows: Sequence[NextToken]) -> list[int]:
    """A token for each row, under any mix of grammars and sampling settings."""
    device = logits.device
    is_finite = logits.amax(-1).isfinite()
    logits = _masked(logits, rows)

    rows_by_settings: dict[tuple[float, int, float], list[int]] = {}
    for index, (request, _, _) in enumerate(rows):
        settings = (request.temperature, request.top_k, request.top_p)
        rows_by_settings.setdefault(settings, []).append(index)
    all_alike = len(rows_by_settings) == 1

    tokens = torch.empty(len(rows), dtype=torch.long, device=device)
    for (temperature, top_k, top_p), indices in rows_by_settings.items():
        group = slice(None) if all_alike else to_device(torch.tensor(indices), device)
        if not temperature:
            tokens[group] = logits[group].argmax(-1)
            continue
        weights, token_ids = _candidates(logits[group], temperature, top_k, top_p)
        draws = [_uniform(rows[index].request, rows[index].position) for index in indices]
        columns = _invert_cdf(weights, draws)
        tokens[group] = (
            columns if token_ids is None else token_ids.gather(1, columns[:, None])[:, 0]
        )
    return tokens.where(is_finite, NO_TOKEN).tolist()


def draw_guesses(logits: Tensor, rows: Sequence[NextToken]) -> tuple[list[int], Tensor]:
    """Sample a column from each row of a draft's logits. Also returns the rows' probabilities.

    As in vLLM, a draft gets the request's temperature, but not its top-k and top-p.
    """
    temperatures = to_device(torch.tensor([row.request.temperature for row in rows]), logits.device)
    probabilities = (logits / temperatures[:, None]).softmax(-1)
    draws = [_uniform(row.request, row.position, ":draft") for row in rows]
    return _invert_cdf(probabilities, draws).tolist(), probabilities


def target_distribution(logits: Tensor, rows: Sequence[NextToken]) -> Tensor:
    """The probabilities [rows, V] with which a request that samples gets each token."""
    request = rows[0].request
    weights, token_ids = _candidates(
        _masked(logits, rows), request.temperature, request.top_k, request.top_p
    )
    probabilities = weights / weights.sum(-1, keepdim=True)
    if token_ids is None:
        return probabilities
    return torch.zeros_like(logits).scatter_(1, token_ids, probabilities)


def _accept_or_replace(guess: DrawnGuess, logits: Tensor, choice: NextToken) -> int:
    """Rejection sampling: a token from the target's p, which is the guess as often as it can be.

    A guess d from the draft's q stays with probability min(1, p(d) / q(d)). Otherwise the token is
    drawn from max(p - q, 0), where q is zero outside the draft's vocabulary.
    """
    request, position, _ = choice
    target = target_distribution(logits, [choice])[0]
    vocabulary = guess.vocabulary.to(target.device)
    draft = torch.zeros_like(target).index_add_(0, vocabulary, guess.probabilities.to(target))
    if _uniform(request, position, ":accept") * draft[guess.token] < target[guess.token]:
        return guess.token
    residual = (target - draft).clamp(min=0)
    # If p and q differ only by rounding, there may be a rejection and yet no residual.
    weights = residual.where(residual.any(), target)
    return int(_invert_cdf(weights[None], [_uniform(request, position)]))


def _uniform(request: Request, position: int, purpose: str = "") -> float:
    """A position's random number. Those of different purposes are independent."""
    return random.Random(f"{request.seed}:{position}{purpose}").random()


def _masked(logits: Tensor, rows: Sequence[NextToken]) -> Tensor:
    """The logits, with -inf for the tokens that a row's grammar forbids."""
    if all(row.allowed is None for row in rows):
        return logits
    anything = np.ones(logits.shape[1], bool)
    allowed = np.stack([anything if row.allowed is None else row.allowed for row in rows])
    return logits.where(to_device(torch.from_numpy(allowed), logits.device), -torch.inf)


def _candidates(
    logits: Tensor, temperature: float, top_k: int, top_p: float
) -> tuple[Tensor, Tensor | None]:
    """Apply the sampling settings. Returns weights, which may sum to less than 1, and their ids.

    The ids are None if the weights are those of the whole vocabulary, in its own order.
    """
    vocab_size = logits.shape[1]
    if top_k:
        logits, token_ids = logits.topk(min(top_k, vocab_size))
        weights = (logits / temperature).softmax(-1)
    else:
        weights = (logits / temperature).softmax(-1)
        if top_p == 1:
            return weights, None
        count = vocab_size
        if weights.is_cpu:  # where sorting is slow, and reading a count makes nothing wait
            # The tokens below this bound have less than 1 - top_p together, so top-p drops them.
            count = max(int((weights >= (1 - top_p) / vocab_size).sum(-1).max()), 1)
        weights, token_ids = weights.topk(count)
    if top_p < 1:
        mass_before = weights.cumsum(-1) - weights
        weights = weights * (mass_before < top_p)
    return weights, token_ids


def _invert_cdf(weights: Tensor, draws: list[float]) -> Tensor:
    """Sample a column from each row of `weights`, at that row's uniform draw."""
    cumulative = weights.double().cumsum(-1)
    uniform = to_device(torch.tensor(draws, dtype=torch.float64), weights.device)
    # Scaling the draw by the row's sum saves normalising it.
    columns = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:])[:, 0]
    return columns.clamp(max=weights.shape[1] - 1)  # a row of NaNs has no such column
