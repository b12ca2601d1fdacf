"""The interface between the decoder and a model that guesses tokens for it.

A proposer only gives logits; the `Drafter` turns them into trees. For one sequence and a chain of
three draft tokens, a step of the decoder makes these calls:

    proposer.read([tokens], [states])       # drop the last step's guesses, take in what was kept
    proposer.logits([tree], [(0, ROOT)])    # the drafter picks a token from them, as node 0
    proposer.logits([tree], [(0, 0)])       # node 1
    proposer.logits([tree], [(0, 1)])       # node 2

A draft that guesses a whole block at once can do all its work in `read`. One that needs a forward
pass for each guess, such as EAGLE-3 or a smaller LLM, subclasses `StepwiseProposer`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from specflow.decoding.tree import ROOT, Tree
from specflow.runtime.cache import KVCache

# The nodes to be continued next, as (slot, node of that slot's tree), in rising order of slots.
Frontier = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class CacheLimits:
    """The most that a proposer's KV cache has to hold during one run of the decoder."""

    slots: int  # sequences that are decoded at a time
    capacity: int  # tokens of one sequence, with its tree
    depth: int  # guesses in a row


class Proposer(ABC):
    """Scores continuations of the decoder's sequences. Its cache uses the decoder's slots."""

    cache: KVCache
    vocabulary: Tensor  # [draft vocabulary], the target's token id for each of its logits

    @abstractmethod
    def read(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> None:
        """Catch up with the sequence in each slot, from slot 0 on.

        `tokens` are whole sequences. `states` are the target's hidden states that are new since
        the last call; they end at the last token but one, as the target has not read the last.
        """

    @abstractmethod
    def logits(self, trees: Sequence[Tree], asked: Frontier) -> Tensor:
        """[len(asked), draft vocabulary], for the token after each node; -inf for no guess."""

    def move(self, source: int, destination: int) -> None:
        """Follow a sequence that the decoder has moved to another slot."""
        self.cache.copy(source, destination, self.cache.lengths[source])

    def rewind(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> list[int]:
        """Cut the cache back to where the new `states` begin. Returns how many each slot has."""
        for slot, (sequence, new_states) in enumerate(zip(tokens, states, strict=True)):
            self.cache.roll_back(slot, len(sequence) - 1 - len(new_states))
        return [len(new_states) for new_states in states]


# A draft's weights are loaded once; each run of the decoder makes a proposer with a fresh cache.
MakeProposer = Callable[[CacheLimits], Proposer]


class _NodeOutput(NamedTuple):
    """What a stepwise proposer computed when it read one node."""

    place: int  # of the node in the proposer's cache
    features: Tensor  # the head's input, for the token after the node
    state: Tensor  # what `step` is given for the node's children


class StepwiseProposer(Proposer):
    """A proposer that reads each guess before it makes the next.

    It keeps track of which nodes the model has read. A subclass supplies the forward passes.
    """

    recurrent = True  # a node needs its parent's state, so the two cannot share a forward pass

    @abstractmethod
    def catch_up(
        self, tokens: Sequence[list[int]], states: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """As `read`. Returns each sequence's input to the head, and its state for the next step."""

    @abstractmethod
    def step(
        self, rows: dict[int, list[int]], parents: list[int], states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Read draft tokens. Returns each one's input to the head, and its state for the next step.

        `rows` has the tokens by slot. For each token in that order, `parents` has its parent's
        place in the cache, and `states` its parent's state.
        """

    @abstractmethod
    def head(self, features: Tensor) -> Tensor:
        """[rows, draft vocabulary]: the logits, from features of `catch_up` or `step`."""

    def read(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> None:
        root_features, root_states = self.catch_up(tokens, states)
        self._node_outputs = [  # by slot and node
            {ROOT: _NodeOutput(self.cache.lengths[slot] - 1, features, state)}
            for slot, (features, state) in enumerate(zip(root_features, root_states, strict=True))
        ]

    def logits(self, trees: Sequence[Tree], asked: Frontier) -> Tensor:
        # One pass is usual. Tokens that a grammar forced put several unread nodes on one path.
        while nodes := self._next_nodes_to_read(trees, asked):
            self._read_nodes(trees, nodes)
        features = [self._node_outputs[slot][node].features for slot, node in asked]
        return self.head(torch.stack(features))

    def _next_nodes_to_read(self, trees: Sequence[Tree], frontier: Frontier) -> Frontier:
        """The unread nodes on the way to `frontier` that can share the next forward pass."""
        nodes: dict[tuple[int, int], None] = {}  # an ordered set, as paths overlap
        for slot, leaf in frontier:
            outputs = self._node_outputs[slot]
            unread = [(slot, node) for node in trees[slot].path(leaf) if node not in outputs]
            nodes |= dict.fromkeys(unread[:1] if self.recurrent else unread)
        return list(nodes)

    def _read_nodes(self, trees: Sequence[Tree], nodes: Frontier) -> None:
        """Run one forward pass over `nodes`, and record its output for each."""
        tokens_by_slot: dict[int, list[int]] = {}
        parents = []
        for slot, node in nodes:
            tree, outputs = trees[slot], self._node_outputs[slot]
            slot_tokens = tokens_by_slot.setdefault(slot, [])
            parent = outputs[tree.parents[node]]
            # A child in this same pass needs the node's place. The rest is replaced below.
            outputs[node] = parent._replace(place=self.cache.lengths[slot] + len(slot_tokens))
            slot_tokens.append(tree.tokens[node])
            parents.append(parent)

        parent_places = [parent.place for parent in parents]
        parent_states = torch.stack([parent.state for parent in parents])
        new_features, new_states = self.step(tokens_by_slot, parent_places, parent_states)
        for (slot, node), features, state in zip(nodes, new_features, new_states, strict=True):
            outputs = self._node_outputs[slot]
            outputs[node] = _NodeOutput(outputs[node].place, features, state)
