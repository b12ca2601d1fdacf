"""Drafts that take one step for each guess, like EAGLE-3 and MTP: their training and decoding.

In decoding, every step but the first reads the draft's own state, and not the target's. Training
imitates that by unrolling some steps from every row of a pack at once, which EAGLE-3 calls
training-time test. For row t, with tokens x, the target's hidden states h and the draft's states s:

    step   reads           guesses   attends to
    0      h[t], x[t+1]    x[t+2]    step 0 of rows 0..t
    1      s0,   x[t+2]    x[t+3]    step 0 of rows 0..t, and step 1 of row t
    2      s1,   x[t+3]    x[t+4]    step 0 of rows 0..t, and steps 1 and 2 of row t

Step 0 computes keys for all rows, because they are everyone's context. Apart from that, a row is
active only while this step or a later one has a supervised guess for it. So prompts cost little.

Shapes: T tokens in a pack, N rows in a step, hidden size H.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from specflow.base.transfers import to_device
from specflow.decoding.proposer import CacheLimits, Frontier, Proposer, StepwiseProposer
from specflow.decoding.tree import Tree
from specflow.drafts.draft import Draft, Guesses, adjusts_logits
from specflow.drafts.nn.attention import Attend, attend_runs
from specflow.drafts.parallel import previous_tokens
from specflow.runtime.attention import AttentionOptions
from specflow.runtime.cache import KVCache, PassLayout
from specflow.states.packing import Pack

Rows = Tensor | slice  # an index into a step's N rows
ALL_ROWS = slice(None)


class UnrolledDraft(Draft):
    """A draft that feeds its own state back in. A subclass supplies `first_state` and `step`."""

    step_shares: list[float]  # for each step in training, the share of the rows that it trains on
    step_weights: list[float]  # and the weight of its guesses in the loss

    def window(self, layer: int) -> int | None:
        """Return a layer's sliding window, or None for full attention."""
        return None

    @abstractmethod
    def first_state(self, aux: Tensor, last: Tensor) -> Tensor:
        """Turn the target's hidden states into the state [N, H] that step 0 reads."""

    @abstractmethod
    def step(
        self, tokens: Tensor, state: Tensor, positions: Tensor, attend: Attend, output_rows: Rows
    ) -> tuple[Tensor, Tensor]:
        """Return the head's input and the next step's state, for `output_rows` only.

        `attend` must get the keys of all N rows. Its queries may be those of all rows, or just
        those of `output_rows`.
        """

    def later_input(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return what a step after the first reads, given the true tokens and the last state."""
        return tokens, state

    # Training

    def forward(self, pack: Pack, depth: int | None = None) -> Guesses:
        device = pack.tokens.device
        is_supervised = self._supervised_guesses(pack, depth)  # [steps, T]
        is_active = is_supervised.flip(0).cumsum(0).flip(0) > 0  # supervised now, or later
        step_count = int(is_active.any(dim=1).sum())

        positions = to_device(pack.context_positions, device)
        next_tokens = pack.tokens.roll(-1)
        state = self.first_state(pack.aux, pack.last)
        attention = _UnrolledAttention(self, pack.context_lengths)
        features, guessed = [], []
        for step in range(step_count):
            # 1. Drop the rows that have nothing left to learn.
            survivors = attention.keep_rows(is_active[step], device)

            # 2. Take the step.
            if step == 0:
                output, state = self.step(
                    next_tokens, state, positions, attention.attend, output_rows=survivors
                )
            else:
                rows = to_device(attention.active_rows, device)
                tokens, state = self.later_input(next_tokens[rows + step], state[survivors])
                output, state = self.step(
                    tokens, state, positions[rows] + step, attention.attend, output_rows=ALL_ROWS
                )

            # 3. Collect its supervised guesses.
            supervised = is_supervised[step, attention.active_rows].nonzero()[:, 0]
            features.append(output[to_device(supervised, device)])
            guessed.append(attention.active_rows[supervised] + 2 + step)

        depths = torch.cat([torch.full_like(indices, step) for step, indices in enumerate(guessed)])
        # Validation may go deeper than training does.
        weights = torch.tensor(self.step_weights)[depths.clamp(max=len(self.step_weights) - 1)]
        return Guesses(torch.cat(features), token=torch.cat(guessed), depth=depths, weight=weights)

    def _supervised_guesses(self, pack: Pack, depth: int | None) -> Tensor:
        """Return [steps, T]: whether a row's guess is at a reply token of the row's document."""
        positions = pack.positions
        distances = range(2, 2 + (depth or len(self.step_shares)))  # from a row to its guess
        in_reply = torch.stack(
            [(pack.mask & (positions >= distance)).roll(-distance) for distance in distances]
        )
        if depth or min(self.step_shares) == 1:
            return in_reply
        # One draw for each row, so the rows of a step are among those of the step before.
        return in_reply & (pack.chance() < torch.tensor(self.step_shares)[:, None])

    # Decoding

    def proposer(self, room: CacheLimits) -> Proposer:
        return _UnrolledProposer(self, room)

    def cached_step(
        self,
        cache: KVCache,
        cache_pass: PassLayout,
        tokens: Tensor,
        state: Tensor,
        last: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run `step` on a KV cache. With `last`, only so many rows of each sequence have output."""
        output_rows, output_pass = cache_pass.tail(last) if last else (ALL_ROWS, cache_pass)

        def attend(layer: int, query: Tensor, key_value: Tensor) -> Tensor:
            cache.store(layer, cache_pass, *key_value)
            query_pass = cache_pass if len(query) == len(tokens) else output_pass
            return cache.attend(
                layer, query_pass, query, AttentionOptions(window=self.window(layer))
            )

        return self.step(tokens, state, cache_pass.positions, attend, output_rows)


class _UnrolledAttention:
    """Holds the keys and values that the steps over one pack leave for the later steps."""

    def __init__(self, draft: UnrolledDraft, lengths: Sequence[int]) -> None:
        self.draft, self.lengths = draft, lengths
        self.active_rows = torch.arange(sum(lengths))  # indices in the pack, on the CPU
        # By layer. Step 0's are [2, T, kv heads, D], and those of the later steps are
        # [2, active rows, steps, kv heads, D].
        self.context: dict[int, Tensor] = {}
        self.run_keys: dict[int, Tensor] = {}

    def keep_rows(self, is_active: Tensor, device: torch.device) -> Tensor:
        """Keep the rows marked in `is_active` [T]. Return their indices among those so far."""
        survivors = is_active[self.active_rows].nonzero()[:, 0]
        self.active_rows = self.active_rows[survivors]
        survivors = to_device(survivors, device)
        self.run_keys = {layer: keys[:, survivors] for layer, keys in self.run_keys.items()}
        return survivors

    def attend(self, layer: int, query: Tensor, key_value: Tensor) -> Tensor:
        if layer not in self.context:  # step 0
            self.context[layer] = key_value
            run_keys = key_value.new_zeros(2, len(query), 0, *key_value.shape[2:])
        else:
            earlier_steps = [self.run_keys[layer]] if layer in self.run_keys else []
            run_keys = torch.cat([*earlier_steps, key_value[:, :, None]], dim=2)
            self.run_keys[layer] = run_keys
        # In step 0, a layer whose output gives the next layer's keys has a query for every row.
        only_active = len(query) == len(self.active_rows)
        attended = attend_runs(
            query[:, None],
            rows=self.active_rows if only_active else torch.arange(len(query)),
            context=self.context[layer],
            run_keys=run_keys,
            lengths=self.lengths,
            window=self.draft.window(layer),
        )
        return attended[:, 0]


class _UnrolledProposer(StepwiseProposer):
    def __init__(self, draft: UnrolledDraft, room: CacheLimits) -> None:
        self.draft, self.vocabulary = draft, draft.vocabulary
        self.cache = KVCache(room.slots, room.capacity, self.vocabulary.device)
        self._previous_tokens: Tensor | None = None  # of the nodes that `head` is about to score

    def catch_up(
        self, tokens: Sequence[list[int]], states: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        self._last_tokens = [sequence[-1] for sequence in tokens]
        new_counts = self.rewind(tokens, states)
        new_tokens = [sequence[-count:] for sequence, count in zip(tokens, new_counts, strict=True)]
        target_states = torch.cat(list(states))  # [N, layers + 1, H]
        state = self.draft.first_state(target_states[:, :-1].flatten(1), target_states[:, -1])
        cache_pass = self.cache.begin_pass(range(len(new_counts)), new_counts)
        flat_tokens = self.vocabulary.new_tensor(list(chain(*new_tokens)))
        return self.draft.cached_step(self.cache, cache_pass, flat_tokens, state, last=1)

    def step(
        self, rows: dict[int, list[int]], parents: list[int], states: Tensor
    ) -> tuple[Tensor, Tensor]:
        counts = [len(tokens) for tokens in rows.values()]
        cache_pass = self.cache.begin_pass(list(rows), counts, parents)
        flat_tokens = self.vocabulary.new_tensor(list(chain(*rows.values())))
        return self.draft.cached_step(self.cache, cache_pass, flat_tokens, states)

    def logits(self, trees: Sequence[Tree], asked: Frontier) -> Tensor:
        if adjusts_logits(self.draft):
            device = self.vocabulary.device
            self._previous_tokens = previous_tokens(self._last_tokens, trees, asked, device)
        return super().logits(trees, asked)

    def head(self, features: Tensor) -> Tensor:
        logits = self.draft.lm_head(features)
        if self._previous_tokens is None:
            return logits
        return self.draft.adjust_logits(logits, features, self._previous_tokens)
