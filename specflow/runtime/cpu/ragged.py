"""Attention for many single tokens on a CPU, which reads only the places that each of them sees.

Padding every sequence to the longest would cost more than the attention itself.
"""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


class Ragged:
    """The pairs of a query and a place in one pass. All the layers share them."""

    def __init__(self, seen: Tensor, slots: Tensor, heads: int, cache: torch.Size) -> None:
        """`seen` is [B, places], for the sequences in `slots` [B]. `cache` is the keys' shape."""
        _, kv_heads, capacity, _ = cache
        sequence, head, place = seen[:, None].expand(-1, heads, -1).nonzero().T
        self.queries = sequence * heads + head
        self.places = (slots[sequence] * kv_heads + head // (heads // kv_heads)) * capacity + place
        self.offsets = torch.searchsorted(self.queries, torch.arange(len(seen) * heads + 1))
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            self.pattern = torch.sparse_csr_tensor(
                self.offsets,
                self.places,
                torch.zeros(len(place)),
                (len(seen) * heads, cache[:3].numel()),
                check_invariants=False,
            )

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """[B, heads, D], from queries of that shape and a layer's whole cache."""
        pairs = (self.pattern, query.flatten(0, 1), keys.flatten(0, 2).T)
        scores = torch.sparse.sampled_addmm(*pairs, beta=0, alpha=scale).values()
        top = torch.segment_reduce(scores, "max", offsets=self.offsets)
        shares = (scores - top.index_select(0, self.queries)).exp_()
        output = embedding_bag(
            self.places,
            values.flatten(0, 2),
            self.offsets[:-1],
            mode="sum",
            per_sample_weights=shares,
        )
        total = torch.segment_reduce(shares, "sum", offsets=self.offsets)
        return (output / total[:, None]).view(query.shape)
