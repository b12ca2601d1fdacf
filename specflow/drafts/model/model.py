"""A smaller LLM at decoding time."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from specflow.decoding.proposer import CacheLimits, StepwiseProposer
from specflow.runtime.runner import TargetRunner


class ModelProposer(StepwiseProposer):
    recurrent = False

    def __init__(self, runner: TargetRunner, target_size: int, room: CacheLimits) -> None:
        self.runner = runner
        self.vocabulary = torch.arange(min(len(runner.embedding), target_size))
        self.cache = runner.new_cache(room.slots, room.capacity)

    def catch_up(
        self, tokens: Sequence[list[int]], states: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        fed = []
        for slot, (sequence, new) in enumerate(zip(tokens, states, strict=True)):
            is_first = len(new) == len(sequence) - 1
            known = 0 if is_first else len(sequence) - len(new)
            self.cache.keep(slot, known)
            fed.append(sequence[known:])
        _, output = self.runner.prefill(self.cache, range(len(fed)), self._known(fed))
        return output, output

    def step(
        self, rows: dict[int, list[int]], parents: list[int], states: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, output = self.runner.feed(self.cache, list(rows), self._known(rows.values()), parents)
        return output, output

    def head(self, features: Tensor) -> Tensor:
        return self.runner.logits(features)[:, : len(self.vocabulary)]

    def _known(self, rows: Iterable[list[int]]) -> list[list[int]]:
        """Models of one family pad their embeddings to different sizes."""
        return [[min(token, len(self.vocabulary) - 1) for token in row] for row in rows]
