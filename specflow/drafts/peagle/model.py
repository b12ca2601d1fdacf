"""The P-EAGLE network. Every step after the first takes a mask token and one learned state.

So no step waits for another's guess, and decoding takes them all in one pass.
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
        self.mask_hidden = nn.Parameter(torch.randn(len(self.input_scale)))  # as if scaled

    def masks(self, count: int) -> tuple[Tensor, Tensor]:
        """Tokens and states."""
        aux = (self.mask_hidden / self.input_scale)[None]
        return self.d2t.new_full([count], self.mask_token), self.first_state(aux, aux).repeat(
            count, 1
        )

    def later_input(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.masks(len(tokens))

    def forward(self, pack: Pack, depth: int | None = None) -> Guesses:
        guesses = super().forward(pack, depth)
        # All ranks must have a gradient for it, also one whose pack has no later step.
        guesses.features = guesses.features + 0 * self.mask_hidden[0]
        return guesses

    def proposer(self, room: CacheLimits) -> Proposer:
        return _Proposer(self, room)

    def export(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        hidden = state["mask_hidden"] / state["input_scale"]
        return super().export(state) | {"mask_hidden": hidden[None, None]}

    @torch.no_grad()
    def restore(self, weights: dict[str, Tensor], example: Pack | None = None) -> None:
        super().restore(weights | {"mask_hidden": weights["mask_hidden"].flatten()}, example)
        self.mask_hidden.mul_(self.input_scale)


class _Proposer(Parallel):
    draft: PEagleDraft

    def __init__(self, draft: PEagleDraft, room: CacheLimits) -> None:
        super().__init__(draft, room)
        self._masks = draft.masks(room.depth - 1)

    def guess(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> Tensor:
        draft, counts = self.draft, self.rewind(tokens, states)
        joined = torch.cat(list(states))
        known = draft.first_state(joined[:, :-1].flatten(1), joined[:, -1]).split(counts)
        masks, hidden = self._masks
        new = [masks.new_tensor(own[-count:]) for own, count in zip(tokens, counts, strict=True)]
        fed = torch.cat([part for own in new for part in (own, masks)])
        state = torch.cat([part for own in known for part in (own, hidden)])
        step = self.cache.advance(range(len(counts)), [count + len(masks) for count in counts])
        features, _ = draft.cached_step(self.cache, step, fed, state, self.depth)
        return features.unflatten(0, (-1, self.depth))
