"""A small MLP for each guess, on the target's last state and the token that it then chose."""

import torch
from torch import nn
from torch.nn.functional import rms_norm

from specflow import Draft, Guesses, Parallel


class MedusaDraft(Draft):
    def __init__(self, architecture):
        super().__init__(architecture)
        size = architecture["hidden_size"]
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(2 * size, size), nn.SiLU(), nn.Linear(size, size))
            for _ in range(architecture["heads"])
        )

    def features(self, last, tokens):
        """Return each head's input to `lm_head`: [N, heads, H]."""
        parts = [rms_norm(x.float(), x.shape[-1:]) for x in (last, self.embedding[tokens])]
        joined = torch.cat(parts, dim=-1).to(self.heads[0][0].bias.dtype)
        return torch.stack([head(joined) for head in self.heads], dim=1)

    def forward(self, pack, depth=None):
        # Head d of row t guesses token t + 2 + d, which must be in a reply of the same document.
        gaps = range(2, 2 + len(self.heads))
        in_reply = [(pack.mask & (pack.positions >= gap)).roll(-gap) for gap in gaps]
        head, row = torch.stack(in_reply[:depth]).nonzero().T
        features = self.features(pack.last, pack.tokens.roll(-1))[row, head]
        return Guesses(features, token=row + 2 + head, depth=head, weight=0.8**head)

    def proposer(self, room):
        return MedusaProposer(self, room)


class MedusaProposer(Parallel):
    def guess(self, tokens, states):
        # Each sequence's new states are [tokens, layers + 1, H], and the last layer comes last.
        last = torch.stack([new_states[-1, -1] for new_states in states])
        return self.draft.features(last, [sequence[-1] for sequence in tokens])
