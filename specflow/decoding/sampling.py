"""Choose tokens from logits.

The random number depends only on a request's seed and the position, so a reply is the same whatever
shares its batch, and whether or not a draft is used.
"""

import random
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specflow.base.requests import Request
from specflow.base.transfers import to_device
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
        self, row: int, request: Request, reply: list[int], grammar: GrammarState | None = None
    ) -> int:
        """The token that follows `reply`, from the logits in `row`."""
        choice = next_token(request, reply, grammar)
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
    if any(row.allowed is not None for row in rows):
        anything = np.ones(logits.shape[1], bool)
        allowed = np.stack([anything if row.allowed is None else row.allowed for row in rows])
        logits = logits.where(to_device(torch.from_numpy(allowed), device), -torch.inf)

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
        seeds = (f"{rows[index].request.seed}:{rows[index].position}" for index in indices)
        draws = torch.tensor([random.Random(seed).random() for seed in seeds], dtype=torch.float64)
        tokens[group] = _sample(logits[group], to_device(draws, device), temperature, top_k, top_p)
    return tokens.where(is_finite, NO_TOKEN).tolist()


def _sample(logits: Tensor, draws: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Sample a token from each row of `logits`, by inverting the CDF at its uniform draw."""
    sorted_ids = None
    if top_k or top_p < 1:
        vocab_size = logits.shape[1]
        logits, sorted_ids = logits.topk(min(top_k or vocab_size, vocab_size))
    probabilities = (logits / temperature).softmax(-1)
    if top_p < 1:
        mass_before = probabilities.cumsum(-1) - probabilities
        probabilities = probabilities * (mass_before < top_p)
    cumulative = probabilities.double().cumsum(-1)
    # Scaling the draw by the mass that is left saves normalising again.
    columns = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])  # [rows, 1]
    columns = columns.clamp(max=logits.shape[1] - 1)  # a row of NaNs has no such column
    tokens = columns if sorted_ids is None else sorted_ids.gather(1, columns)
    return tokens[:, 0]
