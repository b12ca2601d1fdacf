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


class NextToken(NamedTuple):
    """What the choice of one token depends on, apart from the logits."""

    request: Request
    position: int  # in the reply
    allowed: np.ndarray | None  # [V], if there is a grammar


def next_token(request: Request, reply: list[int], grammar: GrammarState | None) -> NextToken:
    return NextToken(request, len(reply), grammar.allowed(reply) if grammar else None)


class Sampler:
    """The target's choices for the rows of one pass."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    @cached_property
    def _best(self) -> list[int]:
        # On a CPU, NumPy's is several times as fast.
        logits = self._logits.numpy() if self._logits.is_cpu else self._logits
        return logits.argmax(-1).tolist()

    def __call__(
        self, row: int, request: Request, reply: list[int], grammar: GrammarState | None = None
    ) -> int:
        """The token that follows `reply`."""
        wanted = next_token(request, reply, grammar)
        if not request.temperature and (wanted.allowed is None or wanted.allowed[self._best[row]]):
            return self._best[row]
        return _choose(self._logits[row : row + 1], [wanted])[0]

    def for_all_rows(self, rows: Sequence[NextToken]) -> list[int]:
        """A token for each row, with a single read from the device."""
        if any(row.request.temperature or row.allowed is not None for row in rows):
            return _choose(self._logits, rows)
        return self._best


def _choose(logits: Tensor, rows: Sequence[NextToken]) -> list[int]:
    device = logits.device
    if any(row.allowed is not None for row in rows):
        anything = np.ones(logits.shape[1], bool)
        allowed = np.stack([anything if row.allowed is None else row.allowed for row in rows])
        logits = logits.where(to_device(torch.from_numpy(allowed), device), -torch.inf)
    by_settings: dict[tuple[float, int, float], list[int]] = {}
    for index, (request, _, _) in enumerate(rows):
        settings = (request.temperature, request.top_k, request.top_p)
        by_settings.setdefault(settings, []).append(index)
    tokens = torch.empty(len(rows), dtype=torch.long, device=device)
    for (temperature, top_k, top_p), indices in by_settings.items():
        group = to_device(torch.tensor(indices), device) if len(by_settings) > 1 else slice(None)
        if not temperature:
            tokens[group] = logits[group].argmax(-1)
            continue
        seeds = (f"{rows[index].request.seed}:{rows[index].position}" for index in indices)
        draws = torch.tensor([random.Random(seed).random() for seed in seeds], dtype=torch.float64)
        tokens[group] = _sample(logits[group], to_device(draws, device), temperature, top_k, top_p)
    return tokens.tolist()


def _sample(logits: Tensor, draws: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """[rows], from logits [rows, V] and a uniform draw for each row."""
    ids = None
    if top_k or top_p < 1:
        logits, ids = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    probabilities = (logits / temperature).softmax(-1)
    if top_p < 1:
        probabilities = probabilities * (probabilities.cumsum(-1) - probabilities < top_p)
    cumulative = probabilities.double().cumsum(-1)
    drawn = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])
    return (drawn if ids is None else ids.gather(1, drawn))[:, 0]
