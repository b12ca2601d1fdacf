"""The proposer of drafts that run their network once for a whole run of guesses."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from specflow.base.transfers import to_device
from specflow.decoding.proposer import CacheLimits, Frontier, Proposer
from specflow.decoding.tree import ROOT, Tree
from specflow.drafts.draft import Draft, adjusts_logits
from specflow.runtime.cache import KVCache


class Parallel(Proposer):
    """A proposer that computes the features of all its guesses in one pass.

    All nodes at one depth of a tree share those features. Their logits can still differ, because
    `Draft.adjust_logits` sees the token before the guess on each node's path.
    """

    def __init__(self, draft: Draft, room: CacheLimits) -> None:
        self.draft = draft
        self.depth = room.depth
        self.vocabulary = draft.vocabulary
        self.cache = KVCache(room.slots, room.capacity, self.vocabulary.device)

    @abstractmethod
    def guess(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> Tensor:
        """Return the input of `lm_head` for each guess: [slots, at most `self.depth`, H].

        The arguments are those of `Proposer.read`.
        """

    def read(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> None:
        self._last_tokens = [sequence[-1] for sequence in tokens]
        self._features = self.guess(tokens, states)
        self._head_logits = self.draft.lm_head(self._features)

    def logits(self, trees: Sequence[Tree], asked: Frontier) -> Tensor:
        deepest = self._features.shape[1] - 1
        slots = [slot for slot, _ in asked]
        node_depths = [len(trees[slot].path(node)) for slot, node in asked]
        depths = [min(depth, deepest) for depth in node_depths]

        logits = self._head_logits[slots, depths]
        if adjusts_logits(self.draft):
            previous = previous_tokens(self._last_tokens, trees, asked, logits.device)
            logits = self.draft.adjust_logits(logits, self._features[slots, depths], previous)
        # Tokens that a grammar forces can take a node past the last guess.
        too_deep = [row for row, depth in enumerate(node_depths) if depth > deepest]
        if too_deep:
            logits[too_deep] = -torch.inf
        return logits


def previous_tokens(
    last_tokens: Sequence[int], trees: Sequence[Tree], asked: Frontier, device: torch.device
) -> Tensor:
    """Return the token that each asked guess follows: its node's, or its sequence's last."""
    tokens = [
        last_tokens[slot] if node == ROOT else trees[slot].tokens[node] for slot, node in asked
    ]
    return to_device(torch.tensor(tokens), device)
