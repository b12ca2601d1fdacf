"""Compute first weights for a block draft's attention from the target's embedding and states.

A mask slot knows only what it attends to, and what it needs most lies just before it: the anchor,
and the last rows of the context. From random weights, a short run hardly finds them. So each head
starts out attending a fixed distance back, and carrying what tells tokens apart.

That takes a query and a key that are the same at every row, so that only RoPE tells rows apart. The
projections have no bias, but a direction in which all their inputs agree serves as one. Embeddings
have such a direction in their mean, and the context is given the same.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm

from specflow.drafts.nn.layers import Attention
from specflow.drafts.nn.linear_algebra import ridge_regression, whitened_axes

_CONTEXT_RMS = 0.6  # of what varies in `fc`'s output; with more, its training would be slower
_MEAN_SHARE = 0.7  # of the embeddings' mean in the context, against what varies
_DISTANCES = 3  # the heads cycle through this many distances
_QUERY_GAIN = 2.5  # on the norm of the queries, which caps a score at this times sqrt(head_dim)
_MAX_CHANNELS = 4096  # in a fit, whose time grows with their cube
_RANDOM_SCALE = 0.5  # on the random weights of queries and keys, beside those that are set


@torch.no_grad()
def initialise_attention(
    attention: Attention,
    fc: nn.Linear,
    fc_inputs: Tensor,  # [N, layers * H], what `fc` reads in some rows of the training data
    embeddings: Tensor,  # [tokens, H], of common tokens
    mask_embedding: Tensor,  # [H]
    nearest: int,
) -> None:
    """Have the first head attend `nearest` rows back, the next one row further, and so on."""
    hidden_size = fc.out_features
    embeddings = rms_norm(embeddings.float(), [hidden_size])
    masks = rms_norm(mask_embedding.float(), [hidden_size]).expand(len(embeddings) // 4, -1)

    # 1. Replace the context's own mean with that of the embeddings.
    to_one = _constant_direction(fc_inputs)
    fc.weight -= fc(fc_inputs).mean(0)[:, None] * to_one
    fc.weight /= fc(fc_inputs).square().mean().sqrt()
    fc.weight += _MEAN_SHARE * rms_norm(embeddings.mean(0), [hidden_size])[:, None] * to_one
    fc.weight *= _CONTEXT_RMS

    # 2. Set the heads.
    context = rms_norm(fc(fc_inputs), [hidden_size])
    _attend_backwards(attention, _constant_direction(context, embeddings, masks), nearest)
    token_axes, values = whitened_axes(embeddings), attention.v_proj.weight
    values.copy_(token_axes[torch.arange(len(values)) % len(token_axes)])


def _constant_direction(*inputs: Tensor) -> Tensor:
    """Return the weights [H] that come closest to giving 1 for all rows of these inputs [N, H]."""
    rows = torch.cat(inputs)
    weights = ridge_regression(rows[:, :_MAX_CHANNELS], torch.ones(len(rows), 1))[0]
    return pad(weights, (0, rows.shape[1] - len(weights)))


def _attend_backwards(attention: Attention, to_one: Tensor, nearest: int) -> None:
    """Set a constant key at RoPE's fastest frequencies. Each query is that key, rotated back."""
    head_dim, hidden_size = attention.head_dim, len(to_one)
    fast = max(head_dim // 8, 1)
    constant = to_one * (head_dim / fast) ** 0.5
    # A channel is one of the two members of RoPE's pair, at a frequency.
    keys = attention.k_proj.weight.view(-1, 2, head_dim // 2, hidden_size)
    queries = attention.q_proj.weight.view(-1, 2, head_dim // 2, hidden_size)
    keys *= _RANDOM_SCALE
    queries *= _RANDOM_SCALE
    keys[:, 0, :fast] += constant
    for head, query in enumerate(queries):
        angles = -(nearest + head % _DISTANCES) * attention.rotate.frequencies[:fast, None]
        query[0, :fast] += angles.cos() * constant
        query[1, :fast] += angles.sin() * constant
    attention.get_parameter("q_norm.weight").fill_(_QUERY_GAIN)
