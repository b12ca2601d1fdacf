"""Drafts that take a step for each guess: their training-time test, and their decoding.

Row t pairs the target's states at t with token t+1, and guesses t+2. Step k takes the row's output
of step k-1 with token t+1+k, and sees step 0 of the rows up to t, and the row's own later steps.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from specflow.base.transfers import to_device
from specflow.decoding.proposer import CacheLimits, Proposer, StepwiseProposer
from specflow.drafts.draft import Draft, Guesses
from specflow.drafts.nn.attention import attend_runs
from specflow.runtime.cache import KVCache, Pass
from specflow.states.packing import Pack

# (layer, queries [n, heads, D], keys and values [2, N, kv heads, D]) -> [n, heads, D].
# The queries are those of all N rows, or of the kept ones.
Attend = Callable[[int, Tensor, Tensor], Tensor]
Kept = Tensor | slice
ALL = slice(None)


class UnrolledDraft(Draft):
    # For each step in training:
    shares: list[float]  # of the rows that it trains on
    weights: list[float]  # of its guesses in the loss

    def window(self, layer: int) -> int | None:
        return None

    @abstractmethod
    def first_state(self, aux: Tensor, last: Tensor) -> Tensor:
        """[N, H], from the target's states."""

    @abstractmethod
    def step(
        self, tokens: Tensor, state: Tensor, positions: Tensor, attend: Attend, kept: Kept
    ) -> tuple[Tensor, Tensor]:
        """For the kept rows, the head's input and the next step's state. All rows give keys."""

    def later_input(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """What the steps after the first take."""
        return tokens, state

    def supervised(self, pack: Pack, depth: int | None) -> Tensor:
        """[steps, T]: whether a row's guess counts. Its token must be in its document's replies."""
        positions, steps = pack.positions, range(depth or len(self.shares))
        every = torch.stack([(pack.mask & (positions >= 2 + k)).roll(-2 - k) for k in steps])
        if depth or min(self.shares) == 1:
            return every
        # One draw for each start, so those at a depth are among the survivors of the last.
        return every & (pack.chance() < torch.tensor(self.shares)[:, None])

    def forward(self, pack: Pack, depth: int | None = None) -> Guesses:
        """Only the rows that this step or a later one supervises go on."""
        device, supervised = pack.tokens.device, self.supervised(pack, depth)
        needed = supervised.flip(0).cumsum(0).flip(0) > 0
        positions, keys = to_device(pack.positions, device), _Keys(self, pack.lengths)
        tokens, state = pack.tokens.roll(-1), self.first_state(pack.aux, pack.last)
        features, guessed = [], []
        for step in range(int(needed.any(dim=1).sum())):
            kept = keys.narrow(needed[step], device)
            if step == 0:
                output, state = self.step(tokens, state, positions, keys.attend, kept)
            else:
                at = to_device(keys.rows, device)
                inputs = self.later_input(tokens[at + step], state[kept])
                output, state = self.step(*inputs, positions[at] + step, keys.attend, ALL)
            chosen = supervised[step, keys.rows].nonzero()[:, 0]
            features.append(output[to_device(chosen, device)])
            guessed.append(keys.rows[chosen] + 2 + step)
        depths = torch.cat([torch.full_like(own, step) for step, own in enumerate(guessed)])
        weights = torch.tensor(self.weights)[depths.clamp(max=len(self.weights) - 1)]
        return Guesses(torch.cat(features), torch.cat(guessed), depths, weights)

    def proposer(self, room: CacheLimits) -> Proposer:
        return _Proposer(self, room)

    def cached_step(
        self, cache: KVCache, step: Pass, tokens: Tensor, state: Tensor, last: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """`step` in decoding, for all the tokens or for the `last` so many of each sequence."""
        kept, asking = step.tail(last) if last else (ALL, step)

        def attend(layer: int, query: Tensor, key_value: Tensor) -> Tensor:
            cache.store(layer, step, *key_value)
            own = step if len(query) == len(tokens) else asking
            return cache.attend(layer, own, query, window=self.window(layer))

        return self.step(tokens, state, step.positions, attend, kept)


class _Keys:
    """What the steps of one pass over a pack have left for the next."""

    def __init__(self, draft: UnrolledDraft, lengths: Sequence[int]) -> None:
        self.draft, self.lengths = draft, lengths
        self.rows = torch.arange(sum(lengths))  # that go on
        self.context: dict[int, Tensor] = {}  # by layer, of step 0
        self.own: dict[int, Tensor] = {}  # by layer, of the later steps

    def narrow(self, needed: Tensor, device: torch.device) -> Tensor:
        """Returns which of the rows so far stay."""
        kept = needed[self.rows].nonzero()[:, 0]
        self.rows, kept = self.rows[kept], to_device(kept, device)
        self.own = {layer: own[:, kept] for layer, own in self.own.items()}
        return kept

    def attend(self, layer: int, query: Tensor, key_value: Tensor) -> Tensor:
        if layer in self.context:
            earlier = [self.own[layer]] if layer in self.own else []
            own = self.own[layer] = torch.cat([*earlier, key_value[:, :, None]], dim=2)
        else:
            self.context[layer] = key_value
            own = key_value.new_zeros(2, len(query), 0, *key_value.shape[2:])
        rows = self.rows if len(query) == len(self.rows) else torch.arange(len(query))
        seen = (self.context[layer], own, self.lengths, self.draft.window(layer))
        return attend_runs(query[:, None], rows, *seen)[:, 0]


class _Proposer(StepwiseProposer):
    def __init__(self, draft: UnrolledDraft, room: CacheLimits) -> None:
        self.draft, self.vocabulary = draft, draft.vocabulary
        self.cache = KVCache(room.slots, room.capacity, self.vocabulary.device)

    def catch_up(
        self, tokens: Sequence[list[int]], states: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        counts, joined = self.rewind(tokens, states), torch.cat(list(states))
        fed = [token for own, new in zip(tokens, counts, strict=True) for token in own[-new:]]
        state = self.draft.first_state(joined[:, :-1].flatten(1), joined[:, -1])
        step = self.cache.advance(range(len(counts)), counts)
        return self.draft.cached_step(self.cache, step, self.vocabulary.new_tensor(fed), state, 1)

    def step(
        self, rows: dict[int, list[int]], parents: list[int], states: Tensor
    ) -> tuple[Tensor, Tensor]:
        step = self.cache.advance(list(rows), [len(own) for own in rows.values()], parents)
        fed = self.vocabulary.new_tensor(list(chain(*rows.values())))
        return self.draft.cached_step(self.cache, step, fed, states)

    def head(self, features: Tensor) -> Tensor:
        return self.draft.lm_head(features)
