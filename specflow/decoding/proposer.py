"""The interface between the decoder and a model that guesses tokens for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from specflow.decoding.tree import ROOT, Tree
from specflow.runtime.cache import KVCache

Frontier = Sequence[tuple[int, int]]  # slots, in rising order, each with a node of its tree


@dataclass(frozen=True)
class CacheLimits:
    """What one run of the decoder needs."""

    slots: int
    capacity: int  # tokens of a sequence with its tree
    depth: int  # guesses in a row


class Proposer(ABC):
    """Scores continuations of the sequences in the decoder's slots."""

    cache: KVCache
    vocabulary: Tensor  # the target id of each of its logits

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
        self.cache.copy(source, destination, self.cache.lengths[source])

    def rewind(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> list[int]:
        """Cut the cache back to where the new `states` begin. Returns how many each slot has."""
        for slot, (sequence, new) in enumerate(zip(tokens, states, strict=True)):
            self.cache.keep(slot, len(sequence) - 1 - len(new))
        return [len(new) for new in states]


MakeProposer = Callable[[CacheLimits], Proposer]


class _Row(NamedTuple):
    place: int  # in the cache
    features: Tensor
    state: Tensor


class StepwiseProposer(Proposer):
    """A proposer that reads each guess before it makes the next."""

    recurrent = True  # a node needs its parent's output, so they cannot share a pass

    @abstractmethod
    def catch_up(
        self, tokens: Sequence[list[int]], states: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """As `read`. Returns each sequence's input to the head, and its state for the next step."""

    @abstractmethod
    def step(
        self, rows: dict[int, list[int]], parents: list[int], states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The same for each token of `rows` (by slot), given its parent's place and state."""

    @abstractmethod
    def head(self, features: Tensor) -> Tensor: ...

    def read(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> None:
        outputs = enumerate(zip(*self.catch_up(tokens, states), strict=True))
        self._rows = [{ROOT: _Row(self.cache.lengths[slot] - 1, *own)} for slot, own in outputs]

    def logits(self, trees: Sequence[Tree], asked: Frontier) -> Tensor:
        while wave := self._unread(trees, asked):
            self._feed(trees, wave)
        return self.head(torch.stack([self._rows[slot][node].features for slot, node in asked]))

    def _unread(self, trees: Sequence[Tree], asked: Frontier) -> list[tuple[int, int]]:
        wave: dict[tuple[int, int], None] = {}
        for slot, last in asked:
            unread = [(slot, n) for n in trees[slot].path(last) if n not in self._rows[slot]]
            wave |= dict.fromkeys(unread[:1] if self.recurrent else unread)
        return list(wave)

    def _feed(self, trees: Sequence[Tree], wave: list[tuple[int, int]]) -> None:
        rows: dict[int, list[int]] = {}
        parents = []
        for slot, node in wave:
            parent, own = self._rows[slot][trees[slot].parents[node]], rows.setdefault(slot, [])
            self._rows[slot][node] = parent._replace(place=self.cache.lengths[slot] + len(own))
            own.append(trees[slot].tokens[node])
            parents.append(parent)
        states = torch.stack([parent.state for parent in parents])
        outputs = self.step(rows, [parent.place for parent in parents], states)
        for (slot, node), features, state in zip(wave, *outputs, strict=True):
            self._rows[slot][node] = _Row(self._rows[slot][node].place, features, state)
