"""Choose tokens from logits."""

import random

import torch
from torch import Tensor

from specflow.decoding.request import Request
from specflow.grammars.state import GrammarState


class Chooser:
    """The target's choices for the rows of one pass."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        # On a CPU, NumPy's is several times as fast.
        self._best: list[int] = (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()

    def __call__(
        self, row: int, request: Request, reply: list[int], grammar: GrammarState | None = None
    ) -> int:
        """The token that follows `reply`.

        The random number depends only on the request's seed and the position, so a reply is the
        same whatever shares its batch, and whether or not a draft is used.
        """
        allowed = grammar.allowed(reply) if grammar else None
        if request.temperature == 0 and (allowed is None or allowed[self._best[row]]):
            return self._best[row]
        logits = self._logits[row]
        if allowed is not None:
            logits = logits.masked_fill(torch.from_numpy(~allowed).to(logits.device), -torch.inf)
        if request.temperature == 0:
            return int(logits.argmax())
        probabilities, ids = distribution(logits, request)
        cumulative = probabilities.double().cumsum(0)
        draw = random.Random(f"{request.seed}:{len(reply)}").random() * cumulative[-1]
        return int(ids[torch.searchsorted(cumulative, draw)])


def distribution(logits: Tensor, request: Request) -> tuple[Tensor, Tensor]:
    """The probabilities, not normalised, and ids of the tokens that top-k and top-p leave."""
    ids = torch.arange(len(logits), device=logits.device)
    if request.top_k or request.top_p < 1:
        logits, ids = logits.topk(min(request.top_k or len(logits), len(logits)))
    probabilities = (logits / request.temperature).softmax(-1)
    if request.top_p < 1:
        kept = probabilities.cumsum(0) - probabilities < request.top_p
        return probabilities[kept], ids[kept]
    return probabilities, ids
