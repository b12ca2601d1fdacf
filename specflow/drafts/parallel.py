"""The proposer of drafts that make all their guesses in one pass."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from specflow.decoding.proposer import CacheLimits, Frontier, Proposer
from specflow.decoding.tree import Tree
from specflow.drafts.draft import Draft
from specflow.runtime.cache import KVCache


class Parallel(Proposer):
    """A proposer that makes all its guesses at once, so that none depends on another's token."""

    def __init__(self, draft: Draft, room: CacheLimits) -> None:
        self.draft, self.depth, self.vocabulary = draft, room.depth, draft.vocabulary
        self.cache = KVCache(room.slots, room.capacity, self.vocabulary.device)

    @abstractmethod
    def guess(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> Tensor:
        """As `read`. Returns the head's input for each guess: [slots, at most depth, H]."""

    def read(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> None:
        logits = self.draft.lm_head(self.guess(tokens, states))
        # Tokens that a grammar forces can take a draft past the last guess.
        self._logits = torch.cat([logits, torch.full_like(logits[:, :1], -torch.inf)], dim=1)

    def logits(self, trees: Sequence[Tree], asked: Frontier) -> Tensor:
        past = self._logits.shape[1] - 1
        depths = [min(len(trees[slot].path(node)), past) for slot, node in asked]
        return self._logits[[slot for slot, _ in asked], depths]
