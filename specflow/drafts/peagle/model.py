"""The P-EAGLE network: EAGLE-3, but every step after the first reads a mask token and one state.

That state is learned. So no step waits for another's guess, and decoding takes all in one pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from specflow.decoding.proposer import CacheLimits, Proposer
from specflow.drafts.draft import Guesses
from specflow.drafts.eagle3.model import Eagle3Draft
from specflow.drafts.parallel import Parallel
from specflow.drafts.peagle.config import PEagle, PEagleArchitecture
from specflow.states.packing import Pack


class PEagleDraft(Eagle3Draft):
    def __init__(self, shape: PEagleArchitecture, settings: PEagle) -> None:
        super().__init__(shape, settings)
        self.mask_token = shape.mask_token_id
        # It stands in for the target's states as they are after `input_scale`, with an RMS of 1.
        self.mask_hidden = nn.Parameter(torch.randn(len(self.input_scale)))

    def mask_inputs(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the tokens [count] and the states [count, H] that masked steps read."""
        aux = (self.mask_hidden / self.input_scale)[None]
        tokens = self.d2t.new_full([count], self.mask_token)
        return tokens, self.first_state(aux, aux).repeat(count, 1)

    def later_input(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.mask_inputs(len(tokens))

    def forward(self, pack: Pack, depth: int | None = None) -> Guesses:
        guesses = super().forward(pack, depth)
        # Every rank must have a gradient for `mask_hidden`, even if its pack has no later step.
        guesses.features = guesses.features + 0 * self.mask_hidden[0]
        return guesses

    def proposer(self, room: CacheLimits) -> Proposer:
        return _PEagleProposer(self, room)

    def export(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        unscaled = state["mask_hidden"] / state["input_scale"]
        return super().export(state) | {"mask_hidden": unscaled[None, None]}

    @torch.no_grad()
    def restore(self, weights: dict[str, Tensor], example: Pack | None = None) -> None:
        super().restore(weights | {"mask_hidden": weights["mask_hidden"].flatten()}, example)
        self.mask_hidden.mul_(self.input_scale)


class _PEagleProposer(Parallel):
    draft: PEagleDraft

    def __init__(self, draft: PEagleDraft, room: CacheLimits) -> None:
        super().__init__(draft, room)
        self._mask_tokens, self._mask_states = draft.mask_inputs(room.depth - 1)

    def guess(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> Tensor:
        new_counts = self.rewind(tokens, states)
        target_states = torch.cat(list(states))  # [N, layers + 1, H]
        new_states = self.draft.first_state(target_states[:, :-1].flatten(1), target_states[:, -1])

        # Each sequence feeds its new rows, of which the last makes the first guess, and then masks.
        input_tokens, input_states = [], []
        for sequence, state in zip(tokens, new_states.split(new_counts), strict=True):
            input_tokens += [self.vocabulary.new_tensor(sequence[-len(state) :]), self._mask_tokens]
            input_states += [state, self._mask_states]
        row_counts = [count + len(self._mask_tokens) for count in new_counts]
        cache_pass = self.cache.begin_pass(range(len(tokens)), row_counts)
        features, _ = self.draft.cached_step(
            self.cache,
            cache_pass,
            tokens=torch.cat(input_tokens),
            state=torch.cat(input_states),
            last=self.depth,
        )
        return features.unflatten(0, (-1, self.depth))
