"""Attention over a KV cache on a CPU, for the two cases in which a padded mask is slow."""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention


def attend_prompt(
    query: Tensor,  # [Q, heads, D], at the positions of the last Q keys
    keys: Tensor,  # [kv heads, K, D]
    values: Tensor,  # [kv heads, K, D]
    scale: float,
    window: int | None,
) -> Tensor:
    """Return [Q, heads, D], the causal attention of one sequence's newest tokens.

    Building a mask of [queries, keys] takes longer than the attention itself. But whether a query
    sees a key depends only on how far apart they are. With the queries in reverse order, each row
    of the mask is the row above moved left by one, so all of them are views of a single line:

        line                    x x x x x . .
        query at position 4     x x x x x
        query at position 3       x x x x .
        query at position 2         x x x . .
    """
    if window:
        keys, values = (part[:, -(len(query) + window - 1) :] for part in (keys, values))
    key_count = keys.shape[1]
    line = keys.new_full((key_count + len(query) - 1,), -torch.inf)
    line[max(key_count - (window or key_count), 0) : key_count] = 0
    output = scaled_dot_product_attention(
        query.flip(0).transpose(0, 1)[None].to(keys.dtype),
        keys[None],
        values[None],
        attn_mask=line.unfold(0, key_count, 1),
        scale=scale,
        enable_gqa=True,
    )
    return output[0].transpose(0, 1).flip(0)


class RaggedAttention:
    """Attention for many single tokens, as a sparse matrix that all layers of a pass share.

    The matrix has a row for each query (a sequence and a head), a column for each vector of a
    layer's cache (a slot, a key head and a place), and an entry where the one attends to the other.
    Padding every sequence to the longest would cost more than the attention itself.
    """

    def __init__(self, visible: Tensor, slots: Tensor, heads: int, cache_shape: torch.Size) -> None:
        """`visible` is [B, places], for the sequences in `slots` [B]."""
        slot_count, kv_heads, capacity, _ = cache_shape
        query_count = len(visible) * heads
        sequence, head, place = visible[:, None].expand(-1, heads, -1).nonzero().T  # each [entries]
        kv_head = head // (heads // kv_heads)
        self.rows = sequence * heads + head
        self.columns = (slots[sequence] * kv_heads + kv_head) * capacity + place
        self.row_starts = torch.searchsorted(self.rows, torch.arange(query_count + 1))
        with warnings.catch_warnings(action="ignore"):  # torch warns that sparse CSR is in beta
            self.pattern = torch.sparse_csr_tensor(
                self.row_starts,
                self.columns,
                torch.zeros(len(place)),
                size=(query_count, slot_count * kv_heads * capacity),
                check_invariants=False,
            )

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """[B, heads, D], from queries of that shape and a layer's whole cache."""
        scores = torch.sparse.sampled_addmm(
            self.pattern, query.flatten(0, 1), keys.flatten(0, 2).T, beta=0, alpha=scale
        ).values()  # [entries]
        # A softmax over each row. `embedding_bag` sums the values with its weights.
        row_max = torch.segment_reduce(scores, "max", offsets=self.row_starts)
        weights = (scores - row_max.index_select(0, self.rows)).exp_()
        weighted_sum = embedding_bag(
            self.columns,
            values.flatten(0, 2),
            self.row_starts[:-1],
            mode="sum",
            per_sample_weights=weights,
        )
        row_total = torch.segment_reduce(weights, "sum", offsets=self.row_starts)
        return (weighted_sum / row_total[:, None]).view(query.shape)
