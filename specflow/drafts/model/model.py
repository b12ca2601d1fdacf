"""How the built-in decoder runs a smaller LLM as the draft."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from specflow.decoding.proposer import CacheLimits, StepwiseProposer
from specflow.runtime.runner import TargetRunner


class ModelProposer(StepwiseProposer):
    """Guesses with a language model, which reads tokens and none of the target's states."""

    recurrent = False

    def __init__(self, runner: TargetRunner, target_vocab_size: int, limits: CacheLimits) -> None:
        self.runner = runner
        self.vocabulary = torch.arange(min(len(runner.embedding), target_vocab_size))
        self.cache = runner.new_cache(limits.slots, limits.capacity)

    def catch_up(
        self, tokens: Sequence[list[int]], states: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        new_tokens = []
        for slot, (sequence, new_states) in enumerate(zip(tokens, states, strict=True)):
            # The states only tell how many tokens are new. A new sequence has one token more.
            is_new_sequence = len(new_states) == len(sequence) - 1
            cached_count = 0 if is_new_sequence else len(sequence) - len(new_states)
            self.cache.roll_back(slot, cached_count)
            new_tokens.append(sequence[cached_count:])
        _, output = self.runner.prefill(self.cache, range(len(tokens)), self._clamp(new_tokens))
        return output, output

    def step(
        self, rows: dict[int, list[int]], parents: list[int], states: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, output = self.runner.feed(self.cache, list(rows), self._clamp(rows.values()), parents)
        return output, output

    def head(self, features: Tensor) -> Tensor:
        return self.runner.logits(features)[:, : len(self.vocabulary)]

    def _clamp(self, rows: Iterable[list[int]]) -> list[list[int]]:
        """Keep ids inside the embedding, which models of one family pad to different sizes."""
        return [[min(token, len(self.vocabulary) - 1) for token in row] for row in rows]
