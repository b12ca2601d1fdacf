"""Attention for a long piece of a prompt on a CPU, without building its mask.

Building a mask of [queries, keys] takes longer than the attention itself. But whether a query sees
a key depends only on how far apart they are. With the queries in reverse order, each row of the
mask is the row above moved left by one, so all of them are views of a single line:

    line                    x x x x x . .
    query at position 4     x x x x x
    query at position 3       x x x x .
    query at position 2         x x x . .
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def attend_prompt(
    query: Tensor,  # [Q, heads, D], at the positions of the last Q keys
    keys: Tensor,  # [kv heads, K, D]
    values: Tensor,  # [kv heads, K, D]
    scale: float,
    window: int | None,
) -> Tensor:
    """Return [Q, heads, D], the causal attention of one sequence's newest tokens."""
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
